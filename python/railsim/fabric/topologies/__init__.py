"""The network topologies. Each has a builder function that returns a cluster."""
