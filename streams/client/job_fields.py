"""Builds the fields of a job from the keyword arguments of the client, or from command-line options."""

import getpass
import hashlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from policies.contract.events import Event, Tier
from policies.contract.parse import parse_event
from policies.errors import InvalidEventError
from streams.client.submitter import describe_submitter

DurationValue = timedelta | float | str
TimeValue = datetime | timedelta | float | str  # a timedelta counts from now
TIME_FIELDS = ("deadline", "start_after", "start", "end")
COMMAND_FIELDS = ("command", "env", "cwd", "shell")
SCRIPT_SUFFIXES = (".py", ".sh", ".R", ".jl", ".js", ".rb", ".pl")


class JobFields(TypedDict, total=False):
    """The fields of `job.submitted`."""

    job: str
    cpu: float | str
    memory: int | str
    gpu: float
    gpu_memory: int | str
    gpu_models: Sequence[str]
    resources: Mapping[str, int]
    replicas: int
    runtime: DurationValue
    deadline: TimeValue
    max_delay: DurationValue
    give_up_after: DurationValue
    pausable: bool
    retries: int
    regions: Sequence[str]
    latency: Mapping[str, str | float]
    home: str
    data: int | str
    queue: str
    user: str
    name: str
    tier: Tier
    priority: int
    selector: Mapping[str, str]
    isolation: str
    group: str
    affinity: Mapping[str, str]
    anti_affinity: Mapping[str, str]
    spread: str
    after: Sequence[str]
    after_any: Sequence[str]
    after_failure: Sequence[str]
    start_after: TimeValue
    time_limit: DurationValue
    grace: DurationValue
    array: int | Mapping[str, Any]  # an integer is its `count`
    slowable: bool
    external: Mapping[str, Any]
    watts: float
    traceparent: str
    signature: str
    payload: Any


class SubmitFields(JobFields, total=False):
    """With `command`, the payload is built for an agent, and includes the caller's directory and environment."""

    command: Sequence[str] | str  # a string needs `shell`
    env: Mapping[str, str]
    cwd: str | Path
    shell: bool


class MatchFields(TypedDict, total=False):
    queue: str  # includes its descendants
    user: str
    name: str
    pattern: str  # a shell-style pattern for the job id


class UpdateFields(TypedDict, total=False):
    priority: int
    deadline: TimeValue
    max_delay: DurationValue


def build_job_fields(fields: Mapping[str, Any], base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the fields of `job.submitted` for `fields`, which are SubmitFields, applied on top of `base`.

    `env` and a partial `array` are merged with those of `base`. Raises InvalidEventError.
    """
    base = base or {"cpu": 1}
    job = {**base, **fields}
    if changes := {name: job.pop(name) for name in COMMAND_FIELDS if name in job}:
        if "payload" in fields:
            raise InvalidEventError(f"give `payload` or `{next(iter(changes))}`, not both")
        job["payload"] = _build_payload(changes, base.get("payload"))
    if (array := fields.get("array")) is not None:
        array = dict(array) if isinstance(array, Mapping) else {"count": array}
        base_array = base.get("array", {}).items()
        job["array"] = {key: value for key, value in base_array if key != "indexes" or "count" not in array} | array
    has_generated_name = "name" in base and get_command(base) and base["name"] == _generate_name(base)
    if (
        "name" not in fields
        and get_command(job)
        and (has_generated_name or ("command" in fields and "name" not in base))
    ):
        job["name"] = _generate_name(job)
    if "command" in fields and "user" not in job:
        with suppress(KeyError, OSError):  # the uid has no name
            job["user"] = getpass.getuser()
    return job


def get_command(job: Mapping[str, Any]) -> Any:
    """Return the command in the payload of `job`, or None if it has none."""
    return payload.get("command") if isinstance(payload := job.get("payload"), dict) else None


def build_id_stem(job: Mapping[str, Any], name: str | None = None) -> str:
    """Return the start of a generated id for `job`: `name`, or else the name of its program."""
    return re.sub(r"[^\w.-]+", "-", name or _get_program_name(get_command(job) or []))[:40].strip("-.") or "job"


def encode_event(event: Mapping[str, Any]) -> tuple[dict[str, Any], Event]:
    """Return `event` as JSON values and as a parsed event. A naive datetime raises InvalidEventError."""
    now = time.time()
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(convert_timedeltas(event, now)))
    return data, parse_event(data, now)


def convert_timedeltas(fields: Mapping[str, Any], now: float) -> dict[str, Any]:
    """Return `fields` with each timedelta as seconds, which count from `now` in the TIME_FIELDS."""
    return {
        name: value.total_seconds() + now * (name in TIME_FIELDS) if isinstance(value, timedelta) else value
        for name, value in fields.items()
    }


def _build_payload(changes: dict[str, Any], base_payload: Any) -> dict[str, Any]:
    payload = dict(base_payload) if get_command({"payload": base_payload}) else {}
    if "command" in changes:
        command, is_shell = changes["command"], bool(changes.get("shell"))
        if not command or isinstance(command, str) != is_shell:
            raise InvalidEventError("`command` must be a list of arguments, or one string with `shell`")
        payload.pop("shell", None)
        payload |= {"command": command, "shell": True} if is_shell else {"command": list(map(str, command))}
        payload["submitter"] = describe_submitter()
    elif not payload or "shell" in changes:
        raise InvalidEventError("`env`, `cwd` and `shell` need a command")
    if "env" in changes:
        payload["env"] = payload.get("env", {}) | {name: str(value) for name, value in changes["env"].items()}
    if "cwd" in changes:
        payload["cwd"] = str(changes["cwd"])
    return payload


def _generate_name(job: Mapping[str, Any]) -> str:
    """Return a name that covers the command, directory and resources of `job`: runtime prediction groups by name."""
    payload = dict(job["payload"])
    submitter = payload.pop("submitter", None)
    directory = submitter.get("cwd") if isinstance(submitter, dict) else None
    identity = [payload, directory, *map(job.get, ("cpu", "gpu", "gpu_models", "replicas"))]
    return f"{build_id_stem(job)}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]}"


def _get_program_name(command: Sequence[str] | str) -> str:
    """Return the program name in `command`, such as `train` for `python train.py`.

    Other arguments are excluded, because they could contain secrets.
    """
    text = command if isinstance(command, str) else " ".join(command[:2])
    paths = [Path(word) for word in text.split()[:2]]
    if len(paths) == 2 and paths[1].suffix in SCRIPT_SUFFIXES:
        return paths[1].stem
    return paths[0].stem if paths and "=" not in str(paths[0]) else ""
