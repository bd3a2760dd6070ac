"""Converts external carbon intensity and electricity price data to `grid` events."""
