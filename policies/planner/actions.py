"""Converts the solver's plan for one job into a planner action and its start options."""

import math

from policies.accounting import reasons
from policies.accounting.actions import Pause, StartWindow
from policies.accounting.reasons import RunEstimate, estimate_run
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.interface import Hold, Release
from policies.planner.solver.arrays import JobPlan
from policies.settings.carbon import PlannerSettings
from policies.state.accounting_records import StartOption
from policies.state.records import Job, PlannedRun

MAX_OPTIONS = 8
START_TOLERANCE_SLOTS = 1e-6


def estimate_planned_run(objective: ObjectiveForecast, plan: JobPlan) -> RunEstimate:
    return estimate_run(objective, plan.pieces, plan.kilowatts[plan.pieces[0][0]])


def build_waiting_action(
    objective: ObjectiveForecast, job: Job, plan: JobPlan, now: float, is_overdue: bool, window: StartWindow | None
) -> Hold | Release:
    """Return a `Hold` if `plan` starts after `now` to lower the objective, and otherwise a `Release`.

    The release allows all of the job's regions if `job` has insufficient slack or capacity, or if `is_overdue`.
    """
    if not plan.pieces:
        return Release(job, window=window)
    slot_seconds, (region_index, start, _) = objective.slot_seconds, plan.pieces[0]
    if not plan.is_min_cost:
        return Release(job, order=max(start * slot_seconds, now), window=window)
    is_deferred = start > now / slot_seconds + START_TOLERANCE_SLOTS
    regions = None if is_overdue or plan.slack < plan.margin else (objective.regions[region_index],)
    if not is_deferred and job.account and job.account.options:  # the recorded options explain the deferral
        return Release(job, regions, order=now, window=window)
    planned, immediate = estimate_planned_run(objective, plan), _estimate_immediate_run(objective, plan, now)
    options = _build_options(objective, plan, planned, immediate)
    if not is_deferred:
        return Release(job, regions, order=now, window=window, options=options)
    runs = tuple(
        PlannedRun(objective.regions[index], run_start * slot_seconds, run_end * slot_seconds)
        for index, run_start, run_end in plan.pieces
    )
    code, reason = reasons.describe_deferral(objective, job, now, planned, immediate, runs[-1].end)
    return Hold(job, planned.start, code, reason, runs, window, options)


def get_start_window(job: Job, plan: JobPlan, now: float, settings: PlannerSettings) -> StartWindow:
    """Return the window of the next start of `job`, given a `plan` that was computed at `now`."""
    restart_seconds = settings.restart * (job.spec.pausable and job.attempt > 0)
    is_unbounded = job.runtime_bound in (None, math.inf)
    duration = math.inf if is_unbounded else plan.max_work_slots * settings.slot + restart_seconds
    return StartWindow(now + plan.slack * settings.slot - restart_seconds, duration)


def build_pause(objective: ObjectiveForecast, job: Job, plan: JobPlan, now: float, window: StartWindow) -> Pause:
    current = _estimate_contiguous_run(objective, plan, objective.index[job.region], now / objective.slot_seconds)
    planned = estimate_planned_run(objective, plan) if plan.pieces else None
    is_migration = planned is not None and planned.region != job.region and planned.start <= now + 1
    reason = reasons.describe_pause(objective, now, planned, current)
    resume = planned and (planned.region, planned.start)
    return Pause(job, "migrated" if is_migration else "paused", reason, window, resume)


def _estimate_contiguous_run(objective: ObjectiveForecast, plan: JobPlan, index: int, start: float) -> RunEstimate:
    return estimate_run(objective, [(index, start, start + plan.remaining_slots)], plan.kilowatts[index])


def _estimate_immediate_run(objective: ObjectiveForecast, plan: JobPlan, now: float) -> RunEstimate:
    """Return the estimate for a run of `plan` from `now` in its lowest-objective region, ignoring capacity."""
    indexes = [index for index, kilowatts in enumerate(plan.kilowatts) if kilowatts >= 0]
    best_index = indexes[0]
    if len(indexes) > 1:
        best_index = min(indexes, key=objective.get_mean_signals(plan.remaining_slots).__getitem__)
    return _estimate_contiguous_run(objective, plan, best_index, now / objective.slot_seconds)


def _build_options(
    objective: ObjectiveForecast, plan: JobPlan, planned: RunEstimate, immediate: RunEstimate
) -> tuple[StartOption, ...]:
    """Return the options for `planned`, `immediate`, and the lowest-cost contiguous run in each other region."""
    slot_hours = objective.slot_seconds / 3600  # converts a score to average kWh

    def build_option(run: RunEstimate, score: float | None, label: str) -> StartOption:
        carbon_kg, cost = _round_value(run.carbon_kg), _round_value(run.cost)
        return StartOption(run.region, run.start, carbon_kg, cost, _round_value(score and score * slot_hours), label)

    options = [build_option(planned, plan.cost, "chosen")]
    if (immediate.region, immediate.start) != (planned.region, planned.start):
        index = objective.index[immediate.region]
        mean_signal = objective.get_mean_signals(plan.remaining_slots)[index]
        options.append(build_option(immediate, mean_signal * plan.remaining_slots * plan.kilowatts[index], "now"))
    alternatives = sorted(
        (cost, index) for index, cost in enumerate(plan.best_cost) if cost < math.inf and index != plan.pieces[0][0]
    )
    for cost, index in alternatives[: MAX_OPTIONS - 2]:
        run = _estimate_contiguous_run(objective, plan, index, plan.best_start[index])
        options.append(build_option(run, cost, "other"))
    return tuple(options)


def _round_value(value: float | None) -> float | None:
    return None if value is None else (value * 1e6 + 0.5) // 1 / 1e6  # several times faster than `round`
