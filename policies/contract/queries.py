"""The reply to `job.query`, with which a client that reaches only Kafka checks a pool and its job ids."""

import hashlib

import msgspec
from msgspec import Struct

from policies.contract.decisions import Decision
from policies.contract.events import JobSubmitted

FOREIGN_STATE = "in another team's queue"


class JobStatus(Struct, frozen=True, array_like=True):
    state: str
    is_same_submit: bool  # whether the query's digest matches the stored submit
    is_replaceable: bool = False  # rejected before it ran, so a corrected submit may reuse the id


class QueryReply(Struct, frozen=True, kw_only=True):
    """Published as JSON to partition 0 of the replies topic. It has no job ids, since every submitter can read it."""

    request_id: str
    refusal: str | None = None  # why the sender may not use the pool or the ids
    pool_exists: bool = False
    sequence: int = 0  # the number of the pool's latest decision
    jobs: list[JobStatus | None] = []  # in the order of the query's `jobs`; None for an unknown id


def get_sequence(decision: Decision) -> int:
    """Return the sequence number in `decision.id`, or 0 if it has none."""
    number = decision.id.rpartition("-")[2]
    return int(number) if number.isdecimal() and len(number) < 20 else 0


def hash_submit(spec: JobSubmitted, is_payload_hashed: bool = False) -> str:
    """Return a digest of `spec` that ignores its time, trace context, `within_queue` and signature.

    An ended job stores the SHA-256 of its payload in `payload`, which `is_payload_hashed` indicates.
    """
    payload = spec.payload if is_payload_hashed or spec.payload is None else _hash_json(spec.payload)
    return _hash_json(
        msgspec.structs.replace(spec, time=0.0, traceparent=None, within_queue=None, signature=None, payload=payload)
    )


def _hash_json(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
