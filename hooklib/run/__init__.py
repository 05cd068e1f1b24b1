"""The one lifecycle: counters, carrying out directives, learning rates, history and replay."""
