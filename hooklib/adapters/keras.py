"""Hooks in Keras 3."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

from hooklib.adapters import Bridge, HasRun, Host, Rate
from hooklib.core.errors import require
from hooklib.core.events import BatchCompleted, OptimizerStepCompleted

__all__ = ["HooksCallback"]

_keras = require("keras", "keras", "hooklib.adapters.keras")

HOST = Host(
    "Keras",
    sends=(OptimizerStepCompleted, BatchCompleted, "validation"),
    lacks={"save_tags": "it saves through its own callbacks. Use ModelCheckpoint"},
)


class HooksCallback(HasRun, _keras.callbacks.Callback):  # type: ignore[name-defined, misc]
    """`model.fit(..., callbacks=[HooksCallback(hooks)])`, on the torch backend. Its `loss` is our `train_loss`.

    A `fit` with an `initial_epoch` goes on with this callback's run, and any other starts a new one.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        writes_lr: Whether a callback of your own sets the rate. Keras's own are known.

    >>> HooksCallback([hl.EarlyStopping("val_loss")]).hooks.hooks
    [EarlyStopping('val_loss')]
    """

    def __init__(self, hooks: Any, *, writes_lr: bool = False) -> None:
        _keras.callbacks.Callback.__init__(self)
        HasRun.__init__(self, hooks)
        self._writes_lr = writes_lr
        self._loaded: Mapping[str, Any] | None = None
        self._iterations = 0

    def state_dict(self) -> dict[str, Any]:
        """The state of the hooks and of their run. Keras's files have no room for it, so save it beside them."""
        return self._bridge.state_dict() | {"weight_names": list(self.model.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `fit` go on from this `state`."""
        self._loaded = state

    def on_train_begin(self, logs: Any = None) -> None:
        if _keras.backend.backend() != "torch":
            raise ValueError("Hooks need Keras's torch backend. Set KERAS_BACKEND=torch before you import keras.")
        given = _arguments_of_fit()
        loaded = self._loaded
        self._loaded = None
        if self._latest:
            self._bridge.fail()  # Keras tells its callbacks of no exception, so it may still be open
            if loaded is None and given["initial_epoch"]:
                loaded = self.state_dict()
        schedulers = (_keras.callbacks.LearningRateScheduler, _keras.callbacks.ReduceLROnPlateau)
        self._iterations = int(self.model.optimizer.iterations)
        writes_lr = self._writes_lr or any(
            isinstance(callback, schedulers) for callback in given["callbacks"].callbacks
        )
        self._latest = Bridge(
            self.hooks,
            HOST,
            validates=given["validation_data"] is not None,
            model=self.model,
            optimizer=_rate_of(self.model.optimizer),
            foreign=[""] if writes_lr else [],
        )
        if loaded:
            names = dict(zip(loaded["weight_names"], self.model.state_dict(), strict=False))
            self._bridge.resume(_renamed(loaded, names), self._iterations)
        self._bridge.begin(max_epochs=self.params["epochs"], batches_per_epoch=self.params["steps"])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._bridge.start_epoch(epoch + 1)
        if self._bridge.should_stop:
            self.model.stop_training = True
            self._bridge.block_steps()  # Keras looks at its flag only after a batch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._bridge.count_batch()
        self._bridge.start_updates()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        before = self._iterations
        self._iterations = int(self.model.optimizer.iterations)
        self._bridge.complete_updates(self._iterations - before)
        self._bridge.complete_batch(None)  # Keras gives only the epoch's running mean
        self.model.stop_training |= self._bridge.should_stop

    def on_test_begin(self, logs: Any = None) -> None:
        if self._latest:
            self._bridge.open_validation()

    def on_test_end(self, logs: Any = None) -> None:
        if self._latest:
            self._bridge.leave_validation()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        values = {name: value for name, value in (logs or {}).items() if name != "learning_rate"}
        validation = {name: values.pop(name) for name in list(values) if name.startswith("val_")}
        self._bridge.hold(values)
        self._bridge.close_validation(validation, self._iterations)
        self._bridge.end_epoch()
        self.model.stop_training |= self._bridge.should_stop

    def on_train_end(self, logs: Any = None) -> None:
        self._bridge.finish()


def _arguments_of_fit() -> Mapping[str, Any]:
    """Keras tells a callback neither whether it will validate, nor which other callbacks there are."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "fit" and frame.f_globals["__name__"].startswith("keras."):
            return frame.f_locals
    raise ValueError("HooksCallback works in Keras's own model.fit. In a loop of your own, use hooklib.attach.")


def _rate_of(optimizer: Any) -> Rate:
    is_scheduled = isinstance(optimizer.get_config().get("learning_rate"), dict)
    setter = None if is_scheduled else lambda lr: setattr(optimizer, "learning_rate", lr)
    return Rate(lambda: _keras.ops.convert_to_numpy(optimizer.learning_rate), setter)


def _renamed(state: Any, names: Mapping[str, str]) -> Any:
    """Keras numbers its layers anew for each model that is built, so weights are matched by their position."""
    if isinstance(state, dict):
        return {_renamed(key, names): _renamed(value, names) for key, value in state.items()}
    if type(state) is list:
        return [_renamed(item, names) for item in state]
    return names.get(state, state) if isinstance(state, str) else state
