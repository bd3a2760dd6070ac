"""Subtracts the CPU load of scheduler-placed work from each node's measured load."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forecasting.load.dimensions import BASE_CPU, Times
from forecasting.load.history import SampleStore

MAX_CHANGES = 256  # share changes retained per node, for late samples
MAX_SAVED_CHANGES = 32


class HarvestedLoad:
    """Maintains the `cpu_base` series in `history` for each node that has run harvesting work."""

    def __init__(self, history: SampleStore) -> None:
        self.history = history
        self.shares: dict[str, list[tuple[float, float]]] = {}  # (start time, share), sorted by time

    def set_share(self, node: str, time: float, share: float) -> None:
        if node not in self.shares:
            if share == 0:
                return
            cpu = self.history.nodes.get(node, {}).get("cpu")
            if cpu is not None and (base := self.history.get_or_create_row(node, BASE_CPU)) >= 0:
                self.history.copy_row(cpu, base)
        self.record_change(node, time, share)

    def record_change(self, node: str, time: float, share: float) -> None:
        changes = self.shares.setdefault(node, [])
        index = bisect_left(changes, (time,))
        replaced = index < len(changes) and changes[index][0] == time
        changes[index : index + replaced] = [(float(time), float(share))]
        del changes[:-MAX_CHANGES]

    def get_recent_changes(self, node: str, since: float) -> list[tuple[float, float]]:
        """Return the harvested share of `node` in effect at `since` and later changes, at most `MAX_SAVED_CHANGES`."""
        changes = self.shares[node]
        return changes[max(bisect_left(changes, (since,)) - 1, len(changes) - MAX_SAVED_CHANGES, 0) :]

    def backfill_base_load(self, node: str) -> None:
        """Copy `cpu` into `cpu_base` before the first harvest on `node`, since a partial restore lacks that period."""
        rows, history = self.history.nodes.get(node, {}), self.history
        if "cpu" in rows and BASE_CPU in rows:
            cpu, base = np.array([rows["cpu"]]), np.array([rows[BASE_CPU]])
            first = history.oldest[cpu]
            if (count := int(history.oldest[base][0] - first[0])) > 0:
                history.restore_bins(base, first, history.read_bins(cpu, first, min(count, history.bins.shape[1])))

    def add_base_samples(self, nodes: Sequence[str], times: Times, cpu: NDArray[Any]) -> None:
        """Append `cpu` minus the harvested share in effect just before `times` to the `cpu_base` series of `nodes`."""
        indices = [index for index, node in enumerate(nodes) if node in self.shares]
        names, shares = [nodes[index] for index in indices], []
        for node, time in zip(names, times[indices].tolist(), strict=True):
            change_count = bisect_left(self.shares[node], (time,))
            shares.append(self.shares[node][change_count - 1][1] if change_count else 0.0)
        self.history.add_samples(BASE_CPU, names, times[indices], np.maximum(cpu[indices] - np.array(shares), 0))
