"""A pool driver with the production planner and grid forecaster."""

from collections.abc import Sequence
from typing import Any, cast

import msgspec

from forecasting.grid import GridForecaster
from policies.contract.convert import convert_value
from policies.contract.decisions import AnyDecision, Place
from policies.contract.events import Grid
from policies.contract.parse import parse_event
from policies.contract.values import HOUR
from policies.planner.factory import build_planner
from policies.queries.carbon_queries import build_savings_report
from policies.scheduler.cycle import Scheduler
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import StateChanges
from tests.policies.pool_driver import PoolDriver


def build_grid_events(
    region: str, field: str, values: Sequence[float], start: float = 0, step: float = HOUR, **fields: Any
) -> list[dict[str, Any]]:
    return [
        {"type": "grid", "region": region, "start": start + index * step, "duration": step, field: value, **fields}
        for index, value in enumerate(values)
    ]


class GridPoolDriver(PoolDriver):
    """A pool driver that also accepts grid events, and re-raises any exception of the planner."""

    def __init__(self, *events: dict[str, Any], now: float = 0, **settings: Any) -> None:
        super().__init__()
        self.settings = convert_value({"scaling": {"enabled": False}} | settings, PolicySettings)
        self.restart_scheduler(now)
        self.send_events(*events)

    def send_events(self, *events: Any, now: float | None = None) -> list[AnyDecision]:
        self.now = self.now if now is None else now
        parsed = [parse_event(event, self.now) if isinstance(event, dict) else event for event in events]
        self.scheduler.observe_grid(self.now, [event for event in parsed if isinstance(event, Grid)])
        decisions = super().send_events(*(event for event in parsed if not isinstance(event, Grid)))
        if fault := self.scheduler.planner_fault:
            raise fault
        return decisions

    def restart_scheduler(self, now: float | None = None) -> None:
        self.now = self.now if now is None else now
        state = PoolState("default")
        for entry in self.journal:
            state.apply_changes(msgspec.msgpack.decode(entry, type=StateChanges))
        self.planner = build_planner(state, self.settings, GridForecaster())
        self.scheduler = Scheduler(state, self.settings, self.planner, self.now)

    def get_savings(self) -> dict[str, Any]:
        return msgspec.to_builtins(build_savings_report(self.scheduler, self.now))

    def get_regions(self, job_id: str) -> list[str]:
        return [placement.region for placement in self.get_decisions(Place, job_id)]

    def get_end_time(self, job_id: str) -> float:
        return cast(float, self.scheduler.state.jobs[job_id].end_time)
