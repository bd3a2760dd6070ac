"""Telegraf's `cpu`, `mem`, `net`, `diskio`, `nvidia_smi` and scraped DCGM measurements, as line protocol or JSON."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from msgspec import defstruct

from policies.contract.values import parse_time
from policies.errors import InvalidEventError
from streams.connectors.hosts import HostResolver
from streams.connectors.metrics.dcgm import DCGM_SERIES
from streams.connectors.metrics.exporters import find_column, find_gpu_node
from streams.connectors.metrics.readings import (
    MAX_GPU_MIB,
    MAX_GPU_WATTS,
    ReadingBuffer,
    divide_or_nan,
    get_partial_column,
    is_virtual_interface,
)

FieldGetter = Callable[[Any, str], float | None]
"""Returns the number with a given name from a measurement's encoded fields, or None."""
MeasurementReader = Callable[[ReadingBuffer, float, FieldGetter, Any], None]

NAN = float("nan")
MAX_CACHED_KEY_LENGTH = 1_024

_STRING = r'"(?:[^"\\]++|\\[\s\S])*+"'
_LINE = re.compile(
    rf'[ \t]*+(?:#.*+|((?:[^ \n\\]++|\\.)++) ++((?:[^ \r\n\\"]++|\\.|{_STRING})++)(?: ++(-?\d{{1,19}}))?[ \r]*+|(.*+))'
    r"(?:\n|\Z)"
)
_TAG = re.compile(r",((?:[^,=\\]++|\\.)++)=((?:[^,\\]++|\\.)*+)")
_MEASUREMENT = re.compile(r"(?:[^,\\]++|\\.)*+")
_ESCAPE = re.compile(r"\\([ ,=])")
_QUOTED_OR_ESCAPED = re.compile(rf"\\.|{_STRING}")


# The `prometheus` input names the measurement after the series, or with `metric_version = 2` the field.
_ScrapedFields = defstruct("_ScrapedFields", [(name, Any, None) for name in ("gauge", *DCGM_SERIES)], gc=False)


class JsonFields(_ScrapedFields):  # type: ignore[misc,valid-type]
    """The Telegraf fields that are read. The decoder skips all others."""

    usage_idle: Any = None
    usage_active: Any = None
    available_percent: Any = None
    available: Any = None
    total: Any = None
    used_percent: Any = None
    bytes_recv: Any = None
    bytes_sent: Any = None
    io_time: Any = None
    utilization_gpu: Any = None
    memory_used: Any = None
    memory_total: Any = None
    power_draw: Any = None


def to_unix_seconds(timestamp: float) -> float:
    """Return `timestamp` in seconds, inferring its unit (s, ms, us or ns) from its magnitude."""
    if timestamp < 1e11:
        return timestamp
    return timestamp / (1e9 if timestamp >= 1e17 else 1e6 if timestamp >= 1e14 else 1e3)


class TelegrafParser:
    def __init__(self, hosts: HostResolver) -> None:
        self._hosts = hosts
        self._parse_key_cached = lru_cache(200_000)(self._parse_key)

    def read_lines(self, text: str, receive_time: float, readings: ReadingBuffer) -> None:
        """Add the valid lines of `text` to `readings`, then raise InvalidEventError for the first invalid line."""
        first_error = None
        for key, fields, timestamp, invalid_line in _split_plain_line(text) or _LINE.findall(text):
            try:
                if "=" in fields:
                    parse_key = self._parse_key_cached if len(key) <= MAX_CACHED_KEY_LENGTH else self._parse_key
                    name, read = parse_key(key)
                    readings.series_names.add(name)
                    if read:
                        if '"' in fields or "\\" in fields:
                            fields = _QUOTED_OR_ESCAPED.sub("_", fields)
                        time = to_unix_seconds(float(timestamp)) if timestamp else receive_time
                        read(readings, time, _get_line_field, f",{fields},")
                elif key or invalid_line.strip():
                    raise InvalidEventError(
                        "a line is neither JSON nor line protocol, which reads `name,tag=value field=1.5 timestamp`"
                    )
            except InvalidEventError as error:
                first_error = first_error or error
        if first_error:
            raise first_error

    def read_object(
        self, name: str, tags: Mapping[str, str], fields: JsonFields, timestamp: float | str, readings: ReadingBuffer
    ) -> None:
        if read := self._build_reader(name, tags):
            read(
                readings,
                parse_text_timestamp(timestamp) if isinstance(timestamp, str) else to_unix_seconds(timestamp),
                _get_json_field,
                fields,
            )
        readings.series_names.add(name)

    def _parse_key(self, key: str) -> tuple[str, MeasurementReader | None]:
        """Return the measurement name in the series `key`, and its reader or None."""
        name = _MEASUREMENT.match(key)
        assert name is not None
        tags = {_ESCAPE.sub(r"\1", tag): _ESCAPE.sub(r"\1", value) for tag, value in _TAG.findall(key)}
        return name[0], self._build_reader(name[0], tags)

    def _build_reader(self, name: str, tags: Mapping[str, str]) -> MeasurementReader | None:
        match name:
            case "cpu" if tags.get("cpu", "cpu-total") == "cpu-total":
                return partial(_read_cpu, self._hosts.resolve_labels(tags))
            case "mem":
                return partial(_read_memory, self._hosts.resolve_labels(tags))
            case "net" if not is_virtual_interface(interface := tags.get("interface", "")):
                return partial(_read_network, self._hosts.resolve_labels(tags), interface)
            case "diskio":
                column = get_partial_column("disk_busy", tags.get("name", ""))
                return partial(_read_disk, self._hosts.resolve_labels(tags), column)
            case "nvidia_smi":
                return partial(_read_gpu, self._hosts.resolve_labels(tags), tags.get("index") or tags.get("uuid", ""))
            case "prometheus" | "prometheus_remote_write" if "UUID" in tags or "gpu" in tags:
                return self._build_dcgm_reader({series: series for series in DCGM_SERIES}, tags)
            case _ if name in DCGM_SERIES:
                return self._build_dcgm_reader({"gauge": name}, tags)
        return None

    def _build_dcgm_reader(self, series_by_field: Mapping[str, str], tags: Mapping[str, str]) -> MeasurementReader:
        columns = {name: column for name, series in series_by_field.items() if (column := find_column(series, tags))}
        return partial(_read_dcgm, find_gpu_node(tags, self._hosts), columns)


@lru_cache(4_096)
def parse_text_timestamp(text: str) -> float:
    try:
        return to_unix_seconds(parse_time(text))
    except (ValueError, OverflowError):
        raise InvalidEventError("`timestamp` must be Unix time, or RFC 3339 with an offset") from None


def _split_plain_line(text: str) -> list[tuple[str, str, str, str]] | None:
    """Split `text` without a regular expression if it is one line with no quotes or escapes, else return None."""
    line = text.removesuffix("\n")
    if '"' in line or "\\" in line or "\n" in line or "\r" in line:
        return None
    key, _, remainder = line.partition(" ")
    fields, _, timestamp = remainder.partition(" ")
    is_plain = key[:1].isalpha() and timestamp.isdecimal() and len(timestamp) < 20
    return [(key, fields, timestamp, "")] if is_plain else None


def _get_line_field(fields: str, name: str) -> float | None:
    _, separator, remainder = fields.partition(f",{name}=")
    if not separator:
        return None
    try:
        return float(remainder[: remainder.index(",")].rstrip("iu"))
    except ValueError:
        return NAN


def _get_json_field(fields: JsonFields, name: str) -> float | None:
    value = getattr(fields, name)
    if value is None or type(value) is float:
        return value
    return float(value) if type(value) is int and value.bit_length() < 128 else NAN


def _read_cpu(node: str, readings: ReadingBuffer, time: float, get_field: FieldGetter, fields: Any) -> None:
    if (idle := get_field(fields, "usage_idle")) is not None:
        readings.add_fraction("cpu", node, time, 1 - idle / 100)
    elif (active := get_field(fields, "usage_active")) is not None:
        readings.add_fraction("cpu", node, time, active / 100)


def _read_memory(node: str, readings: ReadingBuffer, time: float, get_field: FieldGetter, fields: Any) -> None:
    """Add the fraction of memory that is unavailable. `used_percent` is a fallback, as it omits unreclaimable cache."""
    if (percent := get_field(fields, "available_percent")) is not None:
        readings.add_fraction("memory", node, time, 1 - percent / 100)
    elif (available := get_field(fields, "available")) is not None and (
        total := get_field(fields, "total")
    ) is not None:
        readings.add_fraction("memory", node, time, 1 - divide_or_nan(available, total))
    elif (used := get_field(fields, "used_percent")) is not None:
        readings.add_fraction("memory", node, time, used / 100)


def _read_network(
    node: str, interface: str, readings: ReadingBuffer, time: float, get_field: FieldGetter, fields: Any
) -> None:
    if (received := get_field(fields, "bytes_recv")) is not None:
        readings.add_reading(get_partial_column("net_in", interface), node, time, received)
    if (sent := get_field(fields, "bytes_sent")) is not None:
        readings.add_reading(get_partial_column("net_out", interface), node, time, sent)


def _read_disk(
    node: str, column: str, readings: ReadingBuffer, time: float, get_field: FieldGetter, fields: Any
) -> None:
    if (milliseconds := get_field(fields, "io_time")) is not None:
        readings.add_reading(column, node, time, milliseconds / 1000)


def _read_gpu(node: str, gpu: str, readings: ReadingBuffer, time: float, get_field: FieldGetter, fields: Any) -> None:
    if (percent := get_field(fields, "utilization_gpu")) is not None:
        readings.add_reading(get_partial_column("gpu", gpu), node, time, percent / 100, 1)
    used, total = get_field(fields, "memory_used"), get_field(fields, "memory_total")
    if used is not None and total is not None:
        readings.add_reading(get_partial_column("gpu_memory", f"used {gpu}"), node, time, used, MAX_GPU_MIB)
        readings.add_reading(get_partial_column("gpu_memory", f"free {gpu}"), node, time, total - used, MAX_GPU_MIB)
    if (watts := get_field(fields, "power_draw")) is not None:
        readings.add_reading(get_partial_column("gpu_watts", gpu), node, time, watts, MAX_GPU_WATTS)


def _read_dcgm(
    node: str,
    columns: Mapping[str, tuple[str, float, float]],
    readings: ReadingBuffer,
    time: float,
    get_field: FieldGetter,
    fields: Any,
) -> None:
    for name, (column, scale, maximum) in columns.items():
        if (value := get_field(fields, name)) is not None:
            readings.add_reading(column, node, time, value * scale, maximum)
