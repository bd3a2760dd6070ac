"""The bridge's view of a cluster: the jobs of one poll, completed from accounting, and the way to change them."""

import logging
from collections.abc import Mapping, Sequence

from msgspec import structs

from policies.contract.values import DAY, MINUTE
from streams.executors.slurm.commands import SlurmClient, SlurmError, has_accounting
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.nodes import SlurmNode
from streams.executors.slurm.ranges import expand_hosts
from streams.executors.slurm.state import BridgeState
from streams.executors.slurm.updates import BeginTimeUpdate

log = logging.getLogger("lowtide.slurm")

ACCOUNTING_LAG_SECONDS = MINUTE
MAX_CATCH_UP_SECONDS = 6 * DAY  # within the time for which a pool detects duplicates


class LiveCluster:
    def __init__(self, client: SlurmClient, config: dict[str, str], state: BridgeState) -> None:
        self._client, self._state = client, state
        self._has_accounting = has_accounting(config)
        self._measures_energy = config.get("AcctGatherEnergyType", "none").rpartition("/")[2] not in ("none", "(null)")
        self._listing_seconds = int(config.get("MinJobAge", "300").split()[0])  # for an ended job in `squeue`

    async def fetch_jobs(self, now: float, nodes: Mapping[str, SlurmNode]) -> list[SlurmJob]:
        """Return the listed jobs, and those that have ended and left the list since the previous poll."""
        jobs, state = {job.id: job for job in await self._client.fetch_jobs()}, self._state
        ended_ids = {job_id for job_id, tracked in state.jobs.items() if tracked.is_ended}
        metered_jobs = [
            job
            for job in jobs.values()
            if self._measures_energy
            and job.phase == "ended"
            and job.id not in ended_ids
            and has_whole_nodes(job, nodes)
        ]
        times = [job.end_time for job in metered_jobs]
        times += (state.jobs[job_id].last_seen_time for job_id in state.jobs.keys() - jobs.keys() - ended_ids)
        reported_time = state.catch_up_time or state.poll_time
        if has_gap := bool(reported_time) and now - reported_time > self._listing_seconds / 2:
            times.append(int(reported_time))
        records = await self._fetch_records(now, min(times)) if times and self._has_accounting else {}
        state.catch_up_time, records = reported_time if has_gap and records is None else 0.0, records or {}
        for job in metered_jobs if self._has_accounting else ():
            if record := records.get(job.id):
                jobs[job.id] = structs.replace(job, energy_kwh=record.energy_kwh)
            elif now < job.end_time + ACCOUNTING_LAG_SECONDS:
                jobs[job.id] = structs.replace(job, state="COMPLETING")
        for job_id, record in records.items():
            is_new = job_id in state.jobs or (record.has_started and record.end_time >= reported_time > 0)
            if is_new and job_id not in jobs:
                jobs[job_id] = record if has_whole_nodes(record, nodes) else structs.replace(record, energy_kwh=None)
        return list(jobs.values())

    async def find_unchanged_ids(self, jobs: Sequence[SlurmJob]) -> set[str]:
        """Return the ids of those `jobs` that are still pending with the same begin time."""
        begin_times = await self._client.fetch_begin_times()
        return {job.id for job in jobs if begin_times.get(job.record_id) == job.begin_time}

    async def apply_update(self, update: BeginTimeUpdate) -> None:
        try:
            await self._client.set_begin_time(update.selectors, update.begin_time, update.admin_comment)
        except SlurmError as error:
            # The command also fails for jobs that have just started. The next poll shows which ones remain.
            if not any(text in str(error) for text in ("no longer pending", "already finished")):
                raise

    async def _fetch_records(self, now: float, start_time: float) -> dict[str, SlurmJob] | None:
        """Return the jobs that ended since `start_time`, or None if the query fails."""
        try:
            start_time = max(start_time - ACCOUNTING_LAG_SECONDS, now - MAX_CATCH_UP_SECONDS)
            return {job.id: job for job in await self._client.fetch_ended_jobs(start_time)}
        except SlurmError as error:
            if not self._state.catch_up_time:
                log.warning("Ended jobs may lack their measured energy, or reach the ledger late. %s", error)
            return None


def has_whole_nodes(job: SlurmJob, nodes: Mapping[str, SlurmNode]) -> bool:
    """Return whether `job` had every core of its nodes. Slurm measures nodes, so only then is the energy the job's."""
    return job.has_started and job.resources.cpu >= sum(
        nodes[name].cpu for name in expand_hosts(job.nodes) if name in nodes
    )
