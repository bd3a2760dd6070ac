"""Serialization of the nodes' forecast state, for restarts and shard reassignment."""

import zlib
from typing import Any

import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray

from forecasting.errors import ForecastError
from forecasting.load.accuracy_tracker import AccuracyTracker
from forecasting.load.calibration import PeakCalibration
from forecasting.load.dimensions import Ints
from forecasting.load.harvested_load import HarvestedLoad
from forecasting.load.history import OPEN_MINUTES, SampleStore

HEADER = b"lowtide-history-1\n"


def dump_state(
    tracker: AccuracyTracker,
    harvested_load: HarvestedLoad,
    calibrations: dict[str, PeakCalibration],
    nodes: list[str],
    since: float,
    until: float,
) -> bytes:
    history = tracker.history
    tracker.resize_to_history()
    names = [(node, metric) for node in nodes for metric in history.nodes.get(node, {})]
    rows = np.array([history.nodes[node][metric] for node, metric in names], np.int64)
    # The first minute is stored per row, so that one node with clock skew cannot inflate the array.
    first = np.maximum(history.oldest[rows], int(since // 60))
    end = np.minimum(history.newest[rows] + 1, int(until // 60))
    bins = history.read_bins(rows, first, int((end - first).max(initial=0)))
    bins[first[:, None] + np.arange(bins.shape[1]) >= end[:, None]] = np.nan
    nonempty = np.flatnonzero((~np.isnan(bins)).sum(1))
    names = [names[position] for position in nonempty.tolist()]
    rows = rows[nonempty]
    index = {
        "series": names,
        "shares": {
            node: harvested_load.get_recent_changes(node, since) for node in nodes if node in harvested_load.shares
        },
        "calibrations": {metric: calibrations[metric] for _, metric in names if metric in calibrations},
    }
    arrays = {
        "index": np.frombuffer(orjson.dumps(index), np.uint8),
        "first": first[nonempty],
        "bins": bins[nonempty],
        "newest": history.newest[rows],
        "seconds": history.seconds[rows],
        "last": history.last[rows],
        "seen": history.seen[rows],
        "scores": tracker.scores[rows],
    }
    return HEADER + zlib.compress(safetensors.numpy.save(arrays), 1)


def load_state(
    tracker: AccuracyTracker, harvested_load: HarvestedLoad, calibrations: dict[str, PeakCalibration], state: bytes
) -> list[str]:
    if not state.startswith(HEADER):
        raise ForecastError("This saved history has a format that this version of Lowtide cannot read.")
    try:
        arrays = safetensors.numpy.load(zlib.decompress(state[len(HEADER) :]))
    except (zlib.error, safetensors.SafetensorError) as error:
        raise ForecastError("This saved history is damaged.") from error
    index, history = orjson.loads(arrays.pop("index").tobytes()), tracker.history
    for node, changes in index["shares"].items():
        for time, share in changes:
            harvested_load.record_change(node, time, share)
    for metric, fields in index["calibrations"].items():
        if metric not in calibrations or fields["updated"] > calibrations[metric].updated:
            calibrations[metric] = PeakCalibration(**fields)
    rows = np.array([history.get_or_create_row(node, metric) for node, metric in index["series"]], np.int64)
    arrays = {name: array[rows >= 0] for name, array in arrays.items()}
    rows = rows[rows >= 0]
    newer = (history.newest[rows] < 0) | (arrays["seen"] >= history.seen[rows])
    history.restore_bins(rows, arrays["first"], arrays["bins"])
    tracker.resize_to_history()
    for name, column in (("last", history.last), ("seen", history.seen), ("scores", tracker.scores)):
        column[rows[newer]] = arrays[name][newer]
    _restore_second_masks(history, rows, arrays)
    for node in index["shares"]:
        harvested_load.backfill_base_load(node)
    return list(dict.fromkeys(node for node, _ in index["series"] if node in history.nodes))


def _restore_second_masks(history: SampleStore, rows: Ints, arrays: dict[str, NDArray[Any]]) -> None:
    """Restore the per-second bitmasks of `rows` from `arrays`, so that replaying their samples is idempotent."""
    minutes = arrays["newest"][:, None] - np.arange(OPEN_MINUTES)
    age, offset = history.newest[rows, None] - minutes, minutes - arrays["first"][:, None]
    saved, lag = np.nonzero((age >= 0) & (age < OPEN_MINUTES) & (offset >= 0) & (offset < arrays["bins"].shape[1]))
    slots = minutes[saved, lag] % OPEN_MINUTES
    history.seconds[rows[saved], slots] = arrays["seconds"][saved, slots]
