"""Compares tuned and current settings on the validation split."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from policies.settings.policy import PolicySettings
from streams.offline.tuning.run_metrics import GoalWeights, RunMetrics, compute_constraint_violations, compute_gain
from streams.offline.tuning.runner import SimulationRunner
from streams.offline.tuning.time_splits import TrainValidationSplit

MIN_GAIN = 0.005


class TuningValidation(NamedTuple):
    wins: bool
    gain: float
    current: RunMetrics
    tuned: RunMetrics
    reason: str


def validate_settings(
    runner: SimulationRunner,
    split: TrainValidationSplit,
    current: PolicySettings,
    tuned: PolicySettings,
    goals: GoalWeights,
    progress: Callable[[int, int], None],
) -> TuningValidation:
    runs = [
        (time_split, settings) for time_split in (split.validation, *split.periods) for settings in (current, tuned)
    ]
    futures: list[Future[RunMetrics]] = []
    for run in runs:
        futures.append(runner.submit_run(*run))
        futures[-1].add_done_callback(lambda _: progress(sum(submitted.done() for submitted in futures), len(runs)))
    results = [future.result() for future in futures]
    return compare_metrics(results[0::2], results[1::2], goals)


def compare_metrics(current: list[RunMetrics], tuned: list[RunMetrics], goals: GoalWeights) -> TuningValidation:
    """Compare `tuned` with `current` on `goals`, and return the validation result.

    `tuned` and `current` each contain the metrics of the whole validation split, then those of each period.
    """
    gain, *by_period = (compute_gain(new, old, goals) for new, old in zip(tuned, current, strict=True))
    improved_periods = sum(period_gain > 0 for period_gain in by_period)
    failures = [name for name, amount in compute_constraint_violations(tuned[0], current[0]).items() if amount > 0]
    if gain > 0:
        failures += [f"the minimum gain is {MIN_GAIN:.1%}"] * (gain < MIN_GAIN)
        failures += ["most periods must improve"] * (2 * improved_periods <= len(by_period))
    reason = (
        f"On the later jobs it is {abs(gain):.1%} {'better' if gain >= 0 else 'worse'} than the current settings, "
        f"and better in {improved_periods} of {len(by_period)} periods."
    )
    reason += f" {'But' if gain > 0 else 'Also,'} {', and '.join(failures)}." * bool(failures)
    return TuningValidation(gain > 0 and not failures, gain, current[0], tuned[0], reason)
