"""Scale-up and scale-down decisions for nodes."""
