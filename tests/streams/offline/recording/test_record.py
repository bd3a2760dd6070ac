import time
from pathlib import Path
from typing import Any

import msgspec
import orjson
import pytest

from policies.contract.cron import format_period_job_id
from policies.contract.decisions import End
from policies.contract.values import format_time
from streams.settings.kafka import KafkaSettings
from tests.live import ContractClient, build_kafka_environment
from tests.policies.pool_driver import build_event, build_job, build_node
from tests.streams.offline.simulation.event_files import (
    HOUR,
    build_carbon_drop_events,
    invoke_cli,
    invoke_cli_json,
    read_json_lines,
)


def send_events(client: ContractClient, start: float, hours: float, *events: dict[str, Any]) -> None:
    for event in events:
        topic = client.topics.get_input_topic(event["type"])
        client.send_raw_records(topic, orjson.dumps(event), timestamp=int((start + hours * HOUR) * 1000))


def test_recording_of_an_external_scheduler_replays_with_its_actual_runtimes(
    client: ContractClient, kafka: KafkaSettings, tmp_path: Path
) -> None:
    start, out = (time.time() // HOUR - 10) * HOUR, tmp_path / "events.jsonl"
    send_events(
        client,
        start,
        -3,
        build_node("n", region="DE"),
        build_node("gone", running=[]),
        *build_carbon_drop_events(start=start - 3 * HOUR),
    )
    send_events(
        client, start, -3, build_job("old"), build_event("job.started", "old"), build_event("job.finished", "old")
    )
    send_events(
        client, start, -1, build_job("going", 2, after=["old"], payload="secret"), build_event("job.started", "going")
    )
    for minute in range(0, 180, 10):
        send_events(client, start, minute / 60 - 1, build_node("n", region="DE", running=[{"job": "going"}]))
    send_events(
        client,
        start,
        1,
        {"type": "metric", "node": "n", "cpu": 0.7},
        build_job("new", runtime="5h"),
        {"type": "job.odd"},
    )
    send_events(client, start, 1.25, build_event("job.started", "new"))
    send_events(client, start, 1.75, build_event("job.finished", "new", cpu_used=0.5))
    send_events(client, start, 2, build_event("job.finished", "going"))
    send_events(client, start, 5, build_job("after-the-period"))
    counts = invoke_cli_json(
        "record", "--out", out, "--since", start, "--until", start + 2 * HOUR, **build_kafka_environment(kafka)
    )
    assert counts == {"grid": 48, "node.up": 2, "node.down": 1, "job.submitted": 2, "metric": 1, "unusable": 1}
    lines = read_json_lines(out)
    actuals = {line["job"]: line["actual"] for line in lines if "job" in line}
    assert actuals == {"going": {"runtime": 2 * HOUR}, "new": {"runtime": HOUR / 2, "cpu": 0.5}}
    assert lines[-1]["cpu"] == pytest.approx(0.2)
    assert "secret" not in out.read_text()
    out.write_bytes(b"\n".join(map(orjson.dumps, lines[:-1])))  # a metric would load the forecaster
    replay = invoke_cli_json("simulate", out)
    assert (replay["finished"], replay["refused_events"], replay["max_wait_s"]) == (2, 0, 0)


def test_recording_keeps_measured_draw_arrays_schedules_and_bulk_cancels(
    client: ContractClient, kafka: KafkaSettings, tmp_path: Path
) -> None:
    start, out = (time.time() // HOUR - 10) * HOUR, tmp_path / "events.jsonl"
    period_job = format_period_job_id("hourly", start + HOUR)
    starts = [build_event("job.started", name) for name in ("array_0", "array_1")]
    send_events(client, start, -1, build_node("n", 8, gpu=1), build_job("array", array={"count": 2}), *starts)
    send_events(client, start, -0.5, build_event("job.finished", "array_0"))
    send_events(client, start, 0, build_job("train", gpu=1), build_event("job.started", "train"), build_job("typo"))
    schedule = {"type": "schedule.updated", "schedule": "hourly", "cron": "@hourly", "template": {"cpu": 1}}
    send_events(client, start, 0.5, build_event("job.finished", "array_1"), schedule)
    send_events(client, start, 0.5, build_event("job.progress", "train", energy_kwh=0.1))
    send_events(client, start, 0.75, {"type": "jobs.cancelled", "match": {"pattern": "ty*"}})
    send_events(client, start, 1, build_event("job.started", period_job))
    send_events(client, start, 1.25, build_event("job.finished", period_job))
    send_events(client, start, 1.5, build_event("job.finished", "train", energy_kwh=0.3))
    end = End(job=period_job, pool="default", time=format_time(start + 1.25 * HOUR), outcome="finished", reason="")
    client.send_raw_records(client.topics.decisions, msgspec.json.encode(end), timestamp=int(start + 2 * HOUR) * 1000)
    invoke_cli_json("record", "--out", out, "--since", start, **build_kafka_environment(kafka))
    submits = {line["job"]: line for line in read_json_lines(out) if line["type"] == "job.submitted"}
    assert {job: line.get("actual") for job, line in submits.items()} == {
        "array": {"runtime": HOUR},
        "train": {"runtime": 1.5 * HOUR, "power_profile": [[0, 200, 1]]},
        "typo": None,
        period_job: {"runtime": HOUR / 4},
    }
    assert submits["array"]["array"] == {"count": 2, "indexes": [1]}
    replay = invoke_cli_json("simulate", out)
    assert (replay["finished"], replay["cancelled"], replay["measured_kwh"]) == (3, 1, pytest.approx(0.3))


def test_empty_period_does_not_overwrite_an_existing_recording(
    client: ContractClient, kafka: KafkaSettings, tmp_path: Path
) -> None:
    (out := tmp_path / "events.jsonl").write_text("earlier")
    assert "holds no event" in invoke_cli("record", "--out", out, **build_kafka_environment(kafka)).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
