"""Hooks that change training."""
