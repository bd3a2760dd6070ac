"""Synthetic load series, more diverse than any single fleet, for training a network that generalizes."""

from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from forecasting.load.dimensions import Floats, Times

CRON_MINUTES = (5, 10, 15, 20, 30, 60, 120, 180, 240, 360, 720, 1440, 10080)
CRON_WEIGHTS = np.array([3, 3, 4, 1, 4, 9, 2, 1, 2, 1.5, 1, 10, 1])


class SyntheticLoadGenerator:
    """Samples components of a series with `length` values, each the mean over `step` minutes."""

    def __init__(self, rng: np.random.Generator, length: int, step: float) -> None:
        self.rng, self.length, self.step = rng, length, step
        self.minutes = (np.arange(length) + rng.integers(10080)) * float(step)

    def sample_bernoulli(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Return a log-uniform sample between `low` and `high`."""
        return float(low * (high / low) ** self.rng.random())

    def sample_ar1(self, steps: float) -> Times:
        """Return a Gaussian AR(1) process with unit variance and a time constant of `steps`."""
        return self._filter_ar1(self.rng.standard_normal(self.length), steps)

    def _filter_ar1(self, shocks: Times, steps: float) -> Times:
        decay = np.exp(-1 / steps)
        start = [decay * self.rng.standard_normal()]
        return np.asarray(lfilter([np.sqrt(1 - decay**2)], [1, -decay], shocks, zi=start)[0])

    def sample_shocks(self) -> Times:
        """Return standardized white noise: Gaussian, heavy-tailed or right-skewed, often with stochastic volatility."""
        kind = self.rng.random()
        noise = self.rng.standard_normal(self.length)
        if kind < 0.3:
            noise *= np.exp(self.rng.uniform(0.2, 0.7) * self.rng.standard_normal(self.length))
        elif kind < 0.65:
            noise = np.exp(self.rng.uniform(0.15, 1.1) * noise)
        if self.sample_bernoulli(0.6):
            noise = (noise - noise.mean()) * np.exp(
                self.rng.uniform(0.1, 0.7) * self.sample_ar1(self.sample_log_uniform(5, 400))
            )
        return (noise - float(noise.mean())) / float(noise.std())

    def sample_noise(self) -> Times:
        """Return unit-variance noise: white noise plus AR(1) components, and sometimes a damped oscillation."""
        total = self.sample_log_uniform(0.1, 1.5) * self.sample_shocks()
        for shortest, longest in ((0.5, 4), (4, 40), (40, 1500)):
            if self.sample_bernoulli(0.7):
                total += self.sample_log_uniform(0.15, 2.5) * self._filter_ar1(
                    self.sample_shocks(), self.sample_log_uniform(shortest, longest)
                )
        if self.sample_bernoulli(0.15):
            decay, angle = self.rng.uniform(0.6, 0.99), 2 * np.pi / self.sample_log_uniform(2.2, 60)
            oscillation = lfilter([1], [1, -2 * decay * np.cos(angle), decay**2], self.sample_shocks())
            total += self.sample_log_uniform(0.3, 2) * oscillation / oscillation.std()
        if self.sample_bernoulli(0.2):
            total[1:] += self.rng.uniform(-0.5, 1) * total[:-1]
        return total / float(total.std())

    def sample_cycle(self, minutes: float, harmonic_count: int) -> Times:
        """Return a unit-variance cycle with period `minutes`, `harmonic_count` harmonics, and drifting amplitude and
        phase.
        """
        orders = np.arange(1, harmonic_count + 1)
        spectrum = self.rng.standard_normal((harmonic_count, 2)) @ [1, 1j] / orders ** self.rng.uniform(0.5, 2)
        shape = np.fft.irfft(np.r_[0, spectrum], 1440)
        phase_drift = (
            self.sample_log_uniform(0.0005, 0.02)
            * self.sample_ar1(3 * minutes / self.step)
            * self.sample_bernoulli(0.5)
        )
        values = shape[((self.minutes / minutes + phase_drift) * 1440).astype(int) % 1440] / shape.std()
        return np.asarray(
            values * np.exp(self.sample_log_uniform(0.03, 0.4) * self.sample_ar1(2 * minutes / self.step + 20))
        )

    def sample_daily_cycle(self) -> Times:
        """Return a positive daily multiplier around 1, sometimes lower at weekends."""
        multiplier = np.exp(
            self.sample_log_uniform(0.05, 0.9)
            * self.sample_cycle(1440, int(self.sample_log_uniform(2, 200))).clip(-2.5, 2.5)
        )
        weekend = self.minutes % 10080 >= 7200
        return np.asarray(
            multiplier * np.where(weekend, self.rng.uniform(0.4, 1), 1) if self.sample_bernoulli(0.3) else multiplier
        )

    def render_jobs(self, starts: Times, lengths: Times, heights: Times) -> Times:
        """Return the total load of jobs with `heights`. `starts` and `lengths` are in fractional steps."""
        edges = np.clip(np.r_[starts, starts + lengths], 0, self.length)
        edge_steps, jumps = edges.astype(int), np.r_[heights, -heights]
        fraction = (edges - edge_steps) * self.sample_bernoulli(0.8)
        change = np.bincount(
            np.r_[edge_steps, edge_steps + 1], np.r_[jumps * (1 - fraction), jumps * fraction], self.length + 2
        )
        return np.asarray(change.cumsum()[: self.length].round(9), np.float64)

    def sample_lognormal(self, count: int, low: float, high: float) -> Times:
        return np.exp(self.sample_log_uniform(low, high) * self.rng.standard_normal(count))

    def sample_cron(self) -> Times:
        """Return the load of a periodic job with start jitter, skipped runs and disabled periods."""
        minutes = float(self.rng.choice(CRON_MINUTES, p=CRON_WEIGHTS / CRON_WEIGHTS.sum()))
        period = max(minutes / self.step, 2) if self.sample_bernoulli(0.85) else self.sample_log_uniform(2.5, 120)
        starts = np.arange(self.rng.uniform(0, period), self.length, period)
        count = len(starts)
        starts = starts + self.sample_log_uniform(0.02, 1.5) * self.rng.random(count) * self.sample_bernoulli(0.6)
        if self.sample_bernoulli(0.12):  # fixed delay between runs, so the phase drifts
            starts += (self.sample_log_uniform(0.01, 0.1) * period * self.rng.standard_normal(count)).cumsum()
        lengths = self.sample_log_uniform(0.4, max(min(period / 2.5, 120 / self.step), 0.8)) * self.sample_lognormal(
            count, 0.02, 0.5
        )
        heights = self.sample_lognormal(count, 0.02, 0.6) * (
            self.rng.random(count) > self.sample_log_uniform(0.003, 0.4)
        )
        load = self.render_jobs(starts, lengths, heights)
        if self.sample_bernoulli(0.25):
            load = lfilter([1], [1, -self.rng.uniform(0.2, 0.8)], load) / 2
        if self.sample_bernoulli(0.2):
            load *= self.sample_ar1(self.sample_log_uniform(300, 3000)) > -0.5
        return load * self.sample_lognormal(self.length, 0.01, 0.3)

    def sample_bursts(self, interval_steps: float) -> Times:
        """Return clustered bursts with a mean interval of `interval_steps`."""
        intensity = np.exp(self.rng.uniform(0, 2) * self.sample_ar1(self.sample_log_uniform(5, 600)))
        intensity *= self.sample_daily_cycle() if self.sample_bernoulli(0.4) else 1
        starts = np.flatnonzero(self.rng.random(self.length) < intensity / intensity.mean() / interval_steps)
        count = len(starts)
        lengths = self.sample_log_uniform(0.4, max(min(interval_steps / 4, 20), 1)) * self.sample_lognormal(
            count, 0.2, 1.4
        )
        load = self.render_jobs(starts + self.rng.random(count), lengths, self.sample_lognormal(count, 0.1, 1.2))
        if self.sample_bernoulli(0.3):
            load = lfilter([1], [1, -self.rng.uniform(0.2, 0.9)], load) / 2
        return load * self.sample_lognormal(self.length, 0.02, 0.6)

    def sample_regimes(self, *mean_lengths: float) -> np.typing.NDArray[np.int64]:
        """Return each sample's regime index. Regime durations cycle through `mean_lengths`."""
        count = min(int(4 * self.length / np.mean(mean_lengths)) + 8, self.length)
        lengths = np.resize(mean_lengths, count) * self.sample_lognormal(count, 0.25, 1.8)
        ends = lengths.cumsum() - self.rng.random() * lengths[:2].sum()
        return np.searchsorted(ends, np.arange(self.length))

    def sample_level_shifts(self, mean_length: float) -> Times:
        regime = self.sample_regimes(mean_length)
        return np.take(self.rng.standard_normal(int(regime[-1]) + 1), regime)

    def sample_events(self, size: float) -> Times:
        """Return the sum of periodic jobs and bursts, scaled by `size`."""
        load = np.zeros(self.length)
        for _ in range(self.rng.choice(4, p=(0.35, 0.35, 0.2, 0.1))):
            load += size * self.sample_log_uniform(0.3, 8) * self.sample_cron()
        for _ in range(self.rng.choice(3, p=(0.3, 0.5, 0.2))):
            interval_steps = self.sample_log_uniform(15, 1500)
            load += size * self.sample_log_uniform(0.2, 2) * interval_steps**0.3 * self.sample_bursts(interval_steps)
        return load

    def generate_service_load(self) -> Times:
        """Return the load of a request-serving host, or the mean load of many."""
        level = self.sample_log_uniform(0.04, 0.6) * (
            self.sample_daily_cycle() if self.sample_bernoulli(0.75) else np.ones(self.length)
        )
        size = self.sample_log_uniform(0.015, 0.35)
        variation = self.sample_noise()
        if self.sample_bernoulli(0.4):
            period = float(self.rng.choice((10, 15, 30, 60, 60, 60, 120, 240)))
            variation += self.sample_log_uniform(0.2, 2) * self.sample_cycle(
                period, int(self.sample_log_uniform(1, 30))
            )
        if self.sample_bernoulli(0.35):
            variation += self.sample_log_uniform(0.5, 4) * self.sample_level_shifts(self.sample_log_uniform(20, 1500))
        load = level * (np.exp((size * variation).clip(-4, 4)) if self.sample_bernoulli(0.4) else 1 + size * variation)
        if self.sample_bernoulli(0.15):  # outages
            load *= 1 - (self.rng.uniform(0.2, 1) * self.sample_bursts(self.sample_log_uniform(100, 2000))).clip(0, 1)
        return load + self.sample_events(size * level.mean()) * self.sample_bernoulli(0.7)

    def generate_idle_load(self) -> Times:
        """Return a near-zero load with periodic jobs and rare bursts."""
        level = self.sample_log_uniform(0.002, 0.06)
        return level * (1 + self.sample_log_uniform(0.02, 0.4) * self.sample_noise()) + self.sample_events(
            self.sample_log_uniform(0.002, 0.1)
        )

    def generate_batch_load(self) -> Times:
        """Return alternating busy and idle regimes, as under batch jobs. Busy regimes often saturate."""
        regime = self.sample_regimes(self.sample_log_uniform(4, 900), self.sample_log_uniform(2, 400))
        count = regime[-1] + 1
        height = self.rng.choice((1.0, 0.5, self.sample_log_uniform(0.1, 1.2))) * self.sample_lognormal(
            count, 0.005, 0.6
        )
        noise_scale = self.sample_log_uniform(0.003, 0.4) * self.sample_lognormal(count, 0.1, 1)
        busy = height[regime] * (1 + noise_scale[regime] * self.sample_noise())
        idle = self.generate_idle_load() if self.sample_bernoulli(0.7) else np.zeros(self.length)
        load = np.where(regime % 2, busy, idle)
        transition_share = (
            self.rng.random(self.length) * (np.diff(regime, prepend=regime[0]) != 0) * self.sample_bernoulli(0.7)
        )
        return np.asarray(load + transition_share * (np.roll(load, 1) - load))

    def generate_request_load(self) -> Times:
        """Return an intermittent load from Poisson requests with a time-varying rate."""
        rate = self.rng.uniform(0.2, 1.5) * self.sample_ar1(self.sample_log_uniform(2, 60))
        rate += self.rng.uniform(0, 1.5) * self.sample_ar1(self.sample_log_uniform(60, 800))
        rate = (
            self.sample_log_uniform(0.05, 3)
            * np.exp(rate)
            * (self.sample_daily_cycle() if self.sample_bernoulli(0.5) else 1)
        )
        if self.sample_bernoulli(0.4):
            rate *= self.sample_regimes(self.sample_log_uniform(5, 300), self.sample_log_uniform(5, 300)) % 2
        work = self.rng.gamma(self.rng.poisson(rate.clip(0, 1e3)) * self.sample_log_uniform(1, 10))
        work *= self.sample_log_uniform(0.03, 0.5) / max(work[work > 0].mean() if work.any() else 1, 1e-9)
        carryover = self.rng.random(self.length) * work * self.rng.choice((0, 0.5, 1))
        work += np.roll(carryover, 1) - carryover
        ceiling = self.rng.uniform(0.3, 1)
        return ceiling * np.tanh(work / ceiling) if self.sample_bernoulli(0.5) else work

    def generate_queue_load(self) -> Times:
        """Return the load of many overlapping jobs plus a constant base load."""
        jobs = self.sample_bursts(self.sample_log_uniform(1.2, 12)) + self.sample_bursts(self.sample_log_uniform(2, 60))
        base_load = self.rng.uniform(0, 0.4) * (self.sample_daily_cycle() if self.sample_bernoulli(0.6) else 1)
        load: Times = base_load + self.sample_log_uniform(0.03, 0.4) * jobs / (jobs.mean() + 1e-9)
        return load + self.sample_log_uniform(0.002, 0.04) * self.sample_noise()

    def generate_memory_load(self) -> Times:
        """Return a memory-like series: level shifts, sawtooth leaks and little noise."""
        load = self.rng.uniform(0.05, 0.9) + self.sample_log_uniform(0.002, 0.1) * self.sample_level_shifts(
            self.sample_log_uniform(10, 1500)
        )
        if self.sample_bernoulli(0.6):
            mean_length = self.sample_log_uniform(8, 1500)
            regime = self.sample_regimes(mean_length)
            age = np.arange(self.length) - np.searchsorted(regime, regime)
            leak_age = np.arange(self.length) % mean_length if self.sample_bernoulli(0.4) else age
            load += self.sample_log_uniform(0.01, 0.4) * np.tanh(
                leak_age / mean_length * self.sample_log_uniform(0.3, 3)
            )
        return (
            load
            + self.sample_log_uniform(0.0001, 0.02) * self.sample_noise()
            + self.sample_events(0.005) * self.sample_bernoulli(0.4)
        )

    def quantize_load(self, load: Times) -> Floats:
        """Return `load` rounded, clipped and sometimes forward-filled over gaps, as a monitoring system stores it."""
        ceiling = 1.0 if self.sample_bernoulli(0.85) else self.rng.uniform(0.25, 1)
        resolution = 1e-4 if self.sample_bernoulli(0.75) else self.rng.choice((0.001, 0.005, 0.01, 0.01))
        load = ((load / resolution).round() * resolution).clip(0, ceiling)
        if self.sample_bernoulli(0.1):
            is_observed = (
                self.sample_regimes(self.sample_log_uniform(30, 1000), self.sample_log_uniform(1, 20)) % 2 == 0
            )
            load = load[np.maximum.accumulate(np.arange(self.length) * is_observed)]
        return load.astype(np.float32)


GENERATOR_PROBABILITIES: dict[Callable[[SyntheticLoadGenerator], Times], float] = {
    SyntheticLoadGenerator.generate_service_load: 0.38,
    SyntheticLoadGenerator.generate_idle_load: 0.16,
    SyntheticLoadGenerator.generate_batch_load: 0.16,
    SyntheticLoadGenerator.generate_request_load: 0.12,
    SyntheticLoadGenerator.generate_queue_load: 0.11,
    SyntheticLoadGenerator.generate_memory_load: 0.07,
}


def generate_synthetic_series(rng: np.random.Generator, length: int, step_seconds: float) -> Floats:
    generator = SyntheticLoadGenerator(rng, length, step_seconds / 60)
    generate_load = list(GENERATOR_PROBABILITIES)[
        rng.choice(len(GENERATOR_PROBABILITIES), p=list(GENERATOR_PROBABILITIES.values()))
    ]
    return generator.quantize_load(generate_load(generator))
