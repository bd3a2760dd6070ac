"""JSON Schemas generated from the contract types."""

from typing import Any

import msgspec

from policies.contract.decisions import AnyDecision
from policies.contract.events import AnyBatchEvent, AnyJobEvent, AnyNodeEvent, Grid, Metric
from policies.contract.parse import FRACTION_METRICS

DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def build_event_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(AnyJobEvent | AnyNodeEvent | AnyBatchEvent | Metric | Grid)
    _allow_string_values(schema)
    types = schema["$defs"]
    for definition in types.values():
        defaulted = {"time", "values", "type"} if definition["title"] in ("Metric", "Grid") else {"time"}
        definition["required"] = [name for name in definition.get("required", ()) if name not in defaulted]
    metric = types["Metric"]
    metric["additionalProperties"] = metric["properties"].pop("values")["additionalProperties"]
    metric["properties"] |= {name: {"type": "number", "minimum": 0, "maximum": 1} for name in sorted(FRACTION_METRICS)}
    return DIALECT | schema


def build_decision_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(AnyDecision)
    for definition in schema["$defs"].values():
        for name in {"id", "time", "pool"} & definition["properties"].keys():
            del definition["properties"][name]["default"]
            definition["required"] = sorted([*definition["required"], name])
    return DIALECT | schema


def _allow_string_values(schema: Any) -> None:
    """Add "string" to the type of each parsed field in `schema`. msgspec emits only the numeric type."""
    if isinstance(schema, dict) and schema.pop("accepts_string", False):
        schema["type"] = ["number", "string"]
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _allow_string_values(child)
