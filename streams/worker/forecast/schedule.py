"""Tracks when each node's next forecast is due, and when its last sample arrived."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from policies.contract.values import MINUTE

IDLE_TIMEOUT_SECONDS = 20 * MINUTE  # periodic forecasts stop after this time without a sample
MIN_INTERVAL_SECONDS = 2.0  # between two forecasts of one node
TIMER_SLACK_SECONDS = 5.0  # lets a sample that arrives once a minute trigger the forecast before the timer does


@dataclass(slots=True)
class NodeSchedule:
    last_sample_time: float
    last_forecast_time: float | None = None
    due_time: float = 0.0


class ForecastSchedule:
    """Each node has a fixed phase within the minute, which spreads the inference load."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeSchedule] = {}

    def record_samples(self, nodes: Iterable[str], sample_time: float) -> None:
        for node in nodes:
            self.nodes.setdefault(node, NodeSchedule(sample_time)).last_sample_time = sample_time

    def get_due_nodes(self, now: float, urgent_nodes: Collection[str]) -> list[str]:
        """Return the nodes without a forecast, followed by those whose timer expired or that are in `urgent_nodes`."""
        new_nodes, due_nodes = [], []
        for node, entry in self.nodes.items():
            if entry.last_forecast_time is None:
                new_nodes.append(node)
            elif not entry.last_forecast_time <= now < entry.last_forecast_time + MIN_INTERVAL_SECONDS:
                is_timer_due = (
                    not entry.last_forecast_time <= now < entry.due_time
                    and now - entry.last_sample_time < IDLE_TIMEOUT_SECONDS
                )
                if is_timer_due or node in urgent_nodes:
                    due_nodes.append(node)
        return new_nodes + due_nodes

    def record_forecasts(self, nodes: Iterable[str], now: float) -> None:
        for node in nodes:
            entry = self.nodes[node]
            is_on_time = entry.due_time <= now < entry.due_time + MINUTE / 2
            entry.due_time = (
                entry.due_time + MINUTE
                if is_on_time
                else now + MINUTE + TIMER_SLACK_SECONDS * (entry.last_forecast_time is not None)
            )
            entry.last_forecast_time = now

    def invalidate_forecasts(self, nodes: Iterable[str]) -> None:
        for node in self.nodes.keys() & nodes:
            self.nodes[node].last_forecast_time = None

    def get_inactive_nodes(self, cutoff_time: float) -> list[str]:
        return [node for node, entry in self.nodes.items() if entry.last_sample_time < cutoff_time]
