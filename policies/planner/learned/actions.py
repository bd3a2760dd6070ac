"""The action space of a learned policy. Each action is in [-1, 1], and 0 leaves the setting unchanged."""

import math
from typing import NamedTuple, TypeVar

from msgspec import structs

from policies.contract.values import HOUR
from policies.settings.section import SettingsSection

SettingsTable = TypeVar("SettingsTable", bound=SettingsSection)
ACTION_PERIOD_SECONDS = 2 * HOUR  # for which the action values are held
MAX_SURCHARGE = 0.5  # at an action of 1, in standard deviations of the region's objective over the next day


class PolicyAction(NamedTuple):
    table: str
    key: str
    max_factor: float | None = None  # the factor at an action of 1; None for a surcharge
    max_value: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.table}.{self.key}"

    def describe_value(self, value: float) -> str:
        if self.max_factor is None:
            verb = "raised" if value > 0 else "lowered"
            return f"{verb} the current cost of regions that are {self.key} than their daily mean"
        return f"set {self.name} to {self.max_factor**value:.2g} times its value"


BELOW_MEAN_SURCHARGE, ABOVE_MEAN_SURCHARGE = PolicyAction("surcharge", "better"), PolicyAction("surcharge", "worse")
WAIT_PRICE, MIN_SAVING = PolicyAction("planner", "wait_price", 8), PolicyAction("planner", "min_saving", 8)
SPARE = PolicyAction("scheduling", "spare", 3)
POLICY_ACTIONS = (
    BELOW_MEAN_SURCHARGE,
    ABOVE_MEAN_SURCHARGE,
    WAIT_PRICE,
    MIN_SAVING,
    PolicyAction("planner", "caution", 3),
    PolicyAction("planner", "crowding", 3, 100),
    PolicyAction("planner", "restart_price", 2, 100),
    SPARE,
    PolicyAction("scheduling", "width_weight", 3),
    PolicyAction("scheduling", "history_weight", 3),
    PolicyAction("scheduling", "firm_within", 8, math.inf),
)
POLICY_ACTION_NAMES = tuple(action.name for action in POLICY_ACTIONS)

ActionValues = dict[PolicyAction, float]


def apply_actions(table: SettingsTable, name: str, values: ActionValues) -> SettingsTable:
    """Return a copy of the settings `table`, named `name`, scaled by its actions in `values`."""
    changes = {
        action.key: min(getattr(table, action.key) * action.max_factor**value, action.max_value)
        for action, value in values.items()
        if action.table == name and action.max_factor
    }
    return structs.replace(table, **changes)
