import numpy as np
import orjson
import pandas as pd
import pytest
from click.testing import CliRunner

from policies.errors import LowtideError
from streams.cli.main import main
from streams.history import Model, explain, forecast, read_history
from tests.forecasting.load.synthetic_loads import generate_hourly_job_load, generate_noisy_load


def build_frame(node: str, values, spacing: str = "1min", **extra_columns) -> pd.DataFrame:
    times = pd.date_range("2027-01-01", periods=len(values), freq=spacing, tz="UTC")
    return pd.DataFrame({"unique_id": node, "ds": times, "cpu": values, **extra_columns})


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("spacing", "rows", "step"), [("10s", 15, 60), ("57s", 15, 60), ("90s", 10, 90), ("5min", 3, 300)]
)
def test_a_forecast_covers_15_minutes_at_the_series_own_spacing(spacing, rows, step):
    history = build_frame("a", generate_noisy_load(120), spacing)
    forecasts = forecast(history)
    assert list(forecasts.columns) == ["unique_id", "metric", "ds", "p10", "p50", "p90", "peak", "model"]
    assert len(forecasts) == rows
    assert 0 < (forecasts.ds[0] - history.ds.iloc[-1]).total_seconds() <= step
    assert set(forecasts.ds.diff().dropna().dt.total_seconds()) == {step}


def test_forecast_ignores_row_order_duplicates_and_outlier_timestamp():
    history = pd.concat(
        [build_frame("a", generate_hourly_job_load(200)), build_frame("b", generate_noisy_load(50), "5min")]
    )
    shuffled = pd.concat([history, history.head(20)]).sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(forecast(shuffled), forecast(history))
    outlier = history.head(1).assign(ds=pd.Timestamp(0, tz="UTC"))
    pd.testing.assert_frame_equal(forecast(pd.concat([outlier, history])), forecast(history))


def test_short_series_are_labelled_and_per_cent_is_not_capped_at_one():
    forecasts = forecast(
        pd.concat(
            [
                build_frame("one", [40.0]),
                build_frame("few", generate_noisy_load(4) * 100),
                build_frame("many", generate_noisy_load(60) * 100),
            ]
        )
    )
    assert forecasts.groupby("unique_id").model.first().to_dict() == {
        "few": "ses",
        "many": "hybrid",
        "one": "last-value",
    }
    assert forecasts.p50.between(35, 45).all()
    assert list(explain(build_frame("many", generate_noisy_load(60)))) == [("many", "cpu")]


def test_several_series_without_names_are_not_averaged_into_one():
    with pytest.raises(LowtideError, match="needs a column called unique_id"):
        read_history(
            pd.concat([build_frame("a", generate_noisy_load(20)), build_frame("b", generate_noisy_load(20) / 2)]).drop(
                columns="unique_id"
            )
        )


def test_metrics_stacked_in_one_column_are_not_averaged_into_one():
    stacked = pd.concat(
        [build_frame("a", [value] * 20, metric=metric) for metric, value in (("cpu", 0.5), ("memory", 1))]
    )
    history = read_history(stacked.rename(columns={"cpu": "value"}))
    assert [(series.metric, series.values[-1]) for series in history.series] == [("cpu", 0.5), ("memory", 1)]
    assert len(read_history(pd.concat([build_frame("a", generate_noisy_load(20), region="DE")] * 2)).series) == 1


def test_output_is_compressed_by_extension_and_never_overwrites_input(tmp_path):
    build_frame("a", generate_noisy_load(30)).to_csv(history := tmp_path / "in.csv", index=False)
    assert run_cli("forecast", history, "--out", tmp_path / "out.csv.gz").exit_code == 0
    assert len(pd.read_csv(tmp_path / "out.csv.gz")) == 15
    assert "overwritten" in run_cli("forecast", history, "--out", history).stderr
    assert len(pd.read_csv(history)) == 30


def test_csv_output_escapes_formula_prefixes(tmp_path):
    build_frame("=cmd()", generate_noisy_load(30), region="DE").to_csv(
        tmp_path / "in.csv", sep=";", decimal=",", index=False
    )
    result = run_cli("forecast", tmp_path / "in.csv", "--out", tmp_path / "out.csv")
    assert "not measurements: region" in result.stderr
    forecasts = pd.read_csv(tmp_path / "out.csv")
    assert (forecasts.unique_id[0], forecasts.ds[0]) == ("'=cmd()", "2027-01-01T00:30:00Z")
    assert np.allclose(forecasts.p50, 0.4, atol=0.03)


def test_a_backtest_scores_every_model_on_the_same_windows(tmp_path):
    pytest.importorskip("matplotlib")
    build_frame("a", generate_hourly_job_load(400), zero=0.0).to_parquet(tmp_path / "in.parquet")
    result = run_cli("backtest", tmp_path / "in.parquet", "--json", "--windows", 20, "--plot", tmp_path / "plot.svg")
    cpu, zero = orjson.loads(result.stdout)["metrics"]
    assert {name: score["windows"] for name, score in cpu["models"].items()} == dict.fromkeys(
        ("hybrid", "AutoARIMA", "AutoETS", "last-value"), 20
    )
    assert min(cpu["models"], key=lambda name: cpu["models"][name]["mae"]) == "hybrid"
    assert zero["models"]["hybrid"]["mae"] == pytest.approx(0, abs=1e-6)
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("command", ["backtest", "train"])
def test_insufficient_history_exits_with_error(tmp_path, command):
    build_frame("a", generate_noisy_load(10)).to_csv(tmp_path / "in.csv", index=False)
    result = run_cli(command, tmp_path / "in.csv")
    assert result.exit_code == 1
    assert "history" in result.stderr


@pytest.mark.slow
def test_trained_weights_serve_forecasts(tmp_path):
    build_frame("a", generate_hourly_job_load(1500)).to_parquet(history := tmp_path / "in.parquet")
    trained = orjson.loads(run_cli("train", history, "--steps", 3, "--out", tmp_path / "m", "--json").stdout)
    assert Model.load(tmp_path / "m").version == trained["version"] != Model.load().version
    assert len(run_cli("forecast", history, "--model", tmp_path / "m").stdout.splitlines()) == 16
