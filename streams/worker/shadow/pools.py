"""A shadow's schedulers, each paired with a simulated executor."""

from policies.contract.decisions import AnyDecision
from policies.evaluation.shadow.executor import ShadowExecutor
from policies.evaluation.shadow.observed_outcomes import ObservedOutcome
from policies.scheduler.cycle import Scheduler
from policies.state.pool import PoolState
from streams.worker.context import WorkerContext
from streams.worker.intake.events import RoutedEvent
from streams.worker.intake.records import EventOrigin
from streams.worker.policy.journal_format import JournalEntry
from streams.worker.policy.pools import ShardPools
from streams.worker.policy.signals import SignalCache

SIMULATED_ORIGIN = EventOrigin("", -1, -1, 0, 0)


class ShadowPools(ShardPools):
    is_shadow = True

    def __init__(self, context: WorkerContext, signals: SignalCache) -> None:
        super().__init__(context, signals)
        self._observed_outcomes: dict[str, dict[str, ObservedOutcome]] = {}
        self._executors: dict[str, ShadowExecutor] = {}

    def replay_entry(self, entry: JournalEntry) -> None:
        super().replay_entry(entry)
        if entry.is_snapshot:
            self._observed_outcomes = {}
        for pool, changes in entry.observed_outcomes.items():
            outcomes = self._observed_outcomes.setdefault(pool, {})
            for job, outcome in changes.items():
                if outcome is None:
                    outcomes.pop(job, None)
                else:
                    outcomes[job] = outcome

    def build_snapshot(self) -> JournalEntry:
        entry = super().build_snapshot()
        entry.observed_outcomes = {pool: dict(outcomes) for pool, outcomes in self._observed_outcomes.items()}
        return entry

    def get_next_wake_time(self) -> float | None:
        wake_times = [
            super().get_next_wake_time(),
            *(executor.get_next_wake_time() for executor in self._executors.values()),
        ]
        return min((wake_time for wake_time in wake_times if wake_time is not None), default=None)

    def _run_pool_round(
        self, scheduler: Scheduler, now: float, events: list[RoutedEvent], entry: JournalEntry
    ) -> list[AnyDecision]:
        pool = scheduler.state.name
        executor = self._executors[pool]
        shadow_events = [(event, SIMULATED_ORIGIN) for event in executor.pop_due_events(now)]
        shadow_events += [
            (translated, origin)
            for event, origin in events
            if (translated := executor.translate_event(now, event, origin.timestamp / 1000))
        ]
        decisions = super()._run_pool_round(scheduler, now, shadow_events, entry)
        executor.apply_decisions(now, decisions)
        self.harvested.clear()  # live load samples do not include the shadow's bronze jobs
        if changes := executor.pop_changes():
            entry.observed_outcomes.setdefault(pool, {}).update(changes)
        return decisions

    def _add_scheduler(self, state: PoolState) -> None:
        super()._add_scheduler(state)
        self._executors[state.name] = ShadowExecutor(state, self._observed_outcomes.setdefault(state.name, {}))
