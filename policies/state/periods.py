"""The ledger's calendar: days and months in UTC."""

from datetime import UTC, datetime
from functools import lru_cache

from policies.contract.values import DAY


@lru_cache(1024)
def format_day(day: int) -> str:
    """Return the date of `day`, which counts from the Unix epoch. Its first 7 characters are the month."""
    return datetime.fromtimestamp(day * DAY, UTC).strftime("%Y-%m-%d")


def format_date(time: float) -> str:
    return format_day(int(time // DAY))


def format_month(time: float) -> str:
    return format_day(int(time // DAY))[:7]


def get_next_day_start(time: float) -> float:
    return (time // DAY + 1) * DAY


def get_next_month_start(time: float) -> float:
    return _get_next_month_start(int(time // DAY))


@lru_cache(1024)
def _get_next_month_start(day: int) -> float:
    date = datetime.fromtimestamp(day * DAY, UTC)
    return datetime(date.year + date.month // 12, date.month % 12 + 1, 1, tzinfo=UTC).timestamp()
