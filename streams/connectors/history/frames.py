"""Fetches load history as a DataFrame, for `backtest` and `train`."""

import asyncio
import time

import pandas as pd

from policies.contract.values import DAY, MINUTE, format_duration
from policies.errors import LowtideError
from streams.connectors.history.influxql import InfluxHistorySource
from streams.connectors.history.prometheus import PrometheusHistorySource
from streams.connectors.history.source import HistorySamples, HistorySource
from streams.settings.connectors import ConnectorSettings

HISTORY_SOURCES: dict[str, type[PrometheusHistorySource | InfluxHistorySource]] = {
    "prometheus": PrometheusHistorySource,
    "influxdb": InfluxHistorySource,
}
MAX_ROWS = 50_000_000


def fetch_history(
    store: str,
    settings: ConnectorSettings,
    span_seconds: float = 7 * DAY,
    end: float | None = None,
    step_seconds: int = MINUTE,
) -> pd.DataFrame:
    """Fetch `span_seconds` of history before `end` from `store`, a key of `HISTORY_SOURCES`.

    Return the columns `unique_id`, `ds` (UTC, one row per `step_seconds`) and one for each metric.
    """
    end = time.time() if end is None else end
    source = HISTORY_SOURCES[store](settings)
    frames = asyncio.run(_fetch_frames(source, end - span_seconds, end, step_seconds))
    if not frames:
        raise LowtideError(
            f"{source.client.name} at {source.client.url} has no load history "
            f"in those {format_duration(span_seconds)}: it must hold node_exporter, DCGM, Telegraf or Lowtide metrics."
        )
    return pd.concat(frames).sort_values(["unique_id", "ds"], ignore_index=True)


async def _fetch_frames(source: HistorySource, start: float, end: float, step_seconds: int) -> list[pd.DataFrame]:
    frames, row_count = [], 0
    async with source.client:
        async for _, samples in source.fetch_pages(start, end, step_seconds):
            if (row_count := row_count + len(samples)) > MAX_ROWS:
                raise LowtideError(f"That history has over {MAX_ROWS:,} rows: request a shorter time range.")
            if samples:
                frames.append(_build_frame(samples, step_seconds))
    return frames


def _build_frame(samples: HistorySamples, step_seconds: int) -> pd.DataFrame:
    frame = pd.DataFrame(list(samples.values()), dtype="float32")
    frame.insert(0, "unique_id", [node for node, _ in samples])
    step_starts = [int(timestamp // step_seconds * step_seconds) for _, timestamp in samples]
    frame.insert(1, "ds", pd.to_datetime(step_starts, unit="s", utc=True))
    return frame
