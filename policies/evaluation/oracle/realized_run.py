"""The results of a completed run: each job's outcome, and the final grid values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from policies.accounting.attempt_draw import AttemptDraws
from policies.accounting.ledger import Ledger, sum_accounts
from policies.accounting.power_model import PowerModel
from policies.contract.decisions import AnyDecision, End, Reject
from policies.contract.events import Event, Grid
from policies.contract.values import DAY
from policies.evaluation.simulation.executors import JobKey
from policies.evaluation.simulation.simulator import Simulator
from policies.grid.store import GridStore, Signal
from policies.settings.policy import PolicySettings
from policies.state.accounting_records import AttemptUsage, LedgerAccount
from policies.state.pool import PoolState
from policies.state.records import Job

Floats = NDArray[np.float64]
MIN_INTERVAL_SECONDS = 300.0  # shorter feed intervals are averaged


class RealizedJob(NamedTuple):
    job: Job
    runtime: float  # actual runtime in seconds

    @property
    def runs(self) -> tuple[AttemptUsage, ...]:
        return self.job.account.runs if self.job.account else ()

    def compute_metered_watts(self) -> float | None:
        """Return the draw at which `runtime` uses the energy of the job's work, or None if it was not metered."""
        segments = [segment for run in self.runs for segment in run.segments]
        work_seconds = sum(segment.speed * (segment.end - segment.start) for segment in segments)
        energy = sum(segment.watts * (segment.end - segment.start) for segment in segments)
        return energy / max(work_seconds, self.runtime) if segments else None

    @property
    def wait_seconds(self) -> float:
        return (self.job.end_time or 0) - self.job.submit_time - self.runtime


class RealizedJobs(dict[JobKey, RealizedJob]):
    """All ended jobs of a run. A pool retains them for only a limited time."""

    def record_decisions(self, simulator: Simulator, decisions: Sequence[AnyDecision]) -> None:
        """Store the jobs that `decisions` end or reject. Call this after each round of `simulator`."""
        for decision in decisions:
            if isinstance(decision, Reject) or (isinstance(decision, End) and not decision.tasks):  # not an array
                key, job = (decision.pool, decision.job), simulator.schedulers[decision.pool].state.jobs[decision.job]
                runs = job.account.runs if job.account else ()
                elapsed = sum(run.end - run.start for run in (runs if job.spec.pausable else runs[-1:]))
                self[key] = RealizedJob(job, min(simulator.executors.get_runtime(key), elapsed) if elapsed else 0.0)


class RealizedGrid:
    """The final revision of every feed's values."""

    def __init__(self, events: Sequence[Event], settings: PolicySettings) -> None:
        state, values = PoolState(""), [event for event in events if type(event) is Grid]
        self.store = GridStore(state.name, settings)
        # All are added at once, in time order, so each needs its own `start`.
        values = [structs.replace(event, start=event.time) if event.start is None else event for event in values]
        self.store.add_events(events[0].time, values)
        power = PowerModel(state)
        self._ledger = Ledger(state, self.store, power, AttemptDraws(state, power))
        ends = ((event.time if event.start is None else event.start) + event.duration for event in values)
        self.known_until = max(ends, default=events[-1].time + 7 * DAY)  # a tariff repeats each week

    def measure_usage(self, job: Job) -> LedgerAccount:
        """Return the ledger's total for the ended `job`."""
        return sum_accounts(self._ledger.measure_job(job.end_time or 0, job))

    def compute_slot_minimums(
        self, signal: Signal, region: str, start: float, slot_seconds: float, slot_count: int
    ) -> Floats | None:
        """Return each slot's minimum `signal` per kWh, in kg or currency, or None if `region` has no usable feed."""
        store, substep_count = self.store, math.ceil(slot_seconds / MIN_INTERVAL_SECONDS)
        source = store.select_source(signal, region, start)
        rate = 1.0 if signal == "carbon" else source and source.rate
        if source is None or rate is None:
            return None
        series, times = source.feed.values, start + slot_seconds / substep_count * np.arange(slot_count * substep_count)
        values = series.compute_means(start, slot_seconds / substep_count, slot_count * substep_count)
        is_carried = (times >= series.ends[-1]) & (times < series.ends[-1] + store.settings.planner.stale_after)
        values = rate * np.where(is_carried, series.values[-1], values)
        values = np.where(np.isnan(values), store.get_max_value(signal, source), values)
        return np.asarray(values.reshape(slot_count, substep_count).min(axis=1) / 1000)
