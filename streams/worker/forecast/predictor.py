"""Waits for model inference in a separate thread, so that an exception or a hang does not stop forecasts."""

import asyncio

from forecasting.load.dimensions import ContextWindows, LoadModel, LoadPrediction
from streams.runtime.supervision import describe_error, log
from streams.worker.context import WorkerContext
from streams.worker.forecast.thread import ForecastThread

MODEL_FAILURE_MODE = "model"


class IsolatedPredictor:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._thread = ForecastThread("network")
        self._current_call: tuple[LoadModel, asyncio.Future[LoadPrediction]] | None = None

    async def predict(self, model: LoadModel | None, windows: ContextWindows) -> LoadPrediction | None:
        """Return the prediction of `model` for `windows`, or None if the fallback model must be used."""
        if model is None:
            return None
        if self._current_call and not self._current_call[1].done():
            if self._current_call[0] is model:
                return None
            self._thread = ForecastThread("network")  # the old thread is blocked in the previous model
        modes, timeout_seconds = self._context.modes, self._context.settings.forecasts.model_timeout
        call = asyncio.ensure_future(self._thread.call_function(model.predict, windows))
        call.add_done_callback(lambda future: future.cancelled() or future.exception())
        self._current_call = model, call
        await asyncio.wait([call], timeout=timeout_seconds)
        if not call.done():
            modes.enter_mode(
                MODEL_FAILURE_MODE,
                f"The network has not responded for {timeout_seconds:g} s. A fallback serves forecasts.",
            )
        elif isinstance(error := call.exception(), Exception):
            if MODEL_FAILURE_MODE not in modes.causes:
                log.error("The network failed.", exc_info=error)
            modes.enter_mode(
                MODEL_FAILURE_MODE, f"The network fails, and a fallback serves forecasts. {describe_error(error)}"
            )
        else:
            modes.leave_mode(MODEL_FAILURE_MODE)
            return call.result()
        return None
