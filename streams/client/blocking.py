"""The synchronous client: submits and manages jobs, schedules and nodes, and follows decisions."""

import asyncio
import logging
import os
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import date
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import msgspec

from policies.contract.decisions import AnyDecision, End, JobDecision, Reject
from policies.contract.events import JobSubmitted, OverlapRule
from policies.contract.queries import hash_submit
from policies.errors import LowtideError
from streams.client.decisions import decode_decisions, drop_earlier_submits, mark_if_unseen, store_bounded
from streams.client.job_fields import (
    DurationValue,
    MatchFields,
    SubmitFields,
    TimeValue,
    UpdateFields,
    build_job_fields,
    convert_timedeltas,
    encode_event,
)
from streams.client.logs import LogChunk, read_logs
from streams.client.queries import ACTIVE_STATES, DuplicateJobIdError, KafkaSession, NoReplyError
from streams.client.resubmission import Resubmission
from streams.client.sending import translate_kafka_errors
from streams.client.signing import sign_jobs
from streams.client.waiting import JobWaiter
from streams.http import client as http
from streams.http.shapes.carbon import UsageReport
from streams.http.shapes.jobs import Explanation, JobSummary, Preview
from streams.http.shapes.nodes import Forecast
from streams.http.shapes.schedules import ScheduleSummary
from streams.kafka.follow import TopicFollower, follow_topic
from streams.kafka.topics import Topics
from streams.settings.loading import load_settings

log = logging.getLogger(__name__)

T = TypeVar("T")
QUERY_BACKOFF_SECONDS = 60.0  # after a query with no reply, `submit` and `cancel` send none for this long


class Client:
    """A client of one `pool`. Call `close`, or use it as a context manager. Failures raise LowtideError.

    `broker`, `url` and `token` default to the settings file `config` and the `LOWTIDE_*` environment variables.
    """

    def __init__(
        self,
        broker: str | None = None,
        url: str | None = None,
        *,
        pool: str = "default",
        token: str | None = None,
        config: str | Path | None = None,
    ) -> None:
        config = config or os.environ.get("LOWTIDE_CONFIG")
        settings = load_settings(Path(config) if config else None, {"kafka.broker": broker})
        self.pool, self._kafka, self._token = pool, settings.kafka, token or settings.worker.token
        self._url = url or os.environ.get("LOWTIDE_URL") or http.DEFAULT_URL
        # A dedicated event loop keeps connections open between calls, and works inside a running loop (notebooks).
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lowtide-client", daemon=True)
        self._thread.start()
        self._connections = AsyncExitStack()
        self._session = KafkaSession(self._kafka, self._connections)
        self._unconfirmed_digests = OrderedDict[str, str]()  # of the submits that no worker has confirmed, by job id
        self._unended_sequences = OrderedDict[str, int]()  # by job id: a sequence number at which it was active
        self._generated_ids = OrderedDict[str, None]()  # of this client's submits; no other submit can have them
        self._next_query_time = 0.0
        self._is_pool_checked = pool == "default"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._run_coroutine(self._connections.aclose())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def submit(self, **fields: Unpack[SubmitFields]) -> str:
        """Submit a job with `fields`, and return its id once Kafka acknowledges it.

        The defaults are a new id and one core.
        If `job` is given, also wait for a worker, and raise DuplicateJobIdError if another submit has that id.
        """
        return self._submit_event(self._build_submit_event(fields), has_given_id="job" in fields)

    def resubmit(self, job: str, /, *, failed_only: bool = False, **changes: Unpack[SubmitFields]) -> str:
        """Submit `job` again with `changes`, and return the new id. `failed_only` selects an array's failed tasks."""
        resubmission = Resubmission(self._session, self._kafka, self.pool, job, self._fetch_job)
        with translate_kafka_errors():
            fields = self._run_coroutine(resubmission.build_fields(changes, failed_only))
        return self._submit_event({"type": "job.submitted", **fields}, has_given_id="job" in changes)

    def cancel(self, job: str) -> None:
        """Cancel `job`. Raises LowtideError if the pool has no such job; use `send` to cancel before the submit."""
        self._send_to_known_job({"type": "job.cancelled", "job": job})

    def update(self, job: str, **changes: Unpack[UpdateFields]) -> None:
        """Change `job`. Raises LowtideError if the pool has no such job, or if it has ended."""
        self._send_to_known_job({"type": "job.updated", "job": job, **changes})

    def cancel_matching(self, match: MatchFields) -> None:
        """Cancel each unfinished job that satisfies every field of `match`."""
        self.send({"type": "jobs.cancelled", "match": match})

    def update_matching(self, match: MatchFields, **changes: Unpack[UpdateFields]) -> None:
        """Change each unfinished job that satisfies every field of `match`."""
        self.send({"type": "jobs.updated", "match": match, **changes})

    def add_schedule(
        self,
        name: str,
        /,
        *,
        cron: str,
        time_zone: str = "UTC",
        window: DurationValue | None = None,
        overlap: OverlapRule = "wait",
        **fields: Unpack[SubmitFields],
    ) -> None:
        """Create or replace the schedule `name`, which submits a job with `fields` for each period of `cron`."""
        template = convert_timedeltas(build_job_fields({"name": name, **fields}), time.time())
        options = {"cron": cron, "time_zone": time_zone, "window": window, "overlap": overlap}
        self.send({"type": "schedule.updated", "schedule": name, "template": template, **options})

    def remove_schedule(self, name: str) -> None:
        """Delete the schedule `name`, if it exists. Jobs that it has submitted are unaffected."""
        self.send({"type": "schedule.deleted", "schedule": name})

    def drain(self, node: str, start: TimeValue | None = None, end: TimeValue | None = None) -> None:
        """Take `node` out of service from `start` (default: now) until `end` (default: `resume`)."""
        self.send({"type": "node.drain", "node": node, "start": start, "end": end})

    def resume(self, node: str) -> None:
        """End the drain of `node`. If it is not drained, cancel its future maintenance windows."""
        self.send({"type": "node.resume", "node": node})

    def send(self, *events: Mapping[str, Any]) -> None:
        """Validate all `events`, then send them. Waits for Kafka's acknowledgement, but not for a worker."""
        self._send_events(events, needs_confirmation=True)

    def follow(self, *jobs: str, from_start: bool = False, timeout: float | None = None) -> Iterator[AnyDecision]:
        """Yield each decision on `jobs` once, until all of them have ended.

        With no `jobs`, yield the pool's new decisions or, with `from_start`, all retained ones. Raises TimeoutError
        after `timeout` seconds in total, and DuplicateJobIdError if this client submitted one of `jobs` and another
        submit has its id.
        """
        requested_jobs, unended_jobs, seen_ids = frozenset(jobs), set(jobs), OrderedDict[str, None]()
        deadline_time = float("inf") if timeout is None else time.monotonic() + timeout

        def select_decisions(values: list[bytes]) -> list[AnyDecision]:
            return [
                decision
                for decision in decode_decisions(values)
                if (not jobs or (isinstance(decision, JobDecision) and decision.job in requested_jobs))
                and decision.pool == self.pool
                and mark_if_unseen(decision.id, seen_ids)
            ]

        async def read_backlog(follower: TopicFollower) -> list[AnyDecision]:
            async with asyncio.timeout(None if timeout is None else deadline_time - time.monotonic()):
                try:
                    await self._confirm_submits(jobs, wait_for_worker=True)
                except NoReplyError as error:
                    log.warning("%s The decisions may be those of another submit with the same id.", error)
                backlog = [item async for values in follower.read_backlog() for item in select_decisions(values)]
            return drop_earlier_submits(backlog, self._unended_sequences)

        connection = AsyncExitStack()
        self._connections.push_async_callback(connection.aclose)
        try:
            follower_context = follow_topic(self._kafka, Topics(self._kafka).decisions, from_start or bool(jobs))
            follower = self._run_coroutine(connection.enter_async_context(follower_context))
            try:
                decisions = self._run_coroutine(read_backlog(follower)) if jobs else []
            except TimeoutError:
                raise TimeoutError(f"No worker confirmed the jobs, or Kafka timed out, within {timeout} s.") from None
            while True:
                for decision in decisions:
                    yield decision
                    if isinstance(decision, End | Reject):
                        unended_jobs.discard(decision.job)
                if jobs and not unended_jobs:
                    return
                if (remaining_seconds := deadline_time - time.monotonic()) <= 0:
                    raise TimeoutError(
                        f"Followed decisions for {timeout:g} s, and {len(unended_jobs)} jobs have not ended."
                    )
                decisions = select_decisions(self._run_coroutine(follower.poll_values(min(remaining_seconds, 1.0))))
        finally:
            if not self._loop.is_closed():
                self._run_coroutine(connection.aclose())

    def wait(self, job: str, timeout: float | None = None) -> End | Reject:
        """Return the final decision on `job`. Raises TimeoutError after `timeout` seconds."""
        if job in self._generated_ids:  # faster than `follow`, which reads all retained decisions
            waiter = JobWaiter(self._kafka, self.pool, [job])
            try:
                return self._run_coroutine(asyncio.wait_for(waiter.wait_for_results(has_connected=True), timeout))[0]
            except TimeoutError:
                raise TimeoutError(f"{job} has not ended within {timeout} s.") from None
        return [decision for decision in self.follow(job, timeout=timeout) if isinstance(decision, End | Reject)][-1]

    def read_logs(
        self, job: str, *, follow: bool = False, attempt: int | None = None, replica: int | None = None
    ) -> Iterator[LogChunk]:
        """Yield the output of `job`, which may be an array or a task. With `follow`, continue until it has ended."""
        chunks = read_logs(self._kafka, self.pool, job, attempt=attempt, replica=replica, follow=follow)
        lock = asyncio.Lock()  # after Ctrl-C, the generator cannot close until the cancelled read has returned

        async def read_chunk() -> LogChunk | None:
            async with lock:
                return await anext(chunks, None)

        async def close_reader() -> None:
            async with lock:
                await chunks.aclose()

        try:
            with translate_kafka_errors():
                while chunk := self._run_coroutine(read_chunk()):
                    yield chunk
        finally:
            if not self._loop.is_closed():
                self._run_coroutine(close_reader())

    def list_jobs(self, **filters: str) -> list[JobSummary]:
        """Return the jobs that satisfy `filters`, which are parameters of `GET /jobs`, such as `state="failed"`."""
        return msgspec.convert(self._list_items("jobs", filters), list[JobSummary])

    def list_schedules(self) -> list[ScheduleSummary]:
        return msgspec.convert(self._list_items("schedules", {}), list[ScheduleSummary])

    def get_usage_report(
        self, by: Sequence[str] = ("queue",), since: date | None = None, until: date | None = None
    ) -> UsageReport:
        """Return usage and savings by any of queue, user, region and month. `until` is exclusive, and days are UTC."""
        query = {"pool": self.pool, "by": ",".join(by), "since": str(since or ""), "until": str(until or "")}
        return msgspec.convert(http.request_json(self._url, "/report", query, self._token), UsageReport)

    def forecast(self, node: str) -> Forecast:
        """Return the 15-minute load forecast of `node`, as in `forecast("fra-1").metrics["cpu"].p90`."""
        body = http.request_json(self._url, f"/forecasts/{http.quote_path_segment(node)}", {}, self._token)
        metrics = {name: value for name, value in body.items() if isinstance(value, dict) and "p50" in value}
        return msgspec.convert(body | {"metrics": metrics}, Forecast)

    def explain(self, job: str) -> Explanation:
        """Return the state, plan and timeline of `job`, and the cause if it is waiting."""
        body = http.request_json(
            self._url, f"/jobs/{http.quote_path_segment(job)}/explain", {"pool": self.pool}, self._token
        )
        return msgspec.convert(body, Explanation)

    def preview(self, **fields: Unpack[SubmitFields]) -> Preview:
        """Return the decision that a job with these `fields` would get, without submitting it."""
        return msgspec.convert(
            http.request_preview(self._url, encode_event(self._build_submit_event(fields))[0], self._token), Preview
        )

    def _list_items(self, resource: str, filters: Mapping[str, str]) -> list[Any]:
        return list(http.iter_paginated_items(self._url, resource, None, {**filters, "pool": self.pool}, self._token))

    def _fetch_job(self, job: str) -> Any:
        return http.request_job(self._url, self.pool, job, self._token)

    def _build_submit_event(self, fields: SubmitFields) -> dict[str, Any]:
        job = f"{self._kafka.get_job_prefix(self._kafka.team)}job-{uuid.uuid4().hex[:12]}"
        return {"type": "job.submitted", "pool": self.pool, "job": job, **build_job_fields(fields)}

    def _submit_event(self, event: Mapping[str, Any], has_given_id: bool) -> str:
        job = str(event["job"])
        if not self._is_pool_checked:
            self._is_pool_checked = True
            if (reply := self._try_query(self._session.query_pool(self.pool))) and not reply.pool_exists:
                log.warning("Pool %r has no nodes yet, so its jobs will wait: check the client's `pool`.", self.pool)
        self._send_events([event], needs_confirmation=has_given_id)
        if has_given_id:
            try:
                self._try_query(self._confirm_submits([job]))
            except DuplicateJobIdError:
                del self._unconfirmed_digests[job]  # already reported, so a later `wait` follows the existing job
                raise
        else:
            store_bounded(self._generated_ids, job, None)
        return job

    def _send_to_known_job(self, event: Mapping[str, Any]) -> None:
        data, job = encode_event({"pool": self.pool, **event})[0], event["job"]
        if states := self._try_query(self._session.get_states(self.pool, [job])):
            if states[job] is None:
                raise LowtideError(f"Pool {self.pool} knows no job {job}: check the id and the client's `pool`.")
            if event["type"] == "job.updated" and states[job] not in ACTIVE_STATES:
                raise LowtideError(f"{job} is {states[job]}, so it cannot be updated.")
        self.send(data)

    def _send_events(self, events: Sequence[Mapping[str, Any]], needs_confirmation: bool) -> None:
        validated = [encode_event({"pool": self.pool, **event}) for event in events]
        signed = sign_jobs(data for data, _ in validated)
        for _, spec in validated if needs_confirmation else ():
            if isinstance(spec, JobSubmitted) and spec.pool == self.pool:
                store_bounded(self._unconfirmed_digests, spec.job, hash_submit(spec))
        with translate_kafka_errors():
            self._run_coroutine(self._session.send_events(signed))

    async def _confirm_submits(self, jobs: Sequence[str], wait_for_worker: bool = False) -> None:
        """Confirm the unconfirmed submits of `jobs`. A rejected submit stays unconfirmed, so `follow` raises too."""
        digests = [(job, self._unconfirmed_digests[job]) for job in jobs if job in self._unconfirmed_digests]
        if not digests:
            return
        reply = await self._session.confirm_submits(self.pool, digests, wait_for_worker)
        for (job, _), status in zip(digests, reply.jobs, strict=True):
            self._unconfirmed_digests.pop(job, None)
            if status and status.state in ACTIVE_STATES:
                store_bounded(self._unended_sequences, job, reply.sequence)

    def _try_query(self, query: Coroutine[Any, Any, T]) -> T | None:
        """Return the result of `query`. If no worker replies, log a warning, start a backoff and return None."""
        if time.monotonic() < self._next_query_time:
            query.close()
            return None
        try:
            with translate_kafka_errors():
                return self._run_coroutine(query)
        except NoReplyError as error:
            log.warning("%s Job ids and the pool are not checked; `wait` checks a submit's id later.", error)
            self._next_query_time = time.monotonic() + QUERY_BACKOFF_SECONDS
            return None

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()
