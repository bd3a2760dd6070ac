"""Reads the limits with which a job opts in to deferral, and the marker of a begin time that Lowtide set."""

import re
from functools import lru_cache

from policies.contract.convert import convert_value
from policies.contract.events import StrictRecord
from policies.contract.values import Amount, Duration, Time
from streams.executors.slurm.jobs import SlurmJob
from streams.settings.slurm import SlurmSettings

COMMENT_PREFIX = "lowtide:"
MARKER_PREFIX = "lowtide:begin="  # compose/slurm/job_submit.lua writes it too
USER_MARKER = f"{MARKER_PREFIX}user"  # from the submit filter, for a job with `--begin`
_MARKER = re.compile(rf"{MARKER_PREFIX}(\d{{1,12}})")
_COMMENT_FIELDS = re.compile(r"(?:^|[\s,;|])lowtide:\s*((?:[^\s,;|]|,\s*)*)")


class OptIn(StrictRecord, frozen=True, kw_only=True):
    """The fields of a job's comment, with the meaning that they have in `job.submitted`."""

    max_delay: Duration | None = None
    deadline: Time | None = None
    runtime: Duration | None = None
    watts: Amount | None = None


NO_FIELDS = OptIn()


def read_opt_in(job: SlurmJob, settings: SlurmSettings) -> OptIn:
    """Return the fields in the comment of `job`, with the site's `max_delay` if they have no limit.

    Raises ValueError if the comment is invalid.
    """
    fields = _parse_comment(job.comment) if COMMENT_PREFIX in job.comment else NO_FIELDS
    if fields.max_delay is not None or fields.deadline is not None or not job.is_batch:
        return fields
    max_delay = settings.qos.get(job.qos)
    if max_delay is None and settings.partitions:
        max_delay = min(settings.partitions.get(name, 0) for name in job.partition.split(",")) or None
    return fields if max_delay is None else OptIn(max_delay=max_delay, runtime=fields.runtime, watts=fields.watts)


def read_marked_time(job: SlurmJob) -> int | None:
    """Return the begin time that the bridge or the submit filter recorded in the admin comment of `job`."""
    return int(match[1]) if (match := _MARKER.search(job.admin_comment)) else None


def has_user_begin_time(job: SlurmJob) -> bool:
    """Return whether the begin time of `job` is neither Slurm's default nor a marked one."""
    is_default = job.begin_time <= job.submit_time + 1 or job.begin_time == read_marked_time(job)
    return not is_default or USER_MARKER in job.admin_comment


@lru_cache(1024)
def _parse_comment(comment: str) -> OptIn:
    if not (match := _COMMENT_FIELDS.search(comment)):
        return NO_FIELDS
    pairs = [field.strip().partition("=") for field in match[1].rstrip(", ").split(",")]
    values: dict[str, str | float] = {key: text for key, _, text in pairs}
    if len(values) < len(pairs):
        raise ValueError("a field is repeated")
    if re.fullmatch(r"\d{1,9}(\.\d{1,9})?", str(values.get("watts"))):
        values["watts"] = float(values["watts"])
    return convert_value(values, OptIn)
