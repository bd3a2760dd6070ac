"""The production scheduler over a list of events, with simulated executors."""
