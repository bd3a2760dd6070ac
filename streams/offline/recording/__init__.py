"""Reads Kafka's input topics and writes them as an event file."""
