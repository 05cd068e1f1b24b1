"""Hooks in the Transformers `Trainer`."""

from __future__ import annotations

from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from attrs import evolve
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hooklib.adapters import Bridge, HasRun, Host, Saver, kept_folders
from hooklib.core import checks
from hooklib.core.errors import require, warn
from hooklib.core.metric_names import read

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = require("transformers", "transformers", "hooklib.adapters.transformers").TrainerCallback

__all__ = ["HooksCallback"]
HOST = Host(
    "the Transformers Trainer",
    sends=(*Host.UPDATE_EVENTS, "validation"),
    obeys=("stop_after_step", "save_tags", "save_best", "end_epoch", *Host.UPDATE_DIRECTIVES),
)
STATE_KEY = "hooklib"
_CLIPS = {"disable_gradient_clipping": "it clips first, by max_grad_norm. Set that to 0"}
_TIMINGS = ("_runtime", "_per_second", "_time")


def _host_for(args: Any) -> Host:
    if args.max_grad_norm:
        return evolve(HOST, clips_first=True, lacks=_CLIPS, reports=("grad_norm",))
    logs_it_anyway = not transformers.__version__.startswith("4.")
    return evolve(HOST, reports=("grad_norm",)) if logs_it_anyway else HOST


class HooksCallback(HasRun, TrainerCallback):
    """`Trainer(..., callbacks=[HooksCallback(hooks)])`. Its `eval_loss` is our `val_loss`.

    The hooks' state travels in each checkpoint's `optimizer.pt`, since it may hold tensors.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        keep_last: How many checkpoints of each `save(tag)` to keep from the Trainer's `save_total_limit`.

    >>> HooksCallback([hl.EarlyStopping("eval_loss")]).hooks.hooks
    [EarlyStopping('eval_loss')]
    """

    _keep_last: int | None = 3
    _saves_anyway = False  # whether the Trainer itself wants the checkpoint that is to come

    def __init__(self, hooks: Any, *, keep_last: int | None = 3) -> None:
        self._keep_last = None if keep_last is None else checks.whole_number("keep_last", keep_last, at_least=1)
        HasRun.__init__(self, hooks)
        self._handle: Any = None
        self._ending = False
        self._saver = _Saver(Path())

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._let_go()
        wrapped = given["optimizer"]
        scheduler = getattr(given["lr_scheduler"], "scheduler", given["lr_scheduler"])  # inside Accelerate's wrappers
        optimizer = wrapped
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        on_metrics = isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step")
        self._saver = _Saver(Path(args.output_dir))
        self._latest = bridge = Bridge(
            self.hooks,
            _host_for(args),
            saver=self._saver,
            validates=args.eval_strategy != "no",
            model=given["model"],
            optimizer=optimizer,
            scheduler=None if on_metrics else scheduler,
            schedule_unit="step",
            foreign=[""],
            scaler=getattr(wrapped, "scaler", None),
        )
        bridge.resume(optimizer.param_groups[0].pop(STATE_KEY, None), state.global_step)
        is_sharded = args.fsdp or args.deepspeed
        peft_model = given["model"] if hasattr(given["model"], "peft_config") and not is_sharded else None
        self._handle = optimizer.register_state_dict_post_hook(partial(self._add_state, peft_model))
        will_save = args.save_strategy != "no" and not args.save_only_model
        bridge.begin(will_save=will_save, max_epochs=state.num_train_epochs, max_steps=state.max_steps)
        if args.max_steps > 0:
            data = given["train_dataloader"]
            length = len(data) / args.gradient_accumulation_steps if isinstance(data.dataset, Sized) else None
            bridge.limit_by_steps(args.max_steps, length)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._ending = False
        self._bridge.start_epoch(int(round(state.epoch or 0, 6)) + 1)
        if self._bridge.should_stop:
            self._bridge.block_steps()  # the Trainer looks at its stop flag only after a step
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
        if not self._latest or not self._bridge.is_running:
            return
        kept = {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS) and name != "epoch"}
        prefix = next((name for name in metrics if name.endswith("_runtime")), "")
        if read(prefix).split in ("train", "test"):
            self._bridge.add_side_row(kept)
            control.should_training_stop |= self._bridge.should_stop
            return
        values = {f"val_{name.removeprefix('eval_')}": value for name, value in kept.items()}
        only_set = "eval_runtime" in metrics  # of several, each has a call of its own, and the last is unmarked
        if self._bridge.close_validation(values, state.global_step):
            if args.load_best_model_at_end:
                self._bridge.warn_if_averaging("load_best_model_at_end")
            self._bridge.add_row(mid_epoch=_is_mid_epoch(state), names_complete=only_set)
            self._ending &= only_set
            self._steer(control)
            if not only_set:
                self._bridge.open_validation()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tags, best, dropped = self._saver.pop_tags()
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")

        def keep() -> None:
            if best:
                kept_folders.keep(folder, state.global_step, best, keep_last=None)
                if not tags and not self._saves_anyway:
                    kept_folders.mark_as_only_ours(folder)
            if any(tags) and args.save_total_limit:
                kept_folders.keep(folder, state.global_step, filter(None, tags), self._keep_last)
            for link in dropped:
                kept_folders.release(link)

        if tags or best or dropped:
            self._bridge.on_first_rank(keep)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bridge.leave_validation()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        try:
            self._bridge.finish()
        finally:
            self._let_go()
        if self._saver.pop_wanted():
            warn("A hook asked for a save after the Trainer's last checkpoint. Call trainer.save_model().")

    def _steer(self, control: Any) -> None:
        bridge = self._bridge
        if control.should_evaluate:
            bridge.open_validation()
        elif self._ending and not control.should_log:
            bridge.end_epoch()
        bridge.settle()
        self._saves_anyway = control.should_save and (self._saves_anyway or not self._saver.has_asked)
        control.should_save |= self._saver.pop_wanted()
        control.should_epoch_stop |= bridge.should_end_epoch
        control.should_training_stop |= bridge.should_stop

    def _add_state(self, peft_model: Any, optimizer: Any, state: dict[str, Any]) -> None:
        """A group's extra entries come back with the Trainer's ordinary resume."""
        of_the_hooks = self._bridge.state_dict()
        if peft_model is not None:
            of_the_hooks["adapter"] = _adapter_weights(peft_model)
        state["param_groups"][0][STATE_KEY] = of_the_hooks

    def _let_go(self) -> None:
        """The Trainer tells its callbacks of no exception, so an earlier training may still be open."""
        if self._handle:
            self._handle.remove()
        if self._latest:
            self._bridge.fail()


class _Saver(Saver):
    """The Trainer writes the checkpoint when it is told to, and names it by its step."""

    def __init__(self, folder: Path) -> None:
        self.has_asked = False  # for the checkpoint that is to come, which has these tags:
        self._tags: list[str | None] = []
        self._best: list[str] = []
        self._dropped: list[Path] = []  # once it is there
        self._folder = folder
        self._wanted = False

    def next_path(self, tag: str | None, epoch: int, step: int) -> Path:
        return self.path_of(f"{tag or 'checkpoint'}-step{step}")

    def path_of(self, name: str) -> Path:
        return self._folder / name

    def write(self, tag: str | None, path: Path | str | None, snapshot: Callable[[], Any]) -> None:
        self._wanted = True
        self._tags.append(tag)

    def write_best(self, tag: str, path: Path | str | None, snapshot: Callable[[], Any]) -> None:
        self._wanted = True
        self._best.append(tag)

    def remove(self, path: Path | str) -> None:
        self._dropped.append(Path(path))

    def pop_tags(self) -> tuple[list[str | None], list[str], list[Path]]:
        pending = self._tags, self._best, self._dropped
        self._tags = []
        self._best = []
        self._dropped = []
        self.has_asked = False
        return pending

    def pop_wanted(self) -> bool:
        wanted = self._wanted
        self.has_asked |= wanted
        self._wanted = False
        return wanted


def _adapter_weights(model: Any) -> dict[str, Any]:
    """For `load_weights`. PEFT's own file has them under names that `load_state_dict` does not know."""
    return {
        name: value.detach()
        for name, value in model.state_dict(keep_vars=True).items()
        if getattr(value, "requires_grad", False) or model.peft_config.keys() & name.split(".")
    }


def _is_mid_epoch(state: Any) -> bool:
    return bool(round(state.epoch, 6) % 1)
