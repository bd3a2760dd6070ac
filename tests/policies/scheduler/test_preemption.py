import pytest

from policies.accounting.actions import PlacementDenial
from policies.contract.decisions import Place, Stop
from policies.contract.values import HOUR, MINUTE
from policies.planner.interface import Planner
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node

GUARANTEES = {"a": {"guarantee": {"cpu": 15}}, "b": {"guarantee": {"cpu": 15}}, "c": {}}


def list_stopped_jobs(pool):
    return sorted(stop.job for stop in pool.get_decisions(Stop))


def build_queue_jobs(queue, count, tag=""):
    return [build_job(f"{queue}{tag}{index}", queue=queue) for index in range(count)]


def test_gold_preempts_the_fewest_victims():
    pool = PoolDriver(
        build_node("n", 8),
        build_job("big", 4, pausable=True),
        *(build_job(f"small{index}", pausable=True) for index in range(4)),
    )
    pool.send_events(build_job("gold", 4, tier="gold"), now=HOUR)
    pool.run_until(HOUR)
    assert (list_stopped_jobs(pool), pool.get_job_state("gold")) == (["big"], "running")


def test_gold_preempts_bronze_before_silver():
    pool = PoolDriver(
        build_node("n", gpu=2), build_job("silver", gpu=1, pausable=True), build_job("bronze", gpu=1, tier="bronze")
    )
    pool.send_events(build_job("gold", gpu=1, tier="gold"), now=HOUR)
    assert list_stopped_jobs(pool) == ["bronze"]


@pytest.mark.parametrize("holder", [{}, {"tier": "gold", "pausable": True}])
def test_no_preemption_unless_the_preemptor_then_fits(holder):
    pool = PoolDriver(build_node("n"), build_job("stays", 2, **holder), build_job("could go", 2, pausable=True))
    pool.send_events(build_job("gold", 4, tier="gold"), now=HOUR)
    assert list_stopped_jobs(pool) == []


def test_attempt_is_preempted_only_after_min_runtime():
    pool = PoolDriver(build_node("n"), build_job("young", 4, pausable=True))
    pool.send_events(build_job("gold", 4, tier="gold"), now=1)
    pool.run_until(HOUR)
    assert pool.get_start_time("gold") == 5 * MINUTE


def test_preemption_respects_its_rate_limit():
    pool = PoolDriver(
        build_node("n"),
        *(build_job(f"s{index}", pausable=True) for index in range(4)),
        scheduling={"max_preemptions": 2},
    )
    pool.send_events(*(build_job(f"g{index}", tier="gold") for index in range(4)), now=HOUR)
    pool.run_until(2 * HOUR)
    assert [pool.get_start_time(f"g{index}") - HOUR for index in range(4)] == [0, 0, 60, 60]


def test_preempted_job_keeps_its_retries_and_progress():
    pool = PoolDriver(build_node("n"), build_job("silver", 4, pausable=True, runtime="2h"))
    pool.send_events(build_job("gold", 4, tier="gold", runtime="1h"), now=HOUR)
    pool.run_until(3 * HOUR)
    assert (pool.get_job_state("silver"), pool.get_last_decision(Place).attempt) == ("finished", 2)


def test_freed_capacity_goes_to_the_preemptor_after_a_restart():
    pool = PoolDriver(build_node("n"), build_job("v1", 2, pausable=True), build_job("v2", 2, pausable=True))
    pool.send_events(build_job("gold", 4, tier="gold"), build_job("small", runtime=1), now=HOUR)
    pool.restart_scheduler()
    pool.send_events(build_event("job.stopped", "v1"))
    pool.send_events(build_event("job.stopped", "v2"))
    assert (list_stopped_jobs(pool), pool.get_running_jobs()) == (["v1", "v2"], {"gold"})


def test_cancelled_preemptor_releases_its_claim():
    pool = PoolDriver(build_node("n"), build_job("victim", 4, pausable=True))
    pool.send_events(build_job("gold", 4, tier="gold"), now=HOUR)
    pool.send_events(build_event("job.cancelled", "gold"), build_job("next", 4, priority=1))
    pool.send_events(build_event("job.stopped", "victim"))
    assert pool.get_running_jobs() == {"next"}


def test_reclaim_takes_only_the_guaranteed_amount():
    pool = PoolDriver(build_node("n", 30), *build_queue_jobs("a", 30), queues=GUARANTEES)
    pool.send_events(*build_queue_jobs("b", 20), now=HOUR)
    pool.run_until(2 * HOUR)
    assert sum(name.startswith("b") for name in pool.get_running_jobs()) == len(list_stopped_jobs(pool)) == 15


def test_guarantee_is_reclaimed_under_a_full_parent_limit():
    queues = {"ml": {"limit": {"cpu": 4}}, "ml/a": {"guarantee": {"cpu": 2}}, "ml/b": {}}
    pool = PoolDriver(build_node("n", 30), *build_queue_jobs("ml/b", 4), queues=queues)
    pool.send_events(*build_queue_jobs("ml/a", 3), now=HOUR)
    pool.run_until(2 * HOUR)
    assert sorted(name[3] for name in pool.get_running_jobs()) == list("aabb")


@pytest.mark.parametrize("weights", [(1, 1), (0, 10_000_000), (10_000_000, 0)])
def test_preemption_does_not_loop(weights):
    queues = GUARANTEES | {"a": GUARANTEES["a"] | {"weight": weights[0]}, "c": {"weight": weights[1]}}
    pool = PoolDriver(build_node("n", 30), *build_queue_jobs("a", 25), *build_queue_jobs("c", 5), queues=queues)
    pool.send_events(*build_queue_jobs("a", 5, "more"), now=HOUR)
    for _ in range(100):
        pool.run_until(pool.now + 10 * MINUTE)
        pool.send_events()
    assert list_stopped_jobs(pool) == []


def test_defragmentation_migrates_the_fewest_pausable_jobs():
    pool = PoolDriver(
        build_node("a", gpu=4, labels={"is": "a"}),
        build_job("x", gpu=1, pausable=True),
        build_job("y", gpu=1, pausable=True),
    )
    pool.send_events(build_event("node.drain", "b"), build_node("b", gpu=4))
    pool.send_events(build_job("filler", gpu=2), build_event("node.resume", "b"))
    pool.send_events(build_job("z", gpu=1, pausable=True, runtime="9h"))
    pool.send_events(build_event("job.finished", "filler"), build_job("wide", gpu=4), now=10 * MINUTE)
    pool.run_until(10 * MINUTE)
    assert (list_stopped_jobs(pool), pool.get_last_decision(Stop).cause) == (["z"], "migrated")
    assert pool.get_running_jobs() == {"x", "y", "z", "wide"}


@pytest.mark.parametrize(
    "event", [build_event("job.updated", "gold", priority=5), {"type": "pool.switch", "deferring": False}]
)
def test_event_for_a_preempting_job_does_not_stop_a_second_victim(event):
    pool = PoolDriver(
        build_node("n1"), build_node("n2"), *(build_job(name, 4, pausable=True, runtime="2h") for name in "ab")
    )
    pool.send_events(build_job("gold", 4, tier="gold", runtime="10m"), now=600)
    pool.send_events(event, now=601)
    pool.run_until(30 * HOUR)
    pool.send_events(build_job("both", 4, replicas=2))
    assert len(list_stopped_jobs(pool)) == 1
    assert pool.get_job_state("both") == "running"


def test_no_preemption_for_a_job_that_would_lack_a_licence():
    holder, victim = build_job("holder", 4, resources={"l": 1}), build_job("victim", gpu=1, tier="bronze")
    pool = PoolDriver(build_node("n1", gpu=1), build_node("n2"), holder, victim, licences={"l": 1})
    pool.send_events(build_job("blocked", gpu=1, resources={"l": 1}), now=1)
    assert (list_stopped_jobs(pool), pool.get_running_jobs()) == ([], {"holder", "victim"})


def test_no_preemption_for_a_job_that_fails_planner_admission():
    class RejectingPlanner(Planner):
        def check_admission(self, now, job, region, slots):
            return PlacementDenial("budget", "It is over budget.") if job.id == "refused" else None

    pool = PoolDriver(build_node("n", gpu=1), build_job("victim", gpu=1, tier="bronze"), planner=RejectingPlanner())
    pool.send_events(build_job("refused", gpu=1), now=1)
    assert (list_stopped_jobs(pool), pool.get_running_jobs()) == ([], {"victim"})


def test_gold_preempts_bronze_for_queue_quota():
    queues = {"default": {"limit": {"cpu": 4}, "tiers": ["gold", "bronze"]}}
    pool = PoolDriver(build_node("n", 16), build_job("victim", 4, tier="bronze"), queues=queues)
    pool.send_events(build_job("gold", 4, tier="gold"), now=600)
    pool.run_until(700)
    assert pool.get_running_jobs() == {"gold"}


def test_cpu_guarantee_does_not_reclaim_gpus():
    queues = {"a": {"guarantee": {"cpu": 2}}, "b": {}}
    pool = PoolDriver(build_node("n", 64, gpu=8), build_job("training", gpu=8, queue="b"), queues=queues)
    pool.send_events(build_job("claimant", gpu=8, queue="a"), now=8 * HOUR)
    assert list_stopped_jobs(pool) == []
