"""From a batch to its loss and metrics, in training and in validation."""
