"""The queue tree, with each queue's usage, limit and guarantee."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from policies.contract.values import convert_to_millis, format_bytes
from policies.settings.policy import PolicySettings, QueueSettings, Quota
from policies.state.pool import PoolState
from policies.state.records import QueueUsage

Amounts = tuple[int, int, float]  # thousandths of a core, bytes, thousandths of a GPU unit
RESOURCES = range(3)
MAX_DEPTH = 8
MAX_QUEUES = 10_000
MIN_RETAINED_FRACTION = 0.001  # an idle queue's usage record is dropped once it decays below this
USAGE_UPDATE_INTERVAL_SECONDS = 30
DEFAULT_QUEUE_SETTINGS = QueueSettings(tiers=("gold", "silver", "bronze"))


def format_amount(resource: int, amount: float) -> str:
    if resource == 1:
        return f"{format_bytes(amount)} of memory"
    return f"{round(amount / 1000, 3):g} {('core', '', 'GPU')[resource]}{'' if amount == 1000 else 's'}"


def _convert_quota(quota: Quota, default: float) -> list[float]:
    cpu, gpu = (None if amount is None else convert_to_millis(amount) for amount in (quota.cpu, quota.gpu))
    return [default if amount is None else amount for amount in (cpu, quota.memory, gpu)]


class FairShareQueue:
    def __init__(self, path: str, index: int, settings: QueueSettings, parent: "FairShareQueue | None") -> None:
        self.path, self.index, self.settings, self.parent = path, index, settings, parent
        self.lineage: list[FairShareQueue] = [*(parent.lineage if parent else ()), self]  # from the root to this queue
        self.guarantee, self.limit = _convert_quota(settings.guarantee, 0), _convert_quota(settings.limit, math.inf)
        # The highest queue in `lineage` with a limit. Only changes within it affect whether a limit blocks a job here.
        self.limit_scope = next((queue for queue in self.lineage if min(queue.limit) < math.inf), None)
        self.scope_members: list[int] = []  # the indexes of the queues whose `limit_scope` this is
        self.usage: list[float] = [0, 0, 0]
        self.past_usage = [0.0, 0.0, 0.0]
        self.unfinished_count = self.running_count = 0
        self.unfinished_by_user: Counter[str | None] = Counter()

    def compute_dominant_share(self, capacity: Sequence[int]) -> float:
        """Return the queue's largest share of any resource in `capacity`, averaging current and past usage."""
        usage, past_usage = self.usage, self.past_usage
        cpu, memory, gpu = capacity
        share = (usage[0] + past_usage[0]) / cpu if cpu else 0.0
        if memory and (memory_share := (usage[1] + past_usage[1]) / memory) > share:
            share = memory_share
        if gpu and (gpu_share := (usage[2] + past_usage[2]) / gpu) > share:
            share = gpu_share
        return 0.5 * share

    def compute_guarantee_usage(self, extra: Sequence[float] = (0, 0, 0)) -> float:
        """Return the maximum of (usage + `extra`) / guarantee over resources. Above 1, the queue is borrowing."""
        shares = [
            (self.usage[resource] + extra[resource]) / self.guarantee[resource]
            for resource in RESOURCES
            if self.guarantee[resource]
        ]
        return max(shares, default=math.inf)

    def find_exceeded_resource(self, amounts: Amounts, ignore_usage: bool = False) -> int | None:
        """Return the resource whose limit `amounts` would exceed, added to current usage unless `ignore_usage`."""
        for resource in RESOURCES:
            if (
                amounts[resource]
                and amounts[resource] + (0 if ignore_usage else self.usage[resource]) > self.limit[resource]
            ):
                return resource
        return None

    def is_within_guarantee(self, amounts: Amounts) -> bool:
        """Return whether usage plus `amounts` is within the guarantee.

        A GPU guarantee covers CPU, but not the reverse.
        """
        if amounts[2] and not self.guarantee[2]:
            return False
        return (
            any(amounts[resource] and self.guarantee[resource] for resource in RESOURCES)
            and self.compute_guarantee_usage(amounts) <= 1
        )


class QueueTree:
    """`shares`, `paths` and `remaining_quota` have a row per queue, for the kernel that selects the next job.

    A row of `remaining_quota` has the unused limit of each resource, then the unused guarantee.
    """

    def __init__(self, state: PoolState, settings: PolicySettings, now: float) -> None:
        self._state, self._settings = state, settings
        self.by_path: dict[str, FairShareQueue] = {}
        self.shares = np.zeros(16)  # the lowest is served first
        self.paths = np.zeros((16, MAX_DEPTH), np.int64)
        self.remaining_quota = np.zeros((16, 6))
        self.licences_used: Counter[str] = Counter()
        self.has_guarantees = any(queue.guarantee != Quota() for queue in settings.queues.values())
        self.has_limits = any(queue.limit != Quota() for queue in settings.queues.values())
        self.changed_scopes: dict[FairShareQueue, None] = {}  # limit scopes, since the start of the latest pass
        self._changed_queues: dict[FairShareQueue, None] = {}
        self._capacity: Sequence[int] = ()
        self._last_decay_time = now
        state.usage = {
            path: usage
            for path, usage in state.usage.items()
            if self._get_decay_factor(now - usage.time) > MIN_RETAINED_FRACTION
        }
        for path in [*settings.queues, *state.usage]:
            self.get_queue(path)
        for path, usage in state.usage.items():
            self.by_path[path].past_usage = [amount * self._get_decay_factor(now - usage.time) for amount in usage[1:]]

    def get_queue(self, path: str) -> FairShareQueue:
        if (queue := self.by_path.get(path)) is None:
            parent_path = path.rpartition("/")[0]
            parent = self.get_queue(parent_path) if parent_path else None
            index = len(self.by_path)
            queue = self.by_path[path] = FairShareQueue(
                path, index, self._settings.queues.get(path, DEFAULT_QUEUE_SETTINGS), parent
            )
            if index == len(self.shares):
                self.shares = np.tile(self.shares, 2)
                self.paths, self.remaining_quota = np.tile(self.paths, (2, 1)), np.tile(self.remaining_quota, (2, 1))
            self.paths[index] = index
            self.paths[index, : len(queue.lineage)] = [ancestor.index for ancestor in queue.lineage]
            self.remaining_quota[index] = math.inf
            if queue.limit_scope:
                queue.limit_scope.scope_members.append(index)
            self._changed_queues[queue] = None
        return queue

    def peek_queue(self, path: str) -> FairShareQueue:
        """Return the queue at `path`, or a temporary one if it does not exist."""
        return self.by_path.get(path) or FairShareQueue(path, 0, DEFAULT_QUEUE_SETTINGS, None)

    def charge_usage(self, queue: FairShareQueue, amounts: Amounts, sign: int) -> None:
        for ancestor in queue.lineage:
            usage = ancestor.usage
            usage[0] += sign * amounts[0]
            usage[1] += sign * amounts[1]
            usage[2] += sign * amounts[2]
            ancestor.running_count += sign
            self._changed_queues[ancestor] = None

    def count_unfinished_job(self, path: str, user: str | None, sign: int) -> None:
        for ancestor in (self.by_path.get(path) or self.get_queue(path)).lineage:
            ancestor.unfinished_count += sign
            if ancestor.settings.max_jobs_per_user is not None:
                ancestor.unfinished_by_user[user] += sign

    def find_exceeded_limit(
        self, queue: FairShareQueue, amounts: Amounts, ignore_usage: bool = False
    ) -> tuple[FairShareQueue, int] | None:
        """Return the nearest queue in `queue.lineage` whose limit `amounts` would exceed, and the resource, or None."""
        for ancestor in reversed(queue.lineage):
            if (resource := ancestor.find_exceeded_resource(amounts, ignore_usage)) is not None:
                return ancestor, resource
        return None

    def decay_usage(self, now: float) -> None:
        """Update each queue's exponential moving average of usage to `now`. Every queue then counts as changed."""
        if now - self._last_decay_time < USAGE_UPDATE_INTERVAL_SECONDS:
            return
        decay_factor, self._last_decay_time = self._get_decay_factor(now - self._last_decay_time), now
        for queue in self.by_path.values():
            queue.past_usage = [
                usage + (past_usage - usage) * decay_factor
                for usage, past_usage in zip(queue.usage, queue.past_usage, strict=True)
            ]
            self._changed_queues[queue] = None
            if queue.running_count:  # an idle queue's record is decayed on load, from its timestamp
                self._state.put_usage(queue.path, QueueUsage(now, *queue.past_usage))

    def refresh_tables(self, capacity: Sequence[int]) -> None:
        """Recompute the table rows of changed queues, or all rows if `capacity` changed."""
        if capacity is not self._capacity:
            self._capacity, self._changed_queues = capacity, dict.fromkeys(self.by_path.values())
        for queue in self._changed_queues:
            if self.has_guarantees and (guarantee_usage := queue.compute_guarantee_usage()) < 1:
                self.shares[queue.index] = guarantee_usage - 1
            else:
                self.shares[queue.index] = (queue.compute_dominant_share(capacity) + 1e-9) / (
                    queue.settings.weight or 1e-30
                )
            if self.has_limits:
                bounds = (*queue.limit, *queue.guarantee)
                self.remaining_quota[queue.index] = [
                    bound - usage for bound, usage in zip(bounds, 2 * queue.usage, strict=True)
                ]
                if queue.limit_scope:
                    self.changed_scopes[queue.limit_scope] = None
        self._changed_queues.clear()

    def pop_changed_scopes(self) -> dict[FairShareQueue, None]:
        scopes, self.changed_scopes = self.changed_scopes, {}
        return scopes

    def _get_decay_factor(self, seconds: float) -> float:
        half_life = self._settings.scheduling.half_life
        return float(0.5 ** (max(seconds, 0) / half_life)) if half_life else 0.0


def compute_gini(values: Sequence[float]) -> float:
    """Return the Gini coefficient of `values`: 0 if all are equal, approaching 1 if only one is nonzero."""
    total, count = sum(values), len(values)
    weighted_sum = sum((2 * rank - count + 1) * value for rank, value in enumerate(sorted(values)))
    return weighted_sum / (count * total) if total else 0.0
