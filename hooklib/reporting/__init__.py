"""Showing, writing and reading rows: progress, loggers, plots and log files."""
