"""How CPU time grows with the workload: python -m benchmarks.growth [WORKLOAD ...].

Each workload is simulated to its end at one size and at ten times that size. Linear growth gives a ratio of 10.
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from policies.contract.convert import convert_value
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR
from policies.evaluation.simulation.simulator import Simulator
from policies.settings.policy import PolicySettings
from streams.offline.simulation.run import reduce_gc_frequency
from streams.worker.planner_factory import create_planner
from tests.policies.pool_driver import build_event, build_job, build_node

START_TIME = 1_767_225_600
Events = list[dict[str, Any]]


class Workload(NamedTuple):
    events: Events  # `time` is in seconds after START_TIME, and 0 if omitted
    settings: dict[str, Any] | None = None


def build_nodes(count: int, cpu: int = 8, **fields: Any) -> Events:
    return [build_node(f"n{index}", cpu, **fields) for index in range(count)]


def build_jobs(count: int, get_fields: Callable[[int], dict[str, Any]]) -> Events:
    """Return `count` one-core jobs. Their runtimes differ, so that they end in separate cycles."""
    rng = random.Random(0)
    return [
        build_job(f"j{index}", **{"runtime": rng.uniform(300, 900), "time": 1} | get_fields(index))
        for index in range(count)
    ]


def build_grid(regions: list[str]) -> Events:
    return [
        {"type": "grid", "region": region, "start": START_TIME + hour * HOUR}
        | {"carbon": 300 + 200 * math.sin(math.tau * hour / 24 + index)}
        for index, region in enumerate(regions)
        for hour in range(-48, 48)
    ]


def build_gold_burst(size: int) -> Workload:
    """Gold jobs arrive at once, and each preempts the bronze jobs of one node."""
    bronze = [build_job(f"b{index}", 2, memory="16Gi", tier="bronze", runtime=HOUR) for index in range(4 * size)]
    gold = [build_job(f"g{index}", 8, memory="64Gi", tier="gold", runtime=60, time=600) for index in range(size)]
    return Workload(build_nodes(size) + bronze + gold)


def build_limited_queues(size: int) -> Workload:
    queues = {f"q{index}": {"limit": {"cpu": 4}} for index in range(size)}
    jobs = build_jobs(10 * size, lambda index: {"queue": f"q{index % size}"})
    return Workload(build_nodes(size) + jobs, {"queues": queues})


def build_distinct_shapes(size: int) -> Workload:
    """A backlog on a fixed fleet, in which each job has another memory size."""
    amounts = random.Random(0).sample(range(4096 * 1024, 24 * 2**20), size)
    return Workload(build_nodes(20) + build_jobs(size, lambda index: {"memory": f"{amounts[index]}Ki"}))


def build_power_limit(size: int) -> Workload:
    """The backlog of distinct shapes, under a power limit that admits about 40 jobs."""
    limit = {"type": "grid", "region": "default", "start": START_TIME, "duration": 30 * DAY, "power_limit": 6_000}
    jobs = [event | {"watts": 100} for event in build_distinct_shapes(size).events if "job" in event]
    return Workload([limit, *build_nodes(20), *jobs])


def build_host_selectors(size: int) -> Workload:
    nodes = [build_node(f"n{index}", 2, labels={"host": f"n{index}"}) for index in range(size)]
    return Workload(nodes + build_jobs(5 * size, lambda index: {"selector": {"host": f"n{index % size}"}}))


def build_isolation_values(size: int) -> Workload:
    return Workload(build_nodes(50) + build_jobs(size, lambda index: {"isolation": f"tenant{index}"}))


def build_deadline_chain(size: int) -> Workload:
    def get_fields(index: int) -> dict[str, Any]:
        parents = {"after": [f"j{index - 1}"]} if index else {}
        return {"runtime": 10, "deadline": START_TIME + DAY + index} | parents

    return Workload(build_grid(["default"]) + build_nodes(10) + build_jobs(size, get_fields))


def build_fan_in(size: int) -> Workload:
    child = build_job("child", runtime=60, after=[f"j{index}" for index in range(size)], time=1)
    return Workload([*build_nodes(size // 8 + 1), *build_jobs(size, lambda _: {}), child])


def build_fan_out(size: int) -> Workload:
    children = build_jobs(size, lambda _: {"after": ["parent"]})
    return Workload([*build_nodes(100), build_job("parent", runtime=60), *children])


def build_gang_reports(size: int) -> Workload:
    """One gang whose replicas report their start and end one by one."""
    reports = [
        build_event(kind, "gang", replica=replica, time=first_time + replica / size)
        for kind, first_time in (("job.started", 10), ("job.finished", 100))
        for replica in range(size)
    ]
    return Workload([*build_nodes(size), build_job("gang", 8, replicas=size), *reports])


def build_flexible_jobs(size: int) -> Workload:
    jobs = build_jobs(size, lambda _: {"deadline": START_TIME + DAY, "watts": 100})
    return Workload(build_grid(["default"]) + build_nodes(size // 50) + jobs)


def build_regions(size: int) -> Workload:
    """Each region has two nodes, and ten flexible jobs that may run in it or in the next region."""
    regions = [f"r{index}" for index in range(size)]
    nodes = [build_node(f"n{index}", 8, region=regions[index % size]) for index in range(2 * size)]

    def get_fields(index: int) -> dict[str, Any]:
        return {"deadline": START_TIME + DAY, "regions": [regions[index % size], regions[(index + 1) % size]]}

    return Workload(build_grid(regions) + nodes + build_jobs(10 * size, get_fields))


def build_affinity_groups(size: int) -> Workload:
    def get_fields(index: int) -> dict[str, Any]:
        group = f"g{index // 4}"
        return {"group": group, "anti_affinity": {"group": group, "topology": "node"}}

    return Workload(build_nodes(20) + build_jobs(4 * size, get_fields))


def build_priorities(size: int) -> Workload:
    return Workload(build_nodes(20) + build_jobs(size, lambda index: {"priority": index % 1000, "user": f"u{index}"}))


WORKLOADS: dict[str, tuple[Callable[[int], Workload], int]] = {
    "gold-burst": (build_gold_burst, 200),
    "limited-queues": (build_limited_queues, 100),
    "distinct-shapes": (build_distinct_shapes, 1000),
    "power-limit": (build_power_limit, 1000),
    "host-selectors": (build_host_selectors, 200),
    "isolation-values": (build_isolation_values, 1000),
    "deadline-chain": (build_deadline_chain, 200),
    "fan-in": (build_fan_in, 1000),
    "fan-out": (build_fan_out, 1000),
    "gang-reports": (build_gang_reports, 400),
    "flexible-jobs": (build_flexible_jobs, 500),
    "regions": (build_regions, 10),
    "affinity-groups": (build_affinity_groups, 250),
    "priorities": (build_priorities, 1000),
}


def measure_cpu_seconds(workload: Workload) -> float:
    """Simulate `workload`, check that every job finished, and return the CPU time."""
    events = [parse_event(event | {"time": START_TIME + event.get("time", 0)}) for event in workload.events]
    events.sort(key=lambda event: event.time)
    settings, start_time = convert_value(workload.settings or {}, PolicySettings), time.process_time()
    with reduce_gc_frequency():
        simulator = Simulator(events, {}, settings, create_planner)
        refusals = [refusal for result in simulator.run_rounds() for refusal in result.refused_events]
    cpu_seconds, report = time.process_time() - start_time, simulator.build_report()
    assert not refusals, refusals[0]
    assert report["finished"] == report["jobs"], report
    return cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies both sizes")
    args = parser.parse_args()
    for name in args.workloads or WORKLOADS:
        build_workload, default_size = WORKLOADS[name]
        size = round(default_size * args.scale)
        small = min(measure_cpu_seconds(build_workload(size)) for _ in range(2))  # the first run loads the kernels
        large = measure_cpu_seconds(build_workload(10 * size))
        print(
            f"{name:18}{size:7,}: {small:6.2f} s {10 * size:8,}: {large:6.2f} s  ratio {large / small:5.1f}", flush=True
        )


if __name__ == "__main__":
    main()
