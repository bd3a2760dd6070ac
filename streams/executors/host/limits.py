"""Chooses the resource limits of each attempt, and the cores to which it is pinned."""

import math
import os
import sys
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path

import pynvml

from policies.contract.decisions import Place
from streams.executors.host.attempts import CgroupHierarchy, ResourceLimits
from streams.executors.host.gpus import Gpu

SYSFS_ROOT = Path("/sys")
DEFAULT_PROCESSES_PER_CORE = 4_096
MAX_PROCESSES = 2**22  # the highest value of `pids.max`


class CoreTopology:
    """The CPUs in `cores` by NUMA node, with hyperthreads adjacent, and the NUMA node of each GPU."""

    def __init__(self, cores: Iterable[int], gpus: Iterable[Gpu] = (), sysfs_root: Path = SYSFS_ROOT) -> None:
        self._cores_by_node: dict[int, list[int]] = {}
        for node, _, core in sorted((*_read_core_location(sysfs_root, core), core) for core in cores):
            self._cores_by_node.setdefault(node, []).append(core)
        self._gpu_nodes: Mapping[int | str, int | None] = {
            device: _read_gpu_node(sysfs_root, gpu) for gpu in gpus for device in (gpu.card_index, gpu.uuid)
        }

    def select_cores(self, count: int, devices: Collection[int | str], used_cores: Set[int]) -> tuple[int, ...]:
        """Return `count` cores outside `used_cores`, or none if too few are free.

        They are on one NUMA node if any has enough: that of most of the GPU `devices`, or else the fullest.
        """
        gpu_nodes = [self._gpu_nodes.get(device) for device in devices]
        free = {node: [core for core in cores if core not in used_cores] for node, cores in self._cores_by_node.items()}

        def rank_node(node: int) -> tuple[bool, int, int]:
            is_too_small = len(free[node]) < count
            return is_too_small, -gpu_nodes.count(node), -len(free[node]) if is_too_small else len(free[node])

        cores = [core for node in sorted(free, key=rank_node) for core in free[node]]
        return tuple(cores[:count]) if len(cores) >= count else ()


def discover_topology(offered_cpu: float, gpus: Iterable[Gpu]) -> CoreTopology | None:
    """Return the topology for pinning, or None if the agent overcommits its cores or offers at most half of them.

    In the latter case another agent or container may offer the others, and would pin its jobs to the same cores.
    """
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else ()
    return CoreTopology(cores, gpus) if len(cores) / 2 < offered_cpu <= len(cores) else None


class ResourceLimiter:
    def __init__(
        self,
        hierarchies: Sequence[CgroupHierarchy] = (),
        topology: CoreTopology | None = None,
        processes_per_core: int = DEFAULT_PROCESSES_PER_CORE,
    ) -> None:
        self._hierarchies, self._topology, self._processes_per_core = tuple(hierarchies), topology, processes_per_core
        self._core_owners: dict[int, str] = {}  # the cgroup name of the attempt that is pinned to each core

    def describe_enforcement(self) -> str:
        controllers = {name for hierarchy in self._hierarchies for name in hierarchy.controllers}
        resources = {"cpu": "CPU", "memory": "memory", "pids": "process count"}
        limited = ", ".join(resource for name, resource in resources.items() if name in controllers)
        sentences = [f"Cgroups limit each job's {limited}." if limited else "The agent cannot create cgroups."]
        sentences += ["Memory limits are enforced by polling."] * ("memory" not in controllers)
        return " ".join(sentences + ["Jobs with whole cores are pinned."] * (self._topology is not None))

    def build_limits(self, place: Place, devices: Collection[int | str]) -> ResourceLimits:
        """Return the limits for a replica of `place` that uses the GPU `devices`. Call `reserve_cores` next."""
        cores: tuple[int, ...] = ()
        if self._topology and place.cpu >= 1 and place.cpu % 1 == 0:
            cores = self._topology.select_cores(int(place.cpu), devices, self._core_owners.keys())
        return ResourceLimits(
            cpu=place.cpu,
            memory=place.memory,
            processes=min(self._processes_per_core * max(math.ceil(place.cpu), 1), MAX_PROCESSES),
            cores=cores,
            hierarchies=self._hierarchies,
            cgroup_name=f"lowtide-{uuid.uuid4().hex}",
        )

    def reserve_cores(self, limits: ResourceLimits) -> None:
        self._core_owners |= dict.fromkeys(limits.cores, limits.cgroup_name)

    def release_cores(self, limits: ResourceLimits) -> None:
        for core in limits.cores:
            if self._core_owners.get(core) == limits.cgroup_name:
                del self._core_owners[core]


def _read_core_location(sysfs_root: Path, core: int) -> tuple[int, int]:
    """Return the NUMA node of `core` and the first of its hyperthread siblings."""
    directory = sysfs_root / f"devices/system/cpu/cpu{core}"
    node = next((int(path.name.removeprefix("node")) for path in directory.glob("node[0-9]*")), 0)
    with suppress(OSError):
        return node, int((directory / "topology/thread_siblings_list").read_text().replace("-", ",").split(",")[0])
    return node, core


def _read_gpu_node(sysfs_root: Path, gpu: Gpu) -> int | None:
    with suppress(OSError, pynvml.NVMLError):
        pci = pynvml.nvmlDeviceGetPciInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu.card_index))
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        return int((sysfs_root / "bus/pci/devices" / address / "numa_node").read_text())
    return None
