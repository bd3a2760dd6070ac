"""The directory and variables that a command gets: the submitter's, an array task's and a gang's."""

import os
import socket
from pathlib import Path
from typing import Any

import pytest
from msgspec import structs

from policies.contract.events import JobFailed, JobFinished
from streams.client.submitter import describe_submitter
from streams.executors.host.authorization import Authorization
from tests.streams.executors.host.test_runner import (
    LOCAL_SLOTS,
    build_place,
    build_shell_place,
    create_runner,
    read_logs,
    wait_for_outcomes,
)

SCRIPT = 'echo "$(pwd) ${VIRTUAL_ENV-none} $(tool 2>/dev/null || echo missing)"; echo from-the-job >&2'


@pytest.fixture
def submitter(tmp_path: Path) -> dict[str, Any]:
    """Return the description of a submitter in `project`, with an environment `venv` that has the program `tool`."""
    (tmp_path / "project").mkdir()
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/tool").write_text("#!/bin/sh\necho found\n")
    (tmp_path / "venv/bin/tool").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / "project")
        patch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
        patch.setenv("PATH", str(tmp_path / "venv/bin"))
        patch.setenv("API_TOKEN", "secret")
        return describe_submitter()


def run_script(directory: Path, user: str | None = None, **payload: Any) -> tuple[list[str], list[str]]:
    """Run SCRIPT, and return the words of its stdout and the lines of its stderr."""
    runner = create_runner(directory)
    runner.start_attempt(build_place({"command": SCRIPT, "shell": True} | payload), Authorization(user=user))
    assert [type(event) for event in wait_for_outcomes(runner)] == [JobFinished]
    return read_logs(directory)[0].split(), read_logs(directory, "stderr.log")[0].splitlines()


def test_command_runs_in_the_submitters_directory_and_environment(tmp_path: Path, submitter: dict[str, Any]) -> None:
    assert "secret" not in str(submitter)
    expected_words = [f"{tmp_path}/project", f"{tmp_path}/venv", "found"]
    assert run_script(tmp_path, submitter=submitter) == (expected_words, ["from-the-job"])


def test_node_without_the_submitters_paths_says_so_first(
    tmp_path: Path, submitter: dict[str, Any], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("VIRTUAL_ENV", "/agent")
    (tmp_path / "project").rmdir()
    (tmp_path / "venv").rename(tmp_path / "moved")
    words, lines = run_script(tmp_path, submitter=submitter)
    assert words == [str(tmp_path), "/agent", "missing"]
    assert lines == [
        f"lowtide: the job cannot enter '{tmp_path}/project' on this node, so it runs in '{tmp_path}'.",
        f"lowtide: the job cannot enter '{tmp_path}/venv' on this node, so it uses the agent's PATH.",
        "from-the-job",
    ]


def test_explicit_directory_and_variables_take_precedence(tmp_path: Path, submitter: dict[str, Any]) -> None:
    words, _ = run_script(tmp_path, submitter=submitter, cwd="venv", env={"VIRTUAL_ENV": "explicit"})
    assert words == [f"{tmp_path}/venv", "explicit", "found"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_submitters_directory_is_checked_with_the_permissions_of_the_jobs_user(
    tmp_path: Path, submitter: dict[str, Any]
) -> None:
    (tmp_path / "venv").chmod(0o700)
    words, lines = run_script(tmp_path, "nobody", submitter=submitter, cwd="/")
    assert (words[2], "uses the agent's PATH" in lines[0]) == ("missing", True)


@pytest.mark.parametrize("invalid", [{"cwd": "relative"}, {"env": {"LD_PRELOAD": "x"}}, {"home": "/"}])
def test_invalid_submitter_fails_the_job(tmp_path: Path, invalid: dict[str, Any]) -> None:
    runner = create_runner(tmp_path)
    runner.start_attempt(build_place({"command": ["true"], "submitter": invalid}))
    [failed] = wait_for_outcomes(runner)
    assert (type(failed), "submitter" in failed.reason) == (JobFailed, True)


def test_task_sees_its_index_and_no_gang_variables(tmp_path: Path) -> None:
    runner, place = (
        create_runner(tmp_path),
        build_shell_place("echo $LOWTIDE_ARRAY_INDEX $RANK $MASTER_PORT", job="j_0"),
    )
    runner.start_attempt(structs.replace(place, array_index=0))
    wait_for_outcomes(runner)
    assert read_logs(tmp_path) == ["0\n"]


def test_each_gang_on_one_node_gets_its_own_free_port(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    runner, script = create_runner(tmp_path), "echo $LOWTIDE_JOB $RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT"
    with socket.create_server(("127.0.0.1", 0)) as server:
        ports = [server.getsockname()[1], *range(21_000, 21_999)]
        monkeypatch.setattr("random.sample", lambda *_: ports)
        for job in "ab":
            runner.start_attempt(build_shell_place(script, job=job, slots=LOCAL_SLOTS * 2))
    wait_for_outcomes(runner)
    rows = [text.split() for text in read_logs(tmp_path)]
    assert [row[:4] for row in rows] == [[job, rank, "2", "127.0.0.1"] for job in "ab" for rank in "01"]
    assert str(ports[0]) != rows[0][4] == rows[1][4] != rows[2][4] == rows[3][4]
