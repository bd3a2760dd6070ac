"""Ordering of pending jobs: queues, fair share, ranks and dependencies."""
