"""Shared helpers for the benchmarks that run real workers."""
