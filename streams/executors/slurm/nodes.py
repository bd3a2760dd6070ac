"""Slurm's nodes and reservations, and the events that mirror them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from policies.contract.events import MAX_GPUS_PER_NODE, NodeDown, NodeDrain, NodeEvent, NodeResume, NodeUp
from policies.contract.values import DAY
from streams.connectors.joblogs.tres import count_gpus, parse_gres, parse_quantity
from streams.executors.slurm.ranges import expand_hosts

SINFO_FORMAT = "%N|%R|%T|%c|%m|%G"
PARTITION_LABEL_PREFIX = "slurm/partition."
MAX_WINDOWS_PER_NODE = 16
RESERVATION_HORIZON_SECONDS = 7 * DAY
# Any other state counts as capacity. After a controller's restart, nodes are briefly `unknown` or not responding (`*`),
# which must not release every deferred job. Slurm sets a node down if that lasts.
UNAVAILABLE_STATE_PREFIXES = ("down", "drain", "fail", "future", "inval", "error")
_RESERVATION = re.compile(r"ReservationName=.*? StartTime=(\d+) EndTime=(\d+) .*?\bNodes=(\S*) (.*)")

ReservedWindows = dict[str, tuple[tuple[int, int], ...]]  # the start and end times, by node


class SlurmNode(NamedTuple):
    cpu: int
    memory: int
    gres: str
    is_available: bool
    partitions: tuple[str, ...]


def parse_nodes(text: str) -> dict[str, SlurmNode]:
    """Return the nodes in `sinfo` rows of SINFO_FORMAT, one for each node and partition. Raises ValueError."""
    nodes: dict[str, SlurmNode] = {}
    for line in text.splitlines():
        name, partition, state, cpu, mebibytes, gres = line.split("|")
        partitions = tuple(sorted((*nodes[name].partitions, partition))) if name in nodes else (partition,)
        is_available = not state.startswith(UNAVAILABLE_STATE_PREFIXES)
        core_count = int(parse_quantity(cpu, "CPUS"))  # `sinfo` prints 1024 as `1K`
        nodes[name] = SlurmNode(core_count, int(mebibytes) * 2**20, gres, is_available, partitions)
    return nodes


def parse_reservations(text: str, now: float) -> ReservedWindows:
    """Return the coming reservations of whole nodes in the output of `scontrol show reservation --oneliner`."""
    windows = defaultdict[str, list[tuple[int, int]]](list)
    for start, end, hosts, details in _RESERVATION.findall(text):
        is_relevant = int(start) < min(int(end), now + RESERVATION_HORIZON_SECONDS) and int(end) > now
        # The start of a floating reservation moves with the clock, and is never reached.
        if is_relevant and hosts != "(null)" and "CoreIDs=" not in details and "TIME_FLOAT" not in details:
            for name in expand_hosts(hosts):
                windows[name].append((int(start), int(end)))
    return {name: tuple(sorted(times)[:MAX_WINDOWS_PER_NODE]) for name, times in windows.items()}


class NodeMirror:
    """Emits events for changes only. It sends no heartbeats, so a pool never declares a Slurm job lost."""

    def __init__(self, region: str, known_names: set[str]) -> None:
        """`known_names` are the nodes that the pool may have. The set is updated in place."""
        self._region, self._known_names = region, known_names
        self.nodes: dict[str, SlurmNode] = {}
        self._windows: ReservedWindows = {}

    def collect_events(self, now: float, nodes: dict[str, SlurmNode], windows: ReservedWindows) -> Iterator[NodeEvent]:
        for name, node in nodes.items():
            if node != (previous := self.nodes.get(name)):
                yield self._build_node_up(now, name, node)
            # A resume cancels no window of an unavailable node, so the windows are sent again when it returns.
            is_back = previous is None or (node.is_available and not previous.is_available)
            if windows.get(name) != self._windows.get(name) or is_back:
                if name in self._known_names:  # one resume ends a window in progress, and a later one cancels the rest
                    yield from (NodeResume(time=time, node=name) for time in (now - 0.002, now - 0.001))
                for start, end in windows.get(name, ()):
                    yield NodeDrain(time=now, node=name, start=start, end=end)
        yield from (NodeDown(time=now, node=name) for name in sorted(self._known_names - nodes.keys()))
        self._known_names.clear()
        self._known_names.update(nodes)
        self.nodes, self._windows = nodes, windows

    def _build_node_up(self, now: float, name: str, node: SlurmNode) -> NodeUp:
        gres = {kind: count for kind, count in parse_gres(node.gres).items() if kind.startswith("gres/gpu")}
        event = NodeUp(
            time=now,
            node=name,
            region=self._region,
            cpu=node.cpu,
            memory=node.memory,
            gpu=min(math.ceil(count_gpus(gres)), MAX_GPUS_PER_NODE),
            labels={PARTITION_LABEL_PREFIX + partition: "true" for partition in node.partitions},
            selector_prefix=PARTITION_LABEL_PREFIX,  # so that no job of another executor is placed on it
            schedulable=node.is_available,
        )
        model = next(iter(gres)).partition(":")[2] if len(gres) == 1 else ""
        return structs.replace(event, gpu_model=model) if model else event
