"""Consumes the input topics, validates events, and routes each to the shard that owns it."""
