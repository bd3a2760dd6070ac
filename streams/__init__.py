"""The I/O layer: Kafka, HTTP, connectors, executors and the command line."""
