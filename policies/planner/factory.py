"""Maps the `policy` setting to a planner."""

from policies.grid.forecasts import GridForecastModel
from policies.planner.baselines import ImmediatePlanner, ThresholdPlanner
from policies.planner.context import PlannerContext
from policies.planner.interface import Planner
from policies.planner.joint import JointPlanner
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState


def build_planner(state: PoolState, settings: PolicySettings, model: GridForecastModel | None = None) -> Planner:
    """Return the planner of `settings.policy`.

    Without a `model`, it uses only the values that the feeds publish. `learned` requires a network, so this function
    maps it to its fallback planner.
    """
    context, policy = PlannerContext(state, settings, model), settings.policy
    if policy in ("lowtide", "learned", "best-window"):
        return JointPlanner(context, can_replan=policy != "best-window")
    if policy == "threshold":
        return ThresholdPlanner(context)
    return ImmediatePlanner(context, selects_region=policy == "cleanest-region")


def warm_up_solver() -> None:
    """Compile the solver, or load it from numba's cache, so that the first flexible job is not delayed."""
    from policies.planner.solver import rounds

    rounds.warm_up_kernels()
