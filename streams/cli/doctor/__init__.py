"""`lowtide doctor`: diagnoses the connection to Kafka, its topics and its ACLs."""
