"""The scheduling cycle: event handlers, dispatch, preemption and the placement validator."""
