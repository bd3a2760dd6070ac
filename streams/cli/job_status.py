"""Text for the progress and the outcome of a job, from its HTTP representation."""

import signal
from contextlib import suppress
from typing import Any

CAUSE_LABELS = {"time_limit": "out of time", "out_of_memory": "out of memory"}
SIGNAL_EXIT_OFFSET = 128


def describe_failure_cause(job: dict[str, Any]) -> str | None:
    return CAUSE_LABELS.get(job.get("cause") or "") if job["state"] == "failed" else None


def describe_array_progress(array: dict[str, int]) -> str:
    """Return text such as `150/200 finished, 10 running, 3 failed`."""
    other_counts = (f"{array[state]:,} {state}" for state in ("running", "failed", "cancelled") if array[state])
    return ", ".join([f"{array['finished']:,}/{array['count']:,} finished", *other_counts])


def describe_exit_code(exit_code: int) -> str:
    """Return `exit_code`, with the name of signal N if it is 128 + N."""
    with suppress(ValueError):
        return f"{exit_code} ({signal.Signals(exit_code - SIGNAL_EXIT_OFFSET).name})"
    return str(exit_code)
