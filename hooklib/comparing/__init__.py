"""Learning from many runs: `compare`, `what_if` and `behind`."""
