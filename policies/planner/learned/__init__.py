"""The `learned` policy: a small network that adjusts the joint planner's weights to the pool's state."""
