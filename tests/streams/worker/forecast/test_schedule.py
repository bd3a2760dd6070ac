import numpy as np
import pytest

from streams.formats.sample_records import split_by_shard
from streams.worker.forecast.state import ForecastState
from tests.forecasting.load.synthetic_loads import START


def get_forecast_times(sample_seconds, duration_seconds: int) -> list[int]:
    """Return the seconds in [0, `duration_seconds`) at which a node with samples at `sample_seconds` is forecast."""
    state, forecast_times = ForecastState(lambda node: 0), []
    for second in range(duration_seconds):
        if second in sample_seconds:
            add_sample(state, START + second, START + second)
        for nodes in state.get_due_batches(START + second, {0}):
            state.fleet.prepare_input(START + second, nodes)
            state.schedule.record_forecasts(nodes, START + second)
            forecast_times.append(second)
    return forecast_times


def add_sample(state: ForecastState, sample_time: float, now: float) -> None:
    state.add_records(
        0, [record for _, record in split_by_shard(["a"], [sample_time], {"cpu": [0.5]}, lambda node: 0)], now
    )


def test_frequent_samples_give_an_immediate_forecast_and_then_one_per_minute():
    assert get_forecast_times(range(17, 400, 10), 400) == [17, 77, 137, 197, 257, 317, 377]


def test_one_sample_per_minute_triggers_a_forecast_on_each_sample():
    samples = [20, 79, 142, 200, 263]
    assert get_forecast_times(samples, 300) == samples


def test_sparse_samples_give_both_sample_and_timer_forecasts():
    forecast_times = get_forecast_times([0, 300], 400)
    assert 300 in forecast_times
    assert np.diff(forecast_times).max() <= 65


def test_inactive_node_stops_being_forecast_and_is_removed_later():
    assert 1100 < get_forecast_times([0], 2000)[-1] <= 1200
    state = ForecastState(lambda node: 0)
    add_sample(state, START - 10**6, START)  # an old sample that has just arrived
    assert state.remove_inactive_nodes(START - 60, {0}) == []
    state.fleet.prepare_input(START, *state.get_due_batches(START, {0}))
    assert state.remove_inactive_nodes(START + 60, {0}) == ["a"]
    assert state.fleet.nodes == []


def test_far_future_sample_does_not_mask_valid_samples():
    state = ForecastState(lambda node: 0)
    add_sample(state, START + 10**7, START)
    add_sample(state, START, START)
    assert state.fleet.get_last_sample_time("a") == START
    assert state.unsaved_hours[0] == {START // 3600}


def test_backfill_brings_a_forecast_forward_only_after_intake_has_caught_up():
    state = ForecastState(lambda node: 0)
    add_sample(state, START - 600, START)
    assert state.get_due_batches(START, {0}, is_catching_up=True) == [["a"]]
    state.fleet.prepare_input(START, ["a"])
    state.schedule.record_forecasts(["a"], START)
    for minute in range(1, 6):
        add_sample(state, START - 600 + 60 * minute, START)
    assert state.get_due_batches(START + 10, {0}, is_catching_up=True) == []
    assert state.get_due_batches(START + 10, {0}) == [["a"]]
    assert state.get_due_batches(START + 70, {0}, is_catching_up=True) == [["a"]]


@pytest.mark.parametrize("minute_count", [1, 20])
def test_each_sample_of_a_block_reaches_the_series_of_its_node_and_metric(minute_count):
    """With 20 samples of each node, a block stores each node's name once."""
    names, state = ["unused", "a", "b", "c"], ForecastState(lambda node: 0)
    indexes, minutes = np.tile([3, 1, 2], minute_count), np.arange(minute_count).repeat(3)
    values = {"watts": 100.0 * indexes + minutes, "cpu": np.where(indexes == 2, 0.5, np.nan)}
    records = split_by_shard(names, START + 60 * minutes, values, lambda node: node == "a", indexes)
    state.add_records(0, [record for _, record in records], START + 3600)
    history = {
        (node, series.metric): series.values.tolist() for node in names for series in state.fleet.get_series(node)
    }
    watts = {(names[index], "watts"): [100 * index + minute for minute in range(minute_count)] for index in (1, 2, 3)}
    assert history == watts | {("b", "cpu"): [0.5] * minute_count}
