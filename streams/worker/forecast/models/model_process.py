"""Runs a load model in a child process, so that torch never holds the scheduler's GIL and yields the CPU to it."""

import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from forecasting.errors import ForecastError
from forecasting.load.dimensions import ContextWindows, LoadPrediction
from forecasting.load.series import LoadSeries
from policies.errors import LowtideError
from streams.runtime.process_pool import initialize_child_process

if TYPE_CHECKING:
    from forecasting.load.model import Model

NICE_INCREMENT = 10
ATTRIBUTION_TIMEOUT_SECONDS = 5.0  # for a prediction in progress to end

Attribution = list[tuple[str, float, list[tuple[float, float]]]]
"""The name, share and time spans of each component of a forecast."""


class ModelProcessError(LowtideError):
    """The model's process has exited, or a call has failed in it."""


class ModelProcess:
    """Its methods block, so call them in a thread. The process ends when this object is garbage collected."""

    def __init__(self, weights: bytes | None) -> None:
        """Load `weights`, or the shipped model if it is None. Raises ForecastError if `weights` is invalid."""
        self._weights, self._lock = weights, threading.Lock()
        self.version: str = self._start_process()

    def warm_up(self) -> None:
        """Do nothing, since the process warms up before it reports its version."""

    def predict(self, windows: ContextWindows) -> LoadPrediction:
        with self._lock:
            used_values = windows.values[: windows.end.max(initial=0)]
            prediction: LoadPrediction = self._call_function(_predict_load, windows._replace(values=used_values))
        return prediction

    def compute_attribution(self, series: LoadSeries) -> Attribution:
        """Return the attribution of the forecast of `series`, or an empty list if a prediction blocks the process."""
        if not self._lock.acquire(timeout=ATTRIBUTION_TIMEOUT_SECONDS):
            return []
        try:
            attribution: Attribution = self._call_function(_compute_attribution, series)
        finally:
            self._lock.release()
        return attribution

    def _start_process(self) -> Any:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_calls, args=(child_connection,), daemon=True)
        with child_connection:
            self._process.start()
        return self._send_request(self._weights)

    def _call_function(self, function: Callable[["Model", Any], Any], argument: Any) -> Any:
        if not self._process.is_alive():
            self._start_process()
        return self._send_request((function, argument))

    def _send_request(self, request: Any) -> Any:
        try:
            self._connection.send(request)
            response = self._connection.recv()
        except (EOFError, OSError):
            raise ModelProcessError("The load model's process has exited. It restarts at the next forecast.") from None
        if isinstance(response, Exception):
            raise response
        return response


def _serve_calls(connection: Connection) -> None:
    """Load the weights that `connection` delivers first, and then answer its calls until it is closed."""
    initialize_child_process()
    try:
        try:
            model = _load_model(connection.recv())
        except ForecastError as error:
            return connection.send(error)
        os.nice(NICE_INCREMENT)
        connection.send(model.version)
        while True:
            function, argument = connection.recv()
            try:
                response = function(model, argument)
            except Exception as error:
                response = ModelProcessError(f"{type(error).__name__}.")
                response.add_note(traceback.format_exc())
            connection.send(response)
    except (EOFError, ConnectionError):
        return None


def _load_model(weights: bytes | None) -> "Model":
    from forecasting.load.model import Model

    model = Model(weights) if weights else Model.load()
    model.warm_up()
    return model


def _predict_load(model: "Model", windows: ContextWindows) -> LoadPrediction:
    return model.predict(windows)


def _compute_attribution(model: "Model", series: LoadSeries) -> Attribution:
    from forecasting.load.explain import compute_attribution

    return [(component.name, component.share, component.spans) for component in compute_attribution(model, series)]
