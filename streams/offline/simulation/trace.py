"""Time series of a simulation run, for plots."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from policies.contract.decisions import AnyDecision, End, Place
from policies.contract.events import Event, Grid
from policies.evaluation.simulation.simulator import Simulator

Floats = NDArray[np.float64]
PLOT_POINT_COUNT = 240


class StepFunction:
    """A piecewise-constant function of time."""

    def __init__(self) -> None:
        self.times, self.values = array("d"), array("d")

    def set_value(self, time: float, value: float) -> None:
        if value != (self.values[-1] if self.values else 0):
            self.times.append(time)
            self.values.append(value)

    def get_values(self, times: Floats) -> Floats:
        values: Floats = np.concatenate([[0.0], self.values])[np.searchsorted(self.times, times, "right")]
        return values

    def compute_means(self, edges: Floats) -> Floats:
        """Return the time-weighted mean in each interval between consecutive `edges`."""
        times = np.union1d(self.times, edges)
        area = np.concatenate([[0.0], np.cumsum(self.get_values(times[:-1]) * np.diff(times))])
        return np.asarray(np.diff(np.interp(edges, times, area)) / np.diff(edges))


class SimulationTrace:
    def __init__(self) -> None:
        self.running, self.waiting, self.carbon, self.cost = (
            StepFunction(),
            StepFunction(),
            StepFunction(),
            StepFunction(),
        )
        self.waits = array("d")  # until each job's first start
        self.start = self.end = math.nan
        self._carbon = self._cost = 0.0

    def record_round(self, simulator: Simulator, decisions: Sequence[AnyDecision]) -> None:
        """Record the job counts and cumulative carbon and cost after a round that made `decisions`."""
        if not decisions:
            return
        now, schedulers = simulator.now, simulator.schedulers
        for decision in decisions:
            if isinstance(decision, Place | End):
                job = schedulers[decision.pool].state.jobs[decision.job]
                if isinstance(decision, Place) and decision.attempt == 1:
                    self.waits.append(now - job.submit_time)
                for line in (job.account.posted_lines or {}).values() if job.account and type(decision) is End else ():
                    self._carbon, self._cost = self._carbon + line.carbon_kg, self._cost + line.energy_cost
        running = sum(len(scheduler.state.live_jobs) for scheduler in schedulers.values())
        self.running.set_value(now, running)
        self.waiting.set_value(
            now, sum(scheduler.state.unfinished_count for scheduler in schedulers.values()) - running
        )
        self.carbon.set_value(now, self._carbon)
        self.cost.set_value(now, self._cost)
        self.start, self.end = now if math.isnan(self.start) else self.start, now


class PlotSeries(NamedTuple):
    name: str
    values: Floats  # NaN where missing


def build_grid_series(events: Sequence[Event], signal: str, edges: Floats) -> list[PlotSeries]:
    """Return each region's final values of `signal`, averaged over the intervals between `edges`."""
    oversampling = 8
    sample_times = np.linspace(edges[0], edges[-1], (len(edges) - 1) * oversampling, endpoint=False)
    regions: dict[str, Floats] = {}
    for event in events:
        if isinstance(event, Grid) and (value := getattr(event, signal)) is not None:
            start = event.time if event.start is None else event.start
            if start < edges[-1] and start + event.duration > edges[0]:
                if event.region not in regions:
                    regions[event.region] = np.full(len(sample_times), np.nan)
                first, stop = np.searchsorted(sample_times, (start, start + event.duration))
                regions[event.region][first:stop] = value
    means = (
        np.ma.masked_invalid(values).reshape(-1, oversampling).mean(axis=1).filled(np.nan)
        for values in regions.values()
    )
    return list(map(PlotSeries, regions, means))
