"""The host's resource capacity and utilization."""

import os
from collections.abc import Hashable, Iterable, Set
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import psutil

from policies.errors import LowtideError
from streams.executors.host.gpus import Gpu, discover_gpus, is_lost, read_utilization

CGROUP_ROOT = Path("/sys/fs/cgroup")


class HostResources:
    """The host's CPUs, memory and GPUs, restricted by cgroup limits and `CUDA_VISIBLE_DEVICES`."""

    def __init__(self, cgroup_root: Path = CGROUP_ROOT) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.cpu, self.memory_bytes = float(cores), psutil.virtual_memory().total
        match _read_cgroup_limit(cgroup_root / "cpu.max"):
            case [quota, period]:
                self.cpu = min(self.cpu, quota / period)
        self.memory_bytes = min([self.memory_bytes, *_read_cgroup_limit(cgroup_root / "memory.max")])
        self._gpu_slots, self._has_stable_indexes = discover_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._devices: list[int | str] = []
        self._max_gpu_count = len(self._gpu_slots)
        self._earlier_attempts: Set[Hashable] | None = None  # started before the latest change of numbering
        psutil.cpu_percent()  # starts the first interval

    @property
    def gpus(self) -> list[Gpu]:
        """The healthy GPUs and MIG instances."""
        return [gpu for gpu in self._gpu_slots if gpu]

    def get_capacity(self) -> dict[str, Any]:
        """Return the resource fields of `node.up`.

        Mixed GPU models give no `gpu_model` and the smallest `gpu_memory`.
        """
        models = {gpu.model for gpu in self.gpus}
        return {
            "cpu": self.cpu,
            "memory": self.memory_bytes,
            "gpu": len(self.gpus),
            "gpu_model": models.pop() if len(models) == 1 else None,
            "gpu_memory": min((gpu.memory_bytes for gpu in self.gpus if gpu.memory_bytes), default=None),
        }

    def select_devices(self, count: int) -> list[int | str]:
        """Return the CUDA_VISIBLE_DEVICES entries of the first `count` GPUs.

        `refresh_gpus` updates the returned list in place. Without an NVIDIA driver, `count` is not validated.
        """
        if self._gpu_slots and count > len(self._gpu_slots):
            raise LowtideError(f"--gpu is {count}, but only {len(self.gpus)} GPUs are visible to the agent.")
        self._max_gpu_count = count
        self._devices[:] = self._get_device_ids(self.gpus) if self._gpu_slots else range(count)
        return self._devices

    def refresh_gpus(self, gpu_attempts: Set[Hashable]) -> int:
        """Remove lost GPUs from the selected devices, and return the number that remain.

        `gpu_attempts` identifies the attempts that use a GPU. Removing a GPU shifts the later indexes, so the later
        GPUs are excluded while an attempt placed under the old indexes runs. The scheduler could otherwise assign that
        attempt's GPU twice.
        """
        if not self._gpu_slots:
            return len(self._devices)
        lost = [gpu for gpu in self.gpus if is_lost(gpu)]
        if lost or self._earlier_attempts is None:
            self._earlier_attempts = gpu_attempts
        self._earlier_attempts &= gpu_attempts
        self._has_stable_indexes &= not lost
        self._gpu_slots = [None if gpu in lost else gpu for gpu in self._gpu_slots]
        available_gpus = takewhile(bool, self._gpu_slots) if self._earlier_attempts else self._gpu_slots
        self._devices[:] = self._get_device_ids(filter(None, available_gpus))
        return len(self._devices)

    def sample_utilization(self) -> dict[str, float]:
        """Return host utilization from 0 to 1 since the previous call. GPUs that report no utilization are omitted."""
        memory = psutil.virtual_memory()
        values = {"cpu": psutil.cpu_percent() / 100, "memory": 1 - memory.available / memory.total}
        if utilizations := [value for value in map(read_utilization, self.gpus) if value is not None]:
            values["gpu"] = sum(utilizations) / len(utilizations)
        return {name: round(min(max(value, 0.0), 1.0), 4) for name, value in values.items()}

    def _get_device_ids(self, gpus: Iterable[Gpu]) -> list[int | str]:
        """Return the indexes of `gpus`, or UUIDs on a host with lost cards or MIG, where CUDA's indexes differ."""
        return [gpu.card_index if self._has_stable_indexes else gpu.uuid for gpu in islice(gpus, self._max_gpu_count)]


def _read_cgroup_limit(path: Path) -> list[int]:
    try:
        return [int(token) for token in path.read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []
