"""Energy measurement and GPU power limits on a host, against a fake NVML and a fake powercap directory."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from msgspec import structs

from policies.contract.decisions import PowerCap, Slot
from policies.contract.events import JobProgress
from policies.errors import LowtideError
from streams.executors.host import energy_attribution, gpu_power
from streams.executors.host.attempts import AttemptSpec, ProcessSpec, try_lock
from streams.executors.host.command import ProcessSpecBuilder
from streams.executors.host.energy import EnergyReport, HostEnergy
from streams.executors.host.machine import HostResources
from streams.executors.host.runner import AttemptRunner
from tests.streams.executors.host.fake_nvml import FakeGpuDevice, FakeMigInstance, install_fake_nvml
from tests.streams.executors.host.test_runner import build_shell_place, wait_for_outcomes

RAPL_RANGE_JOULES = 6_500
RAPL_ZONES = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:1": "psys"}
# Runs in the agent's process and in its watchdog. The GPU's limit is the content of a file.
FILE_BACKED_NVML = """
from pathlib import Path
LIMIT = Path(__file__).with_name("limit")
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlDeviceGetHandleByUUID(uuid): return uuid
def nvmlDeviceGetPowerManagementLimitConstraints(handle): return 100_000, 300_000
def nvmlDeviceGetPowerManagementLimit(handle): return int(LIMIT.read_text())
def nvmlDeviceSetPowerManagementLimit(handle, milliwatts): LIMIT.write_text(str(milliwatts))
def __getattr__(name):
    if name.startswith("NVMLError_"): return NVMLError
    raise AttributeError(name)
"""
LIMITING_AGENT = """
import sys
from pathlib import Path
from streams.executors.host.gpu_power import GpuPowerControl
from streams.executors.host.gpus import Gpu
control = GpuPowerControl([Gpu(0, "GPU-0", "GPU-0", "V100", 1, "GPU-0", False)], Path(sys.argv[1]), True)
control.add_attempt("j", ["GPU-0"], True, 150)
print("limited", flush=True)
sys.stdin.read()
"""


def build_spec(job: str, devices: str = "", gpu: float | None = None) -> AttemptSpec:
    gpus = tuple(range(len(devices.split(",")))) if devices else ()
    process = ProcessSpec(["true"], {"CUDA_VISIBLE_DEVICES": devices}, "/", None)
    return AttemptSpec(job, 1, 0, "", process, gpu=len(gpus) if gpu is None else gpu, gpus=gpus)


class FakeHost:
    """Two GPUs and 4 CPUs, whose counters follow a clock that the test advances."""

    def __init__(self, directory: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        self.directory, self.now = directory, 1000.0
        self.cards = [FakeGpuDevice(f"GPU-{index}", "V100", 16, energy_millijoules=10**9) for index in range(2)]
        self.rapl_joules = self.busy_seconds = 0.0
        self.cpu_seconds: dict[str, float] = {}
        self.events: list[JobProgress] = []
        self.agents: list[HostEnergy] = []
        install_fake_nvml(monkeypatch, self.cards)
        monkeypatch.setattr(energy_attribution, "read_busy_seconds", lambda: self.busy_seconds)
        monkeypatch.setattr(energy_attribution.psutil, "cpu_count", lambda: 4)
        # A watchdog process would load the real NVML.
        monkeypatch.setattr(gpu_power, "_start_watchdog", lambda *_: None)

    @property
    def limits(self) -> list[int]:
        return [card.limit_milliwatts // 1000 for card in self.cards]

    def add_rapl(self) -> None:
        for zone, name in RAPL_ZONES.items():
            (self.directory / zone).mkdir()
            for file, text in {"name": name, "energy_uj": 0, "max_energy_range_uj": RAPL_RANGE_JOULES * 10**6}.items():
                (self.directory / zone / file).write_text(f"{text}\n")

    def start_agent(self, running: dict[str, AttemptSpec] | None = None, **options: Any) -> HostEnergy:
        """Replace the agent, as after a crash that left its files and the GPUs as they are."""
        self.release_lock()
        end_times = options.pop("end_times", None)
        energy = HostEnergy(
            HostResources().gpus, self.directory, self.cpu_seconds.get, powercap_root=self.directory,
            get_time=lambda: self.now, **options,
        )  # fmt: skip
        energy.recover_attempts(running or {}, end_times)
        self.agents.append(energy)
        return energy

    def release_lock(self) -> None:
        for energy in self.agents:
            energy.power_control.close()

    def advance_time(self, seconds: float, gpu_watts: tuple[float, float] = (0, 0), **cores: float) -> None:
        """Draw `gpu_watts`, and 40 W plus 10 W for each busy core. `cores` is by attempt name."""
        self.now += seconds
        for card, watts in zip(self.cards, gpu_watts, strict=True):
            card.power_milliwatts = round(watts * 1000)
            if card.energy_millijoules is not None:
                card.energy_millijoules += round(watts * seconds * 1000)
        for name, count in cores.items():
            self.cpu_seconds[name] = self.cpu_seconds.get(name, 0) + count * seconds
        self.busy_seconds += sum(cores.values()) * seconds
        self.rapl_joules += (40 + 10 * sum(cores.values())) * seconds
        for path in self.directory.glob("intel-rapl:*/energy_uj"):
            path.write_text(f"{round(self.rapl_joules % RAPL_RANGE_JOULES * 1e6)}\n")

    def run_heartbeats(self, count: int, gpu_watts: tuple[float, float] = (0, 0), **cores: float) -> dict[str, float]:
        """Run `count` heartbeats 10 s apart, and return the last metric."""
        for _ in range(count):
            self.advance_time(10, gpu_watts, **cores)
            metric, events = self.agents[-1].sample_counters()
            self.events += events
        return metric

    def end_attempt(self, name: str, end_time: float | None = None) -> EnergyReport:
        return self.agents[-1].end_attempt(name, end_time or self.now, self.cpu_seconds.get(name, 0)) or EnergyReport()

    def get_joules(self, name: str, end_time: float | None = None) -> float:
        return self.end_attempt(name, end_time).energy_kwh * 3.6e6


@pytest.fixture
def host(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[FakeHost]:
    yield (host := FakeHost(tmp_path, monkeypatch))
    host.release_lock()


def test_gpu_energy_goes_to_the_attempt_on_that_device(host: FakeHost) -> None:
    energy, host.cards[1].utilization_percent = host.start_agent(), 80
    host.advance_time(5, (30, 30))
    energy.start_attempt("j", build_spec("j", "1"))
    assert host.run_heartbeats(36, (30, 200)) == {"watts": 230}
    assert [(event.time - 1005, round(event.energy_kwh * 3.6e6)) for event in host.events] == [
        (60, 12_000),
        (360, 72_000),
    ]
    assert host.end_attempt("j") == EnergyReport(pytest.approx(0.02), "cpu", 0.8)


def test_shared_gpu_is_divided_by_share_while_both_attempts_run(host: FakeHost) -> None:
    energy = host.start_agent()
    energy.start_attempt("small", build_spec("small", "0", 0.25))
    host.advance_time(10, (100, 0))
    energy.start_attempt("large", build_spec("large", "0", 0.75))
    host.advance_time(10, (200, 0))
    assert [host.get_joules("small"), host.get_joules("large")] == pytest.approx([1500, 1500])


def test_mig_instances_divide_their_card_and_offer_no_range(host: FakeHost) -> None:
    host.cards[0].mig_instances = {i: FakeMigInstance(f"MIG-{i}", "A100 MIG", 10 + 20 * i, i) for i in range(2)}
    energy = host.start_agent(has_power_control=True)
    for name in ("MIG-0", "MIG-1"):
        energy.start_attempt(name, build_spec(name, name), 150)
    host.advance_time(10, (200, 0))
    assert (energy.power_control.limit_range, host.limits) == (None, [250, 250])
    assert [host.get_joules("MIG-0"), host.get_joules("MIG-1")] == pytest.approx([500, 1500])


@pytest.mark.parametrize("counter_value", [0, 2**63])
def test_gap_after_a_counter_reset_is_extrapolated(host: FakeHost, counter_value: int) -> None:
    host.start_agent().start_attempt("j", build_spec("j", "0"))
    host.run_heartbeats(10, (200, 0))
    host.cards[0].energy_millijoules = counter_value
    assert host.run_heartbeats(1, (200, 0)) == {}
    host.run_heartbeats(9, (200, 0))
    assert host.get_joules("j") == pytest.approx(200 * 200)


def test_attempt_whose_gpu_stays_unreadable_reports_no_energy(host: FakeHost) -> None:
    host.start_agent().start_attempt("j", build_spec("j", "0"))
    host.run_heartbeats(3, (200, 0))
    host.cards[0].is_lost = True
    assert host.run_heartbeats(3) == {}
    assert host.end_attempt("j").energy_kwh is None


def test_card_without_an_energy_counter_is_sampled(host: FakeHost) -> None:
    host.cards[0].energy_millijoules, host.cards[0].power_milliwatts = None, 0
    host.start_agent().start_attempt("j", build_spec("j", "0"))
    host.run_heartbeats(3, (120, 0))
    assert host.get_joules("j") == pytest.approx(3600)


def test_cpu_energy_is_divided_by_cpu_time_across_counter_wraps(host: FakeHost) -> None:
    host.add_rapl()
    energy = host.start_agent()
    host.run_heartbeats(1)
    for name in ("light", "heavy"):
        energy.start_attempt(name, build_spec(name))
    assert host.run_heartbeats(20, light=1, heavy=2, other_process=1) == {"watts": 80}
    assert host.rapl_joules > 2 * RAPL_RANGE_JOULES
    assert [host.get_joules("light"), host.get_joules("heavy")] == pytest.approx([20 * 200, 40 * 200])


def test_small_job_is_not_charged_for_an_idle_host(host: FakeHost) -> None:
    host.add_rapl()
    energy = host.start_agent()
    host.run_heartbeats(1)
    energy.start_attempt("j", build_spec("j"))
    host.advance_time(2, j=0.1)
    assert host.get_joules("j") == pytest.approx(2 * 0.1 * (10 + 40 / 4))


def test_host_with_unreadable_rapl_and_no_gpu_reports_nothing(host: FakeHost) -> None:
    host.add_rapl()
    host.cards.clear()
    (host.directory / "intel-rapl:0" / "energy_uj").unlink()
    energy = host.start_agent()
    energy.start_attempt("j", build_spec("j"))
    assert (energy.sample_counters(), energy.end_attempt("j", host.now, 1)) == (({}, []), None)


def test_energy_includes_the_time_in_which_the_agent_was_down(host: FakeHost) -> None:
    specs = {"running": build_spec("running", "0"), "ended": build_spec("ended", "1")}
    energy = host.start_agent()
    for name, spec in specs.items():
        energy.start_attempt(name, spec)
    host.run_heartbeats(1, (100, 200))
    host.advance_time(100, (100, 200))
    end_time = host.now
    host.advance_time(900, (100, 30))
    host.start_agent(specs, end_times={"ended": end_time})
    assert [host.get_joules("ended", end_time), host.get_joules("running")] == pytest.approx([22_000, 101_000])


@pytest.mark.parametrize("content", [b"", b"\xff", b'{"version": 1}'])
def test_corrupt_checkpoint_loses_only_the_measurement(host: FakeHost, content: bytes) -> None:
    host.start_agent().start_attempt("j", spec := build_spec("j", "0"))
    (host.directory / "energy.json").write_bytes(content)
    host.start_agent({"j": spec})
    assert (host.run_heartbeats(1, (100, 0)), host.end_attempt("j")) == ({"watts": 100}, EnergyReport())


def test_limit_applies_only_to_the_attempts_gpus_and_is_restored_at_its_end(host: FakeHost) -> None:
    energy = host.start_agent(has_power_control=True)
    assert energy.power_control.limit_range == (100, 250)
    energy.start_attempt("j", build_spec("j", "1"), 150)
    assert host.limits == [250, 150]
    host.advance_time(36, (0, 100))
    assert [event.energy_kwh for event in energy.set_power_limit("j", 200)] == [0.001]
    for watts, expected in ((99, 200), (280, 200), (float("nan"), 200), (None, 250), (120, 120)):
        energy.set_power_limit("j", watts)
        assert host.limits == [250, expected]
    host.end_attempt("j")
    energy.set_power_limit("j", 100)
    assert host.limits == [250, 250]


def test_gpu_that_is_shared_is_never_limited(host: FakeHost) -> None:
    energy = host.start_agent(has_power_control=True)
    energy.start_attempt("share", build_spec("share", "0", 0.5), 150)
    energy.start_attempt("lost", build_spec("lost", "1"), 150)
    energy.start_attempt("next", build_spec("next", "1"))
    assert host.limits == [250, 250]


@pytest.mark.parametrize(("has_flag", "has_permission"), [(False, True), (True, False)])
def test_node_offers_no_range_without_flag_or_permission(host: FakeHost, has_flag: bool, has_permission: bool) -> None:
    host.cards[1].is_limit_writable = has_permission
    energy = host.start_agent(has_power_control=has_flag)
    energy.start_attempt("j", build_spec("j", "0"), 150)
    assert (energy.power_control.limit_range, host.limits) == (None, [250, 250])


def test_failed_restore_withdraws_the_range_and_is_retried(host: FakeHost) -> None:
    energy = host.start_agent(has_power_control=True)
    energy.start_attempt("j", build_spec("j", "0"), 150)
    host.cards[0].is_limit_writable = False
    host.end_attempt("j")
    assert energy.power_control.limit_range is None
    host.cards[0].is_limit_writable = True
    host.run_heartbeats(1)
    assert (energy.power_control.limit_range, host.limits) == ((100, 250), [250, 250])


@pytest.mark.parametrize(("has_flag", "expected_limits"), [(True, [150, 250]), (False, [250, 250])])
def test_next_agent_restores_the_limits_of_attempts_that_ended(
    host: FakeHost, has_flag: bool, expected_limits: list[int]
) -> None:
    energy = host.start_agent(has_power_control=True)
    energy.start_attempt("running", spec := build_spec("running", "0"), 150)
    energy.start_attempt("ended", build_spec("ended", "1"), 150)
    host.start_agent({"running": spec}, has_power_control=has_flag)
    assert host.limits == expected_limits
    host.end_attempt("running")
    assert host.limits == [250, 250]


def test_runner_limits_a_command_and_reports_its_energy(host: FakeHost) -> None:
    host.now = time.time() - 1  # the command exits later, by the real clock
    energy, release_path = host.start_agent(has_power_control=True), host.directory / "release"
    runner = AttemptRunner(
        host.directory / "attempts", "here", ProcessSpecBuilder(host.directory, [0, 1]), energy=energy
    )
    os.mkfifo(release_path)
    place = build_shell_place(f"cat {release_path}", slots=(Slot("here", (1,)),))
    runner.start_attempt(structs.replace(place, gpu=1, gpu_power_limit=150))
    runner.launch_attempts()
    assert host.limits == [250, 150]
    host.advance_time(0.001, (0, 3600))
    [progress] = runner.set_power_limit(PowerCap(job="j", attempt=1, slots=place.slots, gpu_power_limit=200, reason=""))
    assert (host.limits, progress.energy_kwh) == ([250, 200], pytest.approx(1e-6, rel=0.01))
    release_path.write_text("")
    [finished] = wait_for_outcomes(runner)
    assert (finished.energy_kwh, finished.energy_excludes) == (pytest.approx(1e-6, rel=0.01), "cpu")
    assert host.limits == [250, 250]


def test_corrupt_record_of_original_limits_stops_the_agent(host: FakeHost) -> None:
    (host.directory / gpu_power.STATE_FILE).write_text("{")
    with pytest.raises(LowtideError, match="is corrupt: check the limits"):
        host.start_agent()


def test_watchdog_restores_the_limit_after_the_agent_is_killed(tmp_path: Path) -> None:
    (tmp_path / "pynvml.py").write_text(FILE_BACKED_NVML)
    (limit_path := tmp_path / "limit").write_text("250000")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(gpu_power.__file__).parents[3]}"}
    command, pipe = [sys.executable, "-c", LIMITING_AGENT, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe) as agent:
        assert (agent.stdout.readline(), limit_path.read_text()) == (b"limited\n", "150000")
        assert try_lock(tmp_path / gpu_power.LOCK_FILE) is None
        agent.kill()
        assert agent.stderr.read() == b""  # the watchdog inherits the pipe, so this returns when it has exited
    assert limit_path.read_text() == "250000"
