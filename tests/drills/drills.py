"""Each drill injects a fault under load. `run_drill` then restores the workers and audits all decisions."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from functools import partial

import orjson
from confluent_kafka import Producer

from tests.drills.deployment import LOST_AFTER_SECONDS, DrillDeployment, set_fault
from tests.live import TIMEOUT_SECONDS, TopicReader, WorkerProcess, limit_record_size, wait_until

BURST_SAMPLE_COUNT = 1_200_000
COMMIT_STEPS = (
    "before-intake-send",
    "before-offset-commit",
    "before-journal",
    "inside-journal-entry",
    "before-publish",
    "inside-publish",
    "before-commit",
    "after-commit",
    "before-trim",
)


def kill_worker_at_step(step: str, deployment: DrillDeployment) -> None:
    set_fault(target := deployment.choose_target_worker(), step)
    assert target.process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL


def kill_worker_during_recovery(deployment: DrillDeployment) -> None:
    kill_worker_at_step("before-commit", deployment)
    assert deployment.add_worker("inside-recovery").process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL


def suspend_worker_past_session_timeout(deployment: DrillDeployment) -> None:
    """Suspend a worker that has journalled decisions and not yet published them."""
    set_fault(target := deployment.choose_target_worker(), "freeze-before-publish")
    os.waitpid(target.process.pid, os.WUNTRACED)
    deployment.load_generator.wait_for_progress()
    target.process.send_signal(signal.SIGCONT)
    wait_until(lambda: target.read_metric("lowtide_shards") == 1 and target.get("/readyz")[0] == 200)


def run_rolling_restart(deployment: DrillDeployment) -> None:
    for worker in list(deployment.workers):
        assert worker.stop() == 0
        deployment.restore_workers()
        deployment.load_generator.wait_for_progress()
    _assert_workers_respond(deployment)


def stop_all_workers(deployment: DrillDeployment) -> None:
    """Kill all workers and delete their directories. A new worker starts with a clock offset of +2 hours."""
    for worker in deployment.workers:
        worker.kill()
        shutil.rmtree(worker.directory)
    new_worker = deployment.add_worker("clock-ahead")
    statuses = set()
    while 200 not in statuses:
        statuses.add(
            new_worker.get(
                f"/jobs/{deployment.load_generator.pools[0]}-service?pool={deployment.load_generator.pools[0]}"
            )[0]
        )
        time.sleep(0.05)
    assert statuses <= {0, 503, 200}, statuses
    deployment.load_generator.wait_for_progress()
    set_fault(new_worker, "clock-ahead", enabled=False)


def restart_broker(deployment: DrillDeployment) -> None:
    """Stop the broker for longer than `scheduling.lost_after`."""
    broker = deployment.cluster.brokers[0]
    broker.kill()
    time.sleep(LOST_AFTER_SECONDS + 2)
    wait_until(lambda: all(worker.get("/readyz")[0] == 503 for worker in deployment.workers))
    broker.start()
    assert all(worker.process.poll() is None for worker in deployment.workers)
    deployment.load_generator.wait_for_progress()
    _assert_forecasts_continue(deployment)


def kill_one_of_three_brokers(deployment: DrillDeployment) -> None:
    broker = deployment.random.choice(deployment.cluster.brokers)
    broker.kill()
    deployment.load_generator.wait_for_progress(50)
    broker.start()


def reject_produce_requests(topic_name: str, deployment: DrillDeployment) -> None:
    set_size_limit = partial(
        limit_record_size, deployment.kafka.broker, getattr(deployment.load_generator.topics, topic_name)
    )
    restart_count = _sum_metric(deployment, "lowtide_restarts_total")
    set_size_limit(150)
    wait_until(lambda: _sum_metric(deployment, "lowtide_restarts_total") >= restart_count + 4)
    set_size_limit(8 * 2**20)


def hang_one_intake(deployment: DrillDeployment) -> None:
    """Block one intake. The other intake still delivers heartbeats, which omit jobs whose end events are unconsumed."""
    set_fault(target := deployment.choose_target_worker(), "intake-hangs")
    time.sleep(LOST_AFTER_SECONDS + 5)
    wait_until(lambda: _sum_metric(deployment, 'lowtide_degraded{mode="events-unread"') == len(deployment.workers))
    set_fault(target, "intake-hangs", enabled=False)


def hang_forecaster_under_load(deployment: DrillDeployment) -> None:
    """Block the forecaster during a burst of samples: jobs must make progress, and no sample may be dropped."""
    for worker in deployment.workers:
        set_fault(worker, "forecaster-hangs")
    initial_count, producer = (
        _sum_metric(deployment, "lowtide_samples_total"),
        Producer({"bootstrap.servers": deployment.kafka.broker}),
    )
    record = orjson.dumps([{"node": node, "cpu": 0.1} for node in deployment.load_generator.nodes] * 100)
    for _ in range(BURST_SAMPLE_COUNT // 100 // len(deployment.load_generator.nodes)):
        producer.produce(deployment.load_generator.topics.metrics, record)
    assert producer.flush(TIMEOUT_SECONDS) == 0
    deployment.load_generator.wait_for_progress()
    wait_until(lambda: _sum_metric(deployment, 'lowtide_degraded{mode="forecaster-hung"'))
    for worker in deployment.workers:
        set_fault(worker, "forecaster-hangs", enabled=False)
    wait_until(lambda: _sum_metric(deployment, "lowtide_samples_total") >= initial_count + BURST_SAMPLE_COUNT)
    _assert_forecasts_continue(deployment)


def send_malformed_records(deployment: DrillDeployment) -> None:
    """Send events delayed, reordered and up to three times, interleaved with malformed records."""
    rejected = TopicReader(deployment.kafka.broker, deployment.load_generator.topics.rejected)
    deployment.load_generator.is_sending_malformed = True
    deployment.load_generator.wait_for_progress(40)
    deployment.load_generator.is_sending_malformed = False
    assert deployment.load_generator.malformed_count
    rejected.wait_for_values(deployment.load_generator.malformed_count, topic=deployment.load_generator.topics.jobs)
    rejected.close()


def send_transactional_input(deployment: DrillDeployment) -> None:
    """Submit jobs in transactions. Jobs in aborted transactions must get no decision."""
    generator = deployment.load_generator
    producer = Producer({"bootstrap.servers": deployment.kafka.broker, "transactional.id": "drill", "log_level": 0})
    producer.init_transactions()
    for index in range(30):
        producer.begin_transaction()
        job = generator.build_job(f"transaction-{index}", deployment.random.choice(generator.pools))
        producer.produce(generator.topics.jobs, orjson.dumps(job))
        producer.flush()
        if index % 3:
            producer.commit_transaction()
        else:
            del generator.jobs[job["job"]]
            producer.abort_transaction()


def inject_clock_jumps(deployment: DrillDeployment) -> None:
    for fault in ("clock-ahead", "clock-behind"):
        for enabled in (True, False):
            for worker in deployment.workers:
                set_fault(worker, fault, enabled)
            deployment.load_generator.wait_for_progress()


def inject_forecaster_error(deployment: DrillDeployment) -> None:
    for worker in deployment.workers:
        set_fault(worker, "forecaster-throws")
    wait_until(lambda: _sum_metric(deployment, 'lowtide_degraded{mode="samples"'))
    deployment.load_generator.wait_for_progress()
    for worker in deployment.workers:
        set_fault(worker, "forecaster-throws", enabled=False)
    _assert_forecasts_continue(deployment)


def inject_planner_fault(fault: str, deployment: DrillDeployment) -> None:
    initial_count = len(deployment.load_generator.decisions.values)
    set_fault(target := deployment.choose_target_worker(), fault)
    wait_until(lambda: target.read_metric('lowtide_degraded{mode="planner"'))
    deployment.load_generator.wait_for_progress()
    assert "Degraded (planner)" in target.log_file.read_text()
    assert any(
        "by simple rules" in decision["reason"]
        for decision in deployment.load_generator.decisions.values[initial_count:]
    )
    assert target.stop() == 0


def send_poison_event(deployment: DrillDeployment) -> None:
    """Send an event on which the scheduler raises. It must be rejected while other events are applied."""
    rejected = TopicReader(deployment.kafka.broker, deployment.load_generator.topics.rejected)
    deployment.load_generator.send_event(
        {"type": "job.submitted", "pool": deployment.load_generator.pools[0], "job": "poison", "cpu": 1}
    )
    rejected.wait_for_values(reason="the scheduler fails on this event: see the worker's log")
    rejected.close()


def stop_most_heartbeats(deployment: DrillDeployment) -> None:
    deployment.load_generator.is_submitting, deployment.load_generator.silent_nodes = (
        False,
        set(deployment.load_generator.nodes),
    )
    wait_until(lambda: _sum_metric(deployment, 'lowtide_degraded{mode="nodes"') == len(deployment.load_generator.pools))
    time.sleep(LOST_AFTER_SECONDS - 5)
    deployment.load_generator.is_submitting, deployment.load_generator.silent_nodes = True, set()


def _sum_metric(deployment: DrillDeployment, prefix: str) -> float:
    return sum(worker.read_metric(prefix) for worker in deployment.workers)


def _assert_workers_respond(deployment: DrillDeployment) -> None:
    for worker in deployment.workers:
        assert [pool["pool"] for pool in worker.wait_for_response("/pools")["pools"]] == sorted(
            deployment.load_generator.pools
        )
        assert _list_forecast_nodes(worker) == sorted(deployment.load_generator.nodes)
        for pool in deployment.load_generator.pools:
            assert worker.wait_for_response(f"/jobs/{pool}-service?pool={pool}")["state"] == "running"
        for node in deployment.load_generator.nodes:
            assert worker.wait_for_response(f"/forecasts/{node}")["node"] == node


def _list_forecast_nodes(worker: WorkerProcess) -> list[str]:
    nodes, after = [], ""
    while after is not None:
        page = worker.wait_for_response(f"/forecasts?limit=2&after={after}")
        nodes, after = nodes + [forecast["node"] for forecast in page["forecasts"]], page["next"]
    return [node for node in nodes if not node.startswith("new-")]


def _assert_forecasts_continue(deployment: DrillDeployment) -> None:
    nodes = [f"new-{deployment.random.getrandbits(32)}" for _ in range(4)]
    for node in nodes:
        deployment.load_generator.send_event({"type": "metric", "node": node, "cpu": 0.5})
    for node in nodes:
        deployment.choose_target_worker().wait_for_response(f"/forecasts/{node}")


DRILLS: dict[str, Callable[[DrillDeployment], None]] = {
    **{f"kill-{step}": partial(kill_worker_at_step, step) for step in COMMIT_STEPS},
    "kill-inside-recovery": kill_worker_during_recovery,
    "freeze": suspend_worker_past_session_timeout,
    "rolling-restart": run_rolling_restart,
    "all-workers-stopped": stop_all_workers,
    "broker-restart": restart_broker,
    **{f"refused-{topic}": partial(reject_produce_requests, topic) for topic in ("events", "journal", "decisions")},
    "intake-hangs": hang_one_intake,
    "malformed-records": send_malformed_records,
    "transactional-input": send_transactional_input,
    "clock-jumps": inject_clock_jumps,
    "forecaster-throws": inject_forecaster_error,
    "forecaster-hangs": hang_forecaster_under_load,
    **{fault: partial(inject_planner_fault, fault) for fault in ("planner-throws", "planner-hangs")},
    "poison-event": send_poison_event,
    "silent-nodes": stop_most_heartbeats,
    "one-broker-of-three": kill_one_of_three_brokers,
}
BROKER_COUNTS = {"one-broker-of-three": 3}


def run_drill(name: str, deployment: DrillDeployment) -> list[str]:
    """Run the drill `name` on `deployment`, and return the invariant violations."""
    deployment.load_generator.is_submitting = True
    deployment.load_generator.wait_for_progress()
    DRILLS[name](deployment)
    deployment.restore_workers()
    deployment.load_generator.wait_for_progress()
    return deployment.load_generator.drain_and_audit()
