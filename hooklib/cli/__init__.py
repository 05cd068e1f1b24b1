"""The `hooklib` command."""
