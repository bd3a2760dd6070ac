"""Waits for the final decisions of jobs, across outages of the workers and of Kafka."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AsyncExitStack, aclosing

from aiokafka.errors import KafkaError

from policies.contract.decisions import Defer, End, JobDecision, Reject
from policies.contract.queries import get_sequence
from policies.errors import LowtideError
from streams.client.decisions import decode_decisions
from streams.client.queries import ACTIVE_STATES, KafkaSession, NoReplyError, format_job_ids
from streams.client.topic_search import search_backwards
from streams.http.client import NotFoundError
from streams.kafka.clients import BrokerError
from streams.kafka.follow import TopicFollower, follow_topic
from streams.kafka.topics import Topics
from streams.runtime.retry import compute_backoff_seconds, retry_until_success
from streams.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)

QUERY_INTERVAL_SECONDS = 60.0  # repeated queries detect a decision that a restore from a backup would hide
MAX_RETRY_SECONDS = 5.0
MAX_DEFER_SEARCH_OFFSETS = 5_000


def is_connection_failure(error: BaseException) -> bool:
    """Return whether `error` reports a Kafka client that failed to start."""
    return isinstance(error, BrokerError) and error.__cause__ is not None


class JobWaiter:
    """Waits for `jobs`. It asks a worker for their states, so it reads old decisions only for jobs that have ended.

    `handle_decision` receives each decision that is read, once. `digests` has the `hash_submit` of submits that no
    worker has confirmed.
    """

    def __init__(
        self,
        kafka: KafkaSettings,
        pool: str,
        jobs: Collection[str],
        handle_decision: Callable[[JobDecision], object] | None = None,
        digests: Mapping[str, str] | None = None,
    ) -> None:
        self._kafka, self._pool, self._topic = kafka, pool, Topics(kafka).decisions
        self._jobs, self._handle_decision, self._digests = list(jobs), handle_decision, dict(digests or {})
        self._pending_jobs = dict.fromkeys(jobs, "")  # each with the id of its latest handled decision
        self._results: dict[str, End | Reject] = {}
        self._has_connected = self._has_queried = self._is_outage_reported = False

    async def wait_for_results(self, has_connected: bool = False) -> list[End | Reject]:
        """Return the final decision of each job, in order.

        A failure of the first connection raises BrokerError, unless the caller `has_connected` with these settings.
        """
        self._has_connected = has_connected
        await retry_until_success(self._follow_jobs, self._handle_error)
        return [self._results[job] for job in self._jobs]

    async def _follow_jobs(self) -> None:
        async with AsyncExitStack() as connections:
            session = KafkaSession(self._kafka, connections)
            # The follower is positioned before the query, so it reads the end of each job that is reported as active.
            follower = await connections.enter_async_context(follow_topic(self._kafka, self._topic, from_start=False))
            self._has_connected = True
            while self._pending_jobs:
                await self._read_new_decisions(follower, await self._query_jobs(session))

    async def _query_jobs(self, session: KafkaSession) -> int:
        """Record the results of the pending jobs that have ended, and return the pool's decision sequence number."""
        if self._digests:
            await session.confirm_submits(self._pool, list(self._digests.items()))
            self._digests.clear()
        jobs = list(self._pending_jobs)
        states, sequence = await session.get_states_and_sequence(self._pool, jobs)
        self._has_queried, self._is_outage_reported = True, False
        if unknown_jobs := [job for job in jobs if states[job] is None]:
            raise NotFoundError(
                f"Pool {self._pool} knows no job {format_job_ids(unknown_jobs)}: check the id and pool."
            )
        if ended_jobs := {job for job in jobs if states[job] not in ACTIVE_STATES}:
            await self._find_results(ended_jobs)
        if (
            self._handle_decision
            and len(jobs) == 1
            and states[jobs[0]] == "waiting"
            and not self._pending_jobs[jobs[0]]
        ):
            await self._find_defer(jobs[0])
        return sequence

    async def _find_results(self, jobs: set[str]) -> None:
        async with aclosing(search_backwards(self._kafka, self._topic, [b'"end"', b'"reject"'])) as records:
            async for record in records:
                for decision in decode_decisions([record.value or b""]):
                    if isinstance(decision, End | Reject) and decision.pool == self._pool and decision.job in jobs:
                        jobs.remove(decision.job)
                        self._record_decision(decision)
                if not jobs:
                    return
        raise LowtideError(f"Kafka no longer has the `end` of {format_job_ids(sorted(jobs))}: use `lowtide explain`.")

    async def _find_defer(self, job: str) -> None:
        search = search_backwards(self._kafka, self._topic, [b'"defer"'], MAX_DEFER_SEARCH_OFFSETS)
        async with aclosing(search) as records:
            async for record in records:
                for decision in decode_decisions([record.value or b""]):
                    if isinstance(decision, Defer) and (decision.pool, decision.job) == (self._pool, job):
                        self._record_decision(decision)
                        return

    async def _read_new_decisions(self, follower: TopicFollower, query_sequence: int) -> None:
        next_query_time = time.monotonic() + QUERY_INTERVAL_SECONDS
        while self._pending_jobs and time.monotonic() < next_query_time:
            for decision in decode_decisions(await follower.poll_values()):
                if isinstance(decision, JobDecision) and decision.pool == self._pool:
                    # An earlier end belongs to an earlier submit with the same id.
                    is_stale = isinstance(decision, End | Reject) and get_sequence(decision) <= query_sequence
                    if not is_stale and self._pending_jobs.get(decision.job, decision.id) != decision.id:
                        self._record_decision(decision)

    def _record_decision(self, decision: JobDecision) -> None:
        self._pending_jobs[decision.job] = decision.id
        if isinstance(decision, End | Reject):
            self._results[decision.job] = decision
            del self._pending_jobs[decision.job]
        if self._handle_decision:
            self._handle_decision(decision)

    def _handle_error(self, error: BaseException, failure_count: int) -> float:
        is_outage = isinstance(error, NoReplyError | KafkaError | TimeoutError | asyncio.CancelledError)
        # Before the first reply, another BrokerError means a missing topic or ACL.
        is_outage |= is_connection_failure(error) or (isinstance(error, BrokerError) and self._has_queried)
        if not (is_outage and self._has_connected):
            raise error
        if not self._is_outage_reported:
            self._is_outage_reported = True
            log.warning("%s Still waiting.", error if isinstance(error, LowtideError) else "Kafka does not respond.")
        return compute_backoff_seconds(failure_count, 0.5, MAX_RETRY_SECONDS)
