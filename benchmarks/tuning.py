"""The gain of `lowtide tune` on held-out later jobs: python -m benchmarks.tuning [CASE ...]."""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.scenarios import ScenarioRunner
from benchmarks.seeds import format_percent_interval
from policies.contract.values import DAY
from policies.settings.policy import PolicySettings
from streams.formats.event_files import read_events
from streams.offline.tuning.run_metrics import compute_relative_change
from streams.offline.tuning.runner import count_available_cores
from streams.offline.tuning.tuner import TuningRequest, tune_settings


class TuningCase(NamedTuple):
    scenario: tuple[str, ...]
    searched_days: float
    later_days: float
    method: str
    goals: dict[str, float]


CASES = {
    "backfill": TuningCase(("backfill",), 14, 28, "bayes", {"slowdown": 1}),
    "carbon": TuningCase(("carbon", "--start", "2023-04-03"), 3, 4, "nsga2", {}),
}


def run_case(name: str, case: TuningCase, directory: Path, options: argparse.Namespace) -> None:
    runner = ScenarioRunner(options.shared, directory)
    runner.build_scenario(*case.scenario)
    boundary = read_events(runner.events_path).events[0].time + options.scale * case.searched_days * DAY
    until, validations = boundary + options.scale * case.later_days * DAY, []
    for seed in range(options.seeds):
        search_options = {
            "method": case.method,
            "goals": case.goals,
            "validate_from": boundary,
            "until": until,
            "seed": seed,
        }
        request = TuningRequest(
            runner.events_path, PolicySettings(), directory, options.trials, options.workers, **search_options
        )
        tuning = tune_settings(request, lambda *_: None, lambda _: None)
        if tuning.verdict:
            validations.append(tuning.verdict)
            print(f"{name}, seed {seed}: {tuning.chosen.gain:+.1%} as searched. {tuning.verdict.reason}")
            print(f"    {tuning.chosen.changes}", flush=True)
    win_count = sum(validation.wins for validation in validations)
    print(f"{name}: {len(validations)} of {options.seeds} seeds chose a point; {win_count} won.")
    if validations:
        gains = [validation.gain for validation in validations]
        print(f"    weighted gain on later jobs, %: {format_percent_interval(gains)}")
        for measure in (*tuning.search.goals, "late", "longest_wait"):
            changes = [
                compute_relative_change(getattr(validation.tuned, measure), getattr(validation.current, measure))
                for validation in validations
            ]
            print(f"    {measure}, % change: {format_percent_interval(changes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the directory of traces and scenarios")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the days; 4 is the whole carbon window")
    parser.add_argument("--workers", type=int, default=count_available_cores(), help="only 1 is deterministic")
    options = parser.parse_args()
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as directory:
            run_case(name, CASES[name], Path(directory), options)


if __name__ == "__main__":
    main()
