"""Executors: processes that execute decisions, and reach the scheduler only through the public topics."""
