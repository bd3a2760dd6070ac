"""`lowtide demo`: simulates a synthetic or recorded fleet over Kafka."""
