"""Records node events, without redundant heartbeats."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from msgspec import structs

from policies.contract.events import NodeDown, NodeDrain, NodeEvent, NodeUp, PoolSwitch
from policies.contract.values import MINUTE
from policies.settings.policy import SchedulingSettings

NodeKey = tuple[str, str]  # pool and name
HEARTBEAT_SAMPLE_SECONDS = 5 * MINUTE


class NodeEventLog:
    def __init__(self, since: float) -> None:
        self.latest: dict[NodeKey, NodeUp] = {}
        self._since = since
        self._prior_events: dict[tuple[NodeKey, type], NodeEvent] = {}  # the last of each type before the period
        self._period_events: defaultdict[NodeKey, list[NodeEvent]] = defaultdict(list)
        self._switches: list[PoolSwitch] = []

    def add_event(self, event: NodeEvent | PoolSwitch) -> None:
        if isinstance(event, PoolSwitch):
            return self._switches.append(event)
        key = event.pool, event.node
        if isinstance(event, NodeUp):
            event = structs.replace(event, running=None if event.running is None else ())
            self.latest[key] = max(event, self.latest.get(key, event), key=attrgetter("time"))
        node_events = self._period_events[key]
        is_window = isinstance(event, NodeDrain) and (event.start or event.end) is not None
        if event.time < self._since and not is_window:  # a window may begin long after its event
            self._prior_events[key, type(event)] = max(
                event, self._prior_events.get((key, type(event)), event), key=_get_time
            )
        elif not (
            node_events
            and 0 <= event.time - node_events[-1].time < HEARTBEAT_SAMPLE_SECONDS
            and _is_equal_except_time(event, node_events[-1])
        ):
            node_events.append(event)
        return None

    def generate_events(self, until: float, scheduling: SchedulingSettings) -> Iterator[NodeEvent | PoolSwitch]:
        """Yield the events to record for the period that ends at `until`.

        A heartbeat timeout becomes `node.down`, because a replay has no heartbeats.
        """
        yield from sorted(self._switches, key=attrgetter("time"))
        prior_events: defaultdict[NodeKey, list[NodeEvent]] = defaultdict(list)
        for (key, _), event in self._prior_events.items():
            prior_events[key].append(event)
        for key, period_events in self._period_events.items():
            last_up: NodeUp | None = None
            for node_event in (*sorted(prior_events[key] + period_events, key=_get_time), None):
                gap_seconds = (
                    (node_event.time if node_event else until) - last_up.time
                    if last_up and last_up.running is not None
                    else 0
                )
                if last_up and gap_seconds > scheduling.lost_after + HEARTBEAT_SAMPLE_SECONDS:
                    yield NodeDown(time=last_up.time + HEARTBEAT_SAMPLE_SECONDS, pool=last_up.pool, node=last_up.node)
                    last_up = None
                if isinstance(node_event, NodeUp):
                    if not (last_up and _is_equal_except_time(node_event, last_up)):
                        yield structs.replace(node_event, running=None)
                    last_up = node_event
                elif node_event:
                    last_up = None if isinstance(node_event, NodeDown) else last_up
                    yield node_event


def _get_time(event: NodeEvent) -> float:
    return event.time


def _is_equal_except_time(first: NodeEvent, second: NodeEvent) -> bool:
    return structs.replace(first, time=second.time) == second
