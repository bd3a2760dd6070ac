"""Trains and evaluates the learned policy on a fleet's history."""
