"""Scheduling policies: a deterministic state machine with no I/O and no clock."""
