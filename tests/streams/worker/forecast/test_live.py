"""The forecast agent in real workers, on a real broker."""

import time
import uuid

import orjson
import pytest
from click.testing import CliRunner
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient

from forecasting.load.model import Model
from forecasting.load.network import HybridNetwork
from streams.cli.main import main
from tests.forecasting.load.synthetic_loads import generate_hourly_job_load
from tests.live import ContractClient, WorkerProcess, build_kafka_environment, wait_until


def send_history(client: ContractClient, node: str, values, end: float | None = None, **extra_metrics) -> None:
    start_time = (end or time.time()) - 60 * (len(values) - 1)
    samples = [
        {"node": node, "time": start_time + 60 * index, "cpu": float(value), **extra_metrics}
        for index, value in enumerate(values)
    ]
    client.send_raw_records(client.topics.metrics, orjson.dumps(samples))


def wait_for_forecast(worker: WorkerProcess, node: str, model: str) -> dict:
    return wait_until(
        lambda: forecast if (forecast := worker.wait_for_response(f"/forecasts/{node}"))["model"] == model else None
    )


def run_command(kafka, *arguments):
    return CliRunner().invoke(
        main, list(map(str, arguments)), env=build_kafka_environment(kafka), catch_exceptions=False
    )


def test_model_forecasts_a_node_and_explains_the_forecast(shared_worker, shared_client):
    node = f"rack/{uuid.uuid4().hex}"
    send_history(shared_client, node, generate_hourly_job_load(300), watts=250)
    forecast = wait_for_forecast(shared_worker, node, "hybrid")
    assert forecast["watts"]["p50"] == pytest.approx([250] * 15, abs=1)
    detail = shared_worker.wait_for_response(f"/accuracy/{node}")
    assert detail["history"]["values"] == pytest.approx(generate_hourly_job_load(300), abs=1e-4)
    assert (
        detail["leaned_on"][0]["name"]
        in run_command(shared_worker.kafka, "model", "explain", node, "--url", shared_worker.url).stdout
    )
    assert shared_worker.wait_for_response("/accuracy")["metrics"]["watts"]["series"] >= 1
    assert shared_worker.get(f"/accuracy/{node}?metric=gpu")[0] == 404


@pytest.mark.slow
def test_history_survives_sample_deletion_a_crash_and_shard_reassignment(kafka, client, start_worker):
    nodes, load, end = [f"n{index}" for index in range(6)], generate_hourly_job_load(300), time.time() - 60
    first = start_worker("[forecasts]\ncheckpoint_every = 1")
    for node in nodes:
        send_history(client, node, load[:-1], end)
    for node in nodes:
        wait_for_forecast(first, node, "hybrid")
    checkpoint_count = first.read_metric("lowtide_history_checkpoints_total")
    wait_until(
        lambda: first.read_metric("lowtide_history_checkpoints_total") >= checkpoint_count + 3 * kafka.partitions
    )
    first.kill()
    admin = AdminClient({"bootstrap.servers": kafka.broker})
    end_offsets = [TopicPartition(client.topics.samples, shard, OFFSET_END) for shard in range(kafka.partitions)]
    for deletion in admin.delete_records(end_offsets).values():
        deletion.result()
    for node in nodes:
        send_history(client, node, load[-1:], end + 60)
    workers = [start_worker(), start_worker()]
    wait_until(lambda: all(len(worker.wait_for_response("/readyz")["shards"]) == 1 for worker in workers))
    for node in nodes:
        expected = pytest.approx(load, abs=1e-4)
        wait_until(
            lambda node=node, expected=expected: (
                workers[0].wait_for_response(f"/accuracy/{node}")["history"]["values"] == expected
            )
        )
        wait_for_forecast(workers[1], node, "hybrid")
    assert workers[1].wait_for_response("/accuracy")["metrics"]["cpu"]["series"] == len(nodes)


@pytest.mark.slow
def test_model_error_or_hang_switches_to_a_labelled_fallback(kafka, client, tmp_path):
    settings = "[forecasts]\nmodel_timeout = 3"
    worker = WorkerProcess(kafka, tmp_path, settings, module="tests.streams.worker.forecast.fault_injection")
    try:
        worker.wait_for_response("/models")
        for fault in ("throw", "hang"):
            (tmp_path / fault).touch()
            send_history(client, fault, generate_hourly_job_load(100))
            wait_for_forecast(worker, fault, "ses")
            assert "model" in worker.wait_for_response("/readyz")["degraded"]
            (tmp_path / fault).unlink()
            send_history(client, f"after-{fault}", generate_hourly_job_load(100))
            wait_for_forecast(worker, f"after-{fault}", "hybrid")
            assert "model" not in worker.wait_for_response("/readyz")["degraded"]
    finally:
        worker.kill()


@pytest.mark.slow
def test_only_a_better_model_is_promoted_and_it_can_be_rolled_back(kafka, client, start_worker, tmp_path):
    network = HybridNetwork()
    network.step_out.bias.data[-3] = 10  # a large error, which a few training steps reliably reduce
    untrained, bundled_version = Model.from_network(network), Model.load().version
    untrained.save(weights := tmp_path / "untrained")
    workers = [start_worker(), start_worker()]
    for index in range(8):
        send_history(client, f"n{index}", generate_hourly_job_load(900, index))
    for index in range(8):
        wait_for_forecast(workers[0], f"n{index}", "hybrid")

    def wait_for_serving_version(predicate) -> bool:
        return wait_until(lambda: all(predicate(worker.wait_for_response("/models")["serving"]) for worker in workers))

    rejected = run_command(kafka, "model", "promote", weights)
    assert (rejected.exit_code, "higher" in rejected.stderr) == (1, True)
    assert wait_for_serving_version(bundled_version.__eq__)

    assert run_command(kafka, "model", "promote", weights, "--force").exit_code == 0
    assert wait_for_serving_version(untrained.version.__eq__)

    for worker in workers:  # background fine-tuning quickly outperforms the untrained model
        worker.config_file.write_text("[forecasts]\nfine_tune_every = 1\nfine_tune_steps = 30")
    assert wait_for_serving_version(lambda version: version not in (untrained.version, bundled_version))
    for worker in workers:
        worker.config_file.write_text("[forecasts]\nfine_tune_every = 0")
    models = orjson.loads(run_command(kafka, "model", "list", "--json").stdout)["models"]
    assert [model["source"] for model in models if model["state"] == "serving"] == ["fine-tuning"]

    assert run_command(kafka, "model", "rollback", "--to", "shipped").exit_code == 0
    assert wait_for_serving_version(bundled_version.__eq__)
    assert "nothing to roll back" in run_command(kafka, "model", "rollback").stderr


@pytest.mark.slow
def test_inactive_node_is_removed(client, start_worker):
    worker = start_worker("[forecasts]\nforget_after = 5")
    send_history(client, "gone", [0.5])
    worker.wait_for_response("/forecasts/gone")
    wait_until(lambda: worker.get("/forecasts/gone")[0] == 404)
