import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks.scenarios import ScenarioRunner
from streams.cli.main import main
from tests.policies.pool_driver import build_job, build_node

EVENTS = [
    build_node("n", time=0),
    build_job("a", 4, time=0, runtime="1h", actual={"runtime": "10m"}),
    build_job("b", 4, runtime="2h", deadline="1970-01-01T02:00:00Z"),
]
LINES = [json.dumps(event) for event in EVENTS]


def invoke_simulate(tmp_path, text, *options):
    (tmp_path / "events").write_bytes(text.encode())
    arguments = ["simulate", str(tmp_path / "events"), "--out", str(tmp_path / "out"), "--json", *options]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return result, json.loads(result.stdout or "{}")


@pytest.mark.parametrize(
    "text", ["\n".join(LINES), "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n", json.dumps(EVENTS, indent=2)]
)
def test_event_file_encoding_and_layout_do_not_affect_the_result(tmp_path, text):
    _, report = invoke_simulate(tmp_path, text)
    assert (report["finished"], report["late_jobs"], report["mean_wait_s"]) == (2, 0, 3600)
    assert {"carbon_kg", "energy_cost"} <= report.keys()


def test_invalid_line_is_reported_and_other_lines_are_simulated(tmp_path):
    result, report = invoke_simulate(tmp_path, "\n".join([*LINES, "{oops", json.dumps(build_job("c", memory="512m"))]))
    assert "line 4: not JSON" in result.stderr
    assert "line 5: `memory`" in result.stderr
    assert (report["finished"], report["rejected"], report["refused_events"]) == (2, 1, 2)


def test_a_file_with_no_usable_event_is_an_error(tmp_path):
    result, _ = invoke_simulate(tmp_path, "job,cpu\na,1\n")
    assert (result.exit_code, "no usable event" in result.stderr) == (1, True)


def test_a_run_stops_at_until(tmp_path):
    _, report = invoke_simulate(tmp_path, "\n".join(LINES), "--until", "1970-01-01T00:30:00Z")
    assert (report["finished"], report["unfinished"]) == (0, 2)


def test_simulation_terminates_with_a_running_service(tmp_path):
    _, report = invoke_simulate(
        tmp_path, "\n".join([LINES[0], json.dumps(build_job("web", 4, runtime="forever", priority=1)), LINES[1]])
    )
    assert report["unfinished"] == 2


@pytest.mark.slow
def test_decisions_are_independent_of_time_zone_and_hash_seed(tmp_path):
    jobs = (build_job(f"j{n}", 1 + n % 3, time=n, runtime=50 + n % 7, queue=f"q{n % 4}") for n in range(60))
    (tmp_path / "events").write_text("\n".join([LINES[0], *map(json.dumps, jobs)]))
    for seed, zone in enumerate(["UTC", "Asia/Kolkata"]):
        command = [sys.executable, "-m", "streams.cli", "simulate", "events", "--out", str(seed)]
        subprocess.run(["env", f"TZ={zone}", f"PYTHONHASHSEED={seed}", *command], cwd=tmp_path, check=True)
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "meets_target"),
    [
        ("packing", lambda audit: audit["allocated_pct_at_130"] > 95.8),
        ("backfill", lambda audit: audit["bounded_slowdown"] < 42 and audit["max_wait_s"] < 115 * 3600),
        ("harvest", lambda audit: audit["use_pct"] >= 78 and audit["overloaded_pct"] <= 1),
    ],
)
def test_scenario_violates_no_constraint_and_meets_its_target(shared, tmp_path, scenario, meets_target):
    audit = ScenarioRunner(shared, tmp_path).run_scenario(scenario)
    assert audit["broken_rules"] == 0
    assert meets_target(audit), audit
