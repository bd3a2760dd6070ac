"""Observed and forecast carbon intensity, prices and power limits by region."""
