"""The clock, logging, signal handling, retries, supervision and text formatting."""
