"""Forecasts future jobs by sampling past arrivals.

The samples bid for capacity like submitted jobs. Without them, today's jobs would fill tomorrow's best slots. Their
times are in periods of `PERIOD_SLOTS`, which makes their search several times cheaper.
"""

import numpy as np

from policies.planner.solver.arrays import EMPTY, FORECAST, PERIOD_SLOTS, Floats, Indexes, JobArrays

HORIZON_PERIODS = 48
SAMPLES_PER_PERIOD = 8
MAX_HISTORY_ROWS = 16_384
MIN_ARRIVAL_PERIODS = 6  # with an arrival, before any forecast: one burst is not a pattern
MAX_RUNTIME_PERIODS = 48.0  # the runtime that is assumed for a service
HALF_LIFE_DAYS = 7.0
BURST_PERIODS, BURST_SHARE = 12, 0.6  # the half-life of the recent rate, and the share that persists
_FIELDS_IN_SLOTS = ("start_by", "finish_by", "margin", "caution_slack", "runtime", "min_gain")


class ArrivalForecast:
    def __init__(self, slots_per_day: float) -> None:
        self._periods_per_day = slots_per_day / PERIOD_SLOTS
        self._history = JobArrays.create_empty(0, 0)
        self._count = 0
        self._times, self._work = np.zeros(MAX_HISTORY_ROWS), np.zeros(MAX_HISTORY_ROWS)
        self._periods: set[int] = set()
        self._last_sampled_period = 0
        self._sampled_history_periods = 0  # the length of the history at the last full resampling
        self._random = np.random.default_rng(0)
        self._base_weights = np.zeros(HORIZON_PERIODS * SAMPLES_PER_PERIOD)
        self.forecast_jobs = JobArrays.create_empty(HORIZON_PERIODS * SAMPLES_PER_PERIOD, 0)

    @property
    def has_forecast(self) -> bool:
        return len(self._periods) >= MIN_ARRIVAL_PERIODS

    def record_arrivals(self, jobs: JobArrays, rows: Indexes, slot: float) -> None:
        rows, history = rows[-MAX_HISTORY_ROWS:], self._history
        row_count, regions = min(self._count + len(rows), MAX_HISTORY_ROWS), jobs.kilowatts.shape[1]
        if len(history.rows) < row_count or history.kilowatts.shape[1] != regions:
            history = self._history = history.copy_resized(min(max(2 * row_count, 256), MAX_HISTORY_ROWS), regions)
        indexes = (self._count + np.arange(len(rows))) % MAX_HISTORY_ROWS
        history.copy_rows(indexes, jobs, rows)
        columns = [history.rows[name] for name in _FIELDS_IN_SLOTS]
        for column in (*columns, history.transfer_cost, history.transfer_slots):
            column[indexes] /= PERIOD_SLOTS
        self._count += len(rows)
        self._times[indexes] = slot / PERIOD_SLOTS
        runtimes = np.minimum(history.rows["runtime"][indexes], MAX_RUNTIME_PERIODS)
        self._work[indexes] = runtimes * history.kilowatts[indexes].max(1, initial=0)
        if not self.has_forecast:
            self._periods.add(int(slot // PERIOD_SLOTS))

    def sample_jobs(self, slot: float, regions: int, share: float) -> None:
        """Expire the samples that start before `slot`, and extend the horizon with `share` of the historical work."""
        if self.forecast_jobs.kilowatts.shape[1] != regions:
            self._history, self.forecast_jobs = (
                jobs.copy_resized(len(jobs.rows), regions) for jobs in (self._history, self.forecast_jobs)
            )
        now, rows = slot / PERIOD_SLOTS, self.forecast_jobs.rows
        rows["role"][rows["ready"] <= now] = EMPTY
        period = int(now)
        if not self.has_forecast or self._last_sampled_period >= period + HORIZON_PERIODS - 1:
            return
        history_periods = max(now - self._times[: self._count].min(), 1)
        if history_periods >= 2 * self._sampled_history_periods:  # resample whenever the history has doubled
            self._last_sampled_period, self._sampled_history_periods = period, int(history_periods)
        for future_period in range(max(self._last_sampled_period, period) + 1, period + HORIZON_PERIODS):
            self._sample_period(future_period, now, history_periods)
        self._last_sampled_period = period + HORIZON_PERIODS - 1
        recent_rate = self._compute_rate(now, history_periods, BURST_PERIODS)
        base_rate = self._compute_rate(now, history_periods, HALF_LIFE_DAYS * self._periods_per_day)
        burst = recent_rate / (base_rate + 1e-12) - 1
        decay = 0.5 ** (np.maximum(rows["ready"] - now, 0) / self._periods_per_day)
        rows["weight"] = share * self._base_weights * (1 + BURST_SHARE * burst * decay)

    def _compute_rate(self, now: float, history_periods: float, half_life: float) -> float:
        """Return the exponentially weighted mean of the work that arrived per period."""
        arrived_work = self._work[: self._count] @ np.exp2((self._times[: self._count] - now) / half_life)
        return float(arrived_work / np.exp2(-np.arange(min(history_periods + 1, 8 * half_life)) / half_life).sum())

    def _sample_period(self, period: int, now: float, history_periods: float) -> None:
        """Sample jobs for `period` in proportion to their energy, and weight them as equal shares of its work."""
        first = period % HORIZON_PERIODS * SAMPLES_PER_PERIOD
        rows, work = self.forecast_jobs.rows[first : first + SAMPLES_PER_PERIOD], self._work[: self._count]
        cumulative_weights = np.cumsum(work * self._compute_weights(self._times[: self._count], period, now))
        if cumulative_weights[-1] <= 1e-9:
            rows["role"] = EMPTY
            return
        observed_times = now - np.arange(min(history_periods + 1, 8 * HALF_LIFE_DAYS * self._periods_per_day))
        rate = cumulative_weights[-1] / self._compute_weights(observed_times, period, now).sum()
        quantiles = (np.arange(SAMPLES_PER_PERIOD) + self._random.random(SAMPLES_PER_PERIOD)) / SAMPLES_PER_PERIOD
        samples = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        self.forecast_jobs.copy_rows(first + np.arange(SAMPLES_PER_PERIOD), self._history, samples)
        rows["ready"] = period + np.arange(SAMPLES_PER_PERIOD) % PERIOD_SLOTS / PERIOD_SLOTS
        rows["runtime"] = np.minimum(rows["runtime"], MAX_RUNTIME_PERIODS)
        shift = rows["ready"] - self._times[samples]
        rows["start_by"] = np.where(
            rows["is_urgent"], rows["ready"], np.maximum(rows["start_by"] + shift, rows["ready"])
        )
        rows["finish_by"] = np.maximum(rows["finish_by"] + shift, rows["ready"] + rows["runtime"] + 1 / PERIOD_SLOTS)
        self._base_weights[first : first + SAMPLES_PER_PERIOD] = rate / SAMPLES_PER_PERIOD / work[samples]
        rows["role"], rows["current_region"] = FORECAST, -1
        rows["is_urgent"] = rows["restarts"] = rows["progress"] = rows["piece_count"] = rows["level"] = 0

    def _compute_weights(self, times: Floats, start: float, now: float) -> Floats:
        """Return a weight for each of `times`: higher if recent, or near the time of day of `start`."""
        days = (times - start) / self._periods_per_day
        recency = np.exp2((times - now) / (self._periods_per_day * HALF_LIFE_DAYS))
        return np.asarray(recency * (1 + 4 * (np.abs(days - np.rint(days)) < 0.125)))
