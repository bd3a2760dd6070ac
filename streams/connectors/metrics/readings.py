"""The validated column buffer to which all metric decoders write."""

import re
from collections import defaultdict

from streams.connectors.dropped_samples import DropCause, DroppedSampleCounter

MetricColumns = dict[str, tuple[list[str], list[float], list[float]]]
"""Parallel lists of nodes, Unix times and values, by metric."""

PARTIAL_COLUMN_PREFIX = "\0"
MAX_CLOCK_SKEW_SECONDS = 600
MAX_READING = 9e18  # DCGM reports a missing reading as a number just above this
MAX_GPU_MIB = 2**24
MAX_GPU_WATTS = 10_000

# Traffic on these is also counted on a physical interface. The PromQL queries use the same pattern.
_VIRTUAL_PREFIXES = (
    "bond|team|vlan|br|virbr|vmbr|cbr|azure|ovs|ovn|dummy|ifb|macvlan|macvtap|ipvl",  # aggregates, bridges and aliases
    "veth|vEthernet|eni|azv|gke|cali|cni|cilium|lxc|kube|nodelocaldns|pod-id-link|docker|podman",  # containers
    "flannel|weave|datapath|antrea|vxlan|genev|tun|ip6tnl|gre|sit|wg|tailscale",  # overlays and tunnels
    "tap|vnet|fwbr|fwln|fwpr",  # virtual machines
)
# OVN-Kubernetes names a pod's interface with 15 hexadecimal digits.
VIRTUAL_INTERFACES = f"all|lo[0-9]*|({'|'.join(_VIRTUAL_PREFIXES)}).*|.*[.][0-9]+|[0-9a-f]{{15}}"
is_virtual_interface = re.compile(VIRTUAL_INTERFACES).fullmatch


def get_partial_column(rule: str, part: str = "") -> str:
    """Return the column name for one `part`, such as a core, of the aggregation rule named `rule`."""
    return f"{PARTIAL_COLUMN_PREFIX}{rule} {part[:64]}"


def create_columns() -> MetricColumns:
    return defaultdict(lambda: ([], [], []))


class ReadingBuffer:
    """Collects valid readings in `columns`, and counts invalid ones as dropped."""

    def __init__(self, drop_counter: DroppedSampleCounter, now: float) -> None:
        self.columns = create_columns()
        self.series_names: set[str] = set()  # all received series, recognized or not
        self.dropped_metrics: set[str] = set()
        self._drop_counter = drop_counter
        self._max_time = now + MAX_CLOCK_SKEW_SECONDS

    def add_reading(self, metric: str, node: str, time: float, value: float, max_value: float = MAX_READING) -> None:
        if not 0 <= value <= max_value:
            self.drop_reading(metric, node, DropCause.OUT_OF_RANGE if value == value else DropCause.NOT_A_NUMBER)
        elif not 0 < time <= self._max_time:
            self.drop_reading(metric, node, DropCause.BAD_TIME)
        else:
            nodes, times, values = self.columns[metric]
            nodes.append(node)
            times.append(time)
            values.append(value)

    def drop_reading(self, metric: str, node: str, cause: DropCause) -> None:
        self.dropped_metrics.add(metric)
        self._drop_counter.record_drop(cause, node)

    def add_fraction(self, metric: str, node: str, time: float, value: float) -> None:
        """Add a reading in [0, 1]. A `value` less than 0.01 outside that range is a rounding error, and is clamped."""
        if 1 < value < 1.01 or -0.01 < value < 0:
            value = float(value > 0)
        self.add_reading(metric, node, time, value, 1)


def divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else float("nan")
