"""`lowtide submit --wait` as a process, with a real agent, worker and broker."""

import os
import pty
import signal
import subprocess
import sys
import venv

import pytest

from tests.installation import Installation
from tests.live import TIMEOUT_SECONDS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the agent needs Linux")]

# Prints a line, blocks while the file `$1` exists, prints another, and exits with status 7.
BLOCKING_SCRIPT = 'echo before; while [ -e "$1" ]; do sleep 0.1; done; echo after; exit 7'


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("installation")) as installation:
        installation.start_server()
        installation.start_agent("n", "--cpu", 4)
        yield installation


@pytest.fixture
def start_blocking_job(installation):
    """Yield a function that starts `submit --wait` for a job, and returns the process once its first line arrived."""
    processes = []

    def start_job(job, stdin=subprocess.DEVNULL):
        (hold_file := installation.directory / "holds" / job).touch()
        arguments = ("submit", "--wait", "--job", job, "--", "sh", "-c", BLOCKING_SCRIPT, "sh", hold_file)
        processes.append(process := installation.start_command(*arguments, stdin=stdin))
        assert process.stdout.readline() == "before\n"
        return process

    yield start_job
    for process in processes:
        process.kill()
        process.communicate()


def test_the_command_runs_in_the_directory_and_virtual_environment_of_the_submitter(installation, tmp_path):
    venv.create(prefix := tmp_path / "venv", symlinks=True)
    (tmp_path / "train.py").write_text(
        "import os, sys; print(sys.prefix, os.getenv('SEED'), os.getenv('TOKEN')); sys.exit('diverged')"
    )
    variables = {"VIRTUAL_ENV": str(prefix), "PATH": f"{prefix}/bin:{os.environ['PATH']}", "SEED": "7", "TOKEN": "x"}
    arguments = ("submit", "--wait", "--env", "SEED", "--", "python", "train.py")
    process = installation.start_command(*arguments, cwd=tmp_path, variables=variables)
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, stdout, "diverged" in stderr) == (1, f"{prefix} 7 None\n", True), stderr


def test_ctrl_c_on_a_terminal_offers_to_cancel(installation, start_blocking_job):
    controller, terminal = pty.openpty()
    with open(controller, "wb", buffering=0) as keyboard, open(terminal) as stdin:
        process = start_blocking_job("interrupted", stdin)
        keyboard.write(b"y\n")
        process.send_signal(signal.SIGINT)
        assert "Cancel interrupted?" in process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == 130
    installation.wait_for_response("/jobs/interrupted", state="cancelled")


def test_ctrl_c_without_a_terminal_leaves_the_job_running(installation, start_blocking_job):
    process = start_blocking_job("detached")
    process.send_signal(signal.SIGINT)
    assert "Not cancelled: detached" in process.communicate(timeout=TIMEOUT_SECONDS)[1]
    installation.finish_job("detached")
    installation.wait_for_response("/jobs/detached", state="failed", exit_code=7)


def test_output_and_status_survive_an_outage_of_the_worker_and_the_broker(installation, start_blocking_job):
    process = start_blocking_job("outage")
    installation.stop_process("server")
    installation.finish_job("outage")
    installation.start_server()
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, stdout) == (7, "after\n"), stderr
