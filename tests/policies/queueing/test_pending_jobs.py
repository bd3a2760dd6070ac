"""The pending queue's index selects the same job as a scan of all jobs."""

import random

import numpy as np
import pytest

from policies.contract.convert import convert_value
from policies.contract.events import JobSubmitted
from policies.placement.resource_request import ResourceRequestCache
from policies.queueing.class_index import BLOCKED
from policies.queueing.order import NORMAL, QueueRank
from policies.queueing.pending_jobs import PendingJobs
from policies.queueing.queues import QueueTree
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from policies.state.records import Job
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


@pytest.mark.parametrize("seed", range(3))
def test_selection_matches_a_scan_after_random_changes(seed):
    rng, requests = random.Random(seed), ResourceRequestCache()
    settings = convert_value({"queues": {"a": {"limit": {"cpu": 6}}, "b": {}}}, PolicySettings)
    queues = QueueTree(PoolState("default"), settings, 0)
    queues.refresh_tables([1, 1, 1])
    queue, blocked_ids = PendingJobs(queues, uses_fair_share=False), set()
    for step in range(800):
        action, selected = rng.random(), queue.select_next_entry()
        entries = [entry for entry in queue if entry.job.spec.queue == "b" or entry.job.spec.cpu <= 6]
        assert queue.select_next_entry(BLOCKED) is min(entries, default=None)
        assert selected is min((entry for entry in entries if entry.job.id not in blocked_ids), default=None)
        if action < 0.55:
            memory = 1_000 * rng.randint(1, 2_000) + step % 1_000
            spec = JobSubmitted(time=0, job=f"j{step}", cpu=rng.randint(1, 8), memory=memory, queue=rng.choice("ab"))
            request, rank = requests.get_request(job := Job(spec, 0)), QueueRank(NORMAL, 0, rng.random(), True)
            queue.add_job(job, request, queues.get_queue(spec.queue), request.totals, rank, 60)
        elif action < 0.8 and queue.entries:
            queue.discard_job(rng.choice(list(queue)).job)
        elif action < 0.9 and selected:
            queue.unblock_classes()
            failed, free_memory = selected.job.spec, rng.randint(0, 2_000_000)
            queue.block_class(selected, BLOCKED, -1, np.ones(1, np.int64), (10**6, free_memory, 0))
            specs = (entry.job.spec for entry in queue)
            blocked_ids = {
                spec.job
                for spec in specs
                if spec.memory > free_memory or (spec.cpu >= failed.cpu and spec.memory >= failed.memory)
            }
        elif action > 0.97:
            queue.unblock_nodes({0}, lambda _: np.ones(1, np.int64))
            blocked_ids = set()


def test_tenant_joins_its_own_node_while_other_tenants_wait():
    jobs = [build_job(f"{tenant}{index}", isolation=tenant) for index in (1, 2) for tenant in "abc"]
    pool = PoolDriver(build_node("n"), *jobs)
    assert pool.get_running_jobs() == {"a1", "a2"}
    pool.send_events(build_event("job.finished", "a1"), build_event("job.finished", "a2"), now=10)
    assert pool.get_running_jobs() == {"b1", "b2"}


def test_job_that_selects_one_host_starts_when_that_host_is_freed():
    nodes = [build_node(name, 1, labels={"host": name}) for name in "xy"]
    jobs = [build_job(f"{name}{index}", selector={"host": name}) for index in (1, 2) for name in "xy"]
    pool = PoolDriver(*nodes, *jobs)
    pool.send_events(build_event("job.finished", "y1"), now=1)
    assert pool.get_running_jobs() == {"x1", "y2"}
