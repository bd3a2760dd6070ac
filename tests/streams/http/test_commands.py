import os
import subprocess
import sys

import orjson
import pytest
from click.testing import CliRunner

from streams.cli.main import main
from streams.cli.submissions import build_submit_event
from streams.kafka.local import find_free_port
from tests.live import build_kafka_environment
from tests.streams.http.sample_pool import HTML_INJECTION, TERMINAL_ESCAPES
from tests.streams.worker.test_commands import run_command


@pytest.fixture
def run_pool_command(shared_worker, site):
    return lambda *arguments: run_command(shared_worker, *arguments, "--pool", "site")


@pytest.mark.parametrize(
    "arguments", [("jobs",), ("nodes",), ("queues",), ("explain", HTML_INJECTION), ("jobs", "--json")]
)
def test_control_characters_and_markup_in_names_are_escaped(run_pool_command, arguments):
    output = run_pool_command(*arguments).output
    assert "2J[bold]x[" in output
    assert output.replace("\n", "").isprintable()


def test_lists_filter_page_and_print_json(run_pool_command):
    assert [job["user"] for job in orjson.loads(run_pool_command("jobs", "--state", "WAITING", "--json").output)] == [
        TERMINAL_ESCAPES,
        None,
    ]
    limited_result = run_pool_command("jobs", "--limit", 2)
    assert (len(limited_result.stdout.splitlines()), "--all" in limited_result.stderr) == (3, True)
    assert run_pool_command("jobs", "nothing").output == "No jobs match.\n"
    assert "14/16" in run_pool_command("nodes", "site-node").output
    assert "must be one of: up, down" in run_pool_command("nodes", "--status", "dwon").output


def test_explain_gives_the_start_the_options_the_rules_and_a_counterfactual(run_pool_command):
    output = run_pool_command("explain", "held").output
    for expected in (
        "held is waiting",
        "Expected start",
        "To start sooner",
        "slack",
        "chosen",
        "-1  regions",
        "deferred",
    ):
        assert expected in output


def test_explain_reports_ended_rejected_and_unknown_jobs(run_pool_command):
    assert "done has finished" in run_pool_command("explain", "done").output
    assert "did you mean `gpu`" in run_pool_command("explain", "misspelt").output
    assert "knows no job absent" in run_pool_command("explain", "absent").output


def test_explain_node_reports_the_forecast_attribution(run_pool_command, shared_worker):
    shared_worker.wait_for_response("/models")
    sources = orjson.loads(run_pool_command("explain", "--node", "site-node", "--json").output)["leaned_on"]
    assert 0.8 < sum(source["share"] for source in sources) < 1.02
    assert sources[0]["name"] in run_pool_command("explain", "--node", "site-node").output


def test_a_dry_run_prints_the_region_and_start_without_submitting(run_pool_command, shared_worker):
    job = ("submit", "--dry-run", "--job", "dry", "--home", "site-region", "--runtime", "1h")
    assert "dry would start now in site-region, on site-node" in run_pool_command(*job).output
    assert "and start in site-region at" in run_pool_command(*job, "--max-delay", "12h").output
    assert shared_worker.get("/jobs/dry?pool=site")[0] == 404


def test_cancel_reports_an_unknown_id_and_needs_no_http_connection(shared_worker, shared_client):
    shared_client.send_events({"type": "job.submitted", "job": "a", "cpu": 1})
    shared_client.wait_for_decision("defer", "a")
    cancel = ("cancel", "--pool", shared_client.pool)
    assert "knows no job typo" in run_command(shared_worker, *cancel, "typo").output
    assert (
        run_command(shared_worker, *cancel, "a", "--url", f"127.0.0.1:{find_free_port()}").output
        == "Sent the cancel of a.\n"
    )
    assert shared_client.wait_for_decision("end", "a")["outcome"] == "cancelled"


def test_completion_omits_ids_that_need_shell_quoting(shared_worker, site):
    script = CliRunner().invoke(main, ["completion", "bash"]).output
    completion_command = (
        "COMP_WORDS=(lowtide cancel --pool site ''); COMP_CWORD=4; _lowtide_completion lowtide; echo ${COMPREPLY[@]}"
    )
    environment = os.environ | {"LOWTIDE_URL": shared_worker.url}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])
    completion_result = subprocess.run(
        ["bash", "-c", f"{script}\n{completion_command}"], env=environment, capture_output=True, text=True
    )
    assert completion_result.stdout.split() == ["held", "runs"]


@pytest.mark.parametrize(("schema_name", "path"), [("events", "/schemas/events.json"), ("http", "/openapi.json")])
def test_the_printed_schema_is_the_served_one(shared_worker, schema_name, path):
    assert orjson.loads(run_command(None, "schema", schema_name).output) == shared_worker.wait_for_response(path)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["explain", "held", "--pool", "site"], ["submit", "--pool", "light", "--new-pool"]]
)
def test_common_commands_import_no_slow_libraries(shared_worker, site, arguments):
    code = "import sys; from streams.cli.main import main; main(standalone_mode=False); print(*sys.modules)"
    environment = os.environ | build_kafka_environment(shared_worker.kafka) | {"LOWTIDE_URL": shared_worker.url}
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True, check=True
    )
    assert not {"numpy", "torch", "pandas", "faust", "aiohttp", "rich"} & set(result.stdout.splitlines()[-1].split())


def test_the_default_name_identifies_the_command_without_exposing_its_arguments():
    def get_id_and_name(*arguments, **flags):
        event = build_submit_event(flags, list(arguments), 18e8, "x")
        return event["job"], event["name"]

    job, name = get_id_and_name("python", "train.py", "--key=secret")
    assert (job, "secret" in name) == ("train-x", False)
    assert get_id_and_name("python", "train.py", "--key=secret", deadline="6h")[1] == name
    assert get_id_and_name("python", "train.py", "--key=other")[1] != name
    assert get_id_and_name("KEY=secret ./run", shell=True)[0] == "job-x"
    assert get_id_and_name("true", name="mine") == ("mine-x", "mine")
