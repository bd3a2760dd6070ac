"""The forecast agent."""
