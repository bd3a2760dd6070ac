"""Fault injection on real processes under steady load. Run with `python -m tests.drills`."""
