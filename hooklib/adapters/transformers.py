"""Hooks in the Transformers `Trainer`."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from attrs import evolve
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hooklib.adapters import Bridge, HasRun, Host
from hooklib.adapters.patches import Patches, locals_of
from hooklib.adapters.transformers_saver import TrainerSaver, adapter_of
from hooklib.core import checks
from hooklib.core.errors import require
from hooklib.core.events import BatchCompleted
from hooklib.core.metric_names import read

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = require("transformers", "transformers", "hooklib.adapters.transformers").TrainerCallback

__all__ = ["HooksCallback", "attach_trainer"]
HOST = Host(
    "the Transformers Trainer",
    sends=(*Host.UPDATE_EVENTS, BatchCompleted, "validation"),
    obeys=("stop_after_step", "save_tags", "save_best", "end_epoch", *Host.UPDATE_DIRECTIVES),
)
STATE_KEY = "hooklib"
_CLIPS = {"disable_gradient_clipping": "it clips first, by max_grad_norm. Set that to 0"}
_NO_LOSSES = {BatchCompleted: "a callback is told no loss. Use hooklib.adapters.transformers.attach_trainer"}
_OF_THE_RUN = ("loss", "grad_norm", "num_input_tokens_seen")  # any other in a training log gets the prefix train
_TIMINGS = ("_runtime", "_per_second", "_time")


def _host_for(args: Any, sees_losses: bool) -> Host:
    logs_the_norm = args.max_grad_norm or not transformers.__version__.startswith("4.")
    return evolve(
        HOST,
        clips_first=bool(args.max_grad_norm),
        lacks={**(_CLIPS if args.max_grad_norm else {}), **({} if sees_losses else _NO_LOSSES)},
        reports=("grad_norm",) if logs_the_norm else (),
    )


def attach_trainer(hooks: Any, trainer: Any, **options: Any) -> HooksCallback:
    """Add a `HooksCallback` to a Trainer, and return it. It also sees the losses, for `spike` and `Recover`.

    `BatchCompleted` comes once for each update, with the loss of its whole accumulation window.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        trainer: A Transformers `Trainer`, or one of a subclass such as TRL's. An earlier call's callback is removed.
        options: Those of `HooksCallback`.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(
            f"attach_trainer takes the hooks, and then a Transformers Trainer, not {type(trainer).__name__}."
        )
    callback = _WithLosses(hooks, **options)
    trainer.pop_callback(_WithLosses)
    trainer.add_callback(callback)
    return callback


class HooksCallback(HasRun, TrainerCallback):
    """`Trainer(..., callbacks=[HooksCallback(hooks)])`. Its `eval_loss` is our `val_loss`.

    The hooks' state travels in each checkpoint's `optimizer.pt`, since it may hold tensors.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        keep_last: How many checkpoints of each `save(tag)` to keep, whatever the Trainer's `save_total_limit`.
        clear_stop: Whether a resumed run goes on although a hook had stopped it.

    >>> HooksCallback([hl.EarlyStopping("eval_loss")]).hooks.hooks
    [EarlyStopping('eval_loss')]
    """

    _keep_last: int | None = 3
    _clear_stop = False
    _sees_losses = False
    _link: _Link | None = None

    def __init__(self, hooks: Any, *, keep_last: int | None = 3, clear_stop: bool = False) -> None:
        self._keep_last = None if keep_last is None else checks.whole_number("keep_last", keep_last, at_least=1)
        self._clear_stop = clear_stop
        HasRun.__init__(self, hooks)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._let_go()
        loop = locals_of("_inner_training_loop", "transformers")
        trainer = loop["self"] if loop else _trainer_on_the_stack()
        wrapped = given["optimizer"]
        scheduler = getattr(given["lr_scheduler"], "scheduler", given["lr_scheduler"])  # inside Accelerate's wrappers
        optimizer = wrapped
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        on_metrics = isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step")
        saver = TrainerSaver(trainer, Path(trainer._get_output_dir(loop and loop["trial"])), self._keep_last)
        self._latest = bridge = Bridge(
            self.hooks,
            _host_for(args, self._sees_losses),
            saver=saver,
            validates=args.eval_strategy != "no",
            model=given["model"],
            optimizer=optimizer,
            scheduler=None if on_metrics else scheduler,
            schedule_unit="step",
            foreign=[""],
            scaler=getattr(wrapped, "scaler", None),
        )
        bridge.resume(optimizer.param_groups[0].pop(STATE_KEY, None), state.global_step, clear_stop=self._clear_stop)
        will_save = args.save_strategy != "no" and not args.save_only_model
        bridge.begin(will_save=will_save, max_epochs=state.num_train_epochs, max_steps=state.max_steps)
        self._link = _Link(bridge, trainer, optimizer, saver, self._sees_losses)
        if args.max_steps > 0:
            data = given["train_dataloader"]
            length = len(data) / args.gradient_accumulation_steps if isinstance(data.dataset, Sized) else None
            bridge.limit_by_steps(args.max_steps, length)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bridge.start_epoch(int(round(state.epoch or 0, 6)) + 1)
        if self._bridge.should_stop:
            self._bridge.block_steps()  # the Trainer looks at its stop flag only after a step
            control.should_training_stop = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._link
        self._link.end_update()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._link
        self._link.is_ending_the_epoch = True  # but its log and its evaluation come after this call

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._link and self._bridge.in_epoch and "loss" in (logs or {}):
            self._bridge.hold(
                {_of_training(name): logs[name] for name in logs if name not in ("learning_rate", "epoch")}
            )
            if not control.should_evaluate:
                self._link.add_row()

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if self._link and self._bridge.is_running:
            self._link.take_evaluation(metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._link
        try:
            self._bridge.finish()
            self._link.finish()
        finally:
            self._let_go()

    def _let_go(self) -> None:
        """The Trainer tells its callbacks of no exception, so an earlier training may still be open."""
        if self._link:
            self._link.undo()
            self._link = None
        if self._latest:
            self._bridge.fail()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_link": None}


class _WithLosses(HooksCallback):
    _sees_losses = True


class _Saver:
    """Pickled callbacks of 0.1.0 and 0.2.0 hold one. It has nothing that a new training needs."""


class _Link:
    """What a callback cannot do: it stands around the Trainer's own logging, evaluating and saving."""

    def __init__(self, bridge: Bridge, trainer: Any, optimizer: Any, saver: TrainerSaver, sees_losses: bool) -> None:
        self.is_ending_the_epoch = False
        self._bridge = bridge
        self._trainer = trainer
        self._saver = saver
        self._losses: list[Any] = []  # each batch's share of the update in hand
        self._values: dict[str, Any] | None = None  # of the evaluation in hand, over all its sets
        self._is_our_save = False
        self._handle = optimizer.register_state_dict_post_hook(self._add_state)
        self._patches = Patches()
        self._patches.replace(trainer, "_maybe_log_save_evaluate", self._between_updates)
        self._patches.replace(trainer, "_evaluate", self._evaluate)
        self._patches.replace(trainer, "_save_checkpoint", self._save)
        self._patches.replace(trainer, "log", self._log)
        if sees_losses:
            self._patches.replace(trainer, "training_step", self._training_step)

    def undo(self) -> None:
        self._handle.remove()
        self._patches.undo()

    def end_update(self) -> None:
        if self._bridge.has_work:
            if self._losses:
                self._bridge.complete_batch(sum(loss.detach() for loss in self._losses))
            self._steer()
        self._losses.clear()

    def add_row(self, names_complete: bool = True) -> None:
        self._bridge.add_row(bool(round(self._trainer.state.epoch or 0, 6) % 1), names_complete)
        self._steer()

    def take_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """Of one set. It may also be one that the user's own code has asked for."""
        bridge = self._bridge
        kept = {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS) and name != "epoch"}
        values = {f"val_{name.removeprefix('eval_')}": value for name, value in kept.items()}
        if read(next((name for name in metrics if name.endswith("_runtime")), "")).split in ("train", "test"):
            bridge.add_side_row(kept)
            self._trainer.control.should_training_stop |= bridge.should_stop
        elif self._values is not None:
            self._values = values | self._values
        elif bridge.close_validation(values, self._trainer.state.global_step):
            self.add_row(names_complete="eval_runtime" in metrics)

    def finish(self) -> None:
        state = self._trainer.state
        self._log_measured(self._bridge.take_measured())
        if self._saver.is_wanted:
            self._saver.save_the_end(self._bridge)
        if self._trainer.args.metric_for_best_model is None and (best := self._bridge.best_checkpoint):
            state.best_metric, state.best_model_checkpoint = best[0], str(best[1])

    def _training_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._bridge.count_batch()
        loss = method(*args, **kwargs)
        self._losses.append(loss.clone() if self._bridge.has_work else loss)  # a CUDA graph would overwrite it
        return loss

    def _between_updates(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        control = self._trainer.control
        if self.is_ending_the_epoch and not (control.should_log or control.should_evaluate):
            self._end_epoch()
        method(*args, **kwargs)
        if self.is_ending_the_epoch:
            self._end_epoch()
        if measured := self._bridge.take_measured():
            self._log_measured(measured)
        if self._saver.is_wanted:
            self._write_our_saves()

    def _evaluate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bridge = self._bridge
        self._values = {}
        try:
            bridge.open_validation()
            metrics = method(*args, **kwargs)
        finally:
            values, self._values = self._values, None
            bridge.leave_validation()
        if bridge.add_baseline(values):
            bridge.settle()
            if self._saver.is_wanted:
                self._write_our_saves()
        elif bridge.close_validation(values, self._trainer.state.global_step):
            self.add_row()
        return metrics | self._log_measured(bridge.take_measured())

    def _save(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not self._bridge.is_running:
            method(*args, **kwargs)
            return
        if self.is_ending_the_epoch:
            self._end_epoch()
        self._saver.save(self._bridge, lambda: method(*args, **kwargs), is_the_trainers=not self._is_our_save)

    def _write_our_saves(self) -> None:
        trainer = self._trainer
        loop = locals_of("_inner_training_loop", "transformers")
        self._is_our_save = True
        try:
            trainer._save_checkpoint(trainer.model_wrapped, loop and loop["trial"])
        finally:
            self._is_our_save = False
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _log(self, method: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs and self._bridge.is_running and (rate := self._bridge.used_rate) is not None:
            logs["learning_rate"] = rate
        method(logs, *args, **kwargs)

    def _log_measured(self, measured: Mapping[str, float]) -> dict[str, float]:
        """Past `Trainer.log`, in which a subclass would give up the means that it is still gathering."""
        if not measured:
            return {}
        trainer = self._trainer
        logs = {re.sub("^val_", "eval_", name): value for name, value in measured.items()}
        trainer.state.log_history.append(logs | {"epoch": trainer.state.epoch, "step": trainer.state.global_step})
        trainer.callback_handler.on_log(trainer.args, trainer.state, trainer.control, dict(logs))
        return logs

    def _end_epoch(self) -> None:
        self.is_ending_the_epoch = False
        self._bridge.end_epoch()
        self._steer()

    def _steer(self) -> None:
        bridge = self._bridge
        control = self._trainer.control
        bridge.settle()
        control.should_epoch_stop |= bridge.should_end_epoch
        control.should_training_stop |= bridge.should_stop

    def _add_state(self, optimizer: Any, state: dict[str, Any]) -> None:
        """A group's extra entries come back with the Trainer's ordinary resume."""
        state["param_groups"][0][STATE_KEY] = self._bridge.state_dict() | adapter_of(self._trainer)


def _of_training(name: str) -> str:
    return name if name in _OF_THE_RUN or read(name).split else f"train_{name}"


def _trainer_on_the_stack() -> Any:
    """One of a subclass that has a training loop of its own."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    for owner in owners:
        if isinstance(owner, transformers.Trainer):
            return owner
    raise ValueError("HooksCallback works in a Transformers Trainer. In a loop of your own, use hooklib.attach.")
