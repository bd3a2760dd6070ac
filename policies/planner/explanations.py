"""Supports `explain` and previews: a solver session for trial plans, and the saving that more slack would give."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from policies.accounting import reasons
from policies.contract.values import HOUR, format_duration
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.actions import estimate_planned_run
from policies.planner.context import PlannerContext
from policies.planner.solver.arrays import JobPlan
from policies.state.records import Job

if TYPE_CHECKING:
    from policies.planner.solver.session import SolverSession

COUNTERFACTUAL_SLACK_SECONDS = (2 * HOUR, 12 * HOUR)
MAX_RUNNING_JOBS = 2_000


class QuerySession:
    """A solver session with only the running jobs, for use while the planner has none with the current nodes."""

    def __init__(
        self,
        context: PlannerContext,
        create_session: Callable[[], "SolverSession"],
        needs_row: Callable[[Job, "SolverSession"], bool],
    ) -> None:
        self._context, self._create_session, self._needs_row = context, create_session, needs_row
        self.session: SolverSession | None = None  # set to None to discard it
        self._row_versions: dict[str, object] = {}

    def update_rows(self, now: float) -> Iterator[None]:
        """Bring `session` up to date, and yield before each row that is written."""
        state, slot = self._context.state, now // self._context.settings.planner.slot
        if self.session is None or self.session.capacity.version != state.nodes_version:
            self.session, self._row_versions = self._create_session(), {}
            self.session.read_nodes(self._context.get_objective(now))
        session, versions = self.session, self._row_versions
        jobs = {job.id: job for job in islice(state.live_jobs.values(), MAX_RUNNING_JOBS)}
        for job_id in versions.keys() - jobs.keys():
            session.table.remove_job(job_id)
            del versions[job_id]
        for job_id, job in jobs.items():
            version = slot, job.close_time, job.attempt  # `close_time` is that of its latest timeline entry
            if versions.get(job_id) != version:
                yield
                session.table.remove_job(job_id)
                if job.state != "waiting" and self._needs_row(job, session):
                    session.table.put_job(job, now, math.inf, False)
                versions[job_id] = version


def describe_counterfactual(
    session: "SolverSession", now: float, objective: ObjectiveForecast, job: Job, plan: JobPlan, allow_pauses: bool
) -> str | None:
    """Return a sentence on the savings of more slack for `job` relative to `plan`, or None if `plan` is empty."""
    if not plan.pieces:
        return None
    for slack_seconds in COUNTERFACTUAL_SLACK_SECONDS:
        relaxed = session.compute_trial_plan(now, objective, job, math.inf, allow_pauses, slack_seconds)
        if relaxed.pieces and (not plan.is_min_cost or relaxed.cost < plan.cost):
            runs = estimate_planned_run(objective, relaxed), estimate_planned_run(objective, plan)
            if (savings := reasons.format_savings(objective, *runs)).startswith("saves"):
                return f"With {format_duration(slack_seconds)} more slack it {savings}."
    return f"Even {format_duration(COUNTERFACTUAL_SLACK_SECONDS[-1])} more slack would give no significant saving."
