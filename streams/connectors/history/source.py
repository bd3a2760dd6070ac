"""The base class of load history sources, with paging and range checks."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterable, Mapping

from policies.errors import InvalidEventError
from streams.connectors.dropped_samples import DROPPED_SAMPLES, DropCause, DroppedSampleCounter
from streams.connectors.hosts import HostResolver
from streams.connectors.http_client import ServiceClient, ServiceError
from streams.settings.connectors import ConnectorSettings

HistorySamples = dict[tuple[str, float], dict[str, float]]
"""Metric values by (node, Unix time)."""

FRACTION_METRICS = frozenset({"cpu", "memory", "gpu", "gpu_memory", "disk_busy"})
SAMPLES_PER_QUERY = 50_000
PROBE_STEP_COUNT = 5
DEFAULT_PAGE_STEP_COUNT = 360
QUERY_TOO_LARGE_STATUSES = (413, 422)  # such as a query that would load more samples than Prometheus allows
MAX_PAGE_STEP_COUNT = 10_000  # Prometheus rejects more than 11,000


class HistorySource(ABC):
    def __init__(
        self, client: ServiceClient, settings: ConnectorSettings, drop_counter: DroppedSampleCounter = DROPPED_SAMPLES
    ) -> None:
        self.client = client
        self._hosts, self._drop_counter = HostResolver(settings), drop_counter

    @abstractmethod
    async def fetch_range(self, start: float, end: float, step_seconds: int) -> HistorySamples:
        """Return one sample per `step_seconds` in [`start`, `end`), which are step-aligned. Raises ServiceError."""

    @abstractmethod
    async def list_series(self, prefixes: Collection[str]) -> list[str]:
        """Return the source's series names, including at least all that start with one of `prefixes`."""

    async def fetch_pages(
        self, start: float, end: float, step_seconds: int
    ) -> AsyncIterator[tuple[float, HistorySamples]]:
        """Yield (page end, samples) from `start` to `end`, oldest first.

        The node count in the last `PROBE_STEP_COUNT` steps determines the page size.
        """
        start, end = start // step_seconds * step_seconds, end // step_seconds * step_seconds
        step_count = PROBE_STEP_COUNT
        if end - start > step_count * step_seconds:
            step_count = _get_page_step_count(
                await self.fetch_range(end - step_count * step_seconds, end, step_seconds), DEFAULT_PAGE_STEP_COUNT
            )
        while start < end:
            page_end = min(start + step_count * step_seconds, end)
            try:
                samples = await self.fetch_range(start, page_end, step_seconds)
            except ServiceError as error:
                if error.status not in QUERY_TOO_LARGE_STATUSES or page_end - start <= step_seconds:
                    raise
                step_count = max(1, int(page_end - start) // step_seconds // 4)
                continue
            yield page_end, samples
            start, step_count = page_end, min(step_count, _get_page_step_count(samples, step_count))

    def _resolve_node(self, labels: Mapping[str, str]) -> str:
        try:
            return self._hosts.resolve_labels(labels)
        except InvalidEventError as error:
            raise InvalidEventError(f"In {self.client.name}, {error}.") from None

    def _add_points(
        self, samples: HistorySamples, node: str, metric: str, points: Iterable[tuple[float, float]]
    ) -> None:
        min_value, max_value, tolerance = (0.0, 1.0, 0.05) if metric in FRACTION_METRICS else (-1e18, 1e18, 0)
        for time, value in points:
            if min_value - tolerance <= value <= max_value + tolerance:
                samples.setdefault((node, time), {})[metric] = min(max(value, min_value), max_value)
            else:
                cause = DropCause.OUT_OF_RANGE if value == value else DropCause.NOT_A_NUMBER
                self._drop_counter.record_drop(cause, node)


def _get_page_step_count(samples: HistorySamples, default: int) -> int:
    node_count = len({node for node, _ in samples})
    return min(max(1, SAMPLES_PER_QUERY // node_count), MAX_PAGE_STEP_COUNT) if node_count else default
