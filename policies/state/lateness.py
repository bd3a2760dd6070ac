"""Computes job lateness. Shared by decisions, queries, reports and simulations.

A job is late if it ends after its `deadline`, or first starts more than `max_delay` after its submission. A job that
has not ended is late from the moment at which either limit passes. A cancelled job, or one with neither, never is.
A `max_delay` of 0 only forbids deferral, so it makes no job late.
"""

from typing import Literal, NamedTuple

from policies.contract.values import MINUTE, format_duration
from policies.state.records import Job

TOLERANCE_SECONDS = 1.0
OVERRUN_TOLERANCE = 0.01  # of the stated runtime
RESUME_ALLOWANCE_SECONDS = 10 * MINUTE  # for each resumed attempt: restoring a checkpoint is not an overrun


class Lateness(NamedTuple):
    limit: Literal["deadline", "max_delay"]
    seconds: float


def compute_lateness(job: Job, first_start_time: float, end_time: float) -> Lateness | None:
    """Return the limit that `first_start_time` or `end_time` exceeds. If both do, return the deadline."""
    if job.deadline is not None and (seconds := end_time - job.deadline) > TOLERANCE_SECONDS:
        return Lateness("deadline", seconds)
    if job.max_delay and (seconds := first_start_time - job.submit_time - job.max_delay) > TOLERANCE_SECONDS:
        return Lateness("max_delay", seconds)
    return None


def get_lateness(job: Job, now: float) -> Lateness | None:
    """Return the lateness of `job` at its end time, or at `now` if it has not ended; None if it exceeded no limit."""
    if (job.deadline is None and job.max_delay is None) or job.state == "cancelled":
        return None
    end_time = now if job.end_time is None else job.end_time
    if job.array and job.array.first_start_time is not None:
        return compute_lateness(job, job.array.first_start_time, end_time)
    runs = job.account.runs if job.account else ()
    return compute_lateness(
        job, runs[0].start if runs else job.attempt_start_time if job.attempt else end_time, end_time
    )


def get_runtime_overrun(job: Job, now: float) -> float:
    """Return the seconds by which `job` has run longer than its declared `runtime`, or 0."""
    stated_runtime = job.spec.runtime
    if not job.attempt or stated_runtime is None or isinstance(stated_runtime, str):
        return 0.0
    if job.end_time is not None and job.progress_seconds + job.end_time - job.placement_time <= stated_runtime:
        return 0.0
    end_time = now if job.attempt_end_time is None else job.attempt_end_time
    # The latest attempt of a waiting pausable job is already in `progress_seconds`.
    is_in_progress = job.spec.pausable and job.state == "waiting"
    work_seconds = job.progress_seconds + (0.0 if is_in_progress else job.get_work_seconds(end_time))
    if job.slowdown:  # a GPU power limit may have cost more time than estimated
        work_seconds -= job.slowdown.get_error_seconds(end_time)
    overrun = (
        work_seconds - stated_runtime - (RESUME_ALLOWANCE_SECONDS * (job.attempt - 1) if job.progress_seconds else 0.0)
    )
    return overrun if overrun > max(TOLERANCE_SECONDS, OVERRUN_TOLERANCE * stated_runtime) else 0.0


def describe_lateness(job: Job, now: float) -> str:
    """Return a message with the limit that `job` exceeded and any overrun of its declared `runtime`; else ""."""
    if (lateness := get_lateness(job, now)) is None:
        return ""
    duration = format_duration(lateness.seconds)
    if lateness.limit == "max_delay":
        verb = "started" if job.attempt else "has waited" if job.end_time is None else "waited"
        return f"It is late: it {verb} {duration} past its max_delay of {format_duration(job.max_delay or 0)}."
    sentence = f"It is late: it {'is' if job.end_time is None else 'ended'} {duration} past its deadline."
    return f"{sentence} {describe_runtime_overrun(job, now)}".rstrip()


def describe_runtime_overrun(job: Job, now: float) -> str:
    """Return a message with the duration by which `job` exceeded its declared `runtime`, or ""."""
    if not (overrun := get_runtime_overrun(job, now)):
        return ""
    stated_runtime = format_duration(float(job.spec.runtime or 0))
    return f"Its runtime was understated: it ran {format_duration(overrun)} longer than the stated {stated_runtime}."


def list_job_warnings(job: Job, now: float) -> list[str]:
    """Return the lateness and runtime overrun messages of `job`, without duplicates."""
    lateness, overrun = describe_lateness(job, now), describe_runtime_overrun(job, now)
    return [sentence for sentence in (lateness.removesuffix(overrun).rstrip(), overrun) if sentence]
