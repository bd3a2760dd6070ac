"""Builds and validates the events of `lowtide submit`. All are validated before any is sent."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from policies.contract.parse import parse_event
from policies.contract.values import format_time, parse_duration
from policies.errors import InvalidEventError
from streams.client.job_fields import TIME_FIELDS, build_id_stem, build_job_fields
from streams.runtime.text import escape_control_characters

EARLIEST_UNIX_TIME = 1e9  # a smaller bare number is seconds from now


def build_submit_event(
    flags: dict[str, Any], command_args: list[str], now: float, suffix: str, prefix: str = ""
) -> dict[str, Any]:
    job = build_new_job_fields(flags, command_args, now)
    generated_id = f"{prefix}{build_id_stem(job, flags.get('name'))}-{suffix}"
    return validate_event({"type": "job.submitted", "job": generated_id} | job, "the flags")


def build_new_job_fields(flags: dict[str, Any], command_args: list[str], now: float) -> dict[str, Any]:
    """Return the fields of `job.submitted` for the job options in `flags` and the command."""
    if flags.keys() & {"env", "cwd", "shell"} and not command_args:
        raise InvalidEventError("--env, --cwd and --shell need a command, after `--`.")
    if "max_running" in flags and "array" not in flags:
        raise InvalidEventError("--max-running needs --array.")
    return build_job_fields(convert_flags(flags, command_args, now))


def convert_flags(flags: dict[str, Any], command_args: list[str], now: float) -> dict[str, Any]:
    """Return the SubmitFields for the job options in `flags` and the command."""
    fields: dict[str, Any] = {name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()}
    if command_args:
        fields["command"] = " ".join(command_args) if fields.get("shell") else command_args
    if "env" in fields:
        fields["env"] = dict(map(_parse_variable, fields["env"]))
    if "selector" in fields:
        if not all(text.find("=") > 0 for text in fields["selector"]):
            raise InvalidEventError("--selector takes NAME=VALUE.")
        fields["selector"] = dict(text.split("=", 1) for text in fields["selector"])
    for name in fields.keys() & TIME_FIELDS:
        fields[name] = resolve_time(fields[name], now)
    array_flags = {"count": "array", "max_running": "max_running"}
    if array := {key: fields.pop(flag) for key, flag in array_flags.items() if flag in fields}:
        fields["array"] = array
    return fields


def _parse_variable(text: str) -> tuple[str, str]:
    """Return the name and value for `--env NAME=VALUE`, or for `--env NAME`, which copies the current value."""
    name, separator, value = text.partition("=")
    if not name:
        raise InvalidEventError("--env takes NAME or NAME=VALUE.")
    if not separator and name not in os.environ:
        raise InvalidEventError(f"--env {escape_control_characters(name)}: that variable is not exported here.")
    return name, value if separator else os.environ[name]


def resolve_time(text: str, now: float) -> str:
    """Return `text`, or the time that long after `now` if it is a duration."""
    try:
        seconds = parse_duration(text)
    except ValueError:
        return text
    return text if seconds >= EARLIEST_UNIX_TIME else format_time(round(now + seconds))


def read_submissions(files: Iterable[Path]) -> list[dict[str, Any]]:
    events: list[dict[str, Any]] = []
    for file in files:
        name = "standard input" if file == Path("-") else str(file)
        try:
            text = (sys.stdin.buffer.read() if file == Path("-") else file.read_bytes()).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidEventError(f"{name} is not UTF-8 text: save it as UTF-8.") from None
        previous_count = len(events)
        events += [validate_event(data, f"{name}{location}") for location, data in _parse_json_objects(text, name)]
        if len(events) == previous_count:
            raise InvalidEventError(f"{name} holds no events.")
    return events


def _parse_json_objects(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Yield (location, object) pairs from `text`, which is one JSON document or JSON Lines."""
    try:
        documents = [("", orjson.loads(text))]
    except orjson.JSONDecodeError as document_error:
        documents = []
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            try:
                documents += [(f", line {number}", orjson.loads(line))] if line.strip() else []
            except orjson.JSONDecodeError as error:
                number, error = (number, error) if documents else (document_error.lineno, document_error)
                raise InvalidEventError(f"{name}, line {number}: not valid JSON ({error.msg}).") from None
    for location, document in documents:
        if type(document) is list:
            yield from ((f"{location}, event {number}", data) for number, data in enumerate(document, 1))
        else:
            yield location, document


def validate_event(data: Any, location: str) -> dict[str, Any]:
    if type(data) is dict:
        data.pop("actual", None)  # simulator input, which the policy must not see
    try:
        parse_event(data, time.time())
    except InvalidEventError as error:
        raise InvalidEventError(
            f"{location}: {escape_control_characters(error)}{'' if str(error).endswith('?') else '.'} Nothing was sent."
        ) from None
    event: dict[str, Any] = data
    return event
