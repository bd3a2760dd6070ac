"""Summary metrics of a simulated run."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from policies.contract.decisions import AnyDecision, End, Place, Reject, Stop
from policies.contract.events import ActualJobBehavior
from policies.evaluation.simulation.executors import JobKey, SimulatedExecutors
from policies.state.lateness import compute_lateness, get_runtime_overrun
from policies.state.records import Job

SLOWDOWN_MIN_RUNTIME_SECONDS = 10.0
OUTCOMES = ("finished", "failed", "cancelled", "rejected")


class SimulationMetrics:
    """A failed or rejected job with a time limit counts as late, so that dropping jobs cannot improve a score."""

    def __init__(self, executors: SimulatedExecutors, actuals: Mapping[JobKey, ActualJobBehavior]) -> None:
        self._executors = executors
        self._assumed_slack_jobs = {key for key, actual in actuals.items() if actual.max_delay_assumed}
        self._first_starts: dict[JobKey, float] = {}
        self._waits: list[float] = []
        self._runtimes: list[float] = []
        slack_keys = ["past_assumed_slack_jobs"] if self._assumed_slack_jobs else []
        keys = (*OUTCOMES, "late_jobs", *slack_keys, "understated_jobs", "late_understated_jobs", "stops")
        self._counts = dict.fromkeys(keys, 0)
        self._loads: list[tuple[float, float]] = []

    def record_decision(self, now: float, decision: AnyDecision, jobs: dict[str, Job]) -> None:
        if type(decision) is Place:
            self._first_starts.setdefault((decision.pool, decision.job), now)
        elif type(decision) is Stop:
            self._counts["stops"] += 1
        elif type(decision) is End or type(decision) is Reject:
            key, job = (decision.pool, decision.job), jobs[decision.job]
            if job.array and job.array.expanded_count:  # its tasks are counted instead
                return
            self._counts[job.state] += 1
            first_start, is_job_late = self._first_starts.pop(key, math.inf), False
            if job.state != "cancelled" and (job.deadline is not None or job.max_delay is not None):
                end_time = now if job.state == "finished" else math.inf
                is_job_late = self._count_lateness(self._counts, key, job, first_start, end_time)
            if job.state == "finished":
                runtime = min(self._executors.get_runtime(key), now - first_start)
                self._waits.append(now - job.submit_time - runtime)
                self._runtimes.append(runtime)
                if get_runtime_overrun(job, now):
                    self._counts["understated_jobs"] += 1
                    self._counts["late_understated_jobs"] += is_job_late

    def _count_lateness(
        self, counts: dict[str, int], key: JobKey, job: Job, first_start_time: float, end_time: float
    ) -> bool:
        """Add a late `job` to `counts`. Return whether it missed a limit other than an import's assumed `max_delay`."""
        if (lateness := compute_lateness(job, first_start_time, end_time)) is None:
            return False
        is_assumed = lateness.limit == "max_delay" and key in self._assumed_slack_jobs
        counts["past_assumed_slack_jobs" if is_assumed else "late_jobs"] += 1
        return not is_assumed

    def record_sample(self, base_load: float, added_load: float) -> None:
        """Record one CPU sample of `base_load` and `added_load`. It must not precede the first job's arrival."""
        self._loads.append((base_load, added_load))

    def build_report(self, now: float, unfinished: list[tuple[str, Job]]) -> dict[str, float]:
        counts = self._counts.copy()
        for pool, job in unfinished:
            self._count_lateness(counts, (pool, job.id), job, self._first_starts.get((pool, job.id), now), now)
        total = sum(counts[outcome] for outcome in OUTCOMES) + len(unfinished)
        report: dict[str, float] = {"jobs": total, **counts, "unfinished": len(unfinished)}
        if self._waits:
            report |= summarize_waits(self._waits, self._runtimes)
        if self._loads:
            base_loads, added_loads = np.array(self._loads).T
            report["load_before_pct"] = 100 * base_loads.mean()
            report["load_pct"] = 100 * np.minimum(base_loads + added_loads, 1).mean()
            report["overloaded_pct"] = 100 * ((added_loads > 0) & (base_loads + added_loads > 1 + 1e-6)).mean()
        return {name: value if isinstance(value, int) else float(value) for name, value in report.items()}


def summarize_waits(waits: Sequence[float], runtimes: Sequence[float]) -> dict[str, float]:
    """Return wait and slowdown statistics. `waits` and `runtimes` have one entry per finished job, in seconds."""
    slowdowns = np.maximum(np.add(waits, runtimes) / np.maximum(runtimes, SLOWDOWN_MIN_RUNTIME_SECONDS), 1)
    return {
        "mean_wait_s": float(np.mean(waits)),
        "max_wait_s": float(max(waits)),
        "bounded_slowdown": float(slowdowns.mean()),
    }


def is_late(job: Job, first_start: float, end: float) -> bool:
    return compute_lateness(job, first_start, end) is not None
