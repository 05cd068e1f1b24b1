"""Getting events to the hooks, and carrying out what they decide."""
