"""Formats InfluxDB line protocol.

InfluxDB fixes a field's type at its first write, so every number is written as a float. Writes are idempotent: a line
depends only on its record, and overwrites any point with the same series and time.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from policies.contract.values import parse_time

_NAME_ESCAPES = str.maketrans({",": r"\,", "=": r"\=", " ": r"\ ", "\n": r"\ ", "\r": r"\ "})
_STRING_ESCAPES = str.maketrans({'"': r"\"", "\\": r"\\", "\n": " ", "\r": " "})
DECISION_TAGS = ("code", "pool", "region", "type")
DECISION_STRING_FIELDS = ("id", "job", "node", "reason", "cause", "outcome", "until")
DECISION_NUMERIC_FIELDS = ("attempt", "cpu", "memory", "gpu", "nodes", "watts")


@lru_cache(2**17)
def escape_name(text: str) -> str:
    """Escape `text` as a tag or field name. A trailing backslash cannot be escaped, so a space is appended."""
    return (text + " " if text.endswith("\\") else text).translate(_NAME_ESCAPES)


def _escape_field_name(text: str) -> str:
    """Escape `text` with backslashes replaced by slashes, since InfluxDB versions parse them differently."""
    return escape_name(text.replace("\\", "/"))


def format_line(measurement: str, tags: Mapping[str, str | None], fields: Mapping[str, Any], nanoseconds: int) -> str:
    tag_set = "".join(f",{tag}={escape_name(value)}" for tag, value in tags.items() if value)
    field_texts = (
        f"{_escape_field_name(field)}={text}" for field, value in fields.items() if (text := _format_value(value))
    )
    return f"{measurement}{tag_set} {','.join(field_texts)} {nanoseconds}"


def _format_value(value: Any) -> str | None:
    if type(value) is str:
        return f'"{value.translate(_STRING_ESCAPES)}"'
    return repr(float(value)) if type(value) in (int, float) and math.isfinite(value) else None


def _to_nanoseconds(time: float) -> int:
    return round(time * 1000) * 1_000_000


def format_metric_lines(columns: Iterable[tuple[str, Iterable[str], Iterable[float], Iterable[float]]]) -> list[str]:
    rows: dict[tuple[str, float], dict[str, float]] = {}
    for metric, nodes, times, values in columns:
        field = _escape_field_name(metric)
        for node, time, value in zip(nodes, times, values, strict=True):
            rows.setdefault((node, time), {})[field] = value
    return [
        f"lowtide_metrics,node={escape_name(node)} {','.join([f'{key}={number!r}' for key, number in fields.items()])} "
        f"{_to_nanoseconds(time)}"
        for (node, time), fields in rows.items()
    ]


def format_forecast_lines(forecast: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line per metric of `forecast`, at its issue time, with the quantiles of the first and last step."""
    issue_nanoseconds = _to_nanoseconds(parse_time(forecast["issued"]))
    for metric, metric_forecast in forecast.items():
        if type(metric_forecast) is dict and "p50" in metric_forecast:
            fields = {"peak": metric_forecast["peak"], "model": metric_forecast.get("model", forecast["model"])}
            for quantile in ("p10", "p50", "p90"):
                fields |= {quantile: metric_forecast[quantile][0], f"{quantile}_15m": metric_forecast[quantile][-1]}
            tags = {"metric": metric, "node": forecast["node"]}
            yield format_line("lowtide_forecasts", tags, fields, issue_nanoseconds)


def format_decision_line(decision: Mapping[str, Any]) -> str:
    """Return the line for `decision`, without its payload.

    Its sequence number is added as nanoseconds, since the decisions of one round share a timestamp.
    """
    fields = {"count": 1} | {field: decision.get(field) for field in DECISION_STRING_FIELDS + DECISION_NUMERIC_FIELDS}
    if slots := decision.get("slots"):
        fields |= {"node": slots[0]["node"], "replicas": len(slots)}
    time = _to_nanoseconds(parse_time(decision["time"])) + int(decision["id"].rpartition("-")[2]) % 1_000_000
    return format_line("lowtide_decisions", {tag: decision.get(tag) for tag in DECISION_TAGS}, fields, time)


def format_savings_line(pool: str, savings: Mapping[str, Any], time: float) -> str | None:
    numbers = dict(_flatten_numbers(savings))
    return format_line("lowtide_savings", {"pool": pool}, numbers, _to_nanoseconds(time)) if numbers else None


def _flatten_numbers(report: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for tag_set, value in report.items():
        if type(value) is dict and not prefix:
            yield from _flatten_numbers(value, f"{tag_set}_")
        elif type(value) in (int, float) and math.isfinite(value):
            yield prefix + tag_set, value
