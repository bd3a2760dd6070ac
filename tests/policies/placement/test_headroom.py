from policies.contract.decisions import Defer, Place, Stop
from policies.contract.values import HOUR, MINUTE
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


def create_fully_reserved_pool() -> PoolDriver:
    pool = PoolDriver(build_node("n", 100, reserved={"cpu": 100}))
    pool.set_load_forecast("n", 0.45)
    return pool


def build_bronze_job(name, /, cpu=10, **fields):
    return build_job(name, cpu, tier="bronze", **fields)


def test_bronze_fills_forecast_headroom_including_its_own_load():
    pool = create_fully_reserved_pool()
    pool.send_events(*(build_bronze_job(f"b{index}") for index in range(8)))
    assert (len(pool.get_running_jobs()), pool.get_last_decision(Defer).code) == (5, "headroom")
    assert "47%" in pool.get_last_decision(Place).reason


def test_bronze_is_stopped_newest_first_before_overload():
    pool = create_fully_reserved_pool()
    for index in range(5):
        pool.send_events(build_bronze_job(f"b{index}"), now=index)
    pool.set_load_forecast("n", 0.65)
    pool.send_events()
    assert [stop.job for stop in pool.get_decisions(Stop)] == ["b4", "b3"]


def test_stale_forecast_falls_back_to_requests_without_stopping_bronze():
    pool = create_fully_reserved_pool()
    pool.send_events(build_bronze_job("before"))
    pool.send_events(build_bronze_job("after"), now=HOUR)
    assert pool.get_running_jobs() == {"before"}
    pool.send_events(build_node("unpromised", 16))
    assert "no fresh load forecast" in pool.get_last_decision(Place, "after").reason


def test_memory_is_never_overcommitted():
    pool = create_fully_reserved_pool()
    pool.send_events(build_bronze_job("a", memory="40Gi"), build_bronze_job("b", memory="40Gi"))
    assert len(pool.get_running_jobs()) == 1


def test_silver_preempts_bronze_for_cpu():
    pool = PoolDriver(build_node("n"), build_bronze_job("b", 4))
    pool.send_events(build_job("s", 4))
    assert (pool.get_running_jobs(), pool.get_last_decision(Stop).job) == ({"s"}, "b")


def test_placement_avoids_a_node_with_high_forecast_load():
    pool = PoolDriver(build_node("a"), build_node("b"))
    pool.set_load_forecast("a", 0.5, peak=0.95)
    pool.send_events(build_job("j"))
    assert pool.get_node_names("j") == ["b"]


def test_bronze_is_charged_the_measured_cpu_of_same_named_jobs():
    pool = create_fully_reserved_pool()
    for index in range(3):
        pool.send_events(build_bronze_job(f"past{index}", 20, name="etl"))
        pool.send_events(build_event("job.finished", f"past{index}", cpu_used=3), now=pool.now + MINUTE)
    pool.send_events(*(build_bronze_job(f"b{index}", 20, name="etl") for index in range(10)))
    assert len(pool.get_running_jobs()) == 10
