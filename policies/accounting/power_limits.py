"""Enforces `power_limit`, a hard limit on the pool's draw in a region, including idle nodes and PUE.

A start that would exceed a limit is denied. Shortly before a limit begins, slowable jobs get GPU power limits, then
pausable jobs are paused, then nodes that support it are throttled, and finally idle nodes are proposed for power-down.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import NamedTuple

from policies.accounting.actions import LimitAction, Pause, PlacementDenial
from policies.accounting.attempt_draw import AttemptDraws
from policies.accounting.gpu_limits import GpuLimits
from policies.accounting.power_model import PowerModel
from policies.accounting.reasons import format_clock_time, format_watts
from policies.accounting.slowing import SlowableAttempt, build_slowable_attempt, find_highest_level
from policies.contract.decisions import PowerCap, Scale, Throttle
from policies.contract.events import NodeUp
from policies.contract.values import DAY, MINUTE, format_time
from policies.grid.store import GridStore
from policies.queueing.order import TIER_LEVELS, get_latest_start_time
from policies.state.attempt_energy import open_meter, start_interval
from policies.state.pool import PoolState
from policies.state.records import Job

MIN_THROTTLE_SHARE = 0.3  # of a node's active draw, so that its jobs still make progress
MIN_RUN_SECONDS = 10 * MINUTE  # a pausable job is not started if a limit would pause it sooner
TOLERANCE = 1e-6
UNKNOWN_RUNTIME_SECONDS = DAY  # assumed to remain for an attempt whose runtime is unknown or already exceeded


class AttemptDraw(NamedTuple):
    job: Job
    watts: float
    end: float  # the earliest time at which the attempt can be stopped


def can_pause(job: Job) -> bool:
    return job.spec.pausable and job.spec.tier != "gold"


class PowerLimits:
    def __init__(
        self, state: PoolState, store: GridStore, power: PowerModel, draws: AttemptDraws, gpu_limits: GpuLimits
    ) -> None:
        self._state, self._store, self._power = state, store, power
        self._attempt_draws, self._gpu_limits = draws, gpu_limits
        gpu_limits.is_speed_allowed, gpu_limits.on_change = self._is_speed_allowed, self.update_draw
        self.version = 0  # incremented when the counted draw of a live attempt falls
        # Regions in which an attempt may have an enforced GPU power limit or a share of a throttle.
        self._slowed_regions = {job.region for job in state.jobs.values() if job.meter and job.end_time is None}
        self.lead_seconds: float = MINUTE  # how long before a limit begins its jobs are stopped
        self._draws: dict[str, dict[str, AttemptDraw]] = {}  # only for regions that have had a limit
        self._sums: dict[str, dict[float, float]] = {}  # the committed watts by region and time; -inf is now
        self._idle_watts: tuple[int, dict[str, float]] = -1, {}
        self._changed_regions: set[str] = set()
        self._versions = (-1, -1)
        self._power_down_end_times: dict[str, float] = {}  # of the limit for which a power-down was proposed
        self._sums_time = -math.inf  # the `now` at which `_sums` judges whether an attempt has overrun
        self._next_edge_time = math.inf
        self.violations: dict[str, str] = {}  # by region: limits that pausing and throttling cannot meet

    @property
    def wake_time(self) -> float:
        """The time at which `enforce_limits` must next be called if nothing changes before."""
        return self._next_edge_time

    def invalidate_cache(self) -> None:
        """Discard the cached draws, after a change of the power model or the settings."""
        self._draws, self._sums, self._idle_watts, self._versions = {}, {}, (-1, {}), (-1, -1)

    def get_idle_watts(self, region: str) -> float:
        if self._idle_watts[0] != self._state.nodes_version:
            self._idle_watts = self._state.nodes_version, defaultdict(float)
            for node in self._list_nodes(None):
                self._idle_watts[1][node.region] += self._power.get_curve(node).idle_watts
        return self._idle_watts[1][region]

    def record_start(self, job: Job) -> None:
        if (draws := self._draws.get(job.region)) is not None:
            draw = draws[job.id] = self._build_draw(job, self._power.list_job_nodes(job), job.placement_time)
            sums = self._sums.setdefault(job.region, {})
            for time in sums:
                sums[time] += draw.watts if self._is_committed(draw, time) else 0.0
            self._changed_regions.add(job.region)

    def record_stop(self, job: Job) -> None:
        if draw := self._draws.get(job.region, {}).pop(job.spec.job, None):
            sums = self._sums.setdefault(job.region, {})
            for time in sums:
                sums[time] -= draw.watts if self._is_committed(draw, time) else 0.0
            self._changed_regions.add(job.region)

    def update_draw(self, job: Job) -> None:
        """Count the live `job` again, after a reading or a change of its GPU power limit."""
        if previous := self._draws.get(job.region, {}).get(job.id):
            draw = self._build_draw(job, self._power.list_job_nodes(job), job.placement_time)
            if draw != previous:
                self.version += draw.watts < previous.watts
                self.record_stop(job)
                self.record_start(job)

    def check_admission(self, now: float, job: Job, region: str, nodes: list[NodeUp]) -> PlacementDenial | None:
        if not self._sums_time <= now < self._sums_time + MINUTE:
            self._sums, self._sums_time = {}, now
        limits, new_draw = self._store.limits[region], self._build_draw(job, nodes, now)
        pue, min_end_time = self._store.settings.get_region(region).pue, now + self.lead_seconds + MIN_RUN_SECONDS
        end_time = min(min_end_time, self._get_end_time(job, now)) if can_pause(job) else new_draw.end
        for index in limits.find_overlapping(now, max(end_time, now + TOLERANCE)):
            start, end, limit = limits.starts[index], limits.ends[index], limits.values[index]
            time = start if start > now + self.lead_seconds else -math.inf
            other_watts = self._get_committed_watts(region, time) + self.get_idle_watts(region)
            if (other_watts + new_draw.watts) * pue > limit + TOLERANCE:
                preposition, boundary = ("until", end) if start <= now else ("from", start)
                reason = (
                    f"It would add {format_watts(new_draw.watts * pue)} to {format_watts(other_watts * pue)} "
                    f"in {region}, whose power limit is {format_watts(limit)} "
                    f"{preposition} {format_clock_time(boundary, now)}."
                )
                return PlacementDenial("power_limit", reason, end, max(start - now, 0.0))
        return None

    def enforce_limits(self, now: float) -> Iterator[LimitAction]:
        versions = (self._store.limits_version, self._state.nodes_version)
        if versions != self._versions or now >= self._next_edge_time:
            self.invalidate_cache()
            self._next_edge_time = math.inf
            throttled_regions = {
                node.spec.region for node in self._state.nodes.values() if node.throttle_watts is not None and node.spec
            }
            self._changed_regions.update(self._store.limits, throttled_regions, self._slowed_regions)
            edge_times = (self._get_next_edge_time(region, now) for region in self._store.limits)
            self._versions, self._next_edge_time = versions, min(edge_times, default=math.inf)
        changed_regions, self._changed_regions = sorted(self._changed_regions), set()
        for region in changed_regions:
            yield from self._enforce_limit(now, region)

    def _enforce_limit(self, now: float, region: str) -> Iterator[LimitAction]:
        limit, until = self._get_limit(region, now)
        available_watts = limit / self._store.settings.get_region(region).pue - self.get_idle_watts(region)
        description = (
            f"The power limit of {region} is {format_watts(limit)} until {format_clock_time(until, now)}"
            if until
            else ""
        )
        excess = self._get_committed_watts(region, -math.inf) - available_watts if until else 0.0
        remaining_draws: list[AttemptDraw] = []
        if until and (excess > TOLERANCE or region in self._slowed_regions):
            # Attempts that are stopping, or that end before the limit begins, need no action.
            limit_start_time = now + self.lead_seconds if self._get_limit(region, now, 0)[0] > limit else -math.inf
            draws = self._draws[region].values()
            remaining_draws = [
                draw
                for draw in draws
                if draw.job.state == "running"
                and not now < self._get_slowed_end_time(draw.job, draw.job.placement_time) <= limit_start_time
            ]
            remaining_draws = yield from self._slow_and_pause_jobs(now, remaining_draws, available_watts, description)
            excess = sum(draw.watts for draw in remaining_draws) - available_watts
        elif region in self._slowed_regions:
            yield from self._lift_limits(now, region)
            self._slowed_regions.remove(region)
        excess -= yield from self._throttle_nodes(now, region, remaining_draws, excess, description)
        if excess > TOLERANCE:
            self.violations[region] = f"{description}. Draw that cannot be paused exceeds it by {format_watts(excess)}."
        else:
            self.violations.pop(region, None)
        if excess > TOLERANCE and self._power_down_end_times.get(region) != until:
            idle_nodes = [
                node
                for node in self._list_nodes(region)
                if not self._state.jobs_by_node.get(node.node) and self._power.get_curve(node).idle_watts
            ]
            if names := tuple(node.node for node in idle_nodes):
                self._power_down_end_times[region] = until
                reason = (
                    f"{description}, and the pool still draws {format_watts(excess)} too much. These nodes are idle."
                )
                yield Scale(region=region, nodes=-len(names), by=format_time(now), idle=names, reason=reason)

    def _slow_and_pause_jobs(
        self, now: float, draws: list[AttemptDraw], available_watts: float, description: str
    ) -> Generator[Pause | PowerCap, None, list[AttemptDraw]]:
        """Pause jobs only until the rest fit at their lowest GPU power limits, then raise those as far as possible.

        Return the draws of the jobs that continue.
        """
        slowable: dict[str, SlowableAttempt] = {}
        for job, _, _ in draws:
            nodes = self._power.list_job_nodes(job)
            if attempt := build_slowable_attempt(now, job, nodes, self._attempt_draws, self._gpu_limits):
                slowable[job.id] = attempt
        min_watts = {job.id: slowable[job.id].watts[0] if job.id in slowable else watts for job, watts, _ in draws}
        excess = sum(min_watts.values()) - available_watts
        for job, _, _ in sorted((draw for draw in draws if can_pause(draw.job)), key=_get_pause_order):
            if excess > TOLERANCE and min_watts[job.id]:
                yield Pause(job, "paused", f"{description}, and the pool would draw {format_watts(excess)} too much.")
                excess -= min_watts.pop(job.id)
                slowable.pop(job.id, None)
        level = find_highest_level(list(slowable.values()), TOLERANCE - excess)
        for job, limits, watts in slowable.values():
            min_watts[job.id] = watts[level]
            if (limit := limits[level]) != (job.meter and job.meter.enforced_limit):
                self._slowed_regions.add(job.region)
                effect = f"each of its GPUs is limited to {format_watts(limit.watts)}" if limit else "it fits again"
                if decision := self._gpu_limits.enforce_limit(now, job, limit, f"{description}, so {effect}."):
                    yield decision
        return [draw._replace(watts=min_watts[draw.job.id]) for draw in draws if draw.job.id in min_watts]

    def _lift_limits(self, now: float, region: str) -> Iterator[PowerCap]:
        for job in self._state.live_jobs.values():
            if job.region == region and job.meter and job.state == "running":
                self._record_throttle(now, job, None)
                reason = f"The power limit of {region} has ended."
                if job.meter.enforced_limit and (decision := self._gpu_limits.enforce_limit(now, job, None, reason)):
                    yield decision

    def _record_throttle(self, now: float, job: Job, watts: float | None) -> None:
        """Record that each replica of `job` draws at most `watts` from `now`, for the ledger."""
        if watts != (job.meter and job.meter.intervals[-1].throttle_watts):
            self._slowed_regions.add(job.region)
            start_interval(open_meter(self._state, job), now).throttle_watts = watts

    def _is_speed_allowed(self, now: float, job: Job, speed: float) -> bool:
        """Return false if `job` cannot pause, and at `speed` would run into a limit that it otherwise ends before."""
        if (limits := self._store.limits.get(job.region)) is None or can_pause(job):
            return True
        lost_seconds = job.meter.get_lost_seconds(job.placement_time, now) if job.meter else 0.0
        end_time = max(self._get_end_time(job, job.placement_time) + lost_seconds, now)
        indexes = limits.find_overlapping(end_time, now + (end_time - now) / speed)
        return all(limits.starts[index] < end_time for index in indexes)

    def _throttle_nodes(
        self, now: float, region: str, draws: list[AttemptDraw], excess: float, description: str
    ) -> Generator[Throttle, None, float]:
        """Throttle the throttleable nodes of `region` by an equal factor to save `excess` watts, or unthrottle them.

        Return the watts saved.
        """
        active_watts: defaultdict[str, float] = defaultdict(float)
        for draw in draws if excess > TOLERANCE else ():
            for slot in draw.job.slots:
                active_watts[slot.node] += draw.watts / len(draw.job.slots)
        nodes = [
            node
            for node in self._list_nodes(region)
            if node.throttle or self._state.nodes[node.node].throttle_watts is not None
        ]
        available = sum(active_watts[node.node] for node in nodes if node.throttle)
        power_share = max(1 - excess / available, MIN_THROTTLE_SHARE) if available else 1.0
        throttled_nodes = {node.node for node in nodes if node.throttle and active_watts[node.node]}
        for job, job_watts, _ in draws if nodes else ():
            share = sum(power_share if slot.node in throttled_nodes else 1.0 for slot in job.slots) / len(job.slots)
            self._record_throttle(now, job, job_watts * share / len(job.slots) if share < 1 else None)
        for node in nodes:
            previous_watts, job_watts = self._state.nodes[node.node].throttle_watts, active_watts[node.node]
            if job_watts and node.throttle:
                watts = float(math.floor(self._power.get_curve(node).idle_watts + power_share * job_watts + TOLERANCE))
                if previous_watts is None or not 0.95 * watts <= previous_watts <= watts:
                    reason = f"{description}, so its jobs get {power_share:.0%} of their power."
                    yield Throttle(node=node.node, watts=watts, reason=reason)
            elif previous_watts is not None:
                yield Throttle(node=node.node, watts=None, reason=f"{region} is within its power limit again.")
        return (1 - power_share) * available

    def _get_limit(self, region: str, now: float, lead_seconds: float | None = None) -> tuple[float, float]:
        """Return the lowest limit that applies within `lead_seconds` of `now` and its end time, or `(inf, 0)`."""
        if (limits := self._store.limits.get(region)) is None:
            return math.inf, 0.0
        end_time = now + (self.lead_seconds if lead_seconds is None else lead_seconds)
        indexes = range(bisect_right(limits.ends, now), bisect_right(limits.starts, end_time))
        return min(((limits.values[index], limits.ends[index]) for index in indexes), default=(math.inf, 0.0))

    def _get_next_edge_time(self, region: str, now: float) -> float:
        limits = self._store.limits[region]
        next_end, next_start = bisect_right(limits.ends, now), bisect_right(limits.starts, now)
        next_lead = bisect_right(limits.starts, now + self.lead_seconds)
        edges = (
            *limits.ends[next_end : next_end + 1],
            *(time - self.lead_seconds for time in limits.starts[next_lead : next_lead + 1]),
            *limits.starts[next_start : next_start + 1],
        )
        return min((edge for edge in edges if edge > now), default=math.inf)

    def _get_committed_watts(self, region: str, time: float) -> float:
        if region not in self._draws:
            live_jobs = (job for job in self._state.live_jobs.values() if job.region == region)
            self._draws[region] = {
                job.id: self._build_draw(job, self._power.list_job_nodes(job), job.placement_time) for job in live_jobs
            }
        sums = self._sums.setdefault(region, {})
        if time not in sums:
            sums[time] = sum(draw.watts for draw in self._draws[region].values() if self._is_committed(draw, time))
        return sums[time]

    def _is_committed(self, draw: AttemptDraw, time: float) -> bool:
        """Return whether the attempt of `draw` must be assumed to run at `time`."""
        has_overrun = draw.end < self._sums_time and not can_pause(draw.job)
        return (self._sums_time + UNKNOWN_RUNTIME_SECONDS if has_overrun else draw.end) > time

    def _build_draw(self, job: Job, nodes: list[NodeUp], start: float) -> AttemptDraw:
        watts = self._attempt_draws.compute_committed_draw(job, nodes)
        return AttemptDraw(job, watts, start if can_pause(job) else self._get_slowed_end_time(job, start))

    def _get_slowed_end_time(self, job: Job, start: float) -> float:
        """Like `_get_end_time`, under the past and current GPU power limits of a live `job`."""
        end_time = self._get_end_time(job, start)
        if job.meter is None or job.state == "waiting":
            return end_time
        latest = job.meter.intervals[-1]
        remaining_seconds = end_time + job.meter.get_lost_seconds(start, latest.start) - latest.start
        return latest.start + remaining_seconds / latest.speed

    def _get_end_time(self, job: Job, start: float) -> float:
        bound = job.runtime_bound
        return start + (UNKNOWN_RUNTIME_SECONDS if bound is None else bound - job.progress_seconds)

    def _list_nodes(self, region: str | None) -> list[NodeUp]:
        nodes = (node.spec for node in self._state.nodes.values() if node.is_up and node.spec)
        return [node for node in nodes if region is None or node.region == region]


def _get_pause_order(draw: AttemptDraw) -> tuple[float, ...]:
    job = draw.job
    return -TIER_LEVELS[job.spec.tier], job.priority, job.placement_time - get_latest_start_time(job), -draw.watts
