"""End-to-end tests of a worker process through the public contract."""

import math
import time
from collections.abc import Callable
from typing import Any

import orjson
import pytest

from policies.contract.values import DAY, HOUR, parse_time
from tests.live import ContractClient, TopicReader, WorkerProcess, wait_until

NODE = {"type": "node.up", "node": "fra-1", "region": "DE", "cpu": 64, "memory": "256Gi", "gpu": 8}


def build_job(name: str, **fields: Any) -> dict[str, Any]:
    return {"type": "job.submitted", "job": name, "cpu": 1} | fields


def test_jobs_are_placed_immediately_or_deferred_to_a_low_carbon_hour(
    shared_worker: WorkerProcess, shared_client: ContractClient
) -> None:
    client, hour, region = shared_client, time.time() // HOUR * HOUR, f"DE-{shared_client.pool}"
    slots = [
        {"region": region, "start": hour + index * HOUR, "carbon": 100 if index in (6, 7) else 500}
        for index in range(-48, 24)
    ]
    client.send_raw_records(client.topics.grid, orjson.dumps(slots))
    client.send_events(NODE | {"region": region})
    shared_worker.wait_for_response(f"/nodes/fra-1?pool={client.pool}")
    shared_worker.wait_for_response(f"/grid/{region}?pool={client.pool}")
    jobs = [
        build_job("now", gpu=1, payload={"secret": [1]}),
        build_job("later", gpu=8, runtime="1h", deadline=hour + DAY / 2),
    ]
    # One record, so that both jobs are scheduled in the same round.
    client.send_raw_records(client.topics.jobs, orjson.dumps([job | {"pool": client.pool} for job in jobs]))

    placement, deferral = client.wait_for_decision("place", "now"), client.wait_for_decision("defer", "later")
    assert (placement["region"], placement["slots"][0]["node"], placement["payload"]) == (
        region,
        "fra-1",
        {"secret": [1]},
    )
    assert deferral["code"] == "carbon"
    assert hour + 6 * HOUR <= parse_time(deferral["until"]) <= hour + 7 * HOUR
    paths = ("/jobs", "/jobs/now", "/jobs/later/explain", "/nodes", "/queues", "/savings", "/metrics")
    assert "secret" not in str([shared_worker.wait_for_response(f"{path}?pool={client.pool}") for path in paths])
    client.send_events({"type": "job.finished", "job": "now"})
    assert client.wait_for_decision("end", "now")["outcome"] == "finished"


def test_model_forecasts_a_node(shared_worker: WorkerProcess, shared_client: ContractClient) -> None:
    now, node = time.time(), f"rack/{shared_client.pool}"
    samples = (
        {"node": node, "time": now - 60 * index, "cpu": 0.4 + 0.05 * math.sin(index / 9)}
        for index in range(180, -1, -1)
    )
    shared_client.send_raw_records(shared_client.topics.metrics, *map(orjson.dumps, samples))

    def get_hybrid_forecast() -> Any:
        forecast = shared_worker.wait_for_response(f"/forecasts/{node}")
        return forecast if forecast["model"] == "hybrid" else None

    cpu = wait_until(get_hybrid_forecast)["cpu"]
    assert len(cpu["p50"]) == 15
    assert 0.25 < cpu["p10"][0] <= cpu["p50"][0] <= cpu["p90"][0] <= cpu["peak"] < 0.7
    forecasts = TopicReader(shared_worker.kafka.broker, shared_client.topics.forecasts)
    forecasts.wait_for_values(node=node, model="hybrid")
    forecasts.close()


def test_invalid_submit_produces_a_reject_decision_and_a_rejection_record(shared_client: ContractClient) -> None:
    shared_client.send_events(build_job("leak", region=["DE"]))
    assert "`regions`" in shared_client.wait_for_decision("reject", "leak")["reason"]
    wait_until(
        lambda: [value for value in shared_client.rejected.find_values() if shared_client.pool in value["original"]]
    )


def test_lists_are_paginated_and_unknown_resources_return_404(
    shared_worker: WorkerProcess, shared_client: ContractClient
) -> None:
    shared_client.send_events(*(build_job(name) for name in "cab"))
    shared_client.decisions.wait_for_values(3, pool=shared_client.pool, type="defer")
    pool = f"pool={shared_client.pool}"
    first = shared_worker.wait_for_response(f"/jobs?{pool}&limit=2")
    second = shared_worker.wait_for_response(f"/jobs?{pool}&limit=2&after={first['next']}")
    assert ([value["job"] for value in first["jobs"] + second["jobs"]], second["next"]) == (["a", "b", "c"], None)
    for path in ("/jobs/z", "/nodes/z", "/grid/z"):
        assert shared_worker.get(f"{path}?{pool}")[0] == 404
    assert shared_worker.get("/jobs?pool=none")[0] == 404
    assert shared_worker.get("/jobs?limit=0")[0] == 400


@pytest.mark.slow
def test_sigkill_during_submission_neither_loses_nor_duplicates_jobs(
    start_worker: Callable[..., WorkerProcess], client: ContractClient
) -> None:
    worker, names = start_worker(), [f"j{index}" for index in range(3_000)]
    client.send_events(NODE | {"cpu": 10_000})
    worker.wait_for_response("/nodes/fra-1")
    for start in range(0, len(names), 100):
        client.send_events(*map(build_job, names[start : start + 100]))
        if start == 1_000:
            client.wait_for_decision("place", "j0")
        if start == 1_500:
            worker.kill()
    restarted, statuses = start_worker(wait=False), set()
    wait_until(lambda: statuses.add(restarted.get("/jobs/j0")[0]) or 200 in statuses)
    assert 404 not in statuses
    wait_until(lambda: len({value["job"] for value in client.decisions.find_values(type="place")}) == len(names))
    client.send_events(*map(build_job, names), build_job("last"))
    client.wait_for_decision("place", "last")
    distinct = {orjson.dumps(value) for value in client.decisions.find_values(type="place")}
    assert len(distinct) == len(names) + 1
    assert restarted.stop() == 0
