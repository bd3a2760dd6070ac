"""Reads the cumulative energy counters of NVIDIA GPUs (NVML) and of CPUs and memory (RAPL)."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from streams.executors.host.gpus import Gpu

log = logging.getLogger(__name__)

POWERCAP_ROOT = Path("/sys/class/powercap")
MAX_DEVICE_WATTS = 5_000.0  # a faster increase means that the counter was reset or is faulty
MAX_ZONE_WATTS = 500.0  # of one RAPL zone; it determines how soon a counter can wrap twice
UPDATE_LAG_SECONDS = 1.0  # hardware updates a counter periodically, so an increase may predate the previous reading
MAX_INTEGRATION_SECONDS = 90.0  # between two power samples of a GPU with no energy counter


class CounterReading(NamedTuple):
    time: float
    joules: float


class EnergySpan(NamedTuple):
    start: float
    end: float
    joules: float


class EnergyCounter:
    """A counter. `name` identifies it across restarts of the agent."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reading: CounterReading | None = None
        self.total_joules = self.total_seconds = 0.0  # of the spans returned so far

    def read_span(self, now: float) -> EnergySpan | None:
        """Return the energy since the previous successful reading, or None if it is unknown."""
        previous = self.reading
        if (joules := self._read_joules(now)) is None:
            return None
        self.reading = CounterReading(now, joules)
        if previous is None or now < previous.time:
            return None
        increase = self._compute_increase(joules - previous.joules, now - previous.time)
        if increase is None or increase > MAX_DEVICE_WATTS * (now - previous.time + UPDATE_LAG_SECONDS):
            return None
        self.total_joules, self.total_seconds = self.total_joules + increase, self.total_seconds + now - previous.time
        return EnergySpan(previous.time, now, increase)

    def _read_joules(self, now: float) -> float | None:
        raise NotImplementedError

    def _compute_increase(self, difference: float, seconds: float) -> float | None:
        """Return the joules that a `difference` between readings `seconds` apart means, or None after a reset."""
        return difference if difference >= 0 else None


class GpuCounter(EnergyCounter):
    """The energy of a card since its driver was loaded. Cards before Volta have no such counter."""

    def __init__(self, name: str, handle: Any) -> None:
        super().__init__(name)
        self._handle = handle

    def read_watts(self) -> float | None:
        try:
            return float(pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000)
        except pynvml.NVMLError:
            return None

    def _read_joules(self, now: float) -> float | None:
        try:
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1000)
        except pynvml.NVMLError:
            return None


class SampledGpuCounter(GpuCounter):
    """Integrates the power samples of a card that has no energy counter."""

    def _read_joules(self, now: float) -> float | None:
        if (watts := self.read_watts()) is None:
            return None
        return self.reading.joules + watts * (now - self.reading.time) if self.reading else 0.0

    def _compute_increase(self, difference: float, seconds: float) -> float | None:
        return difference if seconds <= MAX_INTEGRATION_SECONDS else None


class RaplCounter(EnergyCounter):
    """One RAPL zone, whose counter wraps at `max_energy_range_uj`."""

    def __init__(self, zone: Path) -> None:
        super().__init__(zone.name)
        self._path = zone / "energy_uj"
        self._range_joules = int((zone / "max_energy_range_uj").read_text()) / 1e6

    def _read_joules(self, now: float) -> float | None:
        try:
            return int(self._path.read_text()) / 1e6
        except (OSError, ValueError):
            return None

    def _compute_increase(self, difference: float, seconds: float) -> float | None:
        if seconds * MAX_ZONE_WATTS >= self._range_joules:
            return None
        if difference >= 0:
            return difference
        increase = difference + self._range_joules
        return increase if increase <= 2 * MAX_ZONE_WATTS * (seconds + UPDATE_LAG_SECONDS) else None


def open_gpu_counters(gpus: list[Gpu], now: float) -> dict[str, GpuCounter]:
    """Return a counter for each card of `gpus` that reports energy or power, by the card's UUID."""
    counters = {}
    for card_uuid, card_index in {gpu.card_uuid: gpu.card_index for gpu in gpus}.items():
        handle = pynvml.nvmlDeviceGetHandleByIndex(card_index)
        for counter in (GpuCounter(card_uuid, handle), SampledGpuCounter(card_uuid, handle)):
            counter.read_span(now)
            if counter.reading:
                counters[card_uuid] = counter
                break
        else:
            log.warning("GPU %d reports neither energy nor power, so its energy is modelled.", card_index)
    return counters


def open_rapl_counters(root: Path, now: float) -> list[RaplCounter]:
    """Return the package and DRAM zones under `root`, or none if any of them is unreadable.

    The other zones overlap those: `core` and `uncore` are parts of a package, and `psys` contains all of them.
    """
    try:
        zones = [path.parent for path in sorted(root.glob("intel-rapl:*/name")) if _is_counted(path.read_text())]
        counters = [RaplCounter(zone) for zone in zones]
    except (OSError, ValueError) as error:
        log.warning("RAPL cannot be used (%s), so CPU energy is modelled.", error)
        return []
    for counter in counters:
        counter.read_span(now)
        if counter.reading is None:
            log.info("%s/energy_uj is not readable, so CPU energy is modelled. It needs root.", root / counter.name)
            return []
    return counters


def _is_counted(zone_name: str) -> bool:
    return zone_name.startswith(("package", "dram"))
