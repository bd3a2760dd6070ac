"""Loads settings from `lowtide.toml`, `LOWTIDE_*` variables and flags, in increasing order of precedence."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import inspect

from policies.contract.convert import convert_value
from policies.errors import SettingsError
from policies.settings.policy import PolicySettings, build_canary_settings
from policies.settings.queue_validation import check_queues
from streams.settings.audit import AuditSettings
from streams.settings.connectors import ConnectorSettings
from streams.settings.forecasts import ForecastSettings
from streams.settings.kafka import KafkaSettings
from streams.settings.slurm import SlurmSettings
from streams.settings.worker import WorkerSettings

DEFAULT_FILE = Path("lowtide.toml")
VARIABLE_ALIASES = {"LOWTIDE_BROKER": "kafka.broker", "LOWTIDE_PORT": "worker.port"}


class Settings(PolicySettings, frozen=True, kw_only=True):
    kafka: KafkaSettings = KafkaSettings()
    worker: WorkerSettings = WorkerSettings()
    forecasts: ForecastSettings = ForecastSettings()
    connectors: ConnectorSettings = ConnectorSettings()
    audit: AuditSettings = AuditSettings()
    slurm: SlurmSettings = SlurmSettings()


def load_settings(file: Path | None = None, flags: Mapping[str, Any] | None = None) -> Settings:
    """Return validated settings. `flags` has dotted keys such as `kafka.broker`; None values are ignored."""
    file = find_settings_file(file)
    data = _read_toml(file) if file else {}
    for key, value in (
        _read_environment_settings()
        | {flag: flag_value for flag, flag_value in (flags or {}).items() if flag_value is not None}
    ).items():
        *tables, leaf_key = key.split(".")
        table = data
        for name in tables:
            if not isinstance(table := table.setdefault(name, {}), dict):
                raise SettingsError(f"`{name}` in {file} must be a table, written [{name}].")
        table[leaf_key] = value
    try:
        settings = convert_value(data, Settings)
        check_queues(settings.queues)
        canary = build_canary_settings(settings) if settings.canary else settings
    except ValueError as error:
        raise SettingsError(f"Bad setting in {file or 'the flags or LOWTIDE_* variables'}: {error}") from None
    if "learned" in (settings.policy, canary.policy):
        check_policy_file(settings)
    return settings


def check_policy_file(settings: PolicySettings) -> None:
    from streams.settings.policy_weights import read_network  # imports numpy

    read_network(settings.policy_file)


def find_settings_file(file: Path | None) -> Path | None:
    return file or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)


def iterate_setting_fields(table: inspect.Type | None = None, prefix: str = "") -> Iterator[tuple[str, inspect.Field]]:
    """Yield the dotted key and the field of each setting in `table` that has a fixed path."""
    type_info = table or inspect.type_info(Settings)
    assert isinstance(type_info, inspect.StructType)
    for field in type_info.fields:
        nested_tables = [member for member in get_union_members(field.type) if isinstance(member, inspect.StructType)]
        if nested_tables:
            yield from iterate_setting_fields(nested_tables[0], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def get_union_members(type_info: inspect.Type) -> list[inspect.Type]:
    if isinstance(type_info, inspect.Metadata):
        return get_union_members(type_info.type)
    if isinstance(type_info, inspect.UnionType):
        return [nested for member in type_info.types for nested in get_union_members(member)]
    return [type_info]


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{file} is not valid TOML in UTF-8: {error}.") from None


def _read_environment_settings() -> dict[str, Any]:
    """Return settings from the environment by dotted key: `LOWTIDE_OBJECTIVE_COST=0` sets `objective.cost`.

    Values are parsed as TOML, except that strings need no quotes.
    """
    fields = dict(iterate_setting_fields())
    keys = VARIABLE_ALIASES | {"LOWTIDE_" + key.replace(".", "_").upper(): key for key in fields}
    values: dict[str, Any] = {}
    for variable, key in keys.items():
        if text := os.environ.get(variable):
            is_text = any(isinstance(member, inspect.StrType) for member in get_union_members(fields[key].type))
            values[key] = text if is_text else parse_toml_value(text)
    return values


def parse_toml_value(text: str) -> Any:
    """Return `text` parsed as a TOML value, or unchanged if it is not valid TOML."""
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        return text
    return value
