"""What touches tensors. Modules that need torch are imported only when they are used."""
