"""Writes the stored state of a pool that has run millions of jobs, without running them.

One segment is produced by a real scheduler, and the others are copies with other job ids.
"""

import time

import cramjam
import numpy as np
from confluent_kafka import Producer
from msgspec import structs

from benchmarks.live.bench import BenchmarkCluster
from policies.accounting.archived_usage import UNSHIFTED, get_month_key
from policies.contract.values import DAY, HOUR
from policies.queries.archive_segments import ZSTD_LEVEL
from policies.state.accounting_records import EnergyProfile, EnergySeries, LedgerAccount, add_account
from policies.state.job_digest import KEY_BYTES, hash_job_id
from policies.state.periods import format_day
from policies.state.records import StateChanges
from policies.state.usage_sums import INTERVAL_SECONDS
from streams.kafka.batches import compute_partition
from streams.kafka.serialization import pack_record
from streams.worker.policy.archiver import build_digest_key
from streams.worker.policy.job_archive import SEGMENT_JOB_COUNT, PendingSegment, build_segments
from streams.worker.policy.journal_format import JournalEntry, pack_entry
from streams.worker.policy.record_parts import split_record
from tests.policies.pool_driver import PoolDriver, build_job, build_node

POOL = "default"
USER_COUNT, QUEUE_COUNT, REGION_COUNT, DAY_COUNT = 600, 40, 4, 7
KWH_PER_JOB = 0.01
SEGMENT_NUMBER_COLUMN = 6  # of a digest row, as 32-bit integers


def format_archived_id(segment_number: int, index: int) -> str:
    return f"old-{segment_number:06}-{index:03}"


def write_archived_jobs(cluster: BenchmarkCluster, segment_count: int) -> None:
    """Write `segment_count` segments, and a journal with their energy. No worker may be running."""
    producer, topics = cluster.create_producer(**{"message.max.bytes": 2**21}), cluster.topics
    shard, (_, digest, segment) = compute_partition(POOL, cluster.kafka.partitions), _build_template()
    records = bytes(cramjam.zstd.decompress(segment.records))
    rows = np.frombuffer(digest.rows, np.uint8).reshape(SEGMENT_JOB_COUNT, -1).copy()
    for number in range(1, segment_count + 1):
        job_ids = [format_archived_id(number, index) for index in range(SEGMENT_JOB_COUNT)]
        rows[:, :KEY_BYTES] = np.frombuffer(b"".join(map(hash_job_id, job_ids)), np.uint8).reshape(-1, KEY_BYTES)
        rows.view("<u4")[:, SEGMENT_NUMBER_COLUMN] = number
        digest_copy = structs.replace(digest, number=number, id_range=(job_ids[0], job_ids[-1]), rows=rows.tobytes())
        _send_record(producer, topics.digests, shard, build_digest_key(POOL, number), pack_record(digest_copy))
        old_prefix, prefix = format_archived_id(1, 0)[:-3].encode(), job_ids[0][:-3].encode()
        text, columns, raw = (part.replace(old_prefix, prefix) for part in (segment.text, segment.columns, records))
        compressed = bytes(cramjam.zstd.compress(raw, ZSTD_LEVEL))
        segment_copy = structs.replace(segment, number=number, text=text, columns=columns, records=compressed)
        for key, value in split_record(pack_record(segment_copy)):
            _send_record(producer, topics.archive, shard, key, value)
    entry = JournalEntry(sequence=1, changes={POOL: _build_usage_sums(segment_count * SEGMENT_JOB_COUNT)})
    for key, value in split_record(pack_entry(entry)):
        _send_record(producer, topics.journal, shard, key, value)
    producer.flush()


def _send_record(producer: Producer, topic: str, shard: int, key: bytes | None, value: bytes | None) -> None:
    producer.produce(topic, value, key, partition=shard)
    if len(producer) > 200:
        producer.flush()


def _build_template() -> PendingSegment:
    pool, start_time = PoolDriver(), time.time() - 2 * HOUR
    jobs = [
        build_job(
            format_archived_id(1, index),
            runtime=600 + index,
            payload={"command": ["python", "train.py", f"--seed={index}"]},
            name=f"experiment-{index % 50}",
            user=f"user-{index % USER_COUNT}",
            queue=f"team-{index % QUEUE_COUNT}",
        )
        for index in range(SEGMENT_JOB_COUNT)
    ]
    pool.send_events(*(build_node(f"n{index}", 64) for index in range(20)), *jobs, now=start_time)
    pool.run_until(start_time + HOUR)
    (segment,) = build_segments(pool.scheduler.state, list(pool.scheduler.state.ended_jobs))
    return segment


def _build_usage_sums(job_count: int) -> StateChanges:
    """Return the sums of `job_count` jobs, for users that are each active in every region throughout a week."""
    today, interval_count = int(time.time() // DAY), DAY // INTERVAL_SECONDS
    changes = StateChanges(usage_day=today, arrival_count=job_count)
    keys = [
        (day, f"{format_day(day)}\tteam-{user % QUEUE_COUNT}\tr{region}\tuser-{user}")
        for day in range(today - DAY_COUNT, today)
        for user in range(USER_COUNT)
        for region in range(REGION_COUNT)
    ][:job_count]
    for index, (day, key) in enumerate(keys):
        line_job_count = len(range(index, job_count, len(keys)))
        kwh = KWH_PER_JOB * line_job_count
        line = changes.usage_lines[key] = LedgerAccount(line_job_count, kwh, no_carbon_kwh=kwh, no_price_kwh=kwh)
        add_account(changes.accounts.setdefault(get_month_key(key), LedgerAccount()), line)
        intervals = np.full(interval_count, kwh / interval_count, np.float32).tobytes()
        series = {UNSHIFTED: EnergySeries(b"", day * interval_count, intervals)}
        changes.energy_profiles[key] = EnergyProfile(series, (day + 1.0) * DAY, 0.0, 0.0)
    return changes
