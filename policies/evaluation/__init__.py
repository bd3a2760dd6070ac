"""The simulator, the oracle and the shadow comparison."""
