"""Periodic fine-tuning, and evaluation of each candidate model on held-out history. Runs on the leader only."""

import asyncio
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import orjson
from msgspec.structs import replace

from policies.contract.values import HOUR
from streams.runtime.supervision import log
from streams.worker.context import WorkerContext
from streams.worker.forecast.models.registry import ModelEntry
from streams.worker.forecast.models.serving import ModelServer
from streams.worker.forecast.state import ForecastState
from streams.worker.forecast.thread import ForecastThread

MAX_SERIES_COUNT = 600  # sampled from the leader's own nodes
MIN_HISTORY_MINUTES = 6 * 60  # required for fine-tuning
EVALUATION_TIMEOUT_SECONDS = 2 * HOUR
POLL_INTERVAL_SECONDS = 1.0


class FineTuner:
    def __init__(
        self, context: WorkerContext, state: ForecastState, thread: ForecastThread, model_server: ModelServer
    ) -> None:
        self._context, self._state, self._thread, self._model_server = context, state, thread, model_server
        self._registry = model_server.registry
        self._last_attempt_time = time.time()

    async def run(self) -> NoReturn:
        await self._model_server.loaded.wait()
        last_evaluated: ModelEntry | None = None  # the result is visible only once it is consumed from Kafka
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if not self._context.is_leader():
                continue
            candidates = [entry for entry in self._registry.entries.values() if entry.state == "candidate"]
            if candidates and candidates[0] != last_evaluated:
                await self._evaluate_candidate(candidates[0])
                last_evaluated = candidates[0]
            elif self._is_fine_tuning_due():
                self._last_attempt_time = time.time()
                await self._fine_tune_model()

    def _is_fine_tuning_due(self) -> bool:
        interval_seconds, now = self._context.settings.forecasts.fine_tune_every, time.time()
        last_change_time = max((entry.time for entry in self._registry.entries.values()), default=0)
        return (
            bool(interval_seconds)
            and now > last_change_time + interval_seconds
            and now > self._last_attempt_time + min(interval_seconds, HOUR)
        )

    async def _fine_tune_model(self) -> None:
        incumbent, history = (
            self._registry.serving_version,
            await self._thread.call_function(self._sample_history, MIN_HISTORY_MINUTES),
        )
        if history is None:
            return
        result, weights = await self._run_candidate_process(history, incumbent, None)
        if weights is None:
            log.warning("Fine-tuning produced no candidate. %s", result["reason"])
        elif self._registry.serving_version == incumbent:  # otherwise an operator changed the model
            entry = ModelEntry(result["version"], "candidate", time.time(), "fine-tuning", "")
            await self._record_evaluation(entry, result, weights if result["wins"] else None)

    async def _evaluate_candidate(self, entry: ModelEntry) -> None:
        incumbent, history = self._registry.serving_version, await self._thread.call_function(self._sample_history, 0)
        result = {"wins": False, "reason": "The leader has no history to evaluate it on."}
        if history and (weights := self._registry.weights.get(entry.version)):
            result, _ = await self._run_candidate_process(history, incumbent, weights)
        if self._registry.serving_version != incumbent:
            result = {"wins": False, "reason": "The serving model changed during the evaluation."}
        if self._registry.entries.get(entry.version) == entry:
            await self._record_evaluation(entry, result, None)

    async def _record_evaluation(self, entry: ModelEntry, result: dict[str, Any], weights: bytes | None) -> None:
        entry = replace(
            entry, state="accepted" if result["wins"] else "refused", time=time.time(), reason=result["reason"]
        )
        await self._registry.write_entries(entry, weights=weights)
        log.info("Model %s is %s. %s", entry.version, entry.state, entry.reason)
        self._context.modes.leave_mode("learning")

    def _sample_history(self, min_history_minutes: int) -> bytes | None:
        history = self._state.fleet.history
        history_minutes = (history.newest - history.oldest).tolist()
        nodes = [
            node
            for node, rows in history.nodes.items()
            if history_minutes[next(iter(rows.values()))] >= min_history_minutes
        ]
        random.shuffle(nodes)
        return self._state.fleet.dump_state(self._state.group_nodes(nodes, MAX_SERIES_COUNT)[0]) if nodes else None

    async def _run_candidate_process(
        self, history: bytes, incumbent: str | None, candidate: bytes | None
    ) -> tuple[dict[str, Any], bytes | None]:
        """Return the evaluation result and the candidate's weights. A subprocess isolates the GIL and any crash."""
        with tempfile.TemporaryDirectory(prefix="lowtide-trial-") as directory_name:
            directory = Path(directory_name)
            files = {
                "history": history,
                "incumbent": self._registry.weights.get(incumbent or ""),
                "candidate": candidate,
            }
            for file_name, content in files.items():
                if content:
                    (directory / file_name).write_bytes(content)
            steps = str(self._context.settings.forecasts.fine_tune_steps)
            process = await asyncio.create_subprocess_exec(
                *(
                    sys.executable,
                    "-P",
                    "-m",
                    "streams.worker.forecast.models.candidate_process",
                    directory_name,
                    steps,
                ),
                stdout=asyncio.subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},  # GPUs are reserved for jobs
            )
            try:
                output, _ = await asyncio.wait_for(process.communicate(), EVALUATION_TIMEOUT_SECONDS)
            except TimeoutError:
                output = b""
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
            if not output:
                return {"wins": False, "reason": "The evaluation process failed or timed out."}, None
            candidate_file = directory / "candidate"
            return orjson.loads(output), candidate_file.read_bytes() if candidate_file.exists() else None
