"""The agent's energy measurements and GPU power limits, for each attempt and for the host."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
import psutil
from msgspec import Struct

from policies.contract.events import JobProgress
from policies.contract.values import MINUTE
from streams.executors.host.attempts import AttemptSpec, read_json
from streams.executors.host.energy_attribution import AttemptEnergy, CardUsage, CpuEnergy, CpuTotals, attribute_gpu_span
from streams.executors.host.energy_counters import (
    POWERCAP_ROOT,
    CounterReading,
    EnergyCounter,
    open_gpu_counters,
    open_rapl_counters,
)
from streams.executors.host.gpu_power import GpuPowerControl
from streams.executors.host.gpus import Gpu, read_utilization
from streams.runtime.error_logs import log_failure

FORMAT_VERSION = 1
JOULES_PER_KWH = 3.6e6
FIRST_REPORT_SECONDS = MINUTE  # after a start or a change of the limit
REPORT_INTERVAL_SECONDS = 5 * MINUTE
BOOT_TIME_TOLERANCE_SECONDS = 30.0  # the reported boot time moves when the clock is adjusted


class EnergyReport(Struct, omit_defaults=True):
    """The fields of `job.progress` and of an attempt's last event."""

    energy_kwh: float | None = None
    energy_excludes: Literal["cpu", "gpu"] | None = None
    gpu_utilization: float | None = None


class EnergyCheckpoint(Struct):
    version: int
    boot_time: float
    readings: dict[str, CounterReading]  # by counter
    attempts: dict[str, AttemptEnergy]
    cpu_totals: CpuTotals
    cpu_read_time: float
    busy_seconds: float
    idle_watts: float | None


class HostEnergy:
    """Attempts are identified by their directory names. A host with no GPU and no RAPL tracks none."""

    def __init__(
        self,
        gpus: list[Gpu],
        directory: Path,
        get_cpu_seconds: Callable[[str], float | None],
        has_power_control: bool = False,
        powercap_root: Path = POWERCAP_ROOT,
        get_time: Callable[[], float] = time.time,
    ) -> None:
        """`get_cpu_seconds` returns the CPU time of a running attempt since its start, or None if it is unknown."""
        self._path, self._get_cpu_seconds, self._get_time = directory / "energy.json", get_cpu_seconds, get_time
        self._gpus = {str(gpu.card_index): gpu for gpu in gpus} | {gpu.uuid: gpu for gpu in gpus}
        self._gpu_counters = open_gpu_counters(gpus, now := get_time())
        self._cpu = CpuEnergy(open_rapl_counters(powercap_root, now), now)
        self._counters: list[EnergyCounter] = [*self._gpu_counters.values(), *self._cpu.counters]
        self._sampled_totals = {counter.name: (0.0, 0.0) for counter in self._counters}  # joules and seconds
        self._attempts: dict[str, AttemptEnergy] = {}
        self._attempt_gpus: dict[str, list[Gpu]] = {}
        self.power_control = GpuPowerControl(gpus, directory, has_power_control)

    def recover_attempts(self, specs: dict[str, AttemptSpec], end_times: dict[str, float] | None = None) -> None:
        """Continue with the attempts in `specs`, which an earlier agent started and for which it has no report.

        `end_times` has those that have exited since. Call `end_attempt` for each of them afterwards.
        """
        end_times, stored_attempts = end_times or {}, self._load_checkpoint()
        gpus = {name: self._list_gpus(spec) for name, spec in specs.items()}
        self._attempt_gpus = {name: devices for name, devices in gpus.items() if devices}
        self._attempts = {name: attempt for name, attempt in stored_attempts.items() if name in specs}
        for name in self._attempts.keys() & end_times.keys():
            self._attempts[name].end_time = end_times[name]
        self.power_control.recover_attempts(
            {name: ([gpu.uuid for gpu in gpus[name]], specs[name].gpu >= 1) for name in specs if name not in end_times}
        )

    def start_attempt(self, name: str, spec: AttemptSpec, gpu_power_limit: float | None = None) -> None:
        """Call it just before the command is launched."""
        if not ((gpus := self._list_gpus(spec)) or self._cpu.counters):
            return
        now, cards = self._get_time(), dict[str, CardUsage]()
        if all(gpu.card_uuid in self._gpu_counters for gpu in gpus):
            for gpu in gpus:
                usage = cards.setdefault(gpu.card_uuid, CardUsage(0.0))
                usage.weight += (min(spec.gpu, 1.0) or 1.0) * (gpu.memory_bytes or 1)
        self._read_cards(list(cards), now)
        self._cpu.read_counters(now)
        totals = self._cpu.totals
        attempt = AttemptEnergy(spec.job, spec.attempt, spec.replica, now, bool(spec.gpus), cards, totals, totals)
        attempt.next_report_time, self._attempts[name] = now + FIRST_REPORT_SECONDS, attempt
        if gpus:
            self._attempt_gpus[name] = gpus
            self.power_control.add_attempt(name, [gpu.uuid for gpu in gpus], spec.gpu >= 1, gpu_power_limit)
            self._save_checkpoint()

    def end_attempt(self, name: str, end_time: float, cpu_seconds: float | None) -> EnergyReport | None:
        """Restore the GPUs of the exited attempt `name`, and return its measurements, or None if there are none."""
        if self._attempt_gpus.pop(name, None):
            self.power_control.remove_attempt(name)
        if (attempt := self._attempts.get(name)) is None:
            return None
        attempt.end_time = end_time = max(min(end_time, now := self._get_time()), attempt.start_time)
        self._read_cards(list(attempt.cards), now)
        self._cpu.read_counters(now)
        return self._build_report(self._attempts.pop(name), cpu_seconds, end_time)

    def set_power_limit(self, name: str, watts: float | None) -> list[JobProgress]:
        """Execute a `power_cap` for the attempt `name`. Return the event that reports its energy until the change."""
        if name not in self._attempt_gpus:
            return []
        events, now = [], self._get_time()
        if attempt := self._attempts.get(name):
            self._read_cards(list(attempt.cards), now)
            self._cpu.read_counters(now)
            events = self._build_progress(name, now, FIRST_REPORT_SECONDS)
        self.power_control.set_limit(name, watts)
        return events

    def sample_counters(self) -> tuple[dict[str, float], list[JobProgress]]:
        """Call it at each heartbeat. Return the `watts` metric, if there is one, and the events that are due."""
        now = self._get_time()
        self.power_control.apply_limits()
        self._read_cards(list(self._gpu_counters), now)
        self._cpu.read_counters(now)
        events = []
        for name, attempt in self._attempts.items():
            for utilization in map(read_utilization, self._attempt_gpus.get(name, ())):
                attempt.utilization_sum += utilization or 0.0
                attempt.utilization_count += utilization is not None
            if now >= attempt.next_report_time and attempt.end_time is None:
                events += self._build_progress(name, now, REPORT_INTERVAL_SECONDS)
        if self._attempts:
            self._save_checkpoint()
        return self._compute_metric(), events

    def _compute_metric(self) -> dict[str, float]:
        """Return the sum of the counters' mean draws since the previous call, unless one of them is unknown."""
        previous = self._sampled_totals
        self._sampled_totals = {each.name: (each.total_joules, each.total_seconds) for each in self._counters}
        changes = [
            (joules - previous[name][0], seconds - previous[name][1])
            for name, (joules, seconds) in self._sampled_totals.items()
        ]
        watts = sum(joules / seconds for joules, seconds in changes) if all(seconds for _, seconds in changes) else 0.0
        return {"watts": round(watts, 1)} if watts else {}

    def _list_gpus(self, spec: AttemptSpec) -> list[Gpu]:
        """Return the devices of `spec` from its environment, since `spec.gpus` is renumbered when a GPU is lost."""
        entries = spec.process.env.get("CUDA_VISIBLE_DEVICES", "").split(",") if spec.gpus and spec.process else []
        return [self._gpus[entry] for entry in entries if entry in self._gpus]

    def _read_cards(self, card_uuids: list[str], now: float) -> None:
        for counter in filter(None, map(self._gpu_counters.get, card_uuids)):
            if span := counter.read_span(now):
                attribute_gpu_span(counter, span, [attempt for attempt in self._attempts.values() if attempt.cards])

    def _build_progress(self, name: str, now: float, next_delay_seconds: float) -> list[JobProgress]:
        attempt = self._attempts[name]
        attempt.next_report_time = now + next_delay_seconds
        report = self._build_report(attempt, self._get_cpu_seconds(name) if self._cpu.counters else None, now)
        if report is None:
            return []
        fields = msgspec.structs.asdict(report)
        return [JobProgress(time=now, job=attempt.job, attempt=attempt.attempt, replica=attempt.replica, **fields)]

    def _build_report(self, attempt: AttemptEnergy, cpu_seconds: float | None, now: float) -> EnergyReport | None:
        gpu_joules, cpu_joules = attempt.compute_gpu_joules(now), self._cpu.charge_attempt(attempt, cpu_seconds, now)
        report = EnergyReport()
        # After a gap in its GPUs' readings, a total without them would be below the attempt's earlier reports.
        if gpu_joules is not None or (cpu_joules is not None and not attempt.cards):
            report.energy_kwh = round(((gpu_joules or 0.0) + (cpu_joules or 0.0)) / JOULES_PER_KWH, 12)
            lacks_gpu = attempt.has_gpu and gpu_joules is None
            report.energy_excludes = "cpu" if cpu_joules is None else "gpu" if lacks_gpu else None
        if attempt.utilization_count:
            report.gpu_utilization = round(min(attempt.utilization_sum / attempt.utilization_count, 1.0), 4)
        return None if report == EnergyReport() else report

    def _save_checkpoint(self) -> None:
        """Write the checkpoint without fsync: it has no use after a reboot, which resets the counters."""
        cpu, draft_path = self._cpu, self._path.with_suffix(".draft")
        readings = {counter.name: counter.reading for counter in self._counters if counter.reading}
        idle_watts = cpu.idle_watts if cpu.idle_watts < math.inf else None
        checkpoint = EnergyCheckpoint(
            FORMAT_VERSION, psutil.boot_time(), readings, self._attempts,
            cpu.totals, cpu.read_time, cpu.busy_seconds, idle_watts,
        )  # fmt: skip
        try:
            draft_path.write_bytes(msgspec.json.encode(checkpoint))
            draft_path.replace(self._path)
        except OSError as error:
            log_failure(f"{self._path} cannot be written.", error)

    def _load_checkpoint(self) -> dict[str, AttemptEnergy]:
        """Restore the counters' previous readings, and return the stored attempts."""
        try:
            checkpoint = read_json(self._path, EnergyCheckpoint)
        except ValueError as error:
            log_failure(f"{self._path} is corrupt, so the energy of running attempts is modelled.", error)
            return {}
        if checkpoint is None or checkpoint.version != FORMAT_VERSION:
            return {}
        cpu, readings = self._cpu, checkpoint.readings
        cpu.totals, cpu.idle_watts = checkpoint.cpu_totals, checkpoint.idle_watts or math.inf
        if abs(checkpoint.boot_time - psutil.boot_time()) < BOOT_TIME_TOLERANCE_SECONDS:
            cpu.read_time, cpu.busy_seconds = checkpoint.cpu_read_time, checkpoint.busy_seconds
            for counter in self._counters:
                counter.reading = readings.get(counter.name, counter.reading)
        return checkpoint.attempts
