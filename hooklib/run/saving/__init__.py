"""Saving a run and loading it again."""
