"""Slurm's job records, parsed from `squeue --json` in all of its versions and from `sacct`."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct, structs

from policies.contract.values import MAX_DURATION_SECONDS, MINUTE
from streams.connectors.joblogs.tres import count_gpus, parse_gres, parse_tres
from streams.executors.slurm.ranges import expand_indexes

MAX_TASKS_PER_ARRAY = 100_000  # further pending tasks become visible as earlier ones start
NO_VALUE = 2**32 - 2  # Slurm's NO_VAL; INFINITE and the 64-bit forms are larger
JOULES_PER_KWH = 3.6e6
PENDING_STATES = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"})
END_STATES = frozenset(
    {"COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "CANCELLED", "DEADLINE"}
    | {"REVOKED"}
)
MAX_MEMORY_BYTES = 2**60  # the limit of `memory` in an event; `scontrol update` accepts more from a job's owner
# Unless Slurm enforces associations, Account is any text, including line breaks. It must stay the last field.
SACCT_FIELDS = "JobID,State,Submit,Start,End,User,Partition,NodeList,AllocTRES,ExitCode,ConsumedEnergyRaw,Account"


class JobResources(NamedTuple):
    """Totals over all nodes."""

    node_count: int
    cpu: float
    memory: float
    gpu: float
    gpu_model: str | None


class SlurmJob(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A job, an array task or a component of a heterogeneous job. Times are Unix seconds, and 0 if unset."""

    id: str  # `12`, `12_3` for an array task, or `12+1` for a component after the first
    record_id: int = 0  # Slurm's raw id, which an array's pending tasks share
    state: str  # Slurm's name
    submit_time: int
    begin_time: int = 0
    start_time: int = 0
    end_time: int = 0
    deadline: int = 0  # of `--deadline`
    time_limit: int | None = None  # seconds
    restart_count: int = 0
    resources: JobResources
    nodes: str = ""  # a host list
    user: str = ""
    account: str = ""
    name: str = ""
    partition: str = ""
    qos: str = ""
    comment: str = ""
    admin_comment: str = ""
    dependency: str = ""
    reservation: str = ""
    is_batch: bool = True
    is_held: bool = False
    max_running: int = 0  # of its array
    exit_code: int | None = None
    energy_kwh: float | None = None

    @property
    def phase(self) -> Literal["pending", "running", "completing", "ended"]:
        if self.state in PENDING_STATES:
            return "pending"
        return "ended" if self.state in END_STATES else "completing" if self.state == "COMPLETING" else "running"

    @property
    def has_started(self) -> bool:
        return bool(self.nodes and self.start_time)

    @property
    def leader_id(self) -> str:
        """The id under which its begin time is changed. A heterogeneous job can only move as a whole."""
        return self.id.partition("+")[0]

    @property
    def base_id(self) -> str:
        """The id of the whole job, array or heterogeneous job."""
        return self.leader_id.partition("_")[0]


class _FlaggedNumber(Struct):
    """A number from Slurm 23.02 on."""

    set: bool = True
    infinite: bool = False
    number: float = 0


_Number = int | _FlaggedNumber | None


class _QueueRecord(Struct, kw_only=True, gc=False):
    job_id: int
    job_state: str | list[str]
    submit_time: _Number
    eligible_time: _Number  # the begin time; `start_time` of a pending job is the backfill scheduler's estimate
    start_time: _Number = None
    end_time: _Number = None
    deadline: _Number = None
    time_limit: _Number = None
    restart_cnt: _Number = None
    priority: _Number = 1
    array_job_id: _Number = None
    array_task_id: _Number = None
    array_max_tasks: _Number = None
    array_task_string: str | None = None
    het_job_id: _Number = None
    het_job_offset: _Number = None
    node_count: _Number = None
    cpus: _Number = None
    tasks: _Number = None
    tres_req_str: str | None = None
    tres_alloc_str: str | None = None
    tres_per_job: str | None = None
    tres_per_node: str | None = None
    tres_per_socket: str | None = None
    tres_per_task: str | None = None
    nodes: str | None = None
    user_name: str | None = None
    account: str | None = None
    name: str | None = None
    partition: str | None = None
    qos: str | None = None
    comment: str | None = None
    admin_comment: str | None = None
    dependency: str | None = None
    resv_name: str | None = None
    batch_flag: bool = True
    exit_code: Any = None


class _QueueResponse(Struct):
    jobs: list[_QueueRecord] | None = None
    errors: list[Any] = []


def parse_queue(text: str) -> list[SlurmJob]:
    """Return the jobs in the output of `squeue --json`, with each pending array task as a job. Raises ValueError."""
    response = msgspec.json.decode(text, type=_QueueResponse)
    if response.errors or response.jobs is None:  # Slurm 22.05 then still exits with 0
        raise ValueError(f"it reports {response.errors or 'no list of jobs'}")
    return [job for record in response.jobs for job in _expand_record(record)]


def parse_accounting(text: str, delimiter: str = "|") -> list[SlurmJob]:
    """Return the ended jobs in `sacct` rows of SACCT_FIELDS. Raises ValueError."""
    jobs = []
    for line in text.split("\n"):
        if delimiter not in line:  # the rest of an account
            continue
        job_id, state, submit, start, end, user, partition, nodes, tres, status, joules, account = line.split(delimiter)
        if (state := state.partition(" ")[0]) not in END_STATES or not end.isdigit() or "[" in job_id:
            continue
        return_code, _, signal_number = status.partition(":")
        job = SlurmJob(
            id=job_id.removesuffix("+0"),
            state=state,
            submit_time=int(submit),
            start_time=int(start) if start.isdigit() else 0,
            end_time=int(end),
            resources=_build_resources(tres),
            nodes="" if nodes == "None assigned" else nodes,
            user=user,
            account=account,
            partition=partition,
            exit_code=_combine_exit_status(int(return_code or 0), int(signal_number or 0)),
            energy_kwh=int(joules) / JOULES_PER_KWH if joules.isdigit() and 0 < int(joules) < 2**63 else None,
        )
        jobs.append(job)
    return jobs


def _expand_record(record: _QueueRecord) -> Iterator[SlurmJob]:
    states = [record.job_state] if isinstance(record.job_state, str) else record.job_state
    state = "COMPLETING" if "COMPLETING" in states else states[0]
    is_pending, limit_seconds = state in PENDING_STATES, _read_number(record.time_limit) * MINUTE
    offset, node_count = _read_number(record.het_job_offset), _read_number(record.node_count) or 1
    requests = (
        (record.tres_per_job, 1),
        (record.tres_per_node or record.tres_per_socket, node_count),
        (record.tres_per_task, _read_number(record.tasks) or 1),
    )
    tres = (not is_pending and record.tres_alloc_str) or record.tres_req_str or f"cpu={_read_number(record.cpus)}"
    job = SlurmJob(
        id=f"{_read_number(record.het_job_id)}+{offset}" if offset else str(record.job_id),
        record_id=record.job_id,
        state=state,
        submit_time=_read_number(record.submit_time),
        begin_time=_read_number(record.eligible_time),
        start_time=0 if is_pending else _read_number(record.start_time),
        end_time=_read_number(record.end_time) if state in END_STATES else 0,
        deadline=_read_number(record.deadline),
        time_limit=limit_seconds if 0 < limit_seconds <= MAX_DURATION_SECONDS else None,
        restart_count=_read_number(record.restart_cnt),
        resources=_build_resources(tres, node_count, requests),
        nodes="" if is_pending else record.nodes or "",
        user=record.user_name or "",
        account=record.account or "",
        name=record.name or "",
        partition=record.partition or "",
        qos=record.qos or "",
        comment=record.comment or "",
        admin_comment=record.admin_comment or "",
        dependency=(record.dependency or "").removeprefix("(null)"),
        reservation=record.resv_name or "",
        is_batch=record.batch_flag,
        is_held=is_pending and record.priority in (0, _FlaggedNumber(number=0)),
        max_running=_read_number(record.array_max_tasks),
        exit_code=_read_exit_code(record.exit_code) if state in END_STATES else None,
    )
    if not (array_id := _read_number(record.array_job_id)):
        yield job
        return
    indexes = (record.array_task_string or "").partition("%")[0] or str(_read_number(record.array_task_id))
    for index in islice(expand_indexes(indexes), MAX_TASKS_PER_ARRAY):
        yield structs.replace(job, id=f"{array_id}_{index}")


def _read_number(value: _Number) -> int:
    """Return `value`, or 0 if it is unset or infinite."""
    if isinstance(value, _FlaggedNumber):
        value = int(value.number) if value.set and not value.infinite else 0
    return value if value and 0 < value < NO_VALUE else 0


def _read_exit_code(value: Any) -> int:
    """Return the shell's exit code for `value`: a wait status, or from Slurm 23.11 on an object with its parts."""

    def read_part(part: Any) -> int:
        return _read_number(msgspec.convert(part, _Number))

    if isinstance(value, dict) and "return_code" in value:
        return _combine_exit_status(read_part(value["return_code"]), read_part(value.get("signal", {}).get("id")))
    return _combine_exit_status(read_part(value) >> 8 & 0xFF, read_part(value) & 0x7F)


def _combine_exit_status(return_code: int, signal_number: int) -> int:
    return 128 + signal_number if signal_number else return_code


@lru_cache(4096)
def _build_resources(tres: str, node_count: int = 1, requests: tuple[tuple[str | None, int], ...] = ()) -> JobResources:
    """Return the totals in `tres`. It lacks GPUs unless Slurm accounts for them, so `requests` are the fallback."""
    amounts, requested = parse_tres(tres, "TRES"), dict[str, float]()
    for text, factor in requests:
        requested |= parse_gres(text or "", factor)
    models = {name.partition(":")[2] for name in (*amounts, *requested) if name.startswith("gres/gpu:")}
    return JobResources(
        int(amounts.get("node") or node_count),
        amounts.get("cpu", 0.0),
        min(amounts.get("mem", 0.0), MAX_MEMORY_BYTES),
        count_gpus(amounts) or count_gpus(requested),
        models.pop() if len(models) == 1 else None,
    )
