"""Maps node_exporter and DCGM series to metric columns."""

from collections.abc import Mapping

from streams.connectors.hosts import HostResolver
from streams.connectors.metrics.dcgm import DCGM_SERIES, Quantity
from streams.connectors.metrics.readings import MAX_READING, get_partial_column, is_virtual_interface

_MEMORY_AVAILABLE, _MEMORY_TOTAL = get_partial_column("memory", "available"), get_partial_column("memory", "total")


def find_column(name: str, labels: Mapping[str, str]) -> tuple[str, float, float] | None:
    """Return (column, scale, maximum scaled value) for the series `name` with `labels`, or None if it is unused."""
    match name:
        case "node_cpu_seconds_total" if labels.get("mode") == "idle":
            return get_partial_column("core_idle", labels.get("cpu", "")), 1, MAX_READING
        case "node_memory_MemAvailable_bytes":
            return _MEMORY_AVAILABLE, 1, MAX_READING
        case "node_memory_MemTotal_bytes":
            return _MEMORY_TOTAL, 1, MAX_READING
        case "node_network_receive_bytes_total" if not is_virtual_interface(device := labels.get("device", "")):
            return get_partial_column("net_in", device), 1, MAX_READING
        case "node_network_transmit_bytes_total" if not is_virtual_interface(device := labels.get("device", "")):
            return get_partial_column("net_out", device), 1, MAX_READING
        case "node_disk_io_time_seconds_total":
            return get_partial_column("disk_busy", labels.get("device", "")), 1, MAX_READING
    if (series := DCGM_SERIES.get(name)) and (column := _get_dcgm_column(series.quantity, labels)):
        return column, series.scale, series.maximum
    return None


def find_gpu_node(labels: Mapping[str, str], hosts: HostResolver) -> str:
    """Return the node for a DCGM series' `labels`. The exporter's host label takes precedence over the scraper's."""
    if any(labels.get(name) and name in hosts.labels for name in ("Hostname", "hostname")):
        labels = {name: value for name, value in labels.items() if name not in ("host", "host.name")}
    return hosts.resolve_labels(labels)


def _get_dcgm_column(quantity: Quantity, labels: Mapping[str, str]) -> str | None:
    """Return the per-device column of `quantity`, so that readings repeated for each pod are deduplicated."""
    match quantity:
        case "utilization" if not labels.get("GPU_I_ID"):
            return get_partial_column("gpu", _get_instance_id(labels))
        case "mig_utilization" if labels.get("GPU_I_ID"):
            return get_partial_column("gpu", _get_instance_id(labels))
        case "memory_used":
            return get_partial_column("gpu_memory", f"used {_get_instance_id(labels)}")
        case "memory_free":
            return get_partial_column("gpu_memory", f"free {_get_instance_id(labels)}")
        case "watts":  # each MIG instance reports its device's total power
            return get_partial_column("gpu_watts", _get_device_id(labels))
    return None


def _get_device_id(labels: Mapping[str, str]) -> str:
    return labels.get("gpu") or labels.get("UUID", "")


def _get_instance_id(labels: Mapping[str, str]) -> str:
    return f"{_get_device_id(labels)}/{labels.get('GPU_I_ID', '')}"
