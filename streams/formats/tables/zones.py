"""Detects time zones in column names, and converts local times across daylight saving transitions."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from policies.errors import LowtideError
from streams.formats.tables.cells import BRACKETED, CellError, normalize_name, separate_words

Seconds = NDArray[np.float64]

# The first match wins, so that PST/PDT and GMT/BST follow daylight saving time while PST and GMT are fixed offsets.
_HEADER_ZONES = {
    "ces?t|mes?z|central europe(?:an)?(?: time)?": "Europe/Berlin",
    "ees?t|eastern european(?: time)?": "Europe/Helsinki",
    "wes?t": "Europe/Lisbon",
    "bst|uk time": "Europe/London",
    r"p[pd]?t|pacific (?:prevailing )?time|(?<=[(\[])pacific(?=[)\]])": "America/Los_Angeles",
    r"m[pd]?t|mountain (?:prevailing )?time|(?<=[(\[])mountain(?=[)\]])": "America/Denver",
    r"c[pd]?t|central (?:prevailing )?time|(?<=[(\[])central(?=[)\]])": "America/Chicago",
    r"e[pd]?t|eastern (?:prevailing )?time|(?<=[(\[])eastern(?=[)\]])": "America/New_York",
    "aedt": "Australia/Sydney",
    "pst": "Etc/GMT+8",
    "mst": "Etc/GMT+7",
    "est": "Etc/GMT+5",
    "aest": "Etc/GMT-10",
    "jst": "Asia/Tokyo",
    "utc|gmt": "UTC",
}
_ZONE_WORDS = re.compile(
    rf"(?:utc|gmt)(?:\s*[+-][\d:]+)?$|\b(?:{'|'.join(_HEADER_ZONES)}|local)\b|"
    r"\b(?:africa|america|asia|australia|europe)/.*",
    re.IGNORECASE,
)
_UNRESOLVED_ZONE = re.compile(
    r"(?i:\blo[ck]al\b|ortszeit|\b(?:standard|daylight|summer|winter) time)|"
    r"[(\[](?:[A-Z]{1,4}T|MSK|WIB)[)\]]|[(\[][A-Z][a-z]{3,}/[A-Z]"
)
_CONTINENTS = ("Africa/", "America/", "Asia/", "Europe/")
_OFFSET_RESOLUTION_SECONDS = 900  # every zone changes its offset on a quarter hour


class WallTimes(NamedTuple):
    """Times as written. `seconds` is Unix time where `is_absolute`, and elsewhere the local time read as UTC."""

    seconds: Seconds
    is_absolute: NDArray[np.bool_]


def load_zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise LowtideError(f"{name!r} is not a time zone. Give a name such as Europe/Berlin.") from None


def find_zone(header: str) -> tzinfo | None:
    """Return the zone that `header` names, as in `MTU (CET/CEST)`, `time_utc` or `Time [Europe/Oslo]`, or None."""
    match = re.search(r"etc/gmt[+-]\d+|[a-z]{2,}(?:/[a-z_-]+)+", header, re.IGNORECASE)
    if match and (name := _get_zone_names().get(match[0].casefold())):
        return ZoneInfo(name)
    words = separate_words(header).casefold().replace("\u2212", "-")
    if match := re.search(r"(?:utc|gmt|[(\[])\s*([+-])(\d\d?)(?::?(\d\d))?\b", words):
        with suppress(ValueError):
            return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))
    for pattern, name in _HEADER_ZONES.items():
        if re.search(rf"\b(?:{pattern})\b", words):
            return ZoneInfo(name)
    for content in BRACKETED.findall(words):
        if name := _get_zone_names().get(content.removesuffix(" time").replace(" ", "_")):
            return ZoneInfo(name)
    return UTC if words.endswith("utc") else None


@cache
def _get_zone_names() -> dict[str, str]:
    """Return the IANA zone names, keyed by lower-case name and by city."""
    names = sorted(name for name in available_timezones() if "/" in name)
    cities = {name.rpartition("/")[2]: name for name in names if name.startswith(_CONTINENTS)}
    return {key.casefold(): name for key, name in (cities | dict(zip(names, names, strict=True))).items()}


def has_unresolved_zone(header: str) -> bool:
    """Return whether `header` indicates a non-UTC zone without identifying it, as `Time (local)` does."""
    return bool(_UNRESOLVED_ZONE.search(separate_words(header)))


def get_base_name(header: str) -> str:
    """Return `header` normalized, without brackets and zone: `Delivery Start (CET)` becomes `deliverystart`."""
    return normalize_name(_ZONE_WORDS.sub("", BRACKETED.sub("", separate_words(header)).strip()))


def localize_starts(
    times: WallTimes, zone: tzinfo, series_codes: NDArray[np.intp] | None, is_optional: NDArray[np.bool_] | bool
) -> Seconds:
    """Convert `times` in `zone` to Unix seconds.

    An ambiguous time is resolved by the row order within its series in `series_codes`. A nonexistent time raises
    CellError, or becomes NaN where `is_optional`.
    """
    first, second = _apply_offsets(times, zone)
    first[(first > second) & is_optional] = np.nan
    if (is_nonexistent := first > second).any():
        raise CellError(None, f"does not exist in {zone}, where clocks go forward then", int(is_nonexistent.argmax()))
    codes = np.zeros(len(first), np.intp) if series_codes is None else series_codes
    if not len(repeated := np.flatnonzero(first < second)):
        return first
    steps = pd.Series(times.seconds).groupby(codes).diff()
    is_descending = (steps < 0).sum() > (steps > 0).sum()
    repeated = repeated[::-1] if is_descending else repeated
    for _, group in pd.Series(repeated).groupby([codes[repeated], times.seconds[repeated] // 86400]):
        rows = group.to_numpy()
        local = pd.Series(times.seconds[rows])
        if (steps_back := local.diff() <= 0).sum() == 1:
            is_second = steps_back.cummax()
        elif (local.value_counts() == 2).all():  # sorted by local time
            is_second = local.duplicated()
        else:
            problem = f"occurs twice in {zone}, and the row order does not show which is meant. Write its offset"
            raise CellError(None, problem, int(rows[0]))
        first[rows] = np.where(is_second, second[rows], first[rows])
    return first


def localize_ends(times: WallTimes, zone: tzinfo, starts: Seconds) -> Seconds:
    """Convert the end `times` to Unix seconds. An ambiguous end is its first occurrence after its item in `starts`."""
    first, second = _apply_offsets(times, zone)
    return np.where(first > starts, first, second)


def _apply_offsets(times: WallTimes, zone: tzinfo) -> tuple[Seconds, Seconds]:
    """Return `times` as Unix seconds for fold 0 and fold 1 of `zone`. The two differ only during a transition."""
    is_local = ~times.is_absolute & (np.abs(times.seconds) < 1e10)
    codes, quarters = pd.factorize(times.seconds[is_local] // _OFFSET_RESOLUTION_SECONDS)
    timestamps = [datetime.fromtimestamp(quarter * _OFFSET_RESOLUTION_SECONDS, UTC) for quarter in quarters]
    results = times.seconds.copy(), times.seconds.copy()
    for fold, result in enumerate(results):
        offsets = [time.timestamp() - time.replace(tzinfo=zone, fold=fold).timestamp() for time in timestamps]
        result[is_local] -= np.array(offsets)[codes]
    return results
