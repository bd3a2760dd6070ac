"""Decoding and deduplication of the decisions that a client reads."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from policies.contract.decisions import AnyDecision, End, JobDecision, Reject, Stop, decode_decision
from policies.contract.queries import get_sequence

T = TypeVar("T")
MAX_CACHED_IDS = 100_000  # enough for deduplication, since duplicates are published soon after a restart


def drop_earlier_submits(decisions: Sequence[AnyDecision], unended_sequences: Mapping[str, int]) -> list[AnyDecision]:
    """Return the `decisions` on the latest job with each id.

    An id can be reused after an invalid submit, or 7 days after its job ended. `unended_sequences` has a sequence
    number at which the latest job was still active.
    """
    first_indexes: dict[str, int] = {}
    end_indexes: dict[str, int] = {}
    job_decisions = [decision for decision in decisions if isinstance(decision, JobDecision)]
    for index, decision in enumerate(job_decisions):
        # An ended job can still get a `stop`, for an attempt that a node still runs.
        if decision.job in end_indexes and not isinstance(decision, Stop):
            first_indexes[decision.job] = index
            del end_indexes[decision.job]
        if isinstance(decision, End | Reject):
            end_indexes[decision.job] = index
            if 0 < get_sequence(decision) <= unended_sequences.get(decision.job, 0):
                first_indexes[decision.job] = index + 1
    return [decision for index, decision in enumerate(job_decisions) if index >= first_indexes.get(decision.job, 0)]


def decode_decisions(values: Iterable[bytes]) -> list[AnyDecision]:
    decisions = []
    for value in values:
        with suppress(ValueError):  # skip unknown decision types
            decisions.append(decode_decision(value))
    return decisions


def mark_if_unseen(decision_id: str, seen_ids: OrderedDict[str, None]) -> bool:
    """Add `decision_id` to `seen_ids`. Return False if it was already there."""
    if decision_id in seen_ids:
        return False
    store_bounded(seen_ids, decision_id, None)
    return True


def store_bounded(values: OrderedDict[str, T], key: str, value: T) -> None:
    values[key] = value
    if len(values) > MAX_CACHED_IDS:
        values.popitem(last=False)
