"""The fields that the store's `update_*` methods accept. Indexed fields change only through its transition methods."""

from typing import TypedDict

from policies.contract.decisions import StopCause
from policies.contract.events import FailureCause, JobSubmitted, NodeUp
from policies.state.accounting_records import AttemptUsage, LedgerAccount, StartOption
from policies.state.batch_records import ArrayProgress, MaintenanceWindow
from policies.state.energy_records import AttemptMeter
from policies.state.records import PlannedRun
from policies.state.slowdown_records import Slowdown


class JobUpdate(TypedDict, total=False):
    spec: JobSubmitted
    priority: int
    deadline: float
    max_delay: float
    update_times: dict[str, float]
    progress_seconds: float
    failure_count: int
    not_before: float
    pending_parents: tuple[str, ...]
    code: str
    expected_start_time: float | None
    plan: tuple[PlannedRun, ...]
    reservation_pinned: bool
    cpu_used: float
    reported_start_time: float
    reported_end_time: float
    clock_offsets: dict[int, float]
    ended_replicas: frozenset[int]
    finished_replicas: frozenset[int]
    stop_cause: StopCause
    uses_retry: bool
    failed_nodes: tuple[str, ...]
    exit_code: int | None
    failure_cause: FailureCause | None
    array: ArrayProgress
    array_index: int
    target_end_time: float
    runtime_bound: float
    gpu_power_limit: float | None
    meter: AttemptMeter | None
    slowdown: Slowdown | None


class AccountUpdate(TypedDict, total=False):
    ready_time: float
    options: tuple[StartOption, ...]
    runs: tuple[AttemptUsage, ...]
    posted_lines: dict[str, LedgerAccount]
    baseline_region: str | None
    baseline_start_time: float
    baseline_end_time: float
    is_paused_by_planner: bool


class NodeUpdate(TypedDict, total=False):
    spec: NodeUp
    is_up: bool
    up_change_time: float
    is_drained: bool
    drain_change_time: float
    down_time: float
    sends_heartbeats: bool
    is_silent: bool
    is_lost: bool
    orphaned_attempts: tuple[tuple[str, int], ...]
    failure_rate: float
    failed_jobs: tuple[str, ...]
    quarantine_end_time: float
    throttle_watts: float | None
    is_cordoned: bool
    has_unknown_attempts: bool
    scheduled_drains: tuple[tuple[float, bool], ...]
    inactive_time: float
    last_heartbeat_time: float
    unattributed_failures: tuple[str, ...]
    maintenance_windows: tuple[MaintenanceWindow, ...]
