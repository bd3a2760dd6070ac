"""Shadow mode: a scheduler that consumes live inputs, and whose decisions are not executed."""
