"""Loading, saving and inference of a trained load network."""

import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from forecasting.errors import ForecastError
from forecasting.load.dimensions import HORIZON_STEPS, ContextWindows, Ints, LoadPrediction, get_horizon_steps
from forecasting.load.features import INPUT_NAMES, LoadFeatures, features
from forecasting.load.network import HybridNetwork, NetworkOutput

SHIPPED_WEIGHTS = Path(__file__).with_name("hybrid.safetensors")
FORMAT_VERSION = 1
MAX_BYTES = 900_000  # a model must fit in one Kafka record
CHUNK_WINDOW_COUNT = 256  # sized to fit the CPU cache


class Model:
    """A network deserialized from `weights`, so that all copies produce identical forecasts."""

    def __init__(self, weights: bytes) -> None:
        self.weights = weights
        self.version = hashlib.sha256(weights).hexdigest()[:12]
        self.network = _deserialize_network(weights)

    @classmethod
    def from_network(cls, network: HybridNetwork) -> "Model":
        tensors = {name: tensor.half() for name, tensor in network.state_dict().items()}
        return cls(safetensors.torch.save({**tensors, "format": torch.tensor(FORMAT_VERSION)}))

    @classmethod
    def load(cls, path: Path | str | None = None) -> "Model":
        """Return the model stored at `path`, or the shipped model if `path` is None."""
        if path is None:
            return _load_shipped_model()
        try:
            with Path(path).open("rb") as file:
                return cls(file.read(MAX_BYTES))
        except OSError as error:
            raise ForecastError(f"Cannot read the model {path}: {error.strerror}.") from error

    def save(self, path: Path | str) -> None:
        Path(path).write_bytes(self.weights)

    def warm_up(self) -> None:
        """Compile the feature kernels, or load them from the cache, to reduce the latency of the first forecast."""
        ends = np.array([0, 64])
        self.predict(ContextWindows(np.zeros(64, np.float32), ends[:1], ends[1:], np.array([60.0]), np.array([True])))

    def predict(self, windows: ContextWindows) -> LoadPrediction:
        """Return the raw network forecast for `windows`, before calibration and range clipping."""
        quantiles = np.empty((len(windows.end), HORIZON_STEPS, 3), np.float32)
        peaks = np.empty((len(windows.end), 3), np.float32)
        for rows, inputs, output in self.run_network(windows):
            last, scale, steps = inputs.last[:, None], inputs.scale[:, None], inputs.linear.shape[1]
            quantiles[rows, :steps] = last[..., None] + scale[..., None] * output.quantiles.numpy()
            quantiles[rows, steps:] = quantiles[rows, steps - 1 : steps]
            peaks[rows] = last + scale * output.peaks.numpy()
        return LoadPrediction(quantiles, peaks[:, 0], peaks[:, -1])

    def run_network(self, windows: ContextWindows) -> Iterator[tuple[Ints, LoadFeatures, NetworkOutput]]:
        """Yield row indices, network inputs and outputs for chunks of `windows` that share a horizon."""
        horizons = get_horizon_steps(windows.step_seconds)
        for horizon in np.unique(horizons).tolist():
            horizon_rows = np.flatnonzero(horizons == horizon)
            for start in range(0, len(horizon_rows), CHUNK_WINDOW_COUNT):
                rows = horizon_rows[start : start + CHUNK_WINDOW_COUNT]
                inputs = features(windows.select_rows(rows), horizon)
                with torch.inference_mode():
                    output = self.network(*map(torch.from_numpy, inputs[: len(INPUT_NAMES)]))
                yield rows, inputs, output


@cache
def _load_shipped_model() -> Model:
    return Model(SHIPPED_WEIGHTS.read_bytes())


def _deserialize_network(weights: bytes) -> HybridNetwork:
    try:
        tensors = safetensors.torch.load(weights)
        if tensors.pop("format").item() != FORMAT_VERSION:
            raise ForecastError("This model was written by another version of Lowtide. Train it again.")
        with torch.random.fork_rng([]):
            network = HybridNetwork(lstm="lstm.bias_hh_l0" in tensors, attention="attention.merge.bias" in tensors)
        network.load_state_dict(tensors)
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ForecastError("This is not a Lowtide model. Give a file that `lowtide train` wrote.") from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ForecastError("This model holds weights that are not finite. Train it again.")
    return network.eval()
