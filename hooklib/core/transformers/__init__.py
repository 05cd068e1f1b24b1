"""The built-in transformers, and the hooks that change what a step computes."""
