"""Compiled loops over nodes. CPU, GPU and scores are in thousandths, and memory is in bytes.

The kernels share one file because numba's cache detects changes only in the file of the called function.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
F = TypeVar("F", bound=Callable[..., Any])

# Rows of the node table, which has a column per node. BACKFILL_* is the capacity that a reservation leaves to jobs that
# run past its start.
(
    SCHEDULABLE, CLAIMS, REGION, MODEL, CPU, GPUS, GPU_MEMORY, FREE_CPU, FREE_MEMORY, FREE_GPU, LARGEST_GPU,
    ATTEMPTS, TENANT, BRONZE_CPU, BRONZE_LIMIT, CPU_HEADROOM, BACKFILL_CPU, BACKFILL_MEMORY, BACKFILL_GPU, NODE_ROWS,
) = range(20)  # fmt: skip
# Rows of the score table. WASTE is a cache, and NaN invalidates it. The BLOCK_* rows have a column for each block of
# nodes: lower bounds on the cost of a request without and with a GPU, and the largest free amounts. NaN in BLOCK_COST
# invalidates them.
WASTE, BIAS, BLOCK_COST, BLOCK_GPU_COST, BLOCK_CPU, BLOCK_MEMORY, BLOCK_GPU, SCORE_ROWS = range(8)
BLOCK_SIZE = 16
# Indexes of the request vector, which describes one replica.
REQUEST_CPU, REQUEST_MEMORY, REQUEST_GPU, REQUEST_GPU_MEMORY, REQUEST_TENANT, REQUEST_BRONZE = range(6)
# Columns of the run table, which has a row for each placed replica. Row 0 heads the list of unused rows.
RUN_NODE, RUN_CPU, RUN_BRONZE_CPU, RUN_MEMORY, RUN_SHARE, RUN_DEVICES, RUN_END, RUN_NEXT, RUN_COLUMNS = range(9)

MILLIS_PER_GPU = 1000
# The device table and RUN_SHARE count in 2**-40 of a thousandth, which resolves single bytes of a GPU's memory.
SHARE_BITS = 40
FULL_DEVICE = MILLIS_PER_GPU << SHARE_BITS
UNLIMITED = 2**62
TABLE_STEPS = 64  # resolution of the stranded-GPU table over the largest node's CPU and memory
WHOLE_NODE_BONUS = 50.0
GPU_TIGHTNESS = 0.0003
DEVICE_TIGHTNESS = 0.005
CPU_TIGHTNESS = 0.5
HIGH_LOAD_PENALTY = 2000.0
SPREAD_PENALTY = 1e6
INLINE_OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False, "no_cfunc_wrapper": True}


def compile_kernel(function: F) -> F:
    return cast(F, numba.njit(cache=True, error_model="numpy", no_cfunc_wrapper=True)(function))


def compile_inline_kernel(function: F) -> F:
    """Compile `function` inline and without reference counting. It must not allocate arrays."""
    return cast(F, numba.njit(cache=True, **INLINE_OPTIONS)(function))


def compile_helper(function: F) -> F:
    """Like `compile_inline_kernel`, for a `function` that only kernels call. It compiles faster without a wrapper."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **INLINE_OPTIONS)(function))


@compile_helper
def _get_gpu_millis(nodes: Ints, request: Ints, node: int) -> int:
    if request[REQUEST_GPU_MEMORY]:
        return int(np.ceil(MILLIS_PER_GPU * request[REQUEST_GPU_MEMORY] / max(nodes[GPU_MEMORY, node], 1) - 1e-9))
    return int(request[REQUEST_GPU])


@compile_helper
def _get_device_share(nodes: Ints, request: Ints, node: int) -> int:
    """Return the share of each device that `request` uses on `node`. Memory shares round down to allow exact fits."""
    if not request[REQUEST_GPU_MEMORY]:
        return int(min(request[REQUEST_GPU], MILLIS_PER_GPU) << SHARE_BITS)
    if request[REQUEST_GPU_MEMORY] >= nodes[GPU_MEMORY, node]:
        return FULL_DEVICE
    return max(int(FULL_DEVICE * (request[REQUEST_GPU_MEMORY] / nodes[GPU_MEMORY, node])) - 1, 1)


@compile_helper
def _get_free_bronze_cpu(nodes: Ints, node: int) -> int:
    limit = nodes[FREE_CPU, node] if nodes[BRONZE_LIMIT, node] == UNLIMITED else nodes[BRONZE_LIMIT, node]
    return int(limit - nodes[BRONZE_CPU, node])


@compile_helper
def _count_fits(free: int, requested: int) -> int:
    return max(free, 0) // requested if requested else UNLIMITED


@compile_helper
def _count_gpu_replicas(devices: Ints, node: int, gpu: int, share: int) -> int:
    count = 0
    for device in range(devices.shape[1]):
        count += max(devices[node, device], 0) // share
    return count // max(gpu // MILLIS_PER_GPU, 1)


@compile_helper
def _is_node_available(nodes: Ints, request: Ints, node: int) -> bool:
    has_other_tenant = nodes[ATTEMPTS, node] > 0 and nodes[TENANT, node] != request[REQUEST_TENANT]
    return bool(nodes[SCHEDULABLE, node] and not nodes[CLAIMS, node] and not has_other_tenant)


@compile_inline_kernel
def count_node_replicas(nodes: Ints, devices: Ints, request: Ints, overlaps_reservation: bool, node: int) -> int:
    """Return how many replicas fit on `node`, within its backfill capacity if `overlaps_reservation`."""
    if not _is_node_available(nodes, request, node):
        return 0
    cpu = _get_free_bronze_cpu(nodes, node) if request[REQUEST_BRONZE] else nodes[FREE_CPU, node]
    gpu = _get_gpu_millis(nodes, request, node)
    count = min(
        _count_fits(cpu, request[REQUEST_CPU]), _count_fits(nodes[FREE_MEMORY, node], request[REQUEST_MEMORY]), 10**6
    )
    if count and gpu:
        count = min(count, _count_gpu_replicas(devices, node, gpu, _get_device_share(nodes, request, node)))
    if count and overlaps_reservation and nodes[BACKFILL_CPU, node] != UNLIMITED:
        cpu_count = (
            UNLIMITED if request[REQUEST_BRONZE] else _count_fits(nodes[BACKFILL_CPU, node], request[REQUEST_CPU])
        )
        count = min(
            count,
            cpu_count,
            _count_fits(nodes[BACKFILL_MEMORY, node], request[REQUEST_MEMORY]),
            _count_fits(nodes[BACKFILL_GPU, node], gpu),
        )
    return count


@compile_kernel
def count_replicas(nodes: Ints, devices: Ints, replica_limits: Ints, request: Ints, overlaps_reservation: bool) -> Ints:
    counts = np.zeros(len(replica_limits), np.int64)
    for node in range(len(replica_limits)):
        if replica_limits[node] and nodes[LARGEST_GPU, node] >= request[REQUEST_GPU]:
            counts[node] = min(
                replica_limits[node], count_node_replicas(nodes, devices, request, overlaps_reservation, node)
            )
    return counts


@compile_inline_kernel
def find_largest_free(nodes: Ints, replica_limits: Ints, bronze: bool) -> tuple[int, int, int]:
    """Return the maximum free CPU, memory and GPU over the schedulable nodes with nonzero `replica_limits`."""
    cpu = memory = gpu = 0
    for node in range(len(replica_limits)):
        if replica_limits[node] and nodes[SCHEDULABLE, node]:
            cpu = max(cpu, _get_free_bronze_cpu(nodes, node) if bronze else nodes[FREE_CPU, node])
            memory, gpu = max(memory, nodes[FREE_MEMORY, node]), max(gpu, nodes[LARGEST_GPU, node])
    return cpu, memory, gpu


@compile_inline_kernel
def refresh_gpu_totals(nodes: Ints, devices: Ints, node: int) -> None:
    free = idle_count = largest = 0
    for device in range(nodes[GPUS, node]):
        device_free = max(devices[node, device], 0) >> SHARE_BITS
        free = free + device_free
        idle_count = idle_count + (device_free == MILLIS_PER_GPU)
        largest = max(largest, device_free)
    nodes[FREE_GPU, node], nodes[LARGEST_GPU, node] = free, max(idle_count * MILLIS_PER_GPU, largest)


@compile_helper
def _charge_replica(nodes: Ints, scores: Floats, devices: Ints, runs: Ints, row: int, sign: int) -> None:
    node = runs[row, RUN_NODE]
    nodes[FREE_CPU, node] -= sign * runs[row, RUN_CPU]
    nodes[BRONZE_CPU, node] += sign * runs[row, RUN_BRONZE_CPU]
    nodes[FREE_MEMORY, node] -= sign * runs[row, RUN_MEMORY]
    nodes[ATTEMPTS, node] += sign
    scores[WASTE, node] = scores[BLOCK_COST, node // BLOCK_SIZE] = np.nan
    if runs[row, RUN_DEVICES]:
        for device in range(devices.shape[1]):
            devices[node, device] -= sign * runs[row, RUN_SHARE] * (runs[row, RUN_DEVICES] >> device & 1)
        refresh_gpu_totals(nodes, devices, node)


@compile_inline_kernel
def charge_attempt(nodes: Ints, scores: Floats, devices: Ints, runs: Ints, row: int, sign: int) -> None:
    """Allocate (`sign` 1) or free (-1) the resources of the attempt whose first replica is in `row`."""
    while row:
        _charge_replica(nodes, scores, devices, runs, row, sign)
        row = runs[row, RUN_NEXT]


@compile_kernel
def count_replicas_without(
    nodes: Ints, scores: Floats, devices: Ints, runs: Ints, rows: Ints, replica_limits: Ints, request: Ints
) -> Ints:
    """Return `count_replicas` on a copy of the tables from which the attempts that start at `rows` are removed."""
    nodes, scores, devices = nodes.copy(), scores.copy(), devices.copy()
    for row in rows:
        charge_attempt(nodes, scores, devices, runs, row, -1)
    return count_replicas(nodes, devices, replica_limits, request, False)


@compile_inline_kernel
def allocate_replica(
    nodes: Ints, scores: Floats, devices: Ints, runs: Ints, request: Ints, node: int, device_mask: int, end: int,
    next_row: int,
) -> int:  # fmt: skip
    """Allocate one replica on `node`, link it before `next_row`, and return its row in `runs`."""
    row = runs[0, RUN_NEXT]
    runs[0, RUN_NEXT] = runs[row, RUN_NEXT]
    runs[row, RUN_NODE] = node
    runs[row, RUN_DEVICES] = device_mask
    runs[row, RUN_END] = end
    runs[row, RUN_NEXT] = next_row
    runs[row, RUN_BRONZE_CPU] = request[REQUEST_CPU] * request[REQUEST_BRONZE]
    runs[row, RUN_CPU] = request[REQUEST_CPU] - runs[row, RUN_BRONZE_CPU]
    runs[row, RUN_MEMORY], runs[row, RUN_SHARE] = request[REQUEST_MEMORY], _get_device_share(nodes, request, node)
    nodes[TENANT, node] = request[REQUEST_TENANT]
    _charge_replica(nodes, scores, devices, runs, row, 1)
    return int(row)


@compile_inline_kernel
def release_attempt(nodes: Ints, scores: Floats, devices: Ints, runs: Ints, row: int) -> None:
    while row:
        _charge_replica(nodes, scores, devices, runs, row, -1)
        next_row = runs[row, RUN_NEXT]
        runs[row, RUN_NODE], runs[row, RUN_NEXT], runs[0, RUN_NEXT] = -1, runs[0, RUN_NEXT], row
        row = next_row


@compile_helper
def _interpolate_stranded_gpu(
    stranded_gpu: Floats, device_waste: Floats, cpu: float, memory: float, usable: float
) -> float:
    """Interpolate `stranded_gpu`. `cpu` and `memory` are in table steps, and `usable` is in thousandths of a GPU."""
    gpus = min(usable / (MILLIS_PER_GPU - device_waste[MILLIS_PER_GPU] + 1e-6), stranded_gpu.shape[2] - 1.001)
    cpu = min(max(cpu, 0.0), TABLE_STEPS)
    cpu_step, memory_step, gpu_step = int(cpu), int(min(max(memory, 0.0), TABLE_STEPS)), int(gpus)
    lower = stranded_gpu[cpu_step, memory_step, gpu_step] + (cpu - cpu_step) * (
        stranded_gpu[cpu_step + 1, memory_step, gpu_step] - stranded_gpu[cpu_step, memory_step, gpu_step]
    )
    upper = stranded_gpu[cpu_step, memory_step, gpu_step + 1] + (cpu - cpu_step) * (
        stranded_gpu[cpu_step + 1, memory_step, gpu_step + 1] - stranded_gpu[cpu_step, memory_step, gpu_step + 1]
    )
    return float(lower + (gpus - gpu_step) * (upper - lower))


@compile_helper
def _sum_device_waste(nodes: Ints, devices: Ints, device_waste: Floats, node: int) -> float:
    total_waste = 0.0
    for device in range(nodes[GPUS, node]):
        total_waste += device_waste[max(devices[node, device], 0) >> SHARE_BITS]
    return total_waste


@compile_helper
def _refresh_waste(
    nodes: Ints, scores: Floats, devices: Ints, device_waste: Floats, stranded_gpu: Floats, table_scale: Floats,
    node: int,
) -> None:  # fmt: skip
    if np.isnan(scores[WASTE, node]):
        total_waste = _sum_device_waste(nodes, devices, device_waste, node)
        cpu, memory = nodes[FREE_CPU, node] * table_scale[0], nodes[FREE_MEMORY, node] * table_scale[1]
        scores[WASTE, node] = total_waste + _interpolate_stranded_gpu(
            stranded_gpu, device_waste, cpu, memory, nodes[FREE_GPU, node] - total_waste
        )


@compile_helper
def _get_split_penalty(nodes: Ints, stranded_gpu: Floats, node: int) -> float:
    """Return the cost of using a GPU of `node`, if it is one of the largest nodes and all of its GPUs are idle."""
    gpu_count = nodes[GPUS, node]
    return WHOLE_NODE_BONUS * bool(
        nodes[FREE_GPU, node] == MILLIS_PER_GPU * gpu_count and gpu_count == stranded_gpu.shape[2] - 2
    )


@compile_helper
def _compute_added_waste(
    nodes: Ints, scores: Floats, devices: Ints, device_waste: Floats, stranded_gpu: Floats, table_scale: Floats,
    request: Ints, node: int,
) -> tuple[float, int]:  # fmt: skip
    """Return the increase in expected unusable GPU if `request` is placed on `node`, and the best device or -1."""
    _refresh_waste(nodes, scores, devices, device_waste, stranded_gpu, table_scale, node)
    total_waste = _sum_device_waste(nodes, devices, device_waste, node)
    free, gpu = nodes[FREE_GPU, node], _get_gpu_millis(nodes, request, node)
    cpu, memory = nodes[FREE_CPU, node] * table_scale[0], nodes[FREE_MEMORY, node] * table_scale[1]
    cpu = cpu - request[REQUEST_CPU] * (1 - request[REQUEST_BRONZE]) * table_scale[0]
    memory = memory - request[REQUEST_MEMORY] * table_scale[1]
    best_waste, best_device, last_share = np.inf, -1, -1
    share = _get_device_share(nodes, request, node)
    if share == 0 or share == FULL_DEVICE:
        total_waste -= gpu // MILLIS_PER_GPU * device_waste[MILLIS_PER_GPU]
        best_waste = total_waste + _interpolate_stranded_gpu(
            stranded_gpu, device_waste, cpu, memory, free - gpu - total_waste
        )
    else:
        for device in range(nodes[GPUS, node]):
            if devices[node, device] >= share and devices[node, device] != last_share:
                last_share = devices[node, device]
                device_free, remaining = last_share >> SHARE_BITS, (last_share - share) >> SHARE_BITS
                new_waste = total_waste - device_waste[device_free] + device_waste[remaining]
                usable = free - (device_free - remaining) - new_waste
                new_waste += (
                    _interpolate_stranded_gpu(stranded_gpu, device_waste, cpu, memory, usable)
                    + DEVICE_TIGHTNESS * device_free
                )
                if new_waste < best_waste:
                    best_waste, best_device = new_waste, device
    split_penalty = _get_split_penalty(nodes, stranded_gpu, node) if gpu else 0.0
    return best_waste - scores[WASTE, node] + split_penalty, best_device


@compile_helper
def _compute_fit_cost(nodes: Ints, prices: Floats, table_scale: Floats, request: Ints, node: int) -> float:
    """Return the cost of `request` on `node`.

    It is lower for less residual capacity and for GPU models in low demand, and higher for high forecast load.
    """
    cost = GPU_TIGHTNESS * nodes[FREE_GPU, node] + prices[nodes[MODEL, node]] * request[REQUEST_GPU]
    if request[REQUEST_BRONZE]:  # more headroom lowers the risk of preemption
        return float(cost - CPU_TIGHTNESS * _get_free_bronze_cpu(nodes, node) * table_scale[0] / TABLE_STEPS)
    headroom = nodes[CPU_HEADROOM, node]
    if nodes[BRONZE_CPU, node]:
        headroom = min(headroom, _get_free_bronze_cpu(nodes, node))
    if request[REQUEST_CPU] > headroom:
        cost += HIGH_LOAD_PENALTY * (0.1 + (request[REQUEST_CPU] - headroom) / max(nodes[CPU, node], 1))
    return float(cost + CPU_TIGHTNESS * nodes[FREE_CPU, node] * table_scale[0] / TABLE_STEPS)


@compile_helper
def _select_whole_devices(devices: Ints, node: int, count: int) -> int:
    device_mask = 0
    for device in range(devices.shape[1]):
        if count and devices[node, device] == FULL_DEVICE:
            device_mask, count = device_mask | 1 << device, count - 1
    return device_mask


@compile_helper
def _refresh_block(
    nodes: Ints, scores: Floats, devices: Ints, device_waste: Floats, stranded_gpu: Floats, table_scale: Floats,
    block: int, node_count: int,
) -> None:  # fmt: skip
    """Compute the BLOCK_* rows of `block`. Each bound omits only terms of `_compute_fit_cost` that are not negative."""
    min_cost = min_gpu_cost = np.inf
    cpu = memory = gpu = 0
    for node in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, node_count)):
        cpu, memory = max(cpu, nodes[FREE_CPU, node]), max(memory, nodes[FREE_MEMORY, node])
        gpu = max(gpu, nodes[LARGEST_GPU, node])
        cost = scores[BIAS, node] + (
            GPU_TIGHTNESS * nodes[FREE_GPU, node] + CPU_TIGHTNESS * nodes[FREE_CPU, node] * table_scale[0] / TABLE_STEPS
        )
        min_cost = min(min_cost, cost)
        if nodes[FREE_GPU, node]:
            _refresh_waste(nodes, scores, devices, device_waste, stranded_gpu, table_scale, node)
            min_gpu_cost = min(min_gpu_cost, cost - scores[WASTE, node] + _get_split_penalty(nodes, stranded_gpu, node))
    scores[BLOCK_COST, block], scores[BLOCK_GPU_COST, block] = min_cost, min_gpu_cost
    scores[BLOCK_CPU, block], scores[BLOCK_MEMORY, block], scores[BLOCK_GPU, block] = cpu, memory, gpu


@compile_helper
def _find_best_node(
    nodes: Ints, scores: Floats, devices: Ints, device_waste: Floats, stranded_gpu: Floats, table_scale: Floats,
    prices: Floats, replica_limits: Ints, domains: Ints, domain_counts: Ints, request: Ints, region: int,
    overlaps_reservation: bool, exclusive: bool,
) -> int:  # fmt: skip
    """Return the first node with the lowest cost for one replica, or -1 if none fits."""
    cpu = 0 if request[REQUEST_BRONZE] else request[REQUEST_CPU]
    memory = request[REQUEST_MEMORY]
    gpu = request[REQUEST_GPU]
    # The cost of these requests has no lower bound in the block table.
    needs_exact_check, is_spreading = request[REQUEST_BRONZE] or request[REQUEST_GPU_MEMORY], len(domains) > 0
    best_cost, best_node, node_count = np.inf, -1, len(replica_limits)
    for block in range((node_count + BLOCK_SIZE - 1) // BLOCK_SIZE):
        if np.isnan(scores[BLOCK_COST, block]):
            _refresh_block(nodes, scores, devices, device_waste, stranded_gpu, table_scale, block, node_count)
        if not needs_exact_check and scores[BLOCK_GPU_COST if gpu else BLOCK_COST, block] >= best_cost:
            continue
        if (
            scores[BLOCK_CPU, block] < cpu
            or scores[BLOCK_MEMORY, block] < float(memory)
            or scores[BLOCK_GPU, block] < gpu
        ):
            continue
        for node in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, node_count)):
            if not replica_limits[node] or nodes[LARGEST_GPU, node] < gpu or (cpu and nodes[FREE_CPU, node] < cpu):
                continue
            if (memory and nodes[FREE_MEMORY, node] < memory) or (region >= 0 and nodes[REGION, node] != region):
                continue
            if not _is_node_available(nodes, request, node) or (exclusive and domain_counts[domains[node]]):
                continue
            if (
                needs_exact_check or (overlaps_reservation and nodes[BACKFILL_CPU, node] != UNLIMITED)
            ) and not count_node_replicas(nodes, devices, request, overlaps_reservation, node):
                continue
            cost = scores[BIAS, node] + _compute_fit_cost(nodes, prices, table_scale, request, node)
            if is_spreading:
                cost += SPREAD_PENALTY * domain_counts[domains[node]]
            # Pruning: only a GPU request can reduce a node's waste, and at most by its current waste.
            if nodes[FREE_GPU, node] and cost - (scores[WASTE, node] if gpu else 0.0) < best_cost:
                cost += _compute_added_waste(
                    nodes, scores, devices, device_waste, stranded_gpu, table_scale, request, node
                )[0]
            elif nodes[FREE_GPU, node]:
                continue
            if cost < best_cost:
                best_cost, best_node = cost, node
    return best_node


@compile_inline_kernel
def place_replicas(
    nodes: Ints, scores: Floats, devices: Ints, runs: Ints, device_waste: Floats, stranded_gpu: Floats,
    table_scale: Floats, prices: Floats, remaining: Ints, domains: Ints, domain_counts: Ints, request: Ints,
    replicas: int, region: int, end: int, overlaps_reservation: bool, exclusive: bool, output: Ints,
) -> tuple[int, int, int]:  # fmt: skip
    """Allocate all `replicas` or none. `output` receives each replica's node and device mask.

    Return the first row in `runs` (0 on failure, -1 if `runs` is too short), and the last replica's node and mask.
    `remaining` caps the replicas per node. If `domains` is not empty, replicas are spread over them: `domain_counts`
    has the replicas already in each, and `exclusive` allows at most one. With several `replicas`, both are modified.
    """
    row = 0
    for _ in range(replicas):
        row = runs[row, RUN_NEXT]
        if not row:
            return -1, 0, 0
    next_row, best_node, device_mask = 0, -1, 0
    for replica in range(replicas):
        if (
            best_node < 0
            or len(domains)
            or not remaining[best_node]
            or not count_node_replicas(nodes, devices, request, overlaps_reservation, best_node)
        ):
            best_node = _find_best_node(
                nodes, scores, devices, device_waste, stranded_gpu, table_scale, prices, remaining, domains,
                domain_counts, request, region, overlaps_reservation, exclusive,
            )  # fmt: skip
        if best_node < 0:
            release_attempt(nodes, scores, devices, runs, next_row)
            for placed in range(replica):
                charge_backfill_capacity(nodes, request, output[placed, 0], overlaps_reservation, -1)
            return 0, 0, 0
        requested = _get_gpu_millis(nodes, request, best_node)
        if 0 < _get_device_share(nodes, request, best_node) < FULL_DEVICE:
            _, device = _compute_added_waste(
                nodes, scores, devices, device_waste, stranded_gpu, table_scale, request, best_node
            )
            device_mask = 1 << device
        else:
            device_mask = _select_whole_devices(devices, best_node, requested // MILLIS_PER_GPU)
        next_row = allocate_replica(nodes, scores, devices, runs, request, best_node, device_mask, end, next_row)
        charge_backfill_capacity(nodes, request, best_node, overlaps_reservation, 1)
        output[replica, 0], output[replica, 1] = best_node, device_mask
        if replicas > 1:
            remaining[best_node] -= 1
            if len(domains):
                domain_counts[domains[best_node]] += 1
    return next_row, best_node, device_mask


@compile_inline_kernel
def charge_backfill_capacity(nodes: Ints, request: Ints, node: int, overlaps_reservation: bool, sign: int) -> None:
    """Subtract `sign` replicas from the backfill capacity of `node`, if `overlaps_reservation`."""
    if overlaps_reservation and nodes[BACKFILL_CPU, node] != UNLIMITED:
        nodes[BACKFILL_CPU, node] -= sign * request[REQUEST_CPU] * (1 - request[REQUEST_BRONZE])
        nodes[BACKFILL_MEMORY, node] -= sign * request[REQUEST_MEMORY]
        nodes[BACKFILL_GPU, node] -= sign * _get_gpu_millis(nodes, request, node)


@compile_helper
def _estimate_end_time(end: int, now: int) -> int:
    """Return `end`, or, if it is in the past, `now` plus the elapsed overrun (at least 60 seconds)."""
    return end if end > now else now + max(60, now - end)


@compile_kernel
def forecast_free_capacity(
    nodes: Ints, scores: Floats, devices: Ints, runs: Ints, replica_limits: Ints, request: Ints, replicas: int, now: int
) -> tuple[Ints, Ints, Ints]:
    """Return the times, nodes and counts at which more replicas fit, assuming that attempts end as expected."""
    first_rows, next_rows = np.zeros(len(replica_limits), np.int64), np.zeros(len(runs), np.int64)
    for row in range(1, len(runs)):  # build a linked list per node, sorted by end time
        node = runs[row, RUN_NODE]
        if node >= 0 and replica_limits[node] and runs[row, RUN_END] < UNLIMITED:
            end, previous_row, next_row = _estimate_end_time(runs[row, RUN_END], now), 0, first_rows[node]
            while next_row and _estimate_end_time(runs[next_row, RUN_END], now) < end:
                previous_row, next_row = next_row, next_rows[next_row]
            next_rows[row] = next_row
            if previous_row:
                next_rows[previous_row] = row
            else:
                first_rows[node] = row
    events, event_count = np.empty((3, len(replica_limits) + len(runs)), np.int64), 0
    for node in range(len(replica_limits)):
        target_count = min(replicas, replica_limits[node]) * nodes[SCHEDULABLE, node]
        count = 0
        time = now
        row = first_rows[node]
        while count < target_count:
            new_count = min(count_node_replicas(nodes, devices, request, False, node), target_count)
            if new_count > count:
                events[0, event_count], events[1, event_count], events[2, event_count] = time, node, new_count - count
                count, event_count = new_count, event_count + 1
            if count == target_count or not row:
                break
            _charge_replica(nodes, scores, devices, runs, row, -1)
            time, row = _estimate_end_time(runs[row, RUN_END], now), next_rows[row]
        restored_row = first_rows[node]
        while restored_row != row:
            _charge_replica(nodes, scores, devices, runs, restored_row, 1)
            restored_row = next_rows[restored_row]
    return events[0, :event_count], events[1, :event_count], events[2, :event_count]


@compile_kernel
def set_backfill_capacity(
    nodes: Ints, devices: Ints, runs: Ints, request: Ints, replica_counts: Ints, start: int, now: int
) -> None:
    """Set each reserved node's backfill capacity to its free capacity at `start` after placing its `replica_counts`."""
    future_devices = devices.copy()
    for node in range(len(replica_counts)):
        if replica_counts[node]:
            nodes[BACKFILL_CPU, node], nodes[BACKFILL_MEMORY, node] = nodes[FREE_CPU, node], nodes[FREE_MEMORY, node]
    for row in range(1, len(runs)):
        node = runs[row, RUN_NODE]
        if node >= 0 and replica_counts[node] and _estimate_end_time(runs[row, RUN_END], now) <= start:
            nodes[BACKFILL_CPU, node] += runs[row, RUN_CPU]
            nodes[BACKFILL_MEMORY, node] += runs[row, RUN_MEMORY]
            for device in range(devices.shape[1]):
                future_devices[node, device] += runs[row, RUN_SHARE] * (runs[row, RUN_DEVICES] >> device & 1)
    for node in range(len(replica_counts)):
        if not replica_counts[node]:
            continue
        if request[REQUEST_GPU] >= MILLIS_PER_GPU:
            nodes[BACKFILL_GPU, node] = MILLIS_PER_GPU * _count_gpu_replicas(
                future_devices, node, MILLIS_PER_GPU, FULL_DEVICE
            )
        else:
            nodes[BACKFILL_GPU, node] = future_devices[node].sum() >> SHARE_BITS
        charge_backfill_capacity(nodes, request, node, True, replica_counts[node])
