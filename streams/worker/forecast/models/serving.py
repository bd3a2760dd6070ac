"""Loads the registry's serving model in this worker, and reloads it when the registry changes."""

import asyncio
from typing import NoReturn

from forecasting.errors import ForecastError
from forecasting.load.fleet import compile_fallback
from streams.kafka.clients import create_consumer, open_kafka_client
from streams.runtime.supervision import log
from streams.worker.context import WorkerContext
from streams.worker.forecast import metrics
from streams.worker.forecast.models.model_process import ModelProcess
from streams.worker.forecast.models.registry import ModelRegistry
from streams.worker.forecast.state import ForecastState
from streams.worker.forecast.thread import ForecastThread

UNUSABLE_MODEL_MODE = "model-unusable"


class ModelServer:
    def __init__(self, context: WorkerContext, state: ForecastState, thread: ForecastThread) -> None:
        self.registry = ModelRegistry(context.settings.kafka)
        self.loaded = asyncio.Event()
        self._context, self._state, self._thread = context, state, thread
        self._loader = ForecastThread("model-loader")
        self._version: str | None = None

    async def run(self) -> NoReturn:
        try:
            await self._follow_registry()
        except Exception:
            if not self.loaded.is_set():  # use the bundled model while the registry is unreadable
                await self._switch_model(None)
            raise

    async def _follow_registry(self) -> NoReturn:
        kafka = self._context.settings.kafka
        async with open_kafka_client(create_consumer(kafka), kafka) as consumer:
            await self.registry.read_to_end(consumer)
            while True:
                if not self.loaded.is_set() or self._version != self.registry.serving_version:
                    await self._switch_model(self.registry.serving_version)
                self._context.modes.leave_mode("models")
                for records in (await consumer.getmany(timeout_ms=5000)).values():
                    self.registry.apply_records(records)

    async def _switch_model(self, version: str | None) -> None:
        await self._thread.call_function(compile_fallback)
        try:
            model = await self._loader.call_function(ModelProcess, self.registry.weights[version] if version else None)
            self._context.modes.leave_mode(UNUSABLE_MODEL_MODE)
        except ForecastError as error:
            self._context.modes.enter_mode(
                UNUSABLE_MODEL_MODE, f"The shipped model serves instead of {version}. {error}"
            )
            model = await self._loader.call_function(ModelProcess, None)
        await self._thread.call_function(self._state.set_model, model)
        await self._loader.call_function(self._state.fleet.warm_up)  # compiles the baselines after the model is active
        metrics.model.info({"version": model.version})
        log.info("Model %s serves load forecasts.", model.version)
        self._version, self._context.model_version = version, model.version
        self.loaded.set()
