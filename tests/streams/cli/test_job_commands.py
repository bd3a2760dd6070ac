"""The commands of daily work, against a real worker. The test acts as the executor."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import orjson
import pytest

from lowtide import Client, LowtideError
from policies.contract.values import parse_time
from streams.cli.submissions import build_submit_event
from streams.client.signing import KEY_VARIABLE
from streams.kafka.local import find_free_port
from tests.live import build_kafka_environment, wait_until
from tests.streams.worker.test_commands import run_command

pytestmark = pytest.mark.slow


@pytest.fixture
def pool(shared_worker, shared_client):
    """Return the client of a new pool with one node, `n`."""
    shared_client.send_events({"type": "node.up", "node": "n", "cpu": 8, "memory": "64Gi"})
    shared_worker.wait_for_response(f"/nodes/n?pool={shared_client.pool}")
    return shared_client


@pytest.fixture
def lowtide(shared_worker, pool):
    """Return a function that runs a command on `pool` in this process."""

    def run_pool_command(*arguments):
        split = arguments.index("--") if "--" in arguments else len(arguments)
        return run_command(shared_worker, *arguments[:split], "--pool", pool.pool, *arguments[split:])

    return run_pool_command


@pytest.fixture
def python_client(shared_worker, pool, monkeypatch):
    for name, value in build_kafka_environment(shared_worker.kafka).items():
        monkeypatch.setenv(name, value)
    with Client(url=shared_worker.url, pool=pool.pool) as client:
        yield client


def end_job(pool, job, exit_code=0, **fields):
    pool.wait_for_decision("place", job)
    event_type = "job.failed" if exit_code or fields else "job.finished"
    pool.send_events({"type": event_type, "job": job, "exit_code": exit_code} | fields)
    pool.wait_for_decision("end", job)


def get_submitted_id(result):
    assert result.exit_code == 0, result.output
    return orjson.loads(result.stdout)["jobs"][0]


def test_only_interpreter_variables_and_named_ones_travel_with_a_command(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"VIRTUAL_ENV": "/venv", "API_TOKEN": "secret", "SEED": "7"}.items():
        monkeypatch.setenv(name, value)
    payload = build_submit_event({"env": ("SEED", "RATE=a=b")}, ["true"], 18e8, "x")["payload"]
    assert payload["env"] == {"SEED": "7", "RATE": "a=b"}
    assert (payload["submitter"]["cwd"], payload["submitter"]["env"]["VIRTUAL_ENV"]) == (str(Path.cwd()), "/venv")
    assert "secret" not in str(payload)


def test_batch_options_become_job_fields():
    flags = {"array": 200, "max_running": 10, "start_after": "1h", "after_any": ("a",), "slowable": False}
    event = build_submit_event(flags, ["true"], 18e8, "x")
    assert event["array"] == {"count": 200, "max_running": 10}
    assert (parse_time(event["start_after"]), event["after_any"], event["slowable"]) == (18e8 + 3600, ["a"], False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("submit --max-running 2 -- true", "--max-running needs --array"),
        ("submit --env NOT_EXPORTED_ANYWHERE -- true", "not exported"),
        ("submit --time-limit 1:30:00 -- true", "`time_limit`"),
        ("submit --wait --dry-run -- true", "either --wait or --dry-run"),
        ("cancel", "either job ids, or filters"),
        ("cancel a --user ada", "either job ids, or filters"),
        ("drain n --start 2h --end 1h", "`end` must be after `start`"),
        ("drain n --end 2020-01-01T00:00:00Z", "in the past"),
        ("schedule add etl --cron nightly -- true", "needs 5 fields"),
        ("schedule add etl --cron @daily --time-zone Berlin -- true", "IANA"),
    ],
)
def test_invalid_arguments_are_refused_before_any_connection(arguments, cause, monkeypatch):
    monkeypatch.setenv("LOWTIDE_BROKER", f"127.0.0.1:{find_free_port()}")
    result = run_command(None, *arguments.split())
    assert (result.exit_code > 0, cause in result.output) == (True, True), result.output


def test_wait_exits_with_the_status_of_the_first_job_that_did_not_finish(lowtide, pool):
    pool.send_events(*({"type": "job.submitted", "job": job, "cpu": 1} for job in ("ok", "bad", "slow", "runs")))
    pool.send_events({"type": "job.submitted", "job": "invalid", "cpu": "many"})
    end_job(pool, "ok")
    end_job(pool, "bad", 3)
    end_job(pool, "slow", 0, cause="time_limit")
    pool.wait_for_decision("reject", "invalid")
    pool.wait_for_decision("place", "runs")
    assert [lowtide("wait", job).exit_code for job in ("ok", "slow", "invalid")] == [0, 1, 1]
    result = lowtide("wait", "ok", "bad", "slow", "--json")
    assert (result.exit_code, [end["job"] for end in orjson.loads(result.stdout)]) == (3, ["ok", "bad", "slow"])
    assert lowtide("wait", "runs", "--timeout", "0.1").exit_code == 124


def test_submit_wait_blocks_until_the_end_and_exits_with_its_status(lowtide, pool):
    with ThreadPoolExecutor() as executor:
        result = executor.submit(lowtide, "submit", "--wait", "--json", "--job", "a", "--", "false")
        end_job(pool, "a", 137, cause="out_of_memory")
    [end] = orjson.loads(result.result().stdout)
    assert (result.result().exit_code, end["cause"]) == (137, "out_of_memory")


def test_resubmit_keeps_the_command_and_the_slack_and_applies_changes(lowtide, pool, shared_worker):
    lowtide("submit", "--job", "parent")
    options = ("--deadline", "10h", "--after", "parent", "--env", "A=1", "--memory", "1Gi", "--cpu", "2")
    original = get_submitted_id(lowtide("submit", "--json", *options, "--", "python", "train.py"))
    end_job(pool, "parent")
    end_job(pool, original, 1)
    start_time = time.time()
    job = get_submitted_id(lowtide("resubmit", original, "--json", "--memory", "2Gi", "--env", "B=2"))
    place = pool.wait_for_decision("place", job)
    assert (job != original, job.startswith("train-"), place["cpu"], place["memory"]) == (True, True, 2, 2**31)
    assert place["payload"] == pool.wait_for_decision("place", original)["payload"] | {"env": {"A": "1", "B": "2"}}
    request = shared_worker.wait_for_response(f"/jobs/{job}?pool={pool.pool}")["request"]
    assert "after" not in request
    assert parse_time(request["deadline"]) > start_time + 9 * 3600


def test_resubmit_repeats_the_accepted_submit_and_not_a_refused_duplicate(python_client, pool):
    python_client.submit(job="a", payload={"version": 1})
    python_client.send({"type": "job.submitted", "job": "a", "cpu": 1, "payload": {"version": 2}})
    assert pool.wait_for_decision("place", python_client.resubmit("a"))["payload"] == {"version": 1}


def test_resubmit_does_not_sign_a_command_of_another_key(python_client, pool, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv(KEY_VARIABLE, str(tmp_path / "other_key"))
        job = python_client.submit(command=["theirs"], env={"LD_PRELOAD": "theirs.so"})
    with pytest.raises(LowtideError, match="not signed by your key"):
        python_client.resubmit(job)
    payload = pool.wait_for_decision("place", python_client.resubmit(job, command=["mine"]))["payload"]
    assert (payload["command"], "env" in payload) == (["mine"], False)


def test_the_failed_tasks_of_an_array_are_listed_and_rerun_alone(lowtide, pool):
    lowtide("submit", "--job", "sweep", "--array", 3, "--", "true")
    for index in range(3):
        end_job(pool, f"sweep_{index}", exit_code=5 * (index == 1))
    assert lowtide("wait", "sweep").exit_code == 5
    assert "2/3 finished, 1 failed" in lowtide("jobs").output
    failed_tasks = orjson.loads(lowtide("jobs", "--array", "sweep", "--state", "failed", "--json").stdout)
    assert [task["job"] for task in failed_tasks] == ["sweep_1"]
    assert lowtide("resubmit", "sweep", "--failed", "--job", "again").exit_code == 0
    end_job(pool, "again_1")
    assert pool.wait_for_decision("end", "again")["tasks"] == {"finished": 1, "failed": 0, "cancelled": 0}
    lowtide("resubmit", "sweep_2", "--job", "single")
    assert pool.wait_for_decision("place", "single_2")["array_index"] == 2


def test_explain_gives_the_exit_status_and_the_exceeded_limit(lowtide, pool):
    lowtide("submit", "--job", "a", "--memory", "1Gi", "--time-limit", "1h")
    end_job(pool, "a", 137, cause="out_of_memory")
    output = lowtide("explain", "a").output
    assert ("(out of memory)" in output, "137 (SIGKILL)" in output) == (True, True), output
    assert "failed (out of memory, status 137)" in lowtide("jobs").output


def test_cancel_and_update_apply_to_the_jobs_that_satisfy_every_filter(lowtide, pool, shared_worker):
    users = {"sweep-a": "ada", "sweep-b": "bob", "other": "ada"}
    for job, user in users.items():
        lowtide("submit", "--job", job, "--user", user, "--start-after", "1h")
    assert "of 2 jobs" in lowtide("update", "--user", "ada", "--priority", 5).output
    assert "of 1 job" in lowtide("cancel", "--user", "ada", "--pattern", "sweep-*").output
    pool.wait_for_decision("end", "sweep-a", outcome="cancelled")
    jobs = shared_worker.wait_for_response(f"/jobs?pool={pool.pool}")["jobs"]
    assert {job["job"]: (job["state"], job["priority"]) for job in jobs} == {
        "sweep-a": ("cancelled", 5),
        "sweep-b": ("waiting", 0),
        "other": ("waiting", 5),
    }


def test_a_schedule_is_added_listed_without_its_payload_and_removed(lowtide, python_client):
    options = ("--cron", "0 22 29 2 *", "--time-zone", "Asia/Tokyo", "--window", "9h")
    assert "0229T1300Z" in lowtide("schedule", "add", "etl", *options, "--", "secret-command").output
    python_client.add_schedule("report", cron="0 0 29 2 *", command=["true"], runtime=timedelta(hours=1))
    schedules = wait_until(lambda: len(listed := python_client.list_schedules()) == 2 and listed)
    assert (schedules[0].window_seconds, schedules[1].template["runtime"]) == (9 * 3600, 3600)
    assert "secret-command" not in str(schedules)
    assert "-02-29 13:00" in lowtide("schedule", "list").output
    assert lowtide("schedule", "remove", "etl").exit_code == 0
    python_client.remove_schedule("report")
    wait_until(lambda: not python_client.list_schedules())


def test_a_maintenance_window_is_listed_until_it_is_cancelled(lowtide, python_client):
    assert lowtide("drain", "n", "--start", "2999-01-01T08:00:00Z", "--end", "2999-01-01T12:00:00Z").exit_code == 0
    wait_until(lambda: "2999-01-01 08:00" in lowtide("nodes").output)
    assert lowtide("resume", "n").exit_code == 0
    wait_until(lambda: "2999" not in lowtide("nodes").output)
    python_client.drain("n", end=timedelta(hours=1))
    wait_until(lambda: "drained" in lowtide("nodes").output)


@pytest.mark.parametrize("arguments", ["wait typo", "resubmit typo", "drain typo", "schedule remove typo"])
def test_an_unknown_name_is_an_error(lowtide, arguments, monkeypatch):
    for module in ("streams.client.queries", "streams.cli.checked_events"):
        monkeypatch.setattr(f"{module}.ARRIVAL_TIMEOUT_SECONDS", 0)
    result = lowtide(*arguments.split())
    assert (result.exit_code, "typo: check the" in result.output) == (1, True), result.output


def test_client_updates_and_cancels_matching_jobs_and_resumes_a_node(shared_worker, pool, python_client):
    node_path = f"/nodes/n?pool={pool.pool}"
    python_client.drain("n")
    wait_until(lambda: shared_worker.wait_for_response(node_path)["status"] != "up")
    for job in ("tune-1", "tune-2", "train"):
        python_client.submit(job=job, cpu=8)
    python_client.cancel_matching({"pattern": "tune-1*"})
    python_client.update_matching({"pattern": "tr*"}, priority=5)
    assert python_client.wait("tune-1").outcome == "cancelled"
    wait_until(lambda: shared_worker.wait_for_response(f"/jobs/train?pool={pool.pool}")["priority"] == 5)
    python_client.resume("n")
    pool.wait_for_decision("place", "train")
    assert [job.job for job in python_client.list_jobs(state="waiting")] == ["tune-2"]
