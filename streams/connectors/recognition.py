"""Detects a source that sends series of which none is recognized, as after an exporter renames them."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from policies.contract.values import MINUTE

# Families are tracked separately, so that a working node_exporter does not mask an unsupported GPU exporter.
FAMILY_PREFIXES = {"GPU": ("DCGM_", "nvidia_"), "host": ("node_", "system."), "any": ("",)}
RECOGNITION_TIMEOUT_SECONDS = 5 * MINUTE
MAX_EXAMPLES = 5
MAX_NAME_LENGTH = 100


class FamilyActivity(Struct):
    """The Unix times at which a series family was last received and last produced a reading."""

    received: float = 0
    recognized: float = 0
    examples: list[str] = []


SourceActivity = dict[str, FamilyActivity]  # by family


def get_recognized_families(metrics: Iterable[str]) -> set[str]:
    """Return the series families from which `metrics`, which may be partial columns, are read."""
    return {family for metric in metrics for family in ("any", "GPU" if "gpu" in metric.partition(" ")[0] else "host")}


def record_activity(activity: SourceActivity, names: Collection[str], metrics: Iterable[str], now: float) -> None:
    """Record that the series `names` were received, and that `metrics` were read from them."""
    recognized_families = get_recognized_families(metrics)
    for family, prefixes in FAMILY_PREFIXES.items():
        entry = activity.setdefault(family, FamilyActivity())
        if family in recognized_families:
            entry.recognized, entry.examples = now, []
        elif examples := {name[:MAX_NAME_LENGTH] for name in names if name.startswith(prefixes)}:
            entry.received, entry.examples = now, sorted(examples.union(entry.examples))[:MAX_EXAMPLES]


def describe_unrecognized(activities: Collection[Mapping[str, FamilyActivity]]) -> str:
    """Return a notice if the workers' `activities` for one source show an unrecognized family, else an empty string."""
    for family in FAMILY_PREFIXES:
        entries = [activity[family] for activity in activities if family in activity] or [FamilyActivity()]
        latest = max(entries, key=lambda entry: entry.received)
        if latest.received - max(entry.recognized for entry in entries) > RECOGNITION_TIMEOUT_SECONDS:
            return (
                f"Lowtide recognizes none of its {'' if family == 'any' else family + ' '}series, such as "
                f"{', '.join(latest.examples)}. docs/connectors.md lists the series and fields that are read."
            )
    return ""
