from pathlib import Path
from typing import Any

import msgspec
import pytest

from policies.contract.convert import convert_value
from policies.contract.decisions import Rollback, Stop
from policies.contract.parse import parse_event
from policies.planner.baselines import ThresholdPlanner
from policies.planner.factory import build_planner
from policies.queries.canary_report import build_canary_report
from policies.scheduler.cycle import Scheduler
from policies.scheduler.planner_guard import start_canary
from policies.settings.policy import PolicySettings
from tests.policies.pool_driver import PoolDriver, build_job, build_node
from tests.streams.offline.simulation.event_files import (
    HOUR,
    build_carbon_drop_events,
    build_flexible_workload,
    invoke_cli,
    invoke_cli_json,
    read_json_lines,
    write_event_file,
)

DEFERRING_CANARY = {"share": 0.5, "settings": {"planner": {"hold": True}}}


class CanaryPoolDriver(PoolDriver):
    """A pool whose control arm defers no job."""

    def __init__(self, canary: dict[str, Any] | None, *grid: dict[str, Any]) -> None:
        super().__init__(build_node("n1", 1000, region="DE"))
        self.grid = [parse_event(event, 0) for event in (*build_carbon_drop_events(start=0), *grid)]
        self.restart_with_canary(canary)

    def restart_with_canary(self, canary: dict[str, Any] | None) -> None:
        self.settings = convert_value({"planner": {"hold": False}, "canary": canary}, PolicySettings)
        self.restart_scheduler()
        state = self.scheduler.state
        planner = build_planner(state, self.settings)
        canary_planner = start_canary(state, self.settings, planner, build_planner, self.now)
        self.scheduler = Scheduler(state, self.settings, planner, self.now, canary_planner)
        self.scheduler.observe_grid(self.now, self.grid)

    def submit_jobs(self, prefix: str, count: int = 100, **fields: Any) -> set[str]:
        """Submit `count` flexible jobs, and return the ids of those that are not running a second later."""
        names = {f"{prefix}{number}" for number in range(count)}
        self.send_events(
            *(build_job(name, runtime="1h", deadline=20 * HOUR, watts=1000, **fields) for name in sorted(names))
        )
        self.run_until(self.now + 1)
        return names - self.get_running_jobs()

    def get_report(self) -> Any:
        return msgspec.to_builtins(build_canary_report(self.scheduler, self.now))


def test_arm_assignment_matches_share_and_survives_restart() -> None:
    pool = CanaryPoolDriver(DEFERRING_CANARY | {"share": 0.2, "extra_wait": "1d"})
    deferred = pool.submit_jobs("j", 400)
    assert 55 < len(deferred) < 105
    pool.restart_with_canary(DEFERRING_CANARY | {"share": 0.2, "extra_wait": "1d"})
    pool.send_events()
    pool.run_until(2 * HOUR)
    assert {name for name, item in pool.scheduler.state.jobs.items() if item.state == "waiting"} == deferred
    assert CanaryPoolDriver(DEFERRING_CANARY | {"share": 0.2, "name": "other"}).submit_jobs("j", 400) != deferred


def test_report_measures_both_groups_and_the_ledger_counts_each_job_once() -> None:
    pool = CanaryPoolDriver(DEFERRING_CANARY | {"extra_wait": "1d"})
    deferred = pool.submit_jobs("j")
    pool.run_until(24 * HOUR)
    view = pool.get_report()
    assert (view["state"], view["jobs"]) == ("running", {"control": 100 - len(deferred), "canary": len(deferred)})
    assert view["measures"]["carbon_saved_kg"]["interval"] == pytest.approx((0.3, 0.3), abs=1e-3)
    assert view["measures"]["wait_s"]["interval"][0] > 5 * HOUR
    totals = pool.scheduler.accounting.compute_totals(pool.now)
    assert (totals["energy_kwh"], totals["carbon_kg"]) == pytest.approx((100, 40 - 0.3 * len(deferred)))


def test_longer_waits_cause_permanent_rollback_before_jobs_start() -> None:
    pool = CanaryPoolDriver(DEFERRING_CANARY)
    deferred = pool.submit_jobs("j")
    pool.run_until(HOUR / 2 + 1)
    assert "its jobs wait" in pool.get_last_decision(Rollback).reason
    assert deferred <= pool.get_running_jobs()
    pool.restart_with_canary(DEFERRING_CANARY)
    assert not pool.submit_jobs("k")
    assert (pool.get_report()["state"], len(pool.get_decisions(Rollback))) == ("rolled back", 1)
    pool.restart_with_canary(DEFERRING_CANARY | {"name": "second"})
    assert pool.submit_jobs("l")


def test_earlier_jobs_are_not_enrolled_and_removal_releases_canary_jobs() -> None:
    pool = CanaryPoolDriver(None)
    pool.send_events({"type": "pool.switch", "placing": False})
    earlier = pool.submit_jobs("j")
    pool.restart_with_canary(DEFERRING_CANARY)
    pool.send_events({"type": "pool.switch", "placing": True})
    deferred = pool.submit_jobs("k")
    assert deferred
    assert earlier <= pool.get_running_jobs()
    pool.restart_with_canary(None)
    pool.send_events()
    pool.run_until(pool.now + 61)
    assert deferred <= pool.get_running_jobs()
    assert pool.get_report()["state"] == "removed"


def test_canary_whose_planner_fails_is_rolled_back(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(ThresholdPlanner, "plan", lambda *_: 1 / 0)
    pool = CanaryPoolDriver({"share": 0.5, "settings": {"policy": "threshold", "planner": {"hold": True}}})
    assert not pool.submit_jobs("j")
    assert "ZeroDivisionError" in pool.get_last_decision(Rollback).reason
    assert not pool.scheduler.modes


def test_power_cap_pauses_the_jobs_of_both_groups() -> None:
    power_limit = {"type": "grid", "region": "DE", "start": HOUR / 2, "power_limit": 0}
    pool = CanaryPoolDriver({"share": 0.5, "settings": {"objective": {"cost": 0}}}, power_limit)
    assert not pool.submit_jobs("j", 20, pausable=True)
    pool.run_until(HOUR / 2 + 1)
    assert len(pool.get_decisions(Stop)) == 20


def test_late_jobs_cause_rollback_in_simulation(tmp_path: Path) -> None:
    """The actual runtimes far exceed the stated ones, so deferred jobs miss their deadlines."""
    events = write_event_file(tmp_path / "events", build_flexible_workload(60, actual={"runtime": "9h"}))
    changes = ["planner.hold=false", "canary.share=0.3", "canary.extra_wait=2d", "canary.settings.planner.hold=true"]
    flags = [word for change in changes for word in ("--set", change)]
    (view,) = invoke_cli_json("simulate", events, *flags, "--out", tmp_path / "out")["canary"]
    assert "are late" in view["reason"]
    assert view["measures"]["late"]["interval"][0] > 0
    audits = [item["audit"] for item in read_json_lines(tmp_path / "out") if item["type"] == "place"]
    assert sum("canary" in audit for audit in audits) == view["jobs"]["canary"]
    assert len({audit["settings"] for audit in audits}) == 2
    assert invoke_cli_json("audit", "verify", tmp_path / "out")["ok"]
    assert "95% interval" in invoke_cli("simulate", events, *flags).stdout


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("share = 0.1\nsettings.scheduling.spare = 0", "`settings.scheduling` cannot apply to single jobs"),
        ("share = 0.1\nsettings.policy = 'fifo'", "orders the whole queue"),
        ("share = 0.1\nsettings.planner.hodl = true", "did you mean `hold`"),
        ("share = 0.1\nsettings.planner = 3", "canary.settings"),
        ("share = 10\nsettings.policy = 'threshold'", "canary.share"),
        ("share = 0.1", "missing required field `settings`"),
    ],
)
def test_invalid_canary_settings_are_rejected(tmp_path: Path, table: str, cause: str) -> None:
    (tmp_path / "c.toml").write_text(f"[canary]\n{table}")
    assert cause in invoke_cli("audit", "settings", "--config", tmp_path / "c.toml").stderr
