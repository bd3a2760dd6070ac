"""Unit tests of a shard's scheduling rounds, without a broker."""

import time
from pathlib import Path
from typing import Any

import orjson
import pytest

from policies.contract.parse import parse_event
from policies.contract.values import DAY, HOUR, MINUTE
from streams.kafka.serialization import pack_record
from streams.runtime.clock import Clock
from streams.worker.intake.backlog import UNREAD_EVENTS_MODE
from streams.worker.intake.records import EventOrigin
from streams.worker.policy.journal_format import unpack_entry
from streams.worker.policy.pools import ShardPools
from streams.worker.policy.signals import SignalCache
from streams.worker.policy.watchdog import RoundTimeoutError, limit_cpu_time
from streams.worker.reload import SettingsWatcher
from tests.streams.worker.conftest import create_worker_context

NODE = {"type": "node.up", "node": "n", "cpu": 4, "memory": "8Gi", "running": []}
JOB = {"type": "job.submitted", "job": "a", "cpu": 1}


class ManualWorkerClock(Clock):
    """A manually advanced clock. Its high `speed` disables clock jump detection, unless it is set to 1."""

    speed, time = 1e9, time.time()

    def now(self) -> float:
        return self.time


class ShardHarness:
    def __init__(self) -> None:
        self.context = create_worker_context()
        self.clock = self.context.clock = ManualWorkerClock()
        self.journal: list[bytes] = []
        self.offset = 0
        self.restart()

    def restart(self) -> None:
        self.pools = ShardPools(self.context, SignalCache(self.context))
        for packed in self.journal:
            self.pools.replay_entry(unpack_entry(packed))
        self.pools.start_schedulers()

    def run_round(
        self, *events: dict[str, Any], elapsed_seconds: float = 0, sent_time: float | None = None
    ) -> list[str]:
        self.clock.time += elapsed_seconds
        first_offset, self.offset = 0 if sent_time else self.offset, self.offset + len(events)
        origins = (
            EventOrigin("jobs", 0, first_offset + index, 0, int(1000 * (sent_time or time.time())))
            for index in range(len(events))
        )
        routed: Any = [(parse_event(event, self.clock.time), next(origins)) for event in events]
        self.pools.run_round(routed)
        self.entry = self.pools.take_entry()
        self.journal.append(pack_record(self.entry))
        return [
            decision_type
            for _, value in self.entry.decisions
            if (decision_type := orjson.loads(value or b"")["type"]) != "scale"
        ]


@pytest.mark.parametrize("outage", ["restart", "jump", "backlog"])
def test_heartbeat_timeout_restarts_after_a_worker_outage(outage: str) -> None:
    shard = ShardHarness()
    assert shard.run_round(NODE, JOB) == ["place"]
    shard.clock.time += HOUR
    if outage == "restart":
        shard.restart()
    elif outage == "jump":
        shard.clock.speed = 1
    else:
        shard.context.modes.enter_mode(UNREAD_EVENTS_MODE, "intake is stuck")
    assert shard.run_round() == []
    shard.context.modes.leave_mode(UNREAD_EVENTS_MODE)
    shard.clock.speed = 1e9
    assert shard.run_round(elapsed_seconds=14 * MINUTE) == []
    assert "end" in shard.run_round(elapsed_seconds=2 * MINUTE)


def test_timers_fire_after_the_clock_moves_backwards() -> None:
    shard = ShardHarness()
    shard.run_round(JOB)
    shard.clock.speed = 1
    shard.run_round(elapsed_seconds=-DAY)
    shard.clock.speed = 1e9
    shard.run_round(JOB | {"job": "b", "give_up_after": 60})
    assert shard.run_round(elapsed_seconds=61) == ["reject"]


def test_redelivered_input_is_ignored_after_its_job_ids_expire() -> None:
    shard, node = ShardHarness(), NODE | {"running": None}
    events = (node, JOB, {"type": "job.cancelled", "job": "a"})
    old_time = time.time() - 10 * DAY
    shard.run_round(*events, sent_time=old_time)
    shard.run_round(elapsed_seconds=8 * DAY)
    shard.restart()
    assert shard.run_round(*events[:2], sent_time=old_time) == []
    assert shard.run_round(*events[:2]) == ["place"]


def test_redelivered_node_events_stop_no_jobs() -> None:
    shard, sent_time = ShardHarness(), time.time()
    reboot = [{"type": "node.down", "node": "n", "time": shard.clock.time}, NODE | {"time": shard.clock.time}]
    shard.run_round(*reboot, sent_time=sent_time)
    assert shard.run_round(JOB) == ["place"]
    shard.restart()
    assert shard.run_round(*reboot, sent_time=sent_time) == []


def test_a_snapshot_restores_the_same_state_as_the_entries() -> None:
    shard = ShardHarness()
    assert shard.run_round(NODE, JOB, NODE | {"pool": "other"}) == ["place"]
    assert shard.run_round(JOB | {"job": "b", "cpu": 4}) == ["defer"]
    snapshot = shard.pools.build_snapshot()
    snapshot.is_snapshot = True
    shard.journal = [pack_record(snapshot)]
    shard.restart()
    assert shard.run_round(JOB) == []
    assert shard.run_round({"type": "job.finished", "job": "a"}) == ["end", "place"]
    first_id = orjson.loads(shard.entry.decisions[0][1] or b"")["id"]
    assert int(first_id.removeprefix("default-")) > snapshot.changes["default"].sequence


def test_conflicting_submit_is_rejected_with_its_offset() -> None:
    shard = ShardHarness()
    shard.run_round(NODE, JOB, JOB | {"cpu": 2})
    ((_, rejection),) = shard.entry.rejected
    assert orjson.loads(rejection or b"")["offset"] == 2


def test_cpu_time_limit_interrupts_an_infinite_loop() -> None:
    def loop_forever() -> None:
        while True:
            try:
                sum(range(1000))
            except Exception:
                continue

    with pytest.raises(RoundTimeoutError), limit_cpu_time(0.05):
        loop_forever()


def test_valid_settings_file_is_reloaded_and_an_invalid_one_is_ignored(tmp_path: Path) -> None:
    file, shard = tmp_path / "lowtide.toml", ShardHarness()
    file.write_text("")
    watcher, kafka = SettingsWatcher(file, {}), shard.context.settings.kafka
    shard.run_round(NODE)

    def write_settings(text: str) -> None:
        file.write_text(text)
        for _ in range(2):
            watcher.reload_if_changed(shard.context)

    write_settings("[kafka]\nprefix = 'other.'\n[queues.default.limit]\ncpu = 2")
    assert shard.run_round(JOB | {"cpu": 3}) == ["reject"]
    assert shard.context.settings.kafka == kafka
    write_settings("[queues.default.limit]\ncpus = 9")
    assert "did you mean `cpu`" in shard.context.modes.causes["settings"]
    assert shard.run_round(JOB | {"job": "b", "cpu": 3}) == ["reject"]
    write_settings("")
    assert shard.run_round(JOB | {"job": "c", "cpu": 3}) == ["place"]
    assert not shard.context.modes.causes
