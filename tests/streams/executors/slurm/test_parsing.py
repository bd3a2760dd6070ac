from pathlib import Path

import pytest

from streams.executors.slurm.jobs import JobResources, parse_accounting, parse_queue
from streams.executors.slurm.nodes import NodeMirror, parse_nodes, parse_reservations
from streams.executors.slurm.opt_in import OptIn, read_opt_in
from streams.executors.slurm.ranges import expand_hosts
from streams.settings.slurm import SlurmSettings
from tests.streams.executors.slurm.records import SCHEMA_VERSIONS, UNLIMITED, build_record, format_queue


@pytest.mark.parametrize("version", SCHEMA_VERSIONS)
def test_every_schema_gives_the_same_jobs(version: int):
    ran = {"nodes": "gpu[01-02]", "start_time": 50, "end_time": 80}
    records = (
        build_record(1, submit_time=10, eligible_time=70, start_time=999, name='a|b\n"', time_limit=UNLIMITED),
        build_record(2, node_count=2, tres_req_str="cpu=8,mem=1.50G,node=2", tres_per_node="gres:gpu:a100:4"),
        build_record(3, array_job_id=3, array_task_string="1-5:2,9%2", array_max_tasks=2, priority=0),
        build_record(7, array_job_id=3, array_task_id=0, job_state="COMPLETING", **ran),
        build_record(5, het_job_id=4, het_job_offset=1, job_state="FAILED", exit_code=3 << 8, **ran),
        build_record(4, het_job_id=4, job_state="TIMEOUT", exit_code=15, deadline=500, **ran),
    )
    jobs = {job.id: job for job in parse_queue(format_queue(*records, version=version))}
    assert list(jobs) == ["1", "2", "3_1", "3_3", "3_5", "3_9", "3_0", "4+1", "4"]
    assert (jobs["1"].begin_time, jobs["1"].start_time, jobs["1"].time_limit, jobs["1"].name) == (70, 0, None, 'a|b\n"')
    assert jobs["2"].resources == JobResources(2, 8, 1.5 * 2**30, 8, "a100")
    assert (jobs["3_9"].is_held, jobs["3_9"].max_running, jobs["3_9"].time_limit) == (True, 2, 1800)
    assert (jobs["1"].is_held, jobs["3_0"].phase) == (False, "completing")
    assert (jobs["4+1"].exit_code, jobs["4"].exit_code, jobs["4"].deadline) == (3, 143, 500)


def test_recorded_output_is_read(shared: Path):
    jobs = {job.id: job for job in parse_queue((shared / "outside/samples/slurm/squeue.json").read_text())}
    assert sorted(jobs) == ["1", "2_0", "2_1", "2_2", "2_3", "3", "3+1", "5", "6", "7"]
    assert jobs["1"].resources == JobResources(1, 2, 4 * 2**30, 2, None)
    assert jobs["5"].dependency == "afterok:1(unfulfilled)"


@pytest.mark.parametrize(
    "text", ['{"errors": [{"error": "Unable to contact"}], "jobs": []}', "{}", '{"jobs": [{}]}', ""]
)
def test_a_failed_query_is_not_an_empty_queue(text: str):
    with pytest.raises(ValueError, match=r"\w"):
        parse_queue(text)


def test_accounting_rows_give_ended_jobs_and_their_energy():
    rows = (
        "4+0|CANCELLED by 1002|10|20|3620|ada|batch|n[1-2]|cpu=16,energy=7200000,node=2|0:15|7200000|physics",
        "5_2|COMPLETED|10|20|30|ada|batch|n1|cpu=1,node=1|0:0|18446744073709551614|physics",
        "6|RUNNING|10|20|Unknown|ada|batch|n1|cpu=1,node=1|0:0||physics",
    )
    jobs = parse_accounting("\n".join(rows))
    assert [(job.id, job.state, job.exit_code, job.energy_kwh) for job in jobs] == [
        ("4", "CANCELLED", 143, 2.0),
        ("5_2", "COMPLETED", 0, None),
    ]


def test_an_account_cannot_break_or_add_an_accounting_row():
    row = "{}|COMPLETED|10|20|30|ada|batch|n1|cpu=1,node=1|0:0|0|"
    rows = row.format(1).replace("|", "<>") + "a|b", row.format(2), row.format(3).replace("|", "<>") + "physics"
    jobs = parse_accounting("\n".join(rows), "<>")
    assert [(job.id, job.account) for job in jobs] == [("1", "a|b"), ("3", "physics")]


def test_an_abbreviated_core_count_is_read():
    assert parse_nodes("a|all|idle|1K|16000|(null)")["a"].cpu == 1024


def test_host_lists_are_expanded():
    assert expand_hosts("login,r[1-2]n[08-09,11]") == ("login", "r1n08", "r1n09", "r1n11", "r2n08", "r2n09", "r2n11")


def test_nodes_and_reservations_are_reported_only_when_they_change():
    nodes = parse_nodes(
        "a|gpu|mixed|64|512000|gpu:a100:8(S:0-1),shard:16\na|all|mixed|64|512000|gpu:a100:8(S:0-1),shard:16\n"
        "b|all|down*|8|16000|(null)\nc|all|drained|8|16000|(null)\nd|all|unknown*|8|16000|(null)"
    )
    windows = parse_reservations(
        "ReservationName=m StartTime=200 EndTime=300 Duration=00:01:40 Nodes=a NodeCnt=1 Flags=MAINT\n"
        "ReservationName=c StartTime=200 EndTime=300 Duration=00:01:40 Nodes=b NodeCnt=1 NodeName=b CoreIDs=0-1\n"
        "ReservationName=f StartTime=200 EndTime=300 Duration=00:01:40 Nodes=d NodeCnt=1 Flags=TIME_FLOAT\n",
        100,
    )
    mirror = NodeMirror("DE", {"removed"})
    first, drain, *others, down = mirror.collect_events(100, nodes, windows)
    assert (first.gpu, first.gpu_model, sorted(first.labels)) == (
        8,
        "a100",
        ["slurm/partition.all", "slurm/partition.gpu"],
    )
    assert (drain.node, drain.start, drain.end, down.node) == ("a", 200, 300, "removed")
    assert [event.schedulable for event in others] == [False, False, True]
    assert not list(mirror.collect_events(110, nodes, windows))
    assert {event.__struct_config__.tag for event in mirror.collect_events(120, nodes, {})} == {"node.resume"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"comment": "lowtide:max_delay=12h"}, OptIn(max_delay=43200)),
        ({"comment": "my run; lowtide:deadline=1970-01-02T00:00:00Z, watts=300|x"}, OptIn(deadline=86400, watts=300)),
        ({"comment": "notlowtide:max_delay=1h"}, OptIn()),
        ({"partition": "green"}, OptIn(max_delay=600)),
        ({"partition": "green", "qos": "low"}, OptIn(max_delay=900)),
        ({"partition": "green,batch"}, OptIn()),
        ({"partition": "green", "batch_flag": False}, OptIn()),
        ({"partition": "green", "comment": "lowtide:max_delay=0"}, OptIn(max_delay=0)),
    ],
)
def test_a_job_opts_in_by_comment_qos_or_partition(fields: dict[str, object], expected: OptIn):
    (job,) = parse_queue(format_queue(build_record(1, **fields)))
    assert read_opt_in(job, SlurmSettings(partitions={"green": 600}, qos={"low": 900})) == expected


@pytest.mark.parametrize(
    "fields", ["max_delay=soon", "pausable=true", "max_delay=1h,max_delay=2h", "deadline=08:00", ""]
)
def test_an_invalid_comment_is_refused(fields: str):
    (job,) = parse_queue(format_queue(build_record(1, comment=f"lowtide:{fields}")))
    with pytest.raises(ValueError, match=r"\w"):
        read_opt_in(job, SlurmSettings())
