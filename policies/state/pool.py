"""The store of one pool. It is the only writer of jobs and nodes.

Every write method maintains the indexes and adds the record to the next journal entry. Other modules read the records
and indexes directly, and never assign to them. A worker archives ended jobs, after which only `digest` knows them.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import TypeVar, Unpack

from msgspec import structs

from policies.contract.decisions import Slot, StopCause
from policies.contract.events import JobCancelled, JobSubmitted, JobUpdated, NodeUp
from policies.state.accounting_records import JobAccount, LedgerAccount, add_account
from policies.state.batch_records import MaintenanceWindow, Schedule
from policies.state.canary_records import CanaryTrial
from policies.state.energy_records import DrawHistory
from policies.state.job_digest import MAX_OUTCOMES, JobDigest, JobRecords
from policies.state.job_digest import RETENTION_SECONDS as RETENTION_SECONDS
from policies.state.lifecycle import TRANSITIONS, JobState, LifecycleAction, WaitState
from policies.state.past_jobs import PastJobs
from policies.state.record_updates import AccountUpdate, JobUpdate, NodeUpdate
from policies.state.records import Job, Node, PoolSwitches, QueueUsage, StateChanges, TimelineEntry
from policies.state.slowdown_records import LimitSamples
from policies.state.usage_sums import UsageSums, merge_usage_changes

MAX_TIMELINE_ENTRIES = 40
MAX_DRAW_HISTORIES = 20_000
History = TypeVar("History")
NO_REPLICAS: frozenset[int] = frozenset()


class PoolState:
    def __init__(self, name: str) -> None:
        self.name = name
        self.digest = JobDigest(name)  # stored with the archive
        # Journalled.
        self.sequence = 0
        self.chain_hash = ""  # of the latest published decision
        self.switches = PoolSwitches()
        self.canary_trial: CanaryTrial | None = None
        self.jobs: dict[str, Job] = JobRecords(self.digest)
        self.nodes: dict[str, Node] = {}
        self.early_events: dict[str, list[JobCancelled | JobUpdated]] = {}
        self.usage: dict[str, QueueUsage] = {}
        self.accounts: dict[str, LedgerAccount] = {}
        self.scales: dict[str, tuple[int, float]] = {}
        self.scale_targets: dict[str, tuple[int, int]] = {}
        self.outcomes: OrderedDict[str, JobState] = OrderedDict()  # of expired jobs, for `after`; oldest first
        self.draws: OrderedDict[str, DrawHistory] = OrderedDict()  # least recently updated first
        self.power_curves: OrderedDict[str, tuple[LimitSamples, ...]] = OrderedDict()  # in the same order
        self.arrival_count = 0
        self.past_jobs = PastJobs()
        self.usage_sums = UsageSums()
        self.schedules: dict[str, Schedule] = {}
        # Indexes, which a scheduler rebuilds after a restart.
        self.wait_states: dict[str, WaitState] = {}  # one entry for each waiting job
        self.live_jobs: dict[str, Job] = {}  # running or stopping
        self.preemptible_jobs: dict[str, Job] = {}  # live jobs that are bronze, pausable or stopping
        self.stopping_jobs: dict[str, Job] = {}  # oldest stop request first
        self.ended_jobs: deque[Job] = deque()  # ordered by `close_time`
        self.jobs_by_node: dict[str, dict[str, Job]] = {}
        self.unfinished_count = 0
        self.dependency_version = 0  # incremented when the deadlines that children put on parents may change
        self.schedulable_nodes: dict[str, NodeUp] = {}
        self.nodes_version = 0  # incremented when a node's spec or schedulability changes
        self.maintenance_windows: dict[str, tuple[MaintenanceWindow, ...]] = {}  # of each node that has any
        self.maintenance_version = 0  # incremented when `maintenance_windows` changes
        self.job_feed: dict[str, Job] | None = None  # unless None, collects the jobs that get a timeline entry
        self.usage_feed: dict[str, Job] | None = None  # unless None, collects the jobs of each journal entry
        self.search_chunks: list[tuple[int, str | None]] = []  # a cache that `job_search` maintains
        # The pause after a restore. It survives a rebuild of the scheduler, but is not journalled.
        self.restore_time = -math.inf
        self.restore_end_time: float | None = None
        self.unreported_nodes: set[str] = set()
        self._journalled_header = self._get_header()
        self._dirty_jobs: dict[str, Job] = {}
        self._dirty_nodes: dict[str, Node] = {}
        self._journalled_specs: dict[str, JobSubmitted] = {}  # those of unfinished jobs that have a payload
        self._changes = StateChanges()

    def get_job_state(self, job_id: str) -> JobState | None:
        """Return the state of `job_id`, its retained outcome if its record has expired, or None if it is unknown."""
        job = self.jobs.get(job_id)
        return self.digest.get_job_state(job_id) or self.outcomes.get(job_id) if job is None else job.state

    def find_job(self, job_id: str) -> Job | None:
        """Return the record of `job_id`, a partial record if it is archived, or None if it is not retained."""
        return self.jobs.get(job_id) or (self.digest.find_job(job_id) if self.digest.segments else None)

    def list_past_jobs(self) -> list[Job]:
        """Return the ended jobs in memory and a sample of archived ones that finished, oldest first."""
        return sorted([*self.past_jobs, *self.ended_jobs], key=lambda job: job.close_time)

    def list_dirty_jobs(self) -> list[Job]:
        """Return the jobs that changed since the latest journal entry."""
        return list(self._dirty_jobs.values())

    def add_job(self, job: Job) -> None:
        """Insert a waiting `job` in the `blocked` sub-state. It replaces any ended job with its id."""
        if (job_id := job.spec.job) in self.jobs:  # `jobs` must stay in order of arrival
            self.remove_job(job_id)
        elif self.digest.segments:
            self._dirty_jobs.pop(job_id, None)
            self.digest.hide_row(job_id)
        self.jobs[job_id] = self._dirty_jobs[job_id] = job
        self.wait_states[job_id] = "blocked"
        self.unfinished_count += 1
        job.arrival_index = self.arrival_count = self.arrival_count + 1
        if job.array or job.array_index is not None:  # a child's parent id may now resolve to another record
            self.dependency_version += 1

    def update_job(self, job: Job, **fields: Unpack[JobUpdate]) -> None:
        for name, value in fields.items():
            setattr(job, name, value)
        self._dirty_jobs[job.spec.job] = job
        if job.pending_parents and "pending_parents" not in fields:
            self.dependency_version += 1

    def update_account(self, job: Job, **fields: Unpack[AccountUpdate]) -> None:
        """Set `fields` on `job.account`, which is created if it is missing."""
        account = job.account = job.account or JobAccount()
        for name, value in fields.items():
            setattr(account, name, value)
        self._dirty_jobs[job.spec.job] = job

    def set_account(self, job: Job, account: JobAccount) -> None:
        job.account = account
        self._dirty_jobs[job.spec.job] = job

    def append_timeline_entry(self, job: Job, time: float, kind: str, reason: str) -> None:
        if len(job.timeline) >= MAX_TIMELINE_ENTRIES:
            del job.timeline[MAX_TIMELINE_ENTRIES // 4]  # retain the first and the latest entries
        job.timeline.append(TimelineEntry(time, kind, reason))
        self._dirty_jobs[job.spec.job] = job
        if self.job_feed is not None:
            self.job_feed[job.spec.job] = job

    def set_wait_state(self, job: Job, wait_state: WaitState) -> None:
        assert job.state == "waiting"
        self.wait_states[job.spec.job] = wait_state

    def start_attempt(
        self, job: Job, attempt: int, region: str, slots: tuple[Slot, ...], time: float, charge: tuple[int, int, float]
    ) -> None:
        """Move a waiting `job` to `running`. `time` is the placement time, and `charge` the quota that it uses."""
        self._apply_transition(job, "place")
        if job.attempt:
            job.ended_replicas = job.finished_replicas = NO_REPLICAS
            job.reported_start_time = job.reported_end_time = job.clock_offsets = job.stop_cause = None
            job.uses_retry = False
        job.attempt, job.region, job.slots, job.placement_time, job.quota_charge = attempt, region, slots, time, charge
        if job.code or job.plan or job.reservation_pinned or job.expected_start_time is not None:
            job.code, job.plan, job.reservation_pinned, job.expected_start_time = "", (), False, None
        self._index_attempt(job)

    def set_attempt_end(self, job: Job, end_time: float, ended_replicas: frozenset[int]) -> None:
        job.reported_end_time, job.ended_replicas = end_time, ended_replicas
        self._dirty_jobs[job.spec.job] = job

    def restore_attempt(self, job: Job, charge: tuple[int, int, float]) -> None:
        """Index the attempt of a live `job`. `charge` derives from the settings, so it needs no journal entry."""
        job.quota_charge = charge
        self.preemptible_jobs.pop(job.id, None)
        self.stopping_jobs.pop(job.id, None)
        self._index_attempt(job)

    def request_stop(self, job: Job, cause: StopCause, time: float, uses_retry: bool) -> None:
        self._apply_transition(job, "stop")
        job.stop_cause, job.stop_request_time, job.uses_retry = cause, time, uses_retry
        self.preemptible_jobs[job.spec.job] = self.stopping_jobs[job.spec.job] = job

    def requeue_job(self, job: Job) -> None:
        """Move a live `job` to `waiting`, in the `blocked` sub-state."""
        self._unindex_attempt(job)
        self._apply_transition(job, "requeue")
        self.wait_states[job.spec.job] = "blocked"

    def end_job(self, job: Job, action: LifecycleAction, now: float) -> None:
        """Move `job` to a terminal state. A live job ends at its `reported_end_time`, and a waiting job at `now`."""
        if job.state == "waiting":
            job.end_time = now
            self.dependency_version += bool(job.pending_parents)
        else:
            job.end_time = job.reported_end_time
            self._unindex_attempt(job)
        self._apply_transition(job, action)
        job.expected_start_time, job.plan = None, ()
        self.unfinished_count -= 1
        self.ended_jobs.append(job)

    def remove_job(self, job_id: str) -> None:
        """Delete the record of the ended job `job_id`."""
        del self.jobs[job_id]
        self._dirty_jobs.pop(job_id, None)
        self._changes.removed_jobs.append(job_id)

    def archive_jobs(self, jobs: Iterable[Job]) -> None:
        """Delete the records of the ended `jobs`, which `digest` must contain. Their end must be journalled."""
        for job in jobs:
            self._dirty_jobs.pop(job_id := job.spec.job, None)
            self._changes.archived_jobs.append(job_id)
            self._evict_job(job_id)
            self.digest.unhide_row(job_id)
        while self.ended_jobs and self.jobs.get(self.ended_jobs[0].spec.job) is not self.ended_jobs[0]:
            self.ended_jobs.popleft()

    def expire_oldest_ended_job(self) -> None:
        """Delete the record of the job that ended first, and retain its outcome."""
        job = self.ended_jobs.popleft()
        if self.jobs.get(job.id) is job:  # otherwise a corrected submit has replaced it
            self.remove_job(job.id)
            self._changes.outcomes[job.id] = job.state
            self._put_outcome(job.id, job.state)

    def get_node_spec(self, name: str) -> NodeUp:
        """Return the spec of the node `name`, which must have been up at least once."""
        spec = self.nodes[name].spec
        assert spec is not None
        return spec

    def add_node(self, node: Node) -> None:
        self.nodes[node.name] = self._dirty_nodes[node.name] = node

    def update_node(self, node: Node, **fields: Unpack[NodeUpdate]) -> None:
        for name, value in fields.items():
            setattr(node, name, value)
        self._dirty_nodes[node.name] = node

    def set_up_change_time(self, node: Node, time: float) -> None:
        """Set `node.up_change_time` to `time` without a journal entry, since every heartbeat changes it."""
        node.up_change_time = time

    def set_schedulable(self, spec: NodeUp, is_schedulable: bool) -> None:
        self.nodes_version += is_schedulable != (spec.node in self.schedulable_nodes)
        if is_schedulable:
            self.schedulable_nodes[spec.node] = spec
        else:
            self.schedulable_nodes.pop(spec.node, None)

    def index_maintenance_windows(self, name: str, windows: tuple[MaintenanceWindow, ...]) -> None:
        if windows != self.maintenance_windows.get(name, ()):
            self.maintenance_version += 1
            self.nodes_version += 1
            if windows:
                self.maintenance_windows[name] = windows
            else:
                del self.maintenance_windows[name]

    def increment_nodes_version(self) -> None:
        self.nodes_version += 1

    def remove_node(self, name: str) -> None:
        del self.nodes[name]
        self.jobs_by_node.pop(name, None)
        self._dirty_nodes.pop(name, None)
        self._changes.removed_nodes.append(name)

    def put_account(self, key: str, account: LedgerAccount) -> None:
        self.accounts[key] = self._changes.accounts[key] = account

    def add_to_account(self, key: str, line: LedgerAccount, sign: int = 1) -> None:
        add_account(account := self.accounts.get(key) or LedgerAccount(), line, sign)
        self.put_account(key, account)

    def add_usage_sums(self, additions: StateChanges) -> None:
        self.usage_sums.apply_changes(additions)
        merge_usage_changes(self._changes, additions)

    def put_draw(self, key: str, history: DrawHistory) -> None:
        self._changes.draws.pop(key, None)  # the order of the journal entry determines evictions during a replay
        self._changes.draws[key] = history
        _store_recent(self.draws, key, history)

    def put_power_curve(self, key: str, samples: tuple[LimitSamples, ...]) -> None:
        self._changes.power_curves.pop(key, None)
        self._changes.power_curves[key] = samples
        _store_recent(self.power_curves, key, samples)

    def put_usage(self, queue: str, usage: QueueUsage) -> None:
        self.usage[queue] = self._changes.usage[queue] = usage

    def put_scale(self, region: str, node_count: int, time: float) -> None:
        self.scales[region] = self._changes.scales[region] = node_count, time

    def put_scale_target(self, region: str, added_count: int) -> None:
        node_count = sum(node.region == region for node in self.schedulable_nodes.values())
        self.scale_targets[region] = self._changes.scale_targets[region] = added_count, node_count + added_count

    def put_schedule(self, name: str, schedule: Schedule | None) -> None:
        """Store `schedule` under `name`. None deletes the record."""
        self._changes.schedules[name] = schedule
        self._set_schedule(name, schedule)

    def _set_schedule(self, name: str, schedule: Schedule | None) -> None:
        if schedule is None:
            self.schedules.pop(name, None)
        else:
            self.schedules[name] = schedule

    def add_early_event(self, event: JobCancelled | JobUpdated) -> None:
        events = self.early_events.setdefault(event.job, [])
        if event not in events:
            events.append(event)
            self._changes.early_events[event.job] = events

    def pop_early_events(self, job_id: str) -> list[JobCancelled | JobUpdated]:
        if events := self.early_events.pop(job_id, []):
            self._changes.early_events[job_id] = []
        return events

    def take_changes(self) -> StateChanges | None:
        """Return the changes since the previous call, or None. They alias live records: encode them before a round."""
        changes, header = self._changes, self._get_header()
        has_dirty_records = self._dirty_jobs or self._dirty_nodes
        if not (has_dirty_records or header != self._journalled_header or changes != StateChanges()):
            return None
        changes.sequence, changes.chain_hash, changes.switches, changes.canary_trial = self._journalled_header = header
        changes.nodes, changes.arrival_count = list(self._dirty_nodes.values()), self.arrival_count
        for job in self._dirty_jobs.values():
            if job.spec.payload is None:
                if job.submit_digest is None:
                    changes.jobs.append(job)
            elif self._track_spec(job):
                changes.jobs.append(job)
            else:
                changes.updated_jobs.append(structs.replace(job, spec=JobSubmitted(time=0, job=job.spec.job, cpu=0)))
        if self.usage_feed is not None:
            self.usage_feed |= self._dirty_jobs
        self._dirty_jobs, self._dirty_nodes, self._changes = {}, {}, StateChanges()
        return changes

    def build_snapshot(self) -> StateChanges:
        """Return every record. The records and tables may alias live ones, except the tables of `usage_sums`."""
        jobs, nodes = list(self.jobs.values()), list(self.nodes.values())
        snapshot = StateChanges(self.sequence, self.switches, jobs, nodes, self.early_events, self.usage, self.accounts)
        snapshot.chain_hash, snapshot.canary_trial, snapshot.scales = self.chain_hash, self.canary_trial, self.scales
        snapshot.scale_targets, snapshot.outcomes = self.scale_targets, dict(self.outcomes)
        snapshot.draws, snapshot.power_curves = dict(self.draws), dict(self.power_curves)
        snapshot.arrival_count, snapshot.past_jobs, sums = self.arrival_count, list(self.past_jobs), self.usage_sums
        snapshot.usage_day, snapshot.usage_lines = sums.day, sums.lines.copy()
        snapshot.energy_profiles, snapshot.usage_steps = sums.profiles.copy(), sums.steps.copy()
        snapshot.schedules = dict(self.schedules)
        return snapshot

    def apply_changes(self, changes: StateChanges) -> None:
        """Replay the journal entry `changes`. The indexes are stale until a scheduler is built on the store."""
        self._journalled_header = changes.sequence, changes.chain_hash, changes.switches, changes.canary_trial
        self.sequence, self.chain_hash, self.switches, self.canary_trial = self._journalled_header
        self._apply_job_changes(changes)
        if changes.usage_day or changes.usage_lines or changes.energy_profiles or changes.usage_steps:
            self.usage_sums.apply_changes(changes)
        for name in changes.removed_nodes:
            self.nodes.pop(name, None)
        self.nodes.update((node.name, node) for node in changes.nodes)
        self.usage |= changes.usage
        for key, history in changes.draws.items():
            _store_recent(self.draws, key, history)
        for key, samples in changes.power_curves.items():
            _store_recent(self.power_curves, key, samples)
        self.accounts |= changes.accounts
        self.scales |= changes.scales
        self.scale_targets |= changes.scale_targets
        for job_id, outcome in changes.outcomes.items():
            self._put_outcome(job_id, outcome)
        for name, schedule in changes.schedules.items():
            self._set_schedule(name, schedule)
        for job_id, events in changes.early_events.items():
            if events:
                self.early_events[job_id] = events
            else:
                self.early_events.pop(job_id, None)

    def reset_indexes(self) -> None:
        """Index the ended jobs, and clear the indexes that `restore_attempt` and `set_schedulable` fill."""
        for index in (self.live_jobs, self.preemptible_jobs, self.stopping_jobs, self.ended_jobs):
            index.clear()
        self.jobs_by_node.clear()
        self.schedulable_nodes.clear()
        ended_jobs = [job for job in self.jobs.values() if job.end_time is not None]
        self.ended_jobs.extend(sorted(ended_jobs, key=lambda job: job.close_time))
        self.unfinished_count = len(self.jobs) - len(ended_jobs)

    def reset_wait_states(self) -> None:
        """Set the sub-state of every waiting job to `blocked`."""
        self.wait_states = {job_id: "blocked" for job_id, job in self.jobs.items() if job.state == "waiting"}

    def _apply_job_changes(self, changes: StateChanges) -> None:
        jobs, self.arrival_count = self.jobs, max(self.arrival_count, changes.arrival_count)
        for job_id in changes.removed_jobs:
            jobs.pop(job_id, None)
        for job_id in changes.archived_jobs:
            self._evict_job(job_id)
        for job in changes.past_jobs:
            self.past_jobs.add_job(job)
        for job in changes.jobs:
            job_id = job.spec.job
            if not job.arrival_index:  # format 1 has only the order of the records
                self.arrival_count += job_id not in jobs
                job.arrival_index = jobs[job_id].arrival_index if job_id in jobs else self.arrival_count
            jobs[job_id] = job
            if job.spec.payload is not None:
                self._track_spec(job)
        for job in changes.updated_jobs:
            job.spec = jobs[job.spec.job].spec
            jobs[job.spec.job] = job

    def _track_spec(self, job: Job) -> bool:
        """Record that the journal has the spec of `job`, which has a payload. Return whether it must be written."""
        spec = job.spec
        if job.end_time is not None:  # its payload is a hash
            self._journalled_specs.pop(spec.job, None)
            return True
        is_new, self._journalled_specs[spec.job] = self._journalled_specs.get(spec.job) is not spec, spec
        return is_new

    def _evict_job(self, job_id: str) -> None:
        # In a replay it is missing if the same entry also removes a later job with its id, since removals come first.
        if (job := self.jobs.pop(job_id, None)) and job.state == "finished" and job.array is None:
            self.past_jobs.add_job(job)

    def _get_header(self) -> tuple[int, str, PoolSwitches, CanaryTrial | None]:
        return self.sequence, self.chain_hash, self.switches, self.canary_trial

    def _apply_transition(self, job: Job, action: LifecycleAction) -> None:
        if job.state == "waiting":
            self.wait_states.pop(job.spec.job, None)
        job.state = TRANSITIONS[job.state][action]
        self._dirty_jobs[job.spec.job] = job

    def _index_attempt(self, job: Job) -> None:
        spec = job.spec
        self.live_jobs[spec.job] = job
        for slot in job.slots:
            self.jobs_by_node.setdefault(slot.node, {})[spec.job] = job
        if job.state == "stopping":
            self.preemptible_jobs[spec.job] = self.stopping_jobs[spec.job] = job
        elif spec.pausable or spec.tier == "bronze":
            self.preemptible_jobs[spec.job] = job

    def _unindex_attempt(self, job: Job) -> None:
        job_id = job.spec.job
        del self.live_jobs[job_id]
        if self.preemptible_jobs.pop(job_id, None):
            self.stopping_jobs.pop(job_id, None)
        for slot in job.slots:
            self.jobs_by_node[slot.node].pop(job_id, None)

    def _put_outcome(self, job_id: str, outcome: JobState) -> None:
        self.outcomes[job_id] = outcome
        self.outcomes.move_to_end(job_id)
        if len(self.outcomes) > MAX_OUTCOMES:
            self.outcomes.popitem(last=False)


def _store_recent(histories: OrderedDict[str, History], key: str, history: History) -> None:
    """Store `history`, and evict the least recently updated one beyond `MAX_DRAW_HISTORIES`."""
    histories[key] = history
    histories.move_to_end(key)
    if len(histories) > MAX_DRAW_HISTORIES:
        histories.popitem(last=False)
