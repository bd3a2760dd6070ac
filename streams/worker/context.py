"""State shared by the components of one worker."""

import asyncio
import time

from streams.formats.audit.hash_chain import NO_MODEL
from streams.kafka.batches import compute_partition
from streams.kafka.topics import Topics
from streams.runtime.clock import Clock
from streams.runtime.supervision import DegradedModes
from streams.settings.loading import Settings
from streams.worker.inbox import ShardInbox

JOB_IDLE_SECONDS = 0.25
YIELD_DELAY_SECONDS = 0.005


class WorkerContext:
    def __init__(self, settings: Settings, clock: Clock, partitions: dict[str, int]) -> None:
        self.settings = settings  # replaced on reload, so callers must not cache it
        self.clock = clock
        self.topics = Topics(settings.kafka)
        self.partition_counts = partitions  # by topic name, for existing topics
        self.shard_count = partitions[self.topics.journal]
        self.shards: frozenset[int] = frozenset()  # owned by this worker
        self.inboxes: dict[int, ShardInbox] = {}  # of the recovered shards
        self.lagging_intakes: set[str] = set()  # the names of those that are consuming a backlog
        self.assignment_stable = asyncio.Event()  # cleared during a consumer group rebalance
        self.modes = DegradedModes()
        self.model_version = NO_MODEL  # the active load model
        self.restore_time: float | None = None  # worker start time, if Kafka's data was restored from a backup
        self._last_job_activity_time = 0.0

    def get_shard(self, name: str) -> int:
        """Return the shard that owns `name`, which is a pool or a node."""
        return compute_partition(name, self.shard_count)

    def is_leader(self) -> bool:
        """Return whether this worker owns shard 0."""
        return 0 in self.shards

    def record_job_activity(self) -> None:
        self._last_job_activity_time = time.monotonic()

    async def yield_to_scheduler(self) -> None:
        """Sleep for YIELD_DELAY_SECONDS if a job event was processed within JOB_IDLE_SECONDS, or else for 0 seconds.

        Call it frequently during bulk work, so that the event loop can run the scheduler.
        """
        await asyncio.sleep(
            YIELD_DELAY_SECONDS if time.monotonic() - self._last_job_activity_time < JOB_IDLE_SECONDS else 0
        )
