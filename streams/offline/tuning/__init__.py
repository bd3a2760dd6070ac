"""Tunes the scheduler's settings on a fleet's history. Requires the `tune` extra."""
