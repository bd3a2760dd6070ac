"""Reads each pod's GPU draw and utilization from dcgm-exporter's series in Prometheus."""

import asyncio
from collections import Counter, defaultdict
from urllib.parse import urlencode

from streams.connectors.history.prometheus import FORM_HEADERS, PrometheusResponse, build_prometheus_client
from streams.connectors.http_client import ServiceError
from streams.connectors.metrics.dcgm import DCGM_SERIES, ENERGY_MILLIJOULES_SERIES, Quantity
from streams.connectors.metrics.readings import MAX_GPU_WATTS
from streams.settings.connectors import PrometheusSettings

PodKey = tuple[str, str]  # namespace and name
PodSeries = dict[PodKey, dict[float, float]]  # values by time
# Unless a scrape job honours labels, `pod` is the exporter's own, and the workload's is in `exported_pod`.
LABELS = "namespace, pod, exported_namespace, exported_pod, UUID, GPU_I_ID"


class PodGpuSource:
    def __init__(self, settings: PrometheusSettings) -> None:
        self.client = build_prometheus_client(settings)
        selector = settings.selector.strip("{}, ")

        def select_gauges(quantity: Quantity) -> str:
            return " or ".join(
                f"{name}{{{selector}}} * {series.scale!r} <= {series.maximum}"
                for name, series in DCGM_SERIES.items()
                if series.quantity == quantity
            )

        counter, window = f"{ENERGY_MILLIJOULES_SERIES}{{{selector}}}", f"[{settings.window:.0f}s]"
        # The counter includes the draw between samples. The gauge applies while it is absent, new or recently reset.
        rate = f"(rate({counter}{window}) / 1000 > 0 <= {MAX_GPU_WATTS})"
        is_stable = f"{counter} and {counter} offset {window[1:-1]} unless resets({counter}{window}) > 0"
        self._watts_query = f"max by ({LABELS}) (({rate} and {is_stable}) or {select_gauges('watts')})"
        gauges = f"{select_gauges('utilization')} or {select_gauges('mig_utilization')}"
        self._utilization_query = f"max by ({LABELS}) ({gauges})"

    async def fetch_range(self, start: float, end: float, step_seconds: int) -> tuple[PodSeries, PodSeries]:
        """Return each pod's watts and mean GPU utilization, at each step from `start` to `end`. Raises ServiceError.

        Pods that share a card, by time or as MIG instances, get equal parts of its draw.
        """
        time_range = {"start": f"{start:.3f}", "end": f"{end:.3f}", "step": str(step_seconds)}
        bodies = [
            await self.client.send_request(
                "/api/v1/query_range", None, FORM_HEADERS, urlencode(time_range | {"query": query}).encode()
            )
            for query in (self._watts_query, self._utilization_query)
        ]
        return await asyncio.to_thread(self._combine_responses, *bodies)

    def _combine_responses(self, watts_body: bytes, utilization_body: bytes) -> tuple[PodSeries, PodSeries]:
        card_watts, card_utilization = self._parse_response(watts_body), self._parse_response(utilization_body)
        pod_counts = Counter((card, time) for _, card, time in card_watts)
        card_counts = Counter((pod, time) for pod, _, time in card_utilization)
        watts: PodSeries = defaultdict(lambda: defaultdict(float))
        utilization: PodSeries = defaultdict(lambda: defaultdict(float))
        for (pod, card, time), value in card_watts.items():
            watts[pod][time] += value / pod_counts[card, time]
        for (pod, _, time), value in card_utilization.items():
            utilization[pod][time] += value / card_counts[pod, time]
        return watts, utilization

    def _parse_response(self, body: bytes) -> dict[tuple[PodKey, str, float], float]:
        """Return the values in `body` by pod, card and time."""
        response: PrometheusResponse = self.client.decode_response(body, PrometheusResponse)
        if response.status != "success" or response.data is None:
            raise ServiceError("Prometheus failed to evaluate the query for pods' GPUs.")
        # An unallocated MIG instance has no `exported_pod`, and must not count as a pod.
        prefix = "exported_" * any("exported_pod" in series.metric for series in response.data.result)
        return {
            ((labels.get(f"{prefix}namespace", ""), labels[f"{prefix}pod"]), labels.get("UUID", ""), time): value
            for labels, values in ((series.metric, series.values) for series in response.data.result)
            if f"{prefix}pod" in labels
            for time, value in values
            if value >= 0
        }
