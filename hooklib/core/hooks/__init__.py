"""Hooks and pipes, and how they become handlers."""
