"""Applies a policy or setting to a share of the jobs, and rolls it back if their outcomes are worse."""
