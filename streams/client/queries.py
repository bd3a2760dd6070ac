"""A client's connection to Kafka: it sends events, and checks pools and job ids with `job.query`."""

import asyncio
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import msgspec
from aiokafka.errors import KafkaError

from policies.contract.events import MAX_JOBS_PER_QUERY
from policies.contract.queries import FOREIGN_STATE, JobStatus, QueryReply
from policies.errors import LowtideError
from streams.kafka.clients import BrokerError, create_admin_client, open_kafka_client
from streams.kafka.follow import EventSubmitter, TopicFollower, follow_topic, open_submitter
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings

ACTIVE_STATES = ("waiting", "running", "stopping")
WORKER_CHECK_SECONDS = 1.0  # without a reply by then, check whether the workers' consumer group has members
REPLY_TIMEOUT_SECONDS = 15.0
RESEND_INTERVAL_SECONDS = 5.0  # a worker that crashes after a round does not reply to that round's queries
ARRIVAL_TIMEOUT_SECONDS = 3.0  # another producer's node or job event may reach the worker after the query
MAX_LISTED_JOBS = 10

JobDigests = Sequence[tuple[str, str]]
"""Job ids, each with the `hash_submit` of its submit, or with an empty string."""


class NoReplyError(LowtideError):
    """No worker replied to a query."""


class DuplicateJobIdError(LowtideError):
    """Another submit has the same job id, so this job will never run."""


class KafkaSession:
    """Connects on first use. Closing `connections` disconnects it."""

    def __init__(self, kafka: KafkaSettings, connections: AsyncExitStack) -> None:
        self._kafka, self._connections = kafka, connections
        self._submitter: EventSubmitter | None = None
        self._replies: TopicFollower | None = None
        self._connect_lock, self._read_lock = asyncio.Lock(), asyncio.Lock()
        self._pending: dict[str, QueryReply | None] = {}  # by request id

    async def send_events(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Return once Kafka has acknowledged all `events`."""
        await (await self._get_submitter()).send_events(events)

    async def query_pool(self, pool: str, jobs: JobDigests = (), wait_for_worker: bool = False) -> QueryReply:
        """Return the status of `pool` and `jobs` once the worker has applied all events that this session sent.

        Raises LowtideError if the worker rejects the query, and NoReplyError on a timeout unless `wait_for_worker`.
        """
        replies = []
        for start in range(0, max(len(jobs), 1), MAX_JOBS_PER_QUERY):
            replies.append(await self._send_query(pool, jobs[start : start + MAX_JOBS_PER_QUERY], wait_for_worker))
            if refusal := replies[-1].refusal:
                raise LowtideError(f"The worker refuses this: {refusal}.")
        return msgspec.structs.replace(replies[0], jobs=[status for reply in replies for status in reply.jobs])

    async def confirm_submits(self, pool: str, jobs: JobDigests, wait_for_worker: bool = False) -> QueryReply:
        """Query `jobs` after sending their submits, and return the reply from `pool`.

        Raises LowtideError unless each submit was accepted.
        """
        reply = await self.query_pool(pool, jobs, wait_for_worker)
        check_job_ids_unique(jobs, reply.jobs)
        statuses = zip(jobs, reply.jobs, strict=True)
        if refused_jobs := [job for (job, _), status in statuses if not (status and status.is_same_submit)]:
            advice = "`lowtide explain JOB` or `lowtide watch --rejected` gives the reason"
            raise LowtideError(f"The worker refused {format_job_ids(refused_jobs)}: {advice}.")
        return reply

    async def has_pool(self, pool: str) -> bool:
        deadline = time.monotonic() + ARRIVAL_TIMEOUT_SECONDS
        while not (exists := (await self.query_pool(pool)).pool_exists) and time.monotonic() < deadline:
            await asyncio.sleep(ARRIVAL_TIMEOUT_SECONDS / 6)
        return exists

    async def get_states(self, pool: str, jobs: Sequence[str]) -> dict[str, str | None]:
        """Return the state of each of `jobs`, or None if `pool` has no such job that this client may change."""
        return (await self.get_states_and_sequence(pool, jobs))[0]

    async def get_states_and_sequence(self, pool: str, jobs: Sequence[str]) -> tuple[dict[str, str | None], int]:
        """Return the result of `get_states`, and the sequence number of the pool's latest decision at that time."""
        deadline = time.monotonic() + ARRIVAL_TIMEOUT_SECONDS
        while None in (reply := await self.query_pool(pool, [(job, "") for job in jobs])).jobs:
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(ARRIVAL_TIMEOUT_SECONDS / 6)
        states = [status.state if status and status.state != FOREIGN_STATE else None for status in reply.jobs]
        return dict(zip(jobs, states, strict=True)), reply.sequence

    async def _send_query(self, pool: str, jobs: JobDigests, wait_for_worker: bool) -> QueryReply:
        await self._connect_replies()
        request_id = uuid.uuid4().hex
        event = {"type": "job.query", "pool": pool, "request_id": request_id, "jobs": list(jobs)}
        self._pending[request_id] = None
        try:
            await self.send_events([event])
            reply = await self._read_reply(request_id, WORKER_CHECK_SECONDS)
            deadline = time.monotonic() + REPLY_TIMEOUT_SECONDS
            if not reply and (wait_for_worker or await self._may_have_worker()):
                while not (reply := await self._read_reply(request_id, RESEND_INTERVAL_SECONDS)):
                    if not wait_for_worker and time.monotonic() >= deadline:
                        break
                    await self.send_events([event])
        finally:
            del self._pending[request_id]
        if reply is None:
            raise NoReplyError("No worker replied: check that `lowtide serve` is running.")
        return reply

    async def _read_reply(self, request_id: str, timeout: float) -> QueryReply | None:
        assert self._replies is not None
        deadline = time.monotonic() + timeout
        while self._pending[request_id] is None and time.monotonic() < deadline:
            async with self._read_lock:  # concurrent queries share the consumer
                for value in [] if self._pending[request_id] else await self._replies.poll_values(0.1):
                    with suppress(ValueError):
                        if (reply := msgspec.json.decode(value, type=QueryReply)).request_id in self._pending:
                            self._pending[reply.request_id] = reply
        return self._pending[request_id]

    async def _may_have_worker(self) -> bool:
        """Return False only if Kafka reports that the workers' consumer group has no member."""
        with suppress(KafkaError, BrokerError, TimeoutError):
            async with (
                asyncio.timeout(REPLY_TIMEOUT_SECONDS),
                open_kafka_client(create_admin_client(self._kafka), self._kafka) as admin,
            ):
                [response] = await admin.describe_consumer_groups([f"{Topics(self._kafka).instance_prefix}workers"])
                return not any(group[2] in ("Empty", "Dead") for group in response.groups)
        return True

    async def _get_submitter(self) -> EventSubmitter:
        async with self._connect_lock:
            self._submitter = self._submitter or await self._connections.enter_async_context(
                open_submitter(self._kafka)
            )
        return self._submitter

    async def _connect_replies(self) -> None:
        await self._get_submitter()  # it creates the topics on a new broker, and reports an unreachable one
        topic = Topics(self._kafka).replies
        async with self._connect_lock:
            try:
                follower_context = follow_topic(self._kafka, topic, from_start=False)
                self._replies = self._replies or await self._connections.enter_async_context(follower_context)
            except BrokerError:
                raise NoReplyError(
                    f"Cannot read the topic {topic}: upgrade the workers, and apply `lowtide acls submitter`."
                ) from None


def check_job_ids_unique(jobs: JobDigests, statuses: Sequence[JobStatus | None]) -> None:
    """Raise DuplicateJobIdError if `statuses` show that another submit has the id of one of `jobs`."""
    conflicts = [
        f"{job} ({status.state})"
        for (job, _), status in zip(jobs, statuses, strict=True)
        if status and not status.is_same_submit and not status.is_replaceable
    ]
    if conflicts:
        raise DuplicateJobIdError(
            f"Job id {format_job_ids(conflicts)} is taken by another submit until 7 days after it ends: use a new id."
        )


def format_job_ids(jobs: Sequence[str]) -> str:
    remainder = f" and {len(jobs) - MAX_LISTED_JOBS:,} more" if len(jobs) > MAX_LISTED_JOBS else ""
    return ", ".join(jobs[:MAX_LISTED_JOBS]) + remainder
