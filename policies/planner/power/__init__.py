"""Chooses GPU power limits, and learns their effect on each workload."""
