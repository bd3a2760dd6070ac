"""Metrics of a simulation run, and their comparison between runs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from policies.contract.decisions import End
from policies.evaluation.simulation.report import SLOWDOWN_MIN_RUNTIME_SECONDS
from policies.settings.policy import PolicySettings
from streams.formats.event_files import EventFile
from streams.offline.simulation.run import build_simulator, reduce_gc_frequency
from streams.offline.simulation.savings import COST_KEYS

MAX_WAIT_GROWTH = 0.1

GoalWeights = Mapping[str, float]  # by goal


class RunMetrics(NamedTuple):
    """The first five fields are goals to minimize. The others are constraints."""

    carbon: float  # kg
    cost: float
    wait: float  # the mean, in seconds
    slowdown: float
    fairness: float  # inverse of Jain's index; 1 is perfectly fair
    late: int  # includes the jobs past an import's assumed slack
    finished: int
    longest_wait: float  # of jobs without a deadline or `max_delay`, which `late` does not cover


class JobTiming(NamedTuple):
    """Turnaround time and runtime of a finished job."""

    turnaround_seconds: float
    runtime_seconds: float


def measure_run(file: EventFile, settings: PolicySettings) -> RunMetrics:
    tenants: defaultdict[tuple[str, str, str | None], list[JobTiming]] = defaultdict(list)
    longest_wait = 0.0
    with reduce_gc_frequency():
        simulator = build_simulator(file, settings)
        for round_result in simulator.run_rounds():
            for decision in round_result.decisions:
                if type(decision) is End and decision.outcome == "finished":
                    job = simulator.schedulers[decision.pool].state.jobs[decision.job]
                    turnaround = simulator.now - job.submit_time
                    runtime = min(simulator.executors.get_runtime((decision.pool, decision.job)), turnaround)
                    tenants[decision.pool, job.spec.queue, job.spec.user].append(JobTiming(turnaround, runtime))
                    if job.deadline is None and job.max_delay is None:
                        longest_wait = max(longest_wait, round(turnaround - runtime, 3))
        report = simulator.build_report()
    return RunMetrics(
        carbon=report["carbon_kg"],
        cost=sum(report.get(name, 0.0) for name in COST_KEYS),
        wait=max(round(report.get("mean_wait_s", 0.0), 3), 0.0),
        slowdown=report.get("bounded_slowdown", 1.0),
        fairness=compute_unfairness(tenants.values()),
        late=int(report["late_jobs"] + report.get("past_assumed_slack_jobs", 0)),
        finished=int(report["finished"]),
        longest_wait=longest_wait,
    )


def compute_unfairness(tenants: Collection[list[JobTiming]]) -> float:
    """Return the inverse Jain index of the `tenants`' runtime-to-turnaround ratios, weighted by job count."""
    if len(tenants) < 2:
        return 1.0
    counts = np.array([len(jobs) for jobs in tenants])
    turnaround, runtime = np.array([np.mean(jobs, 0) for jobs in tenants]).T
    shares = np.maximum(runtime, SLOWDOWN_MIN_RUNTIME_SECONDS) / np.maximum(turnaround, SLOWDOWN_MIN_RUNTIME_SECONDS)
    return round(float(np.average(shares**2, weights=counts) / np.average(shares, weights=counts) ** 2), 9)


def compute_relative_change(new: float, old: float) -> float:
    """Return the change from `old` to `new`, relative to `abs(old)`. Any change from 0 has magnitude 1."""
    return (new - old) / (abs(old) or abs(new) or 1)


def compute_gain(tuned: RunMetrics, current: RunMetrics, weights: GoalWeights) -> float:
    """Return the mean relative decrease of the goals from `current` to `tuned`, weighted by `weights`."""
    decreases = (
        -weight * compute_relative_change(getattr(tuned, goal), getattr(current, goal))
        for goal, weight in weights.items()
    )
    return sum(decreases) / sum(weights.values())


def compute_constraint_violations(tuned: RunMetrics, current: RunMetrics) -> dict[str, float]:
    """Return each constraint's value by description. A positive value means that `tuned` violates it."""
    allowed_wait = (1 + MAX_WAIT_GROWTH) * current.longest_wait
    return {
        "more jobs are late": (tuned.late - current.late) / max(current.late, 1),
        "fewer jobs finish": (current.finished - tuned.finished) / max(current.finished, 1),
        f"the longest wait grows by over {MAX_WAIT_GROWTH:.0%}": compute_relative_change(
            tuned.longest_wait, allowed_wait
        ),
    }
