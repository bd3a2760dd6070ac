"""The commit protocol, on a real broker."""

from typing import Any

import orjson
import pytest
from aiokafka.errors import KafkaError

from policies.state.records import StateChanges
from streams.kafka.batches import read_range, send_records
from streams.kafka.clients import create_consumer, create_producer, open_kafka_client
from streams.kafka.serialization import StoredFormatError
from streams.worker.context import WorkerContext
from streams.worker.policy.journal import ShardJournal, open_journal
from streams.worker.policy.journal_format import (
    JournalEntry,
    build_manifest_record,
    build_piece_records,
    split_snapshot,
)
from tests.live import limit_record_size


def build_entry(*ids: str, padding_bytes: int = 0) -> JournalEntry:
    changes = {"pool": StateChanges(removed_jobs=["x" * padding_bytes])}
    return JournalEntry(changes=changes, decisions=[(b"job", orjson.dumps({"id": decision_id})) for decision_id in ids])


async def recover_entries(journal: ShardJournal) -> list[JournalEntry]:
    return [entry async for entry in journal.recover_entries()]


async def restart_journal(context: WorkerContext) -> list[JournalEntry]:
    async with open_journal(context, 0) as journal:
        return await recover_entries(journal)


async def read_published_ids(context: WorkerContext, isolation: str = "read_uncommitted") -> list[str]:
    kafka = context.settings.kafka
    async with open_kafka_client(
        create_consumer(kafka, isolation_level=isolation, fetch_max_wait_ms=20), kafka
    ) as consumer:
        fetches = read_range(consumer, context.topics.decisions, 0)
        return [orjson.loads(record.value or b"")["id"] async for records in fetches for record in records]


async def raise_crash(*_: Any) -> None:
    raise ConnectionError


async def test_restart_does_not_republish_committed_decisions(context: WorkerContext) -> None:
    entries = [build_entry("a"), build_entry("b", padding_bytes=2_500_000)]
    async with open_journal(context, 0) as journal:
        assert await recover_entries(journal) == []
        for entry in entries:
            await journal.commit_entry(entry)
    assert await restart_journal(context) == entries
    assert await read_published_ids(context) == ["a", "b"]


@pytest.mark.parametrize(("step", "expected"), [("_publish_outputs", ["a"]), ("_commit_transaction", ["a", "a"])])
async def test_a_journalled_decision_is_published_after_a_crash(
    context: WorkerContext, step: str, expected: list[str]
) -> None:
    async with open_journal(context, 0) as journal:
        await recover_entries(journal)
        setattr(journal, step, raise_crash)
        with pytest.raises(ConnectionError):
            await journal.commit_entry(build_entry("a"))
    for _ in range(2):
        assert "pool" in (await restart_journal(context))[0].changes
    assert await read_published_ids(context) == expected
    assert await read_published_ids(context, "read_committed") == ["a"]


async def test_partially_written_entry_is_ignored(context: WorkerContext) -> None:
    async with open_journal(context, 0) as journal:
        await recover_entries(journal)
        await journal._producer.begin_transaction()
        await send_records(journal._producer, context.topics.journal, 0, [(b"1/2", b"half")])
    async with open_journal(context, 0) as journal:
        assert await recover_entries(journal) == []
        await journal.commit_entry(build_entry("a"))
    assert len(await restart_journal(context)) == 1


async def test_a_fenced_owner_can_neither_journal_nor_publish(context: WorkerContext) -> None:
    async with open_journal(context, 0) as fenced_journal:
        await recover_entries(fenced_journal)
        await restart_journal(context)
        with pytest.raises(KafkaError):
            await fenced_journal.commit_entry(build_entry("stale"))
    assert (await restart_journal(context), await read_published_ids(context)) == ([], [])


@pytest.mark.parametrize("is_prepared", [False, True])
async def test_a_transaction_opened_in_advance_does_not_evade_fencing(
    context: WorkerContext, is_prepared: bool
) -> None:
    async with open_journal(context, 0) as fenced_journal:
        await recover_entries(fenced_journal)
        await fenced_journal.prepare_transaction()
        await fenced_journal.commit_entry(build_entry("a"))
        if is_prepared:
            await fenced_journal.prepare_transaction()
        await restart_journal(context)
        with pytest.raises(KafkaError):
            await (
                fenced_journal.commit_entry(build_entry("stale"))
                if is_prepared
                else fenced_journal.prepare_transaction()
            )
    assert len(await restart_journal(context)) == 1
    assert await read_published_ids(context) == ["a"]


async def test_failed_publish_fails_the_commit_and_is_retried_on_recovery(context: WorkerContext) -> None:
    broker, topic = context.settings.kafka.broker, context.topics.decisions
    limit_record_size(broker, topic, 50)
    async with open_journal(context, 0) as journal:
        await recover_entries(journal)
        with pytest.raises(KafkaError):
            await journal.commit_entry(build_entry("a"))
    limit_record_size(broker, topic, 2**20)
    await restart_journal(context)
    assert await read_published_ids(context, "read_committed") == ["a"]


@pytest.mark.parametrize("is_complete", [False, True])
async def test_only_a_complete_snapshot_supersedes_earlier_entries(context: WorkerContext, is_complete: bool) -> None:
    async with open_journal(context, 0) as journal:
        await recover_entries(journal)
        await journal.commit_entry(build_entry("a"))
        position = await journal.commit_entry(build_entry("b"))
        pieces = list(split_snapshot(build_entry(padding_bytes=2_500_000)))
        async with open_kafka_client(create_producer(kafka := context.settings.kafka), kafka) as producer:
            for piece in pieces:
                await send_records(producer, context.topics.journal, 0, build_piece_records(piece, position))
                await journal.commit_entry(JournalEntry())
            if is_complete:
                await send_records(producer, context.topics.journal, 0, [build_manifest_record(position, len(pieces))])
                await journal.trim_topics({context.topics.journal: position.offset})
    entries, later_sequences = await restart_journal(context), list(range(3, 3 + len(pieces)))
    assert [entry.sequence for entry in entries] == ([0] * len(pieces) if is_complete else [1, 2]) + later_sequences
    assert entries[0].is_snapshot == is_complete


@pytest.mark.parametrize("retained_count", [0, 1])
async def test_journal_truncated_by_retention_raises_an_error(context: WorkerContext, retained_count: int) -> None:
    async with open_journal(context, 0) as journal:
        await recover_entries(journal)
        await journal.commit_entry(build_entry("a"))
        await journal.trim_topics(
            {context.topics.journal: (await journal.commit_entry(build_entry("b"))).offset + 1 - retained_count}
        )
    with pytest.raises(StoredFormatError, match="retention"):
        await restart_journal(context)
