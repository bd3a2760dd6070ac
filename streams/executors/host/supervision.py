"""Supervises one attempt, in a supervisor process: copies its output, enforces its limits and ends its processes."""

import math
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from streams.executors.host.attempts import AttemptDirectory, ExitRecord, ProcessSpec, ResourceLimits, read_json
from streams.executors.host.cgroups import AttemptCgroup
from streams.executors.host.logs import NOTICE_PREFIX, READ_BYTES, RotatingLog
from streams.executors.host.spawning import (
    ATTEMPT_DIRECTORY_VARIABLE,
    WorkingDirectoryError,
    resolve_context,
    spawn_process,
)

ORPHAN_GRACE_SECONDS = 5.0  # for processes that outlive the command, if the job has no `grace`
DEFAULT_GRACE_SECONDS = 30.0
TIME_LIMIT_MARGIN_SECONDS = 2.0  # so that the scheduler's `stop` normally comes first
LIVENESS_INTERVAL_SECONDS = 5.0
MEMORY_POLL_SECONDS = 0.5
KILL_INTERVAL_SECONDS = 0.1
OUTPUT_NOTICE_SECONDS = 0.1  # the shortest interval between calls of `on_output`
MAX_DRAIN_READS = 32  # a process outside the job may have been given a pipe, and keep writing
SIGNAL_EXIT_BASE = 128


class AttemptSupervision:
    """The caller must be a subreaper with no other children, whose signals make `signal_descriptor` readable."""

    def __init__(
        self, directory: AttemptDirectory, spec: ProcessSpec, signal_descriptor: int, on_output: Callable[[], None]
    ) -> None:
        self._directory, self._spec, self._on_output = directory, spec, on_output
        self._signal_descriptor = signal_descriptor
        self._cgroup = AttemptCgroup(spec.limits)
        self._poller = select.poll()
        self._logs: dict[int, RotatingLog] = {}  # by the descriptor of the pipe
        self._timers: dict[Callable[[], None], float] = {}  # the monotonic time at which to call each
        self._wait_status: int | None = None  # of the command; negative for a signal
        self._termination_cause: str | None = None  # "exited", "stopped", "time_limit" or "out_of_memory"
        self._output_notice_time = -math.inf

    def run_command(self) -> ExitRecord:
        """Run the command, and return once all of its processes have exited."""
        spec, directory = self._spec, self._directory
        stdout, stderr = (
            RotatingLog(path, spec.log_bytes // 2) for path in (directory.stdout_path, directory.stderr_path)
        )
        start_time, start_cpu_seconds = time.monotonic(), _get_children_cpu_seconds()
        with ExitStack() as resources:
            self._create_cgroup()
            resources.callback(self._cgroup.remove_directories)
            if (oom_event := self._cgroup.open_oom_event()) is not None:
                resources.callback(os.close, oom_event)
            try:
                context = resolve_context(spec)
                for notice in context.notices:
                    self._write_log(stderr, NOTICE_PREFIX + f"{notice}.\n".encode())
                process = spawn_process(spec, context, self._cgroup, str(directory.path))
            except WorkingDirectoryError:
                reason = "cannot enter its working directory: `cwd` is missing or inaccessible"
                return ExitRecord("failed", time.time(), reason)
            except subprocess.SubprocessError:
                return ExitRecord("failed", time.time(), "cannot enter its cgroup or change its user", node_fault=True)
            except OSError as error:
                exit_code = 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell
                reason = f"cannot execute its command: {error.strerror}"
                return ExitRecord("failed", time.time(), reason, exit_code=exit_code)
            process.returncode = 0  # `_reap_children` waits for it, and Popen must not
            for pipe, log in ((process.stdout, stdout), (process.stderr, stderr)):
                self._logs[resources.enter_context(pipe).fileno()] = log
                os.set_blocking(pipe.fileno(), False)
            self._wait_for_processes(process.pid, oom_event)
            if self._termination_cause in (None, "exited") and self._cgroup.has_oom_kill():
                self._termination_cause = "out_of_memory"
        return self._build_exit_record(time.monotonic() - start_time, _get_children_cpu_seconds() - start_cpu_seconds)

    def _create_cgroup(self) -> None:
        try:
            self._cgroup.create_directories()
        except OSError as error:
            print(f"{self._directory.path} runs with no cgroup: {error}", file=sys.stderr)
            self._cgroup.remove_directories()
            self._cgroup = AttemptCgroup(ResourceLimits())

    def _wait_for_processes(self, pid: int, oom_event: int | None) -> None:
        for descriptor in (self._signal_descriptor, *self._logs, *filter(None, [oom_event])):
            self._poller.register(descriptor, select.POLLIN)
        self._set_timer(self._record_liveness, LIVENESS_INTERVAL_SECONDS)
        if self._spec.time_limit is not None:
            self._set_timer(self._enforce_time_limit, self._spec.time_limit + TIME_LIMIT_MARGIN_SECONDS)
        if self._spec.limits.memory and not self._cgroup.limits_memory:
            self._set_timer(self._check_memory, MEMORY_POLL_SECONDS)
        while self._reap_children(pid):
            if self._wait_status is not None and self._termination_cause is None:
                self._terminate_processes("exited", self._get_grace(ORPHAN_GRACE_SECONDS))
            timeout_seconds = max(min(self._timers.values()) - time.monotonic(), 0)
            for descriptor, _ in self._poller.poll(timeout_seconds * 1000):
                if descriptor in self._logs:
                    self._copy_output(descriptor)
                elif descriptor == oom_event:  # it precedes the kill, and also reports an ancestor's lack of memory
                    os.eventfd_read(descriptor)
                    self._set_timer(self._check_memory, KILL_INTERVAL_SECONDS)
                elif signal.SIGURG in os.read(descriptor, READ_BYTES):
                    self._set_timer(self._check_stop, 0)
            if not self._reap_children(pid):
                break
            for callback in [callback for callback, due_time in self._timers.items() if due_time <= time.monotonic()]:
                del self._timers[callback]
                callback()
        for descriptor in list(self._logs):
            all(self._copy_output(descriptor) for _ in range(MAX_DRAIN_READS))

    def _reap_children(self, pid: int) -> bool:
        """Reap all exited children, record the status of `pid` if it is among them, and return whether any remain."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == pid and self._wait_status is None:
                    self._wait_status = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            return False
        return True

    def _copy_output(self, descriptor: int) -> bool:
        """Copy one chunk from the pipe `descriptor` to its log, and return whether there was one."""
        try:
            chunk = os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            return False
        if chunk:
            self._write_log(self._logs[descriptor], chunk)
        else:
            self._poller.unregister(descriptor)
            del self._logs[descriptor]
        return bool(chunk)

    def _write_log(self, log: RotatingLog, data: bytes) -> None:
        log.append_data(data)
        self._set_timer(self._announce_output, self._output_notice_time + OUTPUT_NOTICE_SECONDS - time.monotonic())

    def _announce_output(self) -> None:
        self._output_notice_time = time.monotonic()
        self._on_output()

    def _set_timer(self, callback: Callable[[], None], delay_seconds: float) -> None:
        """Call `callback` after `delay_seconds`, unless it is already due earlier."""
        self._timers[callback] = min(self._timers.get(callback, math.inf), time.monotonic() + delay_seconds)

    def _record_liveness(self) -> None:
        self._set_timer(self._record_liveness, LIVENESS_INTERVAL_SECONDS)
        with suppress(OSError):  # a full disk must not end the job
            self._directory.alive_path.touch()
        self._check_stop()  # an agent in another PID namespace cannot signal this process

    def _check_stop(self) -> None:
        if (grace_seconds := read_json(self._directory.stop_path, float)) is not None:
            self._terminate_processes("stopped", grace_seconds)

    def _enforce_time_limit(self) -> None:
        self._terminate_processes("time_limit", self._get_grace(DEFAULT_GRACE_SECONDS))

    def _check_memory(self) -> None:
        self._set_timer(self._check_memory, MEMORY_POLL_SECONDS)
        cgroup = self._cgroup
        if cgroup.has_oom_kill() if cgroup.limits_memory else _exceeds_memory(self._spec.limits.memory):
            self._terminate_processes("out_of_memory", 0)

    def _get_grace(self, default_seconds: float) -> float:
        return default_seconds if self._spec.grace is None else self._spec.grace

    def _terminate_processes(self, cause: str, grace_seconds: float) -> None:
        """Send SIGTERM on the first call, and SIGKILL after the shortest `grace_seconds` of any call."""
        if self._termination_cause is None:
            self._termination_cause = cause
            if cause != "out_of_memory":
                _send_signal(_list_descendants(), signal.SIGTERM)
        self._set_timer(self._kill_processes, grace_seconds)

    def _kill_processes(self) -> None:
        self._set_timer(self._kill_processes, KILL_INTERVAL_SECONDS)
        self._cgroup.prevent_forks()
        _send_signal(_list_descendants(), signal.SIGKILL)

    def _build_exit_record(self, wall_seconds: float, cpu_seconds: float) -> ExitRecord:
        status = self._wait_status or 0
        exit_code = status if status >= 0 else SIGNAL_EXIT_BASE - status
        record = ExitRecord("failed", time.time(), exit_code=exit_code, cpu_seconds=cpu_seconds)
        if self._termination_cause == "stopped":
            record.outcome = "stopped"
        elif self._termination_cause == "time_limit":
            record.cause, record.reason = "time_limit", f"exceeded its `time_limit` of {self._spec.time_limit:g} s"
        elif self._termination_cause == "out_of_memory":  # even if the command survived the kill of a child
            record.cause, record.exit_code = "out_of_memory", SIGNAL_EXIT_BASE + signal.SIGKILL
            record.reason = f"out of memory: its `memory` is {self._spec.limits.memory / 2**20:,.0f} MiB"
        elif status:
            record.reason = f"exit status {status}" if status > 0 else f"killed by signal {-status}"
        else:
            record.outcome, record.cpu_used = "finished", round(cpu_seconds / max(wall_seconds, 1), 3)
        return record


def kill_orphans(directory: AttemptDirectory, limits: ResourceLimits) -> bool:
    """Kill the processes of the attempt in `directory`, which has no supervisor, and return whether any existed.

    They are those in the cgroup of `limits`, and those that inherited ATTEMPT_DIRECTORY_VARIABLE.
    """
    cgroup, orphans = AttemptCgroup(limits), list[psutil.Process]()
    cgroup.prevent_forks()
    member_pids = set(cgroup.list_processes())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid in member_pids or process.environ().get(ATTEMPT_DIRECTORY_VARIABLE) == str(directory.path):
                orphans += [process, *process.children(recursive=True)]
    _send_signal(orphans, signal.SIGKILL)
    if not orphans:
        cgroup.remove_directories()
    return bool(orphans)


def _exceeds_memory(limit_bytes: int) -> bool:
    """Return whether the descendants' anonymous and shared memory, with each page counted once, exceeds the limit."""
    processes, resident_bytes = _sample_descendants(), 0
    for process in processes:
        with suppress(psutil.Error):
            resident_bytes += process.memory_info().rss
    if resident_bytes <= limit_bytes or sys.platform != "linux":
        return resident_bytes > limit_bytes
    return sum(map(measure_proportional_bytes, processes)) > limit_bytes  # slower, since the kernel walks page tables


def measure_proportional_bytes(process: psutil.Process, proc_directory: Path = Path("/proc")) -> int:
    """Return the share of `process` in anonymous and shared memory or, without `smaps_rollup`, its anonymous memory."""
    with suppress(psutil.Error):
        if process.memory_info() == psutil.Process(process.ppid()).memory_info():
            return 0  # between vfork and exec, a child reports its parent's memory
    with suppress(OSError):  # an old or sandboxed kernel has no such file, and that of a setuid program is unreadable
        lines = (proc_directory / f"{process.pid}/smaps_rollup").read_text().splitlines()
        sizes = {fields[0]: int(fields[1]) * 1024 for fields in map(str.split, lines[1:])}
        return sizes.get("Pss:", 0) - sizes.get("Pss_File:", 0)
    with suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
    return 0


def _list_descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _sample_descendants() -> list[psutil.Process]:
    """Like `_list_descendants`, but without reading every process of the host. A concurrent exit can hide one."""
    if not os.path.exists("/proc/thread-self/children"):
        return _list_descendants()
    processes = [psutil.Process()]
    for process in processes:  # the list grows during the loop
        with suppress(OSError):
            for path in Path(f"/proc/{process.pid}/task").glob("*/children"):
                for pid in path.read_text().split():
                    with suppress(psutil.Error):
                        processes.append(psutil.Process(int(pid)))
    return processes[1:]


def _send_signal(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal_number)


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
