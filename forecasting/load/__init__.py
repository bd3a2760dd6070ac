"""Fifteen-minute forecasts of each node's load."""
