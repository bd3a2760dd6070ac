"""The base class of carbon intensity and price feeds, and their shared parsing functions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from policies.contract.values import DAY, HOUR, MAX_UNIX_SECONDS, MINUTE, parse_time
from streams.connectors.http_client import ServiceError
from streams.formats.units import Unit, UnitError, parse_unit

LOOKBACK_SECONDS = DAY
"""The period that each poll fetches again, since providers revise their estimates."""
LOOKAHEAD_SECONDS = 2 * DAY


class GridSlot(NamedTuple):
    start: float
    duration: float
    value: float
    """gCO2e/kWh, or a price per MWh."""
    currency: str | None = None


class ProviderFeed(ABC):
    """Fetches one signal for one zone. Both fetch methods raise ServiceError on failure."""

    poll_interval_seconds: float = 15 * MINUTE
    max_range_seconds: float = 30 * DAY
    kind = "average"
    notice = ""
    """A message for the operator about the data, such as its licence."""

    @abstractmethod
    async def fetch_range(self, start: float, end: float) -> list[GridSlot]:
        """Return slots that cover at least `start` to `end`, which are at most `max_range_seconds` apart."""

    async def fetch_current(self, now: float) -> list[GridSlot]:
        """Return recent and forecast slots for the time `now`.

        Of two slots with equal starts, the later item applies.
        """
        return await self.fetch_range(now - LOOKBACK_SECONDS, now + LOOKAHEAD_SECONDS)


def build_grid_event(region: str, signal: str, slot: GridSlot, kind: str, time: float) -> dict[str, Any]:
    event = {"type": "grid", "time": time, "region": region, "start": slot.start, "duration": slot.duration}
    event[signal] = slot.value
    if signal == "carbon" and kind != "average":
        event["kind"] = kind
    if slot.currency:
        event["currency"] = slot.currency
    return event


def check_zone(provider: str, requested: str, reported: str | None) -> None:
    """Raise ServiceError if the zone `reported` by `provider` is set and differs from `requested`."""
    if reported and reported.casefold() != requested.casefold():
        raise ServiceError(
            f"{provider} answered for zone {reported[:40]!r}, not {requested!r}: check the zone and your plan."
        )


def parse_response_unit(provider: str, text: str, dimension: str) -> Unit:
    try:
        return parse_unit(text, dimension)
    except UnitError as error:
        raise ServiceError(f"{provider} returned values in an unsupported unit: {error}") from None


def split_range(start: float, end: float, max_range_seconds: float) -> Iterator[tuple[float, float]]:
    while start < end:
        yield start, (start := min(start + max_range_seconds, end))


def format_timestamp(time: float, time_format: str = "%Y-%m-%dT%H:%M:%SZ") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(time_format)


def parse_timestamp(text: str) -> float:
    try:
        if 0 <= (time := parse_time(text)) <= MAX_UNIX_SECONDS:
            return time
    except (ValueError, OverflowError):
        pass
    raise ServiceError("The response contains a timestamp that is not RFC 3339 with an offset.")


def build_slots_from_starts(
    times: Sequence[float],
    values: Sequence[float | None],
    currency: str | None = None,
    max_duration_seconds: float = HOUR,
) -> list[GridSlot]:
    """Return a slot for each of `times` whose item in `values` is not None.

    A slot ends at the next start, lasts at most `max_duration_seconds`, and never spans a gap in the data.
    """
    rows = sorted(dict(zip(times, values, strict=False)).items())
    gaps = [current[0] - previous[0] for previous, current in pairwise(rows)]
    slots, step_seconds = [], min([max_duration_seconds, *gaps[:2]])
    for (start, value), gap, next_gap in zip_longest(rows, gaps, gaps[1:]):
        # A longer gap is a change of resolution only if it repeats.
        if gap is not None and (gap < step_seconds or (gap == next_gap and gap <= max_duration_seconds)):
            step_seconds = gap
        if value is not None:
            slots.append(GridSlot(start, step_seconds, value, currency))
    return slots
