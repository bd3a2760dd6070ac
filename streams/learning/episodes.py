"""Splits a workload history into episodes of a few days, and replays them on the production scheduler."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike

from forecasting.grid import GridForecaster
from policies.contract.events import Event, Grid, JobSubmitted, Metric
from policies.contract.values import DAY
from policies.evaluation.oracle.realized_run import RealizedGrid, RealizedJobs
from policies.evaluation.simulation.simulator import Simulator
from policies.planner.learned.actions import ACTION_PERIOD_SECONDS
from policies.planner.learned.network import PolicyNetwork
from policies.planner.learned.observation import Floats
from policies.planner.learned.planner import LearnedPlanner
from policies.settings.policy import PolicySettings, ScalingSettings
from policies.state.pool import PoolState
from streams.formats.event_files import EventFile
from streams.learning.reward import JobCosts, compute_job_costs
from streams.offline.tuning.time_splits import TimeSplit, slice_events

MIN_EPISODE_JOBS, MIN_EPISODE_SECONDS = 400, 3 * DAY
DRAIN_SECONDS = 14 * DAY  # time after the last arrival; jobs that the baseline has not finished by then are excluded
CACHE_KEY_HOURS = 288  # suffix of each series that is hashed into the cache key


class CachedGridForecaster:
    """Memoizes `GridForecaster`. Its inputs are independent of the policy, so all rollouts share the results."""

    def __init__(self) -> None:
        self._model, self._cache = GridForecaster(), dict[tuple[object, ...], Floats]()

    def carbon(
        self,
        region: str,
        start: float,
        history: ArrayLike,
        steps: int,
        prices: ArrayLike | None = None,
        provider: ArrayLike | None = None,
    ) -> Floats:
        return self._get_forecast(self._model.carbon, region, start, history, steps, prices, provider)

    def price(self, region: str, start: float, history: ArrayLike, steps: int) -> Floats:
        return self._get_forecast(self._model.price, region, start, history, steps)

    def _get_forecast(self, forecast_function: Callable[..., Floats], *arguments: Any) -> Floats:
        key = tuple(
            (len(argument), hash(argument[-CACHE_KEY_HOURS:].tobytes()))
            if isinstance(argument, np.ndarray)
            else argument
            for argument in arguments
        )
        if key not in self._cache:
            self._cache[key] = forecast_function(*arguments)
        return self._cache[key]


class WorkloadHistory:
    """The events of `pool` in `file`, without load samples. `pool` defaults to the one with the most jobs."""

    def __init__(self, file: EventFile, settings: PolicySettings, pool: str | None = None) -> None:
        pools = Counter(event.pool for event in file.events if type(event) is JobSubmitted)
        self.pool = pool or max(pools, key=pools.__getitem__, default="default")
        events = [
            event
            for event in file.events
            if type(event) is Grid or (event.pool == self.pool and type(event) is not Metric)
        ]
        self.file = EventFile(events, file.actuals, [])
        # Rollouts ignore `scale` decisions.
        self.settings = structs.replace(settings, policy="lowtide", canary=None, scaling=ScalingSettings(enabled=False))
        self.arrivals = [event.time for event in events if type(event) is JobSubmitted]
        self.forecasts = CachedGridForecaster()

    @cached_property
    def grid(self) -> RealizedGrid:
        return RealizedGrid(self.file.events, self.settings)

    def build_episode(self, first: int, stop: int) -> "Episode":
        """Return the episode of the jobs with arrival indices in [`first`, `stop`)."""
        times = self.arrivals[first:stop]
        return Episode(self, TimeSplit(times[0], math.nextafter(times[-1], math.inf), len(times)))

    def split_episodes(self, first: int, stop: int) -> list["Episode"]:
        times, edges = self.arrivals, [first]
        for index in range(first + 1, stop - MIN_EPISODE_JOBS // 2):
            long_enough = (
                index - edges[-1] >= MIN_EPISODE_JOBS and times[index] - times[edges[-1]] >= MIN_EPISODE_SECONDS
            )
            if long_enough and times[index] > times[index - 1]:
                edges.append(index)
        return [self.build_episode(low, high) for low, high in zip(edges, [*edges[1:], stop], strict=True)]


class BaselineRollout(NamedTuple):
    """The heuristic policy's rollout of an episode. The lists have one element per period."""

    outcomes: RealizedJobs
    costs: dict[str, JobCosts]  # of each job that finished
    times: list[float]
    observations: list[Floats]
    better_regions: list[set[str]]


class Episode:
    def __init__(self, history: WorkloadHistory, time_split: TimeSplit) -> None:
        self.history, self.time_split, self.horizon = history, time_split, time_split.end + DRAIN_SECONDS
        self.past_grid_events: list[Grid] = []
        self.events: list[Event] = []
        for event in slice_events(history.file, time_split).events:
            if type(event) is Grid and event.time <= time_split.start:
                self.past_grid_events.append(event)
            elif event.time <= self.horizon:
                self.events.append(event)
        self.jobs = {event.job for event in self.events if type(event) is JobSubmitted}

    @cached_property
    def baseline(self) -> BaselineRollout:
        rollout, times, observations, better_regions = EpisodeRollout(self), [], [], []
        while not rollout.is_done(self.jobs):
            if rollout.now < self.time_split.end:
                times.append(rollout.now)
                observations.append(rollout.planner.build_observation(rollout.now))
                better_regions.append(rollout.planner.find_below_mean_regions(rollout.now))
            rollout.advance_period()
        finished = [name for name, job_costs in rollout.costs.items() if not job_costs.unfinished]
        return BaselineRollout(
            rollout.outcomes, {name: rollout.costs[name] for name in finished}, times, observations, better_regions
        )

    def run_policy(self, network: PolicyNetwork) -> dict[str, JobCosts]:
        """Return the costs per job when `network` controls the planner, as it does in production."""
        rollout = EpisodeRollout(self, network)
        while not rollout.is_done(self.baseline.costs):
            rollout.advance_period()
        return rollout.costs


class EpisodeRollout:
    """One replay of `episode`, advanced period by period. Without `network`, the caller supplies the actions."""

    def __init__(self, episode: Episode, network: PolicyNetwork | None = None) -> None:
        history, start = episode.history, episode.time_split.start

        def build_planner(state: PoolState, settings: PolicySettings) -> LearnedPlanner:
            return LearnedPlanner(state, settings, history.forecasts, network)

        self._episode, self.outcomes, self.costs = episode, RealizedJobs(), dict[str, JobCosts]()
        self._simulator = Simulator(episode.events, history.file.actuals, history.settings, build_planner)
        scheduler = self._simulator.schedulers[history.pool]
        assert isinstance(scheduler.planner, LearnedPlanner)
        self.planner, self.now = scheduler.planner, start // ACTION_PERIOD_SECONDS * ACTION_PERIOD_SECONDS
        self._run_until(start)
        scheduler.observe_grid(start, episode.past_grid_events)

    def advance_period(self) -> list[str]:
        """Simulate one period, and return the ids of the jobs that ended in it."""
        self.now += ACTION_PERIOD_SECONDS
        return self._run_until(self.now)

    def is_done(self, jobs: Iterable[str]) -> bool:
        if self.now < self._episode.time_split.end:
            return False
        return self.now >= self._episode.horizon or all(name in self.costs for name in jobs)

    def _run_until(self, time: float) -> list[str]:
        ended = RealizedJobs()
        for round_result in self._simulator.run_rounds(math.nextafter(time, 0)):
            ended.record_decisions(self._simulator, round_result.decisions)
        self.outcomes |= ended
        self.costs |= {
            name: compute_job_costs(outcome, self._episode.history.grid) for (_, name), outcome in ended.items()
        }
        return [name for _, name in ended]
