"""Kafka clients, topics, ACLs and the local broker."""
