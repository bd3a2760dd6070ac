"""The public Python API. Each name is imported on first use, so `from lowtide import Client` does not load torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forecasting.grid import GridForecaster
    from forecasting.load.fleet import FleetForecaster
    from policies.contract.decisions import (
        AnyDecision,
        Defer,
        End,
        Place,
        PowerCap,
        Reject,
        Rollback,
        Scale,
        Stop,
        Throttle,
    )
    from policies.errors import InvalidEventError, LowtideError, SettingsError
    from streams.client import Client, DuplicateJobIdError, sign_job
    from streams.history import Model, backtest, explain, export, forecast, read_history, train
    from streams.http.client import NotFoundError
    from streams.http.shapes.jobs import Explanation, Preview
    from streams.http.shapes.nodes import Forecast
    from streams.learning.environment import FleetEnv

__all__ = [
    "AnyDecision",
    "Client",
    "Defer",
    "DuplicateJobIdError",
    "End",
    "Explanation",
    "FleetEnv",
    "FleetForecaster",
    "Forecast",
    "GridForecaster",
    "InvalidEventError",
    "LowtideError",
    "Model",
    "NotFoundError",
    "Place",
    "PowerCap",
    "Preview",
    "Reject",
    "Rollback",
    "Scale",
    "SettingsError",
    "Stop",
    "Throttle",
    "backtest",
    "explain",
    "export",
    "forecast",
    "read_history",
    "sign_job",
    "train",
]
_NAMES_BY_MODULE = {
    "forecasting.grid": ("GridForecaster",),
    "forecasting.load.fleet": ("FleetForecaster",),
    "policies.contract.decisions": (
        "AnyDecision",
        "Defer",
        "End",
        "Place",
        "PowerCap",
        "Reject",
        "Rollback",
        "Scale",
        "Stop",
        "Throttle",
    ),
    "policies.errors": ("InvalidEventError", "LowtideError", "SettingsError"),
    "streams.client": ("Client", "DuplicateJobIdError", "sign_job"),
    "streams.history": ("Model", "backtest", "explain", "export", "forecast", "read_history", "train"),
    "streams.http.client": ("NotFoundError",),
    "streams.http.shapes.jobs": ("Explanation", "Preview"),
    "streams.http.shapes.nodes": ("Forecast",),
    "streams.learning.environment": ("FleetEnv",),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # a type checker would accept every misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                try:
                    return getattr(importlib.import_module(module), name)
                except ModuleNotFoundError as error:
                    from streams.runtime.installation import describe_missing_dependency

                    if message := describe_missing_dependency(f"lowtide.{name}", error):
                        raise ModuleNotFoundError(message, name=error.name) from None
                    raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
