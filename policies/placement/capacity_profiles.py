"""Free capacity over time, as in conservative backfilling.

A profile is the free capacity of one node, or of one limit that nodes share, as a step function of time. It is a linked
list of rows in one table: each row has its start time, the next row, and the free amount of each resource. Times are
whole milliseconds and amounts are integers, so adding usage and removing it again is exact.
"""

import numpy as np

from policies.placement.kernels import UNLIMITED, Ints, compile_inline_kernel, compile_kernel

START, NEXT, ATTEMPTS, TENANTS, CPU, MEMORY, GPU, GPU_UNITS, WATTS, FIRST_DEVICE = range(10)
"""The columns. ATTEMPTS and TENANTS count down from 0, by 1 and by the isolation value's hash for each replica."""
MAX_DEVICE_COLUMNS = 8
COLUMN_COUNT = FIRST_DEVICE + MAX_DEVICE_COLUMNS
NO_TIME = -UNLIMITED
MAX_SEARCH_STEPS = 2_000


class CapacityProfiles:
    """Profiles are numbered from 1. Row 0 of the table heads the list of unused rows, and counts them in START."""

    def __init__(self) -> None:
        self._rows: Ints = np.zeros((1, COLUMN_COUNT), np.int64)
        self._heads: Ints = np.zeros(64, np.int64)
        self._profile_count = 1

    def create_profile(self, capacity: Ints) -> int:
        """Return the index of a new profile that has `capacity` free at all times."""
        self._reserve_rows(1)
        if self._profile_count == len(self._heads):
            self._heads = np.tile(self._heads, 2)
        row = self._heads[self._profile_count] = _allocate_row(self._rows)
        self._rows[row] = capacity
        self._rows[row, : TENANTS + 1] = NO_TIME, 0, 0, 0
        self._profile_count += 1
        return self._profile_count - 1

    def add_usage(self, shares: Ints, amounts: Ints, now: int, start: int, end: int, sign: int = 1) -> None:
        """Subtract `sign` times `amounts` from `start` to `end`. Each row of `shares` is a profile and its replicas."""
        self._reserve_rows(2 * len(shares))
        _add_usage(self._rows, self._heads, shares, amounts, now, start, end, sign)

    def find_shortfall(
        self, profile: int, amounts: Ints, replicas: int, start: int, end: int, on_node: bool
    ) -> tuple[int, int]:
        """Return the first interval between `start` and `end` in which `replicas` do not fit, or (NO_TIME, NO_TIME)."""
        return _find_shortfall(self._rows, self._heads[profile], amounts, replicas, start, end, on_node)

    def count_replicas(self, profiles: Ints, amounts: Ints, replicas: int, start: int, end: int) -> Ints:
        """Return how many of `replicas` fit in each of the node `profiles` from `start` to `end`."""
        return _count_on_nodes(self._rows, self._heads[profiles], amounts, replicas, start, end)

    def find_latest_start(
        self, nodes: Ints, shared: Ints, regions: Ints, amounts: Ints, replicas: int, window: tuple[int, int, int]
    ) -> tuple[int, Ints]:
        """Return the latest start at which all `replicas` fit in one region, or NO_TIME, and each node's replica count.

        The rows of `nodes` are each node's profile, region and maximum replica count. `shared` lists the profiles that
        every replica uses, and `regions` each region's power profile or 0. `window` is the earliest start, the latest
        start and the duration.
        """
        counts = np.zeros(nodes.shape[1], np.int64)
        start = _find_latest_start(self._rows, self._heads, nodes, shared, regions, amounts, replicas, *window, counts)
        return start, counts

    def _reserve_rows(self, count: int) -> None:
        if self._rows.item(0, START) < count:
            size = len(self._rows)
            added = np.zeros((size + count, COLUMN_COUNT), np.int64)
            added[:, NEXT] = np.arange(size + 1, size + len(added) + 1)
            added[-1, NEXT], self._rows[0, NEXT] = self._rows[0, NEXT], size
            self._rows[0, START] += len(added)
            self._rows = np.concatenate([self._rows, added])


@compile_inline_kernel
def _allocate_row(rows: Ints) -> int:
    row = rows[0, NEXT]
    rows[0, NEXT] = rows[row, NEXT]
    rows[0, START] -= 1
    return int(row)


@compile_inline_kernel
def _free_row(rows: Ints, row: int) -> None:
    rows[row, NEXT], rows[0, NEXT] = rows[0, NEXT], row
    rows[0, START] += 1


@compile_inline_kernel
def _split_row(rows: Ints, row: int, time: int) -> None:
    """Insert a copy of `row` that starts at `time`, unless the next row starts at or before `time`."""
    next_row = rows[row, NEXT]
    if time < UNLIMITED and rows[row, START] < time and (not next_row or time < rows[next_row, START]):
        copy = _allocate_row(rows)
        for column in range(COLUMN_COUNT):
            rows[copy, column] = rows[row, column]
        rows[copy, START], rows[row, NEXT] = time, copy


@compile_inline_kernel
def _merge_with_next(rows: Ints, row: int) -> None:
    next_row = rows[row, NEXT]
    if next_row:
        for column in range(ATTEMPTS, COLUMN_COUNT):
            if rows[row, column] != rows[next_row, column]:
                return
        rows[row, NEXT] = rows[next_row, NEXT]
        _free_row(rows, next_row)


@compile_inline_kernel
def _add_usage(rows: Ints, heads: Ints, shares: Ints, amounts: Ints, now: int, start: int, end: int, sign: int) -> None:
    for index in range(len(shares)):
        profile, count = shares[index, 0], sign * shares[index, 1]
        row = heads[profile]
        while rows[row, NEXT] and rows[rows[row, NEXT], START] <= now:  # drop rows that ended by `now`
            heads[profile] = rows[row, NEXT]
            _free_row(rows, row)
            row = heads[profile]
        rows[row, START] = NO_TIME
        if end <= max(start, now):
            continue
        previous_row = 0
        if start > now:
            while rows[row, NEXT] and rows[rows[row, NEXT], START] < start:
                row = rows[row, NEXT]
            _split_row(rows, row, start)
            previous_row, row = row, rows[row, NEXT]
        last_row = row
        while row and rows[row, START] < end:
            _split_row(rows, row, end)
            for column in range(ATTEMPTS, COLUMN_COUNT):
                rows[row, column] -= count * amounts[column]
            last_row, row = row, rows[row, NEXT]
        _merge_with_next(rows, last_row)
        if previous_row:
            _merge_with_next(rows, previous_row)


@compile_inline_kernel
def _count_in_row(rows: Ints, row: int, amounts: Ints, replicas: int, on_node: bool) -> int:
    if on_node and rows[row, TENANTS] != rows[row, ATTEMPTS] * amounts[TENANTS]:
        return 0
    for column in range(CPU, COLUMN_COUNT):
        if amounts[column] and rows[row, column] // replicas < amounts[column]:
            replicas = rows[row, column] // amounts[column]
            if replicas <= 0:
                return 0
    return replicas


@compile_inline_kernel
def _count_in_window(
    rows: Ints, row: int, amounts: Ints, replicas: int, start: int, end: int, on_node: bool
) -> tuple[int, int]:
    """Return how many of `replicas` fit from `start` to `end`, and the start of the first row that allows no more."""
    limit_start = NO_TIME
    while row and replicas and rows[row, START] < end:
        next_row = rows[row, NEXT]
        if not next_row or rows[next_row, START] > start:
            count = _count_in_row(rows, row, amounts, replicas, on_node)
            if count < replicas:
                replicas, limit_start = count, rows[row, START]
        row = next_row
    return replicas, limit_start


@compile_inline_kernel
def _find_shortfall(
    rows: Ints, row: int, amounts: Ints, replicas: int, start: int, end: int, on_node: bool
) -> tuple[int, int]:
    while row and start < end and rows[row, START] < end:
        next_row = rows[row, NEXT]
        row_end = rows[next_row, START] if next_row else UNLIMITED
        if row_end > start and _count_in_row(rows, row, amounts, replicas, on_node) < replicas:
            return max(rows[row, START], start), min(row_end, end)
        row = next_row
    return NO_TIME, NO_TIME


@compile_kernel
def _count_on_nodes(rows: Ints, heads: Ints, amounts: Ints, replicas: int, start: int, end: int) -> Ints:
    counts = np.empty(len(heads), np.int64)
    for node in range(len(heads)):
        counts[node] = _count_in_window(rows, heads[node], amounts, replicas, start, end, True)[0]
    return counts


@compile_kernel
def _find_latest_start(
    rows: Ints,
    heads: Ints,
    nodes: Ints,
    shared: Ints,
    regions: Ints,
    amounts: Ints,
    replicas: int,
    earliest: int,
    start: int,
    duration: int,
    counts: Ints,
) -> int:
    """Return the latest feasible start time, or NO_TIME, by searching backwards from `start` to `earliest`.

    Each step skips to the latest time at which some profile fits more replicas.
    """
    totals, retry_times = np.empty(len(regions), np.int64), np.full(len(counts), UNLIMITED)
    for _ in range(MAX_SEARCH_STEPS):
        if start < earliest:
            break
        end, next_start, is_blocked = min(start + duration, UNLIMITED), NO_TIME, False
        for profile in shared:
            count, limit_start = _count_in_window(rows, heads[profile], amounts, replicas, start, end, False)
            if count < replicas and not is_blocked:
                next_start, is_blocked = limit_start - duration, True
        for region in range(0 if is_blocked else len(regions)):
            totals[region] = 0
            if regions[region]:
                head = heads[regions[region]]
                count, limit_start = _count_in_window(rows, head, amounts, replicas, start, end, False)
                if count < replicas:
                    totals[region], next_start = -1, max(next_start, limit_start - duration)
        for node in range(0 if is_blocked else len(counts)):
            region, max_replicas = nodes[1, node], min(nodes[2, node], replicas)
            if not max_replicas or totals[region] < 0:
                continue
            if counts[node] or retry_times[node] >= start:
                head = heads[nodes[0, node]]
                counts[node], limit_start = _count_in_window(rows, head, amounts, max_replicas, start, end, True)
                retry_times[node] = limit_start - duration
            totals[region] += counts[node]
            next_start = max(next_start, retry_times[node])
            if totals[region] >= replicas:
                counts[node] -= totals[region] - replicas
                for other in range(len(counts)):
                    counts[other] *= other <= node and nodes[1, other] == region
                return start
        start = next_start
    return NO_TIME
