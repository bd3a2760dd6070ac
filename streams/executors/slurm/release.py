"""Restores the begin times that Lowtide set. It needs only Slurm, not Kafka or a worker."""

import time
from pathlib import Path
from typing import NamedTuple

from policies.errors import LowtideError
from streams.executors.slurm.commands import SlurmClient, SlurmError
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.opt_in import read_marked_time
from streams.executors.slurm.state import BridgeState, get_state_directory, get_state_path, load_state
from streams.executors.slurm.updates import BeginTimeChange, batch_changes

MAX_PASSES = 3  # a running bridge can set a begin time between two of this command's


class ReleaseResult(NamedTuple):
    released: list[str]
    still_deferred: list[str]
    error: str


async def release_jobs(state_directory: Path | None, dry_run: bool) -> ReleaseResult:
    """Make every job that Lowtide has deferred eligible now. A running bridge then leaves those jobs alone."""
    client = SlurmClient()
    config = await client.fetch_config()
    is_administrator = await client.fetch_admin_level(config) == "Administrator"
    path = get_state_path(get_state_directory(state_directory, config["ClusterName"]), "live")
    if not path.exists() and (state_directory or not is_administrator):
        raise LowtideError(f"There is no {path}: run this as the bridge's user, or give its --state-dir.")
    found_ids, error = dict[str, None](), ""
    for pass_index in range(MAX_PASSES + 1):
        jobs, state, now = await client.fetch_jobs(), load_state(path), int(time.time())
        deferred_jobs = [job for job in jobs if job.begin_time > time.time() and _is_owned(job, state)]
        found_ids |= dict.fromkeys(job.id for job in deferred_jobs)
        if dry_run or not deferred_jobs or pass_index == MAX_PASSES:
            break
        changes = [BeginTimeChange(now, "Released by an operator.", [job]) for job in deferred_jobs]
        for update in batch_changes(changes, jobs, is_administrator):
            try:
                await client.set_begin_time(update.selectors, update.begin_time, update.admin_comment)
            except SlurmError as failure:
                error = str(failure)
    remaining_ids = dict.fromkeys(() if dry_run else (job.id for job in deferred_jobs))
    released_ids = [job_id for job_id in found_ids if job_id not in remaining_ids]
    return ReleaseResult(released_ids, list(remaining_ids), error if remaining_ids else "")


def _is_owned(job: SlurmJob, state: BridgeState) -> bool:
    tracked = state.jobs.get(job.id)
    is_recorded = tracked is not None and not tracked.is_overridden and job.begin_time in tracked.owned_times
    return job.phase == "pending" and (is_recorded or job.begin_time == read_marked_time(job))
