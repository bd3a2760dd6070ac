"""The columnar records of the samples topic. Each record belongs to one shard."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from streams.kafka.clients import MAX_RECORD_BYTES
from streams.kafka.serialization import pack_record, unpack_record

MIN_ROWS_PER_INDEXED_NODE = 4

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]
SampleColumn = tuple[str, list[str], FloatArray, FloatArray]
"""(metric, nodes, times, values)."""


class SampleBlock(Struct, omit_defaults=True, gc=False):
    """Samples in columnar form. `times` and `values` are float64 arrays, in which NaN is a missing value."""

    nodes: list[str]
    times: bytes
    values: dict[str, bytes]
    node_indexes: bytes = b""  # uint16: each row's index in `nodes`. If it is empty, `nodes` has an item for each row

    @property
    def row_count(self) -> int:
        return len(self.times) // 8

    def get_nodes(self, node_indexes: IndexArray) -> list[str]:
        return list(map(self.nodes.__getitem__, node_indexes.tolist()))

    def iterate_columns(self) -> Iterator[SampleColumn]:
        for metric, node_indexes, times, values in self.iterate_indexed_columns():
            yield metric, self.get_nodes(node_indexes), times, values

    def iterate_indexed_columns(self) -> Iterator[tuple[str, IndexArray, FloatArray, FloatArray]]:
        """Yield (metric, indexes in `nodes`, times, values) for each metric, without its missing values."""
        times = np.frombuffer(self.times, "<f8")
        indexes = np.frombuffer(self.node_indexes, "<u2") if self.node_indexes else np.arange(len(self.nodes))
        node_indexes = indexes.astype(np.int64)
        for metric, packed in self.values.items():
            values = np.frombuffer(packed, "<f8")
            rows = np.flatnonzero(~is_missing) if (is_missing := np.isnan(values)).any() else slice(None)
            yield metric, node_indexes[rows], times[rows], values[rows]


class SampleRecord(Struct, omit_defaults=True, gc=False):
    blocks: list[SampleBlock] = []
    harvested: list[tuple[str, float, float]] = []  # (node, start time, CPU fraction used by bronze jobs)


def unpack_samples(value: bytes | None) -> SampleRecord:
    return unpack_record(value, SampleRecord)


def split_by_shard(
    nodes: Sequence[str],
    times: Any,
    values: Mapping[str, Any],
    get_shard: Callable[[str], int],
    node_indexes: IndexArray | None = None,
) -> Iterator[tuple[int, bytes]]:
    """Yield (shard, encoded record) for the rows of `times`, partitioned by `get_shard` of their node.

    `times` and each item of `values` are lists or arrays, with None or NaN for a missing value. `nodes` has the node of
    each row, unless `node_indexes` gives each row's index in `nodes`.
    """
    names, name_indexes = (nodes, np.arange(len(nodes))) if node_indexes is None else _drop_unused(nodes, node_indexes)
    shards = np.fromiter(map(get_shard, names), np.int16, len(names))
    row_shards, timestamps = shards[name_indexes], np.asarray(times, "<f8")
    arrays = {metric: np.asarray(column, "<f8") for metric, column in values.items()}

    def encode_records(rows: IndexArray) -> Iterator[bytes]:
        columns = {
            metric: selected.tobytes()
            for metric, array in arrays.items()
            if not np.isnan(selected := array[rows]).all()
        }
        block_nodes, block_indexes = _drop_unused(names, name_indexes[rows])
        block = SampleBlock(block_nodes, timestamps[rows].tobytes(), columns)
        if len(rows) >= MIN_ROWS_PER_INDEXED_NODE * len(block_nodes):  # then fewer than 2**16 nodes fit a record
            block.node_indexes = block_indexes.astype("<u2").tobytes()
        else:
            block.nodes = block.get_nodes(block_indexes)
        packed = pack_record(SampleRecord([block]))
        if len(packed) <= MAX_RECORD_BYTES or len(rows) == 1:
            yield packed
        else:
            for half in np.array_split(rows, 2):
                yield from encode_records(half)

    for shard in np.unique(shards).tolist():
        for record in encode_records(np.flatnonzero(row_shards == shard)):
            yield shard, record


def _drop_unused(nodes: Sequence[str], node_indexes: IndexArray) -> tuple[list[str], IndexArray]:
    """Return the items of `nodes` that `node_indexes` refers to, and the indexes into that list."""
    is_used = np.zeros(len(nodes), np.bool_)
    is_used[node_indexes] = True
    return list(map(nodes.__getitem__, np.flatnonzero(is_used).tolist())), (is_used.cumsum() - 1)[node_indexes]
