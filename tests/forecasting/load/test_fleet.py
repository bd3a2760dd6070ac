import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forecasting.load.calibration import PeakCalibration
from forecasting.load.dimensions import LoadPrediction
from forecasting.load.fleet import FleetForecaster, build_forecast_documents, summarize_cpu_forecasts
from forecasting.load.model import Model
from tests.forecasting.load.synthetic_loads import START, generate_hourly_job_load, generate_noisy_load, send_samples


def forecast_by_node(fleet: FleetForecaster, now: float) -> dict[str, dict]:
    return {document["node"]: document for document in build_forecast_documents(fleet.forecast(now))}


def replay_samples(fleet: FleetForecaster, values: np.ndarray, step: float = 300, start: float = START) -> float:
    for index, value in enumerate(values):
        fleet.forecast(now := send_samples(fleet, "a", [value], start=start + index * step))
    return now


def test_constant_and_single_sample_series_do_not_affect_other_series():
    control, mixed = FleetForecaster(), FleetForecaster()
    nodes, loads = (
        [f"n{index}" for index in range(297)],
        np.stack([generate_noisy_load(70, seed) for seed in range(297)]),
    )
    for minute in range(70):
        now = START + 60 * minute
        mixed.observe("cpu", ["zero", "seven"], np.full(2, now), np.array([0, 0.07]))
        for fleet in (control, mixed):
            fleet.observe("cpu", nodes, np.full(297, now), loads[:, minute])
            if minute in (20, 40, 60):
                fleet.forecast(now)
    send_samples(mixed, "single", [0.5], start=now)
    expected, actual = forecast_by_node(control, now), forecast_by_node(mixed, now)
    assert actual["zero"]["cpu"]["p50"] == pytest.approx([0] * 15, abs=0.002)
    assert actual["seven"]["cpu"]["p50"] == pytest.approx([0.07] * 15, abs=0.002)
    assert actual["single"]["model"] == "last-value"
    assert actual["single"]["cpu"]["p50"][0] == 0.5 < actual["single"]["cpu"]["peak"]
    for node in nodes:
        assert actual[node]["model"] == "hybrid"
        np.testing.assert_allclose(actual[node]["cpu"]["p50"], expected[node]["cpu"]["p50"], atol=1.1e-4)
        assert actual[node]["cpu"]["peak"] == pytest.approx(expected[node]["cpu"]["peak"], abs=1.1e-4)
    assert mixed.get_accuracy()["cpu"]["windows"] > 0
    for report in (mixed.get_accuracy(), mixed.get_accuracy(["single"]), mixed.get_accuracy(["zero"])):
        assert "nan" not in repr(report)


def test_new_node_uses_last_value_then_smoothing_then_the_network():
    fleet, models = FleetForecaster(), []
    for minute, value in enumerate(generate_noisy_load(8)):
        models.append(
            forecast_by_node(fleet, send_samples(fleet, "a", [value], start=START + 60 * minute))["a"]["model"]
        )
    assert models == ["last-value"] * 2 + ["ses"] * 5 + ["hybrid"]


def test_fallback_serves_until_warm_up():
    fleet = FleetForecaster(lazy=True)
    now = send_samples(fleet, "a", generate_noisy_load(100))
    assert forecast_by_node(fleet, now)["a"]["model"] == "last-value"
    fleet.warm_up()
    assert forecast_by_node(fleet, now)["a"]["model"] == "hybrid"


def test_network_predicts_the_minutes_of_an_hourly_job():
    fleet = FleetForecaster()
    cpu = forecast_by_node(fleet, send_samples(fleet, "a", generate_hourly_job_load(600)))["a"]["cpu"]
    assert np.flatnonzero(cpu["p50"] > 0.5).tolist() == [5, 6, 7]
    assert cpu["peak"] > 0.7


def test_paths_start_after_now_when_the_newest_sample_is_older():
    fleet = FleetForecaster()
    cpu = forecast_by_node(fleet, send_samples(fleet, "a", generate_hourly_job_load(600)) + 120)["a"]["cpu"]
    assert np.flatnonzero(cpu["p50"] > 0.5).tolist() == [3, 4, 5]


@given(
    st.lists(st.floats(0, 1), min_size=1, max_size=120),
    st.sampled_from([10, 57, 60, 90, 300, 3600]),
    st.sampled_from([("cpu", 1), ("mem", 1e15), ("tiny", 1e-9), ("offset", -50)]),
)
def test_quantiles_are_ordered_finite_and_within_range(values, step, kind):
    (metric, unit), fleet = kind, FleetForecaster()
    forecast = fleet.forecast(send_samples(fleet, "a", np.array(values) * unit, step, metric)).metrics[metric]
    stacked = np.stack([forecast.p10[0], forecast.p50[0], forecast.p90[0], np.full(15, forecast.peak[0])])
    assert np.isfinite(stacked).all()
    assert (np.diff(stacked, axis=0) >= 0).all()
    assert unit < 0 or stacked.min() >= 0
    assert metric != "cpu" or stacked.max() <= 1


def test_node_with_200_metrics_keeps_its_envelope_fields():
    fleet = FleetForecaster()
    for index, metric in enumerate(["model", *(f"m{index}" for index in range(200))]):
        now = send_samples(fleet, "a", generate_noisy_load(30, index) * (index + 1), metric=metric)
    document = orjson.loads(orjson.dumps(forecast_by_node(fleet, now)["a"], option=orjson.OPT_SERIALIZE_NUMPY))
    assert document["model"] == "hybrid"
    assert document["m199"]["p50"] == pytest.approx([0.4 * 201] * 15, rel=0.1)


def test_cpu_summary_excludes_harvested_load():
    fleet = FleetForecaster()
    now = send_samples(fleet, "a", generate_noisy_load(50), 300)
    fleet.set_harvested("a", now, 0.3)
    now = send_samples(fleet, "a", [0.71], start=now + 300)
    [(node, issued, seen, last, p50, p90, peak, model)] = summarize_cpu_forecasts(fleet.forecast(now + 5))
    assert (node, issued, seen, model) == ("a", now + 5, now, "hybrid")
    assert last == pytest.approx(0.41)
    assert 0.35 < p50 < p90 < peak < 0.7


class BiasedModel:
    """The shipped model with `offset` added to its predictions."""

    def __init__(self, offset: float) -> None:
        self.offset = offset

    def warm_up(self) -> None: ...

    def predict(self, windows) -> LoadPrediction:
        return LoadPrediction(*(part + self.offset for part in Model.load().predict(windows)))


def test_baseline_serves_when_its_error_is_lower():
    fleet = FleetForecaster(BiasedModel(0.1))
    cpu = forecast_by_node(fleet, replay_samples(fleet, generate_noisy_load(70)))["a"]["cpu"]
    assert cpu["model"] == "ses"
    assert cpu["p50"] == pytest.approx([0.4] * 15, abs=0.03)
    errors = fleet.get_accuracy(["a"])["cpu"]["mae"]
    assert errors["ses"] < errors["last-value"] < errors["hybrid"] == pytest.approx(0.1, abs=0.02)


def test_a_forecast_that_is_not_finite_is_never_served():
    fleet = FleetForecaster(BiasedModel(np.nan))
    cpu = forecast_by_node(fleet, send_samples(fleet, "a", generate_noisy_load(50)))["a"]["cpu"]
    assert cpu["model"] == "ses"
    assert np.isfinite(cpu["p50"]).all()


def test_outlier_sets_anomalous_and_sustained_error_sets_drifting():
    fleet = FleetForecaster()
    now = replay_samples(fleet, generate_noisy_load(150))
    assert "flags" not in forecast_by_node(fleet, now)["a"]["cpu"]
    now = replay_samples(fleet, np.array([0.99]), start=now + 300)
    assert forecast_by_node(fleet, now)["a"]["cpu"]["flags"] == ["anomalous"]
    now = replay_samples(fleet, np.random.default_rng(0).random(15), start=now + 300)
    assert "drifting" in forecast_by_node(fleet, now)["a"]["cpu"]["flags"]


@pytest.mark.parametrize("true_margin", [0.5, 3.0])
def test_calibration_converges_to_one_percent_peak_exceedance(true_margin):
    rng, calibration, shares = np.random.default_rng(0), PeakCalibration(), []
    for window in range(400):
        calibration.update_margin(START + 900 * window)
        peaks = calibration.calibrate_peak(np.zeros(200, np.float32), np.full(200, 2.326, np.float32))
        exceeded = true_margin * rng.standard_normal(200) > peaks
        calibration.record_outcomes(200, exceeded.sum())
        shares.append(exceeded.mean())
    assert np.mean(shares[100:]) == pytest.approx(0.01, abs=0.002)


def test_dump_and_load_preserve_scores_and_calibration():
    fleet, restored = FleetForecaster(), FleetForecaster()
    now = replay_samples(fleet, generate_noisy_load(30))
    restored.load_state(fleet.dump_state())
    assert restored.get_accuracy() == fleet.get_accuracy()
    assert summarize_cpu_forecasts(restored.forecast(now)) == summarize_cpu_forecasts(fleet.forecast(now))
