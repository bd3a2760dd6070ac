"""Attributes measured energy to attempts: a GPU's by device, and the CPUs' by CPU time."""

import math
from collections.abc import Iterable

import psutil
from msgspec import Struct

from streams.executors.host.energy_counters import EnergySpan, GpuCounter, RaplCounter

MIN_COVERAGE = 0.9  # of an attempt's time; the energy of a shorter gap is extrapolated
MIN_RAPL_INTERVAL_SECONDS = 0.5  # the host's CPU time has a resolution of 10 ms
MAX_REPORT_DELAY_SECONDS = 2.0  # after a later detection of an exit, the GPU's idle energy since then is subtracted


class CpuTotals(Struct, frozen=True, array_like=True):
    """Cumulative values over the time that RAPL readings cover."""

    seconds: float = 0.0
    busy_seconds: float = 0.0  # the host's CPU time
    joules: float = 0.0  # the energy attributed to `busy_seconds`


class CardUsage(Struct):
    weight: float  # an attempt's share of a card is its weight over the sum of its users' weights
    joules: float = 0.0
    seconds: float = 0.0  # that `joules` covers


class AttemptEnergy(Struct):
    """The energy of one replica so far."""

    job: str
    attempt: int
    replica: int
    start_time: float
    has_gpu: bool
    cards: dict[str, CardUsage]  # by UUID; empty if any of its GPUs has no counter
    start_totals: CpuTotals
    charged_totals: CpuTotals  # these three are of the latest `charge_attempt`
    cpu_seconds: float = 0.0
    cpu_joules: float = 0.0
    utilization_sum: float = 0.0
    utilization_count: int = 0
    next_report_time: float = 0.0
    end_time: float | None = None

    def compute_gpu_joules(self, now: float) -> float | None:
        """Return the energy of its GPUs until `now`, or None if readings cover too little of that time."""
        seconds, usages = now - self.start_time, self.cards.values()
        if not usages or any(usage.seconds < MIN_COVERAGE * seconds for usage in usages):
            return None
        return sum(usage.joules * (seconds / usage.seconds if usage.seconds else 1.0) for usage in usages)


def attribute_gpu_span(counter: GpuCounter, span: EnergySpan, attempts: Iterable[AttemptEnergy]) -> None:
    """Divide `span` among the `attempts` that used the card of `counter` during it."""
    overlaps = [
        (usage, seconds)
        for attempt in attempts
        if (usage := attempt.cards.get(counter.name))
        and (seconds := min(attempt.end_time or span.end, span.end) - max(attempt.start_time, span.start)) > 0
    ]
    if not overlaps:
        return
    used_seconds = max(seconds for _, seconds in overlaps)
    idle_seconds = span.end - span.start - used_seconds
    joules = span.joules * used_seconds / (span.end - span.start)
    has_ended = all(attempt.end_time for attempt in attempts if counter.name in attempt.cards)
    if has_ended and idle_seconds > MAX_REPORT_DELAY_SECONDS and (idle_watts := counter.read_watts()) is not None:
        joules = max(span.joules - idle_watts * idle_seconds, joules)
    total_weight = sum(usage.weight * seconds for usage, seconds in overlaps)
    for usage, seconds in overlaps:
        usage.joules += joules * usage.weight * seconds / total_weight
        usage.seconds += seconds


class CpuEnergy:
    """Converts RAPL readings to joules per second of CPU time.

    The draw above the lowest one seen is divided among the busy CPU time. That idle draw is divided among all logical
    CPUs, so a small job on an idle host is not charged for the whole package.
    """

    def __init__(self, counters: list[RaplCounter], now: float) -> None:
        self.counters = counters
        self.totals, self.idle_watts = CpuTotals(), math.inf
        self.read_time, self.busy_seconds = now, read_busy_seconds() if counters else 0.0
        self._latest_rate: float | None = None

    def read_counters(self, now: float) -> None:
        """Add the time since the previous reading to `totals`, unless that is too recent."""
        if not self.counters or 0 <= now - self.read_time < MIN_RAPL_INTERVAL_SECONDS:
            return
        spans, busy_total = [counter.read_span(now) for counter in self.counters], read_busy_seconds()
        seconds, busy_seconds = now - self.read_time, busy_total - self.busy_seconds
        self.read_time, self.busy_seconds = now, busy_total
        rates = [span.joules / (span.end - span.start) for span in spans if span and span.end > span.start]
        if len(rates) < len(spans) or seconds <= 0 or not (watts := sum(rates)):  # some hypervisors return a constant
            return
        self.idle_watts = min(self.idle_watts, watts)
        busy_seconds = max(busy_seconds, 0.01)
        joules = (watts - self.idle_watts) * seconds + self.idle_watts * busy_seconds / (psutil.cpu_count() or 1)
        self._latest_rate, totals = joules / busy_seconds, self.totals
        self.totals = CpuTotals(totals.seconds + seconds, totals.busy_seconds + busy_seconds, totals.joules + joules)

    def charge_attempt(self, attempt: AttemptEnergy, cpu_seconds: float | None, now: float) -> float | None:
        """Charge `attempt` for `cpu_seconds`, its CPU time since its start. Return its joules, or None if unknown."""
        totals, previous = self.totals, attempt.charged_totals
        busy_seconds = totals.busy_seconds - previous.busy_seconds
        rate = (totals.joules - previous.joules) / busy_seconds if busy_seconds > 0 else self._latest_rate
        if cpu_seconds is None or rate is None:
            return None
        attempt.cpu_joules += rate * max(cpu_seconds - attempt.cpu_seconds, 0.0)
        attempt.cpu_seconds, attempt.charged_totals = max(cpu_seconds, attempt.cpu_seconds), totals
        covered_seconds = totals.seconds - attempt.start_totals.seconds + MIN_RAPL_INTERVAL_SECONDS
        return attempt.cpu_joules if covered_seconds >= MIN_COVERAGE * (now - attempt.start_time) else None


def read_busy_seconds() -> float:
    """Return the host's CPU time since it booted. `user` and `nice` include the time of guests."""
    times = psutil.cpu_times()
    return float(sum(getattr(times, name, 0.0) for name in ("user", "nice", "system", "irq", "softirq")))
