"""The demo's synthetic fleet, whose jobs are generated after its executors are created."""

import pytest

from policies.contract.decisions import Place, Slot
from policies.contract.events import JobSubmitted
from policies.contract.values import DAY
from policies.evaluation.simulation.executors import SimulatedExecutors
from streams.cli.demo.fleet import SyntheticFleet

START_TIME = 100 * DAY


def test_slowable_job_runs_longer_under_a_limit_and_reports_its_energy() -> None:
    fleet = SyntheticFleet(START_TIME)
    executors = SimulatedExecutors(fleet.actuals)
    spec = next(event for event in fleet.generate_events() if isinstance(event, JobSubmitted) and event.deadline)
    executors.observe_event(spec)
    fields = {"job": spec.job, "cpu": spec.cpu, "memory": spec.memory, "gpu": spec.gpu, "gpu_power_limit": 200}
    place = Place(pool=spec.pool, attempt=1, region=spec.home, slots=(Slot("n", (0, 1, 2, 3)),), reason="", **fields)
    executors.apply_decision(START_TIME, place)
    [finished] = executors.pop_due_events(START_TIME + DAY)
    assert finished.time - START_TIME == pytest.approx(spec.runtime / 0.81)
    assert finished.energy_kwh > 0
