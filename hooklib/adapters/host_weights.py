"""The weights in a host's checkpoints. Under an average they are the average, and the live ones go with the hooks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hooklib.backend.wrappers import is_module
from hooklib.core.access import TrainingAccess


class HostWeights:
    def __init__(self) -> None:
        self._live: Mapping[str, Any] = {}  # while the model has the average, for the host to save it
        self._to_put_back: Mapping[str, Any] = {}  # of a resume

    @contextmanager
    def averaged(self, access: TrainingAccess) -> Iterator[None]:
        """A context in which the model has the average."""
        from hooklib.backend import weights

        if access.scored.hidden or self._live:  # it has it already
            yield
            return
        state = weights.state(access.model)
        keys = {weights.identity_of(state[key]): key for key in access.averaged_weights if key in state}
        targets = [state[key] for key in keys.values()]
        values = [access.averaged_weights[key] for key in keys.values()]
        with weights.swapped_in(access.model, targets, values) as hidden:
            by_tensor = dict(zip(keys, hidden, strict=True))
            self._live = {
                key: by_tensor[weights.identity_of(state[key])] for key in access.averaged_weights if key in state
            }
            try:
                yield
            finally:
                self._live = {}

    def state_dict(self, access: TrainingAccess) -> dict[str, Any]:
        """With the names of tied weights, of which some hosts store only one."""
        if not is_module(access.model):
            return {}
        from hooklib.backend import weights

        names: dict[object, list[str]] = {}
        for key, value in weights.state(access.model).items():
            names.setdefault(weights.identity_of(value), []).append(key)
        tied = [keys for keys in names.values() if len(keys) > 1]
        parts = {"live_weights": dict(self._live or access.scored.hidden), "tied": tied}
        return {name: part for name, part in parts.items() if part}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._to_put_back = state.get("live_weights", {})

    def put_back(self, model: Any) -> None:
        """Once the host has loaded its own part, and is to train."""
        live, self._to_put_back = self._to_put_back, {}
        if live:
            from hooklib.backend import weights

            weights.load(model, live, strict=False)
