from typing import Any

import pytest

from policies.contract.decisions import Defer, End, Place, Stop
from policies.contract.parse import parse_event
from policies.errors import LowtideError
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


def build_external_job(name: str, blocked_by: str | None = None, **fields: Any) -> dict[str, Any]:
    return build_job(name, external={"scheduler": "Slurm", "blocked_by": blocked_by}, **fields)


def test_an_external_job_is_never_placed_and_its_reported_attempt_takes_capacity():
    pool = PoolDriver(build_node("a"), build_node("b"), build_external_job("1", cpu=4, replicas=2))
    pool.run_until(600)
    assert not pool.get_decisions(Place)
    assert pool.get_defer_reason("1") == "It is not deferred, and starts when Slurm selects it."

    starts = [build_event("job.started", "1", node=node, replica=index, time=500) for index, node in enumerate("ba")]
    pool.send_events(*starts, build_job("native"))
    assert [slot.node for slot in pool.get_last_decision(Place, "1").slots] == ["b", "a"]
    assert pool.get_running_jobs() == {"1"}

    pool.send_events(build_event("job.finished", "1", time=590))
    assert "finished after 1.5 min" in pool.get_last_decision(End, "1").reason
    assert pool.get_running_jobs() == {"native"}
    pool.assert_store_is_consistent()


def test_replicas_on_one_node_are_given_different_gpus():
    pool = PoolDriver(build_node("a", gpu=4), build_external_job("1", gpu=2, replicas=2))
    pool.send_events(*(build_event("job.started", "1", node="a", replica=index) for index in range(2)))
    assert [slot.gpus for slot in pool.get_last_decision(Place, "1").slots] == [(0, 1), (2, 3)]


def test_a_requeue_uses_no_retry_even_within_one_cycle():
    pool = PoolDriver(build_node("a"), build_external_job("1"))
    pool.send_events(
        build_event("job.started", "1", node="a", time=10),
        build_event("job.stopped", "1", time=20),
        build_event("job.started", "1", node="a", attempt=2, time=30),
        build_event("job.finished", "1", attempt=2, time=40),
        now=50,
    )
    assert [decision.attempt for decision in pool.get_decisions(Place)] == [1, 2]
    assert pool.get_last_decision(End).outcome == "finished"
    assert not pool.get_decisions(Stop)
    assert not pool.refusals
    pool.assert_no_allocations()


def test_a_changed_submit_edits_a_waiting_external_job_and_survives_a_restart():
    pool = PoolDriver(build_node("a"), build_external_job("1", "a hold", queue="physics"))
    assert (pool.get_last_decision(Defer).code, pool.get_defer_reason("1")) == (
        "dependency",
        "It waits in Slurm: a hold.",
    )
    pool.send_events(build_external_job("1", cpu=3, queue="chemistry"), now=5)
    assert pool.get_last_decision(Defer).code == "capacity"
    pool.restart_scheduler()
    pool.send_events(build_event("job.started", "1", node="a"), build_external_job("1", cpu=1), now=9)
    assert [decision.cpu for decision in pool.get_decisions(Place)] == [3]
    pool.send_events(build_event("job.finished", "1"), now=20)
    assert not pool.refusals
    pool.assert_no_allocations()


def test_an_external_job_cannot_ask_for_what_only_lowtide_could_enforce():
    with pytest.raises(LowtideError, match="`external` job cannot have"):
        parse_event(build_external_job("1", pausable=True), 0)
