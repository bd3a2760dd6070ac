"""Observe mode: presents the cluster as it would be if the begin times had been set, and changes nothing in Slurm."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import structs

from streams.executors.slurm.cluster import LiveCluster
from streams.executors.slurm.commands import SlurmClient
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.nodes import SlurmNode
from streams.executors.slurm.opt_in import MARKER_PREFIX, USER_MARKER, read_marked_time, read_opt_in
from streams.executors.slurm.state import BridgeState
from streams.executors.slurm.updates import FIRST_DELAY_SECONDS, BeginTimeUpdate
from streams.settings.slurm import SlurmSettings


class ObservedCluster(LiveCluster):
    """A job that opted in starts at the later of its real start and its planned begin time, for its real duration."""

    def __init__(
        self, client: SlurmClient, config: dict[str, str], state: BridgeState, settings: SlurmSettings
    ) -> None:
        super().__init__(client, config, state)
        self._settings = settings

    async def fetch_jobs(self, now: float, nodes: Mapping[str, SlurmNode]) -> list[SlurmJob]:
        state, jobs = self._state, {job.id: job for job in await super().fetch_jobs(now, nodes)}
        records, begin_times = state.observed_jobs, state.observed_begin_times
        for job in jobs.values():
            if job.id not in state.jobs and self._would_delay(now, job):
                records[job.id], begin_times[job.id] = job, int(now) + FIRST_DELAY_SECONDS
        for job_id, record in list(records.items()):
            job = jobs.get(job_id, record)
            is_lost = job_id not in jobs and record.phase != "ended"
            if is_lost or job.restart_count or (job_id in state.jobs and state.jobs[job_id].is_ended):
                del records[job_id], begin_times[job_id]
                continue
            if record.phase != "ended" and job.phase != "completing":
                # An accounting record lacks the comment and other fields.
                outcome = {name: getattr(job, name) for name in ("state", "nodes", "start_time", "end_time")}
                record = records[job_id] = job if job.record_id else structs.replace(record, **outcome)
            jobs[job_id] = _delay_job(now, record, begin_times[job_id], is_new=job_id not in state.jobs)
        return list(jobs.values())

    async def find_unchanged_ids(self, jobs: Sequence[SlurmJob]) -> set[str]:
        return {job.id for job in jobs if job.id in self._state.observed_jobs}

    async def apply_update(self, update: BeginTimeUpdate) -> None:
        # A job that is not deferred would have started when it really did.
        for job in update.jobs:
            tracked = self._state.jobs[job.id]
            is_first_release = tracked.is_released and len(tracked.owned_times) == 2
            self._state.observed_begin_times[job.id] = 0 if is_first_release else update.begin_time

    def _would_delay(self, now: float, job: SlurmJob) -> bool:
        has_own_begin_time = job.begin_time > max(now, job.submit_time + 1) and job.begin_time != read_marked_time(job)
        has_own_begin_time |= USER_MARKER in job.admin_comment
        is_recent = job.phase == "pending" or (self._state.poll_time and job.submit_time >= self._state.poll_time - 1)
        with suppress(ValueError):  # an invalid comment is reported as in live mode
            opt_in = read_opt_in(job, self._settings)
            return bool(is_recent and not has_own_begin_time and (opt_in.max_delay or opt_in.deadline))
        return False


def _delay_job(now: float, job: SlurmJob, begin_time: int, is_new: bool) -> SlurmJob:
    """Return `job` as it would be at `now` with `begin_time`."""
    is_cancelled = job.phase == "ended" and not job.has_started
    start_time = max(job.start_time, begin_time)
    if is_cancelled and not is_new:
        return job
    if is_new or not job.has_started or now < start_time:
        marker = f"{MARKER_PREFIX}{begin_time}"
        pending = {"state": "PENDING", "start_time": 0, "end_time": 0, "nodes": "", "admin_comment": marker}
        return structs.replace(job, begin_time=begin_time, **pending)
    shift_seconds = start_time - job.start_time
    job = structs.replace(job, begin_time=job.begin_time + shift_seconds, start_time=start_time)
    if job.phase == "ended" and job.end_time + shift_seconds <= now:
        return structs.replace(job, end_time=job.end_time + shift_seconds)
    return structs.replace(job, state="RUNNING", end_time=0)
