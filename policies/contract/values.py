"""Parsing and formatting of times, durations and quantities."""

import math
import re
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta

MINUTE, HOUR, DAY = 60, 3600, 86400
MAX_UNIX_SECONDS = 32_503_680_000  # the year 3000, so that Unix milliseconds are rejected
MAX_DURATION_SECONDS = 3650 * DAY
MIN_MEMORY_BYTES = 2**20  # a smaller amount was meant in MiB or GiB

_NUMBER = r"\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}"
_QUANTITY = re.compile(rf"((?:{_NUMBER})(?:[eE][+-]?\d{{1,2}})?)([numkMGTPE]|[KMGTPE]i)?")
_DURATION = re.compile("".join(rf"(?:({_NUMBER}){unit})?" for unit in "dhms"))
_SCALES = {
    "": Decimal(1),
    **{unit: Decimal(1000) ** power for power, unit in zip((-3, -2, -1, 1, 2, 3, 4, 5, 6), "numkMGTPE", strict=True)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}


def parse_time(text: str) -> float:
    """Return Unix seconds for `text`, which is RFC 3339 with an offset or a number. Raises ValueError."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    try:
        timestamp = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError('is not a time: write RFC 3339, such as "2027-01-05T08:00:00Z", or Unix seconds') from None
    if timestamp.tzinfo is None:
        raise ValueError('has no UTC offset: end it with "Z" or an offset such as "+01:00"')
    return timestamp.timestamp()


def parse_duration(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not text or not (match := _DURATION.fullmatch(text)):
        raise ValueError('is not a duration: write seconds, or "90s", "15m", "1h30m", "2d"')
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (DAY, HOUR, MINUTE, 1), strict=True))


def _parse_quantity(text: str, examples: str) -> Decimal:
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError(f"is not a quantity: write {examples}")
    return Decimal(match[1]) * _SCALES[match[2] or ""]


@lru_cache(1024)
def parse_cores(text: str) -> float:
    return float(_parse_quantity(text, 'cores, such as 2, 0.5 or "500m"'))


@lru_cache(1024)
def parse_bytes(text: str) -> int:
    amount = _parse_quantity(text, 'bytes, or a Kubernetes quantity such as "32Gi" or "500M"')
    if text.endswith("m") and 0 < amount < 1024:
        raise ValueError(f'means thousandths of a byte: did you mean "{text[:-1]}Mi"?')
    return math.ceil(amount)


def check_memory_unit(field: str, amount: int | None) -> None:
    """Raise ValueError if `amount` is too small to be a plausible byte count for `field`."""
    if amount and amount < MIN_MEMORY_BYTES:
        raise ValueError(
            f'`{field}` is {amount} bytes, which is below 1 MiB: did you mean "{amount}Gi" or "{amount}Mi"?'
        )


def round_up_memory(amount: int) -> int:
    """Return a measured `amount` of bytes, raised to MIN_MEMORY_BYTES unless it is 0."""
    return amount and max(amount, MIN_MEMORY_BYTES)


def convert_to_millis(amount: float) -> int:
    """Return `amount` cores or GPUs in thousandths, rounded up."""
    return math.ceil(amount * 1000 - 1e-6)


@lru_cache(256)
def format_time(time: float) -> str:
    timestamp = datetime.fromtimestamp(round(time, 3), UTC)
    return timestamp.isoformat(timespec="milliseconds" if timestamp.microsecond else "seconds").replace("+00:00", "Z")


@lru_cache(4096)
def format_duration(seconds: float) -> str:
    for unit, name in ((DAY, "days"), (HOUR, "h"), (MINUTE, "min")):
        if seconds >= (2 * unit if unit == DAY else unit):
            return f"{round(seconds / unit, 1):g} {name}"
    return f"{round(seconds):g} s"


def format_bytes(amount: float) -> str:
    for unit, name in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB")):
        if amount >= unit:
            return f"{round(amount / unit, 1):g} {name}"
    return f"{amount:.0f} B"


def _build_parsed_meta(parse: Callable[[str], Any], maximum: int, description: str) -> Meta:
    """Return metadata for a number from 0 to `maximum` that may also be a string read by `parse`."""
    return Meta(
        ge=0, le=maximum, description=description, extra={"parse": parse}, extra_json_schema={"accepts_string": True}
    )


Time = Annotated[float, _build_parsed_meta(parse_time, MAX_UNIX_SECONDS, "RFC 3339 with an offset, or Unix seconds")]
Duration = Annotated[
    float, _build_parsed_meta(parse_duration, MAX_DURATION_SECONDS, 'seconds, or "90s", "15m", "1h30m", "2d"')
]
Cores = Annotated[float, _build_parsed_meta(parse_cores, 10**8, 'cores: 2, 0.5 or "500m"')]
Bytes = Annotated[int, _build_parsed_meta(parse_bytes, 2**60, 'bytes, or a Kubernetes quantity: "32Gi", "500M"')]
Name = Annotated[str, Meta(min_length=1, max_length=512, pattern=r"^[^\x00-\x1f\x7f]*$(?!\n)")]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
