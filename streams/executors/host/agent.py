"""The host agent's main loop.

A command is written before its offset is, and Kafka acknowledges an outcome before it is marked as reported.
"""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field, structs

from policies.contract.decisions import JobDecision, Place, PowerCap
from policies.contract.events import Metric, NodeDown, NodeUp
from policies.contract.values import HOUR
from policies.errors import LowtideError
from streams.executors.executor_client import ExecutorClient, Offsets, retry_auxiliary_task
from streams.executors.host.attempts import AttemptDirectory, read_json, try_lock, write_json_atomically
from streams.executors.host.authorization import CommandAuthorizer
from streams.executors.host.command import ProcessSpecBuilder
from streams.executors.host.energy import HostEnergy
from streams.executors.host.lease import NodeLease, build_lease_record, open_lease
from streams.executors.host.limits import ResourceLimiter
from streams.executors.host.local_attempt import measure_cpu_seconds
from streams.executors.host.machine import HostResources
from streams.executors.host.rendezvous import Rendezvous
from streams.executors.host.replay_protection import DecisionHistory
from streams.executors.host.runner import AttemptRunner
from streams.executors.pending_commands import PendingCommands
from streams.runtime.tasks import run_until_first_completes

log = logging.getLogger(__name__)

CURSOR_FORMAT_VERSION = 1
POLL_INTERVAL_SECONDS = 0.25
PROGRESS_INTERVAL_SECONDS = 1.0  # after a crash, later decisions are read again, and start nothing twice
LOG_FLUSH_SECONDS = 2.0
SHUTDOWN_READ_SECONDS = 2.0  # for placements that were made before the scheduler learned of the shutdown


class AgentCursor(Struct):
    version: int
    node: str
    pool: str
    created_time: float = field(name="created")
    offsets: Offsets | None = None  # of the next decision to execute; None: start at the end of the topic


class HostAgent:
    def __init__(
        self,
        spec: NodeUp,
        resources: HostResources,
        spec_builder: ProcessSpecBuilder,
        directory: Path,
        heartbeat_seconds: float,
        authorizer: CommandAuthorizer,
        total_log_bytes: int,
        limiter: ResourceLimiter | None = None,
        rendezvous: Rendezvous | None = None,
        has_power_control: bool = False,
    ) -> None:
        self._spec, self._resources, self._heartbeat_seconds = spec, resources, heartbeat_seconds
        self._authorizer = authorizer
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = try_lock(directory / "lock")
        if self._lock is None:
            raise LowtideError(f"Another agent is using {directory}: stop it, or give this one its own --node.")
        self._cursor_path = directory / "cursor.json"
        self._cursor = self._load_cursor()
        self._history = DecisionHistory(directory / "history.sqlite", authorizer.requires_signatures)
        root = directory / "attempts"
        self._energy = HostEnergy(
            resources.gpus,
            directory,
            lambda name: measure_cpu_seconds(AttemptDirectory(root / name)),
            has_power_control,
        )
        self._runner = AttemptRunner(root, spec.node, spec_builder, total_log_bytes, limiter, rendezvous, self._energy)
        self._runner.supervisors.start_fork_server()
        self._lease_record = build_lease_record(directory, self._cursor.created_time, heartbeat_seconds)
        self._commands = PendingCommands(lambda decision: any(slot.node == spec.node for slot in decision.slots))
        self._replay_refusals: dict[object, str | None] = {}  # for the placements in `_commands`
        self._power_caps: dict[tuple[str, int], PowerCap] = {}
        self._report_event = asyncio.Event()

    def refresh_gpus(self) -> int:
        """Remove lost GPUs, and return the number of GPUs to advertise."""
        attempts = self._runner.active_attempts
        gpu_attempts = {(attempt.job, attempt.attempt, attempt.replica) for attempt in attempts if attempt.gpus}
        return self._resources.refresh_gpus(gpu_attempts)

    async def run_session(self, client: ExecutorClient, stop_event: asyncio.Event) -> None:
        loop, runner = asyncio.get_running_loop(), self._runner
        loop.add_reader(runner.supervisors, self._read_messages)
        try:
            await run_until_first_completes(
                self._serve_node(client, stop_event),
                retry_auxiliary_task("Sending logs", lambda: runner.log_shipper.ship_logs(client)),
                retry_auxiliary_task("The rendezvous of gangs", lambda: runner.rendezvous.exchange_endpoints(client)),
            )
        finally:
            loop.remove_reader(runner.supervisors)

    async def _serve_node(self, client: ExecutorClient, stop_event: asyncio.Event) -> None:
        async with open_lease(client, self._spec.node, self._lease_record) as lease:
            # A holder with another data directory has already executed the decisions after this agent's cursor.
            await lease.acquire(on_takeover=lambda: self._save_cursor(None))
            await self._replay_decisions(client, is_restored=False)  # deregistration also reads from the cursor
            while not stop_event.is_set() and await self._run_poll_loop(client, lease, stop_event):
                await self._replay_decisions(client, is_restored=True)
            await self._deregister_node(client, lease)
            await lease.release()
            await self._runner.log_shipper.wait_until_idle(LOG_FLUSH_SECONDS)

    async def _replay_decisions(self, client: ExecutorClient, is_restored: bool) -> None:
        """Add the decisions before the cursor to the history, and queue commands from those after it."""
        self._history.rollback()
        self._clear_commands()
        checkpoint = self._history.checkpoint
        start_offsets, end_offsets = await client.get_offset_range()
        is_past_end = any(offset > end_offsets.get(key, 0) for key, offset in (self._cursor.offsets or {}).items())
        if is_restored or is_past_end or not await client.contains_records(checkpoint.checksums):
            log.warning("Kafka's topics were restored or created again. Reporting every attempt again.")
            self._runner.reopen_attempts()
            self._save_cursor(None if self._cursor.offsets is None else {})
            checkpoint.offsets, checkpoint.checksums, checkpoint.heartbeat_position = {}, {}, None
        if any(offset > checkpoint.offsets.get(partition, 0) for partition, offset in start_offsets.items()):
            self._history.record_gap(time.time())
        command_offsets = end_offsets if self._cursor.offsets is None else self._cursor.offsets
        client.checksums = dict(checkpoint.checksums)
        await client.seek_offsets(checkpoint.offsets)
        await client.read_to_end(self._history.record_decision, end_offsets=command_offsets)
        await client.seek_offsets(command_offsets)
        await client.read_to_end(self._handle_decision)

    async def _run_poll_loop(self, client: ExecutorClient, lease: NodeLease, stop_event: asyncio.Event) -> bool:
        """Execute decisions from `client` until `stop_event` is set or a restore of Kafka is detected.

        Return True for a restore.
        """
        await self._execute_commands(client, lease)
        await self._report_events(client)
        self._save_progress(client)
        if await self._send_heartbeat(client):
            return True
        log.info("%s is in pool %s, and runs the commands placed on it.", self._spec.node, self._spec.pool)
        decisions_task = asyncio.create_task(self._follow_decisions(client, lease, stop_event))
        await run_until_first_completes(decisions_task, self._report_continuously(client))
        return decisions_task.result()

    async def _follow_decisions(self, client: ExecutorClient, lease: NodeLease, stop_event: asyncio.Event) -> bool:
        next_heartbeat_time, next_prune_time = time.monotonic() + min(self._heartbeat_seconds, 1), 0.0
        next_save_time = 0.0
        while not stop_event.is_set():
            await client.poll_decisions(self._handle_decision, POLL_INTERVAL_SECONDS)
            await self._execute_commands(client, lease)
            if (now := time.monotonic()) >= next_heartbeat_time:
                next_heartbeat_time = now + self._heartbeat_seconds
                await lease.renew()
                if await self._send_heartbeat(client):
                    return True
                power_values, progress_events = self._energy.sample_counters()
                values = self._resources.sample_utilization() | power_values
                await client.send_events(
                    [Metric(time=time.time(), node=self._spec.node, values=values), *progress_events]
                )
                self._save_progress(client)
            elif now >= next_save_time and client.offsets != self._cursor.offsets:
                next_save_time = now + PROGRESS_INTERVAL_SECONDS
                self._save_progress(client)
            if now >= next_prune_time:
                next_prune_time = now + HOUR
                self._history.prune_ends(time.time())
                self._runner.forget_attempts(await asyncio.to_thread(self._runner.delete_expired_attempts, time.time()))
        return False

    def _read_messages(self) -> None:
        if self._runner.read_messages():
            self._report_event.set()

    async def _report_continuously(self, client: ExecutorClient) -> None:
        """Report each exit at once, and everything else every POLL_INTERVAL_SECONDS."""
        next_inspection_time = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(next_inspection_time - time.monotonic()):
                    await self._report_event.wait()
            self._report_event.clear()
            if inspects_disk := time.monotonic() >= next_inspection_time:
                next_inspection_time = time.monotonic() + POLL_INTERVAL_SECONDS
            await self._report_events(client, inspects_disk)

    async def _report_events(self, client: ExecutorClient, inspects_disk: bool = True) -> None:
        events = self._runner.poll_events(inspects_disk)
        for spec, outcome in self._runner.list_exits():  # before any decision can follow from the events
            if spec.replicas == 1:
                self._history.record_exit(spec.job, spec.attempt, outcome)
        await client.send_events(events)
        self._runner.acknowledge_events()
        self._runner.enforce_log_limit()

    def _handle_decision(self, decision: JobDecision) -> None:
        refusal = self._history.record_decision(decision)
        self._commands.apply_decision(decision)
        if isinstance(decision, PowerCap) and any(slot.node == self._spec.node for slot in decision.slots):
            self._power_caps[decision.job, decision.attempt] = decision
        if isinstance(decision, Place) and self._commands.placements.get(decision.job) is decision:
            self._replay_refusals.setdefault(_get_place_key(decision), refusal)  # a worker may publish it twice

    async def _execute_commands(self, client: ExecutorClient, lease: NodeLease) -> None:
        if lease.may_have_expired:
            await lease.renew()
        for stop in self._commands.stops.values():
            self._runner.stop_attempt(stop)
        for place in self._commands.placements.values():
            authorization = self._authorizer.authorize_command(place, self._replay_refusals[_get_place_key(place)])
            self._runner.start_attempt(place, authorization)
            self._runner.launch_attempts()
        events = [event for cap in self._power_caps.values() for event in self._runner.set_power_limit(cap)]
        self._clear_commands()
        await client.send_events(events)

    def _clear_commands(self) -> None:
        self._commands.stops.clear()
        self._commands.placements.clear()
        self._replay_refusals.clear()
        self._power_caps.clear()

    async def _deregister_node(self, client: ExecutorClient, lease: NodeLease) -> None:
        await lease.renew()
        await self._report_events(client)
        if not self._runner.active_attempts:
            # The scheduler requeues jobs that it placed here meanwhile, so those decisions must be skipped.
            self._history.commit()
            self._save_cursor(None)
            await client.send_events([NodeDown(time=time.time(), node=self._spec.node)])
            log.info("%s has left the pool.", self._spec.node)
            return
        self._spec = structs.replace(self._spec, schedulable=False)
        await self._send_heartbeat(client)
        deadline = time.monotonic() + SHUTDOWN_READ_SECONDS
        while time.monotonic() < deadline:
            await client.poll_decisions(self._handle_decision, POLL_INTERVAL_SECONDS)
            await self._execute_commands(client, lease)
            await self._report_events(client)
        await self._send_heartbeat(client)
        self._save_progress(client)
        log.info("%d attempts keep running. Restart the agent to report on them.", len(self._runner.active_attempts))

    async def _send_heartbeat(self, client: ExecutorClient) -> bool:
        """Send `node.up`, and return whether its offset failed to increase, which indicates a restore of Kafka."""
        gpu_count, attempts = self.refresh_gpus(), self._runner.active_attempts
        heartbeat = structs.replace(
            self._spec,
            time=time.time(),
            gpu=gpu_count,
            running=attempts,
            gpu_power_limit_range=self._energy.power_control.limit_range,
        )
        [position] = await client.send_events([heartbeat])
        previous, self._history.checkpoint.heartbeat_position = self._history.checkpoint.heartbeat_position, position
        return previous is not None and position[0] == previous[0] and 0 <= position[1] <= previous[1]

    def _save_progress(self, client: ExecutorClient) -> None:
        checkpoint = self._history.checkpoint
        checkpoint.offsets, checkpoint.checksums = dict(client.offsets), dict(client.checksums)
        self._history.commit()
        self._save_cursor(client.offsets)

    def _save_cursor(self, offsets: Offsets | None) -> None:
        if offsets != self._cursor.offsets:
            self._cursor.offsets = None if offsets is None else dict(offsets)
            write_json_atomically(self._cursor_path, self._cursor)

    def _load_cursor(self) -> AgentCursor:
        path, node, pool = self._cursor_path, self._spec.node, self._spec.pool
        try:
            cursor = read_json(path, AgentCursor) or AgentCursor(CURSOR_FORMAT_VERSION, node, pool, time.time())
        except ValueError:
            raise LowtideError(f"{path} is corrupt: delete it to start from the latest offset.") from None
        if cursor.version != CURSOR_FORMAT_VERSION:
            raise LowtideError(f"{path} has the unsupported format {cursor.version}: use another --data-dir.")
        if (cursor.node, cursor.pool) != (node, pool):
            owner = f"node {cursor.node} of pool {cursor.pool}"
            raise LowtideError(f"{path.parent} belongs to {owner}: use those names, or another --data-dir.")
        return cursor


def _get_place_key(place: Place) -> object:
    return place.job, place.attempt, place.id, place.time, place.slots, place.signature
