"""Job output from an agent's files, through encrypted records, to a reader."""

import asyncio
import subprocess
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streams.cli.commands.logs import LogPrinter
from streams.client.log_records import LogRecord, build_record_key
from streams.client.logs import OMISSION_NOTICE, LogAccessError, LogAssembler, LogChunk
from streams.client.signing import KEY_VARIABLE, encode_public_key, get_key_path, load_or_create_key, sign_job
from streams.executors.host.attempts import AttemptDirectory, AttemptSpec, ProcessSpec
from streams.executors.host.log_shipping import THROTTLED_CHUNK_BYTES, AttemptLogs
from streams.executors.host.logs import LogQuota, RotatingLog
from streams.kafka.follow import follow_topic
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.live import LOWTIDE, TIMEOUT_SECONDS, ContractClient, WorkerProcess, wait_until
from tests.streams.executors.harness import CliLauncher
from tests.streams.executors.host.test_agent import build_wait_script, start_agent


def create_public_key(path: Path) -> str:
    return encode_public_key(load_or_create_key(path).public_key())


def create_logs(directory: Path, log_bytes: int = 2**26) -> AttemptLogs:
    directory.mkdir(exist_ok=True)
    process, keys = ProcessSpec([], {}, "", None, log_bytes), (create_public_key(get_key_path()),)
    return AttemptLogs(AttemptDirectory(directory), AttemptSpec("j", 1, 0, "default-1", process, log_keys=keys))


def ship_records(logs: AttemptLogs, is_acknowledged: bool = True) -> list[LogRecord]:
    records, state, _ = logs.build_records()
    logs.state = state if is_acknowledged else logs.state
    return records


def read_records(records: list[LogRecord]) -> list[bytes]:
    assembler, key = LogAssembler("default", "j"), build_record_key("default", "j").encode()
    values = [b"not a record", *map(msgspec.msgpack.encode, records)]
    chunks = [
        chunk.data for chunk in assembler.extract_chunks(SimpleNamespace(key=key, value=value) for value in values)
    ]
    assembler.check_access()
    return chunks


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 300), st.sampled_from(["wait", "ship", "ship again"])), max_size=12))
def test_reader_gets_each_byte_once_and_a_notice_for_each_loss(
    tmp_path_factory: pytest.TempPathFactory, steps: list[tuple[int, str]]
) -> None:
    """Each step writes that many numbers. With "ship again", Kafka gets the records but the agent restarts."""
    logs, records, count = create_logs(tmp_path_factory.mktemp("logs")), list[LogRecord](), 0
    log = RotatingLog(logs.directory.stdout_path, 2_000)
    for number_count, action in steps:
        log.append_data(b"".join(b"%04d" % number for number in range(count, count + number_count)))
        count += number_count
        if action != "wait":
            records += ship_records(logs, is_acknowledged=False) if action == "ship again" else []
            records += ship_records(logs)
    expected_number, may_skip = 0, False
    for chunk in read_records(records + ship_records(logs)):
        if chunk != OMISSION_NOTICE:
            numbers = [int(chunk[index : index + 4]) for index in range(0, len(chunk), 4)]
            assert numbers[0] == expected_number or (may_skip and numbers[0] > expected_number)
            assert numbers == list(range(numbers[0], expected_number := numbers[-1] + 1))
        may_skip = chunk == OMISSION_NOTICE
    assert expected_number == count


def test_output_beyond_the_log_limit_is_throttled_and_its_end_is_kept(tmp_path: Path) -> None:
    logs, records = create_logs(tmp_path, log_bytes=2**19), list[LogRecord]()
    with logs.directory.stdout_path.open("ab", buffering=0) as file:
        file.write(b"a" * 2**18)
        records += ship_records(logs)
        file.write(b"b" * 2**21 + b"last line\n")
    logs.outcome = "failed"
    first, notice, last = read_records(records + ship_records(logs))
    assert (len(first), notice, len(last), last[-10:]) == (
        2**18,
        OMISSION_NOTICE,
        THROTTLED_CHUNK_BYTES,
        b"last line\n",
    )
    assert logs.state.is_complete


def test_log_that_is_deleted_before_it_is_shipped_leaves_a_notice(tmp_path: Path) -> None:
    logs, quota = create_logs(tmp_path / "attempt"), LogQuota(tmp_path, 1)
    logs.directory.stdout_path.write_text("deleted")
    quota.measure_attempt("attempt", has_ended=True)
    quota.enforce_limit()
    logs.outcome = "finished"
    assert read_records(ship_records(logs)) == [OMISSION_NOTICE]


def test_the_agents_notice_precedes_the_output(tmp_path: Path) -> None:
    logs = create_logs(tmp_path)
    logs.directory.stdout_path.write_text("output\n")
    logs.directory.stderr_path.write_text("lowtide: a notice.\n")
    assert read_records(ship_records(logs)) == [b"lowtide: a notice.\n", b"output\n"]


def test_another_key_and_a_modified_record_cannot_be_read(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    logs = create_logs(tmp_path / "attempt")
    logs.directory.stdout_path.write_text("confidential")
    [record] = ship_records(logs)
    with pytest.raises(LogAccessError):
        read_records([msgspec.structs.replace(record, stream="stderr")])
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "other"))
    record.wrapped_keys = dict.fromkeys([create_public_key(tmp_path / "other")], *record.wrapped_keys.values())
    with pytest.raises(LogAccessError, match=KEY_VARIABLE):
        read_records([record])


def test_lines_of_tasks_and_replicas_are_labelled(capsysbinary: pytest.CaptureFixture[bytes]) -> None:
    printer = LogPrinter("j")
    for job, replica, data in [("j_1", 0, b"a\nb"), ("j_1", 0, b"c"), ("j_2", 1, b"\xff\n"), ("j_2", 1, b"\n")]:
        printer.print_chunk(LogChunk(job, 1, replica, 1 + replica, "stdout", data))
    assert capsysbinary.readouterr().out == b"[j_1] a\n[j_1] bc\n[j_2 replica 1] \xff\n[j_2 replica 1] \n"


async def read_topic(kafka: KafkaSettings) -> bytes:
    async with follow_topic(kafka, Topics(kafka).logs, from_start=True) as follower:
        return b"".join([value async for values in follower.read_backlog() for value in values])


@pytest.fixture
def cli(shared_worker: WorkerProcess, tmp_path: Path) -> Iterator[CliLauncher]:
    with closing(CliLauncher(shared_worker.kafka, tmp_path)) as cli:
        yield cli


@pytest.mark.slow
def test_logs_are_followed_across_an_agent_restart_and_only_by_the_owner_and_operators(
    shared_worker: WorkerProcess, shared_client: ContractClient, cli: CliLauncher, tmp_path: Path
) -> None:
    def submit_script(job: str, script: str, **fields: object) -> None:
        submit = {"type": "job.submitted", "pool": shared_client.pool, "job": job, "cpu": 0.5}
        shared_client.send_events(sign_job(submit | fields | {"payload": {"command": script, "shell": True}}))

    def run_logs(*arguments: object) -> subprocess.CompletedProcess[str]:
        return cli.run_command("logs", *pool_flags, *arguments)

    pool_flags = "--pool", shared_client.pool
    owner_key, config_directory = cli.env[KEY_VARIABLE], tmp_path / ".config/lowtide"
    config_directory.mkdir(parents=True)
    for name, key_path in {"authorized_keys": Path(owner_key), "operator_keys": tmp_path / "operator"}.items():
        (config_directory / name).touch(0o644)
        (config_directory / name).write_text(f'user="{tmp_path.owner()}" ssh-ed25519 {create_public_key(key_path)}\n')
    cli.env[KEY_VARIABLE] = str(tmp_path / "absent")
    agent = start_agent(cli, *pool_flags)
    submit_script("j", f"echo before-restart; {build_wait_script('end')}; echo after-restart; echo error >&2; exit 3")
    shared_client.wait_for_decision("place", "j")
    with subprocess.Popen(
        [*LOWTIDE, "logs", "j", "--follow", *pool_flags],
        env=cli.env | {KEY_VARIABLE: owner_key},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as follower:
        try:
            assert follower.stdout.readline() == b"before-restart\n"
            agent.kill()
            agent.wait()
            (tmp_path / "end").touch()
            start_agent(cli, *pool_flags)
            assert follower.communicate(timeout=TIMEOUT_SECONDS) == (b"after-restart\n", b"error\n")
        finally:
            follower.kill()
    assert b"-restart" not in asyncio.run(read_topic(shared_worker.kafka))
    create_public_key(tmp_path / "other")
    cli.env[KEY_VARIABLE] = str(tmp_path / "other")
    refused = run_logs("j")
    assert (refused.returncode, refused.stdout, "Only the owner" in refused.stderr) == (1, "", True)
    cli.env[KEY_VARIABLE] = str(tmp_path / "operator")
    assert run_logs("j", "--attempt", 1).stdout == "before-restart\nafter-restart\n"

    submit_script("sweep", "echo task $LOWTIDE_ARRAY_INDEX", array={"count": 3})
    assert shared_client.wait_for_decision("end", "sweep")["outcome"] == "finished"
    expected_lines = [f"[sweep_{index}] task {index}" for index in range(3)]
    wait_until(lambda: sorted(run_logs("sweep").stdout.splitlines()) == expected_lines)
    assert run_logs("sweep_1", "--follow").stdout == "task 1\n"
    assert "knows no job" in run_logs("unknown").stderr
