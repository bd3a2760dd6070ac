"""The `learned` policy: sets the joint planner's weights once per period. The scheduler still validates each action."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from policies.accounting.actions import PlacementDenial
from policies.contract.decisions import Slot
from policies.grid.forecasts import GridForecastModel
from policies.grid.objective_forecast import ObjectiveForecast
from policies.planner.context import PlannerContext
from policies.planner.interface import (
    Hold,
    JobChange,
    PlanExplanation,
    PlannedCapacity,
    Planner,
    PlannerInputs,
    PoolPlan,
    SetGpuLimit,
)
from policies.planner.joint import JointPlanner
from policies.planner.learned.actions import (
    ABOVE_MEAN_SURCHARGE,
    ACTION_PERIOD_SECONDS,
    BELOW_MEAN_SURCHARGE,
    MAX_SURCHARGE,
    POLICY_ACTIONS,
    ActionValues,
    apply_actions,
)
from policies.planner.learned.network import PolicyNetwork
from policies.planner.learned.observation import (
    INPUTS,
    Floats,
    ObservationBuilder,
    compute_deviations,
    get_next_day_objective,
)
from policies.settings.policy import PolicySettings, SchedulingSettings
from policies.state.pool import PoolState
from policies.state.records import Job

MIN_REPORTED_ACTION = 0.02  # an action of smaller magnitude is omitted from reasons
REPORTED_INPUT_COUNT = 2


class LearnedPlanner(Planner):
    """Wraps a `JointPlanner`. `network` may be the exception that prevented loading it.

    If `network` is None, as in training, the caller drives the planner with `build_observation` and `apply_actions`.
    """

    def __init__(
        self,
        state: PoolState,
        settings: PolicySettings,
        model: GridForecastModel | None,
        network: PolicyNetwork | Exception | None,
    ) -> None:
        self._context, self._settings, self._network = PlannerContext(state, settings, model), settings, network
        self._context.adjust_objective = self._add_surcharge
        self._joint, self._observer = JointPlanner(self._context), ObservationBuilder(state)
        self._values: ActionValues = {}
        self._scheduling: SchedulingSettings | None = None
        self._objective: ObjectiveForecast | None = None  # the latest one that the joint planner read
        self._is_surcharge_applied = False
        self._period: float | None = None
        self._reasons = {False: "", True: ""}  # by `job.is_flexible`

    def build_observation(self, now: float) -> Floats:
        objective = self._objective if self._joint.flexible_jobs else None
        return self._observer.build_observation(now, self._settings, objective)

    def find_below_mean_regions(self, now: float) -> set[str]:
        """Return the regions whose objective in the period from `now` is below their mean for the next day."""
        if (objective := self._objective) is None:
            return set()
        deviations = compute_deviations(get_next_day_objective(now, objective), objective.slot_seconds)
        return {region for region, deviation in zip(objective.regions, deviations, strict=True) if deviation < 0}

    def apply_actions(self, values: Iterable[float]) -> None:
        """Set each of `POLICY_ACTIONS` to the corresponding item of `values`, from -1 to 1."""
        self._values, self._is_surcharge_applied = dict(zip(POLICY_ACTIONS, map(float, values), strict=True)), False
        self._scheduling = apply_actions(self._settings.scheduling, "scheduling", self._values)
        self._joint.update_weights(apply_actions(self._settings.planner, "planner", self._values))

    def configure(self, inputs: PlannerInputs) -> None:
        self._joint.configure(inputs)
        self._settings, self.forecasts = inputs.settings, self._joint.forecasts
        if self._values:
            self.apply_actions(self._values.values())

    def should_plan_job(self, now: float, job: Job) -> bool:
        self._observer.record_ready(job)
        return self._joint.should_plan_job(now, job)

    def observe_change(self, change: JobChange) -> None:
        if change.kind == "started":
            self._observer.record_start(change.job)
        elif change.kind == "stopped":
            self._observer.record_stop(change.job)
        elif change.kind == "ended":
            self._observer.record_end(change.time, change.job)
        self._joint.observe_change(change)

    def plan(self, now: float) -> PoolPlan:
        if self._network is not None and now // ACTION_PERIOD_SECONDS != self._period:
            self._period = now // ACTION_PERIOD_SECONDS
            self._run_inference(now)
        suffix = self._reasons[True]
        actions = [
            action._replace(reason=f"{action.reason} {suffix}") if suffix and isinstance(action, Hold) else action
            for action in self._joint.plan(now).actions
        ]
        return PoolPlan(actions, self._scheduling)

    def get_wake_time(self) -> float:
        return self._joint.get_wake_time()

    def rank_regions(self, now: float, job: Job) -> Sequence[str] | None:
        return self._joint.rank_regions(now, job)

    def check_admission(self, now: float, job: Job, region: str, slots: tuple[Slot, ...]) -> PlacementDenial | None:
        return self._joint.check_admission(now, job, region, slots)

    def choose_gpu_limit(self, now: float, job: Job) -> SetGpuLimit | None:
        return self._joint.choose_gpu_limit(now, job)

    def describe_start(self, now: float, job: Job) -> str:
        # A canary does not change the order of the queue, which both arms share.
        is_affected = job.is_flexible or (now > job.submit_time and not self._context.is_canary)
        return f"{self._joint.describe_start(now, job)} {self._reasons[job.is_flexible] if is_affected else ''}".strip()

    def prepare_explanations(self, now: float) -> Iterator[None]:
        return self._joint.prepare_explanations(now)

    def explain_job(self, now: float, job: Job) -> PlanExplanation | None:
        return self._joint.explain_job(now, job)

    def get_planned_runs(self, now: float, include_running: bool = False) -> Iterable[PlannedCapacity]:
        return self._joint.get_planned_runs(now, include_running)

    def _add_surcharge(self, now: float, objective: ObjectiveForecast) -> None:
        """Add each region's surcharge to `objective.signal` for the rest of the current period."""
        if self._values and (objective is not self._objective or not self._is_surcharge_applied):
            next_day = get_next_day_objective(now, objective)
            is_below_mean = compute_deviations(next_day, objective.slot_seconds) < 0
            values = np.where(is_below_mean, self._values[BELOW_MEAN_SURCHARGE], self._values[ABOVE_MEAN_SURCHARGE])
            period_end_time = (now // ACTION_PERIOD_SECONDS + 1) * ACTION_PERIOD_SECONDS
            slot_count = int(period_end_time // objective.slot_seconds) - objective.first_slot
            surcharges = MAX_SURCHARGE * values * next_day.std(axis=1) * objective.has_signal
            objective.signal = objective.carbon_term + objective.price_term
            objective.signal[:, :slot_count] += surcharges[:, None]
            self._is_surcharge_applied = True
        self._objective = objective

    def _run_inference(self, now: float) -> None:
        try:
            if isinstance(network := self._network, Exception):
                raise network.with_traceback(None)
            assert network
            observation = self.build_observation(now)
            values = network.compute_actions(observation)
            if not np.isfinite(values).all():
                raise ValueError("the network's output is not finite")
            attributions = network.compute_attributions(observation)
            self.apply_actions(values)
            self._reasons = {key: _describe_action(network, values, attributions, key) for key in (False, True)}
            self.degraded = None
        except Exception as error:  # the joint planner works without the network
            self.handled_error = error
            self.apply_actions(np.zeros(len(POLICY_ACTIONS)))
            self.degraded = f"the `lowtide` policy is used, since the learned policy failed: {error}"
            self._reasons = dict.fromkeys((False, True), "The learned policy failed, so the `lowtide` policy decided.")


def _describe_action(network: PolicyNetwork, values: Floats, attributions: Floats, is_flexible: bool) -> str:
    """Return a sentence on the largest of `values` that affects flexible jobs, or queued jobs if not `is_flexible`."""
    candidates = [index for index, action in enumerate(POLICY_ACTIONS) if (action.table != "scheduling") == is_flexible]
    largest = max(candidates, key=lambda index: abs(values[index]))
    if abs(values[largest]) < MIN_REPORTED_ACTION:
        return ""
    descriptions, inputs = list(INPUTS.values()), np.argsort(-attributions[:, largest], kind="stable")
    causes = [descriptions[index] for index in inputs[:REPORTED_INPUT_COUNT] if attributions[index, largest] > 0]
    cause = f"mainly because of {' and '.join(causes)}" if causes else "as it does for average inputs"
    return f"Learned policy {network.version} {POLICY_ACTIONS[largest].describe_value(values[largest])}, {cause}."
