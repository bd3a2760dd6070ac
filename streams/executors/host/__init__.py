"""The agent that runs commands on a plain host."""
