"""Hooks in skorch."""

from __future__ import annotations

import copy
import re
from typing import Any

from attrs import evolve

from hooklib.adapters import Bridge, HasRun, Host
from hooklib.core.errors import require
from hooklib.core.events import BatchCompleted

__all__ = ["HooksCallback"]

_skorch = require("skorch", "skorch", "hooklib.adapters.skorch")

HOST = Host(
    "skorch",
    sends=(*Host.UPDATE_EVENTS, BatchCompleted, "validation"),
    obeys=("stop_after_step", *Host.UPDATE_DIRECTIVES),
    lacks={"save_tags": "it saves through its own callbacks. Use skorch's Checkpoint, or pickle the net"},
)


class HooksCallback(HasRun, _skorch.callbacks.Callback):  # type: ignore[name-defined, misc]
    """`NeuralNet(..., callbacks=[HooksCallback(hooks)])`. Its `valid_loss` is our `val_loss`.

    `fit` starts a new run. `partial_fit` goes on with it, also after a stop, and after the net was pickled.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.

    >>> HooksCallback([hl.EarlyStopping("valid_loss")]).hooks
    [EarlyStopping('valid_loss')]
    """

    hooks: Any
    _saved: dict[str, Any] | None = None  # the run's state, in a copy of a fitted net

    def __init__(self, hooks: Any) -> None:
        self.hooks = hooks  # as it is, for scikit-learn's `clone`

    def initialize(self) -> HooksCallback:
        """Forget the run. skorch calls this when a `fit` starts afresh."""
        if self._latest:
            self._bridge.fail()
        self._latest = None
        self._closed_run = None
        self._saved = None
        return self

    def set_params(self, **params: Any) -> HooksCallback:
        """`params` may name a hook's argument by its place, as `hooks_1_patience`. The hook is then a copy.

        The underscores are single ones, since skorch takes no deeper names for a callback.
        """
        self.hooks = params.pop("hooks", self.hooks)
        for key, value in params.items():
            match = re.fullmatch(r"hooks_(\d+)_(\w+)", key)
            hooks = list(self.hooks)
            if not match or int(match[1]) >= len(hooks) or not hasattr(hooks[int(match[1])], match[2]):
                raise ValueError(f"HooksCallback has no parameter {key!r}. Name a hook's as in hooks_0_patience.")
            hooks[int(match[1])] = changed = copy.deepcopy(hooks[int(match[1])])
            setattr(changed, match[2], value)
            self.hooks = hooks
        return self

    def on_train_begin(self, net: Any, **_: Any) -> None:
        if self._latest:
            self._bridge.fail()  # skorch tells its callbacks of no exception, so it may still be open
        saved = self._bridge.state_dict() if self._latest else self._saved
        callbacks = [callback for _, callback in net.callbacks_]
        self._latest = Bridge(
            self.hooks,
            evolve(
                HOST,
                clips_first=any(isinstance(callback, _skorch.callbacks.GradientNormClipping) for callback in callbacks),
            ),
            validates=bool(net.train_split),
            model=net.module_,
            optimizer=net.optimizer_,
            foreign=[""] if any(isinstance(callback, _skorch.callbacks.LRScheduler) for callback in callbacks) else [],
        )
        _refuse_a_best_of_the_live_weights(self._bridge, callbacks)
        self._saved = None
        if saved and net.history:
            self._bridge.resume(saved, step=0, clear_stop=True)
        self._bridge.begin(max_epochs=len(net.history) + net.max_epochs)

    def on_epoch_begin(self, net: Any, **_: Any) -> None:
        self._bridge.start_epoch(len(net.history))
        if self._bridge.should_stop:
            self._bridge.block_steps()

    def on_batch_begin(self, net: Any, training: bool = False, **_: Any) -> None:
        assert self._latest
        if training:
            self._latest.count_batch()
        else:
            self._latest.open_validation()

    def on_batch_end(self, net: Any, training: bool = False, loss: Any = None, **_: Any) -> None:
        bridge = self._latest
        assert bridge
        if not training or not bridge.has_work or not bridge.in_epoch:
            return
        bridge.complete_batch(loss.detach(), weight=net.history[-1]["batches"][-1].get("train_batch_size"))
        bridge.settle()
        if bridge.should_stop:
            bridge.block_steps()  # skorch can be stopped only at an epoch's end

    def on_epoch_end(self, net: Any, **_: Any) -> None:
        bridge = self._bridge
        values = {name: value for name, value in net.history[-1].items() if _is_a_metric(name)}
        validation = {f"val_{name[6:]}": values.pop(name) for name in list(values) if name.startswith("valid_")}
        bridge.hold(values)
        bridge.close_validation(validation, len(net.history))
        bridge.end_epoch()
        for name, value in bridge.take_measured().items():
            net.history.record(name, value)
        if "event_lr" in net.history[-1]:
            net.history.record("event_lr", bridge.used_rate)
        bridge.settle()
        if bridge.should_stop:
            raise KeyboardInterrupt  # skorch's way to stop

    def on_train_end(self, net: Any, **_: Any) -> None:
        if self._bridge.in_epoch:  # a real Ctrl-C, which skorch swallows
            self._bridge.fail()
        else:
            self._bridge.finish()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_saved": self._bridge.state_dict() if self._latest else self._saved}


def _refuse_a_best_of_the_live_weights(bridge: Bridge, callbacks: list[Any]) -> None:
    for callback in callbacks if bridge.averages else ():
        keeps = isinstance(callback, _skorch.callbacks.Checkpoint) or getattr(callback, "load_best", False)
        if keeps and str(callback.monitor).startswith("valid_"):
            raise ValueError(
                f"skorch's {type(callback).__name__} would choose by the average's score, and keep the live weights. "
                "Use the hook KeepBest() in its place, and save the net after fit."
            )


def _is_a_metric(name: str) -> bool:
    return name != "dur" and not name.endswith(("_best", "_batch_count")) and not name.startswith("event_")
