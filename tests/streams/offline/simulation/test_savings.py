from pathlib import Path
from typing import Any

import pytest

from tests.policies.pool_driver import build_job, build_node
from tests.streams.offline.simulation.event_files import HOUR, START, invoke_cli, invoke_cli_json, write_event_file


def write_two_jobs(path: Path, first: dict[str, Any], second: dict[str, Any], scale: float = 1) -> Path:
    """Write an event file with one GPU and two 2-hour, 1 kW jobs to the directory `path`, and return its path.

    `first` and `second` are the jobs' extra fields. Carbon intensity is `scale` times 400 for two hours, and then
    `scale` times 200.
    """
    carbon = [
        {"type": "grid", "region": "A", "start": START + hour * HOUR, "carbon": scale * (400 if hour < 2 else 200)}
        for hour in range(12)
    ]
    jobs = [
        build_job(name, gpu=1, runtime="2h", watts=1000, **fields) for name, fields in (("a", first), ("b", second))
    ]
    return write_event_file(path / "events.jsonl", [build_node("n", region="A", gpu=1), *carbon, *jobs])


def test_queueing_delay_is_not_a_saving_and_limits_are_reported(tmp_path: Path) -> None:
    events = write_two_jobs(tmp_path, {}, {})
    totals = invoke_cli_json("simulate", events)
    assert (totals["carbon_kg"], totals["carbon_saved_kg"]) == pytest.approx((1.2, 0))
    assert [sentence.partition(":")[0] for sentence in totals["saving_limits"]] == ["Load", "Slack"]
    assert "no job has a `deadline`" in invoke_cli("simulate", events).stdout


def test_imported_log_has_no_late_jobs_and_reports_the_logged_run(tmp_path: Path) -> None:
    first, second = (
        {"max_delay": "1h", "actual": {"start": START + hours * HOUR, "max_delay_assumed": True}} for hours in (2, 4)
    )
    events, page = write_two_jobs(tmp_path, first, second), tmp_path / "page.html"
    totals = invoke_cli_json("simulate", events)
    assert (totals["late_jobs"], totals["past_assumed_slack_jobs"]) == (0, 1)
    assert (totals["logged"]["carbon_kg"], totals["logged"]["mean_wait_s"]) == pytest.approx((0.8, 3 * HOUR))
    for text in (invoke_cli("simulate", events, "--report", page).stdout, page.read_text()):
        assert "as-logged" in text
        assert "the slack that the import assumed" in text
        assert "late jobs" not in text


def test_report_flags_a_late_job_with_an_understated_runtime(tmp_path: Path) -> None:
    events = write_two_jobs(tmp_path, {"deadline": START + 2.5 * HOUR, "actual": {"runtime": "3h"}}, {})
    assert "1 jobs ran longer than their stated runtime, 1 of the 1 late" in invoke_cli("simulate", events).stdout


def test_carbon_in_kg_is_reported(tmp_path: Path) -> None:
    assert "looks like kg/kWh" in invoke_cli("simulate", write_two_jobs(tmp_path, {}, {}, scale=0.001)).stderr
