"""The subprocess that fine-tunes and evaluates a candidate model. Its arguments are `DIRECTORY STEPS`.

DIRECTORY contains `history`, `incumbent` (unless it is the bundled model) and optionally `candidate`. If `candidate` is
absent, it is trained and written there. The evaluation result is printed as JSON.
"""

import os
import sys
from pathlib import Path

import orjson

from forecasting.errors import ForecastError
from forecasting.load.fleet import FleetForecaster


def evaluate_candidate(directory: Path, step_count: int) -> dict[str, object]:
    from forecasting.load.model import Model
    from forecasting.load.training.promotion import evaluate_candidate
    from forecasting.load.training.trainer import train_model

    fleet, parent_pid = FleetForecaster(lazy=True), os.getppid()
    series = [
        node_series
        for node in fleet.load_state((directory / "history").read_bytes())
        for node_series in fleet.get_series(node)
    ]
    incumbent = Model.load(directory / "incumbent" if (directory / "incumbent").exists() else None)

    def stop_if_orphaned(completed_steps: int, total_steps: int) -> None:
        if os.getppid() != parent_pid:
            sys.exit(1)

    if not (directory / "candidate").exists():
        train_model(series, incumbent, steps=step_count, progress=stop_if_orphaned).save(directory / "candidate")
    candidate = Model.load(directory / "candidate")
    result = evaluate_candidate(candidate, incumbent, series)
    return {"version": candidate.version, "wins": result.wins, "reason": result.reason}


def main() -> None:
    os.nice(19)
    try:
        result = evaluate_candidate(Path(sys.argv[1]), int(sys.argv[2]))
    except ForecastError as error:
        result = {"wins": False, "reason": str(error)}
    sys.stdout.buffer.write(orjson.dumps(result))


if __name__ == "__main__":
    main()
