"""Publishes the samples of a history source as `metric` events."""

import asyncio
import time

from policies.contract.values import HOUR, MINUTE
from streams.connectors.event_publisher import EventPublisher
from streams.connectors.history.source import HistorySamples, HistorySource
from streams.connectors.http_client import ServiceError
from streams.connectors.recognition import (
    FAMILY_PREFIXES,
    RECOGNITION_TIMEOUT_SECONDS,
    SourceActivity,
    describe_unrecognized,
    get_recognized_families,
    record_activity,
)
from streams.connectors.status import ConnectorStatus

SCRAPE_LAG_SECONDS = 2.0  # delay between a scrape's timestamp and its availability to queries
MAX_CATCH_UP_SECONDS = 6 * HOUR


class HistoryPoller:
    def __init__(self, source: HistorySource, publisher: EventPublisher, status: ConnectorStatus) -> None:
        self._source, self._publisher, self._status = source, publisher, status
        self._cursor_key = f"{status.name} {status.source}"
        self._diagnosed_families: set[str] = set()  # families without readings at the last check
        self._next_diagnosis_time = 0.0

    async def backfill_history(self, span_seconds: float) -> None:
        """Publish the `span_seconds` of history before the first start, resuming from the saved cursor."""
        if (first_start := self._publisher.get_cursor(f"{self._cursor_key} first start")) is None:
            await self._publisher.save_cursor(f"{self._cursor_key} first start", first_start := time.time())
        await self._publish_range(
            max(self._publisher.get_cursor(self._cursor_key) or 0, first_start - span_seconds), first_start, MINUTE
        )

    async def poll_source(self, interval_seconds: int) -> None:
        """Publish the samples since the saved cursor, one per `interval_seconds`."""
        end = time.time() - SCRAPE_LAG_SECONDS + interval_seconds
        start = max(self._publisher.get_cursor(self._cursor_key) or end - interval_seconds, end - MAX_CATCH_UP_SECONDS)
        await self._publish_range(
            start, end, interval_seconds, "No node_exporter or DCGM series is found: check the address and `selector`."
        )

    async def _publish_range(self, start: float, end: float, step_seconds: int, empty_notice: str = "") -> None:
        metrics, page_count = set[str](), 0
        async for page_end, samples in self._source.fetch_pages(start, end, step_seconds):
            await self._publisher.publish_events("metric", await asyncio.to_thread(_build_events, samples))
            await self._publisher.save_cursor(self._cursor_key, page_end)
            metrics.update(*samples.values())
            page_count += 1
            if samples:
                self._status.sent, self._status.until = self._status.sent + len(samples), page_end
        if page_count:
            await self._update_notice(metrics, empty_notice)

    async def _update_notice(self, metrics: set[str], empty_notice: str) -> None:
        """Set the status notice to the source's series in families that produced none of `metrics`.

        The query runs at most once per `RECOGNITION_TIMEOUT_SECONDS`, unless those families change.
        """
        missing_families, now = FAMILY_PREFIXES.keys() - get_recognized_families(metrics), time.time()
        if missing_families == self._diagnosed_families and now < self._next_diagnosis_time:
            return
        self._diagnosed_families, self._next_diagnosis_time = missing_families, now + RECOGNITION_TIMEOUT_SECONDS
        prefixes = sorted(prefix for family in missing_families for prefix in FAMILY_PREFIXES[family])
        try:
            names = await self._source.list_series(prefixes) if prefixes else []
        except ServiceError as error:  # the samples were published, so the poll has not failed
            self._status.notice = f"Its series cannot be listed, to check for unrecognized ones. {error}"
            return
        activity: SourceActivity = {}
        record_activity(activity, names, metrics, now)
        self._status.notice = " ".join(
            filter(None, (describe_unrecognized([activity]), "" if metrics else empty_notice))
        )


def _build_events(samples: HistorySamples) -> list[dict[str, str | float]]:
    return [{**values, "node": node, "time": timestamp} for (node, timestamp), values in samples.items()]
