"""Shadow mode, switches, canary rollback and the audit hash chain, on real workers and across a crash."""

import time
from collections.abc import Callable
from pathlib import Path

import pytest
from msgspec import structs

from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.live import ContractClient, TopicReader, WorkerProcess, build_kafka_environment, wait_until
from tests.policies.pool_driver import build_event, build_job, build_node
from tests.streams.offline.simulation.event_files import (
    HOUR,
    build_carbon_drop_events,
    invoke_cli,
    invoke_cli_json,
    read_json_lines,
)

StartWorker = Callable[..., WorkerProcess]


def test_switches_release_deferred_jobs_and_pause_placement(
    shared_worker: WorkerProcess, shared_client: ContractClient
) -> None:
    client, region = shared_client, f"region-of-{shared_client.pool}"

    def set_switch(name: str, state: str) -> None:
        assert (
            invoke_cli(
                "switch", name, state, "--pool", client.pool, **build_kafka_environment(shared_worker.kafka)
            ).exit_code
            == 0
        )
        wait_until(lambda: shared_worker.wait_for_response(f"/overview?pool={client.pool}")[name] == (state == "on"))

    client.send_events(build_node("n", region=region), *build_carbon_drop_events(region, time.time() - HOUR))
    wait_until(lambda: shared_worker.get(f"/grid/{region}?pool={client.pool}")[0] == 200)
    client.send_events(build_job("deferred", runtime="1h", max_delay="20h"))
    client.wait_for_decision("defer", "deferred", code="carbon")
    set_switch("deferring", "off")
    client.wait_for_decision("place", "deferred")
    set_switch("placing", "off")
    client.send_events(build_job("paused"))
    client.wait_for_decision("defer", "paused")
    assert not client.decisions.find_values(type="place", job="paused", pool=client.pool)
    set_switch("placing", "on")
    client.wait_for_decision("place", "paused")
    assert invoke_cli_json("audit", "verify", **build_kafka_environment(shared_worker.kafka))["ok"]


def test_executor_rejects_a_shadow_instance(kafka: KafkaSettings, tmp_path: Path) -> None:
    result = invoke_cli(
        "agent", "--data-dir", tmp_path, **build_kafka_environment(structs.replace(kafka, instance="shadow"))
    )
    assert "cannot serve a shadow" in result.stderr


@pytest.mark.slow
def test_shadow_tracks_the_live_scheduler_across_a_crash(
    start_worker: StartWorker, client: ContractClient, kafka: KafkaSettings, tmp_path: Path
) -> None:
    """The live scheduler runs two jobs concurrently. The shadow's queue limit makes it run them sequentially."""

    def start_shadow() -> WorkerProcess:
        return start_worker("[queues.default]\nlimit.cpu = 1", flags=("--shadow",))

    start_worker()
    shadow = start_shadow()
    shadow_decisions = TopicReader(kafka.broker, Topics(structs.replace(kafka, instance="shadow")).decisions)
    client.send_events(build_node("n", region="DE"), *build_carbon_drop_events(start=time.time() - HOUR))
    client.send_events(build_job("a", payload={"command": ["true"]}))
    assert shadow_decisions.wait_for_values(type="place", job="a")[0]["payload"] is None
    client.send_events(build_job("b"))
    assert client.wait_for_decision("place", "a")["payload"]
    client.wait_for_decision("place", "b")
    shadow_decisions.wait_for_values(type="defer", job="b")
    client.send_events(build_event("job.finished", "b"))
    client.wait_for_decision("end", "b")
    assert shadow.wait_for_response("/overview")["shadow"]
    shadow.kill()
    start_shadow()
    client.send_events(build_event("job.finished", "a"))
    shadow_decisions.wait_for_values(2, type="end", outcome="finished")
    assert all(decision["audit"]["shadow"] for decision in shadow_decisions.values)
    assert not any("shadow" in decision["audit"] for decision in client.decisions.find_values())
    shadow_decisions.close()

    comparison = wait_until(
        lambda: (result := invoke_cli_json("shadow", **build_kafka_environment(kafka)))["compared"] == 2 and result
    )
    assert comparison["measures"]["wait_s"]["difference"] > 0
    assert comparison["measures"]["carbon_kg"]["jobs"] == 2
    assert "95% interval" in invoke_cli("shadow", **build_kafka_environment(kafka)).stdout
    assert invoke_cli_json("audit", "verify", **build_kafka_environment(structs.replace(kafka, instance="shadow")))[
        "ok"
    ]
    invoke_cli_json("record", "--out", tmp_path / "events", **build_kafka_environment(kafka))
    assert invoke_cli_json("simulate", tmp_path / "events")["finished"] == 2
    assert all(line["actual"]["runtime"] > 0 for line in read_json_lines(tmp_path / "events") if "job" in line)


@pytest.mark.slow
def test_canary_rollback_and_keyed_hash_chain_survive_a_crash(
    start_worker: StartWorker, client: ContractClient, kafka: KafkaSettings
) -> None:
    config = "[planner]\nhold = false\n[canary]\nshare = 0.5\nextra_wait = 0\nsettings.planner.hold = true"
    secret = {"LOWTIDE_AUDIT_SECRET": "a-secret-of-some-length"}
    worker = start_worker(config, **secret)
    client.send_events(build_node("n", 500, region="DE"), *build_carbon_drop_events(start=time.time() - HOUR))
    worker.wait_for_response("/grid/DE")
    client.send_events(*(build_job(f"j{index}", runtime="1h", max_delay="20h") for index in range(100)))
    client.decisions.wait_for_values(type="rollback")
    client.decisions.wait_for_values(100, type="place")
    worker.kill()
    worker = start_worker(config, **secret)
    client.send_events(*(build_job(f"k{index}", runtime="1h", max_delay="20h") for index in range(20)))
    client.decisions.wait_for_values(120, type="place")
    assert invoke_cli_json("canary", "--url", worker.url)["state"] == "rolled back"
    assert "its jobs wait" in invoke_cli("canary", "--url", worker.url).stdout
    (chain,) = invoke_cli_json("audit", "verify", **build_kafka_environment(kafka), **secret)["pools"]
    assert chain["keyed"]
    client.send_raw_records(client.topics.decisions, b'{"type":"place","job":"forged"}')
    assert "unsealed" in invoke_cli("audit", "verify", **build_kafka_environment(kafka), **secret).stdout
