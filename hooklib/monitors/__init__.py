"""Following a metric: finding it, judging it, and the hooks that act on it."""
