"""Ed25519 signatures on commands: clients create them, and agents verify them."""

import base64
import json
import os
import re
import tempfile
import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfoNotFoundError

from cronsim import CronSimError
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from policies.contract.cron import format_period_job_id, iterate_period_starts
from policies.contract.decisions import Place, Slot
from policies.contract.events import JobSubmitted, ScheduleUpdated
from policies.contract.parse import build_period_submit, parse_event
from policies.contract.values import HOUR
from policies.errors import LowtideError

KEY_VARIABLE = "LOWTIDE_SIGNING_KEY"
COMMAND_KEYS = frozenset({"command", "env", "cwd", "shell", "submitter"})
SIGNATURE_FORMAT = re.compile(
    r"v(?P<version>[12])\.(?P<time>[0-9]{1,11})\.(?P<retries>[0-9]{1,5})\.(?P<key>[A-Za-z0-9+/]{68})"
    r"\.(?P<value>[A-Za-z0-9+/]{86}==)(?:\.(?P<scope>(?P<count>[0-9]{1,7})(?:\.(?P<time_zone>\S+) (?P<cron>.+))?))?"
)
SIGNING_ADVICE = "submit it with `lowtide submit` or the Python client, or sign it with `lowtide.sign_job`"
MAX_SKEW_SECONDS = HOUR  # between the clocks of a submitter, a worker and an agent
MAX_SCOPE_LENGTH = 300  # so that the signature fits in its field


class CommandRefusedError(LowtideError):
    """An agent must not run this command. The message becomes the `reason` of `job.failed`."""


class Signature(NamedTuple):
    time: int  # Unix seconds on the submitter's clock; for a scheduled job, the start of its period
    retries: int
    public_key: str  # the base64 field of an OpenSSH public key
    schedule: ScheduleUpdated | None = None  # of a scheduled job, with the time of signing and no template


def sign_job(event: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `event`, with a `signature` if it submits or schedules a command for agents."""
    return sign_jobs([event])[0]


def sign_jobs(events: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return `events` with `sign_job` applied, loading the key at most once. An existing `signature` is kept."""
    copies = [dict(event) for event in events]
    if unsigned := [event for event in copies if _has_command(event) and not event.get("signature")]:
        key = load_or_create_key(get_key_path())
        public_key, now = encode_public_key(key.public_key()), int(time.time())
        for event in unsigned:
            spec, signed_id, scope = _get_signed_fields(parse_event(event, now))
            value = key.sign(_build_message(spec, signed_id, now, spec.retries, spec.replicas, scope))
            fields = f"{now}.{spec.retries}.{public_key}.{base64.b64encode(value).decode()}"
            event["signature"] = f"v2.{fields}.{scope}" if scope else f"v1.{fields}"
    return copies


def verify_signature(place: Place) -> Signature:
    """Verify `place.signature` against its embedded public key, trusted or not, and return the parsed signature.

    Raises CommandRefusedError if it is missing, malformed or invalid, or does not cover the task or period of `place`.
    Whether a period is too old is left to replay protection.
    """
    if not place.signature:
        raise CommandRefusedError(f"the command is not signed: {SIGNING_ADVICE}")
    match = SIGNATURE_FORMAT.fullmatch(place.signature)
    if not match or (match["version"] == "2") != bool(match["scope"]):
        raise CommandRefusedError(f"`signature` is not of the form v1.TIME.RETRIES.KEY.VALUE: {SIGNING_ADVICE}")
    signature = Signature(int(match["time"]), int(match["retries"]), match["key"])
    job = place.job
    if task_count := int(match["count"] or 0):
        job = get_array_id(place) or ""
        if not job or not 0 <= (place.array_index or 0) < task_count:
            raise CommandRefusedError(f"the job is not one of the {task_count} signed tasks: {SIGNING_ADVICE}")
    signed_id = job.rpartition("-")[0] if match["cron"] else job
    try:
        message = _build_message(place, signed_id, signature.time, signature.retries, len(place.slots), match["scope"])
        _verify_message(signature.public_key, match["value"], message)
    except (InvalidSignature, ValueError, RecursionError):
        raise CommandRefusedError(
            f"the signature does not match the job's pool, id, replicas and payload: {SIGNING_ADVICE}"
        ) from None
    if not match["cron"]:
        return signature
    schedule = ScheduleUpdated(
        time=signature.time, schedule=signed_id, cron=match["cron"], time_zone=match["time_zone"], template={}
    )
    return signature._replace(time=_verify_period(job, schedule), schedule=schedule)


def is_signed_by_own_key(job: JobSubmitted | Place) -> bool:
    """Return whether `job` has a valid signature from the key at `get_key_path()`."""
    if isinstance(job, JobSubmitted):  # the first task stands for an array
        fields: dict[str, Any] = {"job": f"{job.job}_0", "array_index": 0} if job.array else {"job": job.job}
        fields |= {"pool": job.pool, "payload": job.payload, "signature": job.signature or ""}
        slots = (Slot("", ()),) * job.replicas
        job = Place(reason="", attempt=1, region="", cpu=0, memory=0, gpu=0, slots=slots, **fields)
    try:
        return verify_signature(job).public_key == read_public_key(get_key_path())
    except CommandRefusedError:
        return False


def get_array_id(place: Place) -> str | None:
    """Return the id of the array that the job in `place` is a task of, or None."""
    array_id, _, index = place.job.rpartition("_")
    return array_id if isinstance(place.array_index, int) and index == str(place.array_index) else None


def get_config_directory() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "lowtide"


def get_key_path() -> Path:
    return Path(os.environ.get(KEY_VARIABLE) or get_config_directory() / "id_ed25519")


def load_or_create_key(path: Path) -> Ed25519PrivateKey:
    try:
        if not path.exists():
            _create_key(path)
    except OSError as error:
        raise LowtideError(
            f"Cannot create the signing key {path} ({error.strerror}): set {KEY_VARIABLE} to a writable path."
        ) from None
    return load_key(path)


def load_key(path: Path) -> Ed25519PrivateKey:
    try:
        if path.stat().st_mode & 0o077:
            raise LowtideError(f"Other users can access the signing key {path}: run `chmod 600` on it, or replace it.")
        key = _parse_private_key(path.read_bytes())
    except OSError as error:
        raise LowtideError(f"Cannot read the signing key {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise LowtideError(f"The signing key {path} must be an OpenSSH Ed25519 private key with no passphrase.")
    return key


def read_public_key(path: Path) -> str | None:
    """Return the encoded public key of the private key at `path`, or None if there is no such file."""
    return encode_public_key(load_key(path).public_key()) if path.exists() else None


def encode_public_key(key: Ed25519PublicKey) -> str:
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).split()[1].decode()


@lru_cache(4096)
def decode_public_key(text: str) -> Ed25519PublicKey:
    """Return the key parsed from `text`, the base64 field of an OpenSSH Ed25519 public key. Raises ValueError."""
    key = serialization.load_ssh_public_key(f"ssh-ed25519 {text}".encode())
    assert isinstance(key, Ed25519PublicKey)
    return key


@lru_cache(4)
def _parse_private_key(text: bytes) -> object:
    return serialization.load_ssh_private_key(text, None)


def _create_key(path: Path) -> None:
    """Atomically create a private key file at `path` with mode 0600, and its `.pub` file.

    If `path` exists, as when a concurrent caller creates it first, it is left unchanged.
    """
    key = Ed25519PrivateKey.generate()
    encoding, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as temporary_file:
        temporary_file.write(key.private_bytes(encoding, key_format, serialization.NoEncryption()))
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        try:
            os.link(temporary_file.name, path)
        except FileExistsError:
            return
    path.with_name(f"{path.name}.pub").write_text(f"ssh-ed25519 {encode_public_key(key.public_key())}\n")


def _has_command(event: Mapping[str, Any]) -> bool:
    fields = event.get("template") if event.get("type") == "schedule.updated" else event
    payload = fields.get("payload") if isinstance(fields, Mapping) else None
    return isinstance(payload, dict) and "command" in payload and payload.keys() <= COMMAND_KEYS


def _get_signed_fields(event: object) -> tuple[JobSubmitted, str, str]:
    """Return the job of `event`, the id to sign, and the scope: `COUNT`, `COUNT.TIME_ZONE CRON` or empty."""
    if isinstance(event, JobSubmitted):
        return event, event.job, str(event.array.count) if event.array else ""
    assert isinstance(event, ScheduleUpdated)  # no other event has a payload
    spec = build_period_submit(event, event.time)
    scope = f"{spec.array.count if spec.array else 0}.{event.time_zone} {' '.join(event.cron.split())}"
    if len(scope) > MAX_SCOPE_LENGTH:
        raise LowtideError(f"`cron` and `time_zone` exceed the {MAX_SCOPE_LENGTH} characters that can be signed.")
    return spec, event.schedule, scope


def _build_message(
    job: JobSubmitted | Place, signed_id: str, signed_time: int, retries: int, replicas: int, scope: str | None
) -> bytes:
    fields = [job.pool, signed_id, signed_time, retries, replicas, job.payload]
    fields = ["lowtide-command-v2", *fields, scope] if scope else ["lowtide-command-v1", *fields]
    return json.dumps(fields, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


@lru_cache(64)  # the tasks of an array share one signature
def _verify_message(public_key: str, value: str, message: bytes) -> None:
    decode_public_key(public_key).verify(base64.b64decode(value), message)


def _verify_period(job: str, schedule: ScheduleUpdated) -> int:
    """Return the period start in the id `job`. Raises CommandRefusedError unless `schedule` has started that period."""
    try:
        start_time = datetime.strptime(job.rpartition("-")[2], "%Y%m%dT%H%M%z").timestamp()
        is_period = (
            0 < start_time <= time.time() + MAX_SKEW_SECONDS
            and job == format_period_job_id(schedule.schedule, start_time)
            and start_time == next(iterate_period_starts(schedule, start_time - 1), None)
        )
    except ZoneInfoNotFoundError:
        raise CommandRefusedError(f"this host has no time zone {schedule.time_zone}: install tzdata") from None
    except (ValueError, CronSimError):
        is_period = False
    if not is_period:
        raise CommandRefusedError("the job's id is not a period of the signed schedule that has started")
    return int(start_time)
