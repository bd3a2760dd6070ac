import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forecasting.errors import ForecastError
from forecasting.load import history as limits
from forecasting.load.fleet import FleetForecaster
from tests.forecasting.load.synthetic_loads import START, generate_noisy_load, send_samples


def get_values(fleet: FleetForecaster, node: str = "a", metric: str = "cpu") -> np.ndarray:
    return fleet.history.get_series(node, metric).values


def test_samples_in_one_minute_are_averaged_and_gaps_stay_gaps():
    fleet = FleetForecaster()
    fleet.observe("cpu", ["a"] * 5, START + np.array([0, 30, 60, 120, 240]), np.array([0.2, 0.4, 0.5, 0.6, 0.7]))
    np.testing.assert_allclose(get_values(fleet), [0.3, 0.5, 0.6, np.nan, 0.7], rtol=1e-6)


@given(st.lists(st.integers(0, 119), max_size=200), st.randoms())
def test_sample_order_and_duplicates_do_not_affect_bins(repeats, random):
    times, values = START + 10.0 * np.arange(120), generate_noisy_load(120)
    order = [*range(120), *repeats]
    random.shuffle(order)
    fleet = FleetForecaster()
    fleet.observe("cpu", ["a"] * len(order), times[order], values[order])
    np.testing.assert_allclose(get_values(fleet), values.reshape(20, 6).mean(1), rtol=1e-5)
    assert (fleet.history.seen[0], fleet.history.last[0]) == (times[-1], values[-1])


def test_jitter_around_a_minute_boundary_keeps_one_sample_in_each_step():
    fleet, values = FleetForecaster(), generate_noisy_load(100)
    jitter = np.random.default_rng(0).uniform(-2, 2, 100)
    fleet.observe("cpu", ["a"] * 100, START + 300 * np.arange(100) + jitter, values)
    windows = fleet.history.build_windows(np.array([0]))
    assert windows.step_seconds[0] == 300
    np.testing.assert_array_equal(windows.get_context(0, 1000), values)


def test_invalid_samples_are_counted_and_create_no_series():
    fleet = FleetForecaster()
    fleet.observe("cpu", ["a", "b", "c"], np.array([START, np.nan, START]), np.array([np.inf, 0.5, 1e35]))
    assert (fleet.nodes, fleet.history.refused_samples) == ([], 3)


def test_a_long_history_wraps_around_and_keeps_the_newest():
    fleet, values = FleetForecaster(), generate_noisy_load(25_000)
    send_samples(fleet, "a", values)
    np.testing.assert_array_equal(get_values(fleet), values[-limits.MAX_RETENTION_MINUTES :])


def test_growing_fleet_reduces_retention_and_then_rejects_new_series(monkeypatch):
    monkeypatch.setattr(limits, "BUDGET_BYTES", 32 * 4 * 3000)
    monkeypatch.setattr(limits, "MAX_SERIES", 100)
    fleet, values = FleetForecaster(), generate_noisy_load(4000)
    send_samples(fleet, "a", values)
    fleet.observe("cpu", [f"n{index}" for index in range(150)], np.full(150, START), np.zeros(150))
    np.testing.assert_array_equal(get_values(fleet), values[-limits.MIN_RETENTION_MINUTES :])
    assert (len(fleet.nodes), fleet.history.refused_samples) == (100, 51)


def test_row_of_a_removed_node_is_cleared_before_reuse():
    fleet = FleetForecaster()
    send_samples(fleet, "a", generate_noisy_load(50))
    fleet.remove_nodes(["a"])
    send_samples(fleet, "b", [0.9], start=START + 600)
    assert fleet.nodes == ["b"]
    np.testing.assert_array_equal(get_values(fleet, "b"), np.float32([0.9]))


def test_harvested_load_is_subtracted_from_subsequent_base_samples():
    fleet = FleetForecaster()
    send_samples(fleet, "a", [0.2, 0.3])
    fleet.set_harvested("a", START + 120, 0.5)
    fleet.set_harvested("a", START + 180, 0.0)
    send_samples(fleet, "a", [0.25, 0.8, 0.35], start=START + 120)
    np.testing.assert_allclose(get_values(fleet, metric="cpu_base"), [0.2, 0.3, 0.25, 0.3, 0.35], rtol=1e-6)


def test_partial_dumps_merge_and_sample_replay_is_idempotent():
    fleet, values = FleetForecaster(), generate_noisy_load(600)
    send_samples(fleet, "a", values, step=10)
    fleet.set_harvested("a", START + 6000, 0.1)
    restored = FleetForecaster()
    for state in (fleet.dump_state(since=START + 3600), fleet.dump_state(until=START + 3600)):
        assert restored.load_state(state) == ["a"]
    send_samples(restored, "a", values, step=10)
    np.testing.assert_array_equal(get_values(restored), get_values(fleet))
    assert restored.harvested_load.shares == fleet.harvested_load.shares


def test_corrupt_or_unsupported_state_is_rejected():
    fleet = FleetForecaster()
    send_samples(fleet, "a", generate_noisy_load(50))
    with pytest.raises(ForecastError, match="damaged"):
        FleetForecaster().load_state(fleet.dump_state()[:-20])
    with pytest.raises(ForecastError, match="format"):
        FleetForecaster().load_state(b"lowtide-history-9\n")
