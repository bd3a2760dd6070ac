"""Time, memory, CPU and process limits on real processes, and the choice of cgroups and cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import pynvml
import pytest
from msgspec import structs

from policies.contract.decisions import Place
from policies.contract.events import JobFailed, JobFinished, JobStopped
from streams.executors.host.attempts import AttemptSpec, CgroupHierarchy, ResourceLimits, read_json
from streams.executors.host.cgroups import CONTROLLERS, build_limit_files, discover_hierarchies
from streams.executors.host.command import ProcessSpecBuilder
from streams.executors.host.gpus import Gpu
from streams.executors.host.limits import CoreTopology, ResourceLimiter, discover_topology
from streams.executors.host.runner import AttemptRunner
from streams.executors.host.supervision import measure_proportional_bytes
from tests.live import wait_until
from tests.streams.executors.host.test_runner import (
    build_shell_place,
    build_stop,
    create_runner,
    read_logs,
    wait_for_outcomes,
    wait_for_process,
)

MIB = 2**20
ALLOCATE_COMMAND = "dd if=/dev/zero bs=48M count=1"


def build_limited_place(script: str, job: str = "j", **fields: Any) -> Place:
    return structs.replace(build_shell_place(script, job=job), **fields)


def create_limited_runner(directory: Path, limiter: ResourceLimiter) -> AttemptRunner:
    return AttemptRunner(directory / "attempts", "here", ProcessSpecBuilder(directory, []), limiter=limiter)


def list_cgroups(directory: Path) -> list[Path]:
    """Return the existing cgroup directories of the attempts under `directory`."""
    limits = [read_json(path, AttemptSpec).process.limits for path in directory.glob("attempts/*/order.json")]
    paths = [Path(hierarchy.parent, limit.cgroup_name) for limit in limits for hierarchy in limit.hierarchies]
    return [path for path in paths if path.exists()]


@pytest.fixture
def cgroup_runner(tmp_path: Path) -> Iterator[AttemptRunner]:
    hierarchies = discover_hierarchies()
    if {name for hierarchy in hierarchies for name in hierarchy.controllers} != set(CONTROLLERS):
        pytest.skip("needs root, or delegated cpu, memory and pids cgroups")
    runner = create_limited_runner(tmp_path, ResourceLimiter(hierarchies, processes_per_core=5))
    with closing(runner.supervisors):
        yield runner
    assert list_cgroups(tmp_path) == []


def test_exit_codes_follow_the_shell_convention(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    for job, script in {"success": "true", "error": "exit 3", "signal": "kill -SEGV $$"}.items():
        runner.start_attempt(build_limited_place(f"ulimit -c 0; {script}", job))
    runner.start_attempt(build_limited_place("", "missing", payload={"command": ["no-such-program"]}))
    exit_codes = {event.job: event.exit_code for event in wait_for_outcomes(runner)}
    assert exit_codes == {"success": 0, "error": 3, "signal": 139, "missing": 127}


def test_time_limit_and_grace_are_enforced_while_no_agent_runs(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_limited_place("exec sleep 300", time_limit=0.01, grace=600))
    runner.launch_attempts()
    runner.supervisors.close()
    wait_until(lambda: list(tmp_path.glob("attempts/*/exit.json")))
    [failed] = wait_for_outcomes(create_runner(tmp_path))
    assert (type(failed), failed.cause, failed.exit_code, failed.node_fault) == (JobFailed, "time_limit", 143, False)


def test_stopped_attempt_reports_the_signal_that_ended_it(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("trap '' TERM; echo $$; exec sleep 300"))
    wait_for_process(runner, tmp_path)
    runner.stop_attempt(build_stop(grace_seconds=0))
    assert [(type(event), event.exit_code) for event in wait_for_outcomes(runner)] == [(JobStopped, 137)]


def test_memory_is_polled_without_cgroups(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_limited_place(f"{ALLOCATE_COMMAND} | sleep 300", memory=MIB))
    runner.start_attempt(build_limited_place("sleep 0.7", "small", memory=32 * MIB))
    outcomes = {event.job: (event.exit_code, getattr(event, "cause", None)) for event in wait_for_outcomes(runner)}
    assert outcomes == {"j": (137, "out_of_memory"), "small": (0, None)}


def test_polling_does_not_count_memory_twice_while_a_job_starts_a_program(tmp_path: Path) -> None:
    """The child blocks on a FIFO between vfork and exec, for longer than the polling interval."""
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "spawn.py").write_text(
        "import os; data = b'x' * 64 * 2**20\n"
        "os.system('(sleep 0.7; : > fifo) &')\n"
        "os.posix_spawnp('true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'fifo', os.O_RDONLY, 0)])"
    )
    runner = create_runner(tmp_path)
    runner.start_attempt(build_limited_place(f"{sys.executable} -S spawn.py", memory=110 * MIB))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]


def test_memory_is_measured_without_smaps_rollup(tmp_path: Path) -> None:
    assert measure_proportional_bytes(psutil.Process(), proc_directory=tmp_path) > MIB


@pytest.mark.parametrize("next_command", ["exit 0", "sleep 300"])
def test_cgroup_fails_the_whole_job_when_a_child_runs_out_of_memory(
    cgroup_runner: AttemptRunner, next_command: str
) -> None:
    cgroup_runner.start_attempt(
        build_limited_place(f"{ALLOCATE_COMMAND} of=/dev/null; {next_command}", memory=16 * MIB)
    )
    cgroup_runner.start_attempt(build_limited_place(f"{ALLOCATE_COMMAND} of=/dev/null", "fits", memory=128 * MIB))
    events = {event.job: event for event in wait_for_outcomes(cgroup_runner)}
    assert (events["j"].cause, events["j"].exit_code, type(events["fits"])) == ("out_of_memory", 137, JobFinished)


def test_cgroup_limits_the_process_count(cgroup_runner: AttemptRunner, tmp_path: Path) -> None:
    script = "for index in 1 2 3 4 5 6 7 8; do sleep 300 & echo $!; done"
    cgroup_runner.start_attempt(build_limited_place(script, cpu=1, grace=0))
    assert [type(event) for event in wait_for_outcomes(cgroup_runner)] == [JobFailed]
    pids = read_logs(tmp_path)[0].split()
    assert 1 <= len(pids) <= 4
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_cgroup_has_the_cpu_quota_and_outlives_a_killed_supervisor(
    cgroup_runner: AttemptRunner, tmp_path: Path
) -> None:
    cgroup_runner.start_attempt(build_limited_place("exec env -i sh -c 'echo $$; exec sleep 300'", cpu=0.25))
    process = wait_for_process(cgroup_runner, tmp_path)
    [quota_path] = [
        path / name
        for path in list_cgroups(tmp_path)
        for name in ("cpu.max", "cpu.cfs_quota_us")
        if (path / name).exists()
    ]
    assert quota_path.read_text().split()[0] == "25000"
    wait_until(lambda: (quota_path.parent / "cgroup.procs").read_text().split() == [str(process.pid)])
    process.parent().kill()
    assert [type(event) for event in wait_for_outcomes(cgroup_runner)] == [JobFailed]
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


def test_job_runs_in_a_v2_cgroup_that_is_then_removed(tmp_path: Path) -> None:
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    own_path = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    if not mounts or not os.access(home := Path(mounts[0], own_path), os.W_OK):
        pytest.skip("needs root, or a delegated v2 cgroup")
    runner = create_limited_runner(tmp_path, ResourceLimiter([CgroupHierarchy(2, str(home), str(home), ())]))
    runner.start_attempt(build_limited_place("trap '' TERM; grep ^0:: /proc/self/cgroup; sleep 300 &", grace=0))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]
    assert "/lowtide-" in read_logs(tmp_path)[0]
    assert list_cgroups(tmp_path) == []


def create_v2_directories(root: Path, own_path: str, files: dict[str, str]) -> Path:
    """Imitate a v2 mount with `files` under `root`, and return a directory that imitates /proc/self."""
    for directory in (root / "mount", root / "mount/unit", root / "mount/unit/agent"):
        directory.mkdir()
        defaults = {"controllers": "cpuset cpu io memory pids", "subtree_control": "", "procs": "", "type": "domain"}
        for name, text in defaults.items():
            (directory / f"cgroup.{name}").write_text(text)
    for name, text in files.items():
        (root / "mount" / name).parent.mkdir(exist_ok=True)
        (root / "mount" / name).write_text(text)
    (root / "cgroup").write_text(f"0::{own_path}\n")
    (root / "mountinfo").write_text(f"35 24 0:30 / {root}/mount rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n")
    return root


def test_v2_attempts_are_siblings_of_the_agent(tmp_path: Path) -> None:
    [hierarchy] = discover_hierarchies(create_v2_directories(tmp_path, "/unit/agent", {}))
    assert hierarchy == CgroupHierarchy(2, f"{tmp_path}/mount/unit", f"{tmp_path}/mount/unit/agent", CONTROLLERS)
    assert (tmp_path / "mount/unit/cgroup.subtree_control").read_text() == "+cpu +memory +pids"
    assert build_limit_files(ResourceLimits(1.5, MIB, 9), version=2) == {
        "pids.max": 9,
        "cpu.max": "150000 100000",
        "memory.max": MIB,
        "memory.swap.max": 0,
        "memory.oom.group": 1,
    }


def test_v2_attempts_never_escape_a_limit_on_the_agent(tmp_path: Path) -> None:
    assert discover_hierarchies(create_v2_directories(tmp_path, "/unit/agent", {"unit/agent/memory.max": "4096"})) == ()


def test_agent_that_is_alone_in_a_container_moves_to_a_leaf_cgroup(tmp_path: Path) -> None:
    files = {"cgroup.procs": f"{os.getpid()}\n", "memory.max": "4096", "lowtide-agent/cgroup.procs": ""}
    [hierarchy] = discover_hierarchies(create_v2_directories(tmp_path, "/", files))
    assert (hierarchy.parent, hierarchy.home) == (f"{tmp_path}/mount", f"{tmp_path}/mount/lowtide-agent")
    assert (tmp_path / "mount/lowtide-agent/cgroup.procs").read_text() == "0"


@pytest.mark.parametrize(
    ("count", "devices", "used_cores", "expected_cores"),
    [
        (2, [], set(), (0, 4)),
        (2, [], {2, 6}, (3, 7)),
        (2, [0], set(), (2, 6)),
        (2, ["GPU-a"], {0}, (2, 6)),
        (3, [0], {2, 6}, (0, 4, 1)),
        (6, [0], set(), (2, 6, 3, 7, 0, 4)),
        (8, [], {0}, ()),
    ],
)
def test_cores_are_on_one_numa_node_near_the_gpus(
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    count: int,
    devices: list[int | str],
    used_cores: set[int],
    expected_cores: tuple[int, ...],
) -> None:
    """Node 0 has the hyperthread pairs 0,4 and 1,5. Node 1 has 2,6 and 3,7, and the GPU."""
    for core in range(8):
        (directory := tmp_path / f"devices/system/cpu/cpu{core}/topology").mkdir(parents=True)
        (directory / "thread_siblings_list").write_text(f"{core % 4},{core % 4 + 4}\n")
        directory.with_name(f"node{core % 4 // 2}").mkdir()
    (directory := tmp_path / "bus/pci/devices/0000:b1:00.0").mkdir(parents=True)
    (directory / "numa_node").write_text("1\n")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPciInfo", lambda _: SimpleNamespace(domain=0, bus=0xB1, device=0))
    topology = CoreTopology(range(8), [Gpu(0, "GPU-a", "GPU-a", "model", None, None, False)], tmp_path)
    assert topology.select_cores(count, devices, used_cores) == expected_cores


def test_whole_core_jobs_keep_separate_cores_across_an_agent_restart(tmp_path: Path) -> None:
    cores = sorted(os.sched_getaffinity(0))
    assert discover_topology(len(cores) + 1, []) is discover_topology(len(cores) / 2, []) is None
    runner = create_limited_runner(tmp_path, ResourceLimiter(topology=discover_topology(len(cores), [])))
    runner.start_attempt(build_limited_place("echo $$; exec sleep 300", cpu=1))
    [used_core] = wait_for_process(runner, tmp_path).cpu_affinity()
    runner = create_limited_runner(tmp_path, ResourceLimiter(topology=discover_topology(len(cores), [])))
    script = f"{sys.executable} -S -c 'import os; print(*sorted(os.sched_getaffinity(0)))' > $LOWTIDE_JOB"
    runner.start_attempt(build_limited_place(script, "whole", cpu=max(len(cores) - 1, 1)))
    runner.start_attempt(build_limited_place(script, "fraction", cpu=0.5))
    runner.stop_attempt(build_stop())
    wait_for_outcomes(runner)
    whole_cores, fraction_cores = (
        list(map(int, (tmp_path / job).read_text().split())) for job in ("whole", "fraction")
    )
    assert (whole_cores, fraction_cores) == ([core for core in cores if core != used_core] or cores, cores)
