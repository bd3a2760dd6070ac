import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from streams.offline.tuning import runner
from tests.streams.offline.simulation.event_files import HOUR, START, invoke_cli, invoke_cli_json, write_event_file
from tests.streams.offline.tuning.histories import DAY, NO_DEFERRAL_SETTINGS, write_week_workload

pytest.importorskip("optuna", reason="needs the tune extra")

VALIDATION_FLAGS = ("--validate-from", START + 4 * DAY)
TUNE_ARGUMENTS = (
    "tune",
    "events.jsonl",
    *VALIDATION_FLAGS,
    "--goal",
    "carbon",
    "--vary",
    "objective.carbon=1..2",
    "--workers",
    1,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_week_workload(Path("events.jsonl"))
    Path("lowtide.toml").write_text(NO_DEFERRAL_SETTINGS)


@pytest.fixture
def simulated_carbon_weights(monkeypatch):
    """Return a list that collects `objective.carbon` of each simulation."""
    weights, measure = [], runner.measure_run
    monkeypatch.setattr(
        runner,
        "measure_run",
        lambda file, settings: weights.append(settings.objective.carbon) or measure(file, settings),
    )
    return weights


@pytest.mark.slow
def test_validated_settings_reproduce_the_saving_and_keep_the_source_file():
    output = invoke_cli_json(*TUNE_ARGUMENTS, "--trials", 3)
    assert output["verdict"]["wins"]
    assert output["verdict"]["gain"] == pytest.approx(0.75)
    assert output["searched"]["last"] < output["validated"]["first"]
    assert Path("lowtide.toml").read_text() == NO_DEFERRAL_SETTINGS
    assert Path(output["plot"]).read_bytes().startswith(b"\x89PNG")
    tuned = invoke_cli_json("simulate", "events.jsonl", "--config", output["out"])["carbon_kg"]
    assert tuned == pytest.approx(output["chosen"]["carbon"] + output["verdict"]["tuned"]["carbon"])


@pytest.mark.slow
def test_settings_that_fail_validation_are_not_recommended():
    write_week_workload(Path("events.jsonl"), flat_from_day=4)
    result = invoke_cli(*TUNE_ARGUMENTS, "--trials", 3, "--overwrite")
    assert "-75.0%" in result.stdout
    assert "Keep the current settings" in result.stdout
    assert Path("lowtide.toml").read_text() == NO_DEFERRAL_SETTINGS
    assert not list(Path("lowtide-tuning").glob("*.toml"))


@pytest.mark.slow
def test_bayesian_search_with_overwrite_preserves_other_keys():
    output = invoke_cli_json(*TUNE_ARGUMENTS, "--method", "bayes", "--trials", 13, "--overwrite")
    chosen = output["chosen"]["settings"]["objective.carbon"]
    assert 1 <= chosen <= 2
    assert Path("lowtide.toml").read_text() == NO_DEFERRAL_SETTINGS.replace("0.0", str(chosen))


@pytest.mark.slow
def test_default_search_has_carbon_and_wait_goals_and_supports_pick():
    default_arguments = (
        "tune",
        "events.jsonl",
        *VALIDATION_FLAGS,
        "--workers",
        1,
        "--trials",
        3,
        "--out",
        "new.toml",
        "--overwrite",
    )
    assert "nothing to tune" in invoke_cli(*default_arguments).output
    Path("lowtide.toml").unlink()
    output = invoke_cli_json(*default_arguments, "--pick", 2)
    assert output["goals"] == {"carbon": 1, "wait": 0.1}
    assert output["chosen"]["trial"] == 2
    assert "planner.hedge" in output["chosen"]["settings"]
    assert not output["chosen"]["settings"].keys() & {"objective.cost", "scheduling.spare"}  # they could not matter
    assert "no finished trial 9" in invoke_cli(*default_arguments, "--pick", 9).output


@pytest.mark.slow
def test_search_resumes_with_new_trials_and_restarts_when_inputs_change(simulated_carbon_weights):
    invoke_cli_json(*TUNE_ARGUMENTS, "--trials", 3)
    first = set(simulated_carbon_weights)
    simulated_carbon_weights.clear()
    result = invoke_cli(*TUNE_ARGUMENTS, "--trials", 5)
    assert "Resuming" in result.stderr
    assert "5 trials" in result.stdout
    assert len(simulated_carbon_weights) == 1 + 2 + 8  # the current settings, new trials, validation
    assert not first & set(simulated_carbon_weights[1:3])
    write_week_workload(Path("events.jsonl"), user="ada")
    result = invoke_cli(*TUNE_ARGUMENTS, "--trials", 1)
    assert "The events have changed" in result.stderr
    assert result.stdout.startswith("1 trial")
    assert "The settings have changed" in invoke_cli(*TUNE_ARGUMENTS, "--trials", 1, LOWTIDE_PLANNER_HEDGE="0.3").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "workers"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_an_interrupted_search_keeps_its_trials_and_leaves_no_process(stop, workers, simulated_carbon_weights):
    arguments = [
        sys.executable,
        "-m",
        "streams.cli",
        *map(str, (*TUNE_ARGUMENTS, "--trials", 40, "--workers", workers)),
    ]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any("Searching: 4 of" in line for line in process.stderr)
        os.killpg(process.pid, stop)
        remaining_stderr = process.stderr.read()  # returns once every process that held the pipe has ended
    assert "Traceback" not in remaining_stderr
    assert ("run the same command to resume" in remaining_stderr) == (stop == signal.SIGINT)
    assert invoke_cli_json(*TUNE_ARGUMENTS, "--trials", 4)["trials"] >= 4
    assert len(simulated_carbon_weights) == 1 + 8  # the current settings and validation, but no trial


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--out", "lowtide.toml"), "Add --overwrite"),
        (("--out", "events.jsonl", "--overwrite"), "would overwrite the event file"),
        (("--goal", "speed"), "name each goal once"),
        (("--goal", "cost=nan"), "a weight is above 0"),
        (("--goal", "cost"), "no cost to improve"),
        (("--vary", "planner.hegde=0..1"), "did you mean `planner.hedge`"),
        (("--vary", "planner.hedge=0..2"), "--vary planner.hedge"),
        (("--vary", "planner.margin=2h..1h"), "write LOW..HIGH"),
        (("--until", START + 4 * DAY + 300), "there are 64 and 5"),
    ],
)
def test_invalid_options_are_rejected(arguments, message):
    result = invoke_cli(*TUNE_ARGUMENTS, *arguments)
    assert result.exit_code != 0
    assert message in result.output


def test_key_overridden_by_an_environment_variable_cannot_be_tuned():
    assert "Unset it" in invoke_cli(*TUNE_ARGUMENTS, LOWTIDE_OBJECTIVE_CARBON="0.5").output


def test_a_history_without_nodes_is_refused():
    jobs = [
        {"type": "job.submitted", "job": f"j{index}", "cpu": 1, "time": START + index * HOUR} for index in range(150)
    ]
    write_event_file(Path("events.jsonl"), jobs)
    assert "needs its nodes" in invoke_cli(*TUNE_ARGUMENTS).output


def test_concurrent_searches_cannot_share_a_directory():
    from streams.offline.tuning.store import open_study_store

    with open_study_store(Path("lowtide-tuning"), {}):
        assert "Another search is using" in invoke_cli(*TUNE_ARGUMENTS).output


def test_corrupt_study_database_is_reported():
    Path("lowtide-tuning").mkdir()
    Path("lowtide-tuning/searches.db").write_text("not a database" * 100)
    assert "Cannot read lowtide-tuning/searches.db" in invoke_cli(*TUNE_ARGUMENTS).output


@pytest.mark.parametrize(
    "text",
    [
        "",
        "planner.hedge = 0.3\nobjective.cost = 2",
        "planner = {hedge = 0.3}",
        "\ufeff[planner]\r\nhedge = 0.3\r\n[kafka]\r\nprefix = 'a.'",
    ],
)
def test_write_settings_handles_any_toml_layout_and_preserves_the_mode(text):
    from streams.offline.tuning.settings_writer import write_settings

    source, out = Path("lowtide.toml"), Path("out.toml")
    source.write_text(text)
    source.chmod(0o600)
    write_settings(source, {"planner.caution": 0.2, "scheduling.half_life": "3h"}, out, overwrite=False)
    before = tomllib.loads(text.lstrip("\ufeff"))
    changes = {"planner": before.get("planner", {}) | {"caution": 0.2}, "scheduling": {"half_life": "3h"}}
    assert tomllib.loads(out.read_text()) == before | changes
    assert out.stat().st_mode & 0o777 == 0o600
