"""Watching and steering a live run through files in a folder."""
