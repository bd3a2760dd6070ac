"""Runs one simulation of an event file."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import msgspec
from threadpoolctl import threadpool_limits

from policies.contract.events import Metric
from policies.evaluation.oracle.realized_run import RealizedJobs
from policies.evaluation.simulation.simulator import Simulator
from policies.evaluation.simulation.slurm_simulator import SlurmSimulator
from policies.queries.canary_report import build_canary_report
from policies.settings.policy import PolicySettings
from streams.formats.audit.hash_chain import NO_MODEL, HashChainEncoder
from streams.formats.event_files import EventFile
from streams.offline.simulation.savings import find_saving_limits
from streams.offline.simulation.trace import SimulationTrace
from streams.offline.simulation.variations import ScenarioVariation
from streams.worker.planner_factory import create_planner

if TYPE_CHECKING:
    from streams.offline.simulation.load import SimulatedLoadForecaster

AS_RECORDED = ScenarioVariation()


class SimulationResult(NamedTuple):
    report: dict[str, float]
    problems: list[str]  # records that could not be used
    canaries: list[dict[str, Any]]  # one for each pool
    trace: SimulationTrace | None
    saving_limits: list[str]
    unit_warnings: list[str]


def build_simulator(file: EventFile, settings: PolicySettings) -> Simulator:
    return Simulator(file.events, file.actuals, settings, create_planner, _build_forecaster(file))


def _build_forecaster(file: EventFile) -> "SimulatedLoadForecaster | None":
    if not any(type(event) is Metric for event in file.events):
        return None
    from streams.offline.simulation.load import SimulatedLoadForecaster  # torch takes seconds to import

    return SimulatedLoadForecaster()


def run_simulation(
    file: EventFile,
    settings: PolicySettings,
    out: BinaryIO | None = None,
    until: float = math.inf,
    *,
    variation: ScenarioVariation = AS_RECORDED,
    secret: str | None = None,
    trace: SimulationTrace | None = None,
    outcomes: RealizedJobs | None = None,
) -> SimulationResult:
    """Simulate `file` under `settings` up to `until`. Decisions are written to `out` as hash-chained JSON Lines."""
    file, forecaster, problems = variation.transform_events(file), _build_forecaster(file), file.problems.copy()
    simulator_type = SlurmSimulator if variation.uses_slurm else Simulator
    simulator = simulator_type(file.events, file.actuals, settings, create_planner, forecaster)
    simulator.executors.failure_injector = variation.sample_failure_point if variation.job_failure_probability else None
    sealer = HashChainEncoder(settings, secret, forecaster.version if forecaster else NO_MODEL)
    with threadpool_limits(1, "blas"):  # idle BLAS threads spin between the small grid forecasts
        for round_result in simulator.run_rounds(until):
            if out and round_result.decisions:
                state = simulator.schedulers[round_result.decisions[0].pool].state
                out.write(b"\n".join(sealer.encode_decisions(state, round_result.decisions)) + b"\n")
            if trace:
                trace.record_round(simulator, round_result.decisions)
            if outcomes is not None:
                outcomes.record_decisions(simulator, round_result.decisions)
            if round_result.refused_events:
                problems += (f"{event.__struct_config__.tag}: {cause}" for event, cause in round_result.refused_events)
    report = simulator.build_report() | {"refused_events": len(problems)}
    canaries = (
        msgspec.to_builtins(build_canary_report(scheduler, simulator.now))
        for scheduler in simulator.schedulers.values()
    )
    stores = (scheduler.accounting.store for scheduler in simulator.schedulers.values())
    unit_warnings = list(dict.fromkeys(warning for store in stores for warning in store.list_unit_warnings()))
    saving_limits = find_saving_limits(simulator, file)
    return SimulationResult(report, problems, [view for view in canaries if view], trace, saving_limits, unit_warnings)


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Increase the GC thresholds in the block: most objects live until a run ends, so collections free little."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000, 50, 50)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
