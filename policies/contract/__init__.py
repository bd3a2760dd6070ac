"""Types and validation of the public events and decisions."""
