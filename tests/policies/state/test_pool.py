import ast
from pathlib import Path

import pytest

import policies.scheduler
from policies.planner.interface import Planner
from policies.state.records import Job, Node
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


class DeferringPlanner(Planner):
    def should_plan_job(self, now, job):
        return job.id == "deferred"


def test_waiting_job_has_exactly_one_wait_state():
    pool = PoolDriver(build_node("n"), build_job("victim", memory="64Gi", tier="bronze"), planner=DeferringPlanner())
    pool.send_events(
        build_job("blocked", after=["victim"]),
        build_job("deferred"),
        build_job("queued", 8),
        build_job("preempting", memory="64Gi", tier="gold"),
    )
    wait_states = pool.scheduler.state.wait_states
    assert wait_states == {name: name for name in ("blocked", "deferred", "queued", "preempting")}
    pool.assert_store_is_consistent()

    pool.send_events(build_event("job.stopped", "victim"), build_event("job.cancelled", "deferred"))
    assert wait_states == {"victim": "queued", "blocked": "blocked", "queued": "queued"}
    pool.assert_store_is_consistent()


def test_journal_reproduces_jobs_after_each_transition():
    pool = PoolDriver(build_node("a"), build_node("b"))
    for event in (
        build_job("gang", 4, replicas=2, retries=1),
        build_job("child", after=["gang"]),
        build_event("job.started", "gang"),
        build_event("job.updated", "child", priority=3),
        build_event("job.failed", "gang", replica=0),
        build_event("node.down", "b"),
        build_event("job.cancelled", "gang"),
    ):
        pool.send_events(event, now=pool.now + 1)
        pool.assert_store_is_consistent()


def test_store_refuses_transition_that_lifecycle_table_omits():
    state = PoolDriver(build_job("waiting")).scheduler.state
    with pytest.raises(KeyError):
        state.request_stop(state.jobs["waiting"], "preempted", 0, uses_retry=False)


def test_scheduler_assigns_no_record_field():
    record_fields = {*Job.__struct_fields__, *Node.__struct_fields__}
    assignments = [
        f"{path.name}:{node.lineno}"
        for path in Path(policies.scheduler.__file__).parent.glob("*.py")
        if path.name != "admission.py"  # it initializes a record before the store receives it
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in record_fields
        and ast.unparse(node.value) not in ("self", "decision", "pending")
    ]
    assert assignments == []
