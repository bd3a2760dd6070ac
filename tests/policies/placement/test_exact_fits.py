"""Tests byte-exact GPU memory limits, GPU model matching, and gang rack and zone topology."""

import pytest

from policies.contract.decisions import Place, Slot
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node

MIB = 2**20
H100_BYTES = 81_559 * MIB


def build_sharing_jobs(count: int, gpu_memory: int) -> list[dict]:
    return [build_job(f"j{index}", 0.1, gpu_memory=gpu_memory) for index in range(count)]


@pytest.mark.parametrize("settings", [{}, {"queues": {"default": {"limit": {"gpu": 1}}}}])
@pytest.mark.parametrize(
    ("device_bytes", "job_bytes", "expected_count"),
    [(H100_BYTES, 2718 * MIB, 30), (30 * 2718 * MIB, 2718 * MIB, 30), (30 * 2718 * MIB - 1, 2718 * MIB, 29)],
)
def test_gpu_memory_is_counted_to_the_byte(device_bytes: int, job_bytes: int, expected_count: int, settings) -> None:
    pool = PoolDriver(build_node("n", gpu=1, gpu_memory=device_bytes), *build_sharing_jobs(32, job_bytes), **settings)
    assert len(pool.get_running_jobs()) == expected_count
    assert sum(place.gpu for place in pool.get_decisions(Place)) <= 1 + 1e-9
    pool.restart_scheduler()
    assert pool.send_events() == []
    pool.send_events(*(build_event("job.finished", name) for name in sorted(pool.get_running_jobs())))
    pool.send_events(*(build_event("job.finished", name) for name in sorted(pool.get_running_jobs())))
    pool.assert_no_allocations()


def test_queue_gpu_limit_counts_memory_shares_exactly() -> None:
    queues = {"default": {"limit": {"gpu": 1}}}
    pool = PoolDriver(
        build_node("n", 8, gpu=2, gpu_memory=H100_BYTES), *build_sharing_jobs(40, 2718 * MIB), queues=queues
    )
    assert len(pool.get_running_jobs()) == 30


def test_gpu_memory_can_be_filled_but_not_exceeded() -> None:
    pool = PoolDriver(build_node("n", gpu=1, gpu_memory=H100_BYTES), build_job("half", gpu=0.5))
    pool.send_events(build_job("large", gpu_memory=H100_BYTES // 2 - MIB))
    pool.send_events(build_job("excess", gpu_memory=MIB + 1))
    excess = pool.scheduler.state.jobs["excess"]
    assert "overcommits" in pool.scheduler.validator.admit_placement(0, excess, "default", (Slot("n", (0,)),))
    pool.send_events(build_job("remainder", gpu_memory=MIB))
    assert pool.get_running_jobs() == {"half", "large", "remainder"}


def test_gpu_model_names_are_case_insensitive() -> None:
    settings = {"gpu_units": {"h100": 4}, "queues": {"default": {"limit": {"gpu": 4}}}}
    pool = PoolDriver(build_node("a", gpu=2, gpu_model="A100"), build_node("h", gpu=2, gpu_model="H100"), **settings)
    pool.send_events(build_job("first", gpu=1, gpu_models=["h100"]), build_job("second", gpu=1, gpu_models=["H100"]))
    assert (pool.get_running_jobs(), pool.get_node_names("first")) == ({"first"}, ["h"])


@pytest.mark.parametrize(
    ("rack_sizes_by_zone", "replica_count", "expected_zone_count", "expected_rack_count"),
    [
        ({None: [3, 1, 1, 2, 1]}, 4, 1, 2),
        ({"z": [3, 1, 1, 2, 1]}, 4, 1, 2),
        ({"tight": [1, 1, 1, 1], "large": [1, 2, 2]}, 4, 1, 2),
        ({"a": [1], "b": [1, 1], "c": [1, 3], "d": [1], "e": [1, 2]}, 6, 2, 3),
    ],
)
def test_gang_spans_the_fewest_zones_and_racks(
    rack_sizes_by_zone: dict, replica_count: int, expected_zone_count: int, expected_rack_count: int
) -> None:
    nodes = [
        build_node(f"{zone}-{rack}-{index}", labels={"rack": f"{zone}-{rack}"} | ({"zone": zone} if zone else {}))
        for index in range(3)
        for zone, rack_sizes in rack_sizes_by_zone.items()
        for rack, size in enumerate(rack_sizes)
        if index < size
    ]
    pool = PoolDriver(*nodes, build_job("gang", 4, replicas=replica_count))
    racks = {tuple(name.split("-")[:2]) for name in pool.get_node_names("gang")}
    assert (len({zone for zone, _ in racks}), len(racks)) == (expected_zone_count, expected_rack_count)
