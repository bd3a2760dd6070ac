"""Packing, backfill, harvest and speed of the scheduler: python -m benchmarks.scheduling [PART ...]."""

import argparse
import gc
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.scenarios import ScenarioRunner
from benchmarks.versions import Figures, Version, add_version_options, compare_versions
from policies.contract.events import JobFinished, JobSubmitted, NodeUp
from policies.planner.interface import Planner
from policies.scheduler.cycle import Scheduler
from policies.scheduler.kernel_warmup import compile_scheduler_kernels
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState

GIB = 2**30


def print_audits(label: str, audits: list[dict], *keys: str) -> None:
    means = "  ".join(f"{key} {statistics.mean(audit[key] for audit in audits):,.2f}" for key in keys)
    print(f"{label:32}{means}  broken_rules {sum(audit['broken_rules'] for audit in audits)}", flush=True)


def benchmark_packing(runner: ScenarioRunner, args: argparse.Namespace) -> None:
    for pods in ("default", "gpuspec33"):
        file = args.shared / f"data/jobs/openb_pod_list_{pods}.csv"
        audits = [
            runner.run_scenario("packing", "--pods", file, "--seed", seed, policy=args.policy)
            for seed in range(args.seeds)
        ]
        print_audits(f"packing {pods}", audits, "allocated_pct_at_100", "allocated_pct_at_130")


def benchmark_backfill(runner: ScenarioRunner, args: argparse.Namespace) -> None:
    print_audits(
        "backfill",
        [runner.run_scenario("backfill", policy=args.policy)],
        "bounded_slowdown",
        "mean_wait_s",
        "max_wait_s",
    )


def benchmark_harvest(runner: ScenarioRunner, args: argparse.Namespace) -> None:
    for trace in ("alibaba2018_machines", "smd", "google2011_jobs", "bitbrains_rnd"):
        audit = runner.run_scenario("harvest", "--load", args.shared / f"data/load/{trace}.parquet", policy=args.policy)
        print_audits(f"harvest {trace}", [audit], "use_before_pct", "use_pct", "overloaded_pct")


def benchmark_flood(runner: ScenarioRunner, args: argparse.Namespace) -> None:
    def measure_rate(version: Version) -> Figures:
        arguments = ["simulate", runner.events_path, "--out", runner.decisions_path, "--policy", args.policy]
        start_time = time.perf_counter()
        subprocess.run(
            [*version.command, *arguments], env=os.environ | version.environment, capture_output=True, check=True
        )
        return {"Jobs a second": 100_000 / (time.perf_counter() - start_time)}

    for nodes in (1_000, 10_000):
        runner.build_scenario("flood", "--nodes", nodes)
        compare_versions(f"flood on {nodes:,} nodes", args, measure_rate)


def benchmark_rounds(runner: ScenarioRunner, args: argparse.Namespace) -> None:
    """Measure the duration of rounds with one new event, with 1,000 fully allocated nodes and 100,000 pending jobs."""
    rng, scheduler = random.Random(0), Scheduler(PoolState("default"), PolicySettings(), Planner(), 0)

    def build_submit(name: str, now: float) -> JobSubmitted:
        sizes = {"cpu": rng.choice([0.5, 1, 2, 4, 8]), "memory": rng.randint(1, 16) * GIB}
        gpu, queue = rng.choices([0, 0.25, 1, 2], [85, 5, 8, 2])[0], f"team{rng.randrange(20)}"
        return JobSubmitted(time=now, job=name, gpu=gpu, runtime=rng.randint(600, 7200), queue=queue, **sizes)

    nodes = [
        NodeUp(time=0, node=f"n{index}", cpu=64, memory=256 * GIB, gpu=8 * (index % 3 == 0)) for index in range(1_000)
    ]
    scheduler.run_until_idle(0, nodes)
    while len(scheduler.pending_queue.entries) < 101_000:
        scheduler.run_until_idle(
            0, [build_submit(f"j{len(scheduler.state.jobs) + index}", 0) for index in range(2_000)]
        )
    gc.freeze()
    running, durations_ms = rng.sample(sorted(scheduler.state.live_jobs), 500), {"submit": [], "finish": []}
    for second, name in enumerate(running, 1):
        for kind, event in (
            ("submit", build_submit(f"new{second}", second)),
            ("finish", JobFinished(time=second, job=name)),
        ):
            start_time = time.perf_counter()
            scheduler.run_until_idle(second, [event])
            durations_ms[kind].append(1000 * (time.perf_counter() - start_time))
    for kind, times in durations_ms.items():
        percentiles = statistics.quantiles(times, n=100)
        print(f"{f'round with one {kind}':32}median {percentiles[49]:.2f} ms  p99 {percentiles[98]:.2f} ms")


def main() -> None:
    parts = {
        part.__name__.removeprefix("benchmark_"): part
        for part in (benchmark_packing, benchmark_backfill, benchmark_harvest, benchmark_flood, benchmark_rounds)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the directory of traces and scenarios")
    parser.add_argument("--seeds", type=int, default=10, help="for packing")
    parser.add_argument("--policy", default="lowtide")
    add_version_options(parser)
    args = parser.parse_args()
    compile_scheduler_kernels()
    with tempfile.TemporaryDirectory() as directory:
        for name in args.parts or parts:
            parts[name](ScenarioRunner(args.shared, Path(directory)), args)


if __name__ == "__main__":
    main()
