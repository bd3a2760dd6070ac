import random
from collections import Counter
from typing import Any

from policies.contract.decisions import Place
from policies.contract.events import Event, Grid, JobSubmitted, NodeUp
from policies.contract.values import HOUR, parse_time
from policies.evaluation.simulation.slurm_simulator import SlurmSimulator, convert_to_slurm_jobs
from policies.planner.factory import build_planner
from policies.settings.policy import PolicySettings

NODES = [NodeUp(time=0, node=name, region="DE", cpu=8, memory=2**34, gpu=4) for name in "ab"]


def build_job(name: str, gpu: int, hours: float, time: float = 0, **fields: Any) -> JobSubmitted:
    return JobSubmitted(time=time, job=name, cpu=1, gpu=gpu, runtime=hours * HOUR, **fields)


def run_model(events: list[Event]) -> tuple[dict[str, Place], dict[str, float]]:
    simulator = SlurmSimulator(convert_to_slurm_jobs(events), {}, PolicySettings(), build_planner)
    decisions = [decision for result in simulator.run_rounds() for decision in result.decisions]
    return {each.job: each for each in decisions if isinstance(each, Place)}, simulator.build_report()


def test_a_short_job_backfills_and_a_long_one_waits_behind_the_reservation():
    jobs = [
        build_job("first", 4, 2),
        build_job("wide", 4, 1, replicas=2),
        build_job("long", 1, 3),
        build_job("short", 1, 2),
    ]
    placements, _ = run_model([*NODES, *jobs])
    hours = {name: parse_time(placement.time) / HOUR for name, placement in placements.items()}
    assert hours == {"first": 0, "short": 0, "wide": 2, "long": 3}


def test_only_jobs_that_opted_in_are_deferred_and_no_node_is_overcommitted():
    rng = random.Random(0)
    grid = [Grid(time=0, region="DE", start=hour * HOUR, carbon=100 if 12 <= hour < 20 else 600) for hour in range(72)]
    jobs = [
        build_job(f"j{index}", rng.choice((1, 2, 4)), 1, 1_200 * index, deadline=24 * HOUR if index % 2 else None)
        for index in range(30)
    ]
    placements, report = run_model([*NODES, *grid, *jobs])
    starts = {name: parse_time(placement.time) for name, placement in placements.items()}
    assert (report["finished"], report["late_jobs"]) == (30, 0)
    assert all((starts[job.job] >= 12 * HOUR) == (job.deadline is not None) for job in jobs)
    for time in starts.values():
        usage = Counter[str]()
        for name, placement in placements.items():
            usage[placement.slots[0].node] += placement.gpu * (starts[name] <= time < starts[name] + HOUR)
        assert max(usage.values()) <= 4
