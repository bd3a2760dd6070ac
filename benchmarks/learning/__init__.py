"""Benchmarks of the learned policy and the oracle: `python -m benchmarks.learning`."""
