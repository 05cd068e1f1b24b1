"""Getting batches: from the loader, split between ranks, and onto the device."""
