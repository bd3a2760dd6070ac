"""Skipping blocks of nodes never changes which node is chosen."""

import random

import numpy as np
import pytest

from policies.contract.events import JobSubmitted
from policies.placement import kernels as k
from policies.state.records import Job
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


@pytest.mark.parametrize("seed", range(3))
def test_placement_equals_that_of_a_full_scan(seed):
    rng = random.Random(seed)
    nodes = [
        build_node(f"n{index}", rng.choice([8, 32]), gpu=rng.choice([0, 2, 8]), price_per_hour=rng.choice([0, 0, 1]))
        for index in range(70)
    ]
    pool = PoolDriver(*nodes)
    placer, scores = pool.scheduler.placer, pool.scheduler.node_arrays.scores

    def build_request(**sizes):
        return pool.scheduler.requests.get_request(Job(JobSubmitted(time=0, job="trial", **sizes), 0))

    def find_slots(request):
        placement = placer.find_placement(request, 60)
        if placement:
            placer.release_placement(placement)
        return placement and placement.allocation.slots

    for step in range(300):
        sizes = {
            "cpu": rng.choice([0.5, 2, 7]),
            "gpu": rng.choice([0, 0, 0.25, 1, 2]),
            "memory": rng.randint(1, 30) << 30,
        }
        request, oversized_request = build_request(**sizes), build_request(cpu=1_000)
        slots = find_slots(request)
        assert find_slots(oversized_request) is None  # this search recomputes the block of the trial placement
        cached_scores = scores.copy()
        scores[k.BLOCK_COST : k.BLOCK_CPU], scores[k.BLOCK_CPU :] = -np.inf, np.inf
        assert find_slots(request) == slots
        scores[:] = cached_scores
        running_ids = sorted(pool.get_running_jobs())
        finished_ids = rng.sample(running_ids, 1) if running_ids and step % 3 == 0 else []
        pool.send_events(build_job(f"j{step}", **sizes), *(build_event("job.finished", name) for name in finished_ids))
