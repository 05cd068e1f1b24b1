"""Which device a run's model is on, and the random streams that go with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hooklib.backend import randomness
from hooklib.backend.wrappers import device_of
from hooklib.run.optimizers import Optimizers
from hooklib.run.sender import Sender


class Placement:
    """Follows a model that its user moves to a device after the run has got it."""

    def __init__(self, model: Any, optimizers: Optimizers, sender: Sender) -> None:
        self._model = model
        self._optimizers = optimizers
        self._sender = sender
        self._seen_on = sender.access.device
        self._saved_streams: Mapping[str, Any] = {}  # of a resume, for a device that the model has yet to reach

    def capture_streams(self) -> dict[str, Any]:
        self.follow()
        return {**self._saved_streams, **randomness.capture(self._sender.access.device, self._model)}

    def restore_streams(self, streams: Mapping[str, Any]) -> None:
        self.follow()
        randomness.restore(streams, self._sender.access.device)
        restored = randomness.capture(self._sender.access.device, self._model)
        self._saved_streams = {name: state for name, state in streams.items() if name not in (*restored, "numpy")}

    def follow(self) -> None:
        device = device_of(self._model, self._sender.access.optimizer)
        if device == self._seen_on:
            return
        from hooklib.backend import devices

        self._seen_on = device
        self._sender.update_access(device=device)
        for rates in self._optimizers:
            devices.move_state(rates.optimizer)
        randomness.restore_on(device, self._saved_streams)
        self._saved_streams = {}
