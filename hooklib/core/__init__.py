"""Events, directives, hooks, transformers and the registry. Nothing here knows torch."""
