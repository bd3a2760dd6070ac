"""Routes team topics, whose producers may only submit, schedule, update, cancel and query that team's jobs."""

from typing import Any, cast

import msgspec
from msgspec.structs import replace

from policies.contract.events import (
    BulkEvent,
    Event,
    InvalidSubmit,
    JobCancelled,
    JobQuery,
    JobSubmitted,
    JobUpdated,
    PoolEvent,
    ScheduleEvent,
    ScheduleUpdated,
)
from policies.contract.parse import build_invalid_submit, build_period_submit, parse_event
from policies.contract.queries import QueryReply
from policies.contract.values import MINUTE
from policies.errors import InvalidEventError
from policies.settings.queue_validation import is_within_queue
from streams.kafka.batches import KafkaRecord
from streams.settings.kafka import KafkaSettings
from streams.worker.context import WorkerContext
from streams.worker.intake.events import EventRouter
from streams.worker.intake.records import EventOrigin

MAX_BACKDATING_SECONDS = MINUTE  # limit on how far an event's time may precede its arrival


class TeamRouter(EventRouter):
    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        kafka = context.settings.kafka
        self._authorizers = {topic: TeamAuthorizer(name, kafka) for name, topic in context.topics.teams.items()}

    def route_object(self, record: KafkaRecord, event_index: int, data: Any) -> None:
        authorizer, arrival_time = (
            self._authorizers[record.topic],
            min(self.get_record_time(record), self.context.clock.now()),
        )
        data = authorizer.apply_defaults(data)
        try:
            event = parse_event(data, arrival_time)
            if isinstance(event, JobQuery) and (reason := authorizer.check_query(event)):
                reply = msgspec.json.encode(QueryReply(request_id=event.request_id, refusal=reason))
                self.enqueue_record(self.context.topics.replies, 0, (event.request_id.encode(), reply))
            else:
                self._route_event(
                    authorizer.authorize_event(event, arrival_time), EventOrigin.from_record(record, event_index)
                )
        except InvalidEventError as error:
            # A `reject` decision reserves the id, so it is issued only for an id that the team may use.
            if (
                invalid_event := build_invalid_submit(data, arrival_time, str(error))
            ) and not authorizer.check_event_scope(invalid_event):
                self._route_event(
                    replace(invalid_event, within_queue=authorizer.queue), EventOrigin.from_record(record, event_index)
                )
            raise


class TeamAuthorizer:
    def __init__(self, name: str, kafka: KafkaSettings) -> None:
        team = kafka.teams[name]
        self._team, self._label, self.queue = team, f"team {name}", team.queue or name
        self._job_prefix = prefix = kafka.get_job_prefix(name)
        # The longest prefix owns an id: `ml-ops-1` belongs to the team `ml-ops`, not to `ml`.
        all_prefixes = map(kafka.get_job_prefix, kafka.teams)
        self._reserved_prefixes = tuple(other for other in all_prefixes if other != prefix and other.startswith(prefix))

    def apply_defaults(self, data: Any) -> Any:
        event_type = data.get("type") if type(data) is dict else None
        if event_type == "schedule.updated" and type(data.get("template")) is dict:
            return data | {"template": {"queue": self.queue} | data["template"]}
        return {"queue": self.queue} | data if event_type == "job.submitted" else data

    def authorize_event(self, event: Event, arrival_time: float) -> PoolEvent:
        """Return `event` restricted to the team's queue, with its time clamped. Raises InvalidEventError."""
        if isinstance(event, JobQuery):
            return cast(PoolEvent, replace(event, within_queue=self.queue))
        # With `job.finished`, a team could release its quota while the job is still running.
        if not isinstance(event, JobSubmitted | JobUpdated | JobCancelled | BulkEvent | ScheduleEvent):
            raise InvalidEventError(
                f"the topic of {self._label} takes only job.submitted, job.updated and job.cancelled, "
                "and the jobs.* and schedule.* events"
            )
        spec = build_period_submit(event, arrival_time) if isinstance(event, ScheduleUpdated) else event
        if reason := self.check_event_scope(spec) or (isinstance(spec, JobSubmitted) and self._check_submission(spec)):
            raise InvalidEventError(reason)
        # A backdated submit would get starvation priority, and a future-dated update could never be superseded.
        event_time = min(max(event.time, arrival_time - MAX_BACKDATING_SECONDS), arrival_time)
        is_subqueue = event.within_queue and is_within_queue(event.within_queue, self.queue)
        within_queue = event.within_queue if is_subqueue else self.queue
        return cast(PoolEvent, replace(event, time=event_time, within_queue=within_queue))

    def check_event_scope(self, event: Event) -> str | None:
        # Only a submit reserves ids. `within_queue` limits the jobs and schedules that other events affect.
        if not isinstance(event, JobSubmitted | InvalidSubmit):
            return self._check_ids(event.pool, [])
        is_array = isinstance(event, JobSubmitted) and event.array is not None
        if is_array and any(prefix.startswith(f"{event.job}_") for prefix in self._reserved_prefixes):
            return f"{self._label} may not use the array id {event.job}: its tasks match another team's `job_prefix`"
        return self._check_ids(event.pool, [event.job])

    def check_query(self, query: JobQuery) -> str | None:
        """Return the reason for rejecting the submits that `query` announces (its entries with a digest), or None."""
        return self._check_ids(query.pool, [job_id for job_id, digest in query.jobs if digest])

    def _check_ids(self, pool: str, submitted_ids: list[str]) -> str | None:
        if pool not in self._team.pools:
            return f"{self._label} may use the pool {' or '.join(self._team.pools)}, not {pool}"
        for job_id in submitted_ids:
            if not job_id.startswith(self._job_prefix):
                return f"the job ids of {self._label} must begin with `{self._job_prefix}`"
            if job_id.startswith(self._reserved_prefixes):
                return f"{self._label} may not use the id {job_id}, which begins with another team's `job_prefix`"
        return None

    def _check_submission(self, job: JobSubmitted) -> str | None:
        team = self._team
        if not is_within_queue(job.queue, self.queue):
            return f"{self._label} may use the queue {self.queue} and those below it, not {job.queue}"
        if job.tier not in team.tiers:
            return f"{self._label} may use the tier {' or '.join(team.tiers)}, not {job.tier}"
        if job.isolation and not is_within_queue(job.isolation, self.queue) and job.isolation not in team.isolations:
            return f"{self._label} may use the isolation {' or '.join((self.queue, *team.isolations))}, not that one"
        return None
