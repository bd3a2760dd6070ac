"""Runs the simulator on event files with the production forecasters, and formats its reports."""
