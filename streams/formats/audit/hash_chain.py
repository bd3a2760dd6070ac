"""Encodes decisions and appends them to their pool's hash chain.

A hash covers the decision's compact JSON up to the comma before `"hash"`, which is its last field.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import UNSET

from policies.contract.decisions import AnyDecision, Audit, JobDecision
from policies.settings.policy import PolicySettings, build_canary_settings, compute_digest, get_policy_values

if TYPE_CHECKING:
    from policies.state.pool import PoolState

AUDIT_FORMAT_VERSION = 1
GENESIS_HASH = "0" * 32  # the `prev` of a pool's first decision
HASH_SUFFIX = b',"hash":"%b"}}'
NO_MODEL = "none"
_encode = msgspec.json.Encoder().encode


def create_hasher(secret: str | None) -> "hashlib.blake2b":
    """Return a BLAKE2b hasher keyed with `secret`, if given. Callers copy it for each hash."""
    return hashlib.blake2b(digest_size=16, key=hashlib.sha256(secret.encode()).digest() if secret else b"")


def compute_key_id(secret: str) -> str:
    """Return an 8-digit hexadecimal identifier of `secret` that does not reveal it."""
    return create_hasher(secret).hexdigest()[:8]


class HashChainEncoder:
    def __init__(self, settings: PolicySettings, secret: str | None, model: str, shadow: bool = False) -> None:
        """`model` is the version of the load model."""
        self.settings, self.model, self._hasher = settings, model, create_hasher(secret)

        def build_prefix(active_settings: PolicySettings, canary: str | None) -> bytes:
            audit = Audit(
                v=AUDIT_FORMAT_VERSION,
                policy=active_settings.policy,
                settings=compute_digest(get_policy_values(active_settings)),
                model=f"load:{model} grid:ridge",
                canary=canary or UNSET,
                shadow=shadow or UNSET,
                key=compute_key_id(secret) if secret else UNSET,
                prev="",
                hash="",
            )
            return b',"audit":' + (_encode(audit) + b"}").removesuffix(b'"' + HASH_SUFFIX % b"")

        self._default_prefix = build_prefix(settings, None)
        self._canary_prefix = (
            build_prefix(build_canary_settings(settings), settings.canary.name) if settings.canary else None
        )

    def encode_decisions(self, state: "PoolState", decisions: Sequence[AnyDecision]) -> list[bytes]:
        """Return `decisions` as JSON with chained `audit` fields, and store the last hash in `state`."""
        records, copy_hasher, last_hash = [], self._hasher.copy, (state.chain_hash or GENESIS_HASH).encode()
        prefixes = (
            self._select_audit_prefixes(state, decisions)
            if self._canary_prefix
            else [self._default_prefix] * len(decisions)
        )
        for decision, prefix in zip(decisions, prefixes, strict=True):
            body, hasher = b'%b%b%b"' % (_encode(decision)[:-1], prefix, last_hash), copy_hasher()
            hasher.update(body)
            last_hash = hasher.hexdigest().encode()
            records.append(body + HASH_SUFFIX % last_hash)
        if records:
            state.chain_hash = last_hash.decode()
        return records

    def _select_audit_prefixes(self, state: "PoolState", decisions: Sequence[AnyDecision]) -> list[bytes]:
        from policies.planner.canary.split import is_in_canary_arm

        trial, prefixes = state.canary_trial, []
        for decision in decisions:
            job = state.jobs.get(decision.job) if isinstance(decision, JobDecision) else None
            is_canary_job = job and trial and trial.end_time is None and is_in_canary_arm(trial, job)
            prefixes.append((is_canary_job and self._canary_prefix) or self._default_prefix)
        return prefixes
