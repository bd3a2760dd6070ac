"""Seeded runs that shuffle, repeat and delay events, fail nodes and restart the scheduler."""

import random
from collections import Counter

import pytest

from policies.contract.decisions import End, Place, Reject, Stop
from policies.contract.values import DAY, HOUR
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node

NODES = {
    f"n{n}": build_node(
        f"n{n}", 8, memory="32Gi", gpu=2 * (n % 4 > 0), region="DE" if n < 4 else "FR", resources={"fpga": 2}
    )
    for n in range(8)
}
CPU_LIMITS = {"a": 20, "b": 30}
QUEUES = {
    "a": {"guarantee": {"cpu": 12}, "limit": {"cpu": 20}, "tiers": ["gold", "silver", "bronze"]},
    "b": {"guarantee": {"cpu": 12, "gpu": 4}, "limit": {"cpu": 30}, "weight": 2},
    "c": {"weight": 0},
}
OPTIONAL_FIELDS = [
    {"gpu": 0.3},
    {"gpu": 2},
    {"replicas": 3},
    {"pausable": True},
    {"pausable": True},
    {"tier": "gold", "queue": "a"},
    {"tier": "bronze"},
    {"regions": ["FR"]},
    {"isolation": "x"},
    {"resources": {"fpga": 1}},
    {"retries": 2},
    {"priority": 3},
    {"max_delay": 600},
    {"give_up_after": 900},
    {"group": "g", "anti_affinity": {"group": "g"}},
]


def generate_job(rng, index):
    fields = {"memory": rng.randint(0, 8) << 30, "runtime": rng.choice([60, 600, 8 * HOUR]), "queue": rng.choice("abc")}
    for extra in rng.sample(OPTIONAL_FIELDS, rng.randint(0, 3)):
        fields |= extra
    if index and rng.random() < 0.1:
        fields["after"] = [f"j{rng.randrange(index)}"]
    return build_job(f"j{index}", rng.choice([0.5, 1, 2]), **fields)


def assert_invariants(pool):
    used, tenants, live = Counter(), {}, pool.scheduler.state.live_jobs.values()
    for record in live:
        spec = record.spec
        assert record.region in (spec.regions or [record.region])
        assert len(record.slots) == spec.replicas
        for slot in record.slots:
            assert NODES[slot.node]["region"] == record.region
            assert tenants.setdefault(slot.node, spec.isolation) == spec.isolation
            used[spec.queue] += spec.cpu / CPU_LIMITS.get(spec.queue, 1e9)
            used[slot.node, "cpu", spec.tier == "bronze"] += spec.cpu / 8
            used[slot.node, "memory"] += spec.memory / 2**35
            used[slot.node, "fpga"] += bool(spec.resources) / 2
            used[slot.node, "group"] += spec.group is not None
            for device in slot.gpus:
                assert device < NODES[slot.node]["gpu"]
                used[slot.node, device] += min(spec.gpu, 1)
    assert max(used.values(), default=0) <= 1 + 1e-9


def assert_no_concurrent_attempts(pool, failures):
    live = {}
    for decision in pool.decisions:
        if isinstance(decision, Place):
            assert decision.job not in live or (decision.job, live[decision.job]) in failures
            live[decision.job] = decision.attempt
        elif isinstance(decision, Stop) and live.get(decision.job) == decision.attempt:
            del live[decision.job]


def run_chaos_scenario(seed, job_count=80):
    rng, pool = random.Random(seed), PoolDriver(queues=QUEUES)
    deliveries, failures = [], set()

    def schedule_delivery(event, send_time):
        deliveries.extend(
            (send_time + rng.expovariate(1 / 60), rng.random(), event) for _ in range(rng.choice([1, 1, 2]))
        )

    for event in NODES.values():
        schedule_delivery(event, 0)
    for index in range(job_count):
        schedule_delivery(generate_job(rng, index), index * 60)
    while deliveries:
        now = pool.now + rng.choice([1, 30, 120])
        for event in pool.executors.pop_due_events(now):
            schedule_delivery(event, now)
        if now < job_count * 60:
            name, draw = rng.choice(list(NODES)), rng.random()
            if draw < 0.1:
                removal_type, return_event = (
                    ("node.down", NODES[name]) if draw < 0.06 else ("node.drain", build_event("node.resume", name))
                )
                schedule_delivery(build_event(removal_type, name, time=now), now)
                schedule_delivery(return_event | {"time": now + 300}, now + 300)
            elif draw < 0.2:
                schedule_delivery(build_event("job.cancelled", f"j{rng.randrange(job_count)}"), now)
            elif draw < 0.35 and pool.get_running_jobs():
                record = pool.scheduler.state.live_jobs[rng.choice(sorted(pool.get_running_jobs()))]
                failures.add((record.id, record.attempt))
                schedule_delivery(build_event("job.failed", record.id, attempt=record.attempt, replica=0), now)
            elif draw < 0.4:
                pool.restart_scheduler()
            pool.set_load_forecast(name, rng.random())
        deliveries.sort(key=lambda delivery: delivery[:2])
        arrived, deliveries[:] = (
            [delivery[2] for delivery in deliveries if delivery[0] <= now],
            [delivery for delivery in deliveries if delivery[0] > now],
        )
        pool.send_events(*arrived, now=now)
        assert_invariants(pool)
    pool.run_until(pool.now + 6 * DAY)
    assert_no_concurrent_attempts(pool, failures)
    return pool


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 300))])
def test_invariants_hold_under_faults_and_every_job_ends(seed):
    pool = run_chaos_scenario(seed)
    end_counts = Counter(decision.job for decision in pool.decisions if isinstance(decision, End | Reject))
    assert end_counts == {f"j{index}": 1 for index in range(80)}
    assert len({decision.id for decision in pool.decisions}) == len(pool.decisions)
    pool.assert_no_allocations()


def test_chaos_run_is_deterministic():
    assert run_chaos_scenario(99).decisions == run_chaos_scenario(99).decisions
