"""Splits a job's attempts into parts of constant draw, and pairs each part with its baseline."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from policies.settings.carbon import CarbonSettings
from policies.state.accounting_records import AttemptUsage
from policies.state.energy_records import PowerSegment
from policies.state.records import Job

SHIFT_TOLERANCE_SECONDS = 1e-3


class RunPart(NamedTuple):
    run: AttemptUsage
    segment: PowerSegment
    work_start: float  # earlier time is restart overhead; infinite if the attempt's work was lost
    baseline_region: str
    baseline_start: float
    transfer_cost: float
    baseline_transfer_cost: float

    @property
    def work_seconds(self) -> float:
        """The duration of the baseline."""
        return max(self.segment.end - self.work_start, 0.0)

    @property
    def is_shifted(self) -> bool:
        """Whether the baseline differs from the part in region, start or duration."""
        return (
            self.baseline_region != self.run.region
            or self.work_start > self.segment.start
            or abs(self.baseline_start - self.segment.start) > SHIFT_TOLERANCE_SECONDS
        )


def get_ready_time(job: Job) -> float:
    return (job.account and job.account.ready_time) or job.submit_time


def list_run_parts(
    job: Job, runs: tuple[AttemptUsage, ...], settings: CarbonSettings, get_period_end: Callable[[float], float]
) -> list[RunPart]:
    """Return the parts of the `runs` of `job` in order. No part extends past `get_period_end` of its start."""
    spec, parts = job.spec, []
    # Runs without a `baseline_region` keep their original baseline: an immediate start in `home`.
    home = baseline_region = previous_region = spec.home or runs[0].region
    baseline_time, shift_seconds, is_resumed = get_ready_time(job), 0.0, False
    for index, run in enumerate(runs):
        transfer_cost = baseline_transfer_cost = 0.0
        if run.baseline_region is None:
            is_resumed = index > 0 and spec.pausable
        elif not is_resumed:
            shift_seconds += run.deferred_seconds
            baseline_time = run.start - shift_seconds
            if spec.data and run.baseline_region not in (baseline_region, home):
                baseline_transfer_cost = spec.data / 1e9 * settings.get_region(baseline_region).egress_per_gb
            baseline_region = run.baseline_region
        if spec.data and run.region not in (previous_region, home):
            transfer_cost = spec.data / 1e9 * settings.get_region(previous_region).egress_per_gb
        work_start = run.start + (math.inf if run.is_wasted else settings.planner.restart if is_resumed else 0.0)
        for segment in _split_segments(run.list_segments(), get_period_end):
            part = RunPart(
                run,
                segment,
                max(work_start, segment.start),
                baseline_region,
                baseline_time,
                transfer_cost,
                baseline_transfer_cost,
            )
            parts.append(part)
            baseline_time, transfer_cost, baseline_transfer_cost = baseline_time + part.work_seconds, 0.0, 0.0
        if not run.is_wasted:
            shift_seconds = run.end - baseline_time
        previous_region, is_resumed = run.region, run.paused_by_planner
    return parts


def _split_segments(segments: tuple[PowerSegment, ...], get_period_end: Callable[[float], float]) -> list[PowerSegment]:
    pieces = []
    for segment in segments:
        while (period_end := get_period_end(segment.start)) < segment.end:
            pieces.append(structs.replace(segment, end=period_end))
            segment = structs.replace(segment, start=period_end)
        pieces.append(segment)
    return pieces
