import re
from pathlib import Path

import pytest

from tests.policies.pool_driver import build_job, build_node
from tests.streams.offline.simulation.event_files import (
    HOUR,
    START,
    build_flexible_workload,
    invoke_cli,
    invoke_cli_json,
    read_json_lines,
    write_event_file,
)


@pytest.fixture
def flexible_workload(tmp_path: Path) -> Path:
    return write_event_file(tmp_path / "day.jsonl", build_flexible_workload(4))


@pytest.fixture
def congested_workload(tmp_path: Path) -> Path:
    jobs = [build_job(f"j{number}", 4, runtime="1h", retries=50) for number in range(40)]
    return write_event_file(
        tmp_path / "queue.jsonl", [build_node("a", region="DE"), build_node("b", region="FR"), *jobs]
    )


def test_compare_shows_the_saving_against_running_at_once(flexible_workload: Path) -> None:
    reports = invoke_cli_json("simulate", flexible_workload, "--compare")
    assert reports["run-at-once"]["carbon_kg"] == pytest.approx(1.6)
    assert reports["lowtide"]["carbon_saved_vs_at_once_pct"] == pytest.approx(75)
    assert (
        "lowtide has 75.0% less carbon, with 0 late jobs"
        in invoke_cli("simulate", flexible_workload, "--compare").stdout
    )
    assert "lowtide has 75.0% less carbon, with 0 late jobs" in invoke_cli("simulate", flexible_workload).stdout
    assert invoke_cli_json("simulate", flexible_workload) == reports["lowtide"]
    assert reports["lowtide"]["carbon_saved_kg"] == pytest.approx(1.2)


def test_set_replays_under_other_settings_beside_the_unchanged_run(flexible_workload: Path) -> None:
    reports = invoke_cli_json("simulate", flexible_workload, "--set", "planner.hold=false", "--compare")
    assert (reports["lowtide"]["carbon_kg"], reports["unchanged"]["carbon_kg"]) == pytest.approx((1.6, 0.4))
    assert invoke_cli_json("simulate", flexible_workload, "--set", "regions.DE.pue=2")["carbon_kg"] == pytest.approx(
        0.8
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--set planner.hodl=false", "did you mean `hold`"),
        ("--set kafka.prefix=x", "does not affect a simulation"),
        ("--set planner", "NAME=VALUE"),
        ("--add-nodes many", "a count or a percentage"),
        ("--add-nodes DK=2", "no node to copy in the region DK"),
        ("--add-nodes 999999", "at most"),
        ("--repair 1h", "goes with --fail-nodes"),
        ("--fail-nodes 0.001 --repair 0.001", "outages"),
        ("--fail-jobs nan", "--fail-jobs"),
        ("--report /nowhere/page.html", "no directory"),
    ],
)
def test_invalid_options_are_rejected(flexible_workload: Path, flags: str, cause: str) -> None:
    result = invoke_cli("simulate", flexible_workload, *flags.split())
    assert result.exit_code
    assert cause in result.stderr


@pytest.mark.parametrize(("amount", "hours"), [("0", 19), ("2", 9), ("100%", 9), ("FR=3", 7)])
def test_added_nodes_shorten_the_queue(congested_workload: Path, amount: str, hours: int) -> None:
    assert invoke_cli_json("simulate", congested_workload, "--add-nodes", amount)["max_wait_s"] == hours * HOUR


@pytest.mark.parametrize("flags", ["--fail-nodes 3h --repair 10m", "--fail-jobs 0.3"])
def test_injected_failures_are_seeded_and_all_jobs_finish(congested_workload: Path, tmp_path: Path, flags: str) -> None:
    def simulate_with_seed(seed: int) -> list[dict]:
        out = tmp_path / "out.jsonl"
        assert (
            invoke_cli_json("simulate", congested_workload, *flags.split(), "--seed", seed, "--out", out)["finished"]
            == 40
        )
        return read_json_lines(out)

    decisions = simulate_with_seed(1)
    assert any(decision.get("attempt", 0) > 1 for decision in decisions)
    assert decisions == simulate_with_seed(1) != simulate_with_seed(2)


def test_a_failed_attempt_ends_early_and_uses_a_retry(tmp_path: Path) -> None:
    events = write_event_file(tmp_path / "e", [build_node("a"), build_job("j", runtime="1h")])
    assert invoke_cli_json("simulate", events, "--fail-jobs", 1, "--out", tmp_path / "out")["failed"] == 1
    assert read_json_lines(tmp_path / "out")[-1]["time"] < "2023-11-15T01:00:00Z"


def test_html_report_is_self_contained_and_escapes_text(tmp_path: Path) -> None:
    region = "<script>alert(1)</script>"
    grid = {"type": "grid", "region": region, "start": START, "duration": "2d", "carbon": 50, "price": -3}
    events, page = (
        write_event_file(tmp_path / "<b>.jsonl", [*build_flexible_workload(4), grid, {"type": "<img>"}]),
        tmp_path / "page.html",
    )
    assert invoke_cli("simulate", events, "--compare", "--report", page).exit_code == 0
    text = page.read_text()
    assert text.count("<svg") >= 5
    assert "&lt;script&gt;" in text
    assert "75.0% less carbon" in text
    assert not re.search(r"<script|<img|<b>|src=|href=|url\(|nan", text)


def test_html_report_is_written_for_a_run_without_jobs(tmp_path: Path) -> None:
    assert (
        invoke_cli(
            "simulate", write_event_file(tmp_path / "e", [build_node("a")]), "--report", tmp_path / "page"
        ).exit_code
        == 0
    )
    assert "Totals" in (tmp_path / "page").read_text()
