"""Forecast, backtest and train on recorded history: the Python API behind those commands."""

from forecasting.load.model import Model
from streams.formats.tables import ParseOptions
from streams.history.api import TrainingResult, backtest, explain, export, forecast, train
from streams.history.reading import LoadHistory, read_history

__all__ = [
    "LoadHistory",
    "Model",
    "ParseOptions",
    "TrainingResult",
    "backtest",
    "explain",
    "export",
    "forecast",
    "read_history",
    "train",
]
