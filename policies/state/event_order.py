"""Orders events from different producers, whose clocks may be skewed."""

from policies.contract.values import MINUTE

# An event that is older than this on arrival was delayed. Up to this age, its producer's clock may be slow instead.
MAX_CLOCK_SKEW_SECONDS = 15 * MINUTE


def get_order_time(event_time: float, previous_time: float, now: float) -> float | None:
    """Return the time to store for an event that overwrites a value set at `previous_time`; None if it is stale.

    An `event_time` after `now` indicates clock skew. Such an event applies in arrival order and does not advance the
    stored time, so it cannot block a later correction.
    """
    if previous_time > now:
        previous_time = 0.0
    if event_time > now:
        return previous_time
    return event_time if event_time >= previous_time else None
