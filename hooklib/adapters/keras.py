"""Hooks in Keras 3."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from hooklib.adapters import Bridge, HasRun, Host, Rate
from hooklib.adapters.patches import Patches, locals_of
from hooklib.core import checks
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

    A `fit` with an `initial_epoch` goes on with this callback's run, as does one that `BackupAndRestore` resumes.
    Any other starts a new one. After another `compile`, a new phase begins.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        writes_lr: Whether a callback of your own sets the rate. Keras's own are known.
        clear_stop: Whether a run that goes on does so although a hook had stopped it.

    >>> HooksCallback([hl.EarlyStopping("val_loss")]).hooks.hooks
    [EarlyStopping('val_loss')]
    """

    _clear_stop = False
    _built: tuple[int, float] | None = None  # the optimizer's id, and the rate that it began with
    _fit: Mapping[str, Any] | None = None  # the arguments of one whose run has yet to begin
    _swaps = False  # whether Keras validates an average of its own
    _backup: Path | None = None
    _patches = Patches()

    def __init__(self, hooks: Any, *, writes_lr: bool = False, clear_stop: bool = False) -> None:
        _keras.callbacks.Callback.__init__(self)
        HasRun.__init__(self, hooks)
        self._writes_lr = writes_lr
        self._clear_stop = clear_stop
        self._loaded: Mapping[str, Any] | None = None
        self._iterations = 0

    def state_dict(self) -> dict[str, Any]:
        """The state of the hooks and of their run. Keras's files have no room for it, so save it beside them."""
        return self._bridge.state_dict() | {"weight_names": list(self.model.state_dict()), "built": self._built}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `fit` go on from this `state`."""
        self._loaded = state

    def on_train_begin(self, logs: Any = None) -> None:
        if _keras.backend.backend() != "torch":
            raise ValueError("Hooks need Keras's torch backend. Set KERAS_BACKEND=torch before you import keras.")
        given = locals_of("fit", "keras")
        if given is None:
            raise ValueError("HooksCallback works in Keras's own model.fit. In a loop of your own, use hooklib.attach.")
        self._patches.undo()
        if self._latest:
            self._bridge.fail()  # Keras tells its callbacks of no exception, so it may still be open
        self._fit = {"others": given["callbacks"].callbacks, "validates": given["validation_data"] is not None}
        backups = _among(self._fit["others"], "BackupAndRestore")
        self._backup = checks.local_path("backup_dir", backups[0].backup_dir) if backups else None
        if not backups:  # or else the first epoch will show where it goes on
            self._begin(given["initial_epoch"])

    def _begin(self, first_epoch: int) -> None:
        assert self._fit
        others, validates = self._fit["others"], self._fit["validates"]
        self._fit = None
        loaded = self._state_to_go_on_from(first_epoch)
        optimizer = self.model.optimizer
        rate = _rate_of(optimizer)
        self._iterations = int(optimizer.iterations)
        built = id(optimizer), float(rate.get())
        earlier = loaded.get("built") if loaded else None
        is_compiled_anew = earlier is not None and not self._iterations and self._is_another(built, earlier)
        self._built = built if earlier is None or is_compiled_anew else (built[0], earlier[1])
        writers = _among(others, "LearningRateScheduler", "ReduceLROnPlateau")
        foreign = [""] if self._writes_lr or writers else []
        self._latest = bridge = Bridge(
            self.hooks,
            HOST,
            validates=validates,
            model=self.model,
            optimizer=Rate(rate.get, lambda lr: None) if is_compiled_anew else rate,
            foreign=foreign,
        )
        _refuse_a_best_of_the_live_weights(bridge, others)
        if loaded:
            names = dict(zip(loaded["weight_names"], self.model.state_dict(), strict=False))
            bridge.resume(_renamed(loaded, names), self._iterations, clear_stop=self._clear_stop)
        elif first_epoch and self._backup:
            bridge.resume(None, self._iterations)
        if is_compiled_anew:
            bridge.use(rate, foreign=foreign)
        bridge.begin(max_epochs=self.params["epochs"], batches_per_epoch=self.params["steps"])
        self._swaps = bool(_among(others, "SwapEMAWeights")) and not bridge.averages
        self._patches = Patches()
        for writer in writers:
            self._patches.replace(writer, "on_epoch_end", self._log_the_real_rate)
        for board in _among(others, "TensorBoard"):
            self._patches.surround(board, "on_epoch_end", bridge.showing_real_rates)

    def _is_another(self, built: tuple[int, float], earlier: Any) -> bool:
        """In another process, an optimizer that has made no step may be the same one without its state."""
        return built[0] != self._built[0] if self._built else built[1] != earlier[1]

    def _state_to_go_on_from(self, first_epoch: int) -> Mapping[str, Any] | None:
        loaded, self._loaded = self._loaded, None
        if loaded is None and self._backup and (file := self._backup / f"hooklib-{first_epoch}.pt").exists():
            loaded = torch.load(file, weights_only=True)
        return self.state_dict() if loaded is None and self._latest and first_epoch else loaded

    def _back_up(self, epoch: int) -> None:
        """The last two, since Keras's own backup may be an epoch behind."""
        assert self._backup
        self._backup.mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), self._backup / "hooklib.tmp")
        (self._backup / "hooklib.tmp").replace(self._backup / f"hooklib-{epoch}.pt")
        (self._backup / f"hooklib-{epoch - 2}.pt").unlink(missing_ok=True)

    def _log_the_real_rate(self, method: Callable[..., None], epoch: int, logs: Any = None) -> None:
        method(epoch, logs)
        if logs and "learning_rate" in logs:
            logs["learning_rate"] = self._bridge.used_rate

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._begin(epoch)
        self._bridge.start_epoch(epoch + 1)
        if self._bridge.should_stop:
            self.model.stop_training = True
            self._bridge.block_steps()  # Keras looks at its flag only after a batch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        bridge = self._bridge
        bridge.count_batch()
        bridge.start_updates()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        bridge = self._bridge
        before = self._iterations
        self._iterations = int(self.model.optimizer.iterations)
        bridge.complete_updates(self._iterations - before)
        if bridge.has_work:
            bridge.complete_batch(None)  # Keras gives only the epoch's running mean
            self.model.stop_training |= bridge.should_stop

    def on_test_begin(self, logs: Any = None) -> None:
        if self._latest:
            self._bridge.open_validation()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._swaps and not batch:
            self._bridge.leave_validation(had_other_weights=True)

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
        if logs is not None:
            logs.update(self._bridge.take_measured())
        if self._backup:
            self._back_up(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit:
            self._begin(self.params["epochs"])
        self._patches.undo()
        self._bridge.finish()


def _among(callbacks: Iterable[Any], *kinds: str) -> list[Any]:
    return [one for one in callbacks if isinstance(one, tuple(getattr(_keras.callbacks, kind) for kind in kinds))]


def _refuse_a_best_of_the_live_weights(bridge: Bridge, callbacks: list[Any]) -> None:
    for callback in _among(callbacks, "ModelCheckpoint", "EarlyStopping") if bridge.averages else ():
        keeps = getattr(callback, "save_best_only", False) or getattr(callback, "restore_best_weights", False)
        if keeps and str(callback.monitor).startswith("val_"):
            raise ValueError(
                f"Keras's {type(callback).__name__} would choose by the average's score, and keep the live weights. "
                "Use the hook KeepBest() in its place, and save the model after fit."
            )


def _rate_of(optimizer: Any) -> Rate:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # inside the one that scales the loss
    is_scheduled = isinstance(optimizer.get_config().get("learning_rate"), dict)
    setter = None if is_scheduled else lambda lr: setattr(optimizer, "learning_rate", lr)
    return Rate(lambda: optimizer.learning_rate, setter)


def _renamed(state: Any, names: Mapping[str, str]) -> Any:
    """Keras numbers its layers anew for each model that is built, so weights are matched by their position."""
    if isinstance(state, dict):
        return {_renamed(key, names): _renamed(value, names) for key, value in state.items()}
    if type(state) is list:
        return [_renamed(item, names) for item in state]
    return names.get(state, state) if isinstance(state, str) else state
