"""Quantile forecasts of node load, carbon intensity and electricity price."""
