"""Shadow mode: a worker that consumes the live inputs, and whose decisions are not executed."""
