"""The planner interface and its implementations, which choose when and where flexible jobs run."""
