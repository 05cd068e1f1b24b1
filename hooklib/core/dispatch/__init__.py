"""Calling hooks. It knows them only as handlers: plain records of what to call, and when."""
