"""Replies to `job.query` events. A query changes no state, so it is not journalled and creates no pool."""

import msgspec

from policies.contract.events import JobQuery, PoolEvent
from policies.contract.queries import FOREIGN_STATE, JobStatus, QueryReply, hash_submit
from policies.settings.queue_validation import is_within_queue
from policies.state.array_tasks import find_unexpanded_task
from policies.state.job_digest import matches_submit_digest
from policies.state.pool import PoolState
from streams.kafka.batches import KeyValue
from streams.worker.intake.events import RoutedEvent
from streams.worker.intake.records import EventOrigin
from streams.worker.policy.pools import ShardPools

RoutedInput = tuple[PoolEvent | JobQuery, EventOrigin]


class PendingQueries:
    def __init__(self) -> None:
        self._queries: list[JobQuery] = []
        self._waiting: list[tuple[JobQuery, int]] = []  # with the number of events that its pool must have applied

    def extract_queries(self, inputs: list[RoutedInput]) -> list[RoutedEvent]:
        """Store the queries among `inputs`, and return the other events."""
        routed: list[RoutedEvent] = []
        for event, origin in inputs:
            if isinstance(event, JobQuery):
                self._queries.append(event)
            else:
                routed.append((event, origin))
        return routed

    def take_replies(self, pools: ShardPools) -> list[KeyValue]:
        """Return the replies to queries whose pool in `pools` has applied all events read before them.

        Send them only once the rounds that have run so far are committed.
        """
        queries = self._waiting + [(query, pools.get_event_counts(query.pool)[0]) for query in self._queries]
        self._queries, self._waiting = [], []
        replies: list[KeyValue] = []
        for query, read_count in queries:
            if pools.get_event_counts(query.pool)[1] < read_count:
                self._waiting.append((query, read_count))
                continue
            state = pools.schedulers[query.pool].state if query.pool in pools.schedulers else PoolState(query.pool)
            replies.append((query.request_id.encode(), msgspec.json.encode(build_reply(query, state))))
        return replies


def build_reply(query: JobQuery, state: PoolState) -> QueryReply:
    jobs = [_get_status(query, state, job_id, digest) for job_id, digest in query.jobs]
    pool_exists = bool(state.nodes or state.jobs or state.schedules or state.digest.has_retained_jobs)
    return QueryReply(request_id=query.request_id, pool_exists=pool_exists, sequence=state.sequence, jobs=jobs)


def _get_status(query: JobQuery, state: PoolState, job_id: str, digest: str) -> JobStatus | None:
    job = state.find_job(job_id)
    unexpanded_task = find_unexpanded_task(state.jobs, job_id) if job is None else None
    if (job := unexpanded_task[0] if unexpanded_task else job) is None:
        return None
    if query.within_queue and not is_within_queue(job.spec.queue, query.within_queue):
        return JobStatus(FOREIGN_STATE, False)
    if unexpanded_task:
        return JobStatus("waiting", False)
    is_queue_implied = job.spec.queue == query.within_queue  # intake fills in the team's queue if the submit has none
    if job.submit_digest is not None:
        return JobStatus(
            job.state, matches_submit_digest(job.submit_digest, digest, is_queue_implied), job.is_replaceable
        )
    specs = [job.spec, *[msgspec.structs.replace(job.spec, queue="default")] * is_queue_implied]
    is_same_submit = any(hash_submit(spec, job.end_time is not None) == digest for spec in specs)
    return JobStatus(job.state, is_same_submit, job.is_replaceable)
