"""Verifies the hash chains of decisions, in read order."""

import hmac
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from policies.contract.decisions import Audit
from policies.errors import LowtideError
from streams.formats.audit.hash_chain import (
    AUDIT_FORMAT_VERSION,
    GENESIS_HASH,
    HASH_SUFFIX,
    compute_key_id,
    create_hasher,
)
from streams.settings.audit import AuditSettings

MAX_FINDINGS = 1_000  # further findings are only counted
DUPLICATE_WINDOW_SIZE = 200_000  # a crash repeats one round, which is far shorter
HASH_SUFFIX_BYTES = len(HASH_SUFFIX % GENESIS_HASH.encode())

FindingKind = Literal["changed", "missing", "reordered", "unsealed", "unkeyed"]


class AuditFinding(NamedTuple):
    kind: FindingKind
    where: str
    what: str


class AuditedDecision(msgspec.Struct, gc=False):
    id: str
    pool: str
    audit: Audit


class HashChainState:
    """The verification state of one pool's hash chain."""

    def __init__(self) -> None:
        self.first_number = self.last_number = self.decision_count = self.duplicate_count = 0
        self.recent_hashes: dict[int, str] = {}  # hashes, by number
        self.gaps: list[tuple[int, int, str]] = []  # (first number, last number, location)
        self.head = ""
        self.keyed = False
        # (id, location) of the first decision after the last keyed one.
        self.unkeyed_from: tuple[str, str] | None = None

    def fill_gap(self, number: int) -> bool:
        """Remove `number` from the gap that contains it, and return whether such a gap existed."""
        index = bisect_right(self.gaps, number, key=lambda gap: gap[0]) - 1
        if index < 0 or number > self.gaps[index][1]:
            return False
        low, high, location = self.gaps[index]
        self.gaps[index : index + 1] = [
            (first, last, location) for first, last in ((low, number - 1), (number + 1, high)) if first <= last
        ]
        return True


class HashChainVerifier:
    def __init__(self, settings: AuditSettings, heads: Iterable[str] = ()) -> None:
        """`heads` are previously recorded hashes that must occur among the decisions."""
        self._needs_key = settings.secret is not None
        secrets = filter(None, (settings.secret, *settings.old_secrets))
        self._hashers = {compute_key_id(secret): create_hasher(secret) for secret in secrets}
        self._hashers[""] = create_hasher(None)
        self._expected_hashes = set(heads)
        self._chains: dict[str, HashChainState] = {}
        self._provenance_counts: Counter[tuple[str, str, str]] = Counter()
        self._findings: list[AuditFinding] = []
        self._finding_count = self._record_count = self._unknown_key_count = 0

    def verify_record(self, value: bytes, location: str) -> None:
        self._record_count += 1
        try:
            data = msgspec.json.decode(value)
            decision = msgspec.convert(data, AuditedDecision)
            number = int(decision.id.removeprefix(f"{decision.pool}-"))
        except (ValueError, RecursionError):
            return self._add_finding(
                "unsealed", location, "This is not a decision with an `id`, a `pool` and an `audit` field."
            )
        chain = self._chains.get(decision.pool) or self._chains.setdefault(decision.pool, HashChainState())
        if problem := self._check_hash(decision.audit, data):
            self._add_finding("changed", location, f"{decision.id} {problem}.")
            # The sequence number is trusted only if it is the expected one.
            if number == chain.last_number + 1 or not chain.decision_count:
                self._advance_chain(chain, number, location)
            return None
        self._expected_hashes.discard(decision.audit.hash)
        self._link_decision(chain, decision, number, location)
        return None

    def build_report(self, partial: bool) -> dict[str, Any]:
        """Return the findings and a summary per pool. With `partial`, a chain may omit its first decisions."""
        if self._unknown_key_count and not self._needs_key and not self._provenance_counts:
            raise LowtideError("These decisions are keyed: set LOWTIDE_AUDIT_SECRET to the workers' secret.")
        for pool, chain in self._chains.items():
            for low, high, location in chain.gaps:
                if not (partial and low == 1):
                    ids = f"{pool}-{low} is" if low == high else f"{pool}-{low} to {pool}-{high} are"
                    hint = " Pass --partial if the start was left out on purpose." if low == 1 else ""
                    self._add_finding("missing", location, f"{ids} missing before this.{hint}")
            if self._needs_key and chain.unkeyed_from:
                decision_id, location = chain.unkeyed_from
                self._add_finding(
                    "unkeyed", location, f"From {decision_id} on, no decision is keyed: anyone could have written them."
                )
        for head in sorted(self._expected_hashes):
            self._add_finding(
                "missing", "the end", f"No decision has the hash {head}: the chain was truncated or replaced."
            )
        return {
            "ok": not self._finding_count,
            "records": self._record_count,
            "problems": self._finding_count,
            "findings": [finding._asdict() for finding in self._findings],
            "pools": [
                {"pool": pool, "decisions": chain.decision_count, "repeats": chain.duplicate_count}
                | {"first": f"{pool}-{chain.first_number}", "last": f"{pool}-{chain.last_number}"}
                | {"head": chain.head, "keyed": chain.keyed}
                for pool, chain in self._chains.items()
                if chain.decision_count
            ],
            "made_by": [
                {"policy": policy, "settings": settings, "model": model, "decisions": count}
                for (policy, settings, model), count in self._provenance_counts.items()
            ],
        }

    def _check_hash(self, audit: Audit, data: Any) -> str | None:
        if audit.v != AUDIT_FORMAT_VERSION:
            return f"names format {audit.v}, and this version of Lowtide knows only {AUDIT_FORMAT_VERSION}"
        if (base_hasher := self._hashers.get(audit.key or "")) is None:
            self._unknown_key_count += 1
            return "is keyed with a secret that is neither `audit.secret` nor in `audit.old_secrets`"
        if list(data)[-1] != "audit" or list(data["audit"])[-1] != "hash":
            return "does not end in its hash: a field was added, or a tool sorted the keys"
        # Re-encoding normalizes the whitespace and escapes that other JSON tools write.
        compact, hasher = msgspec.json.encode(data), base_hasher.copy()
        hasher.update(compact[:-HASH_SUFFIX_BYTES])
        is_valid = hmac.compare_digest(compact[-HASH_SUFFIX_BYTES:], HASH_SUFFIX % hasher.hexdigest().encode())
        return None if is_valid else "does not match its hash"

    def _link_decision(self, chain: HashChainState, decision: AuditedDecision, number: int, location: str) -> None:
        audit, recent_hashes = decision.audit, chain.recent_hashes
        if number in recent_hashes:
            if recent_hashes[number] != audit.hash:
                return self._add_finding(
                    "changed", location, f"{decision.id} differs from an earlier decision with that id."
                )
            chain.duplicate_count += 1
            return None
        if number > chain.last_number:
            # Ids jump after a restore. If the hashes link, no decision lies between them.
            self._advance_chain(chain, number, location, is_linked=audit.prev == (chain.head or GENESIS_HASH))
            chain.head = audit.hash
            self._record_key_use(chain, decision, location)
        else:
            self._add_finding("reordered", location, f"{decision.id} comes after {decision.pool}-{chain.last_number}.")
            chain.decision_count += chain.fill_gap(number)
            chain.first_number = min(chain.first_number, number)
        previous_hash = GENESIS_HASH if number == 1 else recent_hashes.get(number - 1)
        if previous_hash and previous_hash != audit.prev:
            self._add_finding(
                "changed", location, f"{decision.id} does not follow the decision before it: one of them was replaced."
            )
        recent_hashes[number] = audit.hash
        recent_hashes.pop(number - DUPLICATE_WINDOW_SIZE, None)
        self._provenance_counts[audit.policy, audit.settings, audit.model] += 1
        return None

    def _record_key_use(self, chain: HashChainState, decision: AuditedDecision, location: str) -> None:
        """Record whether `decision` is keyed.

        A keyed hash authenticates all earlier decisions, so a secret can be added to a running pool.
        """
        chain.keyed = bool(decision.audit.key)
        chain.unkeyed_from = None if chain.keyed else chain.unkeyed_from or (decision.id, location)

    def _advance_chain(self, chain: HashChainState, number: int, location: str, is_linked: bool = False) -> None:
        if number > chain.last_number + 1 and not is_linked:
            chain.gaps.append((chain.last_number + 1, number - 1, location))
        chain.first_number, chain.last_number, chain.decision_count = (
            chain.first_number or number,
            number,
            chain.decision_count + 1,
        )

    def _add_finding(self, kind: FindingKind, location: str, description: str) -> None:
        self._finding_count += 1
        if len(self._findings) < MAX_FINDINGS:
            self._findings.append(AuditFinding(kind, location, description))
