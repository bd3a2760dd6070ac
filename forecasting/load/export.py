"""ONNX export of the load network."""

import importlib.util
import io
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from forecasting.errors import ForecastError
from forecasting.load.dimensions import HORIZON_STEPS
from forecasting.load.features import LoadFeatures, features
from forecasting.load.model import Model
from forecasting.load.network import HybridNetwork
from forecasting.load.series import LoadSeries, SeriesPanel

OPSET = 17
ONNX_INPUTS = LoadFeatures._fields[:-1]
ONNX_OUTPUTS = ("quantiles", "peak")


class DenormalizedNetwork(nn.Module):
    def __init__(self, network: HybridNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        *network_inputs, last, scale = inputs
        output = self.network(*network_inputs)
        return last[:, None, None] + scale[:, None, None] * output.quantiles, last + scale * output.peaks[:, -1]


def export_onnx(model: Model) -> bytes:
    """Return an ONNX graph from `features` to the outputs of `model.predict`, with dynamic series and step axes."""
    if importlib.util.find_spec("onnx") is None:
        raise ForecastError("Exporting needs the onnx extra: pip install '.[onnx]'.")
    panel = SeriesPanel([LoadSeries("", "cpu", np.linspace(0, 1, 100, dtype=np.float32), 60, True)])
    example = features(panel.build_windows(np.zeros(1, np.int64), panel.lengths), HORIZON_STEPS)
    axes = {name: {0: "series"} for name in ONNX_INPUTS + ONNX_OUTPUTS}
    for name in ("paths", "linear", "quantiles"):
        axes[name][1] = "step"
    graph = io.BytesIO()
    # ONNX defines Sinh, but torch's exporter has no mapping for it.
    torch.onnx.register_custom_op_symbolic("aten::sinh", lambda builder, x: builder.op("Sinh", x), OPSET)  # type: ignore[attr-defined]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            DenormalizedNetwork(model.network).eval(),
            tuple(map(torch.from_numpy, example[:-1])),
            graph,  # type: ignore[arg-type]
            input_names=ONNX_INPUTS,
            output_names=ONNX_OUTPUTS,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return graph.getvalue()
