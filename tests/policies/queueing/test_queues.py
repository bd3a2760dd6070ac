from collections import Counter

import msgspec
import pytest

from policies.contract.convert import convert_value
from policies.contract.decisions import Defer, Reject
from policies.contract.values import HOUR
from policies.queries import entity_queries
from policies.queueing.queues import compute_gini
from policies.settings.policy import PolicySettings
from policies.settings.queue_validation import check_queues
from tests.policies.pool_driver import PoolDriver, build_job, build_node


def build_queue_jobs(queue, count, **fields):
    return [build_job(f"{queue}:{index}", queue=queue, **fields) for index in range(count)]


def count_running_by_queue(pool):
    return Counter(name.split(":")[0] for name in pool.get_running_jobs())


def test_gpu_shares_count_against_a_hard_limit():
    pool = PoolDriver(build_node("n", gpu=4), queues={"default": {"limit": {"gpu": 1}}})
    pool.send_events(build_job("gang", gpu=0.6, replicas=2), build_job("a", gpu=0.6), build_job("b", gpu=0.6))
    assert (pool.get_running_jobs(), pool.get_last_decision(Defer, "b").code) == ({"a"}, "quota")
    assert all(
        "limit of 1 GPU" in decision.reason
        for decision in (pool.get_last_decision(Reject, "gang"), pool.get_last_decision(Defer, "b"))
    )


def test_parent_limit_applies_to_the_sum_of_its_children():
    queues = {"ml": {"limit": {"cpu": 4}}, "ml/a": {}, "ml/b": {}}
    pool = PoolDriver(build_node("n", 16), *build_queue_jobs("ml/a", 4), *build_queue_jobs("ml/b", 4), queues=queues)
    assert count_running_by_queue(pool) == {"ml/a": 2, "ml/b": 2}


def test_capacity_is_shared_by_weight_between_siblings():
    queues = {"ml": {"weight": 2}, "ml/a": {}, "ml/b": {"weight": 3}, "web": {}}
    pool = PoolDriver(
        build_node("n", 12),
        *build_queue_jobs("web", 12),
        *build_queue_jobs("ml/a", 12),
        *build_queue_jobs("ml/b", 12),
        queues=queues,
    )
    assert count_running_by_queue(pool) == {"web": 4, "ml/a": 2, "ml/b": 6}
    assert entity_queries.build_queue_report(pool.scheduler).gini == pytest.approx(0, abs=0.01)


def test_dominant_resource_shares_are_equalized():
    pool = PoolDriver(
        build_node("n", 9, memory="18Gi"),
        *build_queue_jobs("a", 9, cpu=1, memory="4Gi"),
        *build_queue_jobs("b", 9, cpu=3, memory="1Gi"),
    )
    assert count_running_by_queue(pool) == {"a": 3, "b": 2}


def test_past_usage_affects_order_after_a_restart():
    pool = PoolDriver(build_node("n", 1), build_job("hog", queue="a", runtime=10 * HOUR))
    pool.run_until(10 * HOUR)
    pool.restart_scheduler()
    pool.send_events(build_job("a:1", queue="a"), build_job("b:1", queue="b"))
    assert pool.get_running_jobs() == {"b:1"}


def test_gpu_models_are_charged_in_gpu_units():
    nodes = [build_node("expensive", gpu=2, gpu_model="H100"), build_node("cheap", gpu=2, gpu_model="T4")]
    pool = PoolDriver(*nodes, queues={"q": {"limit": {"gpu": 3}}}, gpu_units={"H100": 4, "T4": 0.5})
    pool.send_events(*build_queue_jobs("q", 3, gpu=1))
    assert [pool.get_node_names(name) for name in pool.get_running_jobs()] == [["cheap"], ["cheap"]]
    assert entity_queries.build_queue_report(pool.scheduler).queues[0].use.gpu == 1


@pytest.mark.parametrize(
    ("job_fields", "code"),
    [({"queue": "mll"}, "queue"), ({"tier": "gold"}, "tier"), ({"user": "ada"}, "admission"), ({"cpu": 9}, "quota")],
)
def test_queue_rejects_jobs_that_violate_its_settings(job_fields, code):
    pool = PoolDriver(
        build_job("first", queue="ml", user="ada"), queues={"ml": {"max_jobs_per_user": 1, "limit": {"cpu": 8}}}
    )
    pool.send_events(build_job("second", queue="ml") | job_fields)
    assert pool.get_last_decision(Reject, "second").code == code


def test_changed_limits_do_not_stop_running_jobs():
    pool = PoolDriver(build_node("n"), *build_queue_jobs("q", 4), queues={"q": {"limit": {"cpu": 2}}})
    for limit, expected_count in ((1, 2), (3, 3)):
        changed = convert_value({"queues": {"q": {"limit": {"cpu": limit}}}}, PolicySettings)
        pool.scheduler.apply_settings(msgspec.structs.replace(pool.settings, queues=changed.queues))
        pool.send_events()
        assert len(pool.get_running_jobs()) == expected_count


def test_children_guarantees_above_the_parent_are_rejected():
    queues = {"ml": {"guarantee": {"gpu": 4}}, "ml/a": {"guarantee": {"gpu": 3}}, "ml/b": {"guarantee": {"gpu": 3}}}
    with pytest.raises(ValueError, match="below `ml`"):
        check_queues(convert_value({"queues": queues}, PolicySettings).queues)


def test_gini_coefficient_of_equal_and_concentrated_values():
    assert (compute_gini([2, 2]), compute_gini([0, 0, 0, 8]), compute_gini([])) == (0, 0.75, 0)


def test_jobs_of_a_removed_queue_wait_until_it_is_restored():
    queues = {"a": {"limit": {"cpu": 1}}, "b": {}}
    pool = PoolDriver(
        build_node("n"),
        build_job("first", queue="a", runtime=60),
        build_job("second", queue="a", runtime=60),
        queues=queues,
    )
    pool.scheduler.apply_settings(convert_value({"queues": {"b": {}}}, PolicySettings))
    pool.run_until(HOUR)
    assert "no longer in the settings" in pool.get_defer_reason("second")
    pool.scheduler.apply_settings(pool.settings)
    pool.send_events()
    assert pool.get_running_jobs() == {"second"}


def test_gpu_memory_shares_above_the_limit_are_rejected():
    gang = build_job("gang", gpu_memory="48Gi", replicas=2)
    pool = PoolDriver(build_node("n", gpu=8, gpu_memory="80Gi"), gang, queues={"default": {"limit": {"gpu": 1}}})
    assert "hard limit of 1 GPU" in pool.get_last_decision(Reject).reason


def test_idle_queues_are_evicted_at_max_queues(monkeypatch):
    for module in ("policies.scheduler.cycle", "policies.scheduler.admission"):
        monkeypatch.setattr(f"{module}.MAX_QUEUES", 3)
    pool = PoolDriver(build_node("n"), *(build_job(name, queue=name, runtime=60) for name in "abcd"))
    assert pool.get_last_decision(Reject).job == "d"
    pool.run_until(30 * 24 * HOUR)
    pool.send_events(build_job("e", queue="e"))
    assert pool.get_running_jobs() == {"e"}
