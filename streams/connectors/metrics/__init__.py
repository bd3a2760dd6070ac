"""Decodes metrics in external formats.

`MetricDecoder` needs no partition affinity, so any worker may read any partition. It emits partial readings (a counter,
one core, one GPU) in partial columns, which `SampleAssembler` aggregates on the worker that owns the node.
"""

from streams.connectors.metrics.decoder import DecodeResult, MetricDecoder
from streams.connectors.metrics.readings import PARTIAL_COLUMN_PREFIX, MetricColumns
from streams.connectors.metrics.sample_assembler import SampleAssembler

__all__ = ["PARTIAL_COLUMN_PREFIX", "DecodeResult", "MetricColumns", "MetricDecoder", "SampleAssembler"]
