"""Tests the scheduler's handling of valid and invalid planner actions."""

from policies.accounting.actions import Pause
from policies.contract.decisions import Defer, Place, Scale, Stop
from policies.contract.values import HOUR, MINUTE
from policies.planner.interface import Hold, PlannedCapacity, Planner, PoolPlan, Release
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node

SCALING = {"enabled": True}


class ScriptedPlanner(Planner):
    """Plans every job, and returns the actions built by the callables in `script`."""

    def __init__(self):
        self.jobs, self.script, self.planned_runs = {}, [], []

    def should_plan_job(self, now, job):
        self.jobs[job.id] = job
        self.script.append(lambda: Hold(job, now + HOUR, "carbon", "Later is cleaner."))
        return True

    def plan(self, now):
        script, self.script = self.script, []
        return PoolPlan([advice() for advice in script])

    def get_planned_runs(self, now, include_running=False):
        return self.planned_runs


def create_pool_with_deferred_job(**fields):
    planner = ScriptedPlanner()
    return PoolDriver(
        build_node("de", region="DE"), build_node("fr", region="FR"), build_job("j", **fields), planner=planner
    ), planner


def test_deferred_job_starts_at_the_released_time_and_region():
    pool, planner = create_pool_with_deferred_job()
    assert pool.get_last_decision(Defer).code == "carbon"
    planner.script.append(lambda: Release(planner.jobs["j"], ("FR",)))
    pool.send_events(now=HOUR)
    assert (pool.get_start_time("j"), pool.get_node_names("j")) == (HOUR, ["fr"])


def test_planner_actions_cannot_violate_regions_or_pausable():
    pool, planner = create_pool_with_deferred_job(regions=["DE"])
    planner.script.append(lambda: Release(planner.jobs["j"], ("FR", "DE")))
    pool.send_events()
    planner.script.append(lambda: Pause(planner.jobs["j"], "paused", "Dirty now."))
    pool.send_events()
    assert (pool.get_node_names("j"), pool.get_decisions(Stop)) == (["de"], [])


def test_deferring_switch_releases_all_deferred_jobs():
    pool, _ = create_pool_with_deferred_job()
    pool.send_events({"type": "pool.switch", "deferring": False})
    assert pool.get_running_jobs() == {"j"}


def test_failed_planner_releases_its_jobs_and_is_retried():
    pool, planner = create_pool_with_deferred_job()
    planner.script.append(lambda: 1 / 0)
    pool.send_events()
    assert "simple rules" in pool.get_last_decision(Place).reason
    assert "ZeroDivisionError" in pool.scheduler.modes["planner"]
    pool.send_events(now=10 * MINUTE)
    pool.send_events(build_job("later"))
    assert (pool.get_job_state("later"), pool.scheduler.modes) == ("waiting", {})


def test_scale_up_precedes_planned_runs():
    planner = ScriptedPlanner()
    planner.planned_runs = [PlannedCapacity("j", "default", HOUR, 2 * HOUR, cpu=12, memory=0, gpu=0)]
    pool = PoolDriver(build_node("n"), planner=planner, scaling=SCALING)
    for minute in range(0, 60, 5):
        pool.send_events(now=minute * MINUTE)
    assert [(decision.nodes, decision.time, decision.by) for decision in pool.get_decisions(Scale)] == [
        (2, "1970-01-01T00:30:00Z", "1970-01-01T01:00:00Z")
    ]


def test_scale_up_precedes_forecast_load():
    pool = PoolDriver(build_node("n"), scaling=SCALING)
    pool.now = 10 * MINUTE
    pool.set_load_forecast("n", 0.8, peak=1.0)
    pool.send_events()
    assert (pool.get_last_decision(Scale).nodes, "forecast load" in pool.get_last_decision(Scale).reason) == (1, True)


def test_scaling_follows_demand_without_flapping():
    pool = PoolDriver(build_node("a"), *(build_job(name, 4, runtime="2h") for name in "xyz"), scaling=SCALING)
    pool.send_events(build_node("b"), build_node("c"), now=MINUTE)
    for minute in range(5, 300, 5):
        pool.run_until(minute * MINUTE)
        pool.send_events(build_event("job.updated", "x", priority=minute))
    assert [decision.nodes for decision in pool.get_decisions(Scale)] == [2, 0, -1, -2]
    assert len(pool.get_last_decision(Scale).idle) == 2
