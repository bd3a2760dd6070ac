"""Signature verification, replay protection, and the mapping of keys to Unix users."""

import base64
import getpass
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from msgspec import UNSET, UnsetType, structs

from policies.contract.cron import format_period_job_id
from policies.contract.decisions import End, JobDecision, Place, Reject, Slot, Stop
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR, format_time
from policies.errors import LowtideError
from streams.client import sign_job
from streams.client.signing import (
    KEY_VARIABLE,
    encode_public_key,
    is_signed_by_own_key,
    load_key,
    load_or_create_key,
    verify_signature,
)
from streams.executors.host.authorization import CommandAuthorizer, TrustedKeys
from streams.executors.host.replay_protection import DecisionHistory

PAYLOAD = {"command": ["echo", "é"], "env": {"B": "1", "A": "2"}}
SUBMIT = {"type": "job.submitted", "job": "j", "cpu": 1, "payload": PAYLOAD}
SLOTS = (Slot("node-1", ()),)


@pytest.fixture(autouse=True)
def key_path(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv(KEY_VARIABLE, str(path := tmp_path / "config/key"))
    return path


@pytest.fixture
def history(tmp_path: Path) -> Iterator[DecisionHistory]:
    yield (history := DecisionHistory(tmp_path / "history.sqlite", require_signatures=True))
    history.close()


@pytest.fixture
def advance_days(monkeypatch: pytest.MonkeyPatch) -> Callable[[float], None]:
    def advance_clock(day_count: float) -> None:
        now = time.time() + day_count * DAY
        monkeypatch.setattr(time, "time", lambda: now)

    return advance_clock


def build_place(**submit_fields: Any) -> Place:
    submit = sign_job(SUBMIT | submit_fields)
    fields = {"attempt": 1, "region": "DE", "cpu": 1, "memory": 0, "gpu": 0, "slots": SLOTS * submit.get("replicas", 1)}
    return Place(pool="default", job="j", payload=PAYLOAD, signature=submit["signature"], reason="", **fields)


def build_stop(attempt: int, cause: Any) -> Stop:
    return Stop(job="j", attempt=attempt, slots=SLOTS, grace=1, cause=cause, reason="")


def build_end() -> End:
    return End(job="j", time=format_time(time.time()), outcome="finished", reason="")


def test_concurrent_first_uses_create_one_private_key(key_path: Path) -> None:
    with ThreadPoolExecutor(8) as pool:
        public_keys = set(pool.map(lambda _: verify_signature(build_place()).public_key, range(8)))
    assert [f"ssh-ed25519 {key}\n" for key in public_keys] == [key_path.with_suffix(".pub").read_text()]
    assert (key_path.stat().st_mode & 0o777, key_path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    key_path.chmod(0o644)
    with pytest.raises(LowtideError, match="chmod 600"):
        build_place()


@pytest.mark.parametrize("payload", [None, "text", {"image": "x"}, {"command": ["x"], "image": "x"}])
def test_a_job_for_another_executor_is_unchanged_and_needs_no_key(key_path: Path, payload: Any) -> None:
    assert sign_job(SUBMIT | {"payload": payload}) == SUBMIT | {"payload": payload}
    assert not key_path.exists()


def test_the_documented_message_is_the_one_that_is_signed(key_path: Path) -> None:
    _, signed_time, _, _, value = sign_job(SUBMIT | {"retries": 2})["signature"].split(".")
    payload = '{"command":["echo","é"],"env":{"A":"2","B":"1"}}'
    message = f'["lowtide-command-v1","default","j",{signed_time},2,1,{payload}]'
    assert base64.b64decode(value) == load_key(key_path).sign(message.encode())


@pytest.mark.parametrize(
    "changes",
    [
        {"pool": "other"},
        {"job": "k"},
        {"payload": PAYLOAD | {"cwd": "/"}},
        {"slots": SLOTS * 2},
        {"signature": ""},
        {"signature": "v1.junk"},
        {"signature": f"v1.1.0.{'A' * 68}.{'A' * 86}=="},
    ],
)
def test_modified_command_is_refused_with_a_signing_hint(history: DecisionHistory, changes: dict[str, Any]) -> None:
    assert "lowtide submit" in history.record_decision(structs.replace(build_place(), **changes))


@pytest.mark.parametrize(
    ("retries", "steps", "is_last_allowed"),
    [
        (0, [1, 1], False),
        (0, [1, 2], False),
        (2, [1, 2, 3], True),
        (2, [1, 2, 3, 4], False),
        (0, [1, "preempted", 2, "paused", 3, "migrated", 4, "lost", 5], True),
        (0, [1, "preempted", 2, 3], False),
        (0, [1, "failed", 2], False),
        (0, [1, "time_limit", 2], False),
        (1, [1, "time_limit", 2], True),
        (5, [1, "cancelled", "preempted", 2], False),
        (5, [1, "exit finished", "preempted", 2], False),
        (0, [1, "exit finished", "lost", 2], False),
        (1, [1, "exit finished", "lost", 2], True),
        (0, [1, "exit failed", "preempted", 2], False),
        (5, [1, "end", 2], False),
        (0, ["end", 1], False),
        (0, [1, "preempted", "reject queue", 2], False),
    ],
)
def test_a_command_runs_again_only_after_a_stop_or_within_its_retries(
    history: DecisionHistory, retries: int, steps: list[int | str], is_last_allowed: bool
) -> None:
    """In `steps`, a number is that attempt's `place`, each on a different node. A cause without prefix is a `stop`."""
    place, attempt, refusals = build_place(retries=retries), 1, []
    for step in steps:
        decision: JobDecision
        match str(step).split():
            case ["exit", outcome]:
                history.record_exit("j", attempt, outcome)
                continue
            case ["end"]:
                decision = build_end()
            case ["reject", code]:
                decision = Reject(job="j", code=code, reason="")
            case [number] if number.isdecimal():
                attempt = int(number)
                decision = structs.replace(place, attempt=attempt, slots=(Slot(f"node-{number}", ()),))
            case _:
                decision = build_stop(attempt, step)
        refusals.append(history.record_decision(decision))
    assert not any(refusals[:-1])
    assert (refusals[-1] is None) == is_last_allowed


def test_a_rejected_job_runs_only_as_a_corrected_submit(
    history: DecisionHistory, advance_days: Callable[[float], None]
) -> None:
    place = build_place()
    advance_days(0.1)
    history.record_decision(Reject(job="j", code="gave_up", reason=""))
    assert "replay" in history.record_decision(place)
    assert history.record_decision(build_place()) is None


def test_a_gang_runs_again_after_one_replica_failed(history: DecisionHistory) -> None:
    place = build_place(replicas=3, retries=1)
    decisions = [place, build_stop(1, "failed"), structs.replace(place, attempt=2)]
    assert [history.record_decision(decision) for decision in decisions] == [None] * 3


@pytest.mark.parametrize("day_count", [8, 89, 400])
def test_reused_job_id_requires_a_new_signature(
    history: DecisionHistory, tmp_path: Path, advance_days: Callable[[float], None], day_count: int
) -> None:
    place = build_place()
    history.record_decision(place)
    history.record_decision(build_end())
    advance_days(0.5)
    idempotent_resubmit = build_place()
    advance_days(day_count)
    history.prune_ends(time.time())
    history.commit()
    restarted = DecisionHistory(tmp_path / "history.sqlite", require_signatures=True)
    assert "replay" in restarted.record_decision(place)
    assert "replay" in restarted.record_decision(idempotent_resubmit)
    assert restarted.record_decision(build_place()) is None
    restarted.close()


def test_signature_stays_valid_through_a_long_wait_and_a_later_migration(
    history: DecisionHistory, advance_days: Callable[[float], None]
) -> None:
    place = build_place()
    advance_days(80)
    assert history.record_decision(place) is None
    advance_days(800)
    history.record_decision(build_stop(1, "migrated"))
    assert history.record_decision(structs.replace(place, attempt=2)) is None


def test_a_new_agent_refuses_a_signature_older_than_kafkas_decisions(
    history: DecisionHistory, advance_days: Callable[[float], None]
) -> None:
    old_place = build_place()
    advance_days(2)
    recent_place = build_place()
    advance_days(6)
    history.record_gap(time.time())
    assert "8 days old" in history.record_decision(old_place)
    assert history.record_decision(recent_place) is None


@pytest.mark.parametrize("skew_seconds", [-120, 120])
def test_unsigned_mode_refuses_only_duplicate_decisions_despite_clock_skew(tmp_path: Path, skew_seconds: int) -> None:
    history = DecisionHistory(tmp_path / "unsigned.sqlite", require_signatures=False)
    place = structs.replace(build_place(), id="default-1", time=format_time(time.time() + skew_seconds), signature="")
    assert history.record_decision(place) is None
    assert history.record_decision(structs.replace(place, id="default-2", job="k")) is None
    assert "repeats" in history.record_decision(place)
    history.close()


def write_keys(path: Path, text: str) -> Path:
    path.touch(0o644)
    path.write_text(text)
    return path


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH's ssh-keygen")
def test_a_root_agent_maps_an_ssh_keygen_key_to_its_user(
    tmp_path: Path, key_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    own_key = verify_signature(build_place()).public_key
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "alice"], check=True)
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "alice"))
    other_key = verify_signature(build_place()).public_key
    trusted_keys = TrustedKeys(key_path, keys_path := tmp_path / "authorized_keys", "jobs")
    assert trusted_keys.get_user(own_key) == "jobs"
    with pytest.raises(LowtideError, match=f"add the line .* to {keys_path}"):
        trusted_keys.get_user(other_key)
    if os.geteuid() == 0:
        write_keys(keys_path, f'# The team\r\n\r\nuser="alice" {(tmp_path / "alice.pub").read_text()}')
        assert trusted_keys.get_user(other_key) == "alice"
        write_keys(keys_path, (tmp_path / "alice.pub").read_text())
        assert trusted_keys.get_user(other_key) == "jobs"
        with pytest.raises(LowtideError, match="the agent is root"):
            TrustedKeys(key_path, keys_path, None)


@pytest.mark.parametrize("line", ['from="10.0.0.1" ssh-ed25519 {key}', "ssh-rsa {key}", "ssh-ed25519 AAAA"])
def test_unsupported_authorized_key_line_is_an_error(tmp_path: Path, key_path: Path, line: str) -> None:
    keys_path = write_keys(tmp_path / "keys", "\n" + line.format(key=verify_signature(build_place()).public_key))
    with pytest.raises(LowtideError, match="line 2"):
        TrustedKeys(key_path, keys_path, None)


def test_an_authorized_keys_file_that_others_can_write_is_an_error(tmp_path: Path, key_path: Path) -> None:
    write_keys(tmp_path / "keys", "").chmod(0o666)
    with pytest.raises(LowtideError, match="chmod go-w"):
        TrustedKeys(key_path, tmp_path / "keys", None)


def build_task_place(signature: str, job: str, array_index: int | UnsetType = UNSET) -> Place:
    return structs.replace(build_place(), job=job, signature=signature, array_index=array_index)


def test_array_signature_covers_each_of_its_tasks_once(history: DecisionHistory) -> None:
    signature = sign_job(SUBMIT | {"array": {"count": 3}})["signature"]
    assert [history.record_decision(build_task_place(signature, f"j_{index}", index)) for index in (0, 2)] == [None] * 2
    for job, index in [("j_0", 0), ("j_3", 3), ("j_-1", -1), ("j_1", 2), ("j_01", 1), ("k_1", 1), ("j", UNSET)]:
        assert history.record_decision(build_task_place(signature, job, index))
    assert history.record_decision(build_task_place(signature.removesuffix("3") + "9", "j_5", 5))
    assert history.record_decision(build_task_place(build_place().signature, "j_1", 1))
    history.record_decision(build_end())
    assert "already ended" in history.record_decision(build_task_place(signature, "j_1", 1))


def test_schedule_signature_covers_each_period_once_for_years(
    history: DecisionHistory, advance_days: Callable[[float], None]
) -> None:
    schedule = {"type": "schedule.updated", "schedule": "a-b", "cron": "30  22 * * *", "time_zone": "Asia/Tokyo"}
    signature = sign_job(schedule | {"template": {"cpu": 1, "payload": PAYLOAD}})["signature"]
    array_signature = sign_job(schedule | {"template": {"cpu": 1, "payload": PAYLOAD, "array": {"count": 2}}})[
        "signature"
    ]
    advance_days(800)
    period_start = time.time() // DAY * DAY - DAY + 13.5 * HOUR
    job = format_period_job_id("a-b", period_start)
    assert history.record_decision(build_task_place(signature, job)) is None
    assert history.record_decision(build_task_place(array_signature, f"{job}_1", 1)) is None
    assert "replay" in history.record_decision(build_task_place(signature, job))
    for offset_seconds in (60, 3 * DAY, -900 * DAY):
        other_job = format_period_job_id("a-b", period_start + offset_seconds)
        assert "not a period" in history.record_decision(build_task_place(signature, other_job))
    assert "not match" in history.record_decision(build_task_place(signature, job.replace("a-b", "c")))


def test_replaced_schedule_runs_the_periods_that_were_waiting(
    history: DecisionHistory, advance_days: Callable[[float], None]
) -> None:
    template = {"cpu": 1, "payload": PAYLOAD}
    schedule = {"type": "schedule.updated", "schedule": "s", "cron": "@hourly", "template": template}
    signature, first_start = sign_job(schedule)["signature"], time.time() // HOUR * HOUR + HOUR
    earlier_job, first_job, waiting_job = (format_period_job_id("s", first_start + n * HOUR) for n in (-5, 0, 1))
    advance_days(1)
    assert history.record_decision(build_task_place(signature, first_job)) is None
    new_signature = sign_job(schedule)["signature"]
    assert new_signature != signature
    assert history.record_decision(build_task_place(new_signature, waiting_job)) is None
    assert "not a period" in history.record_decision(build_task_place(new_signature, earlier_job))


def test_own_signature_is_recognized_only_on_the_unchanged_job(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    jobs = [parse_event(sign_job(SUBMIT | fields), 0) for fields in ({}, {"array": {"count": 2}, "replicas": 2})]
    assert all(map(is_signed_by_own_key, [*jobs, build_place()]))
    assert not is_signed_by_own_key(structs.replace(jobs[1], payload={"command": ["other"]}))
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "other"))
    assert not is_signed_by_own_key(jobs[0])


def test_log_readers_are_the_owner_and_the_operators(tmp_path: Path, key_path: Path) -> None:
    owner_key, place = verify_signature(build_place()).public_key, build_place()
    keys = {name: encode_public_key(load_or_create_key(tmp_path / name).public_key()) for name in "abcd"}
    lines = [f'user="{getpass.getuser()}" ssh-ed25519 {key}' for key in (owner_key, keys["a"])]
    keys_path = write_keys(tmp_path / "keys", "\n".join([*lines, f"ssh-ed25519 {keys['b']}"]))
    operators_path = write_keys(tmp_path / "operators", f"ssh-ed25519 {keys['c']}")
    trusted_keys = TrustedKeys(tmp_path / "d", keys_path, getpass.getuser())
    authorization = CommandAuthorizer(trusted_keys, tmp_path / "d", operators_path).authorize_command(place, None)
    assert set(authorization.log_keys) == {owner_key, keys["a"], keys["c"], keys["d"]}
    authorizer = CommandAuthorizer(None, tmp_path / "absent", operators_path)
    assert set(authorizer.authorize_command(place, None).log_keys) == {owner_key, keys["c"]}
    assert authorizer.authorize_command(structs.replace(place, signature=""), None).log_keys == (keys["c"],)
