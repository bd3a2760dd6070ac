"""Predicts a job's draw from measured runs with the same name, on the same GPU model.

A draw is stored as a ratio to the run's nominal draw, so it also applies to a run with more GPUs or cores.
"""

from policies.contract.events import JobSubmitted, NodeUp
from policies.state.energy_records import DrawHistory
from policies.state.pool import PoolState

MAX_RATIO = 10.0  # a higher one is probably a reading in another unit
NAME_WINDOW_RUNS = 5  # the effective length of the moving average
POOL_WINDOW_RUNS = 200
MIN_POOL_RUNS = 10
PEAK_DECAY = 0.1  # per finished run, towards that run's peak
MIN_PEAK_MARGIN = 0.1
FIRST_PEAK_MARGIN = 0.25  # divided by the number of finished runs


class DrawPredictor:
    def __init__(self, state: PoolState) -> None:
        self._state = state

    def predict_mean_ratio(self, spec: JobSubmitted, node: NodeUp) -> float | None:
        """Return the ratio for the name of `spec`, else the pool's for the GPU model of `node`, else None."""
        draws = self._state.draws
        if spec.name and (history := draws.get(_build_key(spec, node, spec.name))):
            return history.mean_ratio
        history = draws.get(_build_key(spec, node, ""))
        return history.mean_ratio if history and history.run_count >= MIN_POOL_RUNS else None

    def predict_max_ratio(self, spec: JobSubmitted, node: NodeUp) -> float | None:
        """Return an upper bound for hard limits, or None until a run with the name of `spec` has finished.

        A job that states `watts` gets no margin, so that only a higher measurement overrides it.
        """
        history = self._state.draws.get(_build_key(spec, node, spec.name)) if spec.name else None
        if history is None or not history.finished_count:
            return None
        margin = max(FIRST_PEAK_MARGIN / history.finished_count, MIN_PEAK_MARGIN) if spec.watts is None else 0.0
        return min(history.peak_ratio * (1 + margin), max(history.peak_ratio, 1.0))

    def record_run(
        self, spec: JobSubmitted, node: NodeUp, mean_ratio: float, peak_ratio: float | None, is_finished: bool
    ) -> None:
        """Add one attempt. `peak_ratio` is None if it never ran without a limit.

        Only a finished run lowers the peak, since one that ended early may not have reached its full draw.
        """
        if max(mean_ratio, peak_ratio or 0.0) > MAX_RATIO:
            return
        windows = {spec.name: NAME_WINDOW_RUNS} if spec.name else {}
        for name, window in (windows | ({"": POOL_WINDOW_RUNS} if spec.gpu or spec.gpu_memory else {})).items():
            key = _build_key(spec, node, name)
            run_count, mean, finished_count, peak = self._state.draws.get(key) or DrawHistory(0, 0.0)
            mean += (mean_ratio - mean) / min(run_count + 1, window)
            if peak_ratio is not None:
                peak = max(peak_ratio, peak + is_finished * PEAK_DECAY * (peak_ratio - peak))
                finished_count += is_finished
            self._state.put_draw(key, DrawHistory(run_count + 1, mean, finished_count, peak))


def _build_key(spec: JobSubmitted, node: NodeUp, name: str) -> str:
    """Return the key in `PoolState.draws`. An empty `name` means every job. Names cannot contain a tab."""
    return f"{node.gpu_model or 'gpu'}\t{name}" if spec.gpu or spec.gpu_memory else f"\t{name}"
