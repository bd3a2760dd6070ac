"""Simulates and independently audits the carbon scenario: `python -m benchmarks.carbon`.

By default it runs one window with the carbon objective, and times the planning of 10,000 waiting jobs.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from policies.contract.events import Grid, JobSubmitted, NodeUp
from policies.contract.values import DAY, HOUR
from policies.planner.factory import build_planner, warm_up_solver
from policies.scheduler.cycle import Scheduler
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from streams.runtime.text import format_table

WINDOWS = ("2023-01-09", "2023-04-03", "2023-07-03", "2023-10-02")
GOALS = {"carbon": (1, 0), "cost": (0, 1), "both": (1, 1)}
TOTALS = ("carbon_kg", "energy_cost", "energy_kwh")
POLICIES = ("cleanest-region", "threshold", "best-window", "lowtide")


def run_python(*arguments: object) -> str:
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return process.stdout


def overstate_runtimes(events: Path, max_factor: float) -> None:
    """Multiply each stated runtime in `events` by a random factor up to `max_factor`. Deadlines are unchanged."""
    rng, lines = random.Random(0), [json.loads(line) for line in events.read_text().splitlines()]
    for event in lines:
        if event["type"] == "job.submitted":
            event["actual"]["runtime"] = event["runtime"]
            event["runtime"] *= rng.uniform(1, max_factor)
    events.write_text("".join(json.dumps(event) + "\n" for event in lines))


def simulate_and_audit(scenarios: Path, events: Path, policy: str, goal: str, check_blind: bool) -> dict[str, Any]:
    config, decisions, blind_events = (
        events.with_name(name) for name in ("lowtide.toml", "decisions.jsonl", "blind.jsonl")
    )
    config.write_text("[objective]\ncarbon = {}\ncost = {}\n".format(*GOALS[goal]))
    simulate = ("-m", "streams.cli", "simulate", "--policy", policy, "--config", config)
    audit = (scenarios / "audit.py", events, decisions)
    start_time = time.perf_counter()
    report = json.loads(run_python(*simulate, events, "--out", decisions, "--json"))
    seconds = time.perf_counter() - start_time
    if check_blind:
        run_python(*audit, "--write-blind", blind_events)
        run_python(*simulate, blind_events, "--out", blind_events.with_suffix(".out"))
    result = json.loads(run_python(*audit, *(("--blind", blind_events.with_suffix(".out")) if check_blind else ())))
    for name in (*TOTALS, "late_jobs"):
        if abs(report[name] - result[name]) > 0.001 * abs(result[name]):
            sys.exit(f"The simulator gives {report[name]} for {name}, and the audit {result[name]}.")
    return {name: result[name] for name in ("jobs", *TOTALS, "late_jobs", "mean_wait_s")} | {"seconds": seconds}


def time_replanning(job_count: int = 10_000) -> str:
    """Submit `job_count` jobs at once, a day of work for the pool, and return a summary of planning times."""
    warm_up_solver()
    rng, regions, now = random.Random(0), ("a", "b", "c", "d"), float(DAY)
    state, settings = PoolState("default"), PolicySettings()
    scheduler = Scheduler(state, settings, build_planner(state, settings), now)
    for shift, region in enumerate(regions):
        carbon = (300 + 150 * np.sin(np.arange(130) / 24 * 2 * np.pi + shift)).tolist()
        scheduler.observe_grid(
            now,
            [
                Grid(time=now, region=region, start=now + HOUR * hour, carbon=intensity)
                for hour, intensity in enumerate(carbon)
            ],
        )
    scheduler.run_until_idle(
        now,
        [
            NodeUp(time=now, node=f"n{index}", region=regions[index % 4], cpu=64, memory=2**39, gpu=8)
            for index in range(600)
        ],
    )
    jobs = []
    for index in range(job_count):
        runtime = min(rng.lognormvariate(8, 1.4), 2 * DAY)
        allowed_regions = None if index % 2 else (regions[index // 2 % 4],)
        fields: dict[str, Any] = {
            "replicas": rng.choice((1, 1, 1, 2, 4)),
            "pausable": runtime > 2 * HOUR and index % 3 == 0,
        }
        jobs.append(
            JobSubmitted(
                time=now,
                job=f"j{index}",
                cpu=4,
                gpu=1,
                runtime=runtime,
                deadline=now + runtime + DAY,
                regions=allowed_regions,
                **fields,
            )
        )

    def time_steps(step_time: float, events: list[JobSubmitted]) -> list[float]:
        seconds: list[float] = []
        while not seconds or scheduler.get_next_wake() == step_time:
            start_time = time.perf_counter()
            scheduler.run_until_idle(step_time, [] if seconds else events)
            seconds.append(time.perf_counter() - start_time)
        return seconds

    admission_seconds, replan_seconds = time_steps(now, jobs), time_steps(now + settings.planner.slot, [])
    return (
        f"{job_count:,} new jobs are admitted, planned and explained in {sum(admission_seconds):.2f} s, and "
        f"replanned in {sum(replan_seconds):.2f} s. The longest replanning step, which can delay an urgent job, "
        f"is {max(replan_seconds):.3f} s."
    )


def add_window_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shared", nargs="?", type=Path, default=Path("../shared"))
    parser.add_argument(
        "--windows", nargs="*", default=WINDOWS[1:2], help="start dates, `all` for the standard four, or none"
    )
    parser.add_argument("--goals", nargs="+", choices=GOALS, default=["carbon"])
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=["lowtide"])
    parser.add_argument("--overstate", type=float, default=1, help="runtimes are stated up to this many times too long")
    parser.add_argument("--jobs-from", default="2017-11-06", help="2017-10-09 overloads the fleet")
    parser.add_argument("--blind", action="store_true", help="also check that decisions do not depend on the future")


def compare_policies(args: argparse.Namespace, scenario: str, *build_options: str) -> None:
    """Print the audited totals of each policy and goal in `args`, and their savings against `run-at-once`."""
    scenarios, windows = args.shared / "scenarios", WINDOWS if args.windows == ["all"] else args.windows
    totals = {
        case: Counter[str]()
        for case in [("run-at-once", "both"), *((policy, goal) for goal in args.goals for policy in args.policies)]
    }
    with tempfile.TemporaryDirectory() as directory:
        events = Path(directory, "events.jsonl")
        for window in windows:
            options = "--start", window, "--jobs-from", args.jobs_from, *build_options
            run_python(scenarios / "build.py", scenario, events, *options)
            if args.overstate > 1:
                overstate_runtimes(events, args.overstate)
            for (policy, goal), total in totals.items():
                total.update(simulate_and_audit(scenarios, events, policy, goal, args.blind and policy == "lowtide"))
    baseline = totals["run-at-once", "both"]
    rows = [
        (
            policy,
            goal,
            *(f"{total[name]:,.0f} ({100 - 100 * total[name] / baseline[name]:.1f}%)" for name in TOTALS),
            f"{total['late_jobs']} ({100 * total['late_jobs'] / total['jobs']:.2f}%)",
            f"{total['mean_wait_s'] / HOUR / len(windows):.2f}",
            f"{total['seconds'] / len(windows):.0f}",
        )
        for (policy, goal), total in totals.items()
        if windows
    ]
    if windows:
        headers = "Policy", "Goal", "kg (saved)", "Cost (saved)", "kWh (saved)", "Late", "Wait, h", "s/window"
        print(*format_table(headers, rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_window_arguments(parser)
    compare_policies(parser.parse_args(), "carbon")
    print(time_replanning())


if __name__ == "__main__":
    main()
