from pathlib import Path

import psutil
import pytest

from policies.errors import LowtideError
from streams.executors.host.machine import HostResources
from tests.streams.executors.host.fake_nvml import FakeGpuDevice, FakeMigInstance, install_fake_nvml


@pytest.fixture
def three_gpus(monkeypatch: pytest.MonkeyPatch) -> list[FakeGpuDevice]:
    cards = [
        FakeGpuDevice("GPU-0abc", "A100", 80),
        FakeGpuDevice("GPU-1abc", "T4", 16, 30),
        FakeGpuDevice("GPU-2abc", "T4", 16, 60),
    ]
    install_fake_nvml(monkeypatch, cards)
    return cards


@pytest.fixture
def mig_host(monkeypatch: pytest.MonkeyPatch) -> None:
    """Card 0 has instances at MIG indexes 0 and 2, card 1 is unpartitioned, and card 2 has MIG but no instance."""
    instances = {index: FakeMigInstance(f"MIG-{index}abc", "A100 MIG 3g.40gb", 40, index + 1) for index in (0, 2)}
    cards = [FakeGpuDevice("GPU-0abc", "A100", 80, mig_instances=instances), FakeGpuDevice("GPU-1abc", "A100", 80, 50)]
    install_fake_nvml(monkeypatch, [*cards, FakeGpuDevice("GPU-2abc", "A100", 80, mig_instances={})])


@pytest.mark.parametrize(("cpu_max", "memory_max"), [("50000 100000", "1048576"), ("max 100000", "max")])
def test_cgroup_limits_cap_the_capacity(tmp_path: Path, cpu_max: str, memory_max: str) -> None:
    (tmp_path / "cpu.max").write_text(f"{cpu_max}\n")
    (tmp_path / "memory.max").write_text(f"{memory_max}\n")
    resources = HostResources(tmp_path)
    unlimited = (HostResources(tmp_path / "none").cpu, psutil.virtual_memory().total)
    assert (resources.cpu, resources.memory_bytes) == (unlimited if memory_max == "max" else (0.5, 2**20))


@pytest.mark.usefixtures("three_gpus")
def test_mixed_gpu_models_report_no_model() -> None:
    resources = HostResources()
    assert resources.get_capacity().items() >= {"gpu": 3, "gpu_model": None, "gpu_memory": 16 * 2**30}.items()
    assert resources.sample_utilization()["gpu"] == 0.3
    with pytest.raises(LowtideError, match="only 3 GPUs"):
        resources.select_devices(4)


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(("visible", "devices"), [("2,1", [2, 1]), ("GPU-2a, 0", [2, 0]), ("1,-1,2", [1]), ("", [])])
def test_only_the_gpus_visible_to_the_agent_are_offered(
    monkeypatch: pytest.MonkeyPatch, visible: str, devices: list[int]
) -> None:
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    resources = HostResources()
    assert resources.select_devices(resources.get_capacity()["gpu"]) == devices


@pytest.mark.usefixtures("mig_host")
def test_each_mig_instance_is_a_gpu_that_is_addressed_by_uuid() -> None:
    resources = HostResources()
    assert resources.get_capacity().items() >= {"gpu": 3, "gpu_model": None, "gpu_memory": 40 * 2**30}.items()
    assert resources.select_devices(3) == ["MIG-0abc", "MIG-2abc", "GPU-1abc"]
    assert resources.refresh_gpus(set()) == 3
    assert resources.sample_utilization()["gpu"] == 0.5


@pytest.mark.usefixtures("mig_host")
@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("MIG-2abc", ["MIG-2abc"]),
        ("MIG-2a,MIG-0abc", ["MIG-2abc", "MIG-0abc"]),
        ("MIG-GPU-0abc/3/0", ["MIG-2abc"]),
        ("0", ["MIG-0abc", "MIG-2abc"]),
        ("2,1", ["GPU-1abc"]),
        ("MIG-unknown,1", []),
    ],
)
def test_cuda_visible_devices_selects_mig_instances(
    monkeypatch: pytest.MonkeyPatch, visible: str, expected: list[str]
) -> None:
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    resources = HostResources()
    assert resources.select_devices(resources.get_capacity()["gpu"]) == expected


@pytest.mark.parametrize("visible", [None, "0,1,2", "GPU-0abc,GPU-1abc,GPU-2abc"])
def test_gpu_lost_at_startup_is_excluded(
    monkeypatch: pytest.MonkeyPatch,
    three_gpus: list[FakeGpuDevice],
    caplog: pytest.LogCaptureFixture,
    visible: str | None,
) -> None:
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    three_gpus[1].is_lost = True
    resources = HostResources()
    assert resources.get_capacity()["gpu"] == 2
    assert resources.select_devices(3) == ["GPU-0abc", "GPU-2abc"]  # a unit file with `--gpu 3` still starts
    assert "GPU 1 is not offered" in caplog.text


def test_gpu_lost_at_runtime_is_removed_without_double_assignment(three_gpus: list[FakeGpuDevice]) -> None:
    resources = HostResources()
    devices = resources.select_devices(3)
    assert resources.refresh_gpus(set()) == 3
    three_gpus[1].is_lost = True
    assert resources.sample_utilization()["gpu"] == 0.3
    assert (resources.refresh_gpus({"on GPU 2"}), devices) == (1, ["GPU-0abc"])
    assert resources.refresh_gpus({"on GPU 2", "started later"}) == 1
    assert (resources.refresh_gpus({"started later"}), devices) == (2, ["GPU-0abc", "GPU-2abc"])
