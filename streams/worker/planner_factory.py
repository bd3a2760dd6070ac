"""Creates the configured planner with its forecasting and policy models."""

from forecasting.grid import GridForecaster
from policies.errors import SettingsError
from policies.planner.factory import build_planner
from policies.planner.interface import Planner
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState


def create_planner(state: PoolState, settings: PolicySettings) -> Planner:
    """Return the planner for `settings.policy`. Unreadable learned weights cause a fallback to the heuristic policy."""
    if settings.policy != "learned":
        return build_planner(state, settings, GridForecaster())
    from policies.planner.learned.planner import LearnedPlanner
    from streams.settings.policy_weights import read_network

    try:
        return LearnedPlanner(state, settings, GridForecaster(), read_network(settings.policy_file))
    except SettingsError as error:
        return LearnedPlanner(state, settings, GridForecaster(), error)
