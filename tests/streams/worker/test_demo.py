"""Tests the demo, and replays one day of each trace scenario through Kafka and a worker."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import orjson
import pytest

from policies.contract.values import DAY
from streams.kafka.local import find_free_port
from tests.live import LOWTIDE

pytestmark = pytest.mark.slow


def run_demo(directory: Path, *arguments: Any) -> str:
    ports = ("--port", find_free_port(), "--kafka-port", find_free_port())
    command = [*LOWTIDE, "demo", *map(str, (*ports, *arguments))]
    return subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, text=True, check=True).stdout


def remove_concurrent_stops(lines: list[bytes]) -> list[bytes]:
    """Remove each `stop` decision whose job finished before its delivery. The audit assumes zero stop latency."""
    last_stop, concurrent_stops = {}, set()
    for line in lines:
        decision = orjson.loads(line)
        if decision["type"] in ("place", "stop"):
            last_stop[decision["job"]] = line if decision["type"] == "stop" else None
        elif decision.get("outcome") == "finished":
            concurrent_stops.add(last_stop[decision["job"]])
    return [line for line in lines if line not in concurrent_stops]


def run_live_scenario(shared: Path, directory: Path, scenario: str, speed: int) -> Any:
    """Run the first day of `scenario` through a live worker at `speed`, and return the audit report."""
    events, decisions = directory / "events.jsonl", directory / "decisions.jsonl"
    subprocess.run([sys.executable, shared / "scenarios/build.py", scenario, events], check=True)
    all_events = list(map(orjson.loads, events.read_bytes().splitlines()))
    start = min(event["time"] for event in all_events if event["type"] == "job.submitted")
    # Grid events continue until the day's longest jobs have ended.
    first_day_events = [
        event for event in all_events if event["time"] < start + (4 if event["type"] == "grid" else 1) * DAY
    ]
    events.write_bytes(b"\n".join(map(orjson.dumps, first_day_events)))
    run_demo(directory, "--events", events, "--out", decisions, "--speed", speed, "--json")
    decisions.write_bytes(b"\n".join(remove_concurrent_stops(decisions.read_bytes().splitlines())))
    audit = subprocess.run([sys.executable, shared / "scenarios/audit.py", events, decisions], capture_output=True)
    print(audit.stdout.decode())
    return orjson.loads(audit.stdout)


def test_demo_places_and_defers_jobs_and_reports_savings(tmp_path: Path) -> None:
    output = run_demo(tmp_path, "--seconds", 20)
    assert " place " in output
    assert " defer " in output
    assert float(output.rpartition("moving jobs: ")[2].split()[0].replace(",", "")) > 0
    assert not list(tmp_path.iterdir())


def test_a_day_of_real_gpu_jobs_runs_live(shared: Path, tmp_path: Path) -> None:
    report = run_live_scenario(shared, tmp_path, "carbon", 4800)
    assert (report["first_broken"], report["finished"]) == ([], report["jobs"])
    baseline = [*LOWTIDE, "simulate", "events.jsonl", "--policy", "run-at-once", "--out", "at-once.jsonl", "--json"]
    assert report["carbon_kg"] < 0.92 * orjson.loads(subprocess.check_output(baseline, cwd=tmp_path))["carbon_kg"]


def test_a_day_of_real_load_is_harvested_live(shared: Path, tmp_path: Path) -> None:
    report = run_live_scenario(shared, tmp_path, "harvest", 1200)
    assert report["first_broken"] == []
    # A job lasts under a second at this speed, so on a loaded host Kafka latency removes much of the gain.
    assert report["use_pct"] > 1.2 * report["use_before_pct"]
