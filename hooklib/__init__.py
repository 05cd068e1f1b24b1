"""Functional hook composition for PyTorch training. Hooks decide, the loop acts."""

import lazy_loader as _lazy_loader

from hooklib import old_pickles as _old_pickles

_load, _, _names = _lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi
__all__ = sorted(_names, key=lambda name: (not name.isupper(), name))
__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    if name[:1].isupper() and name not in _names:
        from hooklib.core.habits import no_attribute

        raise no_attribute("hooklib", name)
    return _load(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_old_pickles.install(__all__)
