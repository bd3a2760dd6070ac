"""Read models of a pool."""
