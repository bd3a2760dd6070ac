"""Scenarios that give one pool a burst of work, for the tests of bounded rounds and `benchmarks.bursts`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tests.policies.pool_driver import build_event, build_job, build_node

Events = list[dict[str, Any]]


class BurstScenario(NamedTuple):
    settings: dict[str, Any]
    setup: Events
    trigger: Events
    decision_type: str  # the trigger causes at least `decision_count` decisions of this type
    decision_count: int


def build_nodes(count: int, **fields: Any) -> Events:
    return [build_node(f"n{index}", 8, **fields) for index in range(count)]


def build_preemption(size: int) -> BurstScenario:
    bronze = [build_job(f"b{index}", 2, tier="bronze") for index in range(4 * size)]
    gold = [build_job(f"g{index}", 8, tier="gold", gpu=1) for index in range(size)]
    setup = build_nodes(size, gpu=1) + [fields | {"gpu": 0.25} for fields in bronze]
    return BurstScenario({}, setup, gold, "stop", 4 * size)


def build_reclaim(size: int) -> BurstScenario:
    queues = {"borrower": {}} | {f"q{index}": {"guarantee": {"cpu": 8}} for index in range(size)}
    settings = {"queues": queues, "scheduling": {"min_runtime": 0, "max_preemptions": size}}
    setup = build_nodes(size) + [build_job(f"b{index}", 8, queue="borrower") for index in range(size)]
    return BurstScenario(
        settings, setup, [build_job(f"o{index}", 8, queue=f"q{index}") for index in range(size)], "stop", size
    )


def build_fan_out(size: int) -> BurstScenario:
    queues = {"default": {}} | {f"q{index}": {"limit": {"cpu": 4}} for index in range(size)}
    children = [build_job(f"c{index}", queue=f"q{index % size}", after=["parent"]) for index in range(6 * size)]
    setup = [*build_nodes(size), build_job("parent"), *children]
    return BurstScenario({"queues": queues}, setup, [build_event("job.finished", "parent")], "place", 4 * size)


def build_failed_parent(size: int) -> BurstScenario:
    children = [build_job(f"c{index}", after=["parent"]) for index in range(20 * size)]
    return BurstScenario(
        {},
        [build_node("n"), build_job("parent"), *children],
        [build_event("job.failed", "parent")],
        "reject",
        20 * size,
    )


def build_fan_in(size: int) -> BurstScenario:
    parents = [f"p{index}" for index in range(size)]
    children = [build_job(f"c{index}", after=parents) for index in range(20)]
    setup = build_nodes(size) + [build_job(name) for name in parents] + children
    return BurstScenario({}, setup, [build_event("job.finished", name) for name in parents], "place", 20)


def build_large_record(size: int) -> BurstScenario:
    return BurstScenario(
        {}, build_nodes(size), [build_job(f"j{index}") for index in range(50 * size)], "defer", 42 * size
    )


def build_distinct_shapes(size: int) -> BurstScenario:
    jobs = [build_job(f"j{index}", 0.5, memory=f"{1024 + index}Ki") for index in range(20 * size)]
    return BurstScenario({}, build_nodes(size), jobs, "place", 16 * size)


def build_node_loss(size: int) -> BurstScenario:
    setup = build_nodes(size) + [build_job(f"j{index}", 0.5) for index in range(16 * size)]
    return BurstScenario({}, setup, [build_event("node.down", f"n{index}") for index in range(size)], "stop", 16 * size)


def build_placement_resume(size: int) -> BurstScenario:
    jobs = [build_job(f"j{index}", 0.5) for index in range(16 * size)]
    setup = [{"type": "pool.switch", "placing": False}, *build_nodes(size), *jobs]
    return BurstScenario({}, setup, [{"type": "pool.switch", "placing": True}], "place", 16 * size)


BURSTS: dict[str, Callable[[int], BurstScenario]] = {
    "preemption": build_preemption,
    "fan-out": build_fan_out,
    "reclaim": build_reclaim,
    "failed-parent": build_failed_parent,
    "fan-in": build_fan_in,
    "large-record": build_large_record,
    "distinct-shapes": build_distinct_shapes,
    "node-loss": build_node_loss,
    "placement-resume": build_placement_resume,
}
