"""The lowtide command."""
