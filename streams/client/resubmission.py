"""Recovers the submit of an earlier job, and derives the fields of its repeat."""

import asyncio
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from policies.contract.decisions import Place
from policies.contract.events import JobSubmitted
from policies.contract.parse import parse_event
from policies.contract.queries import hash_submit
from policies.errors import InvalidEventError, LowtideError
from policies.state.array_tasks import parse_task_id
from streams.client.decisions import decode_decisions
from streams.client.job_fields import build_job_fields, get_command
from streams.client.queries import KafkaSession
from streams.client.signing import is_signed_by_own_key
from streams.client.topic_search import search_backwards
from streams.http.client import NotFoundError
from streams.kafka.clients import BrokerError
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings

GENERATED_ID_SUFFIX = re.compile(r"-[0-9a-f]{8}(?:[0-9a-f]{4})?$")
MAX_ID_STEM_LENGTH = 480
DEPENDENCY_FIELDS = ("after", "after_any", "after_failure")


class Resubmission:
    """The repeat of `job` in `pool`. `fetch_detail` returns the response to `GET /jobs/{job}`."""

    def __init__(
        self, session: KafkaSession, kafka: KafkaSettings, pool: str, job: str, fetch_detail: Callable[[str], Any]
    ) -> None:
        self._session, self._kafka, self._pool, self._job = session, kafka, pool, job
        self._fetch_detail = fetch_detail
        task = parse_task_id(job)
        self._array_id = task[0] if task else None
        self._task_index = task[1] if task else None
        self._id_substring = msgspec.json.encode(self._array_id or job)[:-1]  # also matches the ids of its tasks

    async def build_fields(self, changes: Mapping[str, Any], failed_only: bool) -> dict[str, Any]:
        """Return the job's fields with a new id and `changes`, which are SubmitFields. Raises LowtideError."""
        if (state := (await self._session.get_states(self._pool, [self._job]))[self._job]) is None:
            raise NotFoundError(f"Pool {self._pool} knows no job {self._job}: check the id and pool.")
        has_new_payload = "command" in changes or "payload" in changes
        spec, is_own = await self._find_submit() or await self._find_placed_job(has_new_payload)
        if spec.external:
            raise LowtideError(f"Another scheduler runs {self._job}, so submit it again there.")
        fields: dict[str, Any] = msgspec.to_builtins(spec)
        if get_command(fields) and not is_own:  # signing it would authorize a command that someone else wrote
            if not has_new_payload:
                raise LowtideError(
                    f"The command of {self._job} is not signed by your key, so it is not repeated: give the command."
                )
            del fields["payload"]
        omitted_fields = ["type", "time", "signature", "traceparent", "within_queue"]
        omitted_fields += DEPENDENCY_FIELDS if state in ("finished", "failed") else ()  # they were satisfied
        fields = {name: value for name, value in fields.items() if name not in omitted_fields}
        fields["job"] = f"{GENERATED_ID_SUFFIX.sub('', spec.job)[:MAX_ID_STEM_LENGTH]}-{uuid.uuid4().hex[:8]}"
        if spec.start_after is not None and spec.start_after <= time.time():
            del fields["start_after"]
        if spec.deadline is not None:  # the same slack
            slack_seconds = spec.deadline - max(spec.time, spec.start_after or 0)
            fields["deadline"] = round(max(time.time(), spec.start_after or 0) + max(slack_seconds, 1))
        if spec.job != self._job:
            fields["array"]["indexes"] = [self._task_index]
        if failed_only:
            indexes = await self._get_unsuccessful_indexes(spec, changes)
            fields["array"]["indexes"] = indexes
        return build_job_fields(changes, fields)

    async def _find_submit(self) -> tuple[JobSubmitted, bool] | None:
        """Return the accepted submit and whether the client's key signed it, or None if Kafka does not provide it."""
        search = search_backwards(self._kafka, Topics(self._kafka).submissions, [self._id_substring])
        with suppress(BrokerError):  # a submitter's ACL does not include Read on its topic
            async with aclosing(search) as records:
                async for record in records:
                    for spec in self._parse_submits(record.value or b"", record.timestamp / 1000):
                        [status] = (await self._session.query_pool(self._pool, [(spec.job, hash_submit(spec))])).jobs
                        if status and status.is_same_submit:
                            return spec, is_signed_by_own_key(spec)
        return None

    def _parse_submits(self, value: bytes, record_time: float) -> Iterator[JobSubmitted]:
        """Yield the submits in the record `value` that have the id of the job, or of its array."""
        try:
            documents = msgspec.json.Decoder().decode_lines(value)
        except (ValueError, RecursionError):
            return
        for data in (data for document in documents for data in (document if type(document) is list else [document])):
            if type(data) is dict and data.get("job") in (self._job, self._array_id):
                with suppress(InvalidEventError):
                    spec = parse_event(data, record_time)
                    if type(spec) is JobSubmitted and spec.pool == self._pool and (spec.job == self._job or spec.array):
                        yield spec

    async def _find_placed_job(self, has_new_payload: bool) -> tuple[JobSubmitted, bool]:
        """Return the submit as rebuilt from its HTTP `request` and its `place`, and whether the client signed it."""
        place = await self._find_place()
        if place is None and not has_new_payload:
            raise LowtideError(
                f"Kafka has no valid submit or `place` of {self._job} that we may read, so its payload is unknown: "
                "give the command, or submit a new job."
            )
        is_task = place is not None and place.job == self._job and place.array_index is not msgspec.UNSET
        detail = await asyncio.to_thread(self._fetch_detail, (is_task and self._array_id) or self._job)
        spec = parse_event(detail["request"] | {"payload": place and place.payload})
        assert isinstance(spec, JobSubmitted)
        return spec, place is not None and is_signed_by_own_key(place)

    async def _find_place(self) -> Place | None:
        search = search_backwards(self._kafka, Topics(self._kafka).decisions, [self._id_substring])
        async with aclosing(search) as records:
            async for record in records:
                for place in decode_decisions([record.value or b""]):
                    if not (isinstance(place, Place) and place.pool == self._pool):
                        continue
                    if place.job in (self._job, f"{self._job}_{place.array_index}"):
                        return place
        return None

    async def _get_unsuccessful_indexes(self, spec: JobSubmitted, changes: Mapping[str, Any]) -> list[int]:
        if spec.array is None or spec.job != self._job:
            raise LowtideError(f"{self._job} is not an array, so it has no failed tasks: resubmit it as a whole.")
        if (array := changes.get("array")) is not None and (not isinstance(array, Mapping) or "count" in array):
            raise LowtideError("A rerun of failed tasks keeps the array's `count`.")
        detail = await asyncio.to_thread(self._fetch_detail, self._job)
        if not (indexes := detail.get("unsuccessful_indexes")):
            raise LowtideError(f"No task of {self._job} has failed or was cancelled.")
        return list(indexes)
