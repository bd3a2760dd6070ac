"""One shard's schedulers. A round adds its results to the next journal entry, with no I/O and bounded work."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection

import msgspec

from policies.accounting.power_model import PowerReading
from policies.contract.decisions import AnyDecision, JobDecision, Rollback, Throttle
from policies.contract.events import Grid, NodeUp, PoolEvent
from policies.contract.values import format_duration
from policies.placement.load_forecast_summary import LoadForecastSummary
from policies.scheduler.cycle import RoundResult, Scheduler
from policies.scheduler.planner_guard import start_canary
from policies.scheduler.work_budget import ROUND_WORK_LIMIT
from policies.state.pool import PoolState
from streams.formats.audit.hash_chain import HashChainEncoder
from streams.runtime.supervision import DegradedModes, log, log_failure
from streams.worker.context import WorkerContext
from streams.worker.decision_metrics import record_decision_metrics
from streams.worker.intake.backlog import UNREAD_EVENTS_MODE
from streams.worker.intake.events import RoutedEvent
from streams.worker.intake.records import EventOrigin, build_rejection_record
from streams.worker.planner_factory import create_planner
from streams.worker.policy.event_backlog import BacklogChange, EventBacklog
from streams.worker.policy.input_offsets import InputOffsets
from streams.worker.policy.journal_format import JournalEntry
from streams.worker.policy.power_limits import JournalledPowerLimits
from streams.worker.policy.signals import SignalCache
from streams.worker.restore import resume_after_restore

MAX_POOLS_PER_SHARD = 250
CLOCK_JUMP_THRESHOLD_SECONDS = 30.0
MAX_EVENTS_PER_CYCLE = 5_000  # so that a burst's first jobs are placed before its last events are applied
MAX_ISOLATED_EVENTS = 200  # per round with `isolate_events`
SHARD_WORK_LIMIT = ROUND_WORK_LIMIT // 4  # a commit in flight advances only between rounds
MIN_WORK_LIMIT = 50  # per pool and round, regardless of the number of busy pools
PLANNER_SETTING_KEYS = ("policy", "policy_file", "canary")
_encode = msgspec.json.Encoder().encode


def build_preview_scheduler(context: WorkerContext, signals: SignalCache, state: PoolState) -> Scheduler:
    """Return a scheduler with the current grid values, for a dry run in a pool that does not exist yet."""
    scheduler = _create_scheduler(context, state)
    scheduler.observe_grid(context.clock.now(), signals.grid.values())
    return scheduler


def _create_scheduler(context: WorkerContext, state: PoolState) -> Scheduler:
    now, settings = context.clock.now(), context.settings
    planner = create_planner(state, settings)
    return Scheduler(state, settings, planner, now, start_canary(state, settings, planner, create_planner, now))


class ShardPools:
    is_shadow = False

    def __init__(self, context: WorkerContext, signals: SignalCache) -> None:
        self.context, self.signals = context, signals
        self.schedulers: dict[str, Scheduler] = {}
        self.next_offset = 0
        self.harvested: list[tuple[str, float, float]] = []  # sent to the forecaster after the commit
        self.failed_origin: EventOrigin | None = None  # the isolated event that raised an exception
        self._states: dict[str, PoolState] = {}
        self._prebuilt_schedulers: dict[str, Scheduler] = {}
        self._backlogs = defaultdict[str, EventBacklog](EventBacklog)
        self._power_limits = JournalledPowerLimits()
        self._logged_errors: dict[tuple[str, str], Exception] = {}
        self._entry = JournalEntry()
        self._work_limit = SHARD_WORK_LIMIT
        self._isolate_events = False
        self._poison_origins: Collection[EventOrigin] = ()
        self._input_offsets = InputOffsets()
        self._modes: dict[str, DegradedModes] = {}
        self._settings = context.settings
        self._hash_chain = self._create_hash_chain()
        self._last_round_times = (context.clock.now(), time.monotonic())

    def replay_entry(self, entry: JournalEntry) -> None:
        if entry.is_snapshot:
            self._states, self._power_limits.by_pool = {}, {}
            self._backlogs.clear()
        for pool, changes in entry.changes.items():
            self.get_replayed_state(pool).apply_changes(changes)
        for pool, change in entry.backlogs.items():
            self.get_replayed_state(pool)
            self._backlogs[pool].apply_change(change)
        self._power_limits.by_pool |= entry.power_limits
        self._input_offsets.positions |= entry.input_positions
        self.next_offset = entry.next_offset

    def get_replayed_state(self, pool: str) -> PoolState:
        """Return the store of `pool` during recovery. It is created if it is missing."""
        return self._states.get(pool) or self._states.setdefault(pool, PoolState(pool))

    async def prebuild_schedulers(self) -> None:
        """Build the replayed pools' indexes in a thread, since that takes seconds for a large pool."""
        for state in self._states.values():
            self._prebuilt_schedulers[state.name] = await asyncio.to_thread(_create_scheduler, self.context, state)

    def start_schedulers(self) -> None:
        self._settings = self.context.settings
        self._prebuilt_schedulers = {
            pool: scheduler
            for pool, scheduler in self._prebuilt_schedulers.items()
            if scheduler.settings is self._settings
        }
        for state in self._states.values():
            self._add_scheduler(state)
        self.signals.listeners.add(self)

    def close(self) -> None:
        self.signals.listeners.discard(self)
        for modes in self._modes.values():
            modes.clear_modes()

    def build_snapshot(self) -> JournalEntry:
        changes = {pool: scheduler.state.build_snapshot() for pool, scheduler in self.schedulers.items()}
        entry = JournalEntry(
            next_offset=self.next_offset, changes=changes, input_positions=self._input_offsets.positions
        )
        entry.backlogs = {pool: BacklogChange(0, list(backlog.events)) for pool, backlog in self._backlogs.items()}
        entry.power_limits = self._power_limits.by_pool
        return entry

    @property
    def backlog_size(self) -> int:
        return sum(len(backlog.events) for backlog in self._backlogs.values())

    @property
    def has_pending_work(self) -> bool:
        return any(map(self._is_busy, self.schedulers))

    def get_event_counts(self, pool: str) -> tuple[int, int]:
        """Return the numbers of events of `pool` that have been read and applied since recovery."""
        backlog = self._backlogs.get(pool) or EventBacklog()
        return backlog.removed_total + len(backlog.events), backlog.removed_total

    def observe_grid(self, events: list[Grid]) -> None:
        for scheduler in self.schedulers.values():
            scheduler.queue_grid(self.context.clock.now(), events)

    def observe_load(self, summaries: list[LoadForecastSummary]) -> None:
        for scheduler in self.schedulers.values():
            if pool_summaries := [summary for summary in summaries if summary.node in scheduler.state.nodes]:
                scheduler.observe_load(self.context.clock.now(), pool_summaries)

    def observe_power(self, readings: list[PowerReading]) -> None:
        for scheduler in self.schedulers.values():
            for reading in readings:
                if reading[0] in scheduler.state.nodes:
                    scheduler.accounting.observe_watts(*reading)

    def get_next_wake_time(self) -> float | None:
        return min(filter(None, (scheduler.get_next_wake() for scheduler in self.schedulers.values())), default=None)

    def run_round(
        self,
        routed_events: list[RoutedEvent],
        isolate_events: bool = False,
        poison_origins: Collection[EventOrigin] = (),
    ) -> None:
        """Run one round of every pool on `routed_events`.

        SHARD_WORK_LIMIT is divided equally among the busy pools.

        With `isolate_events`, events are applied one at a time, so that an exception identifies its event in
        `failed_origin`, and events whose origin is in `poison_origins` are rejected.
        """
        now, entry = self._begin_round(), self._entry
        events_by_pool = self._group_events_by_pool(routed_events, entry, now)
        busy_count = sum(bool(events) or self._is_busy(pool) for pool, events in events_by_pool.items())
        self._work_limit = max(SHARD_WORK_LIMIT // max(busy_count, 1), MIN_WORK_LIMIT)
        self._isolate_events, self._poison_origins = isolate_events, poison_origins
        for pool, events in events_by_pool.items():
            scheduler = self.schedulers[pool]
            self._run_pool_round(scheduler, now, events, entry)
            self._log_errors(scheduler)
            self._modes[pool].replace_modes(scheduler.modes)

    def take_entry(self) -> JournalEntry:
        """Return the entry for the rounds since the last call. It aliases live records: encode it before a round."""
        entry, self._entry, now = self._entry, JournalEntry(), self._last_round_times[0]
        entry.next_offset, entry.input_positions = self.next_offset, self._input_offsets.take_changes()
        for pool, scheduler in self.schedulers.items():
            if changes := scheduler.state.take_changes():
                entry.changes[pool] = changes
            if change := self._backlogs[pool].take_change():
                entry.backlogs[pool] = change
            store = scheduler.accounting.store  # mid-cycle, it may hold only part of the grid topic
            if not scheduler.is_mid_cycle and (limits := self._power_limits.take_change(pool, store, now)) is not None:
                entry.power_limits[pool] = limits
        return entry

    def _is_busy(self, pool: str) -> bool:
        return bool(self._backlogs[pool].events) or self.schedulers[pool].has_pending_work

    def _log_errors(self, scheduler: Scheduler) -> None:
        pool = scheduler.state.name
        for component, error in scheduler.get_errors():
            if error is not self._logged_errors.get((pool, component)):
                self._logged_errors[pool, component] = error
                log_failure(f"Pool {pool}: the {component} failed.", error, pool=pool, part=component)

    def _begin_round(self) -> float:
        clock, (previous_time, previous_monotonic_time) = self.context.clock, self._last_round_times
        now, monotonic_time = self._last_round_times = clock.now(), time.monotonic()
        jump_seconds = (now - previous_time) / clock.speed - (monotonic_time - previous_monotonic_time)
        if (
            was_suspended := monotonic_time - previous_monotonic_time > CLOCK_JUMP_THRESHOLD_SECONDS
            or abs(jump_seconds) > CLOCK_JUMP_THRESHOLD_SECONDS
        ):
            log.warning("The clock jumped, or this worker was suspended. Heartbeat timers are reset.")
        settings = self.context.settings
        is_new_policy = any(getattr(settings, key) != getattr(self._settings, key) for key in PLANNER_SETTING_KEYS)
        for scheduler in list(self.schedulers.values()):
            # A scheduler's time is monotonic and its policy is fixed, so either change needs a new scheduler.
            if jump_seconds < -CLOCK_JUMP_THRESHOLD_SECONDS or is_new_policy:
                self._add_scheduler(scheduler.state)
            elif settings is not self._settings:
                scheduler.apply_settings(settings)
            elif was_suspended or UNREAD_EVENTS_MODE in self.context.modes.causes:
                scheduler.reset_heartbeat_timers(now)
        self._settings = settings
        if self._hash_chain.settings is not settings or self._hash_chain.model != self.context.model_version:
            self._hash_chain = self._create_hash_chain()
        return now

    def _create_hash_chain(self) -> HashChainEncoder:
        settings = self.context.settings
        return HashChainEncoder(settings, settings.audit.secret, self.context.model_version, self.is_shadow)

    def _group_events_by_pool(
        self, routed_events: list[RoutedEvent], entry: JournalEntry, now: float
    ) -> dict[str, list[RoutedEvent]]:
        events_by_pool: dict[str, list[RoutedEvent]] = {pool: [] for pool in self.schedulers}
        for event, origin in self._input_offsets.filter_duplicates(routed_events):
            if event.pool in events_by_pool:
                events_by_pool[event.pool].append((event, origin))
            elif event.pool != "default" and self._count_active_pools(events_by_pool) >= MAX_POOLS_PER_SHARD:
                self._reject_event(entry, event, origin, f"a shard holds at most {MAX_POOLS_PER_SHARD} pools", now)
            else:
                self._add_scheduler(PoolState(event.pool))
                events_by_pool[event.pool] = [(event, origin)]
        return events_by_pool

    def _count_active_pools(self, events_by_pool: dict[str, list[RoutedEvent]]) -> int:
        """Return the number of non-empty pools. An empty pool is retained, so that its decision ids never repeat."""
        states = (scheduler.state for scheduler in self.schedulers.values())
        return sum(
            bool(
                state.jobs
                or state.digest.has_retained_jobs
                or state.nodes
                or state.early_events
                or events_by_pool[state.name]
                or self._is_busy(state.name)
            )
            for state in states
        )

    def _run_pool_round(
        self, scheduler: Scheduler, now: float, events: list[RoutedEvent], entry: JournalEntry
    ) -> list[AnyDecision]:
        """Append `events` to the pool's backlog, run one round of `scheduler`, and return its decisions."""
        backlog = self._backlogs[scheduler.state.name]
        backlog.events.extend(events)
        if not self._isolate_events:
            batch = [] if scheduler.is_mid_cycle else backlog.peek_events(MAX_EVENTS_PER_CYCLE)
            return self._run_scheduler(scheduler, now, batch, entry)
        decisions = self._run_scheduler(scheduler, now, [], entry)
        for event, origin in backlog.peek_events(MAX_ISOLATED_EVENTS):
            if scheduler.is_mid_cycle or len(decisions) > MAX_ISOLATED_EVENTS:
                break
            if origin in self._poison_origins:
                self._reject_event(entry, event, origin, "the scheduler fails on this event: see the worker's log", now)
                backlog.remove_events(1)
            else:
                self.failed_origin = origin
                decisions += self._run_scheduler(scheduler, now, [(event, origin)], entry)
                self.failed_origin = None
        return decisions

    def _run_scheduler(
        self, scheduler: Scheduler, now: float, events: list[RoutedEvent], entry: JournalEntry
    ) -> list[AnyDecision]:
        """Run `scheduler` on `events`: a prefix of the backlog, or empty if the scheduler has pending events."""
        backlog, known_summaries = self._backlogs[scheduler.state.name], self.signals.load_summaries
        pending_count = scheduler.pending_event_count + len(events)
        start_time = time.thread_time()
        result = scheduler.run_round(now, [event for event, _ in events], self._work_limit)
        if (cpu_seconds := time.thread_time() - start_time) > self._settings.worker.slow_round:
            scheduler.report_planner_failure(now, f"a round took {format_duration(cpu_seconds)}")
        applied = backlog.peek_events(pending_count - scheduler.pending_event_count)
        backlog.remove_events(len(applied))
        observed_nodes = scheduler.headroom.margins.summaries
        new_nodes = [event.node for event, _ in applied if type(event) is NodeUp and event.node not in observed_nodes]
        if summaries := [known_summaries[node] for node in new_nodes if node in known_summaries]:
            scheduler.observe_load(now, summaries)
        self._record_result(scheduler, now, result, applied, entry)
        return result.decisions

    def _record_result(
        self, scheduler: Scheduler, now: float, result: RoundResult, applied: list[RoutedEvent], entry: JournalEntry
    ) -> None:
        encoded_decisions = self._hash_chain.encode_decisions(scheduler.state, result.decisions)
        entry.decisions += zip(map(_get_record_key, result.decisions), encoded_decisions, strict=True)
        self.harvested += [(node, now, share) for node, share in result.bronze_cpu_shares.items()]
        if result.refused_events:
            origins = {id(event): origin for event, origin in applied}
            for event, reason in result.refused_events:
                self._reject_event(entry, event, origins.get(id(event), EventOrigin("", -1, -1, 0, 0)), reason, now)
        record_decision_metrics(scheduler, result.decisions, self.is_shadow)

    def _reject_event(
        self, entry: JournalEntry, event: PoolEvent, origin: EventOrigin, reason: str, now: float
    ) -> None:
        entry.rejected.append(build_rejection_record(origin, _encode(event), reason, now))

    def _add_scheduler(self, state: PoolState) -> None:
        scheduler = self._prebuilt_schedulers.pop(state.name, None) or _create_scheduler(self.context, state)
        now = self.context.clock.now()
        if not self.signals.grid_loaded.is_set():
            scheduler.observe_grid(now, self._power_limits.build_events(state.name))
        scheduler.queue_grid(now, list(self.signals.grid.values()))
        summaries = self.signals.load_summaries
        scheduler.observe_load(now, [summaries[node] for node in state.nodes if node in summaries])
        if self.context.restore_time is not None:
            resume_after_restore(scheduler, self.context.restore_time, now)
        self.schedulers[state.name] = scheduler
        self._modes.setdefault(state.name, DegradedModes(state.name))


def _get_record_key(decision: AnyDecision) -> bytes:
    if isinstance(decision, JobDecision):
        return decision.job.encode()
    if isinstance(decision, Rollback):
        return decision.canary.encode()
    return (decision.node if isinstance(decision, Throttle) else decision.region).encode()
