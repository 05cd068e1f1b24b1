"""`Trainer`: a minimal loop that drives a run."""
