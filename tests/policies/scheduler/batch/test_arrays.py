import random

import pytest

from policies.contract.decisions import End, Place, Reject, TaskCounts
from policies.contract.values import DAY, HOUR
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


def build_array(name, count, max_running=None, indexes=None, **fields):
    return build_job(name, array={"count": count, "max_running": max_running, "indexes": indexes}, **fields)


def test_each_task_runs_once_within_max_running_and_the_array_ends_once():
    pool = PoolDriver(build_node("n", 8), build_array("a", 7, 3, runtime=10), build_job("child", after=["a"]))
    assert pool.get_running_jobs() == {"a_0", "a_1", "a_2"}
    pool.run_until(HOUR)
    places = pool.get_decisions(Place)[:-1]
    assert [(place.job, place.array_index) for place in places] == [(f"a_{index}", index) for index in range(7)]
    [end] = pool.get_decisions(End, "a")
    assert (end.outcome, end.exit_code, end.tasks) == ("finished", 0, TaskCounts(7, 0, 0))
    assert pool.get_start_time("child") == 30


def test_a_task_that_can_meet_the_deadline_is_not_described_as_late():
    pool = PoolDriver(build_node("n", 2), build_array("a", 10, 2, runtime=HOUR, deadline=5.5 * HOUR))
    pool.run_until(DAY)
    assert ["no longer" in place.reason for place in pool.get_decisions(Place)] == [False] * 10


def test_a_huge_array_has_few_records_and_is_cancelled_with_few_decisions():
    pool = PoolDriver(build_node("n"), build_array("a", 100_000, runtime=10))
    pool.run_until(15)
    assert len(pool.scheduler.state.jobs) < 120
    pool.send_events(build_event("job.cancelled", "a"))
    pool.run_until(HOUR)
    end = pool.get_last_decision(End, "a")
    assert (end.outcome, end.tasks) == ("cancelled", TaskCounts(4, 0, 99_996))
    assert len(pool.decisions) < 300
    assert sum(map(len, pool.journal)) < 200_000
    pool.assert_no_allocations()


def test_an_array_fills_a_pool_that_is_larger_than_its_window_of_waiting_tasks():
    pool = PoolDriver(build_node("n", 250), build_array("a", 1_000, runtime=10))
    pool.run_until(0)
    assert len(pool.get_running_jobs()) == 250


def test_failed_tasks_are_listed_and_can_be_run_again_alone():
    pool = PoolDriver(build_node("n"), build_array("a", 12, runtime=10), build_job("cleanup", after_failure=["a"]))
    pool.send_events(build_event("job.failed", "a_2", exit_code=3), build_event("job.failed", "a_0", exit_code=4))
    pool.run_until(HOUR)
    end = pool.get_last_decision(End, "a")
    assert (end.outcome, end.exit_code, end.tasks) == ("failed", 3, TaskCounts(10, 2, 0))
    assert pool.get_running_jobs() == {"cleanup"}
    indexes = pool.replay_journal().jobs["a"].array.list_unsuccessful_indexes()
    pool.send_events(build_array("b", 12, indexes=indexes))
    assert pool.get_running_jobs() == {"cleanup", "b_0", "b_2"}


def test_an_unexpanded_task_can_be_cancelled_updated_and_depended_on():
    pool = PoolDriver(build_node("n"), build_array("a", 5, 1, runtime="1d"), build_job("child", after=["a_4"]))
    pool.send_events(build_event("job.cancelled", "a_2"), build_event("job.updated", "a_3", priority=7))
    assert pool.get_last_decision(End, "a_2").outcome == "cancelled"
    pool.restart_scheduler()
    pool.run_until(5 * DAY)
    assert [place.job for place in pool.get_decisions(Place)] == ["a_0", "a_1", "a_3", "a_4", "child"]
    assert pool.scheduler.state.jobs["a_3"].priority == 7
    assert pool.get_last_decision(End, "a").tasks == TaskCounts(4, 0, 1)


def test_the_children_of_an_unexpanded_task_follow_the_cancel_of_its_array():
    children = build_job("strict", after=["a_4"]), build_job("any", after_any=["a_4"])
    pool = PoolDriver(build_node("n"), build_array("a", 5, 1), *children)
    pool.send_events(build_event("job.cancelled", "a"))
    pool.run_until(10)
    assert (pool.get_job_state("strict"), pool.get_job_state("any")) == ("rejected", "running")


def test_a_cycle_through_a_task_is_rejected_in_either_order():
    pool = PoolDriver(build_array("a", 5, after=["x"]), build_job("x", after=["a_3"]))
    pool.send_events(build_job("y", after=["b_3"]), build_array("b", 5, after=["y"]))
    assert [reject.job for reject in pool.get_decisions(Reject) if "cycle" in reject.reason] == ["x", "b"]


def test_an_update_reaches_present_and_future_tasks():
    pool = PoolDriver(build_node("n", 1), build_array("a", 4, 2, runtime=10))
    pool.send_events(build_event("job.updated", "a", priority=5))
    pool.run_until(HOUR)
    assert {job.priority for job in pool.scheduler.state.jobs.values()} == {5}


def test_a_task_id_cannot_collide_with_another_job():
    pool = PoolDriver(build_node("n"), build_job("a_3"), build_array("a", 5), build_array("b", 5, 1))
    assert pool.get_last_decision(Reject, "a").code == "duplicate"
    pool.send_events(build_job("b_0"), build_job("b_4"), build_job("b_5"), build_job("b_04"), build_array("b", 5, 1))
    assert [refusal.split()[2] for refusal in pool.refusals] == ["b_0", "b_4"]
    assert pool.get_running_jobs() == {"a_3", "b_0", "b_5", "b_04"}


def test_give_up_after_applies_only_until_the_first_task_starts():
    pool = PoolDriver(build_node("n", 1), build_array("a", 3, runtime=100, give_up_after=10))
    pool.send_events(build_array("b", 3, runtime=100, give_up_after=10))
    pool.run_until(HOUR)
    assert [pool.get_job_state(name) for name in ("a", "b", "b_2")] == ["finished", "rejected", "rejected"]
    pool.assert_no_allocations()


def test_a_task_that_ran_after_the_backup_is_not_placed_again():
    pool = PoolDriver(build_node("n"), build_array("a", 3, 1))
    pool.send_events(build_node("n", running=[{"job": "a_1", "cpu": 1}]), now=5)
    pool.send_events(build_event("job.finished", "a_0"))
    for name in ("a_1", "a_2"):
        pool.send_events(build_event("job.finished", name))
    assert [place.job for place in pool.get_decisions(Place)] == ["a_0", "a_2"]
    assert pool.get_last_decision(End, "a").tasks == TaskCounts(3, 0, 0)


@pytest.mark.parametrize("seed", range(8))
def test_progress_matches_the_tasks_under_failures_cancels_and_restarts(seed):
    generator = random.Random(seed)
    count, max_running = generator.randint(1, 30), generator.randint(1, 6)
    pool = PoolDriver(build_node("n"), build_array("a", count, max_running, runtime=10, retries=seed % 2))
    pool.executors.failure_injector = lambda *_: 0.5 if generator.random() < 0.2 else None
    while pool.get_job_state("a") == "waiting":
        if (draw := generator.random()) < 0.2:
            pool.restart_scheduler()
        elif draw < 0.4:
            pool.send_events(build_event("job.cancelled", f"a_{generator.randrange(count)}" if draw > 0.21 else "a"))
        pool.run_until(pool.now + 7)
        assert pool.scheduler.state.jobs["a"].array.running_count == len(pool.scheduler.state.live_jobs) <= max_running
    *task_ends, end = pool.get_decisions(End)
    finished = {task_end.job for task_end in task_ends if task_end.outcome == "finished"}
    unsuccessful = pool.scheduler.state.jobs["a"].array.list_unsuccessful_indexes()
    assert unsuccessful == [index for index in range(count) if f"a_{index}" not in finished]
    assert len({task_end.job for task_end in task_ends}) == len(task_ends)
    assert (end.job, end.tasks.finished, end.tasks.failed + end.tasks.cancelled) == (
        "a",
        len(finished),
        len(unsuccessful),
    )
    pool.assert_no_allocations()
    pool.assert_store_is_consistent()
