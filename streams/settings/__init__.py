"""Settings loading, and the settings tables of the I/O layer."""
