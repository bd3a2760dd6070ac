"""Formats a tuning result as text or JSON."""

from collections.abc import Iterator
from typing import Any

from policies.contract.values import format_duration, format_time
from streams.offline.tuning.run_metrics import RunMetrics, compute_relative_change
from streams.offline.tuning.search import TrialResult
from streams.offline.tuning.space import format_setting, get_setting
from streams.offline.tuning.time_splits import TimeSplit, describe_split
from streams.offline.tuning.tuner import TuningResult
from streams.runtime.text import format_table

MAX_POINTS_SHOWN = 12
LABELS = {
    "carbon": "Carbon",
    "cost": "Cost",
    "wait": "Mean wait",
    "slowdown": "Slowdown",
    "fairness": "Unfairness",
    "late": "Late jobs",
    "finished": "Finished jobs",
    "longest_wait": "Longest wait with no deadline",
}


def format_report(tuning: TuningResult) -> Iterator[str]:
    search, goals = tuning.search, tuning.search.goals
    weights = ", ".join(f"{goal} {weight:g}" for goal, weight in goals.items())
    trials = f"{len(tuning.trials)} trial" + "s" * (len(tuning.trials) > 1)
    yield f"{trials} on {describe_split(tuning.split.training)}. Weights: {weights}."
    if tuning.front:
        yield f"\nThe Pareto front has {len(tuning.front)} of them. Against the current settings:"
        header = ("Trial", *(LABELS[goal] for goal in goals), "Weighted gain")
        rows = (
            (
                trial.trial,
                *(_format_change(trial.metrics, search.current, goal) for goal in goals),
                f"{trial.gain:+.1%}",
            )
            for trial in tuning.front[:MAX_POINTS_SHOWN]
        )
        yield from format_table(header, rows, header)
    if not (tuning.chosen and tuning.verdict):
        yield "\nNo feasible trial beat the current settings, even on the searched jobs."
        return
    yield ""
    changes = (
        (key, format_setting(key, get_setting(search.settings, key)), new) for key, new in tuning.chosen.changes.items()
    )
    header = ("Setting", "Current", f"Trial {tuning.chosen.trial}")
    yield from format_table(header, changes, header[1:])
    yield f"\nValidated on {describe_split(tuning.split.validation)}:"
    old, new = tuning.verdict.current, tuning.verdict.tuned
    metric_names = [name for name in LABELS if getattr(old, name) or getattr(new, name)]
    comparison_rows = (
        (LABELS[name], _format_metric(old, name), _format_metric(new, name), _format_change(new, old, name))
        for name in metric_names
    )
    yield from format_table(("", *header[1:], "Change"), comparison_rows, (*header[1:], "Change"))
    yield f"\n{tuning.verdict.reason}"


def _format_change(new: RunMetrics, old: RunMetrics, name: str) -> str:
    return f"{compute_relative_change(getattr(new, name), getattr(old, name)):+.1%}"


def _format_metric(metrics: RunMetrics, name: str) -> str:
    amount = getattr(metrics, name)
    if name.endswith("wait"):
        return format_duration(amount)
    return f"{amount:,}" if isinstance(amount, int) else f"{amount:,.2f}" + " kg" * (name == "carbon")


def serialize_result(tuning: TuningResult) -> dict[str, Any]:
    verdict = tuning.verdict
    return {
        "trials": len(tuning.trials),
        "goals": dict(tuning.search.goals),
        "searched": _serialize_split(tuning.split.training),
        "validated": _serialize_split(tuning.split.validation),
        "current": tuning.search.current._asdict(),
        "front": [_serialize_trial(point) for point in tuning.front],
        "chosen": tuning.chosen and _serialize_trial(tuning.chosen),
        "verdict": verdict
        and verdict._asdict() | {"current": verdict.current._asdict(), "tuned": verdict.tuned._asdict()},
    }


def _serialize_split(time_split: TimeSplit) -> dict[str, Any]:
    return {"first": format_time(time_split.start), "last": format_time(time_split.end), "jobs": time_split.jobs}


def _serialize_trial(point: TrialResult) -> dict[str, Any]:
    return {"trial": point.trial, "settings": point.changes, "gain": point.gain, **point.metrics._asdict()}
