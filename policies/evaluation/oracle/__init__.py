"""A lower bound on the carbon or cost of a run, computed with perfect foresight."""
