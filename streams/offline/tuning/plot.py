"""Plots the Pareto front, with one panel per pair of goals."""

from itertools import combinations
from math import ceil
from pathlib import Path

from matplotlib.figure import Figure

from streams.offline.tuning.report import LABELS
from streams.offline.tuning.run_metrics import compute_relative_change
from streams.offline.tuning.search import TrialResult
from streams.offline.tuning.time_splits import describe_split
from streams.offline.tuning.tuner import TuningResult

MAX_COLUMNS = 3
MAX_LABELED_POINTS = 12  # points of the front


def plot_front(tuning: TuningResult, path: Path) -> None:
    """Write the plot of `tuning` to `path`. With one goal, the x axis is the trial number."""
    goals, front = list(tuning.search.goals), tuning.front
    pairs: list[tuple[str | None, str]] = [*combinations(goals, 2)] or [(None, goals[0])]
    rows, columns = ceil(len(pairs) / MAX_COLUMNS), min(len(pairs), MAX_COLUMNS)
    figure = Figure(figsize=(max(4.4 * columns, 8), 3.8 * rows + 1), layout="constrained")
    groups = (
        (
            "Late, unfinished or starved jobs",
            [trial for trial in tuning.trials if not trial.is_feasible],
            "x",
            "#dc5252",
            18,
        ),
        (
            "Other trials",
            [trial for trial in tuning.trials if trial.is_feasible and trial not in front],
            "o",
            "#b4bcc2",
            18,
        ),
        ("Pareto front", front, "o", "#0e9384", 36),
        ("Chosen", [tuning.chosen] if tuning.chosen else [], "*", "#e07b24", 200),
    )

    def get_coordinate(point: TrialResult, goal: str | None) -> float:
        if goal is None:
            return point.trial
        return 100 * compute_relative_change(getattr(point.metrics, goal), getattr(tuning.search.current, goal))

    for number, (x_goal, y_goal) in enumerate(pairs, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.axhline(0, color="#7d8a93", linewidth=0.8, label="Current settings")
        if x_goal:
            axes.axvline(0, color="#7d8a93", linewidth=0.8)
        for label, points, marker, colour, size in groups:
            xs, ys = ([get_coordinate(point, goal) for point in points] for goal in (x_goal, y_goal))
            axes.scatter(xs, ys, size, colour, marker=marker, label=label)
        for point in front[:MAX_LABELED_POINTS]:
            position = get_coordinate(point, x_goal), get_coordinate(point, y_goal)
            axes.annotate(str(point.trial), position, (5, 4), textcoords="offset points", fontsize=8)
        axes.set(xlabel=f"{LABELS[x_goal]}, % change" if x_goal else "Trial", ylabel=f"{LABELS[y_goal]}, % change")
    figure.suptitle(f"Trials on {describe_split(tuning.split.training)}. Lower is better.")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2 + columns, frameon=False)
    figure.savefig(path, dpi=110)
