"""A discrete-event simulation that runs the production scheduler over a list of events."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, cast

from policies.contract.events import ActualJobBehavior, Event, Grid, JobSubmitted, Metric, PoolEvent
from policies.contract.values import DAY
from policies.evaluation.simulation.executors import JobKey, SimulatedExecutors
from policies.evaluation.simulation.report import SimulationMetrics
from policies.placement.load_forecast_summary import LoadForecastSummary
from policies.planner.interface import Planner
from policies.scheduler.cycle import RoundResult, Scheduler
from policies.scheduler.planner_guard import start_canary
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState

STALL_TIMEOUT_SECONDS = 60 * DAY  # without an event or a job end, the run stops
BROADCAST_TYPES = (Metric, Grid)  # delivered to every pool


class LoadForecaster(Protocol):
    def observe_samples(self, samples: Sequence[Metric]) -> None: ...

    def set_harvested(self, node: str, time: float, share: float) -> None: ...

    def pop_load_summaries(self, now: float) -> Iterable[LoadForecastSummary]:
        """Return the forecasts issued since the last call."""
        ...


class Simulator:
    def __init__(
        self,
        events: Sequence[Event],
        actuals: Mapping[JobKey, ActualJobBehavior],
        settings: PolicySettings,
        create_planner: Callable[[PoolState, PolicySettings], Planner],
        forecaster: LoadForecaster | None = None,
    ) -> None:
        """`events` must be sorted by time."""
        self._events, self._forecaster = events, forecaster
        self.position = 0
        self.now = self._last_change_time = events[0].time if events else 0.0
        self.executors = SimulatedExecutors(actuals)
        self._metrics = SimulationMetrics(self.executors, actuals)
        self._has_jobs, self._is_recording = False, bool(actuals)
        pools = dict.fromkeys(event.pool for event in events if type(event) not in BROADCAST_TYPES) or ["default"]
        self.schedulers: dict[str, Scheduler] = {}
        for state in map(PoolState, pools):
            planner = create_planner(state, settings)
            canary = start_canary(state, settings, planner, create_planner, self.now)
            self.schedulers[state.name] = Scheduler(state, settings, planner, self.now, canary)
            self.schedulers[state.name].accounting.draws.limits_apply_without_readings = False

    def run_rounds(self, until: float = math.inf) -> Iterator[RoundResult]:
        """Yield the result of each round up to the time `until`. A later call resumes the simulation."""
        for scheduler in self.schedulers.values():  # without `until`, schedules end with the last event
            scheduler.schedules.max_period_start = (
                until if until < math.inf or not self._events else self._events[-1].time
            )
        while (now := self._get_next_time()) <= until and now < math.inf:
            self.now = now
            inputs = self._pop_inputs()
            for pool, scheduler in self.schedulers.items():
                result = scheduler.run_until_idle(now, inputs.get(pool, ()))
                if error := scheduler.planner_fault or scheduler.accounting.error:
                    raise error
                assert "check" not in scheduler.degraded_modes, scheduler.degraded_modes["check"]
                for decision in result.decisions:
                    self.executors.apply_decision(now, decision)
                    self._metrics.record_decision(now, decision, scheduler.state.jobs)
                if self._forecaster:
                    for node, share in result.bronze_cpu_shares.items():
                        self._forecaster.set_harvested(node, now, share)
                yield result
        if now < math.inf or self.executors.runs:
            self.now = max(self.now, until if until < math.inf else self.now)

    def build_report(self) -> dict[str, float]:
        schedulers = self.schedulers.values()
        unfinished = [
            (pool_scheduler.state.name, job)
            for pool_scheduler in schedulers
            for job in pool_scheduler.state.jobs.values()
            if job.end_time is None and not (job.array and job.array.expanded_count)
        ]
        totals = Counter[str]({"carbon_kg": 0, "energy_cost": 0})
        for scheduler in schedulers:
            totals.update(scheduler.accounting.compute_totals(self.now))
        return self._metrics.build_report(self.now, unfinished) | {name: float(total) for name, total in totals.items()}

    def _get_next_time(self) -> float:
        next_end_time = self.executors.get_next_time()
        time = math.inf if next_end_time is None else next_end_time
        if self.position < len(self._events):
            time = min(time, self._events[self.position].time)
        is_exhausted = time == math.inf
        for scheduler in self.schedulers.values():
            time = min(time, scheduler.get_next_batch_wake())
            if is_exhausted and scheduler.state.unfinished_count == len(scheduler.state.live_jobs):
                continue
            if (wake_time := scheduler.get_next_wake()) is not None and not (
                is_exhausted and wake_time > self._last_change_time + STALL_TIMEOUT_SECONDS
            ):
                time = min(time, wake_time)
        return max(time, self.now)

    def _pop_inputs(self) -> Mapping[str, list[PoolEvent]]:
        events, now, first_index = self._events, self.now, self.position
        while self.position < len(events) and events[self.position].time <= now:
            self.position += 1
        arrived = events[first_index : self.position]
        # A sample covers the preceding interval, so it includes jobs that end now and excludes jobs that start now.
        if samples := [event for event in arrived if type(event) is Metric]:
            self._observe_samples(samples)
        if grid := [event for event in arrived if type(event) is Grid]:
            for scheduler in self.schedulers.values():
                scheduler.observe_grid(now, grid)
        inputs: defaultdict[str, list[Event]] = defaultdict(list)
        for event in (*self.executors.pop_due_events(now), *arrived):
            if type(event) not in BROADCAST_TYPES:
                self._last_change_time = now
                self._has_jobs |= type(event) is JobSubmitted
                self.executors.observe_event(event)
                inputs[event.pool].append(event)
        return cast("Mapping[str, list[PoolEvent]]", inputs)

    def _observe_samples(self, samples: list[Metric]) -> None:
        observed = []
        for sample in samples:
            base_load, watts, gpu_load = map(sample.values.get, ("cpu", "watts", "gpu"))
            if self._is_recording:  # its GPU samples belong to the original placements
                gpu_load = None
            for scheduler in self.schedulers.values() if watts is not None or gpu_load is not None else ():
                scheduler.accounting.observe_watts(sample.node, base_load, watts, gpu_load)
            if base_load is None:
                continue
            added_load = self.executors.get_added_load(sample.node)
            observed.append(
                Metric(time=sample.time, node=sample.node, values={"cpu": min(base_load + added_load, 1.0)})
            )
            if self._has_jobs:
                self._metrics.record_sample(base_load, added_load)
        if self._forecaster and observed:
            self._forecaster.observe_samples(observed)
            summaries = list(self._forecaster.pop_load_summaries(self.now))
            for scheduler in self.schedulers.values():
                scheduler.observe_load(self.now, summaries)
