"""Simulation, recording, tuning and federation."""
