"""Generates the settings reference page from the settings types."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect

from policies.contract.values import DAY, HOUR, MINUTE, parse_duration
from streams.settings.loading import VARIABLE_ALIASES, Settings, get_union_members

INTRODUCTION = f"""# Settings

Settings come from `lowtide.toml` (or `--config FILE`), then `LOWTIDE_*` variables, then flags; the last wins. An
unknown key is rejected with the closest valid name. `lowtide config check` validates a file. A worker applies a changed
file within seconds, and keeps its old settings if the new ones are invalid. Connections (`[kafka]`, `[worker]`,
`[connectors]`) change only at a restart.

Each key with a fixed path has a variable: `objective.cost` is `LOWTIDE_OBJECTIVE_COST`. Its value is TOML, and text
needs no quotes. {" and ".join(f"`{name}` is short for `{key}`" for name, key in VARIABLE_ALIASES.items())}.
Durations, CPU and memory are written [as in events](api.md).

`make docs` writes this page from the code.
"""


def render_settings_reference() -> str:
    return "\n".join([INTRODUCTION, *_render_tables(inspect.type_info(Settings), "")])


def _render_tables(table: inspect.Type, header: str) -> Iterator[str]:
    assert isinstance(table, inspect.StructType)
    rows, subtables = [], []
    for field in table.fields:
        path = f"{header.strip('[]')}.{field.encode_name}".lstrip(".")
        if nested := _find_nested_table(field.type, path):
            subtables.append(nested)
        if not nested or _get_description(field.type):
            default = "" if nested else _format_default(field)
            rows.append(f"| `{field.encode_name}` | {default} | {_format_description(field.type)} |")
    if rows:
        title = f"`{header}`" if header else "Top level"
        yield "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
    for inner, inner_header in subtables:
        yield from _render_tables(inner, inner_header)


def _find_nested_table(info: inspect.Type, path: str) -> tuple[inspect.Type, str] | None:
    """Return the struct type nested in `info` and its TOML header, or None if `info` contains no table."""
    for member in get_union_members(info):
        if isinstance(member, inspect.StructType):
            return member, f"[{path}]"
        if isinstance(member, inspect.DictType) and (inner := _find_nested_table(member.value_type, f"{path}.NAME")):
            return inner
        if isinstance(member, inspect.CollectionType) and (inner := _find_nested_table(member.item_type, path)):
            return inner[0], f"[{inner[1]}]"
    return None


def _get_description(info: inspect.Type) -> str:
    return str((info.extra_json_schema or {}).get("description", "")) if isinstance(info, inspect.Metadata) else ""


def _format_description(info: inspect.Type) -> str:
    choices = [
        f"`{value}`"
        for member in get_union_members(info)
        if isinstance(member, inspect.LiteralType)
        for value in member.values
    ]
    parts = [_get_description(info).rstrip("."), f"One of {', '.join(choices)}" if choices else ""]
    return ". ".join(filter(None, parts)).replace("|", "\\|")


def _format_default(field: inspect.Field) -> str:
    value: Any = field.default
    if field.required:
        return "required"
    if value is msgspec.NODEFAULT or value is None or value == ():
        return "none"
    if isinstance(field.type, inspect.Metadata) and (field.type.extra or {}).get("parse") is parse_duration:
        units = ((DAY, "d"), (HOUR, "h"), (MINUTE, "m"))
        value = next((f"{value / unit:g}{name}" for unit, name in units if value and not value % unit), value)
    return f"`{msgspec.json.encode(value, enc_hook=str).decode()}`"
