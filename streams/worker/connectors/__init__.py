"""Runs the connectors inside a worker."""
