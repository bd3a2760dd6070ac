"""Tests with real processes and no Kafka. A new runner on the same directory simulates an agent restart."""

import os
import pwd
import time
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import psutil
import pytest

from policies.contract.decisions import Place, Slot, Stop
from policies.contract.events import JobEvent, JobFailed, JobFinished, JobStarted, JobStopped
from streams.executors.host.attempts import ExitRecord, read_json
from streams.executors.host.authorization import Authorization
from streams.executors.host.command import ProcessSpecBuilder
from streams.executors.host.runner import ATTEMPT_RETENTION_SECONDS, AttemptRunner
from tests.live import wait_until

LOCAL_SLOTS = (Slot("here", ()),)


def create_runner(directory: Path, user: str | None = None) -> AttemptRunner:
    return AttemptRunner(directory / "attempts", "here", ProcessSpecBuilder(directory, [4, 6], user))


def build_place(payload: Any, job: str = "j", slots: tuple[Slot, ...] = LOCAL_SLOTS, id: str = "default-1") -> Place:
    return Place(
        id=id, job=job, attempt=1, region="DE", cpu=2, memory=0, gpu=0, slots=slots, payload=payload, reason=""
    )


def build_shell_place(text: str, **fields: Any) -> Place:
    return build_place({"command": text, "shell": True}, **fields)


def build_stop(grace_seconds: float = 60) -> Stop:
    return Stop(job="j", attempt=1, slots=LOCAL_SLOTS, grace=grace_seconds, cause="preempted", reason="")


def wait_for_outcomes(runner: AttemptRunner) -> list[JobEvent]:
    events: list[JobEvent] = []

    def is_drained() -> bool:
        events.extend(event for event in runner.poll_events() if not isinstance(event, JobStarted))
        runner.acknowledge_events()
        return not runner.active_attempts

    wait_until(is_drained, interval_seconds=0.01)
    return events


def read_logs(directory: Path, name: str = "stdout.log") -> list[str]:
    return sorted(path.read_text() for path in directory.glob(f"attempts/*/{name}"))


def wait_for_process(runner: AttemptRunner, directory: Path) -> psutil.Process:
    runner.poll_events()
    return psutil.Process(int(wait_until(lambda: "".join(read_logs(directory)))))


def test_arguments_are_passed_without_shell_expansion(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_place({"command": ["echo", "$HOME; touch made", "*"]}, job="../../odd name"))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]
    assert read_logs(tmp_path) == ["$HOME; touch made *\n"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["attempts", "supervisors.log"]


def test_each_replica_gets_its_gpus_and_none_of_the_agents_secrets(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("KAFKA_PASSWORD", "secret")
    (tmp_path / "work").mkdir()
    text = 'echo "$LOWTIDE_REPLICA/$LOWTIDE_REPLICAS [${CUDA_VISIBLE_DEVICES-unset}] $A ${PWD##*/}$KAFKA_PASSWORD"'
    slots = (Slot("here", (1, 0)), Slot("there", (0,)), Slot("here", ()))
    runner = create_runner(tmp_path)
    runner.start_attempt(build_place({"command": text, "shell": True, "env": {"A": "b"}, "cwd": "work"}, slots=slots))
    assert sorted(event.replica for event in wait_for_outcomes(runner) if isinstance(event, JobFinished)) == [0, 2]
    assert read_logs(tmp_path) == ["0/3 [6,4] b work\n", "2/3 [] b work\n"]


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (None, "has no command"),
        ({"command": "echo secret"}, '"shell": true'),
        ({"command": []}, "`command`"),
        ({"command": ["a\0secret"]}, "`command[0]`"),
        ({"command": ["true"], "cdw": "secret"}, "did you mean `cwd`"),
        ({"command": ["true"], "env": {"CUDA_VISIBLE_DEVICES": "secret"}}, "may not set CUDA_VISIBLE_DEVICES"),
        ({"command": ["secret-and-missing"]}, "cannot execute its command: No such file"),
        ({"command": ["true"], "cwd": "secret"}, "cannot enter its working directory"),
        ({"command": ["sh", "-c", "exit 3"]}, "exit status 3"),
        ({"command": ["sh", "-c", "kill -9 0"]}, "killed by signal 9"),
    ],
)
def test_a_failure_names_its_cause_but_not_the_payload(tmp_path: Path, payload: Any, cause: str) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_place(payload))
    [failed] = wait_for_outcomes(runner)
    assert isinstance(failed, JobFailed)
    assert cause in str(failed.reason)
    assert "secret" not in str(failed.reason)


def test_attempt_is_reported_once_on_a_file_system_without_hard_links(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("true"))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]
    assert create_runner(tmp_path).poll_events() == []


def test_repeated_placements_run_an_attempt_once(tmp_path: Path) -> None:
    place = build_shell_place("echo ran >> runs")
    create_runner(tmp_path).start_attempt(place)  # and the agent dies before it launches anything
    runner = create_runner(tmp_path)
    runner.start_attempt(place)
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]
    runner = create_runner(tmp_path)
    runner.start_attempt(place)
    assert wait_for_outcomes(runner) == []
    runner.start_attempt(build_shell_place("echo ran >> runs", id="default-2"))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFailed]
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_outcome_is_reported_until_acknowledged(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("exit 7"))
    wait_until(lambda: any(isinstance(event, JobFailed) for event in runner.poll_events()))
    assert [getattr(event, "reason", "")[:14] for event in wait_for_outcomes(create_runner(tmp_path))] == [
        "exit status 7;"
    ]
    assert wait_for_outcomes(create_runner(tmp_path)) == []


def test_job_that_exits_cleanly_on_sigterm_is_reported_as_stopped(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("trap 'sleep 0.5; touch saved; exit 0' TERM; sleep 300 & echo $$; wait"))
    wait_for_process(runner, tmp_path)
    runner = create_runner(tmp_path)
    runner.stop_attempt(build_stop())
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobStopped]
    assert (tmp_path / "saved").exists()


def test_a_detached_child_that_ignores_the_stop_is_killed_after_the_grace(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("trap '' TERM; (setsid sh -c 'echo $$; exec sleep 300' &); sleep 300"))
    child = wait_for_process(runner, tmp_path)
    runner.stop_attempt(build_stop(grace_seconds=0.3))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobStopped]
    assert not child.is_running()


def test_finished_job_leaves_no_orphan_process(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("sleep 300 & echo $!"))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]
    assert not psutil.pid_exists(int(read_logs(tmp_path)[0]))


def test_killed_supervisor_fails_the_attempt_and_its_processes_are_killed(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("echo $$; exec sleep 300"))
    process = wait_for_process(runner, tmp_path)
    psutil.Process(process.ppid()).kill()
    assert [type(event) for event in wait_for_outcomes(create_runner(tmp_path))] == [JobFailed]
    wait_until(lambda: not process.is_running())


def test_stop_before_start_is_confirmed_and_prevents_the_start(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    for _ in range(2):
        runner.stop_attempt(build_stop())
        assert [type(event) for event in wait_for_outcomes(runner)] == [JobStopped]
        runner.start_attempt(build_shell_place("touch ran"))
        assert wait_for_outcomes(runner) == []
    assert not (tmp_path / "ran").exists()


def test_stop_without_original_slots_applies_to_the_local_replica(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("streams.executors.host.runner.RENDEZVOUS_TIMEOUT_SECONDS", 0)
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("echo $$; exec sleep 300", slots=(Slot("there", ()), *LOCAL_SLOTS)))
    wait_for_process(runner, tmp_path)
    assert "MASTER_ADDR and MASTER_PORT are not set" in read_logs(tmp_path, "stderr.log")[0]
    runner.stop_attempt(build_stop())
    assert [event.replica for event in wait_for_outcomes(runner) if isinstance(event, JobStopped)] == [1]


def test_logs_are_deleted_after_the_retention_period(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("echo oops >&2"))
    wait_for_outcomes(runner)
    runner.delete_expired_attempts(time.time() + ATTEMPT_RETENTION_SECONDS - 600)
    assert read_logs(tmp_path, "stderr.log") == ["oops\n"]
    runner.delete_expired_attempts(time.time() + ATTEMPT_RETENTION_SECONDS + 600)
    assert not list((tmp_path / "attempts").iterdir())


def test_delayed_events_carry_the_supervisor_timestamps(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("echo $$; exec sleep 300"))
    wait_for_process(runner, tmp_path)
    runner.poll_events()  # Kafka is unavailable, so nothing is acknowledged
    stop_time = time.time()
    runner.stop_attempt(build_stop())
    [exit_path] = wait_until(lambda: list(tmp_path.glob("attempts/*/exit.json")))
    send_time = time.time()
    started, stopped = wait_until(lambda: events if len(events := runner.poll_events()) == 2 else None)
    assert (type(started), type(stopped)) == (JobStarted, JobStopped)
    assert started.time < stop_time < stopped.time == read_json(exit_path, ExitRecord).time < send_time


def test_host_failure_ends_the_attempt_at_its_last_liveness_time(tmp_path: Path) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_shell_place("echo $$; exec sleep 300"))
    process = wait_for_process(runner, tmp_path)
    (alive_path := next(tmp_path.glob("attempts/*")) / "alive").touch()
    (supervisor := psutil.Process(process.ppid())).kill()
    wait_until(lambda: not supervisor.is_running())
    process.kill()
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    os.utime(alive_path, (1.7e9, 1.7e9))
    [failed] = wait_for_outcomes(runner)
    assert (failed.time, failed.node_fault) == (1.7e9, True)


def test_a_restored_pool_gets_the_original_events_again_and_nothing_runs_twice(tmp_path: Path) -> None:
    runner, place = create_runner(tmp_path), build_shell_place("echo ran >> runs")
    place.signature = "the same signature"
    runner.start_attempt(place)
    [finished] = wait_for_outcomes(runner)
    runner.reopen_attempts()
    assert [(type(event), event.node) for event in runner.poll_events()] == [
        (JobStarted, "here"),
        (JobFinished, "here"),
    ]
    runner.acknowledge_events()
    place.id = "default-900"
    runner.start_attempt(place)
    assert wait_for_outcomes(runner) == [finished]
    assert (tmp_path / "runs").read_text() == "ran\n"


def get_log_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("attempts/*/std*"))


def test_log_limit_keeps_the_newest_output_and_does_not_stop_the_job(tmp_path: Path) -> None:
    runner = AttemptRunner(tmp_path / "attempts", "here", ProcessSpecBuilder(tmp_path, [], log_bytes=40_000))
    runner.start_attempt(build_shell_place("seq 500000; seq 500000 >&2"))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]
    assert get_log_bytes(tmp_path) <= 40_000
    for name in ("stdout.log", "stderr.log"):
        assert (read_logs(tmp_path, f"{name}.1")[0] + read_logs(tmp_path, name)[0]).endswith("\n499999\n500000\n")


def test_the_total_log_limit_removes_the_oldest_logs_first_and_then_running_ones(tmp_path: Path) -> None:
    runner = AttemptRunner(tmp_path / "attempts", "here", ProcessSpecBuilder(tmp_path, []), total_log_bytes=2_500)
    for letter in "abc":
        runner.start_attempt(build_shell_place(f"yes {letter} | head -c 1000", job=letter))
        wait_for_outcomes(runner)
    runner = AttemptRunner(tmp_path / "attempts", "here", ProcessSpecBuilder(tmp_path, []), total_log_bytes=2_500)
    runner.enforce_log_limit()
    assert [text[0] for text in read_logs(tmp_path)] == ["b", "c"]
    runner.start_attempt(build_shell_place("yes | head -c 3000; exec sleep 300"))
    runner.poll_events()
    wait_until(lambda: get_log_bytes(tmp_path) == 5_000)

    def is_within_limit() -> bool:
        runner.read_messages()
        runner.enforce_log_limit()
        return get_log_bytes(tmp_path) <= 2_500

    wait_until(is_within_limit)
    runner.stop_attempt(build_stop())
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobStopped]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_a_keys_user_gets_only_its_own_permissions(tmp_path: Path) -> None:
    (tmp_path / "private").mkdir(0o700)
    (tmp_path / "private/inner").mkdir(0o755)
    runner = create_runner(tmp_path)
    runner.start_attempt(
        build_place({"command": ["id", "-un"], "cwd": "/"}, job="allowed"), Authorization(user="nobody")
    )
    runner.start_attempt(
        build_place({"command": ["ls"], "cwd": "private/inner"}, job="denied"), Authorization(user="nobody")
    )
    assert {event.job: type(event) for event in wait_for_outcomes(runner)} == {
        "allowed": JobFinished,
        "denied": JobFailed,
    }
    assert read_logs(tmp_path) == ["nobody\n"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_jobs_can_run_as_another_user(tmp_path: Path) -> None:
    runner = create_runner(tmp_path, "nobody")
    runner.start_attempt(build_place({"command": ["id", "-u"], "cwd": "/"}))
    wait_for_outcomes(runner)
    assert read_logs(tmp_path) == [f"{pwd.getpwnam('nobody').pw_uid}\n"]
