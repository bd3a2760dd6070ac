"""Corrections of future-dated grid values, from intake to the replay of the internal grid topic."""

import time

import orjson
import pytest

from policies.contract.events import Grid
from policies.contract.values import DAY, HOUR
from policies.grid.store import GridStore
from policies.settings.policy import PolicySettings
from streams.kafka.serialization import pack_record
from streams.worker.intake.events import GridRouter
from streams.worker.policy.signals import SignalCache
from tests.streams.worker.conftest import FakeKafkaRecord, create_worker_context


def replay_power_limit(records: list[FakeKafkaRecord], start_time: float) -> float:
    signals, store = SignalCache(create_worker_context()), GridStore("default", PolicySettings())
    signals._apply_grid_records(records)
    store.add_events(time.time(), signals.grid.values())
    return store.limits["A"].get_latest_value(start_time + HOUR)[0]


@pytest.mark.parametrize("skew_seconds", [2 * HOUR, 365 * DAY])
@pytest.mark.parametrize("correction_seconds", [DAY, 2 * HOUR], ids=["same interval", "another interval"])
def test_correction_overrides_a_future_dated_value_after_a_restart(
    skew_seconds: float, correction_seconds: float
) -> None:
    context, start_time = create_worker_context(), time.time() // 1 - DAY
    limit = {"region": "A", "start": start_time}
    sent = [
        (start_time, limit | {"time": start_time + skew_seconds, "duration": DAY, "power_limit": 100}),
        (start_time + 60, limit | {"duration": correction_seconds, "power_limit": 5000}),
    ]
    router = GridRouter(context)
    router.route_records(
        [
            FakeKafkaRecord(context.topics.grid, orjson.dumps(body), timestamp=int(timestamp * 1000))
            for timestamp, body in sent
        ]
    )
    stored = router.flush_records()[context.topics.grid_values, 0]
    records = [FakeKafkaRecord("", value, key=key, timestamp=int(time.time() * 1000)) for key, value in stored]
    assert replay_power_limit(records, start_time) == 5000


def test_a_future_time_that_an_earlier_version_stored_can_be_corrected() -> None:
    start_time = time.time() // 1 - DAY
    stored = [
        Grid(time=issue_time, region="A", start=start_time, duration=DAY, power_limit=watts)
        for issue_time, watts in ((start_time + 365 * DAY, 100), (start_time + 60, 5000))
    ]
    records = [
        FakeKafkaRecord("", pack_record(event), key=b"key", timestamp=int((start_time + 60 * index) * 1000))
        for index, event in enumerate(stored)
    ]
    assert replay_power_limit(records, start_time) == 5000
