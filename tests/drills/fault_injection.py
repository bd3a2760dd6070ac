"""The `lowtide` command with injectable faults. A file `fault-NAME` in the working directory enables one.

The product has no fault injection hooks, so its functions are patched here by name.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forecasting.load.fleet import FleetForecaster
from policies.scheduler.event_handler import EventHandler
from streams.cli.main import main
from streams.kafka import batches
from streams.runtime.clock import Clock
from streams.worker.forecast import thread
from streams.worker.forecast.agent import ForecastAgent
from streams.worker.intake.forwarder import RecordForwarder
from streams.worker.policy import journal, pools
from streams.worker.policy.journal import ShardJournal
from streams.worker.policy.journal_format import JournalEntry

thread.HANG_TIMEOUT_SECONDS = 5.0


def is_fault_enabled(fault: str) -> bool:
    return Path(f"fault-{fault}").exists()


def crash_at_step(step: str) -> None:
    if is_fault_enabled(step):
        os.kill(os.getpid(), signal.SIGKILL)


def patch_attribute(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that replaces `owner.name` by a wrapper, which receives the original as first argument."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(
        owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)
    )


@patch_attribute(RecordForwarder, "send_records")
async def send_intake_records(original: Any, self: RecordForwarder, outgoing: Any) -> None:
    has_events = any(topic.endswith(".events") for topic, _ in outgoing)
    if has_events:
        crash_at_step("before-intake-send")
        while is_fault_enabled("intake-hangs"):
            await asyncio.sleep(0.1)
    await original(self, outgoing)
    if has_events:
        crash_at_step("before-offset-commit")


@patch_attribute(ShardJournal, "commit_entry")
async def commit_entry(original: Any, self: ShardJournal, entry: JournalEntry) -> Any:
    if entry.decisions:
        crash_at_step("before-journal")
    offset = await original(self, entry)
    if entry.decisions:
        crash_at_step("after-commit")
    return offset


@patch_attribute(ShardJournal, "_write_entry")
async def write_entry(original: Any, self: Any, packed: bytes) -> Any:
    if is_fault_enabled("inside-journal-entry"):
        await batches.send_records(
            self._producer, self._topics.journal, self._shard, [(b"1/2", packed[: len(packed) // 2])]
        )
        crash_at_step("inside-journal-entry")
    return await original(self, packed)


@patch_attribute(ShardJournal, "_publish_outputs")
async def publish_outputs(original: Any, self: ShardJournal, entry: JournalEntry) -> None:
    if entry.decisions:
        crash_at_step("before-publish")
        if is_fault_enabled("freeze-before-publish"):
            Path("fault-freeze-before-publish").unlink()
            os.kill(os.getpid(), signal.SIGSTOP)
    if len(entry.decisions) > 1 and is_fault_enabled("inside-publish"):
        await original(self, JournalEntry(decisions=entry.decisions[:1]))
        crash_at_step("inside-publish")
    await original(self, entry)
    if entry.decisions:
        crash_at_step("before-commit")


snapshot_due: Any = vars(ShardJournal)["is_snapshot_due"].fget
ShardJournal.is_snapshot_due = property(lambda self: is_fault_enabled("before-trim") or snapshot_due(self))  # type: ignore[assignment]


@patch_attribute(ShardJournal, "trim_topics")
async def trim_topics(original: Any, self: ShardJournal, offsets: Any) -> None:
    crash_at_step("before-trim")
    await original(self, offsets)


@patch_attribute(journal, "read_range")
def read_journal(original: Any, *arguments: Any, **keywords: Any) -> Any:
    crash_at_step("inside-recovery")
    return original(*arguments, **keywords)


@patch_attribute(Clock, "now")
def read_clock(original: Any, self: Clock) -> Any:
    return original(self) + 7200 * is_fault_enabled("clock-ahead") - 7200 * is_fault_enabled("clock-behind")


@patch_attribute(FleetForecaster, "observe")
def observe_samples(original: Any, *arguments: Any) -> Any:
    while is_fault_enabled("forecaster-hangs"):
        time.sleep(0.1)
    if is_fault_enabled("forecaster-throws"):
        raise RuntimeError("injected fault")
    return original(*arguments)


@patch_attribute(ForecastAgent, "start_model_tasks")
def start_model_tasks(original: Any, self: ForecastAgent) -> None:
    """Skip model loading: drills start many workers, and need only the fallback forecasts."""


@patch_attribute(pools, "create_planner")
def create_planner(original: Any, *arguments: Any) -> Any:
    planner = original(*arguments)

    @patch_attribute(planner, "plan")
    def plan(plan: Any, now: float) -> Any:
        while is_fault_enabled("planner-hangs"):
            pass
        if is_fault_enabled("planner-throws"):
            raise RuntimeError("injected fault")
        return plan(now)

    return planner


@patch_attribute(EventHandler, "apply_event")
def apply_event(original: Any, self: EventHandler, event: Any) -> Any:
    if getattr(event, "job", "") == "poison":
        raise RuntimeError("injected fault")
    return original(self, event)


if __name__ == "__main__":
    main(prog_name="lowtide")
