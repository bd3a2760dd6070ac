import numpy as np
import pytest

from forecasting.errors import ForecastError
from forecasting.grid import GridForecaster
from forecasting.grid.series import Floats

START = 1_767_225_600.0


def generate_grid_series(days: int) -> tuple[Floats, Floats]:
    """Return `days` of hourly carbon intensity (daily cycle plus weather) and a price correlated with the weather."""
    random, hours = np.random.default_rng(0), np.arange(days * 24)
    weather = np.convolve(random.normal(size=len(hours) + 23), np.hanning(24), "valid") * 20
    carbon = 400 + 100 * np.sin(2 * np.pi * hours / 24) + weather + random.normal(size=len(hours)) * 3
    return carbon, 50 + weather / 3


def compute_mae(carbon: Floats, first_day: int, prices: Floats | None = None, provider: Floats | None = None) -> float:
    model, errors = GridForecaster(), []
    for now in range(first_day * 24, len(carbon) - 24, 24):
        covariates = [None if covariate is None else covariate[: now + 24] for covariate in (prices, provider)]
        errors.append(model.carbon("A", START, carbon[:now], 24, *covariates)[1] - carbon[now : now + 24])
    return float(np.abs(errors).mean())


def test_mae_is_below_seasonal_naive_and_lower_with_day_ahead_prices() -> None:
    carbon, prices = generate_grid_series(60)
    seasonal_naive_mae = np.abs(carbon[45 * 24 : -24] - carbon[44 * 24 : -48]).mean()
    assert compute_mae(carbon, 45) < 0.85 * seasonal_naive_mae
    assert compute_mae(carbon, 45, prices) < 0.5 * seasonal_naive_mae


def test_provider_forecast_is_corrected_only_after_observed_bias() -> None:
    carbon, _ = generate_grid_series(40)
    future_only = np.r_[np.full(72, np.nan), np.full(24, 123.0)]
    assert GridForecaster().carbon("A", START, carbon[:72], 24, provider=future_only)[1] == pytest.approx(123)
    assert compute_mae(carbon, 30, provider=carbon + 60) < 15


@pytest.mark.parametrize("step", [300, 1800, 3600, 7200])
def test_two_days_with_gaps_give_the_daily_profile_at_any_step(step: int) -> None:
    per_day = 86400 // step
    profile = 300 + 100 * np.sin(2 * np.pi * (np.arange(4 * per_day) + 0.5) / per_day)
    history = profile[: 2 * per_day].copy()
    history[per_day // 3 : per_day // 2] = history[-1] = np.nan
    low, median, high = GridForecaster(step).carbon("A", START + 900, history, 2 * per_day)
    assert np.abs(median - profile[2 * per_day :]).mean() < 6
    assert (low <= median).all()
    assert (median <= high).all()


@pytest.mark.parametrize("history", [[0.0] * 100, [7.0], [np.nan] * 50 + [7.0] * 3, [-20.0] * 400])
def test_constant_or_short_history_gives_a_constant_forecast(history: list[float]) -> None:
    assert GridForecaster().price("A", START, history, 48)[1] == pytest.approx(history[-1], abs=1e-3)


def test_single_price_spike_is_not_extrapolated() -> None:
    _, prices = generate_grid_series(30)
    prices[-10] = 9000
    assert GridForecaster().price("A", START, prices, 48)[1].max() < 150


@pytest.mark.parametrize(
    ("history", "steps", "cause"),
    [
        ([np.nan], 1, "no value"),
        ([[1.0]], 1, "one series"),
        (["x"], 1, "only numbers"),
        ([1.0], 0, "at least one"),
        ([1.0], 10**12, "within"),
    ],
)
def test_invalid_input_raises_forecast_error(history: list[float], steps: int, cause: str) -> None:
    with pytest.raises(ForecastError, match=cause):
        GridForecaster().carbon("A", START, history, steps)
