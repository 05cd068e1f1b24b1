"""Keeping the outputs of named modules during a forward pass."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from hooklib.backend.wrappers import is_module, named_modules
from hooklib.core.errors import suggest


class Captures:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._handles: list[Any] = []
        self._outputs: dict[str, Any] = {}

    def find(self, names: Collection[str]) -> dict[str, Any]:
        if not names:
            return {}
        if not is_module(self._model):
            raise ValueError("capture needs a torch model: attach(..., model=model).")
        modules = named_modules(self._model)
        for name in names:
            if name not in modules:
                raise ValueError(f"capture: the model has no module {name!r}. {suggest(name, filter(None, modules))}")
        return {name: modules[name] for name in names}

    def watch(self, names: Collection[str]) -> None:
        """Capture these modules from now on, and no others."""
        modules = self.find(names)
        for handle in self._handles:
            handle.remove()
        self._outputs.clear()
        self._handles = [
            module.register_forward_hook(functools.partial(_keep, self._outputs, name))
            for name, module in modules.items()
        ]

    def take(self) -> dict[str, Any]:
        outputs = dict(self._outputs)
        self._outputs.clear()
        return outputs


def _keep(outputs: dict[str, Any], name: str, module: Any, inputs: Any, output: Any) -> None:
    outputs[name] = output
