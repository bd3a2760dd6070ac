"""Builds a learned policy's observation. Every input is scale-free and takes constant time to compute."""

import math
from collections import defaultdict
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from policies.contract.values import DAY, HOUR
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.learned.actions import ACTION_PERIOD_SECONDS
from policies.queueing.order import get_latest_start_time, get_max_remaining_runtime
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job

Floats = NDArray[np.float64]

# The keys are stored in weights files, and the descriptions appear in reasons.
INPUTS = {
    "busy": "how full the pool is",
    "queued": "the work in the queue",
    "oldest": "the longest wait",
    "widest": "the widest job in the queue",
    "held": "the flexible work that waits",
    "pressed": "the share of jobs near their deadline",
    "flexible": "the share of flexible jobs",
    "arriving": "the work that has just arrived",
    "short_now": "the short jobs that have just arrived",
    "short_due": "the short jobs that usually come at this hour",
    "quick_exits": "how often jobs exit early",
    "grid_now": "the grid now against the next day",
    "grid_swing": "how much the grid swings",
    "grid_spread": "the gap between regions",
    "cost_weight": "the weight of cost",
}
SAMPLE_SIZE = 24  # waiting jobs from which the whole queue is extrapolated
SHORT_RUNTIME_SECONDS = HOUR
LOW_SLACK_SECONDS = 2 * HOUR
PERIODS_PER_DAY = int(DAY // ACTION_PERIOD_SECONDS)
DECAY_PER_JOB = 0.98  # of the moving averages over jobs
DECAY_PER_DAY = 0.8


class ObservationBuilder:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._waiting: tuple[dict[str, Job], dict[str, Job]] = {}, {}  # indexed by `job.is_flexible`
        self._usage = defaultdict[str, float](float)
        self._capacity: dict[str, float] = {}
        self._nodes_version = -1
        self._arrived_work = defaultdict[str, float](float)  # since the previous observation, in resource-seconds
        self._short_job_count = 0
        self._short_by_period = np.zeros(PERIODS_PER_DAY)
        self._last_period: int | None = None
        self._flexible_share = self._early_exit_share = 0.0
        for job in state.jobs.values():
            if job.end_time is None and job.state != "waiting":
                self._add_usage(job, 1)

    def record_ready(self, job: Job) -> None:
        is_new = not (self._remove_waiting_job(job) or job.attempt)
        self._waiting[job.is_flexible][job.id] = job
        if is_new:
            runtime = min(get_max_remaining_runtime(job, SHORT_RUNTIME_SECONDS), 2 * DAY)
            for name, amount in _get_requested_amounts(job):
                self._arrived_work[name] += amount * runtime
            self._short_job_count += runtime <= SHORT_RUNTIME_SECONDS
            self._flexible_share += (1 - DECAY_PER_JOB) * (job.is_flexible - self._flexible_share)

    def record_start(self, job: Job) -> None:
        self._remove_waiting_job(job)
        self._add_usage(job, 1)

    def record_stop(self, job: Job) -> None:
        self._add_usage(job, -1)

    def record_end(self, now: float, job: Job) -> None:
        self._remove_waiting_job(job)
        if job.attempt == 1 and job.runtime_bound:
            is_early_exit = now - job.placement_time < job.runtime_bound / 10
            self._early_exit_share += (1 - DECAY_PER_JOB) * (is_early_exit - self._early_exit_share)

    def build_observation(self, now: float, settings: PolicySettings, forecast: ObjectiveForecast | None) -> Floats:
        """Return the values of `INPUTS`, in [-1, 1]. It resets the arrival counts, so call it once per period."""
        self._read_capacity()
        queued_jobs, flexible_jobs = (list(islice(jobs.values(), SAMPLE_SIZE)) for jobs in self._waiting)
        objective, starvation_seconds = settings.objective, settings.scheduling.starve_after or 1
        inputs = {
            "busy": 2 * self._get_dominant_share(self._usage) - 1,
            "queued": math.log1p(self._estimate_backlog_hours(queued_jobs, len(self._waiting[False]))) / 4,
            "oldest": math.sqrt(max(now - queued_jobs[0].submit_time, 0) / starvation_seconds) if queued_jobs else 0.0,
            "widest": max(map(self._get_job_share, queued_jobs), default=0.0),
            "held": math.log1p(self._estimate_backlog_hours(flexible_jobs, len(self._waiting[True]))) / 3,
            "pressed": sum(get_latest_start_time(job) < now + LOW_SLACK_SECONDS for job in flexible_jobs)
            / (len(flexible_jobs) or 1),
            "flexible": self._flexible_share,
            "quick_exits": 2 * self._early_exit_share,
            "cost_weight": objective.cost / (objective.carbon + objective.cost or 1) * bool(forecast),
        }
        inputs |= self._compute_arrival_inputs(int(now // ACTION_PERIOD_SECONDS)) | _compute_grid_inputs(now, forecast)
        return np.clip([inputs[name] for name in INPUTS], -1.0, 1.0)

    def _compute_arrival_inputs(self, period: int) -> dict[str, float]:
        periods = 1 if self._last_period is None else max(period - self._last_period, 1)
        history, short_count = self._short_by_period, self._short_job_count / periods
        for past_period in range(period - min(periods, PERIODS_PER_DAY), period):
            index = past_period % PERIODS_PER_DAY
            history[index] += (1 - DECAY_PER_DAY) * (short_count - history[index])
        mean_count = history.mean() + 1e-9
        expected_count = (history[period % PERIODS_PER_DAY] + history[(period + 1) % PERIODS_PER_DAY]) / 2
        load = self._get_dominant_share(self._arrived_work) / (periods * ACTION_PERIOD_SECONDS)
        self._last_period, self._short_job_count, self._arrived_work = period, 0, defaultdict(float)
        return {
            "arriving": math.log1p(load) / 2,
            "short_now": (short_count - mean_count) / (short_count + mean_count),
            "short_due": (expected_count - mean_count) / (expected_count + mean_count),
        }

    def _read_capacity(self) -> None:
        if self._nodes_version != self._state.nodes_version:
            nodes, self._nodes_version = self._state.schedulable_nodes.values(), self._state.nodes_version
            self._capacity = {"cpu": sum(node.cpu for node in nodes), "gpu": sum(node.gpu for node in nodes)}

    def _get_dominant_share(self, amounts: dict[str, float]) -> float:
        return max((amounts[name] / capacity for name, capacity in self._capacity.items() if capacity), default=0.0)

    def _get_job_share(self, job: Job) -> float:
        shares = (amount / (self._capacity[name] or math.inf) for name, amount in _get_requested_amounts(job))
        return min(max(shares), 1.0)

    def _estimate_backlog_hours(self, sample: list[Job], count: int) -> float:
        """Return the work of `count` jobs in hours of total pool capacity, extrapolated from the jobs in `sample`."""
        seconds = sum(
            self._get_job_share(job) * min(get_max_remaining_runtime(job, SHORT_RUNTIME_SECONDS), 2 * DAY)
            for job in sample
        )
        return seconds / HOUR * count / (len(sample) or 1)

    def _remove_waiting_job(self, job: Job) -> bool:
        return bool(self._waiting[False].pop(job.id, None) or self._waiting[True].pop(job.id, None))

    def _add_usage(self, job: Job, sign: int) -> None:
        for name, amount in _get_requested_amounts(job):
            self._usage[name] += sign * amount


def _get_requested_amounts(job: Job) -> tuple[tuple[str, float], ...]:
    spec = job.spec
    return ("cpu", spec.cpu * spec.replicas), ("gpu", spec.gpu * spec.replicas)


def get_next_day_objective(now: float, forecast: ObjectiveForecast) -> Floats:
    """Return the objective by region and slot for the 24 hours from `now`, without surcharges."""
    first = min(max(int(now // forecast.slot_seconds) - forecast.first_slot, 0), forecast.signal.shape[1] - 1)
    day = slice(first, first + int(DAY // forecast.slot_seconds))
    return forecast.carbon_term[:, day] + forecast.price_term[:, day]


def compute_deviations(day: Floats, slot: float) -> Floats:
    """Return each region's mean over the first period of `day` minus its mean over all of `day`."""
    return np.asarray(day[:, : max(int(ACTION_PERIOD_SECONDS // slot), 1)].mean(axis=1) - day.mean(axis=1))


def _compute_grid_inputs(now: float, forecast: ObjectiveForecast | None) -> dict[str, float]:
    if forecast is None or not forecast.has_signal.any():
        return dict.fromkeys(("grid_now", "grid_swing", "grid_spread"), 0.0)
    day = get_next_day_objective(now, forecast)[forecast.has_signal]
    mean_deviation = float(day.std(axis=1).mean())
    return {
        "grid_now": float(compute_deviations(day, forecast.slot_seconds).mean()) / (1.5 * mean_deviation + 1e-6),
        "grid_swing": math.tanh(3 * mean_deviation),
        "grid_spread": math.tanh(2 * day.mean(axis=1).std()),
    }
