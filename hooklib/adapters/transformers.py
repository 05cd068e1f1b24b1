"""Hooks in the Transformers `Trainer`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hooklib.adapters.bridge import ADVICE, STATE_KEY, Bridge, HasRun
from hooklib.backend.checkpoints.storable import storable
from hooklib.backend.ranks import current_ranks
from hooklib.backend.wrappers import bare_optimizer, bare_scheduler, is_a
from hooklib.core import events as e
from hooklib.core.errors import require, warn
from hooklib.core.questions import ValidationScope
from hooklib.core.registry import HookRegistry
from hooklib.run.host import Host
from hooklib.run.lifecycle import Lifecycle, Saver
from hooklib.run.optimizers import Optimizers

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = require("transformers", "transformers", "hooklib.adapters.transformers").TrainerCallback

__all__ = ["HooksCallback"]
HOST = Host(
    "the Transformers Trainer",
    sends=(*e.OPTIMIZER_EVENTS, ValidationScope),
    obeys={"end_epoch": e.OPTIMIZER_EVENTS},
    advice=ADVICE,
)
_CLIPS: Mapping[object, str] = {"disable_gradient_clipping": "it clips first, by max_grad_norm. Set that to 0"}
_TIMINGS = ("_runtime", "_per_second", "_time")


class HooksCallback(HasRun, TrainerCallback):
    """`Trainer(..., callbacks=[HooksCallback(hooks)])`. Its `eval_loss` is our `val_loss`.

    The hooks' state travels in each checkpoint's `optimizer.pt`, since it may hold tensors.

    >>> HooksCallback([hl.EarlyStopping("eval_loss")]).hooks.hooks
    [EarlyStopping('eval_loss')]
    """

    def __init__(self, hooks: Any) -> None:
        self.hooks = hooks if isinstance(hooks, HookRegistry) else HookRegistry(hooks)
        self._handle: Any = None
        self._ending, self._saver = False, _Saver()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._let_go()
        wrapped, scheduler = given["optimizer"], bare_scheduler(given["lr_scheduler"])
        optimizer = bare_optimizer(wrapped)
        on_metrics = is_a(scheduler, "ReduceLROnPlateau") or not hasattr(scheduler, "step")
        optimizers = Optimizers(optimizer, None if on_metrics else scheduler, "step", hosted=True, foreign=[""])
        host = HOST.without(_CLIPS if args.max_grad_norm else {})
        scaler = getattr(wrapped, "scaler", None)
        run = Lifecycle(self.hooks, host, optimizers, current_ranks(), model=given["model"], scaler=scaler)
        run.saver = self._saver = _Saver()
        self._latest = bridge = Bridge(run, validates=args.eval_strategy != "no")
        bridge.resume(optimizer.param_groups[0].pop(STATE_KEY, None), state.global_step)
        self._handle = optimizer.register_state_dict_post_hook(self._add_state)
        bridge.begin(max_epochs=state.num_train_epochs, max_steps=state.max_steps)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._ending = False
        self._bridge.start_epoch(int(round(state.epoch or 0, 6)) + 1)
        if self.run.stopped:  # the Trainer looks at its stop flag only after a step, so that step must do nothing
            self._bridge.lifecycle.hold_still()
            control.should_training_stop = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steer(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._ending = True  # but this epoch's log and evaluation come after this call
        self._steer(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._latest and self._bridge.in_epoch and "loss" in (logs or {}):
            self._bridge.hold({name: value for name, value in logs.items() if name != "learning_rate"})
            if not control.should_evaluate:
                self._bridge.add_row(mid_epoch=_is_mid_epoch(state))
                self._steer(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if self._latest and self._bridge.lifecycle.running:
            kept = {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS) and name != "epoch"}
            values = {f"val_{name.removeprefix('eval_')}": value for name, value in kept.items()}
            only_set = "eval_runtime" in metrics  # of several, each has a call of its own, and the last is unmarked
            if self._bridge.close_validation(values, state.global_step):
                self._bridge.add_row(mid_epoch=_is_mid_epoch(state), names_complete=only_set)
                self._ending &= only_set
                self._steer(control)
                if not only_set:
                    self._bridge.open_validation()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bridge.lifecycle.scopes.close(ValidationScope)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        try:
            self._bridge.finish()
        finally:
            self._let_go()
        if self._saver.wanted:
            warn("A hook asked for a save after the Trainer's last checkpoint. Call trainer.save_model().")

    def _steer(self, control: Any) -> None:
        run = self._bridge.lifecycle
        if control.should_evaluate:
            self._bridge.open_validation()
        elif self._ending and not control.should_log:
            self._bridge.end_epoch()
        run.settle()
        control.should_save, self._saver.wanted = control.should_save or self._saver.wanted, False
        control.should_epoch_stop |= run.orders.end_epoch
        control.should_training_stop |= run.stopped

    def _add_state(self, optimizer: Any, state: dict[str, Any]) -> None:
        """A group's extra entries come back with the Trainer's ordinary resume."""
        state["param_groups"][0][STATE_KEY] = storable(self._bridge.state_dict())

    def _let_go(self) -> None:
        """The Trainer tells its callbacks of no exception, so an earlier training may still be open."""
        if self._handle:
            self._handle.remove()
        if self._latest:
            self._bridge.lifecycle.finish("interrupted")


class _Saver(Saver):
    """The Trainer writes the checkpoint when it is told to, and names it by its step."""

    wanted = False

    def save(self, tag: str | None) -> None:
        self.wanted = True


def _is_mid_epoch(state: Any) -> bool:
    return bool(round(state.epoch, 6) % 1)
