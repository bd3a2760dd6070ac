"""Node and device selection: hard constraints filter the nodes, and scores rank them."""
