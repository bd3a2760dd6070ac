"""The bridge's loop: poll Slurm, report the changes, read the plans, and set begin times."""

import asyncio
import logging
import time
from pathlib import Path
from typing import NamedTuple

from policies.contract.decisions import Defer, End, JobDecision, Place, Reject
from policies.contract.events import JobSubmitted
from policies.contract.values import format_time
from policies.queueing.begin_times import get_planned_start
from streams.executors.executor_client import ExecutorClient, ExecutorEvent, run_with_reconnect
from streams.executors.slurm.cluster import LiveCluster
from streams.executors.slurm.commands import SlurmClient, SlurmError
from streams.executors.slurm.job_mirror import JobMirror
from streams.executors.slurm.jobs import SlurmJob
from streams.executors.slurm.nodes import NodeMirror
from streams.executors.slurm.observer import ObservedCluster
from streams.executors.slurm.state import load_state, save_state
from streams.executors.slurm.updates import BeginTimeUpdate, batch_changes, limit_updates, list_changes
from streams.settings.loading import Settings

log = logging.getLogger("lowtide.slurm")

PLAN_TIMEOUT_SECONDS = 5.0  # a later plan is applied after the next poll
IDLE_FACTOR = 2  # the pause after a poll is at least this multiple of the time that Slurm took to answer it
NODE_LEAD_SECONDS = 3.0  # a new pool gets its nodes first, or it would find no capacity and release every job
MAX_FAILED_COMMANDS = 5  # after one poll
EVENTS_PER_SEND = 2_000


class BridgeOptions(NamedTuple):
    region: str
    pool: str
    is_observing: bool
    can_comment: bool
    state_path: Path
    config: dict[str, str]  # Slurm's


class SlurmBridge:
    def __init__(self, settings: Settings, options: BridgeOptions) -> None:
        self._settings, self._options, self._slurm = settings, options, SlurmClient()
        state = self._state = load_state(options.state_path)
        self._cluster = (
            ObservedCluster(self._slurm, options.config, state, settings.slurm)
            if options.is_observing
            else LiveCluster(self._slurm, options.config, state)
        )
        self._nodes, self._jobs = NodeMirror(options.region, state.nodes), JobMirror(state.jobs, settings.slurm)
        self._plans: dict[str, float] = {}
        self._unplanned_ids: set[str] = set()  # flexible jobs with no decision since their latest submit
        self._outbox: list[ExecutorEvent] = []  # retained across reconnects
        self._last_error = ""
        self._poll_seconds = 0.0  # to list the jobs

    async def run_forever(self) -> None:
        await run_with_reconnect(self._settings.kafka, self._options.pool, self._run_session)

    async def _run_session(self, client: ExecutorClient) -> None:
        # The topic retains decisions for longer than the planner's horizon, so the plans need no other storage.
        await client.seek_offsets((await client.get_offset_range())[0])
        await client.read_to_end(self._handle_decision)
        while True:
            await self._send_outbox(client)
            pause_seconds = self._settings.slurm.poll_interval
            try:
                jobs = await self._poll_cluster(client)
                pause_seconds = max(pause_seconds, IDLE_FACTOR * self._poll_seconds)
                await self._send_outbox(client)
                await self._read_decisions(client, PLAN_TIMEOUT_SECONDS, until_planned=True)
                await self._update_begin_times(jobs)
                self._report_error("")
            except SlurmError as error:
                self._report_error(str(error))
            await self._read_decisions(client, pause_seconds)

    async def _poll_cluster(self, client: ExecutorClient) -> list[SlurmJob]:
        """Add the changes since the previous poll to the outbox, and return the current jobs."""
        poll_time = time.time()
        if not (nodes := await self._slurm.fetch_nodes()):
            raise SlurmError("`sinfo` lists no nodes.")
        windows = await self._slurm.fetch_reservations(poll_time)
        is_new_pool = not self._state.nodes
        self._outbox += self._nodes.collect_events(poll_time, nodes, windows)
        await self._send_outbox(client)
        await asyncio.sleep(NODE_LEAD_SECONDS * is_new_pool)
        start_time = time.monotonic()
        jobs, now = await self._cluster.fetch_jobs(poll_time, nodes), time.time()
        self._poll_seconds = time.monotonic() - start_time
        events = await asyncio.to_thread(self._jobs.collect_events, now, jobs, nodes)
        self._outbox += events
        self._state.poll_time = poll_time
        self._unplanned_ids = {
            event.job for event in events if isinstance(event, JobSubmitted) and (event.max_delay or event.deadline)
        }
        return jobs

    async def _send_outbox(self, client: ExecutorClient) -> None:
        """Send the outbox, and only then store the progress. After a crash, events are repeated but never lost."""
        if not self._outbox:
            return
        while self._outbox:
            await client.send_events(self._outbox[:EVENTS_PER_SEND])
            del self._outbox[:EVENTS_PER_SEND]
        await self._save_state()

    async def _read_decisions(self, client: ExecutorClient, seconds: float, until_planned: bool = False) -> None:
        end_time = time.monotonic() + seconds
        while (remaining_seconds := end_time - time.monotonic()) > 0 and (self._unplanned_ids or not until_planned):
            await client.poll_decisions(self._handle_decision, remaining_seconds)

    def _handle_decision(self, decision: JobDecision) -> None:
        self._unplanned_ids.discard(decision.job)
        if isinstance(decision, Defer) and decision.code != "dependency":
            self._plans[decision.job] = get_planned_start(decision)
        elif isinstance(decision, Defer | Place | End):
            self._plans.pop(decision.job, None)
        elif isinstance(decision, Reject) and decision.job in self._jobs.specs:
            self._plans[decision.job] = 0.0
            log.warning("Job %s is left to Slurm, and missing from the ledger: %s", decision.job, decision.reason)

    async def _update_begin_times(self, jobs: list[SlurmJob]) -> None:
        now, tracked_jobs = int(time.time()), self._state.jobs
        changes = await asyncio.to_thread(list, list_changes(now, jobs, tracked_jobs, self._jobs, self._plans))
        if not changes:
            return
        # A user may have set a begin time since the poll.
        unchanged_ids = await self._cluster.find_unchanged_ids([job for change in changes for job in change.jobs])
        changes = [change for change in changes if all(job.id in unchanged_ids for job in change.jobs)]
        batches = batch_changes(changes, jobs, self._options.can_comment)
        if not (updates := list(limit_updates(batches, self._settings.slurm.max_updates))):
            return
        for update in updates:
            for job in update.jobs:
                tracked_jobs[job.id].record_intent(update.begin_time, is_release=update.begin_time <= now)
        await self._save_state()  # first, so that after a crash no begin time is mistaken for a user's
        await self._apply_updates(updates)
        if self._options.is_observing:
            await self._save_state()

    async def _apply_updates(self, updates: list[BeginTimeUpdate]) -> None:
        """Apply `updates`, and then raise the first error. A job that cannot be moved must not block the others."""
        verb, errors = "Would set" if self._options.is_observing else "Set", []
        for update in updates:
            try:
                await self._cluster.apply_update(update)
            except SlurmError as error:
                errors.append(error)
                if len(errors) == MAX_FAILED_COMMANDS:
                    break
                continue
            subject = f"job {update.jobs[0].id}" if len(update.jobs) == 1 else f"{len(update.jobs)} jobs"
            log.info("%s the begin time of %s to %s.", verb, subject, format_time(update.begin_time))
        if errors:
            raise errors[0]

    async def _save_state(self) -> None:
        await asyncio.to_thread(save_state, self._options.state_path, self._state)

    def _report_error(self, message: str) -> None:
        """Log the start and the end of a failure. `message` is empty after a successful poll."""
        if message and message != self._last_error:
            log.warning("%s Jobs keep their begin times. Retrying.", message)
        elif self._last_error and not message:
            log.info("Slurm's commands succeed again.")
        self._last_error = message
