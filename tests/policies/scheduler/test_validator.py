"""The placement validator rejects placements that a faulty policy could produce."""

import pytest

from policies.contract.decisions import Slot
from tests.policies.pool_driver import PoolDriver, build_job, build_node

CASES = {
    "overcommits cpu of node": ({"cpu": 3}, {}, ()),
    "overcommits memory of node": ({"memory": "40Gi"}, {}, ()),
    "overcommits 0 of node": ({"gpu": 0.75}, {}, (0,)),
    "overcommits resource fpga of node": ({"resources": {"fpga": 1}}, {}, ()),
    "overcommits matlab of pool": ({"resources": {"matlab": 1}}, {"licences": {"matlab": 1}}, ()),
    "overcommits cpu of queue ml": ({"queue": "ml/a"}, {"queues": {"ml": {"limit": {"cpu": 1}}, "ml/a": {}}}, ()),
}


def get_validation_error(pool: PoolDriver, name: str, gpus: tuple[int, ...] = ()) -> str:
    scheduler = pool.scheduler
    return (
        scheduler.validator.admit_placement(pool.now, scheduler.state.jobs[name], "default", (Slot("n", gpus),)) or ""
    )


@pytest.mark.parametrize("cause", CASES)
def test_validator_rejects_overcommitment(cause: str) -> None:
    job_fields, settings, gpus = CASES[cause]
    pool = PoolDriver(build_node("n", gpu=1, resources={"fpga": 1}), build_job("a", **job_fields), **settings)
    pool.send_events(build_job("b", **job_fields))
    assert cause in get_validation_error(pool, "b", gpus)


def test_validator_rejects_duplicate_early_and_partial_placements() -> None:
    pool = PoolDriver(build_node("n"), build_job("first"))
    pool.send_events(build_job("child", after=["first"]), build_job("gang", 2, replicas=2))
    assert "not waiting" in get_validation_error(pool, "first")
    assert "depends on" in get_validation_error(pool, "child")
    assert "each replica" in get_validation_error(pool, "gang")


def test_validator_rejects_mixed_isolation_on_a_node() -> None:
    pool = PoolDriver(build_node("n"), build_job("a", isolation="red"))
    pool.send_events(build_job("b", isolation="blue"))
    assert "another isolation" in get_validation_error(pool, "b")
