"""Text for people: reprs, docstrings, notebook views and files."""
