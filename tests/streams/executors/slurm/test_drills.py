"""`kill -9` of the bridge and of the controller between two commands of one batch of updates."""

import os
import shutil
import time
from pathlib import Path

import pytest

from policies.contract.values import HOUR
from tests.live import wait_until
from tests.streams.executors.slurm.site import DEFERRED_SECONDS, SlurmSite

pytestmark = pytest.mark.slow

MAX_DELAY_HOURS = (3, 4, 5, 6)  # each gives another begin time, and so another command
# Blocks before the second update that defers a job, until the test creates `resume` or `abort`.
SCONTROL_WRAPPER = """#!/bin/sh
cd "$(dirname "$0")"
case "$*" in *Deferred*)
    if ! mkdir first 2>/dev/null && mkdir blocked 2>/dev/null; then
        until [ -e resume ] || [ -e abort ] || [ ! -e scontrol ]; do sleep 0.05; done
        [ -e resume ] || exit 1
    fi
esac
exec {scontrol} "$@"
"""


def submit_batch(site: SlurmSite) -> tuple[dict[str, int], Path]:
    """Submit the jobs and install SCONTROL_WRAPPER. Return each job's `max_delay` in hours, and its directory."""
    (directory := site.cli.directory / "wrapper").mkdir()
    (directory / "scontrol").write_text(SCONTROL_WRAPPER.format(scontrol=shutil.which("scontrol")))
    (directory / "scontrol").chmod(0o755)
    site.cli.env["PATH"] = f"{directory}{os.pathsep}{site.cli.env['PATH']}"
    hours = {}
    for count in MAX_DELAY_HOURS:
        array = site.submit_flexible_job("--array=0-1", max_delay=f"{count}h")
        hours |= dict.fromkeys(
            [str(site.submit_flexible_job(max_delay=f"{count}h")), f"{array}_0", f"{array}_1"], count
        )
    return hours, directory


def assert_recovered(site: SlurmSite, hours: dict[str, int]) -> None:
    """Assert that each job gets a begin time within its limit, is still Lowtide's to release, and runs once."""
    for begin_time, count in zip(site.wait_until_deferred(*hours), hours.values(), strict=True):
        assert begin_time < time.time() + count * HOUR
    site.client.send_events({"type": "pool.switch", "deferring": False})
    for job_id in hours:
        assert site.wait_for_decision("end", job_id)["outcome"] == "finished"
        assert len(site.client.decisions.find_values(type="place", job=job_id, pool=site.pool)) == 1


def test_a_bridge_that_is_killed_during_a_batch_resumes_it(site: SlurmSite):
    hours, directory = submit_batch(site)
    bridge = site.start_bridge()
    try:
        wait_until((directory / "blocked").exists)
        bridge.kill()
        bridge.wait()
    finally:
        (directory / "abort").touch()
    begin_times = site.cluster.read_begin_times()
    assert 0 < sum(begin_times[job_id] > time.time() + DEFERRED_SECONDS for job_id in hours) < len(hours)
    assert "0" not in site.cluster.run_command("squeue", "--noheader", "--format=%Q").split()  # no job is held
    site.start_bridge()
    assert_recovered(site, hours)


def test_a_batch_survives_a_controller_that_is_killed_during_it(site: SlurmSite):
    hours, directory = submit_batch(site)
    site.cluster.save_state()
    bridge = site.start_bridge()
    try:
        wait_until((directory / "blocked").exists)
        site.cluster.kill_controller()
    finally:
        (directory / "resume").touch()
    site.cluster.start_controller()
    assert_recovered(site, hours)
    assert bridge.poll() is None
