"""Checks invariants on published decisions, using only the contract and no Lowtide code."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

Event = Mapping[str, Any]


def audit_decisions(
    nodes: Mapping[str, Event],
    jobs: Mapping[str, Event],
    running_jobs: Collection[str],
    uncommitted: list[Event],
    committed: list[Event],
) -> list[str]:
    """Return the invariant violations. No drill job fails or is preempted, so each must be placed exactly once."""
    violations: list[str] = []
    first_by_id: dict[str, Event] = {}
    for decision in uncommitted:
        if first_by_id.setdefault(decision["id"], decision) != decision:
            violations.append(f"{decision['id']} names two different decisions")
    if _group_by_pool(committed) != _group_by_pool(first_by_id.values()):
        violations.append(
            "a client that reads only committed records does not see each decision once, in the same order"
        )
    history = defaultdict(list)
    for decision in first_by_id.values():
        if "job" in decision and decision["type"] != "defer":
            history[decision["job"]].append(decision.get("outcome", decision["type"]))
    for job in jobs.keys() | history.keys():
        expected = [] if job not in jobs else ["place"] if job in running_jobs else ["place", "finished"]
        if history[job] != expected:
            violations.append(f"{job} has {history[job]}, not {expected}")
    return violations + _find_overcommits(nodes, first_by_id.values())


def _group_by_pool(decisions: Collection[Event]) -> dict[str, list[Event]]:
    pools = defaultdict(list)
    for decision in decisions:
        pools[decision["pool"]].append(decision)
    return pools


def _find_overcommits(nodes: Mapping[str, Event], decisions: Collection[Event]) -> list[str]:
    used, allocations, violations = Counter[tuple[str, str]](), {}, []
    for decision in decisions:
        if decision["type"] == "place":
            allocation = allocations[decision["job"]] = Counter[tuple[str, str]]()
            for slot in decision["slots"]:
                allocation[slot["node"], "cpu"] += round(1000 * decision["cpu"])
                for device in slot["gpus"]:
                    allocation[slot["node"], f"gpu {device}"] += round(1000 * min(1, decision["gpu"]))
            used += allocation
            for node, resource in allocation:
                if used[node, resource] > 1000 * (nodes[node]["cpu"] if resource == "cpu" else 1):
                    violations.append(f"{decision['job']} overcommits {resource} on {node}")
        elif decision["type"] == "end":
            used -= allocations.pop(decision["job"], Counter())
    return violations
