"""Adapters between external systems and the event contract."""
