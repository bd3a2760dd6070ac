import numpy as np
import pytest

from forecasting.errors import ForecastError
from forecasting.load.backtest.baselines import BASELINES, forecast_last_value
from forecasting.load.backtest.scoring import Backtest
from forecasting.load.explain import compute_attribution
from forecasting.load.export import ONNX_INPUTS, export_onnx
from forecasting.load.features import features
from forecasting.load.model import SHIPPED_WEIGHTS, Model
from forecasting.load.series import SeriesPanel
from forecasting.load.training.promotion import evaluate_candidate
from forecasting.load.training.synthetic import generate_synthetic_series
from forecasting.load.training.trainer import train_model
from tests.forecasting.load.synthetic_loads import START, build_series, generate_hourly_job_load, generate_noisy_load


def test_the_shipped_weights_are_small():
    assert SHIPPED_WEIGHTS.stat().st_size < 500_000


@pytest.mark.parametrize("content", [b"", b"\x80\x04pickle", SHIPPED_WEIGHTS.read_bytes()[:-9]], ids=len)
def test_invalid_weights_file_is_rejected(content):
    with pytest.raises(ForecastError, match="not a Lowtide model"):
        Model(content)


def test_forecast_depends_only_on_its_context_window():
    values = generate_hourly_job_load(900)
    single, batched = (
        SeriesPanel([build_series(values[:700])]),
        SeriesPanel([build_series(generate_noisy_load(500, 1)), build_series(values)]),
    )
    first = Model.load().predict(single.build_windows(np.array([0]), np.array([700])))
    second = Model.load().predict(batched.build_windows(np.array([1]), np.array([700])))
    np.testing.assert_allclose(first.quantiles, second.quantiles, atol=1e-5)


def test_forecast_is_scale_invariant():
    panel = SeriesPanel([build_series(generate_hourly_job_load(400) * unit, fraction=False) for unit in (1, 1e9)])
    quantiles = Model.load().predict(panel.build_windows(np.arange(2), panel.lengths)).quantiles
    np.testing.assert_allclose(quantiles[1] / 1e9, quantiles[0], rtol=0.01)


def test_network_outperforms_last_value_on_synthetic_load():
    rng = np.random.default_rng(12345)
    backtest = Backtest([build_series(generate_synthetic_series(rng, 600, 300), 300) for _ in range(30)])
    rows, naive = backtest.predict_baseline(forecast_last_value, 2000)
    network = backtest.score_prediction(rows, backtest.predict_network(Model.load()).select_rows(rows))
    assert network.mae < 0.9 * backtest.score_prediction(rows, naive).mae
    assert network.peak_loss < backtest.score_prediction(rows, naive).peak_loss


def test_diverging_baseline_falls_back_to_last_value(monkeypatch):
    diverging = {"mean": np.ones(15), "lo-80": np.zeros(15), "hi-80": np.logspace(0, 60, 15)}
    monkeypatch.setattr("statsforecast.models.AutoETS.forward", lambda *_, **__: diverging)
    panel = SeriesPanel([build_series(values := generate_noisy_load(40), fraction=False)])
    quantiles, _, peak = BASELINES["AutoETS"](panel.build_windows(np.array([0]), panel.lengths))
    assert (quantiles[..., 1] == values[-1]).all()
    assert peak[0] < 1


def test_attribution_identifies_previous_runs_of_an_hourly_job():
    sources = compute_attribution(Model.load(), build_series(generate_hourly_job_load(600)))
    hourly = [source for source in sources if all((start - START) % 3600 == 3540 for start, _ in source.spans)]
    assert sum(source.share for source in hourly) > 0.4
    assert 0.85 < sum(source.share for source in sources) <= 1.001


def test_onnx_matches_torch_for_any_batch_size_and_step():
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(export_onnx(Model.load()))
    for step, horizon, count in ((60, 15, 5), (300, 3, 1)):
        panel = SeriesPanel([build_series(generate_hourly_job_load(300, seed), step) for seed in range(count)])
        windows = panel.build_windows(np.arange(count), panel.lengths)
        inputs, expected = features(windows, horizon)._asdict(), Model.load().predict(windows)
        quantiles, peak = session.run(None, {name: inputs[name] for name in ONNX_INPUTS})
        np.testing.assert_allclose(quantiles, expected.quantiles[:, :horizon], atol=1e-4)
        np.testing.assert_allclose(peak, expected.peak, atol=1e-4)


@pytest.mark.slow
def test_training_is_deterministic_and_only_a_better_model_is_promoted():
    history = [build_series(generate_hourly_job_load(900, seed), name=str(seed)) for seed in range(4)]
    initial = train_model(history, None, steps=2, seed=1)
    assert train_model(history, None, steps=2, seed=1).version == initial.version
    trained = train_model(history, initial, steps=200)
    assert evaluate_candidate(trained, initial, history).wins
    assert not evaluate_candidate(initial, trained, history).wins


def test_promotion_requires_a_gain_and_enough_windows():
    history = [build_series(generate_hourly_job_load(900, seed)) for seed in range(4)]
    assert not evaluate_candidate(Model.load(), Model.load(), history).wins
    assert "too few" in evaluate_candidate(Model.load(), Model.load(), history[:1]).reason


@pytest.mark.slow
def test_network_outperforms_last_value_and_peak_is_calibrated_on_real_traces(shared):
    from benchmarks.forecast import load_backtests

    for name, backtest in load_backtests(shared, 64):
        network = backtest.predict_network(Model.load())
        rows, naive = backtest.predict_baseline(forecast_last_value, 4000)
        assert (
            backtest.score_prediction(rows, network.select_rows(rows)).mae < backtest.score_prediction(rows, naive).mae
        ), name
        assert backtest.score_prediction(np.arange(len(backtest.index)), network).above_peak < 0.02, name
