"""Lowtide setting only begin times, over a model of Slurm's backfill: `python -m benchmarks.slurm`.

It runs the carbon scenario with each job at its home, no pauses and a random half of the jobs opted in, and scores the
decisions with the scenario's independent audit.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.carbon import WINDOWS, run_python
from policies.settings.carbon import ObjectiveSettings
from policies.settings.policy import PolicyName, PolicySettings
from streams.formats.event_files import read_events
from streams.offline.simulation.run import reduce_gc_frequency, run_simulation
from streams.offline.simulation.variations import ScenarioVariation
from streams.runtime.text import format_table

POLICIES: tuple[PolicyName, ...] = ("run-at-once", "best-window", "lowtide")


def opt_in_half(events: Path, seed: int) -> None:
    """Fix each job in `events` to its home, forbid pauses, and remove the deadlines of a random half."""
    rng, lines = random.Random(seed), [json.loads(line) for line in events.read_text().splitlines()]
    for event in lines:
        if event["type"] == "job.submitted":
            event |= {"regions": [event["home"]], "pausable": False}
            if rng.random() < 0.5:
                del event["deadline"]
    events.write_text("".join(json.dumps(event) + "\n" for event in lines))


def simulate_policy(scenarios: Path, events: Path, policy: PolicyName) -> dict[str, float]:
    decisions = events.with_name("decisions.jsonl")
    settings = PolicySettings(policy=policy, objective=ObjectiveSettings(cost=0))
    with decisions.open("wb") as out, reduce_gc_frequency():
        report = run_simulation(read_events(events), settings, out, variation=ScenarioVariation(uses_slurm=True)).report
    audit = json.loads(run_python(scenarios / "audit.py", events, decisions))
    scores = {name: audit[name] for name in ("carbon_kg", "late_jobs")}
    return scores | {name: report[name] for name in ("inflexible_mean_wait_s", "begin_time_updates")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", type=Path, default=Path("../shared"))
    parser.add_argument(
        "--windows", nargs="+", default=WINDOWS[1:2], help="start dates, or `all` for the standard four"
    )
    parser.add_argument("--seed", type=int, default=0, help="selects the jobs that opt in")
    args = parser.parse_args()
    scenarios, windows = args.shared / "scenarios", WINDOWS if args.windows == ["all"] else args.windows
    totals = {policy: Counter[str]() for policy in POLICIES}
    with tempfile.TemporaryDirectory() as directory:
        events = Path(directory, "events.jsonl")
        for window in windows:
            run_python(scenarios / "build.py", "carbon", events, "--start", window)
            opt_in_half(events, args.seed)
            for policy, total in totals.items():
                scores = simulate_policy(scenarios, events, policy)
                print(window, policy, json.dumps(scores), file=sys.stderr, flush=True)
                total.update(scores)
    baseline, wait_key = totals["run-at-once"], "inflexible_mean_wait_s"
    rows = [
        (
            policy,
            f"{total['carbon_kg']:,.0f} ({1 - total['carbon_kg'] / baseline['carbon_kg']:.2%})",
            total["late_jobs"],
            f"{total[wait_key] / len(windows):,.0f} ({total[wait_key] / baseline[wait_key] - 1:+.1%})",
            f"{total['begin_time_updates']:,}",
        )
        for policy, total in totals.items()
    ]
    print(*format_table(("Policy", "kg (saved)", "Late", "Other jobs' mean wait, s", "Updates"), rows), sep="\n")


if __name__ == "__main__":
    main()
