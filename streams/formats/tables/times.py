"""Parses timestamps and time ranges: ISO 8601, locale formats, Unix times and spreadsheet serial dates."""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from policies.contract.values import DAY, HOUR
from streams.formats.tables.cells import CellError
from streams.formats.tables.zones import Seconds, WallTimes

PLAIN_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::[\d.]+)?(?:Z|[+-]\d\d:\d\d)?"
DAY_MONTH_YEAR = r"^(\d{1,2})([./-]) ?(\d{1,2})[./-] ?(\d{4}|\d{2})(?!\d),?(.*)$"
OFFSET = r"\d:\d\d.*(?:[+-]\d\d(?::?\d\d)?|Z)$|T\d{4,6}(?:Z|[+-]\d{2,4})$"
ZONE_NAME = r"\d.*\s\(?(?![AP]M$)[A-Z]{2,5}\)?$"
ZONE_OFFSETS = {"UTC": "Z", "GMT": "Z", "CET": "+01:00", "CEST": "+02:00", "EET": "+02:00", "EEST": "+03:00"}
ZONE_OFFSETS |= {"EST": "-05:00", "EDT": "-04:00", "PST": "-08:00", "PDT": "-07:00", "MST": "-07:00", "MDT": "-06:00"}
ZONE_OFFSETS |= {"WET": "Z", "WEST": "+01:00", "BST": "+01:00", "AEST": "+10:00", "AEDT": "+11:00", "JST": "+09:00"}
COMPACT_TIMESTAMP = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-2]\d|3[01])(?:\d{4}|\d{6})?"  # 202401311200
SERIAL_DAYS = (25_569, 73_051)  # the years 1970 to 2099, as a spreadsheet counts them
MAX_OFFSET_HOURS = 12  # west of UTC
TIME_FORMAT_HINT = "Write times like 2027-01-31T14:05:00Z"

CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?"
_RANGE_SEPARATOR = " (?:-|to|bis) | ?[\u2013\u2014] ?"
_ZONE_SUFFIX = r" ?\(?[A-Z]{3,4}\)?|Z| ?\+\d\d:?\d\d"
_CLOCK_RANGE = (
    rf"^(?P<date>.+?[ T])(?P<start>{CLOCK})(?:{_RANGE_SEPARATOR}|-)(?P<end>{CLOCK})(?P<zone>{_ZONE_SUFFIX}|)$"
)
_FULL_RANGE = (
    rf"^(?P<start>.{{6,}}?)(?:{_RANGE_SEPARATOR}|/(?=\d{{4}}-)|(?<=:\d\d)-(?=\d+[./-]\d+[./-]))"
    r"(?P<end>(?:\d+[./-]|.*[A-Za-z]{3}.*\d{4}).*)$"
)
_AMBIGUOUS_RANGE = r"^.+[ T](\d\d?):(\d\d)(?::00)?-(\d\d?):(\d\d)$"  # the end may also be a UTC offset


def parse_numeric_times(values: Seconds) -> WallTimes:
    """Parse `values` as Unix times in s, ms, us or ns, or as spreadsheet serial dates."""
    median = float(np.nanmedian(np.abs(values))) if np.isfinite(values).any() else 0.0
    if SERIAL_DAYS[0] <= median <= SERIAL_DAYS[1] and np.nanmax(values % 1) > 0:
        return WallTimes(((values - SERIAL_DAYS[0]) * DAY).round(), np.zeros(len(values), np.bool_))
    unit = next((unit for unit in (1e9, 1e6, 1e3) if median > 1e8 * unit), 1.0)
    return WallTimes(values / unit, np.ones(len(values), np.bool_))


def to_seconds(timestamps: "pd.Series[pd.Timestamp]") -> Seconds:
    """Return `timestamps` as Unix seconds. Naive timestamps are read as UTC."""
    return np.array((pd.to_datetime(timestamps, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds(), np.float64)


def parse_ranges(cells: "pd.Series[str]", day_first: bool | None) -> tuple[WallTimes, WallTimes]:
    """Return the start and end times of `cells`. The end is NaN for a cell with a single timestamp."""
    parts, is_clock_range = _split_ranges(cells)
    has_end = parts["end"].notna().to_numpy()
    sources = pd.concat([cells, cells[has_end]], ignore_index=True)
    try:
        parsed = parse_times(pd.concat([parts["start"], parts["end"][has_end]], ignore_index=True), day_first)
    except CellError as error:
        raise CellError(sources[error.row or 0], error.problem) from None
    if (invalid := np.isnan(parsed.seconds)).any():
        raise CellError(sources[invalid].iloc[0], f"is not a time. {TIME_FORMAT_HINT}")
    starts = WallTimes(parsed.seconds[: len(cells)], parsed.is_absolute[: len(cells)])
    ends = WallTimes(np.full(len(cells), np.nan), starts.is_absolute.copy())
    ends.seconds[has_end], ends.is_absolute[has_end] = parsed.seconds[len(cells) :], parsed.is_absolute[len(cells) :]
    # 23:00-00:00 ends on the next day, whereas 02:45-02:00 ends in the repeated hour.
    is_next_day = (ends.seconds <= starts.seconds - HOUR) | (ends.seconds == starts.seconds // DAY * DAY)
    ends.seconds[is_clock_range & is_next_day] += DAY
    return starts, ends


def _split_ranges(cells: "pd.Series[str]") -> tuple[pd.DataFrame, NDArray[np.bool_]]:
    """Return `cells` split into `start` and `end` text columns, and a mask of the ends that have no date."""
    parts = pd.DataFrame({"start": cells.astype(object), "end": None})
    is_candidate = cells.str.contains(rf":.*[-/].*:| \d\d?-\d\d?$|{_RANGE_SEPARATOR}")
    text = cells[is_candidate].astype(object).str.replace(r"\s+", " ", regex=True)
    text = text.str.replace(r"(?<=\d) (\d\d?) ?[-\u2013] ?(\d\d?)$", r" \1:00 - \2:00", regex=True)  # hours only
    text = text.drop(_find_utc_offsets(text))
    clock = text.str.extract(_CLOCK_RANGE).dropna()
    full = text.drop(clock.index).str.extract(_FULL_RANGE).dropna()
    for name in ("start", "end"):
        parts.loc[clock.index, name] = clock["date"] + clock[name] + clock["zone"]
        parts.loc[full.index, name] = full[name]
    # A zone after the range applies to both times, unless it is in brackets, with which ENTSO-E marks a single time.
    has_shared_zone = full["start"].str.fullmatch(rf".*[ T]{CLOCK}") & ~full["end"].str.endswith(")")
    zones = full["end"][has_shared_zone].str.extract(f"({_ZONE_SUFFIX})$")[0].dropna()
    parts.loc[zones.index, "start"] = full["start"][zones.index] + zones
    return parts, cells.index.isin(clock.index)


def _find_utc_offsets(text: "pd.Series[str]") -> "pd.Index[int]":
    """Return the indexes of `text` whose suffix, as in `2027-01-31 00:00-05:00`, is a UTC offset.

    A range end differs from an offset in that it advances with its start.
    """
    fields = text.str.extract(_AMBIGUOUS_RANGE).dropna().astype(int)
    if fields.empty:
        return fields.index
    starts, ends = ((fields[index] * 60 + fields[index + 1]).to_numpy() % 1440 for index in (0, 2))
    lengths = (ends - starts) % 1440
    is_short, distinct_end_count = lengths <= 60, len(set(ends))
    if (fields[2] > MAX_OFFSET_HOURS).any():
        return fields.index[:0]
    if distinct_end_count == 1:
        if is_short.all() and not text[fields.index].str.contains(r"\dT|:\d\d:").any():
            problem = "may be a time range or a time with a UTC offset. Put spaces around the dash, or write seconds"
            raise CellError(text[fields.index[0]], problem)
        return fields.index
    is_range = is_short | (lengths == np.bincount(lengths).argmax()) | (ends == np.roll(starts, -1))
    # One zone has at most two offsets, so two distinct ends need stronger evidence than more do.
    has_ranges = is_range.all() if distinct_end_count == 2 else is_range.mean() > 0.5
    return fields.index[:0] if has_ranges and len(set(starts)) > 1 else fields.index


def _parse_by_offset(text: "pd.Series[str]", time_format: str) -> WallTimes:
    """Parse `text` with `time_format`, separately for cells with and without a UTC offset.

    In one call, pandas 2 would apply the previous cell's offset to a naive timestamp.
    """
    times = WallTimes(np.full(len(text), np.nan), text.str.contains(OFFSET).to_numpy(bool))
    for mask in (times.is_absolute, ~times.is_absolute):
        with warnings.catch_warnings(action="ignore"):
            times.seconds[mask] = to_seconds(pd.to_datetime(text[mask], format=time_format, utc=True, errors="coerce"))
    return times


def parse_times(cells: "pd.Series[str]", day_first: bool | None) -> WallTimes:
    """Parse `cells` as timestamps, with NaN for an invalid one. Raises CellError for an ambiguous one."""
    cells = cells.astype("string[pyarrow]").reset_index(drop=True)
    if cells.str.fullmatch(PLAIN_ISO).all():  # the usual case, without the slow rewriting below
        times = _parse_by_offset(cells, "ISO8601")
        if not np.isnan(times.seconds).any():
            return times
    text = cells.astype(object).str.replace(r"\s+", " ", regex=True).str.replace(r"(:\d\d),(\d+)", r"\1.\2", regex=True)
    text = text.str.replace(r" ?(?:UTC|GMT) ?(?=[+-]\d)", "", regex=True).str.replace(r"(?<=\d)z$", "Z", regex=True)
    text = text.str.replace(r"([+-]\d\d:?\d\d) \(?[A-Za-z ]+\)?$", r"\1", regex=True)
    text = text.str.replace(r"(:\d\d ?[+-])(\d)$", r"\g<1>0\2:00", regex=True)
    text = text.str.replace(rf" ?\(?\b({'|'.join(ZONE_OFFSETS)})\)?$", lambda match: ZONE_OFFSETS[match[1]], regex=True)
    _reject_cells(
        cells, text.str.contains(ZONE_NAME), "names its zone by letters that may mean several. Write an offset"
    )
    end_of_day = r"(?<=[ T])24(?=:00(?::00)?(?![:.\d]))"
    is_end_of_day = text.str.contains(end_of_day).to_numpy(bool)
    text = _normalize_date_order(cells, text.str.replace(end_of_day, "00", regex=True), day_first)
    seconds, is_absolute = _parse_by_offset(text, "ISO8601")
    # The free-form parser fills in what is missing, so it only sees text with a year or a month's name.
    has_full_date = text.str.contains(r"\d{4}\D+\d+\D+\d|[A-Za-z]{3}.*\d+\D+\d{2}|\d.[A-Za-z]{3}.*\d\d")
    is_free_form = np.isnan(seconds) & has_full_date.to_numpy(bool)
    seconds[is_free_form] = _parse_by_offset(text[is_free_form], "mixed").seconds
    return WallTimes(seconds + DAY * is_end_of_day, is_absolute)


def _reject_cells(cells: "pd.Series[str]", is_invalid: "pd.Series[bool]", problem: str) -> None:
    if is_invalid.any():
        row = int(is_invalid.idxmax())
        raise CellError(cells[row], problem, row)


def _normalize_date_order(cells: "pd.Series[str]", text: "pd.Series[str]", day_first: bool | None) -> "pd.Series[str]":
    """Return `text` with dates such as 31/01/2027 in ISO order. If `day_first` is None, it is inferred from `text`."""
    parts = text.str.extract(DAY_MONTH_YEAR).dropna()
    if parts.empty:
        return text
    first, second = parts[0].astype(int), parts[2].astype(int)
    if day_first is None:
        if (first > 12).any() or (second > 12).any():
            day_first = bool((first > 12).any())
        elif (parts[1] == ".").all() or (first == second).all():  # dotted dates start with the day
            day_first = True
        else:
            problem = "may start with the day or with the month. Say which with --day-first or --month-first"
            _reject_cells(cells, first != second, problem)
    day, month = (first, second) if day_first else (second, first)
    _reject_cells(
        cells, month > 12, f"does not start with the {'day' if day_first else 'month'}, as the other dates do"
    )
    year = parts[3].astype(int)
    year = year.where(year > 99, year + np.where(year < 69, 2000, 1900))
    rewritten = year.astype(str) + "-" + month.astype(str).str.zfill(2) + "-" + day.astype(str).str.zfill(2) + parts[4]
    text = text.copy()
    text[parts.index] = rewritten
    return text
