import gzip
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
import pytest
from click.testing import CliRunner, Result
from hypothesis import HealthCheck, given, settings

from policies.contract.values import HOUR, format_time, parse_time
from policies.errors import LowtideError
from streams.cli.main import main
from streams.connectors.grid.feed import GridSlot
from streams.connectors.grid.files import read_grid_file
from streams.connectors.joblogs.importer import ImportOptions, import_log
from streams.connectors.joblogs.jobs import LogOptions
from streams.connectors.joblogs.reader import parse_log
from tests.streams.connectors.fuzzing import mutate_bytes

T = parse_time("2026-03-02T00:00:00Z")
SACCT = """\
JobID|JobIDRaw|JobName|User|Partition|State|Submit|Eligible|Start|End|ElapsedRaw|TimelimitRaw|AllocTRES|TotalCPU
7|7|fit|eve|gpu|COMPLETED|2026-03-02T07:00:00|2026-03-02T08:00:00|2026-03-02T08:10:00|2026-03-02T10:10:00|7200|180|\
cpu=16,gres/gpu:h100=4,gres/gpu=4,gres/gpumem=80G,mem=64G,node=2|00:00:00
7.0|7.0|srun|||COMPLETED|2026-03-02T08:10:00||2026-03-02T08:10:00|2026-03-02T10:10:00|7200||cpu=16,node=2|1-00:00:00
8_1|9|a|b|joe|cpu|REQUEUED|2026-03-02T09:00:00|Unknown|2026-03-02T09:00:00|2026-03-02T09:10:00|600|UNLIMITED|cpu=2,mem=500M|05:00.000
8_1|9|a|b|joe|cpu|TIMEOUT|2026-03-02T09:10:00|Unknown|2026-03-02T09:12:00|2026-03-02T10:12:00|3600|Partition_Limit|cpu=2,mem=500M|
8_[2-5%2]|8|a|b|joe|cpu|PENDING|2026-03-02T09:00:00|Unknown|Unknown|Unknown|0|60||
10|10|x|joe|cpu|CANCELLED by 1002|2026-03-02T09:30:00|Unknown|None|2026-03-02T09:31:00|0|60||
"""
SWF = """\
; Version: 2.2
; UnixStartTime: 1772409600
; MaxProcs: 64
;
1  0   10 100.5 8  50.25 -1 8  600 2048 1 3 1 -1 1 -1 -1 -1
2  60  -1 0     4  -1    -1 4  600 -1   5 3 1 -1 1 -1 -1 -1
3  90  0  200   -1 -1    -1 32 -1  -1   0 4 1 9  2 -1 -1 -1
3  90  0  80    32 -1    -1 32 -1  -1   2 4 1 9  2 -1 -1 -1
"""


def build_grid_csv(days: range = range(-14, 3)) -> str:
    """Return hourly grid CSV for `days`, with carbon intensity 500 before noon and 100 from noon."""
    hours = (day * 24 + hour for day in days for hour in range(24))
    return "time,carbon,price\n" + "".join(
        f"{format_time(T + hour_index * HOUR)},{100 if hour_index % 24 >= 12 else 500},50\n" for hour_index in hours
    )


def run_import(directory: Path, log: str, *flags: str) -> tuple[Result, list[dict[str, Any]]]:
    (directory / "log").write_bytes(log.encode())
    result = CliRunner().invoke(
        main, ["import", str(directory / "log"), "--out", str(output_path := directory / "out"), *flags]
    )
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return result, [
        orjson.loads(line) for line in output_path.read_bytes().splitlines()
    ] if output_path.exists() else []


def import_jobs(directory: Path, log: str, *flags: str) -> dict[str, dict[str, Any]]:
    result, events = run_import(directory, log, *flags)
    assert result.exit_code == 0, result.output
    return {event["job"]: event for event in events if event["type"] == "job.submitted"}


def test_slurm_job_keeps_resources_time_limit_and_actual_usage(tmp_path: Path) -> None:
    assert import_jobs(tmp_path, SACCT)["7"] == {
        "type": "job.submitted",
        "time": "2026-03-02T08:00:00Z",
        "job": "7",
        "cpu": 8,
        "memory": 32 * 2**30,
        "gpu": 2,
        "replicas": 2,
        "runtime": 3 * HOUR,
        "max_delay": 6 * HOUR,
        "user": "eve",
        "name": "fit",
        "actual": {"runtime": 7200, "cpu": 6, "start": "2026-03-02T08:10:00Z", "max_delay_assumed": True},
    }


def test_requeued_runs_are_imported_and_steps_and_pending_jobs_are_skipped(tmp_path: Path) -> None:
    jobs = import_jobs(tmp_path, SACCT)
    assert {job: event["actual"]["runtime"] for job, event in jobs.items()} == {"7": 7200, "8_1": 600, "8_1#2": 3600}
    assert (jobs["8_1"]["name"], "runtime" in jobs["8_1"]) == ("a|b", False)
    assert "Left out 2 that never started" in run_import(tmp_path, SACCT)[0].output


@pytest.mark.parametrize(
    "text",
    [
        SACCT.replace("\n", "|\n"),
        "\ufeffJobs of March\r\n\r\n" + SACCT.replace("\n", "\r\n\r\n"),
        SACCT + SACCT,
        SACCT.replace("JobID", "jobid").replace("02T", "02 "),
        SACCT.replace("|", "\t").replace("a\tb", "a|b"),
        SACCT.replace("|", "^|^").replace("a^|^b", "a|b"),
        SACCT.replace("2026-03-02T", "02.03.2026 ").replace("|3600|", "|3.600|"),
        SACCT.replace("2026-03-02T", "2 Mar 2026 "),
    ],
    ids=["parsable", "windows", "two-exports", "reformatted", "tabs", "delimiter", "spreadsheet", "month-names"],
)
def test_slurm_log_format_variants_import_identically(tmp_path: Path, text: str) -> None:
    assert import_jobs(tmp_path, text) == import_jobs(tmp_path, SACCT)


def test_timezone_and_partition_options_are_applied(tmp_path: Path) -> None:
    jobs = import_jobs(tmp_path, SACCT, "--timezone", "Europe/Berlin", "--partition", "gpu", "--max-delay", "1h")
    assert (jobs["7"]["time"], jobs["7"]["max_delay"]) == ("2026-03-02T07:00:00Z", HOUR)
    assert "max_delay" not in jobs["8_1"]


def test_swf_counts_memory_in_kib_for_each_processor(tmp_path: Path) -> None:
    jobs = import_jobs(tmp_path, SWF)
    assert list(jobs) == ["1", "3"]
    assert jobs["1"].items() >= {"cpu": 8, "memory": 2**24}.items()
    assert jobs["1"]["actual"].items() >= {"runtime": 100.5, "cpu": 4, "start": "2026-03-02T00:00:10Z"}.items()
    assert jobs["3"].items() >= {"cpu": 32, "time": "2026-03-02T00:01:30Z"}.items()
    assert [event["cpu"] for event in run_import(tmp_path, SWF)[1] if event["type"] == "node.up"] == [64]


def test_a_job_is_split_over_the_given_nodes(tmp_path: Path) -> None:
    jobs = import_jobs(tmp_path, SWF, "--nodes", "4:cpu=12,memory=8Gi,watts_max=300")
    assert (jobs["3"]["replicas"], jobs["3"]["cpu"]) == (3, 10.666)


def test_inferred_nodes_fit_peak_usage(tmp_path: Path) -> None:
    nodes = [(event["cpu"], event["gpu"]) for event in run_import(tmp_path, SACCT)[1] if event["type"] == "node.up"]
    assert nodes == [(2, 0), (8, 2), (8, 2)]


def test_only_day_ahead_prices_are_published_before_slot_start(tmp_path: Path) -> None:
    (grid := tmp_path / "grid.csv").write_text(build_grid_csv())
    events = run_import(tmp_path, SACCT, "--grid", str(grid), "--day-ahead")[1]
    assert [event["time"] for event in events] == sorted(event["time"] for event in events)
    assert all(event["time"] >= event["start"] for event in events if "carbon" in event)
    prices = {event["start"]: event["time"] for event in events if "price" in event}
    assert prices["2026-03-03T23:00:00Z"] == "2026-03-02T14:00:00Z"


def test_non_overlapping_grid_file_is_rejected_unless_log_is_shifted(tmp_path: Path) -> None:
    (grid := tmp_path / "grid.csv").write_text(build_grid_csv(range(30, 33)))
    result, events = run_import(tmp_path, SACCT, "--grid", str(grid))
    assert (events, "--start" in result.output) == ([], True)
    assert (
        import_jobs(tmp_path, SACCT, "--grid", str(grid), "--start", "2026-04-02")["7"]["time"]
        == "2026-04-02T00:00:00Z"
    )


@pytest.mark.parametrize(
    ("log", "flags", "cause"),
    [
        ("JobID    JobName\n-------- -------\n7        fit\n", [], "--parsable2"),
        (SACCT.replace("|Start|", "|Begin|"), [], "no column Start"),
        (SACCT.replace("2026-03-02T", "03/02/26 "), [], "--day-first"),
        (SACCT.splitlines()[0] + "\n11|11|cut", [], 'Line 2: "11" has 3 fields'),
        (SACCT.splitlines()[0], [], "no job that ran"),
        (SWF, ["--nodes", "2:cpu=8,memory=1Gi"], "Job 3 needs"),
        (SWF, ["--nodes", "2:cpus=8,memory=1Gi"], "did you mean `cpu`"),
        (SACCT, ["--partition", "gpus"], "cpu, gpu"),
    ],
)
def test_invalid_log_reports_cause_and_writes_nothing(tmp_path: Path, log: str, flags: list[str], cause: str) -> None:
    result, _ = run_import(tmp_path, log, *flags)
    assert (result.exit_code, cause in result.output) == (1, True), result.output
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


@pytest.mark.parametrize(
    ("text", "signal", "slot"),
    [
        ("Date;Time;Price (ct/kWh)\n02.03.2026;00:00;-1,5\n02.03.2026;00:15;2,5\n", "price", GridSlot(T, 900, -15)),
        ("time,price_usd_per_mwh\n2026-03-02T01:00+01:00,40\n", "price", GridSlot(T, HOUR, 40, "USD")),
        ("time,CO2 (kg/kWh)\n2026-03-02,0.2\n2026-03-03,0.3\n2026-03-04,\n", "carbon", GridSlot(T, 24 * HOUR, 200)),
        ("time,Zone,carbon\n2026-03-02,FR,30\n2026-03-02,de,400\n", "carbon", GridSlot(T, HOUR, 400)),
        (
            "Datetime (UTC),Carbon intensity gCO₂eq/kWh (direct),Carbon intensity gCO₂eq/kWh (Life cycle),"
            "Carbon-free energy percentage (CFE%)\n2026-03-02 00:00:00,2.5,30,99\n",
            "carbon",
            GridSlot(T, HOUR, 30),
        ),
    ],
)
def test_grid_files_are_read_in_their_own_units(tmp_path: Path, text: str, signal: str, slot: GridSlot) -> None:
    (path := tmp_path / "grid.csv").write_text(text)
    assert read_grid_file(path, "DE").signals[signal][0] == slot


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,zone,carbon\n2026-03-02,FR,30\n2026-03-02,DE,400\n", "DE, FR: name one with --region"),
        ("time,price\n2026-10-25 02:00,30\n2026-10-25 02:00,20\n", "line 3: a second price value"),
        ("time,carbon\n2026-03-02,-5\n", "line 2: -5 cannot be"),
        ("time,buy price,sell price\n2026-03-02,1,2\n", "call the one to use price"),
        ("time,load\n2026-03-02,1\n", "carbon or price"),
    ],
)
def test_ambiguous_grid_file_is_rejected(tmp_path: Path, text: str, cause: str) -> None:
    (path := tmp_path / "grid.csv").write_text(text)
    with pytest.raises(LowtideError, match=cause):
        read_grid_file(path, None)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(mutate_bytes([SACCT.encode(), SWF.encode()]))
def test_mutated_log_is_imported_or_rejected(tmp_path: Path, log: bytes) -> None:
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(log))
    with suppress(LowtideError):
        assert import_log(path, tmp_path / "out", ImportOptions())["jobs"] > 0


def test_published_examples_are_imported(shared: Path, samples: Path, tmp_path: Path) -> None:
    slurm = parse_log((samples / "jobs" / "made_sacct.txt").read_text().splitlines(), LogOptions()).jobs
    assert [(job.id, job.cpu, job.gpu, job.name) for job in slurm] == [
        ("101", 8, 2, "train"),
        ("102_3", 2, 0, "sweep|a"),
    ]
    kth = import_log(shared / "data" / "jobs" / "kth_sp2_1996_first2000.swf", tmp_path / "out", ImportOptions())
    assert (kth["jobs"] + sum(kth["skipped"].values()), kth["first"]) == (2000, "1996-09-23T12:00:31Z")
    for version, region, value in (("old", "DE", 160.25), ("new", "SE", 30)):
        export = read_grid_file(samples / "carbon" / f"made_electricitymaps_export_{version}.csv", None)
        assert (export.region, export.signals["carbon"][0].value) == (region, value)


@pytest.mark.slow
def test_import_and_simulate_report_savings_from_deferral(tmp_path: Path) -> None:
    (grid := tmp_path / "grid.csv").write_text(build_grid_csv())
    import_jobs(tmp_path, SACCT, "--grid", str(grid))

    def run_simulation(*flags: str) -> Any:
        result = CliRunner().invoke(main, ["simulate", f"{tmp_path}/out", "--out", f"{tmp_path}/d", "--json", *flags])
        return orjson.loads(result.stdout)

    deferred, immediate = run_simulation(), run_simulation("--policy", "run-at-once")
    assert (deferred["late_jobs"], deferred["carbon_kg"] < immediate["carbon_kg"] / 2) == (0, True)
