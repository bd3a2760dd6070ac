"""Tests team topic authorization in intake and in the scheduler."""

import time
from typing import Any

import orjson
import pytest

from policies.contract.decisions import End, Reject
from streams.settings.kafka import KafkaSettings, TeamSettings
from streams.worker.intake.teams import TeamRouter
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node
from tests.streams.worker.conftest import FakeKafkaRecord, create_worker_context
from tests.streams.worker.test_routing import get_rejections, get_routed_events

ARRIVAL_TIME = 1_000
TEAMS = {
    "ml": TeamSettings(job_prefix=""),
    "web": TeamSettings(queue="ops/web", isolations=("pci",)),
    "web-ops": TeamSettings(),
}
CONTEXT = create_worker_context(KafkaSettings(partitions=2, teams=TEAMS))


class TeamPoolDriver(PoolDriver):
    def __init__(self) -> None:
        super().__init__(build_node("n", cpu=4), build_job("theirs", queue="ops"))
        self.now = ARRIVAL_TIME

    def send_as_team(self, team: str, *team_events: Any, timestamp: float = ARRIVAL_TIME) -> list[str]:
        """Send `team_events` on the topic of `team`, and return the rejection reasons from intake and the scheduler."""
        router = TeamRouter(CONTEXT)
        router.route_records(
            [FakeKafkaRecord(CONTEXT.topics.teams[team], orjson.dumps(team_events), timestamp=int(timestamp * 1000))]
        )
        outgoing, refusal_count = router.flush_records(), len(self.refusals)
        self.routed = get_routed_events(outgoing)
        self.send_events(*self.routed)
        return [rejection["reason"] for rejection in get_rejections(outgoing)] + self.refusals[refusal_count:]


def test_a_team_submits_updates_and_cancels_its_own_jobs() -> None:
    pool = TeamPoolDriver()
    assert pool.send_as_team("ml", build_job("a"), build_job("b", 4, queue="ml/vision", isolation="ml/vision")) == []
    assert pool.send_as_team("ml", build_event("job.updated", "b", priority=3), build_event("job.cancelled", "b")) == []
    assert pool.send_as_team("web", build_job("web-1", isolation="pci")) == []
    jobs = pool.scheduler.state.jobs
    assert (jobs["a"].state, jobs["a"].spec.queue, jobs["web-1"].spec.queue) == ("running", "ml", "ops/web")
    assert (jobs["b"].priority, pool.get_last_decision(End, "b").outcome) == (3, "cancelled")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"queue": "ops"}, "may use the queue ml and those below it, not ops"),
        ({"queue": "mlx"}, "not mlx"),
        ({"queue": "ops", "within_queue": "ops"}, "not ops"),
        ({"tier": "gold"}, "may use the tier silver or bronze, not gold"),
        ({"isolation": "pci"}, "may use the isolation ml"),
        ({"cpu": "lots"}, "is not a quantity"),
    ],
)
def test_submit_outside_the_binding_is_rejected_once(fields: dict[str, Any], reason: str) -> None:
    pool = TeamPoolDriver()
    for _ in range(2):
        (refusal,) = pool.send_as_team("ml", build_job("a") | fields)
        assert reason in refusal
    (reject,) = pool.get_decisions(Reject, "a")
    assert reason in reject.reason


@pytest.mark.parametrize(
    "event",
    [
        build_event("job.cancelled", "theirs"),
        build_event("job.cancelled", "theirs", within_queue="ops"),
        build_event("job.cancelled", "theirs", within_queue=None),
        build_event("job.updated", "theirs", priority=-5),
        build_job("theirs", queue="ops"),
        build_job("theirs", cpu="invalid"),
        {"specversion": "1.0", "id": "1", "source": "x", "type": "job.cancelled", "data": {"job": "theirs"}},
        *(
            build_event(f"job.{report}", name)
            for report in ("finished", "failed", "stopped")
            for name in ("theirs", "own")
        ),
        build_event("node.down", "n"),
        build_node("n", cpu=400),
        {"type": "pool.switch", "placing": False},
        {"type": "metric", "node": "n", "cpu": 1},
        {"type": "grid", "region": "DE", "power_limit": 0},
    ],
)
def test_team_cannot_modify_other_jobs_nodes_or_pool_state(event: dict[str, Any]) -> None:
    pool = TeamPoolDriver()
    pool.send_as_team("ml", build_job("own"))
    decisions, entries = len(pool.decisions), len(pool.journal)
    assert pool.send_as_team("ml", event)
    assert (len(pool.decisions), len(pool.journal), pool.get_running_jobs()) == (
        decisions,
        entries,
        {"theirs", "own"},
    )


def test_early_cancel_does_not_apply_to_another_teams_job() -> None:
    pool = TeamPoolDriver()
    pool.send_as_team("ml", build_event("job.cancelled", "nightly"))
    pool.restart_scheduler()
    pool.send_events(build_job("nightly", queue="ops"))
    assert "nightly" in pool.get_running_jobs()


@pytest.mark.parametrize(
    "event", [build_job("web-1", pool="new"), build_job("web-1", cpu="?", pool="new"), build_job("nightly", "?")]
)
def test_submit_outside_the_binding_creates_no_pool_and_reserves_no_id(event: dict[str, Any]) -> None:
    pool = TeamPoolDriver()
    assert pool.send_as_team("web", event)
    assert pool.routed == []


@pytest.mark.parametrize("cpu", [1, "invalid"])
@pytest.mark.parametrize(("team", "owner"), [("web-ops", "web"), ("web", "web-ops"), ("ml", "web")])
def test_a_team_cannot_take_another_teams_id(team: str, owner: str, cpu: Any) -> None:
    pool, job_id = TeamPoolDriver(), f"{owner}-nightly"
    assert pool.send_as_team(team, build_job(job_id, cpu))
    assert pool.send_as_team(owner, build_job(job_id)) == []
    assert job_id in pool.get_running_jobs()


def test_a_team_can_cancel_its_job_whose_id_lacks_the_prefix() -> None:
    pool = TeamPoolDriver()
    pool.send_events(build_job("nightly", queue="ops/web"))
    assert pool.send_as_team("web", build_event("job.cancelled", "nightly")) == []
    assert "nightly" not in pool.get_running_jobs()


def test_team_event_time_is_clamped_to_its_arrival_time() -> None:
    pool = TeamPoolDriver()
    pool.send_as_team(
        "ml",
        build_job("a", time=1),
        build_job("b", time=ARRIVAL_TIME - 5),
        build_event("job.updated", "a", priority=1, time=10**9),
    )
    assert [event.time for event in pool.routed] == [ARRIVAL_TIME - 60, ARRIVAL_TIME - 5, ARRIVAL_TIME]
    pool.send_as_team("ml", build_event("job.updated", "a", priority=2), timestamp=time.time() + 10**6)
    assert pool.routed[0].time <= time.time()
