import random

import msgspec
import numpy as np
import pytest

from policies.contract.decisions import Defer, Place
from policies.contract.values import HOUR
from policies.planner.factory import build_planner
from policies.planner.learned.actions import ACTION_PERIOD_SECONDS, POLICY_ACTION_NAMES, POLICY_ACTIONS
from policies.planner.learned.network import PolicyNetwork
from policies.planner.learned.observation import INPUTS
from policies.planner.learned.planner import LearnedPlanner
from policies.scheduler.cycle import Scheduler
from policies.state.pool import PoolState
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_job, build_node


def build_network(actions: dict[str, float], weights: dict[tuple[str, str], float] | None = None) -> PolicyNetwork:
    matrix = np.array([[(weights or {}).get((action, name), 0.0) for name in INPUTS] for action in POLICY_ACTION_NAMES])
    biases = np.array([actions.get(action, 0.0) for action in POLICY_ACTION_NAMES])
    return PolicyNetwork(((matrix, biases),), "clip", np.zeros(len(INPUTS)))


def build_pool(policy: PolicyNetwork | Exception | None, *events: dict, **settings: object) -> GridPoolDriver:
    pool, state = GridPoolDriver(**settings), PoolState("default")
    pool.planner = LearnedPlanner(state, pool.settings, None, policy) if policy else build_planner(state, pool.settings)
    pool.scheduler = Scheduler(state, pool.settings, pool.planner, 0)
    pool.send_events(*events)
    return pool


def simulate_high_load_day(policy: PolicyNetwork | Exception | None, scale: int = 1) -> GridPoolDriver:
    rng = random.Random(0)
    nodes = (build_node(f"n{index}", 8, region="A") for index in range(scale))
    pool = build_pool(policy, *nodes, *build_grid_events("A", "carbon", rng.choices(range(100, 500), k=60)))
    for index in range(24):
        pool.run_until(index * HOUR / 2)
        hours, cores = rng.choice([0.25, 1, 2]), rng.randint(1, 4)
        deadline = {"deadline": pool.now + 14 * HOUR} if index % 2 else {}
        pool.send_events(
            *(
                build_job(f"j{index}-{replica}", cores, runtime=hours * HOUR, watts=500, **deadline)
                for replica in range(scale)
            )
        )
    pool.run_until(48 * HOUR)
    return pool


def list_starts(pool: GridPoolDriver) -> list[tuple[str, str]]:
    return [(placement.job, placement.time) for placement in pool.get_decisions(Place)]


def test_zero_actions_reproduce_joint_planner_decisions():
    assert msgspec.json.encode(simulate_high_load_day(build_network({})).decisions) == msgspec.json.encode(
        simulate_high_load_day(None).decisions
    )


@pytest.mark.parametrize("seed", range(4))
def test_extreme_actions_violate_no_deadline_or_constraint(seed):
    extremes = np.random.default_rng(seed // 2).choice([-1.0, 1.0], len(POLICY_ACTIONS)) * (-1) ** seed
    pool = simulate_high_load_day(build_network(dict(zip(POLICY_ACTION_NAMES, extremes, strict=True))))
    jobs = pool.scheduler.state.jobs.values()
    assert all(item.state == "finished" and item.end_time <= (item.deadline or np.inf) for item in jobs)
    pool.assert_no_allocations()


def test_min_saving_action_changes_deferral():
    events = (build_node("n", region="A"), *build_grid_events("A", "carbon", [400, 400] + [360] * 30))
    flexible_job = build_job("j", runtime="1h", watts=1000, deadline=20 * HOUR)
    settings = {"planner": {"min_saving": 0.02}}
    policies = build_network({}), build_network({"planner.min_saving": 1})
    assert [build_pool(item, *events, flexible_job, **settings).get_running_jobs() for item in policies] == [
        set(),
        {"j"},
    ]


def test_width_weight_action_changes_queue_order():
    def get_first_started_job(policy: PolicyNetwork) -> str:
        pool = build_pool(
            policy, build_node("n", 24), build_job("full", 24, runtime="1h"), scheduling={"width_weight": 0.2}
        )
        pool.send_events(build_job("wide", 16, runtime="10m"), build_job("narrow", 1, runtime="30m"), now=60)
        pool.run_until(HOUR)
        return pool.get_decisions(Place)[1].job

    assert (
        get_first_started_job(build_network({})),
        get_first_started_job(build_network({"scheduling.width_weight": 1})),
    ) == ("wide", "narrow")


def test_surcharge_defers_no_job_on_flat_grid():
    policy = build_network({"surcharge.better": 1, "surcharge.worse": 1})
    events = (
        build_node("n", region="A"),
        *build_grid_events("A", "carbon", [300] * 48),
        build_job("j", runtime="1h", deadline=20 * HOUR),
    )
    assert build_pool(policy, *events).get_running_jobs() == {"j"}


def test_reason_names_action_and_attributed_inputs():
    policy = build_network({}, {("planner.caution", "busy"): 0.5, ("planner.caution", "held"): 0.1})
    events = build_node("n", region="A"), *build_grid_events("A", "carbon", [400] * 4 + [100] * 40)
    pool = build_pool(policy, *events, build_job("j", runtime="1h", watts=1000, deadline=20 * HOUR))
    assert pool.get_last_decision(Defer).reason.endswith(
        f"Learned policy {policy.version} set planner.caution to 0.58 times its value, "
        "mainly because of how full the pool is and the flexible work that waits."
    )


def test_actions_apply_to_reloaded_settings():
    pool = build_pool(build_network({"scheduling.spare": 1}), build_node("n"))
    scheduling = msgspec.structs.replace(pool.settings.scheduling, spare=0.1)
    pool.scheduler.apply_settings(msgspec.structs.replace(pool.settings, scheduling=scheduling))
    pool.send_events(now=1)
    assert pool.scheduler.scheduling.spare == pytest.approx(0.3)


def test_observation_is_scale_invariant():
    def build_observation(scale: int) -> list[float]:
        pool = build_pool(build_network({}), *(build_node(f"n{index}", 4) for index in range(scale)))
        pool.send_events(*(build_job(f"j{index}", 4, runtime="3h") for index in range(3 * scale)), now=1)
        inputs = dict(zip(INPUTS, pool.planner.build_observation(ACTION_PERIOD_SECONDS), strict=True))
        return [value for name, value in inputs.items() if name != "widest"]

    assert build_observation(30) == pytest.approx(build_observation(3))
    assert np.count_nonzero(build_observation(3)) >= 4


def test_missing_network_falls_back_and_sets_degraded_mode():
    pool = simulate_high_load_day(ValueError("the file is gone"))
    assert list_starts(pool) == list_starts(simulate_high_load_day(None))
    assert "the file is gone" in pool.scheduler.modes["planner"]
    assert any("the `lowtide` policy decided" in item.reason for item in pool.get_decisions(Defer))


@pytest.mark.parametrize("fault", [lambda *_: 1 / 0, lambda *_: np.full(len(POLICY_ACTIONS), np.nan)])
def test_inference_fault_resets_actions_until_recovery(monkeypatch, fault):
    pool = build_pool(build_network({"scheduling.spare": 1}), build_node("n"), scheduling={"spare": 0.1})
    with monkeypatch.context() as patch:
        patch.setattr(PolicyNetwork, "compute_actions", fault)
        pool.send_events(build_job("j"), now=ACTION_PERIOD_SECONDS)
    assert (pool.get_running_jobs(), pool.scheduler.scheduling.spare) == ({"j"}, 0.1)
    assert "planner" in pool.scheduler.modes
    pool.send_events(now=2 * ACTION_PERIOD_SECONDS)
    assert (pool.scheduler.modes, pool.scheduler.scheduling.spare) == ({}, pytest.approx(0.3))
