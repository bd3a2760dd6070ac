"""Derives each node's bronze CPU limit and CPU headroom from its load forecast."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from policies.contract.values import MINUTE, convert_to_millis
from policies.placement import kernels as k
from policies.placement.load_forecast_summary import LoadForecastSummary
from policies.placement.node_arrays import NodeArrays
from policies.state.pool import PoolState
from policies.state.records import Job

HIGH_LOAD_THRESHOLD = 0.9
FORECAST_TTL_SECONDS = 11 * MINUTE  # two missed samples at the slowest supported step
RAMP_UP_SECONDS = MINUTE  # before a new job's load appears in the samples
MAX_SCORE_COUNT = 20_000
MIN_SCORE_COUNT = 200
DEFAULT_MARGIN_FACTOR = 4.0  # used below MIN_SCORE_COUNT
MIN_SPREAD = 0.004
PEAK_WEIGHT = 0.3  # the peak forecast includes bursts that p90 misses
OVERLOAD_BUDGET_FRACTION = 0.75  # of the `overload` setting; the rest covers day-to-day variation


class LoadMargins:
    """Calibrates an upper bound on the next load sample from the pool's past forecast errors."""

    def __init__(self) -> None:
        self.summaries: dict[str, LoadForecastSummary] = {}
        self._scores: deque[float] = deque(maxlen=MAX_SCORE_COUNT)
        self._new_score_count = 0
        self._factor = DEFAULT_MARGIN_FACTOR

    def observe_summary(self, summary: LoadForecastSummary) -> None:
        previous = self.summaries.get(summary.node)
        if previous and 0 < summary.sample_time - previous.sample_time < FORECAST_TTL_SECONDS:
            self._scores.append((summary.sample_value - previous.next_p50) / _compute_spread(previous))
            self._new_score_count += 1
        self.summaries[summary.node] = summary

    def calibrate_factor(self, overload: float) -> None:
        if len(self._scores) >= MIN_SCORE_COUNT and self._new_score_count * 50 >= len(self._scores):
            self._factor = float(np.quantile(self._scores, 1 - OVERLOAD_BUDGET_FRACTION * overload))
            self._new_score_count = 0

    def get_upper_bound(self, summary: LoadForecastSummary) -> float:
        return summary.next_p50 + max(self._factor, 0) * _compute_spread(summary)


def _compute_spread(summary: LoadForecastSummary) -> float:
    upper = (1 - PEAK_WEIGHT) * summary.next_p90 + PEAK_WEIGHT * summary.peak
    return max(upper - summary.next_p50, 0) + MIN_SPREAD


class HeadroomTracker:
    def __init__(self, state: PoolState, node_arrays: NodeArrays, margins: LoadMargins, overload: float) -> None:
        self._state, self._node_arrays, self.margins, self._overload = state, node_arrays, margins, overload
        self.nodes_to_check: dict[str, None] = {}  # nodes that may exceed their bronze limit

    def observe_summaries(self, now: float, summaries: Iterable[LoadForecastSummary]) -> None:
        latest = self.margins.summaries
        valid_summaries = [
            summary
            for summary in summaries
            if now - summary.sample_time < FORECAST_TTL_SECONDS
            and summary.issue_time >= latest.get(summary.node, summary).issue_time
            and all(map(math.isfinite, summary[1:-1]))
        ]
        for summary in valid_summaries:
            self.margins.observe_summary(summary)
        self.margins.calibrate_factor(self._overload)
        for summary in valid_summaries:
            self.apply_forecast(summary.node)

    def expire_forecasts(self, now: float) -> None:
        """Drop forecasts that are stale at `now`, so their nodes use request-based limits.

        Running jobs are not stopped.
        """
        summaries, node_arrays = self.margins.summaries, self._node_arrays
        for node in [node for node, summary in summaries.items() if now - summary.sample_time >= FORECAST_TTL_SECONDS]:
            del summaries[node]
            if (node_index := node_arrays.index.get(node)) is not None:
                node_arrays.nodes[k.BRONZE_LIMIT, node_index] = node_arrays.nodes[k.CPU_HEADROOM, node_index] = (
                    k.UNLIMITED
                )
                node_arrays.mark_freed(node_index)

    def record_start(self, job: Job) -> None:
        """Subtract the CPU request of the gold or silver `job` from its nodes' headroom until samples include it."""
        nodes, index = self._node_arrays.nodes, self._node_arrays.index
        for slot in job.slots:
            node_index = index[slot.node]
            if slot.node in self.margins.summaries:
                cpu = convert_to_millis(job.spec.cpu)
                nodes[k.BRONZE_LIMIT, node_index] -= cpu
                nodes[k.CPU_HEADROOM, node_index] -= cpu
            if nodes.item(k.BRONZE_CPU, node_index):
                self.nodes_to_check[slot.node] = None

    def get_bronze_limit(self, node: str) -> int:
        """Return the total bronze CPU allowed on `node`, in millicores."""
        column = self._node_arrays.nodes[:, self._node_arrays.index[node]]
        return int(column[k.FREE_CPU] if column[k.BRONZE_LIMIT] == k.UNLIMITED else column[k.BRONZE_LIMIT])

    def apply_forecast(self, node: str) -> None:
        """Set the bronze limit and headroom of `node`, if both the node and its forecast are known."""
        summary, node_index = self.margins.summaries.get(node), self._node_arrays.index.get(node)
        if summary is None or node_index is None:
            return
        column = self._node_arrays.nodes[:, node_index]
        unsampled_cpu = sum(
            convert_to_millis(job.spec.cpu) * sum(slot.node == summary.node for slot in job.slots)
            for job in self._state.jobs_by_node.get(summary.node, {}).values()
            if job.placement_time > summary.sample_time - RAMP_UP_SECONDS and job.spec.tier != "bronze"
        )
        column[k.BRONZE_LIMIT] = (1 - max(self.margins.get_upper_bound(summary), 0)) * column[k.CPU] - unsampled_cpu
        column[k.CPU_HEADROOM] = (HIGH_LOAD_THRESHOLD - summary.peak) * column[k.CPU] - unsampled_cpu
        self._node_arrays.mark_freed(node_index)
        if column[k.BRONZE_CPU] > max(column[k.BRONZE_LIMIT], 0):
            self.nodes_to_check[summary.node] = None
