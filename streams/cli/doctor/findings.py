"""The result type of the checks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

MAX_LISTED_NAMES = 4


class DoctorFinding(NamedTuple):
    """A check's result. Level `problem` stops Lowtide or can lose a job; `warning` is a risk that may be acceptable."""

    level: Literal["ok", "warning", "problem", "skipped"]
    what: str
    fix: str = ""


def format_names(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix
