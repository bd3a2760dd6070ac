"""The bridge's logic, from `squeue` output to a real scheduler's decisions and to `scontrol` commands."""

import asyncio
from typing import Any

import msgspec
import pytest

from policies.contract.decisions import Defer, End
from policies.contract.events import Grid, JobEvent
from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR
from policies.planner.factory import build_planner
from policies.queueing.begin_times import get_planned_start
from policies.scheduler.cycle import Scheduler
from streams.cli.doctor.slurm import review_config
from streams.executors.slurm.cluster import LiveCluster
from streams.executors.slurm.commands import SlurmClient, SlurmError
from streams.executors.slurm.job_mirror import JobMirror
from streams.executors.slurm.jobs import SlurmJob, parse_accounting, parse_queue
from streams.executors.slurm.nodes import NodeMirror, parse_nodes
from streams.executors.slurm.observer import ObservedCluster
from streams.executors.slurm.state import FORMAT_VERSION, BridgeState
from streams.executors.slurm.updates import BeginTimeUpdate, batch_changes, limit_updates, list_changes
from streams.settings.loading import Settings
from streams.settings.slurm import SlurmSettings
from tests.policies.pool_driver import PoolDriver
from tests.streams.executors.slurm.records import build_record, format_queue

NODES = parse_nodes("n1|batch|idle|8|16000|gpu:4\nn2|batch|idle|8|16000|gpu:4")
CONFIG = {"AccountingStorageType": "accounting_storage/slurmdbd", "AcctGatherEnergyType": "acct_gather_energy/ipmi"}
T0 = 100 * DAY
FLEXIBLE = {"comment": "lowtide:max_delay=12h", "submit_time": T0, "eligible_time": T0}


class RecordedOutput(SlurmClient):
    queue, accounting, is_accounting_down = "", "", False

    async def fetch_jobs(self) -> list[SlurmJob]:
        return parse_queue(self.queue)

    async def fetch_ended_jobs(self, start_time: float) -> list[SlurmJob]:
        if self.is_accounting_down:
            raise SlurmError("`sacct` failed: Connection refused")
        return parse_accounting(self.accounting)


class BridgeDriver:
    def __init__(self, is_observing: bool = False, has_pool: bool = True) -> None:
        self.state, self.output, self.pool = BridgeState(FORMAT_VERSION), RecordedOutput(), PoolDriver()
        self._is_observing, self._has_pool = is_observing, has_pool
        self.pool.send_events(*NodeMirror("DE", set()).collect_events(0, NODES, {}))
        self.restart_bridge()

    def restart_bridge(self) -> None:
        state = self.state = msgspec.json.decode(msgspec.json.encode(self.state), type=BridgeState)
        self.mirror, arguments = JobMirror(state.jobs, SlurmSettings()), (self.output, CONFIG, state)
        self.cluster = ObservedCluster(*arguments, SlurmSettings()) if self._is_observing else LiveCluster(*arguments)

    def poll_queue(self, now: int, *records: dict[str, Any]) -> list[JobEvent]:
        self.now, self.output.queue = now, format_queue(*records)
        self.jobs = asyncio.run(self.cluster.fetch_jobs(now, NODES))
        events, self.state.poll_time = self.mirror.collect_events(now, self.jobs, NODES), now
        self.pool.send_events(*(events if self._has_pool else ()), now=now)
        assert not self.pool.refusals
        return events

    def list_updates(self, plans: dict[str, float]) -> list[BeginTimeUpdate]:
        changes = list_changes(self.now, self.jobs, self.state.jobs, self.mirror, plans)
        updates = list(limit_updates(batch_changes(changes, self.jobs, can_comment=True), SlurmSettings().max_updates))
        for update in updates:
            for job in update.jobs:
                self.state.jobs[job.id].record_intent(update.begin_time, update.begin_time <= self.now)
        return updates

    def get_begin_times(self, plans: dict[str, float]) -> dict[str, int]:
        return {job.id: update.begin_time - T0 for update in self.list_updates(plans) for job in update.jobs}


def test_a_begin_time_stays_lowtides_across_a_restart_and_a_rollback_until_a_user_changes_it():
    bridge, plan = BridgeDriver(), {"1": T0 + 5 * HOUR}
    bridge.poll_queue(T0 + 5, build_record(1, **FLEXIBLE))
    assert bridge.get_begin_times(plan) == {"1": 5 * HOUR}
    bridge.restart_bridge()
    bridge.poll_queue(T0 + 15, build_record(1, **FLEXIBLE | {"eligible_time": T0 + 5 * HOUR}))
    assert bridge.get_begin_times({"1": T0 + 5 * HOUR + 900}) == {}  # too small a gain
    bridge.poll_queue(T0 + 25, build_record(1, **FLEXIBLE))
    assert bridge.get_begin_times(plan) == {"1": 5 * HOUR}
    bridge.poll_queue(T0 + 35, build_record(1, **FLEXIBLE | {"eligible_time": T0 + 30}))  # StartTime=now
    assert bridge.get_begin_times(plan) == {}
    assert "set in Slurm" in bridge.pool.get_defer_reason("1")


@pytest.mark.parametrize("is_observing", [False, True])
def test_a_job_that_was_submitted_with_begin_now_is_not_deferred(is_observing: bool):
    bridge = BridgeDriver(is_observing)
    bridge.poll_queue(T0 + 5, build_record(1, **FLEXIBLE, admin_comment="lowtide:begin=user"))
    assert bridge.get_begin_times({"1": T0 + 5 * HOUR}) == {}


def test_a_begin_time_stays_lowtides_after_many_failed_updates():
    bridge = BridgeDriver()
    bridge.poll_queue(T0, build_record(1, **FLEXIBLE))
    bridge.list_updates({"1": T0 + 5 * HOUR})
    for seconds in range(10, 300, 10):
        bridge.poll_queue(T0 + seconds, build_record(1, **FLEXIBLE | {"eligible_time": T0 + 5 * HOUR}))
        assert bridge.get_begin_times({"1": 0}) == {"1": seconds}
    assert T0 + 5 * HOUR in bridge.state.jobs["1"].owned_times
    assert len(bridge.state.jobs["1"].owned_times) < 10


@pytest.mark.parametrize(
    ("fields", "latest_seconds"),
    [
        ({}, 12 * HOUR),
        ({"deadline": T0 + 4 * HOUR + 1800}, 2 * HOUR),
        ({"deadline": T0 + 4 * HOUR + 1800, "comment": "lowtide:max_delay=12h,runtime=1m"}, 2 * HOUR),
        ({"array_job_id": 1, "array_task_string": "0-8%1", "array_max_tasks": 1}, 8 * HOUR),
    ],
)
def test_no_plan_moves_a_job_past_its_limits(fields: dict[str, Any], latest_seconds: int):
    bridge = BridgeDriver()
    bridge.poll_queue(T0, build_record(1, **FLEXIBLE | fields))
    begin_times = bridge.get_begin_times({job.id: T0 + 3 * DAY for job in bridge.jobs})
    assert set(begin_times.values()) == {latest_seconds - 60}


def test_no_ancestor_of_a_job_with_slurms_deadline_is_deferred():
    bridge, plan = BridgeDriver(), {"1_0": T0 + 5 * HOUR}
    ancestor = build_record(1, **FLEXIBLE, array_job_id=1, array_task_string="0")
    parent = build_record(2, dependency="afterok:1_*(unfulfilled)")
    bridge.poll_queue(T0, ancestor, parent)
    assert bridge.get_begin_times(plan) == {"1_0": 5 * HOUR}
    bridge.poll_queue(T0 + 10, deferred := ancestor | {"eligible_time": T0 + 5 * HOUR}, parent)
    child = build_record(3, dependency="after:2+10(unfulfilled)", deadline=T0 + 3 * HOUR)
    bridge.poll_queue(T0 + 20, deferred, parent, child)
    assert bridge.get_begin_times(plan) == {"1_0": 20}
    assert "`--deadline` depends on it" in bridge.pool.get_defer_reason("1_0")


@pytest.mark.parametrize(
    ("fields", "is_deferred"),
    [({}, True), ({"deadline": T0 + HOUR}, False), ({"comment": "lowtide:max_delay=0"}, False)],
)
def test_each_component_can_prevent_the_deferral_of_a_heterogeneous_job(fields: dict[str, Any], is_deferred: bool):
    bridge = BridgeDriver()
    component = build_record(2, **FLEXIBLE | {"comment": ""} | fields, het_job_id=1, het_job_offset=1)
    bridge.poll_queue(T0, build_record(1, **FLEXIBLE, het_job_id=1), component)
    assert bridge.get_begin_times({"1": T0 + 5 * HOUR}) == dict.fromkeys(("1", "1+1") * is_deferred, 5 * HOUR)


def test_a_job_is_released_earlier_once_deferred_jobs_wait_in_the_queue():
    bridge, deferred = BridgeDriver(), FLEXIBLE | {"eligible_time": T0 + HOUR}
    bridge.poll_queue(T0, *(build_record(index, **FLEXIBLE) for index in (1, 2)))
    assert bridge.get_begin_times({"1": T0 + HOUR, "2": T0 + 11 * HOUR}) == {"1": HOUR, "2": 11 * HOUR}
    started = build_record(1, **deferred, job_state="RUNNING", nodes="n1", start_time=T0 + 4 * HOUR)
    bridge.poll_queue(T0 + 4 * HOUR, started, build_record(2, **FLEXIBLE | {"eligible_time": T0 + 11 * HOUR}))
    assert bridge.get_begin_times({"2": T0 + 11 * HOUR}) == {"2": 9 * HOUR - 60}


def test_plans_avoid_a_reservation_until_it_is_deleted():
    bridge, mirror = BridgeDriver(), NodeMirror("DE", set(NODES))
    pool, settings = bridge.pool, bridge.pool.settings
    pool.scheduler = Scheduler(state := pool.scheduler.state, settings, build_planner(state, settings), T0)
    carbon = {4: 100, 8: 300}
    grid = [Grid(time=T0, region="DE", start=T0 + hour * HOUR, carbon=carbon.get(hour, 900)) for hour in range(48)]
    windows = dict.fromkeys(NODES, ((T0 + 4 * HOUR, T0 + 5 * HOUR),))
    pool.scheduler.observe_grid(T0, grid)
    pool.send_events(*mirror.collect_events(T0, NODES, windows), now=T0)
    bridge.poll_queue(T0, build_record(1, **FLEXIBLE))
    assert (get_planned_start(pool.get_last_decision(Defer)) - T0) // HOUR == 8

    drained_nodes = {name: node._replace(is_available=False) for name, node in NODES.items()}
    for now, nodes in ((T0 + 10, drained_nodes), (T0 + 20, NODES)):
        pool.send_events(*mirror.collect_events(now, nodes, {}), now=now)
    bridge.poll_queue(T0 + 30, build_record(1, **FLEXIBLE), build_record(2, **FLEXIBLE))
    assert (get_planned_start(pool.get_last_decision(Defer, "2")) - T0) // HOUR == 4


def test_the_ledger_gets_measured_energy_only_for_whole_nodes():
    bridge, ran = BridgeDriver(), {"job_state": "COMPLETED", "start_time": T0, "end_time": T0 + HOUR}
    records = build_record(1, nodes="n1", tres_alloc_str="cpu=8,node=1", **ran), build_record(2, nodes="n2", **ran)
    bridge.poll_queue(T0 + HOUR, *records)
    assert [decision.job for decision in bridge.pool.get_decisions(End)] == ["2"]  # accounting lags
    row = "{}|COMPLETED|0|%d|%d|ada|batch|n{}|cpu={},node=1|0:0|7200000|physics" % (T0, T0 + HOUR)  # noqa: UP031
    bridge.output.accounting = "\n".join([row.format(1, 1, 8), row.format(2, 2, 2)])
    bridge.restart_bridge()
    bridge.poll_queue(T0 + HOUR + 10, *records)
    assert len(bridge.pool.get_decisions(End)) == 2
    energy_kwh = bridge.pool.scheduler.accounting.compute_totals(T0 + HOUR + 10)["energy_kwh"]
    assert energy_kwh == pytest.approx(2 + 2 * 0.00725)


def test_a_memory_request_beyond_any_node_gives_a_valid_event():
    (event,) = BridgeDriver(has_pool=False).poll_queue(T0, build_record(1, tres_req_str="cpu=1,mem=99999999P,node=1"))
    assert parse_event(msgspec.json.decode(msgspec.json.encode(event)), T0).job == "1"


def test_jobs_that_ended_during_an_outage_are_reported_once_accounting_is_back():
    bridge = BridgeDriver()
    bridge.poll_queue(T0)
    bridge.output.accounting = f"1|COMPLETED|{T0 + 5}|{T0 + 5}|{T0 + 60}|ada|batch|n1|cpu=1,node=1|0:0|0|physics"
    bridge.output.is_accounting_down = True
    assert not bridge.poll_queue(T0 + HOUR)
    bridge.restart_bridge()
    bridge.output.is_accounting_down = False
    bridge.poll_queue(T0 + HOUR + 10)
    assert bridge.pool.get_last_decision(End, "1").outcome == "finished"
    assert not bridge.poll_queue(T0 + HOUR + 20)


def test_a_job_that_slurm_has_forgotten_ends_after_a_timeout():
    bridge = BridgeDriver()
    bridge.poll_queue(T0, build_record(1, job_state="RUNNING", nodes="n1", start_time=T0), build_record(2))
    assert not bridge.poll_queue(T0 + 10)
    bridge.poll_queue(T0 + 100)
    assert {each.job: each.outcome for each in bridge.pool.get_decisions(End)} == {"1": "failed", "2": "cancelled"}
    bridge.poll_queue(T0 + HOUR)
    assert not bridge.state.jobs
    bridge.pool.assert_no_allocations()


def test_observe_mode_accounts_for_a_job_at_its_planned_time_with_its_real_duration():
    bridge = BridgeDriver(is_observing=True)
    bridge.poll_queue(T0 - 1)
    running = build_record(1, **FLEXIBLE, job_state="RUNNING", nodes="n1", start_time=T0)
    bridge.poll_queue(T0 + 5, running)
    (update,) = bridge.list_updates({"1": T0 + 5 * HOUR})
    asyncio.run(bridge.cluster.apply_update(update))
    assert not bridge.poll_queue(T0 + 700, running | {"job_state": "COMPLETED", "end_time": T0 + 600})
    bridge.restart_bridge()
    _, started, finished = bridge.poll_queue(T0 + 6 * HOUR)
    assert (started.time - T0, finished.time - T0) == (5 * HOUR, 5 * HOUR + 600)
    assert not bridge.poll_queue(T0 + 6 * HOUR + 10)
    assert not bridge.state.observed_jobs


def test_arrays_move_whole_where_they_can_and_a_sites_admin_comment_is_kept():
    bridge = BridgeDriver()
    arrays = (build_record(index, **FLEXIBLE, array_job_id=index, array_task_string="0-2") for index in (1, 2))
    bridge.poll_queue(T0, *arrays, build_record(3, **FLEXIBLE, admin_comment="audited"))
    updates = bridge.list_updates({job.id: T0 + (2 if job.id == "2_1" else 1) * HOUR for job in bridge.jobs})
    assert sorted((update.selectors, update.admin_comment is None) for update in updates) == [
        (["1"], False),
        (["2_[0,2]"], False),
        (["2_[1]"], False),
        (["3"], True),
    ]


@pytest.mark.slow
def test_a_queue_of_50000_jobs_is_updated_in_bounded_batches_and_then_causes_no_work():
    bridge = BridgeDriver(has_pool=False)
    records = [build_record(index, **FLEXIBLE) for index in range(1, 50_001)]
    plans = {str(index): T0 + (1 + index % 10) * HOUR for index in range(1, 50_001)}
    assert len(bridge.poll_queue(T0, *records)) == 50_000
    updates = bridge.list_updates(plans)
    assert (len(updates), sum(len(update.jobs) for update in updates)) == (4, 2_000)
    assert not bridge.poll_queue(T0 + 10, *records)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"AccountingStorageEnforce": "associations,limits"}, "resets a job's age priority"),
        ({}, "earns no age priority"),
        ({"PriorityFlags": "ACCRUE_ALWAYS", "AccountingStorageEnforce": "limits"}, "costs a job no age priority"),
        ({"PriorityWeightAge": "0"}, "costs a job no age priority"),
    ],
)
def test_doctor_reports_lost_age_priority_and_other_site_settings(config: dict[str, str], expected: str):
    config = {"PriorityType": "priority/multifactor", "PriorityWeightAge": "1000"} | config
    findings = review_config(config, "None", {"batch"}, Settings(slurm=SlurmSettings(partitions={"gren": 60})))
    text = " ".join(finding.what for finding in findings)
    assert all(part in text for part in (expected, "not a Slurm operator", "submit filter", "accounting", "gren"))
