"""Multi-day forecasts of carbon intensity and electricity price, fitted on each region's history."""

from forecasting.grid.forecaster import QUANTILES, GridForecaster

__all__ = ["QUANTILES", "GridForecaster"]
