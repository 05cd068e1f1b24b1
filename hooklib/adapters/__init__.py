"""The kit with which an adapter is written. Each host's own adapter is a module here, which loads only on request."""

from hooklib.adapters.bridge import Bridge, HasRun, Saver
from hooklib.adapters.host import Host, Rate

__all__ = ["Bridge", "HasRun", "Host", "Rate", "Saver"]
