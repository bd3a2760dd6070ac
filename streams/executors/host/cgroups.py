"""The cgroup of each attempt, in the v2 hierarchy or in the v1 hierarchies."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from streams.executors.host.attempts import CgroupHierarchy, ResourceLimits

CONTROLLERS = ("cpu", "memory", "pids")
CPU_PERIOD_MICROSECONDS = 100_000
MIN_QUOTA_MICROSECONDS = 1_000


def discover_hierarchies(proc_directory: Path = Path("/proc/self")) -> tuple[CgroupHierarchy, ...]:
    """Return the hierarchies in which this process can create cgroups with any of CONTROLLERS."""
    hierarchies: dict[tuple[str, ...], CgroupHierarchy] = {}
    for version, names, mount_point, own_directory in _list_own_cgroups(proc_directory):
        with suppress(OSError):
            if version == 2:
                hierarchy = _prepare_unified_hierarchy(mount_point, own_directory)
            else:
                controllers = tuple(name for name in CONTROLLERS if name in names)
                hierarchy = CgroupHierarchy(1, str(own_directory), str(own_directory), controllers)
            paths = hierarchy.parent, f"{hierarchy.parent}/cgroup.procs", f"{hierarchy.home}/cgroup.procs"
            if hierarchy.controllers and all(os.access(path, os.W_OK) for path in paths):
                hierarchies.setdefault(hierarchy.controllers, hierarchy)
    return tuple(hierarchies.values())


def _list_own_cgroups(proc_directory: Path) -> Iterator[tuple[int, list[str], Path, Path]]:
    """Yield the version, v1 controllers, mount point and this process's directory of each mounted hierarchy."""
    try:
        memberships = [line.split(":", 2) for line in (proc_directory / "cgroup").read_text().splitlines()]
        mounts = (proc_directory / "mountinfo").read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return
    for fields in (mount.split(" ") for mount in mounts):
        mount_root, mount_point, file_system, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        for _, controllers, path in memberships:
            names = controllers.split(",") if controllers else []
            is_mounted = file_system == "cgroup" and names[0] in options if names else file_system == "cgroup2"
            if is_mounted and Path(path).is_relative_to(mount_root):
                yield 1 if names else 2, names, mount_point, mount_point / Path(path).relative_to(mount_root)


def _prepare_unified_hierarchy(mount_point: Path, home: Path) -> CgroupHierarchy:
    """Enable the controllers for the attempts' cgroups, and return their location. Raises OSError.

    In v2, only the root may have both processes and children with controllers. Attempts are therefore siblings of the
    agent's cgroup `home`, unless they would escape a limit on it.
    """
    parent = home if home == mount_point else home.parent
    controllers = tuple(name for name in CONTROLLERS if name in (parent / "cgroup.controllers").read_text().split())
    own_limits = [path.read_text() for name in ("cpu.max", "memory.max") if (path := home / name).exists()]
    if not controllers or (parent != home and not all(limit.startswith("max") for limit in own_limits)):
        return CgroupHierarchy(2, str(parent), str(home), ())
    is_namespace_root = parent == home and (home / "cgroup.type").exists()  # the true root has no such file
    if is_namespace_root and (home / "cgroup.procs").read_text().split() == [str(os.getpid())]:
        (home := home / "lowtide-agent").mkdir(exist_ok=True)
        _write_file(f"{home}/cgroup.procs", 0)
    if not set(controllers) <= set((parent / "cgroup.subtree_control").read_text().split()):
        _write_file(f"{parent}/cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))
    return CgroupHierarchy(2, str(parent), str(home), controllers)


def build_limit_files(limits: ResourceLimits, version: int) -> dict[str, int | str]:
    """Return the value of each interface file for `limits`, in the order in which to write them."""
    files: dict[str, int | str] = {"pids.max": limits.processes} if limits.processes else {}
    if limits.cpu:
        quota = max(round(limits.cpu * CPU_PERIOD_MICROSECONDS), MIN_QUOTA_MICROSECONDS)
        files |= {"cpu.max": f"{quota} {CPU_PERIOD_MICROSECONDS}"} if version == 2 else {"cpu.cfs_quota_us": quota}
    if limits.memory and version == 2:
        files |= {"memory.max": limits.memory, "memory.swap.max": 0, "memory.oom.group": 1}
    elif limits.memory:
        files |= {"memory.limit_in_bytes": limits.memory, "memory.memsw.limit_in_bytes": limits.memory}
    return files


class AttemptCgroup:
    """One attempt's directory in each hierarchy that has a controller for one of `limits`."""

    def __init__(self, limits: ResourceLimits) -> None:
        self._limits = limits
        self._hierarchies = {
            f"{hierarchy.parent}/{limits.cgroup_name}": hierarchy
            for hierarchy in limits.hierarchies
            if limits.memory or hierarchy.controllers != ("memory",)
        }
        memory_paths = (path for path, hierarchy in self._hierarchies.items() if "memory" in hierarchy.controllers)
        self._memory_path = next(memory_paths, None) if limits.memory else None

    @property
    def limits_memory(self) -> bool:
        return self._memory_path is not None

    def create_directories(self) -> None:
        """Create the cgroup and set its limits. Raises OSError."""
        for path, hierarchy in self._hierarchies.items():
            os.mkdir(path)
            for name, value in build_limit_files(self._limits, hierarchy.version).items():
                if name.partition(".")[0] in hierarchy.controllers:
                    try:
                        _write_file(f"{path}/{name}", value)
                    except OSError as error:
                        # Swap accounting and CPU quotas are kernel options. v1 refuses a quota above an ancestor's.
                        is_optional = name not in ("memory.max", "memory.limit_in_bytes")
                        if not is_optional or error.errno not in (errno.ENOENT, errno.EINVAL):
                            raise

    def add_current_process(self) -> None:
        for path, hierarchy in self._hierarchies.items():
            _move_current_process(path, hierarchy.version)

    @contextmanager
    def enter_temporarily(self) -> Iterator[None]:
        """Keep this single-threaded process in the cgroup during the block, so that a new child starts in it."""
        try:
            self.add_current_process()
            yield
        finally:
            for hierarchy in self._hierarchies.values():
                _move_current_process(hierarchy.home, hierarchy.version)

    def open_oom_event(self) -> int | None:
        """Return an eventfd that signals when a v1 cgroup is out of memory. v2 kills the whole cgroup by itself."""
        if self._memory_path is None or self._hierarchies[self._memory_path].version == 2:
            return None
        event = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        with suppress(OSError), open(f"{self._memory_path}/memory.oom_control", "rb") as control:
            _write_file(f"{self._memory_path}/cgroup.event_control", f"{event} {control.fileno()}")
        return event

    def has_oom_kill(self) -> bool:
        """Return whether the kernel has killed a process of the cgroup for lack of memory."""
        if self._memory_path is None:
            return False
        name = "memory.events" if self._hierarchies[self._memory_path].version == 2 else "memory.oom_control"
        counters = dict(line.split() for line in Path(self._memory_path, name).read_text().splitlines())
        return counters.get("oom_kill", "0") != "0"

    def list_processes(self) -> Sequence[int]:
        for path in self._hierarchies:
            with suppress(FileNotFoundError):
                return [int(pid) for pid in Path(path, "cgroup.procs").read_text().split()]
        return ()

    def prevent_forks(self) -> None:
        """Prepare for SIGKILL, which a process could otherwise evade by forking. In v2, this also sends it."""
        for path in self._hierarchies:
            for name, value in (("pids.max", 0), ("cgroup.kill", 1)):
                with suppress(OSError):
                    _write_file(f"{path}/{name}", value)

    def remove_directories(self) -> None:
        for path in self._hierarchies:
            try:
                os.rmdir(path)
            except OSError:  # it was never created, or the job has created cgroups in it
                for directory, _, _ in os.walk(path, topdown=False):
                    with suppress(OSError):
                        os.rmdir(directory)


def _move_current_process(path: str, version: int) -> None:
    # Moving one's own thread through `tasks` avoids the kernel's global lock, which waits for an RCU grace period.
    _write_file(f"{path}/{'tasks' if version == 1 else 'cgroup.procs'}", 0)


def _write_file(path: str, value: int | str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
