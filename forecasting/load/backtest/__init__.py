"""Backtests of the network and the baselines."""
