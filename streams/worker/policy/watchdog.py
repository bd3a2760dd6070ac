"""Interrupts a scheduling round that exceeds its CPU time limit and would otherwise block all shards."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from policies.errors import LowtideError


class RoundTimeoutError(LowtideError):
    """A scheduling round exceeded its CPU time limit."""


class _TimerInterrupt(BaseException):
    """Bypasses the scheduler's `except Exception` handlers, since an interrupted round must not be committed."""


def _raise_interrupt(*_: object) -> None:
    raise _TimerInterrupt


@contextmanager
def limit_cpu_time(cpu_seconds: float) -> Iterator[None]:
    """Raise RoundTimeoutError once the block has used `cpu_seconds` of process CPU time. Main thread only."""
    if signal.getsignal(signal.SIGVTALRM) is not _raise_interrupt:
        signal.signal(signal.SIGVTALRM, _raise_interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    try:
        yield
    except _TimerInterrupt:
        raise RoundTimeoutError(f"A scheduling round did not end within {cpu_seconds:g} s.") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
