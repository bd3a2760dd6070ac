"""Sends events after validating their pools and job ids with a worker.

If no worker is reachable, the events are still sent and each function returns a warning message.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from policies.contract.events import JobSubmitted
from policies.contract.parse import parse_event
from policies.contract.queries import hash_submit
from policies.errors import LowtideError
from streams.client.queries import (
    ACTIVE_STATES,
    ARRIVAL_TIMEOUT_SECONDS,
    KafkaSession,
    NoReplyError,
    check_job_ids_unique,
    format_job_ids,
)
from streams.client.sending import run_session
from streams.client.signing import sign_jobs
from streams.http.client import NotFoundError, iter_paginated_items, quote_path_segment, request_json
from streams.runtime.text import escape_control_characters
from streams.settings.kafka import KafkaSettings

GLOB_CHARACTERS = frozenset("*?[")
MAX_HTTP_LOOKUPS = 100
HTTP_CHECK_SECONDS = 5.0

JobStates = dict[str, str | None]
"""State by job id, None for an unknown job. Ids that could not be checked are absent."""


def compute_digests_by_pool(events: Sequence[dict[str, Any]]) -> dict[str, list[tuple[str, str]]]:
    """Return the job id and the digest of each submit in `events`."""
    digests_by_pool: dict[str, list[tuple[str, str]]] = {}
    for event in events:
        if event["type"] == "job.submitted" and isinstance(spec := parse_event(event, time.time()), JobSubmitted):
            digests_by_pool.setdefault(spec.pool, []).append((spec.job, hash_submit(spec)))
    return digests_by_pool


def send_submits(
    kafka: KafkaSettings, events: Sequence[dict[str, Any]], check_ids: bool, check_pools: bool
) -> str | None:
    """Sign and send `events`, and return a warning or None.

    Raises LowtideError for a submit to an unknown pool (if `check_pools`), or with a job id that is already in use.
    """
    digests_by_pool = compute_digests_by_pool(events)
    new_node_pools = {event.get("pool") for event in events if event["type"] == "node.up"}
    pools = [pool for pool in digests_by_pool if check_pools and pool not in new_node_pools]
    if not (check_ids or kafka.team):  # a team's topic also restricts queues and tiers
        digests_by_pool = {}
    signed_events = sign_jobs(events)

    async def send_checked_event(session: KafkaSession) -> str | None:
        is_sent, ended_jobs = False, list[str]()
        try:
            for pool in pools:
                await _check_pool(session, pool, ", or give --new-pool if its nodes will join later")
            for pool, digests in digests_by_pool.items():
                statuses = (await session.query_pool(pool, digests)).jobs
                check_job_ids_unique(digests, statuses)
                for (job, _), status in zip(digests, statuses, strict=True):
                    if status and not status.is_replaceable and status.state not in ACTIVE_STATES:
                        ended_jobs.append(f"{job} ({status.state})")
            await session.send_events(signed_events)
            is_sent = True
            for pool, digests in digests_by_pool.items():  # a concurrent submit may have taken an id meanwhile
                await session.confirm_submits(pool, digests)
        except NoReplyError as error:
            if not is_sent:
                await session.send_events(signed_events)
            return f"{error} The events are in Kafka, but the pool and job ids are not checked."
        if ended_jobs:
            return escape_control_characters(
                f"Already ended, and not run again under the same id: {format_job_ids(ended_jobs)}."
            )
        return None

    return run_session(kafka, send_checked_event)


def send_to_known_pool(kafka: KafkaSettings, *events: Mapping[str, Any]) -> str | None:
    """Send `events` of one pool, and return a warning if no worker replies. Raises LowtideError for an unknown pool."""

    signed_events = sign_jobs(events)

    async def send_checked_event(session: KafkaSession) -> str | None:
        warning = None
        try:
            await _check_pool(session, events[0]["pool"])
        except NoReplyError as error:
            warning = f"{error} The pool's name is not checked."
        await session.send_events(signed_events)
        return warning

    return run_session(kafka, send_checked_event)


def send_and_confirm(kafka: KafkaSettings, event: Mapping[str, Any]) -> str | None:
    """Call `send_to_known_pool` for `event`, which goes to the jobs topic, and wait until a worker has processed it."""
    try:
        if not (warning := send_to_known_pool(kafka, event)):
            run_session(kafka, lambda session: session.query_pool(event["pool"]))
    except NoReplyError as error:
        return f"{error} The event is in Kafka, but it is not checked."
    return warning


def send_to_matching_jobs(kafka: KafkaSettings, url: str, event: Mapping[str, Any]) -> tuple[int | None, str | None]:
    """Send the bulk `event`. Return its number of matches, or None if `url` is unreachable, and a warning or None."""
    query = {**event["match"], "pool": event["pool"], "counts": "true", "limit": "1"}
    try:
        counts = request_json(url, "/jobs", query, timeout_seconds=HTTP_CHECK_SECONDS)["counts"]
        match_count = sum(counts.get(state, 0) for state in ACTIVE_STATES)
    except LowtideError:
        match_count = None
    return match_count, send_to_known_pool(kafka, event)


def send_to_known_names(kafka: KafkaSettings, url: str, kind: str, events: Sequence[Mapping[str, Any]]) -> str | None:
    """Send `events`, each of which names a `kind` (node or schedule), and return a warning or None.

    Raises LowtideError if the pool lacks one of the names.
    """
    pool = events[0]["pool"]
    if unknown_names := _find_unknown_names(url, pool, kind, [event[kind] for event in events]):
        message = f"Pool {pool} has no {kind} {format_job_ids(unknown_names)}: check the name and --pool."
        raise LowtideError(escape_control_characters(f"{message} Nothing was sent."))
    warning = send_to_known_pool(kafka, *events)
    return warning or (f"No worker at {url} has checked the {kind}'s name." if unknown_names is None else None)


def _find_unknown_names(url: str, pool: str, kind: str, names: Sequence[str]) -> list[str] | None:
    """Return those of `names` that are not a `kind` (node or schedule) of `pool`, or None if `url` cannot tell."""
    deadline = time.monotonic() + ARRIVAL_TIMEOUT_SECONDS
    while True:
        try:
            known_names = {row[kind] for row in iter_paginated_items(url, f"{kind}s", None, {"pool": pool})}
        except LowtideError:
            return None
        if not (unknown_names := [name for name in names if name not in known_names]) or time.monotonic() > deadline:
            return unknown_names
        time.sleep(ARRIVAL_TIMEOUT_SECONDS / 10)


def send_to_known_jobs(
    kafka: KafkaSettings, pool: str, events: Sequence[Mapping[str, Any]], url: str | None = None
) -> tuple[JobStates, str | None]:
    """Send each of `events` unless its job is unknown in `pool`. Return the job states, and a warning or None.

    `url` is the worker to query over HTTP if no worker replies through Kafka.
    """
    jobs = [event["job"] for event in events]

    async def send_checked_event(session: KafkaSession) -> tuple[JobStates, str | None]:
        warning = None
        try:
            states = await session.get_states(pool, jobs)
        except NoReplyError as error:
            states = _get_states_over_http(url, pool, jobs[:MAX_HTTP_LOOKUPS]) if url else {}
            unchecked = [job for job in jobs if job not in states]
            if patterns := [job for job in unchecked if not GLOB_CHARACTERS.isdisjoint(job)]:
                message = f"Ids are not patterns, and {format_job_ids(patterns)} cannot be checked. {error}"
                raise LowtideError(escape_control_characters(f"{message} Nothing was sent.")) from None
            warning = f"{error} The pool and job ids are not checked." if unchecked else None
        await session.send_events([event for event in events if states.get(event["job"], "unchecked")])
        return states, warning

    return run_session(kafka, send_checked_event)


def describe_matches(action: str, match_count: int | None) -> str:
    if match_count is None:
        return f"Sent the {action} of every unfinished job that matches."
    if match_count == 0:
        return f"No unfinished job matches, so the {action} changes nothing."
    return f"Sent the {action} of {match_count:,} job{'s' * (match_count != 1)}."


def describe_unknown_jobs(pool: str, states: JobStates) -> str:
    """Return an error message that lists the unknown jobs in `states`, or "" if there are none."""
    if not (unknown := [job for job, state in states.items() if state is None]):
        return ""
    hint = "" if GLOB_CHARACTERS.isdisjoint("".join(unknown)) else " Ids are not patterns: use --pattern."
    return escape_control_characters(
        f"Pool {pool} knows no job {format_job_ids(unknown)}: check the id and --pool.{hint}"
    )


async def _check_pool(session: KafkaSession, pool: str, alternative: str = "") -> None:
    if pool != "default" and not await session.has_pool(pool):
        raise LowtideError(
            escape_control_characters(
                f"Pool {pool} has no nodes or jobs: check its name{alternative}. Nothing was sent."
            )
        )


def _get_states_over_http(url: str, pool: str, jobs: Sequence[str]) -> JobStates:
    states: JobStates = {}
    for job in jobs:
        try:
            states[job] = request_json(url, f"/jobs/{quote_path_segment(job)}", {"pool": pool}, timeout_seconds=1.0)[
                "state"
            ]
        except NotFoundError:
            states[job] = None
        except LowtideError:
            break
    return states
