"""The state of a run. Each piece is changed only through its own methods."""
