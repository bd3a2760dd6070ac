"""The statistics that `lowtide import` prints, computed from the events that it writes."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from policies.contract.values import format_time
from policies.errors import LowtideError
from streams.connectors.grid.feed import GridSlot
from streams.connectors.joblogs.fleet import ReplayNodeGroup
from streams.connectors.joblogs.replay import EventDict


class EventStatistics:
    def __init__(self, signals: Mapping[str, list[GridSlot]]) -> None:
        self._input_signals = signals
        self._submit_times, self._start_times, self._end_times = array("d"), array("d"), array("d")
        self._flexible_job_count = 0
        self._node_counts = Counter[tuple[float, int, int]]()
        # For each signal, the alternating starts and ends of the periods that have values.
        self._boundaries: dict[str, list[float]] = {signal: [] for signal in signals}

    def record_events(self, events: Iterable[EventDict]) -> Iterator[EventDict]:
        """Yield `events` and record their statistics. Raises LowtideError at the end if no grid slot overlaps a job."""
        for event in events:
            if event["type"] == "job.submitted":
                self._submit_times.append(event["time"])
                self._start_times.append(event["actual"]["start"])
                self._end_times.append(event["actual"]["start"] + event["actual"]["runtime"])
                self._flexible_job_count += "max_delay" in event
            elif event["type"] == "node.up":
                self._node_counts[event["cpu"], event["memory"], event["gpu"]] += 1
            else:
                boundaries = self._boundaries["carbon" if "carbon" in event else "price"]
                if boundaries and event["start"] <= boundaries[-1] + 1e-3:
                    boundaries[-1] = max(boundaries[-1], event["start"] + event["duration"])
                else:
                    boundaries += [event["start"], event["start"] + event["duration"]]
            yield event
        if self._boundaries:
            self._check_overlap(min(self._boundaries))  # carbon, if present

    def summarize(self) -> dict[str, Any]:
        """Return the import statistics. A signal covers a job if it has values for the job's entire logged run."""
        job_count = len(self._submit_times)
        coverage = {signal: self._count_covered_jobs([signal]) / job_count for signal in self._boundaries}
        signals = [signal for signal, boundaries in self._boundaries.items() if boundaries]
        return {
            "jobs": job_count,
            "first": format_time(self._submit_times[0]),
            "last": format_time(self._submit_times[-1]),
            "nodes": [str(ReplayNodeGroup(count, *size)) for size, count in self._node_counts.items()],
            "flexible_jobs": self._flexible_job_count,
            "signals": signals,
            "grid_coverage": self._count_covered_jobs(signals) / job_count if signals else 0,
            "coverage_by_signal": coverage,
        }

    def _count_covered_jobs(self, signals: list[str]) -> int:
        return sum(
            all(self._is_covered(signal, start, end) for signal in signals)
            for start, end in zip(self._start_times, self._end_times, strict=True)
        )

    def _is_covered(self, signal: str, start: float, end: float) -> bool:
        index = bisect_right(boundaries := self._boundaries[signal], start)
        return index % 2 == 1 and end <= boundaries[index]

    def _check_overlap(self, signal: str) -> None:
        boundaries = self._boundaries[signal]
        for submit_time, end_time in zip(self._submit_times, self._end_times, strict=True):
            index = bisect_right(boundaries, submit_time)
            if index % 2 or (index < len(boundaries) and boundaries[index] < end_time):
                return
        slots = self._input_signals[signal]
        first, last = slots[0].start, slots[-1].start + slots[-1].duration
        gap = ", with a gap at that time" if first < self._submit_times[0] < last else ""
        raise LowtideError(
            f"No {signal} value covers any job. The jobs run from {format_time(self._submit_times[0])} to "
            f"{format_time(max(self._end_times))}, and the grid values from {format_time(first)} to "
            f"{format_time(last)}{gap}: use values for the log's dates, or move the log with --start DATE."
        )
