"""The directory of each attempt, through which the agent and the supervisor communicate asynchronously.

order.json    written first, by the agent: the attempt's spec
lock          locked by the supervisor until the attempt has ended; contains its process id
started       written by the supervisor before it starts the command; prevents a second start
alive         touched by the supervisor every few seconds; its mtime is the end time after a power failure
stop.json     written by the agent: the grace period in seconds
exit.json     written last, by the supervisor
reported      written by the agent after Kafka has acknowledged the outcome
*.dropped     written when output is removed from a log
shipping.json written by the agent: how much of the logs Kafka has acknowledged
shipped       written by the agent after Kafka has acknowledged the last log record
"""

import fcntl
import hashlib
import os
import re
import signal
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

T = TypeVar("T")
DEFAULT_LOG_BYTES = 64 * 2**20


class CgroupHierarchy(Struct, frozen=True):
    version: int
    parent: str  # the directory in which to create the attempts' cgroups
    home: str  # the directory of the agent's and the supervisors' own cgroup
    controllers: tuple[str, ...]


class ResourceLimits(Struct, frozen=True):
    """A value of 0 means no limit."""

    cpu: float = 0.0
    memory: int = 0  # in bytes
    processes: int = 0  # including threads
    cores: tuple[int, ...] = ()  # the CPU affinity; empty if the attempt is not pinned
    hierarchies: tuple[CgroupHierarchy, ...] = ()
    cgroup_name: str = ""


class ProcessSpec(Struct):
    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: str | None
    log_bytes: int = DEFAULT_LOG_BYTES  # for stdout and stderr together
    submitter_cwd: str = ""  # replaces `cwd` if the user can enter it
    submitter_env: dict[str, str] | None = None  # replaces `env` if the user can enter all `submitter_paths`
    submitter_paths: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()  # for the start of the log
    time_limit: float | None = None
    grace: float | None = None
    limits: ResourceLimits = ResourceLimits()

    def add_default_variables(self, variables: dict[str, str]) -> None:
        self.env = variables | self.env
        self.submitter_env = self.submitter_env and variables | self.submitter_env


class MasterEndpoint(Struct, frozen=True):
    """Where rank 0 of a gang can listen."""

    address: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:%-]{1,253}$(?!\n)")]
    port: int


class AttemptSpec(Struct):
    job: str
    attempt: int
    replica: int
    decision_key: str = msgspec.field(name="decision")  # the id and time of its `place`; empty after an early `stop`
    process: ProcessSpec | None = msgspec.field(name="launch")
    # The remaining fields are copied from the `place`.
    signature: str = ""
    replicas: int = 1
    cpu: float | None = None
    memory: int = 0  # in bytes
    gpu: float = 0.0
    gpus: tuple[int, ...] = ()
    gpu_power_limit: float | None = None
    array: str | None = None
    # The following are chosen by the agent.
    log_keys: tuple[str, ...] | None = None  # the public keys that can read the logs; None: they are not shipped
    is_distributed: bool = False  # a gang that has replicas on other nodes
    master: MasterEndpoint | None = None  # None in a gang until the node of rank 0 has published it


class ExitRecord(Struct):
    outcome: Literal["finished", "failed", "stopped"]
    time: float
    reason: str | None = None
    cpu_used: float | None = None
    node_fault: bool = False
    exit_code: int | None = None
    cause: Literal["time_limit", "out_of_memory"] | None = None
    cpu_seconds: float | None = None
    energy: dict[str, Any] = {}  # the measured fields of the outcome event; added by the agent


def _define_path(name: str) -> "cached_property[Path]":
    return cached_property(lambda directory: directory.path / name)


class AttemptDirectory:
    spec_path, lock_path, started_path = _define_path("order.json"), _define_path("lock"), _define_path("started")
    stop_path, exit_path, alive_path = _define_path("stop.json"), _define_path("exit.json"), _define_path("alive")
    stdout_path, stderr_path = _define_path("stdout.log"), _define_path("stderr.log")
    shipping_path, shipped_path = _define_path("shipping.json"), _define_path("shipped")
    reported_path = _define_path("reported")

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_supervised(self) -> bool:
        """Whether a supervisor has acquired the lock. Unlike a process id, a lock is never stale or reused."""
        if (lock := try_lock(self.lock_path)) is None:
            return True
        lock.close()
        return False

    def read_start_time(self) -> float | None:
        with suppress(FileNotFoundError):
            return read_json(self.started_path, float) or self.started_path.stat().st_mtime
        return None

    def create_marker(self, path: Path) -> None:
        """Create `path`, whose content has no meaning. A hard link is several times as cheap as a new file."""
        try:
            os.link(self.spec_path, path)
        except FileExistsError:
            pass
        except OSError:  # the file system has no hard links
            path.touch()

    def request_stop(self, grace_seconds: float) -> None:
        write_json_atomically(self.stop_path, grace_seconds)
        with suppress(OSError):
            if self.is_supervised and (pid := read_json(self.lock_path, int)):
                os.kill(pid, signal.SIGURG)  # ignored by default, so it is harmless if the id has just been reused


def build_directory_name(job: str, attempt: int, replica: int) -> str:
    """Return a directory name with the sanitized `job` id, `attempt`, `replica` and a hash for uniqueness."""
    prefix = re.sub(r"[^A-Za-z0-9_]+", "-", job)[:64].strip("-") or "job"
    return f"{prefix}.{attempt}.{replica}.{hashlib.sha256(job.encode()).hexdigest()[:16]}"


def try_lock(path: Path) -> IO[bytes] | None:
    lock = path.open("ab", buffering=0)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as JSON. A crash can leave the file empty."""
    with open(path, "wb") as file:
        file.write(msgspec.json.encode(value))


def write_json_atomically(path: Path, value: object, is_durable: bool = True) -> None:
    """Replace `path` with `value` as JSON. Unless `is_durable`, a power failure can leave the file empty."""
    temporary_path = path.with_name(f"{path.name}.draft")
    write_json(temporary_path, value)
    if is_durable:
        sync_paths(temporary_path)
    temporary_path.replace(path)
    if is_durable:
        sync_paths(path.parent)


def sync_paths(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_json(path: Path, value_type: type[T]) -> T | None:
    """Return the value in `path`, or None if the file is missing, or is empty or zero-filled after a crash."""
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read()
    except FileNotFoundError:
        return None
    return msgspec.json.decode(data, type=value_type) if data and not data.endswith(b"\0") else None
