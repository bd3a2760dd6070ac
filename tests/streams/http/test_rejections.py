"""`GET /rejections` against a real broker. Each request uses a new handler, as a restarted worker would."""

import asyncio
import time

import orjson

from policies.contract.values import DAY
from streams.http.rejections import LATEST_COUNT, MAX_RECORDS_PER_PARTITION, RejectionRoutes
from streams.kafka.topics import Topics
from streams.runtime.clock import Clock
from streams.settings.loading import Settings
from streams.worker.context import WorkerContext
from streams.worker.intake.records import EventOrigin, build_rejection_record


def get_rejections(kafka) -> dict:
    context = WorkerContext(
        Settings(kafka=kafka), Clock(), dict.fromkeys(Topics(kafka).build_configs(), kafka.partitions)
    )
    return orjson.loads(asyncio.run(RejectionRoutes(context).get_rejections(None)).body)


def send_rejections(client, reasons: list[str], now: float, partition: int) -> None:
    values = [
        build_rejection_record(EventOrigin("jobs", 0, 0, 0, 0), b"private text", reason, now)[1] for reason in reasons
    ]
    client.send_raw_records(client.topics.rejected, *values, partition=partition)


def test_the_last_24_hours_are_listed_newest_first_without_the_original(kafka, client):
    send_rejections(client, ["expired"], time.time() - 2 * DAY, 0)
    send_rejections(client, ["first"], time.time() - 60, 0)
    send_rejections(client, ["second", "third"], time.time(), 1)
    body = get_rejections(kafka)
    assert [entry["reason"] for entry in body["latest"]] == ["third", "second", "first"]
    assert (body["count"], body["truncated"]) == (3, False)
    assert "private text" not in str(body)


def test_a_count_above_the_read_limit_is_marked_as_truncated(kafka, client):
    send_rejections(client, ["invalid"] * (MAX_RECORDS_PER_PARTITION + 1), time.time(), 0)
    body = get_rejections(kafka)
    assert (body["count"], body["truncated"], len(body["latest"])) == (MAX_RECORDS_PER_PARTITION, True, LATEST_COUNT)
