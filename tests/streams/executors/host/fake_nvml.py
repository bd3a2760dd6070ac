"""A fake NVML that returns the errors which its API reference lists for MIG and for a lost GPU."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pynvml
import pytest

LIMIT_CONSTRAINTS = [100_000, 300_000]  # milliwatts


@dataclass
class FakeMigInstance:
    uuid: str
    name: str
    memory_gib: int
    gpu_instance_id: int


@dataclass
class FakeGpuDevice:
    uuid: str
    name: str
    memory_gib: int
    utilization_percent: int = 0
    mig_instances: dict[int, FakeMigInstance] | None = None  # by MIG index; None if MIG is disabled
    is_lost: bool = False
    energy_millijoules: int | None = None  # None: the query is not supported, as for the next field
    power_milliwatts: int | None = None
    limit_milliwatts: int = 250_000
    is_limit_writable: bool = True


def check_device(device: Any) -> Any:
    if isinstance(device, FakeGpuDevice) and device.is_lost:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    return device


def get_mig_mode(card: FakeGpuDevice) -> list[int]:
    if check_device(card).name == "T4":
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return [int(card.mig_instances is not None)] * 2


def get_mig_handle(card: FakeGpuDevice, index: int) -> FakeMigInstance:
    if not card.mig_instances or index not in card.mig_instances:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return card.mig_instances[index]


def get_memory_info(device: Any) -> SimpleNamespace:
    if isinstance(check_device(device), FakeGpuDevice) and device.mig_instances is not None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    return SimpleNamespace(total=device.memory_gib * 2**30)


def get_utilization(device: Any) -> SimpleNamespace:
    if isinstance(check_device(device), FakeMigInstance) or device.mig_instances is not None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(gpu=device.utilization_percent)


def require_supported(value: int | None) -> int:
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


def set_power_limit(card: FakeGpuDevice, milliwatts: int) -> None:
    if not check_device(card).is_limit_writable:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    if not LIMIT_CONSTRAINTS[0] <= milliwatts <= LIMIT_CONSTRAINTS[1]:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    card.limit_milliwatts = milliwatts


def install_fake_nvml(monkeypatch: pytest.MonkeyPatch, cards: list[FakeGpuDevice]) -> None:
    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: check_device(cards[index]),
        "nvmlDeviceGetUUID": lambda device: check_device(device).uuid,
        "nvmlDeviceGetName": lambda device: check_device(device).name,
        "nvmlDeviceGetMemoryInfo": get_memory_info,
        "nvmlDeviceGetUtilizationRates": get_utilization,
        "nvmlDeviceGetMigMode": get_mig_mode,
        "nvmlDeviceGetMaxMigDeviceCount": lambda _: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": get_mig_handle,
        "nvmlDeviceGetGpuInstanceId": lambda instance: instance.gpu_instance_id,
        "nvmlDeviceGetComputeInstanceId": lambda _: 0,
        "nvmlDeviceGetHandleByUUID": lambda uuid: next(check_device(card) for card in cards if card.uuid == uuid),
        "nvmlDeviceGetTotalEnergyConsumption": lambda card: require_supported(check_device(card).energy_millijoules),
        "nvmlDeviceGetPowerUsage": lambda card: require_supported(check_device(card).power_milliwatts),
        "nvmlDeviceGetPowerManagementLimit": lambda card: check_device(card).limit_milliwatts,
        "nvmlDeviceGetPowerManagementLimitConstraints": lambda _: LIMIT_CONSTRAINTS,
        "nvmlDeviceSetPowerManagementLimit": set_power_limit,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
