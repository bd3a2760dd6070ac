"""Tests `lowtide import` on Slurm's `sacct` output."""

import orjson
import pytest
from click.testing import CliRunner

from streams.cli.main import main
from tests.streams.connectors.test_import import SWF, import_jobs, run_import

DEFAULT_FIELDS = {
    "JobID": "1",
    "JobName": "train",
    "User": "eve",
    "State": "COMPLETED",
    "Submit": "2026-03-02T00:00:00",
    "Start": "2026-03-02T00:10:00",
    "End": "2026-03-02T01:10:00",
    "WorkDir": "/home/eve",
    "AllocTRES": "cpu=4,mem=8G,node=1",
    "Comment": "",
}


def build_log(*overrides: dict[str, str]) -> str:
    rows = [DEFAULT_FIELDS | {"JobID": str(index)} | fields for index, fields in enumerate(overrides, 1)]
    return "".join("|".join(cells) + "\n" for cells in [rows[0].keys(), *(row.values() for row in rows)])


def sum_resource(job: dict, resource: str) -> float:
    return job.get(resource, 0) * job.get("replicas", 1)


@pytest.mark.parametrize(
    "text", ["a|b", "a||b|", "a|b|c\nd", "two\nlines", "a|b\nc|d\n\ne", '"quoted', "\n", "x|" * 30]
)
@pytest.mark.parametrize("columns", [["JobName"], ["WorkDir"], ["Comment"], ["JobName", "WorkDir", "Comment"]])
def test_separators_and_line_breaks_in_text_fields_lose_no_job(tmp_path, columns, text):
    result, events = run_import(tmp_path, build_log({}, dict.fromkeys(columns, text), {}))
    imported = [(event["job"], event["user"], event["cpu"]) for event in events if "job" in event]
    assert imported == [("1", "eve", 4), ("2", "eve", 4), ("3", "eve", 4)]
    assert "could not be read" not in result.output


def test_separator_in_a_comment_does_not_shift_the_user_before_it(tmp_path):
    header = "JobID|JobName|User|Comment|Submit|Start|ElapsedRaw|NCPUS"
    rows = [f"{index}|fit|eve|{text}|1772409600|1772409600|60|1" for index, text in enumerate(["a", "a|b"])]
    job = import_jobs(tmp_path, "\n".join([header, *rows]))["1"]
    assert (job["name"], job["user"]) == ("fit", "eve")


def test_unreadable_rows_are_counted_and_named_and_the_rest_is_imported(tmp_path):
    lines = build_log({}, {"Start": "yesterday"}, {}, {"AllocTRES": "cpu=many"}, {}).splitlines()
    lines[3:3] = ["99|truncated|eve"]
    result, events = run_import(tmp_path, "\n".join([*lines, "sacct: error: connection lost"]))
    assert [event["job"] for event in events if "job" in event] == ["1", "3", "5"]
    assert "Left out 4 that could not be read" in result.output
    for expected in ('line 3: job "2": Start is "yesterday"', 'line 4: "99"', 'line 6: job "4"', "line 8"):
        assert expected in result.output


def test_column_names_in_a_pasted_command_or_a_comment_are_not_the_header(tmp_path):
    assert list(import_jobs(tmp_path, "$ sacct -P -o User,JobID,State\n" + build_log({}))) == ["1"]
    assert list(import_jobs(tmp_path, "; Fields: JobID, Submit, Wait\n" + SWF)) == ["1", "3"]


def test_unreadable_swf_row_is_counted_and_named(tmp_path):
    result, events = run_import(tmp_path, SWF + "4 100 0\n")
    assert (sum("job" in event for event in events), "Not read: line 9" in result.output) == (2, True)


def test_running_job_is_skipped_unless_another_export_has_its_end(tmp_path):
    running = {"State": "RUNNING", "End": "Unknown", "ElapsedRaw": "5"}
    first_export = build_log(running, running)
    second_export = build_log({"ElapsedRaw": "3600"})
    for log in (first_export + second_export, second_export + first_export):
        result, events = run_import(tmp_path, log)
        assert [(event["job"], event["actual"]["runtime"]) for event in events if "job" in event] == [("1", 3600)]
        assert "Left out 1 that were still running" in result.output


def test_heterogeneous_job_is_one_job_with_the_total_resources(tmp_path):
    log = build_log({"JobID": "3+0"}, {"JobID": "3+1", "AllocTRES": "cpu=2,gres/gpu=4,mem=8G,node=1"})
    ((name, job),) = import_jobs(tmp_path, log).items()
    assert (name, [sum_resource(job, resource) for resource in ("cpu", "gpu", "memory")]) == ("3", [6, 4, 2**34])


@pytest.mark.parametrize(
    ("fields", "flags", "gpu_count"),
    [
        ({"AllocGRES": "gpu:4"}, [], 4),
        ({"AllocGRES": "gpu:v100:2,gpu:a100:1,mic:2"}, [], 3),
        ({"ReqGRES": "gpu"}, [], 1),
        ({"ReqGRES": "gpu:2", "AllocTRES": "cpu=4,node=2"}, [], 4),
        ({"ReqGRES": "gpu:2", "AllocGRES": "gpu:4", "AllocTRES": "cpu=4,node=2"}, [], 4),
        ({"AllocTRES": "cpu=16,gres/gpu=5,node=4"}, [], 5),
        ({"AllocTRES": "cpu=16,gres/gpu=5,node=4"}, ["--nodes", "4:cpu=4,memory=8Gi,gpu=2"], 5),
        ({"AllocTRES": "cpu=4,gres/gpu=2,node=4"}, [], 2),
        ({"AllocTRES": "cpu=4,gres/shard:a40=2,gres/shard=2"}, ["--shards-per-gpu", "8"], 0.25),
        ({"AllocTRES": "cpu=4,gres/mps=50"}, [], 0.5),
        ({"AllocTRES": "cpu=4,gres/gpu:a100_3g.20gb=1,gres/gpu=1"}, [], 3 / 7),
    ],
)
def test_job_has_exactly_its_logged_gpus(tmp_path, fields, flags, gpu_count):
    assert sum_resource(import_jobs(tmp_path, build_log(fields), *flags)["1"], "gpu") == pytest.approx(gpu_count)


def test_shards_for_each_gpu_are_inferred_and_the_assumption_is_printed(tmp_path):
    result, events = run_import(tmp_path, build_log(*({"AllocTRES": f"cpu=1,gres/shard={count}"} for count in (1, 4))))
    assert [event["gpu"] for event in events if "job" in event] == [0.25, 1]
    assert "a GPU has 4 of gres/shard" in result.output


def test_log_without_gpus_names_the_accounting_setting(tmp_path):
    assert "AccountingStorageTRES" in run_import(tmp_path, build_log({}))[0].output
    assert "AccountingStorageTRES" not in run_import(tmp_path, build_log({"AllocTRES": "cpu=1,gres/gpu=1"}))[0].output


def test_run_across_the_autumn_clock_change_keeps_its_runtime(tmp_path):
    times = {"Submit": "2026-10-25T02:40:00", "Start": "2026-10-25T02:50:00", "End": "2026-10-25T02:10:00"}
    assert import_jobs(tmp_path, build_log(times), "--timezone", "Europe/Berlin")["1"]["actual"]["runtime"] == 1200


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--nodes", "4:cpu=4,memory=8Gi,gpu=2"]])
def test_jobs_with_uneven_and_shared_gpus_finish_in_a_simulation(tmp_path, flags):
    resources = ["cpu=16,gres/gpu=5,node=4", "cpu=3,gres/gpu=1,node=3", "cpu=1,gres/mps=30"]
    import_jobs(tmp_path, build_log(*({"AllocTRES": text} for text in resources)), *flags)
    result = CliRunner().invoke(main, ["simulate", f"{tmp_path}/out", "--out", f"{tmp_path}/decisions"])
    decisions = map(orjson.loads, (tmp_path / "decisions").read_bytes().splitlines())
    assert {decision["job"] for decision in decisions if decision["type"] == "place"} == {"1", "2", "3"}, result.output
