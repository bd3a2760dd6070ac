"""The search space: the goals, and the ranges of the settings that can affect a given history."""

import os
from collections.abc import Mapping
from functools import cache, reduce
from typing import Any, NamedTuple

from msgspec import inspect

from policies.contract.convert import convert_value, suggest_closest_match
from policies.contract.events import JobSubmitted
from policies.contract.values import DAY, HOUR, MINUTE, parse_duration
from policies.errors import LowtideError
from policies.settings.policy import PolicySettings, get_policy_values
from streams.formats.event_files import EventFile
from streams.offline.tuning.run_metrics import GoalWeights, RunMetrics
from streams.settings.loading import iterate_setting_fields, parse_toml_value

SERVICE_WEIGHT = 0.1  # relative changes in wait are about ten times those in carbon
TUNED_TABLES = ("objective", "planner", "scheduling")

SettingChanges = Mapping[str, Any]  # by dotted key, with values in lowtide.toml syntax


class SearchRange(NamedTuple):
    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        """Whether the range spans a factor of 10 or more, and is sampled on a log scale."""
        return 0 < 10 * self.low <= self.high


PLANNER_RANGES = {
    "planner.arrivals": SearchRange(0.5, 1.2),
    "planner.wait_price": SearchRange(0, 0.01),
    "planner.min_saving": SearchRange(0, 0.1),
    "planner.caution": SearchRange(0, 0.3),
    "planner.margin_share": SearchRange(0, 0.1),
    "planner.hedge": SearchRange(0, 0.5),
    "planner.crowding": SearchRange(0.2, 4),
    "planner.price_step": SearchRange(0.02, 0.4),
    "planner.restart_price": SearchRange(1, 4),
}
QUEUE_RANGES = {
    "scheduling.starve_after": SearchRange(12 * HOUR, 10 * DAY),
    "scheduling.firm_within": SearchRange(5 * MINUTE, 12 * HOUR),
    "scheduling.spare": SearchRange(0, 0.25),
    "scheduling.width_weight": SearchRange(0, 0.8),
    "scheduling.history_weight": SearchRange(0, 1),
}


def select_goals(current: RunMetrics, settings: PolicySettings, requested: GoalWeights) -> dict[str, float]:
    """Return the `requested` goal weights, or the default weights of the goals that `current` can improve on."""
    can_improve = {
        "carbon": current.carbon > 0,
        "cost": current.cost != 0,
        "wait": current.wait > 0,
        "slowdown": current.slowdown > 1,
        "fairness": current.fairness > 1,
    }
    if missing := [goal for goal in requested if not can_improve[goal]]:
        raise LowtideError(f"The searched jobs have no {missing[0]} to improve. Choose another --goal.")
    objective = settings.objective
    max_weight = max(objective.carbon, objective.cost) or 1
    default_weights = {"carbon": objective.carbon / max_weight, "cost": objective.cost / max_weight}
    default_weights |= {"wait": SERVICE_WEIGHT, "fairness": SERVICE_WEIGHT}
    if goals := dict(requested) or {
        goal: weight for goal, weight in default_weights.items() if weight and can_improve[goal]
    }:
        return goals
    raise LowtideError("There is nothing to tune: no job waits, and the history has no carbon or cost.")


def select_default_ranges(
    file: EventFile, settings: PolicySettings, current: RunMetrics, goals: GoalWeights
) -> dict[str, SearchRange]:
    """Return the ranges of the settings that affect `file`, except those overridden by environment variables."""
    jobs = [event for event in file.events if type(event) is JobSubmitted]
    flexible = [job for job in jobs if job.deadline is not None or job.max_delay is not None]
    ranges = QUEUE_RANGES.copy() if len(flexible) < len(jobs) or not (current.carbon or current.cost) else {}
    if flexible and (current.carbon or current.cost):
        ranges |= PLANNER_RANGES
    if "carbon" in goals and "cost" in goals and (carbon := settings.objective.carbon):
        ranges["objective.cost"] = SearchRange(carbon / 10, carbon * 10)
    if len({(job.queue, job.user) for job in jobs}) > 1:
        ranges["scheduling.half_life"] = SearchRange(HOUR, 14 * DAY)
    if any(job.runtime is None for job in jobs):
        ranges["scheduling.assumed_runtime"] = SearchRange(5 * MINUTE, DAY)
    return {key: search_range for key, search_range in sorted(ranges.items()) if key not in _list_overridden_keys()}


def parse_range(key: str, text: str, settings: PolicySettings) -> SearchRange:
    """Parse `text`, of the form `LOW..HIGH`, as the search range of `key`."""
    keys = [name for name in _get_tunable_fields() if isinstance(_get_field_type(name), inspect.FloatType)]
    if key not in keys:
        raise LowtideError(
            f"--vary takes a number or duration in [{'], ['.join(TUNED_TABLES)}]{suggest_closest_match(key, keys)}"
        )
    if key in _list_overridden_keys():
        raise LowtideError(f"{_get_variable_name(key)} is set, and would override a tuned `{key}`. Unset it.")
    try:
        bounds = [
            get_setting(apply_changes(settings, {key: parse_toml_value(bound.strip())}), key)
            for bound in text.split("..")
        ]
    except ValueError as error:
        raise LowtideError(f"--vary {key}: {error}") from None
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise LowtideError(f"--vary {key}: write LOW..HIGH, such as 0..0.5 or 10m..2h.")
    return SearchRange(*bounds)


def _list_overridden_keys() -> list[str]:
    return [key for key in _get_tunable_fields() if os.environ.get(_get_variable_name(key))]


def get_setting(settings: PolicySettings, key: str) -> float:
    value: Any = reduce(getattr, key.split("."), settings)
    return float(value)


def format_setting(key: str, value: float) -> float | str:
    """Return `value` rounded and formatted for lowtide.toml. Trials use this value, so the file reproduces them."""
    field_type = _get_tunable_fields()[key].type
    if isinstance(field_type, inspect.Metadata) and (field_type.extra or {}).get("parse") is parse_duration:
        unit, suffix = (HOUR, "h") if value >= 10 * HOUR else (MINUTE, "m") if value >= 5 * MINUTE else (1, "s")
        return f"{round(value / unit)}{suffix}"
    return float(f"{value:.3g}")


def apply_changes(settings: PolicySettings, changes: SettingChanges) -> PolicySettings:
    """Return `settings` with `changes` applied and the canary removed. Raise ValueError if they are invalid."""
    values: dict[str, Any] = get_policy_values(settings) | {"canary": None}
    for key, value in changes.items():
        table, name = key.split(".")
        values[table][name] = value
    return convert_value(values, PolicySettings)


@cache
def _get_tunable_fields() -> dict[str, inspect.Field]:
    return {key: field for key, field in iterate_setting_fields() if key.partition(".")[0] in TUNED_TABLES}


def _get_field_type(key: str) -> inspect.Type:
    field_type = _get_tunable_fields()[key].type
    return field_type.type if isinstance(field_type, inspect.Metadata) else field_type


def _get_variable_name(key: str) -> str:
    return "LOWTIDE_" + key.replace(".", "_").upper()
