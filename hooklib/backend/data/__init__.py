"""Training data: its loaders, its split between ranks, and the place in it."""
