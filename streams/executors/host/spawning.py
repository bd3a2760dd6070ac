"""Starts an attempt's command, with its user, working directory, environment, cgroup and cores."""

import os
import pwd
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from streams.executors.host.attempts import ProcessSpec
from streams.executors.host.cgroups import AttemptCgroup

ATTEMPT_DIRECTORY_VARIABLE = "LOWTIDE_ATTEMPT_FOLDER"


class WorkingDirectoryError(Exception):
    """The job's user cannot enter its working directory."""


class ProcessContext(NamedTuple):
    cwd: str
    env: dict[str, str]
    identity: dict[str, Any]  # the arguments of `subprocess.Popen` that change the user
    notices: list[str]  # for the start of the log


def resolve_context(spec: ProcessSpec) -> ProcessContext:
    """Return the context for `spec`, with the submitter's directory and environment if the job's user can enter them.

    Raises WorkingDirectoryError.
    """
    identity: dict[str, Any] = {}
    if spec.user:
        account = pwd.getpwnam(spec.user)
        groups = os.getgrouplist(spec.user, account.pw_gid)
        identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
    cwd, env, notices = spec.cwd, spec.env, [*spec.notices]
    with _assume_identity(**identity):
        if spec.submitter_cwd and _can_enter(spec.submitter_cwd):
            cwd = spec.submitter_cwd
        elif spec.submitter_cwd:
            notices.append(f"the job cannot enter {spec.submitter_cwd!r} on this node, so it runs in {cwd!r}")
        if missing_path := next((path for path in spec.submitter_paths if not _can_enter(path)), None):
            if missing_path != spec.submitter_cwd:
                notices.append(f"the job cannot enter {missing_path!r} on this node, so it uses the agent's PATH")
        elif spec.submitter_env is not None:
            env = spec.submitter_env
        if not _can_enter(cwd):
            raise WorkingDirectoryError
    return ProcessContext(cwd, env, identity, notices)


def spawn_process(spec: ProcessSpec, context: ProcessContext, cgroup: AttemptCgroup, marker: str) -> Any:
    """Return the `subprocess.Popen` of the command, with `marker` in ATTEMPT_DIRECTORY_VARIABLE. Raises OSError."""
    options: dict[str, Any] = {
        "env": context.env | {ATTEMPT_DIRECTORY_VARIABLE: marker},
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "bufsize": 0,
        "start_new_session": True,  # so that `kill 0` in the job does not signal the supervisor
    }
    with _pin_temporarily(spec.limits.cores):
        if not context.identity and not cgroup.limits_memory:
            # With no `preexec_fn`, Popen uses vfork, which is three times as fast as fork.
            with cgroup.enter_temporarily():
                return subprocess.Popen(spec.argv, cwd=context.cwd, **options)

        def prepare_child() -> None:
            cgroup.add_current_process()  # the supervisor must stay outside a memory limit
            if context.identity:
                os.setgroups(context.identity["extra_groups"])
                os.setgid(context.identity["group"])
                os.setuid(context.identity["user"])
            os.chdir(context.cwd)  # after the change of user, so that the job's own permissions apply

        return subprocess.Popen(spec.argv, preexec_fn=prepare_child, **options)


def _can_enter(path: str) -> bool:
    return os.path.isdir(os.path.join(path, "."))


@contextmanager
def _assume_identity(user: int | None = None, group: int = 0, extra_groups: tuple[int, ...] = ()) -> Iterator[None]:
    """Apply the file permissions of `user` during the block, if it is given."""
    if user is None:
        yield
        return
    own_user, own_group, own_groups = os.geteuid(), os.getegid(), os.getgroups()
    try:
        os.setgroups(extra_groups)
        os.setegid(group)
        os.seteuid(user)
        yield
    finally:
        os.seteuid(own_user)
        os.setegid(own_group)
        os.setgroups(own_groups)


@contextmanager
def _pin_temporarily(cores: tuple[int, ...]) -> Iterator[None]:
    """Set this process's CPU affinity to `cores`, if any, during the block, so that a new child inherits it."""
    if not cores:
        yield
        return
    own_cores = os.sched_getaffinity(0)
    with suppress(OSError):  # the cores have gone offline
        os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own_cores)
