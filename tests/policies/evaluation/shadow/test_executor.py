from itertools import permutations
from typing import Any

import msgspec
import pytest

from policies.contract.decisions import AnyDecision, End, Place, Stop
from policies.contract.parse import parse_event
from policies.evaluation.shadow.comparison import ComparedJob, ShadowComparison
from policies.evaluation.shadow.executor import ShadowExecutor
from policies.evaluation.shadow.observed_outcomes import ObservedOutcome, convert_to_report
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node, parse_timestamp
from tests.streams.offline.simulation.event_files import HOUR, build_carbon_drop_events


class ShadowPoolDriver(PoolDriver):
    """Drives a shadow scheduler. `send_live_events` delivers events as read from the live topics."""

    def __init__(self, *events: dict[str, Any]) -> None:
        super().__init__()
        self.shadow_executor = ShadowExecutor(self.scheduler.state, {})
        self.send_live_events(*events)

    def send_live_events(self, *events: dict[str, Any], now: float | None = None) -> None:
        now = self.now if now is None else now
        self.run_until(now)
        self.run_shadow_round(now, *events)
        self.run_until(now)

    def run_until(self, end_time: float) -> None:
        while (
            wake_time := max(
                min(self.shadow_executor.get_next_wake_time(), self.scheduler.get_next_wake() or 1e18), self.now
            )
        ) <= end_time:
            self.run_shadow_round(wake_time)

    def run_shadow_round(self, now: float, *events: dict[str, Any]) -> None:
        parsed = [parse_event(event, now) for event in events]
        shadow_events = [
            *self.shadow_executor.pop_due_events(now),
            *filter(None, (self.shadow_executor.translate_event(now, event, event.time) for event in parsed)),
        ]
        self.shadow_executor.apply_decisions(now, self.send_events(*shadow_events, now=now))
        assert not self.refusals

    def get_end_result(self, name: str) -> tuple[str, float]:
        return self.get_last_decision(End, name).outcome, parse_timestamp(self.get_last_decision(End, name).time)


def test_later_shadow_attempt_has_the_real_runtime() -> None:
    shadow = ShadowPoolDriver(
        build_node("n"),
        build_job("a", 4),
        build_job("b", 4),
        build_event("job.started", "a"),
        build_event("job.started", "b"),
    )
    shadow.send_live_events(build_event("job.finished", "b"), now=30)
    shadow.send_live_events(build_event("job.finished", "a"), now=100)
    shadow.run_until(1_000)
    assert (shadow.get_end_result("a"), shadow.get_end_result("b")) == (("finished", 100), ("finished", 130))
    assert not shadow.shadow_executor.outcomes
    shadow.assert_no_allocations()


def test_shadow_attempt_has_the_real_draw_and_progress_reports_end_nothing() -> None:
    node = build_node("n", gpu=1, gpu_power_limit_range=[100, 300])
    shadow = ShadowPoolDriver(node, build_job("a", gpu=1, slowable=True), build_event("job.started", "a"))
    shadow.send_live_events(build_event("job.progress", "a", energy_kwh=0.05), now=HOUR / 2)
    assert shadow.get_running_jobs() == {"a"}
    shadow.send_live_events(build_event("job.finished", "a", energy_kwh=0.1), now=HOUR)
    assert shadow.scheduler.accounting.compute_totals(HOUR)["measured_kwh"] == pytest.approx(0.1)
    assert shadow.scheduler.state.get_node_spec("n").gpu_power_limit_range is None


def test_task_that_the_shadow_creates_late_has_its_real_runtime() -> None:
    starts = [build_event("job.started", f"array_{index}") for index in range(300)]
    shadow = ShadowPoolDriver(build_node("n"), build_job("array", 4, array={"count": 300}), *starts)
    shadow.send_live_events(*(start | {"type": "job.finished"} for start in starts), now=60)
    shadow.run_until(10 * HOUR)
    assert shadow.get_end_result("array") == ("finished", 300 * 60)


def test_estimate_is_used_only_if_the_real_attempt_lags_far_behind() -> None:
    shadow = ShadowPoolDriver(
        build_node("n"),
        build_job("deferred", runtime=100),
        build_job("overrun", runtime=100),
        build_event("job.started", "overrun"),
    )
    shadow.send_live_events(build_event("job.finished", "overrun"), now=500)
    shadow.send_live_events(build_event("job.started", "deferred"), build_event("job.finished", "deferred"), now=9_000)
    assert (shadow.get_end_result("deferred"), shadow.get_end_result("overrun")) == (
        ("finished", 100),
        ("finished", 500),
    )
    assert not shadow.shadow_executor.outcomes


def test_real_heartbeats_keep_nodes_alive_and_shadow_placements_intact() -> None:
    def build_heartbeats(running_node: str) -> list[dict[str, Any]]:
        return [build_node(name, running=[{"job": "a", "attempt": 3}] * (name == running_node)) for name in ("n", "m")]

    shadow = ShadowPoolDriver(*build_heartbeats(""), build_job("a", payload={"command": ["true"]}))
    assert shadow.get_last_decision(Place).payload is None
    (other_node,) = {"n", "m"} - set(shadow.get_node_names("a"))
    for time in range(60, 3_600, 60):
        shadow.send_live_events(*build_heartbeats(other_node), now=time)
    assert not shadow.get_decisions(Stop)
    shadow.send_live_events(build_event("job.finished", "a", attempt=3), now=3_600)
    assert shadow.get_end_result("a") == ("finished", 3_600)


def test_shadow_stops_are_confirmed_and_a_failed_job_is_cancelled() -> None:
    shadow = ShadowPoolDriver(build_node("n"), build_job("a", 4, retries=1), build_event("job.started", "a"))
    shadow.send_live_events(build_event("job.failed", "a"), build_event("job.started", "a", attempt=2), now=10)
    assert shadow.get_running_jobs() == {"a"}
    shadow.send_live_events(build_event("job.failed", "a", attempt=2), now=20)
    assert shadow.get_end_result("a") == ("cancelled", 20)
    shadow.assert_no_allocations()


def test_first_start_does_not_rerun_historical_jobs() -> None:
    shadow = ShadowPoolDriver(build_node("n"))
    old_events = [
        event
        for name in ("a", "b", "c")
        for event in (
            build_job(name, 4, time=0),
            build_event("job.started", name, time=0),
            build_event("job.finished", name, time=HOUR),
        )
    ]
    shadow.send_live_events(
        *old_events,
        build_job("going", 4, time=0, after=["c"]),
        build_event("job.started", "going", time=HOUR),
        now=9 * HOUR,
    )
    assert shadow.get_running_jobs() == {"going"}
    shadow.send_live_events(build_event("job.finished", "going"), now=10 * HOUR)
    assert shadow.get_end_result("going") == ("finished", 10 * HOUR)


def test_shadow_executor_resumes_from_its_journal() -> None:
    shadow = ShadowPoolDriver(build_node("n"), build_job("a", 4), build_job("b", 4), build_event("job.started", "b"))
    shadow.send_live_events(build_event("job.finished", "b"), now=30)
    journalled = msgspec.msgpack.encode(shadow.shadow_executor.pop_changes())
    shadow.restart_scheduler()
    shadow.shadow_executor = ShadowExecutor(
        shadow.scheduler.state, msgspec.msgpack.decode(journalled, type=dict[str, ObservedOutcome])
    )
    shadow.send_live_events(build_event("job.cancelled", "a"), now=50)
    shadow.run_until(1_000)
    assert shadow.get_end_result("b") == ("finished", 80)


def build_outcome(*reports: dict[str, Any]) -> ObservedOutcome:
    outcome = ObservedOutcome()
    for report in reports:
        outcome.record_report(parse_event(report))
    return outcome


def test_reports_are_order_independent_and_idempotent() -> None:
    spec = parse_event(build_job("a", replicas=2, pausable=True), 0)
    reports = [
        build_event("job.started", "a", time=10),
        build_event("job.stopped", "a", time=40),
        build_event("job.started", "a", time=100, attempt=2),
        build_event("job.finished", "a", time=110, attempt=2, replica=0),
        build_event("job.finished", "a", time=120, attempt=2, replica=1),
    ]
    assert {build_outcome(*order, *order).compute_work_seconds(spec, 999) for order in permutations(reports)} == {50}
    assert build_outcome(*reports).has_finished(spec)
    assert not build_outcome(*reports[:-1]).has_finished(spec)


def test_outage_between_decision_and_executor_is_not_runtime() -> None:
    pool = PoolDriver(build_node("n"), build_job("a"))
    place = pool.get_last_decision(Place)
    lost = Stop(time="1970-01-01T01:00:00Z", job="a", attempt=1, slots=place.slots, grace=0, cause="lost", reason="")
    executor_reports = build_event("job.started", "a", time=300), build_event("job.finished", "a", time=320)
    for order in permutations([convert_to_report(place), convert_to_report(lost), *map(parse_event, executor_reports)]):
        outcome = ObservedOutcome()
        for report in order:
            outcome.record_report(report)
        assert outcome.compute_work_seconds(parse_event(build_job("a"), 0), 2 * HOUR) == 20


def test_comparison_uses_the_real_runtime_on_both_sides() -> None:
    node_up, submit = build_node("n", region="DE"), build_job("a", runtime="10m", watts=1000, deadline=7.5 * HOUR)
    pool = PoolDriver(node_up, {"type": "pool.switch", "placing": False}, submit)
    pool.send_events({"type": "pool.switch", "placing": True}, now=6 * HOUR)
    outcome = build_outcome(build_event("job.started", "a", time=0), build_event("job.finished", "a", time=2 * HOUR))
    decisions: list[AnyDecision] = pool.decisions
    compared_jobs = [
        ComparedJob(parse_event(submit, 0), 0, (), observed, decisions) for observed in (outcome, ObservedOutcome())
    ]
    grid = [parse_event(event, 0) for event in build_carbon_drop_events(start=0)]
    report = ShadowComparison("default", pool.settings, {"n": parse_event(node_up, 0)}, grid, 24 * HOUR).build_report(
        compared_jobs
    )
    assert (report["compared"], report["later"], report["left_out"]) == (1, 1, {"has not finished in reality": 1})
    sides = {name: (row["real"], row["shadow"]) for name, row in report["measures"].items()}
    assert sides == {
        "carbon_kg": pytest.approx((0.8, 0.2)),
        "wait_s": (0, 6 * HOUR),
        "late": (0, 1),
        "cost": (None, None),
    }
