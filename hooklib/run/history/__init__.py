"""What a run has reported and decided."""
