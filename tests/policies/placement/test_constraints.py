import pytest

from policies.contract.decisions import Place, Reject, Slot
from policies.contract.parse import parse_event
from policies.contract.values import HOUR
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node

CONSTRAINT_CASES = [
    ({"region": "FR"}, {"region": "DE"}, {"regions": ["DE"]}),
    ({"region": "FR"}, {"region": "DE"}, {"home": "DE"}),
    ({"gpu": 1, "gpu_model": "T4"}, {"gpu": 1, "gpu_model": "A100"}, {"gpu": 1, "gpu_models": ["A100"]}),
    ({"gpu": 1, "gpu_memory": "16Gi"}, {"gpu": 1, "gpu_memory": "80Gi"}, {"gpu_memory": "20Gi"}),
    ({"labels": {"disk": "hdd"}}, {"labels": {"disk": "ssd"}}, {"selector": {"disk": "ssd"}}),
    ({}, {"resources": {"mig-1g.5gb": 7}}, {"resources": {"mig-1g.5gb": 2}}),
    ({"spot": True}, {}, {}),
    ({"tiers": ["gold"]}, {"tiers": ["silver"]}, {}),
    ({"queues": ["ml2"]}, {"queues": ["ml"]}, {"queue": "ml/vision"}),
    ({"memory": "1000M"}, {}, {"memory": "954Mi"}),
    ({"reserved": {"cpu": 3.5}}, {}, {}),
    ({"gpu": 2, "reserved": {"gpu": 1.5}}, {"gpu": 2}, {"gpu": 1}),
]


@pytest.mark.parametrize(("ineligible_fields", "eligible_fields", "job_fields"), CONSTRAINT_CASES)
def test_job_waits_for_a_node_that_satisfies_its_constraints(ineligible_fields, eligible_fields, job_fields):
    pool = PoolDriver(build_node("a", **ineligible_fields), build_job("j", **job_fields))
    assert pool.get_job_state("j") == "waiting"
    pool.send_events(build_node("b", **eligible_fields))
    assert pool.get_node_names("j") == ["b"]


@pytest.mark.parametrize(("ineligible_fields", "eligible_fields", "job_fields"), CONSTRAINT_CASES)
def test_validator_rejects_a_slot_that_violates_a_constraint(ineligible_fields, eligible_fields, job_fields):
    pool = PoolDriver(build_node("a", **ineligible_fields), build_node("b", **eligible_fields))
    scheduler = pool.scheduler
    record = scheduler.admission.build_job(parse_event(build_job("j", **job_fields), 0))
    gpus = (0,) if job_fields.keys() & {"gpu", "gpu_memory"} else ()
    assert scheduler.validator.admit_placement(
        0, record, ineligible_fields.get("region", "default"), (Slot("a", gpus),)
    )
    assert scheduler.validator.is_empty()
    assert (
        scheduler.validator.admit_placement(0, record, eligible_fields.get("region", "default"), (Slot("b", gpus),))
        is None
    )


def test_binary_memory_request_fits_a_decimal_capacity():
    assert PoolDriver(build_node("n", memory="1000M"), build_job("j", memory="953Mi")).get_running_jobs() == {"j"}


def test_gpu_shares_fill_one_device_before_using_another():
    pool = PoolDriver(build_node("n", 16, gpu=2, gpu_memory="40Gi"), build_job("a", gpu=0.5))
    pool.send_events(build_job("b", gpu_memory="10Gi"), build_job("c", gpu=0.25))
    pool.send_events(build_job("whole", gpu=1))
    assert [place.slots[0].gpus for place in pool.get_decisions(Place)] == [(0,), (0,), (0,), (1,)]
    assert pool.get_last_decision(Place, "b").gpu == 0.25


def test_gpu_share_is_not_split_across_devices():
    pool = PoolDriver(build_node("n", gpu=2), *(build_job(name, gpu=0.6) for name in "abc"))
    assert len(pool.get_running_jobs()) == 2


def test_cpu_jobs_avoid_gpu_nodes():
    assert PoolDriver(build_node("gpus", gpu=8), build_node("plain"), build_job("j")).get_node_names("j") == ["plain"]


def test_scarce_gpu_model_is_left_for_jobs_that_require_it():
    pool = PoolDriver(
        build_node("scarce", 64, gpu=8, gpu_model="A100"),
        *(build_node(index, 64, gpu=8, gpu_model="T4") for index in "xyz"),
    )
    pool.send_events(build_job("bound", gpu=1, gpu_models=["A100"]))
    pool.send_events(build_job("free", gpu=1))
    assert pool.get_node_names("free") != ["scarce"]


def test_gang_starts_atomically_in_one_region():
    pool = PoolDriver(build_node("a", region="DE"), build_node("b", region="FR"), build_job("gang", 4, replicas=2))
    assert pool.get_job_state("gang") == "waiting"
    pool.send_events(build_node("c", region="FR"))
    assert pool.get_node_names("gang") == ["b", "c"]


def test_gangs_do_not_deadlock_across_a_restart():
    pool = PoolDriver(
        *(build_node(name, gpu=1) for name in "abcd"),
        *(build_job(name, gpu=1, replicas=4, runtime=HOUR) for name in "xy"),
    )
    pool.restart_scheduler(now=60)
    pool.run_until(3 * HOUR)
    assert (pool.get_start_time("x"), pool.get_start_time("y")) == (0, HOUR)


def test_gang_uses_one_rack_if_it_fits():
    racks = {"a": "r1", "b": "r2", "c": "r3", "d": "r2"}
    pool = PoolDriver(
        *(build_node(name, labels={"rack": rack}) for name, rack in racks.items()), build_job("gang", 4, replicas=2)
    )
    assert pool.get_node_names("gang") == ["b", "d"]


def test_jobs_share_a_node_only_with_the_same_isolation():
    pool = PoolDriver(build_node("n"), build_job("a", isolation="bank"))
    pool.send_events(build_job("plain"), build_job("other", isolation="shop"), build_job("same", isolation="bank"))
    assert pool.get_running_jobs() == {"a", "same"}


def test_affinity_waits_for_its_group_and_selects_its_zone():
    zones = {"a": "east", "b": "west", "c": "west"}
    pool = PoolDriver(*(build_node(name, labels={"zone": zone, "is": name}) for name, zone in zones.items()))
    pool.send_events(build_job("app", 4, affinity={"group": "db", "topology": "zone"}))
    assert pool.get_job_state("app") == "waiting"
    pool.send_events(build_job("db", group="db", selector={"is": "c"}))
    assert pool.get_node_names("app") == ["b"]


def test_anti_affinity_is_symmetric():
    pool = PoolDriver(build_node("n"), build_job("shy", anti_affinity={"group": "noisy"}))
    pool.send_events(build_job("noisy", group="noisy"))
    assert pool.get_running_jobs() == {"shy"}
    pool.send_events(build_event("job.finished", "shy"))
    pool.send_events(build_job("shy too", anti_affinity={"group": "noisy"}))
    assert pool.get_running_jobs() == {"noisy"}


def test_self_anti_affinity_places_one_replica_per_node():
    pool = PoolDriver(
        build_node("a"), build_node("b"), build_job("gang", replicas=3, group="g", anti_affinity={"group": "g"})
    )
    assert pool.get_job_state("gang") == "waiting"
    pool.send_events(build_node("c"))
    assert pool.get_node_names("gang") == ["a", "b", "c"]


def test_spread_balances_a_group_over_zones():
    pool = PoolDriver(*(build_node(name, 16, labels={"zone": name}) for name in "abc"))
    pool.send_events(*(build_job(f"web{index}", group="web", spread="zone") for index in range(6)))
    assert sorted(place.slots[0].node for place in pool.get_decisions(Place)) == list("aabbcc")


def test_licences_are_counted_per_pool():
    pool = PoolDriver(build_node("a"), build_node("b"), licences={"solver": 2})
    pool.send_events(
        *(build_job(name, resources={"solver": count}, runtime=60) for name, count in (("x", 2), ("y", 1), ("z", 3)))
    )
    assert (len(pool.get_running_jobs()), pool.get_last_decision(Reject).job) == (1, "z")
    pool.run_until(200)
    pool.assert_no_allocations()


def test_latency_limit_restricts_regions():
    regions = {"DE": {"latency_ms": {"FR": 12, "US": 90}}}
    pool = PoolDriver(
        build_node("far", region="US"), build_job("j", latency={"to": "DE", "max_ms": 30}), regions=regions
    )
    assert pool.get_job_state("j") == "waiting"
    pool.send_events(build_node("near", region="FR"))
    assert pool.get_node_names("j") == ["near"]
