"""How a product's work is shared out: the tiles' width, the sweeps that they go in, and the threads beside a model."""
