"""Text for people: reprs, docstrings and notebook views."""
