"""Seeded pools that mix gangs, jobs without a deadline, pauses, quotas, power limits, node loss and updates."""

import math
import random
from typing import NamedTuple

from policies.contract.convert import convert_value
from policies.contract.decisions import End, Place
from policies.contract.parse import parse_event
from policies.contract.values import HOUR, MINUTE
from policies.evaluation.simulation.simulator import Simulator
from policies.planner.factory import build_planner
from policies.settings.policy import PolicySettings

START = 1_800_000_000
ARRIVAL_HOURS, GRID_HOURS = 36, 120


class RandomScenario(NamedTuple):
    events: list[dict]
    settings: dict


def build_scenario(seed):
    rng = random.Random(seed)
    regions = ["A", "B", "C"][: rng.randint(1, 3)]
    node_regions = {f"{region}{index}": region for region in regions for index in range(rng.randint(1, 4))}
    nodes = [
        {"type": "node.up", "time": START, "node": name, "region": region, "cpu": 64, "memory": "256Gi", "gpu": 8}
        for name, region in node_regions.items()
    ]
    events, settings = list(nodes), {"scaling": {"enabled": False}}
    for region in regions:
        mean, phase = rng.uniform(200, 500), rng.uniform(0, 24)
        for hour in range(GRID_HOURS):
            carbon = mean * (1 + 0.6 * math.sin((hour + phase) / 24 * 2 * math.pi)) * rng.uniform(0.85, 1.15)
            events.append({"time": START, "type": "grid", "region": region, "start": get_time(hour), "carbon": carbon})
    gpu_count = 8 * len(nodes)
    if rng.random() < 0.4:
        settings["queues"] = {"a": {"limit": {"gpu": max(gpu_count // 2, 8)}}, "b": {}}
    if rng.random() < 0.4:
        region, start = rng.choice(regions), rng.uniform(4, ARRIVAL_HOURS)
        watts = 8 * 300 * rng.uniform(0.4, 0.8) * list(node_regions.values()).count(region)
        limit = {"region": region, "start": get_time(start), "duration": rng.uniform(1, 5) * HOUR, "power_limit": watts}
        events.append({"type": "grid", "time": get_time(max(start - rng.uniform(2, 24), 0)), **limit})
    if rng.random() < 0.4:
        node, hour = rng.choice(nodes), rng.uniform(2, ARRIVAL_HOURS)
        events.append({"type": "node.down", "time": get_time(hour), "node": node["node"]})
        events.append(node | {"time": get_time(hour + rng.uniform(0.5, 4))})
    gpu_hours, index = rng.uniform(0.3, 0.8) * gpu_count * ARRIVAL_HOURS, 0
    while gpu_hours > 0 and index < 80:
        job, updates = build_job(rng, f"j{index}", node_regions)
        events += [job, *updates]
        gpu_hours, index = gpu_hours - job["gpu"] * job["replicas"] * job["runtime"] / HOUR, index + 1
    return RandomScenario(sorted(events, key=lambda event: event["time"]), settings)


def build_job(rng, name, node_regions):
    """Return a random `job.submitted` event for the job `name`, and a list of its `job.updated` events."""
    home, time = rng.choice(list(node_regions.values())), get_time(rng.uniform(0, ARRIVAL_HOURS))
    runtime = round(min(rng.lognormvariate(0.6, 0.9), 24) * 60 + 5) * MINUTE
    gpu = rng.choice((1, 1, 2, 4, 8))
    replicas = rng.choice((2, 2, 3)) if rng.random() < 0.2 else 1
    replicas = min(replicas, 8 * list(node_regions.values()).count(home) // gpu)
    queue = rng.choice("ab") if gpu * replicas <= 8 else "b"
    job = {"type": "job.submitted", "time": time, "job": name, "cpu": 4 * gpu, "gpu": gpu, "replicas": replicas}
    job |= {"runtime": runtime, "queue": queue, "watts": 300 * gpu, "retries": 2, "pausable": rng.random() < 0.35}
    if rng.random() < 0.5:
        job["regions"] = [home]
    kind, slack = rng.random(), round(rng.uniform(1, 20) * 60) * MINUTE
    if kind < 0.3:
        return job, []
    field, value = ("max_delay", slack) if kind < 0.45 else ("deadline", time + runtime + slack)
    if rng.random() >= 0.1:
        return job | {field: value}, []
    # An update leaves the job time to finish, as no policy that defers could otherwise keep up with it.
    elapsed = round(rng.uniform(0, 0.5) * slack)
    change = {field: value + round(rng.uniform(-0.4, 0.5) * slack)} if rng.random() < 0.7 else {"priority": 5}
    return job | {field: value}, [{"type": "job.updated", "time": time + elapsed, "job": name, **change}]


def get_time(hour):
    return START + round(hour * 60) * MINUTE


def run_scenario(scenario, policy):
    """Simulate `scenario` under `policy`, and return a (time, decision) pair for each decision."""
    settings = convert_value(scenario.settings | {"policy": policy}, PolicySettings)
    simulator = Simulator([parse_event(event) for event in scenario.events], {}, settings, build_planner)
    return [(simulator.now, decision) for result in simulator.run_rounds() for decision in result.decisions]


def find_late_jobs(scenario, decisions):
    """Return the ids of the flexible jobs, and the ids of those that missed their deadlines.

    Both are computed only from the events of `scenario` and from `decisions`.
    """
    jobs, starts, ends = {}, {}, {}
    for event in scenario.events:
        if event["type"] in ("job.submitted", "job.updated"):
            jobs[event["job"]] = event | jobs.get(event["job"], {}) | {k: event[k] for k in LIMITS if k in event}
    for time, decision in decisions:
        if isinstance(decision, Place):
            starts.setdefault(decision.job, time)
        elif isinstance(decision, End) and decision.outcome == "finished":
            ends[decision.job] = time
    flexible = {name: job for name, job in jobs.items() if job.keys() & LIMITS}
    late = {
        name
        for name, job in flexible.items()
        if ends.get(name, math.inf) > job.get("deadline", math.inf) + 1
        or starts.get(name, math.inf) > job["time"] + job.get("max_delay", math.inf) + 1
    }
    return set(flexible), late


LIMITS = {"deadline", "max_delay"}
