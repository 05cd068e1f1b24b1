"""Hooks in Lightning, under either of its import names."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from attrs import evolve
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hooklib.adapters import Bridge, HasRun, Host, Saver
from hooklib.adapters.patches import Patches
from hooklib.backend.stores import Location, Url, location
from hooklib.core import checks
from hooklib.core.errors import require
from hooklib.core.events import BatchCompleted, CheckpointSaved, CheckpointSaving

__all__ = ["HooksCallback"]


def _installed() -> list[ModuleType]:
    found = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            found.append(importlib.import_module(name))
    return found or [require("lightning.pytorch", "lightning", "hooklib.adapters.lightning")]


if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback as _Callback
    from lightning.pytorch.callbacks import EarlyStopping as _Monitoring
else:

    class _Callback(*(package.callbacks.Callback for package in _installed())): ...

    class _Monitoring(*(package.callbacks.EarlyStopping for package in _installed())): ...


_DEFAULT_TAG = "checkpoint"
HOST = Host(
    "Lightning",
    sends=(*Host.UPDATE_EVENTS, BatchCompleted, CheckpointSaving, CheckpointSaved, "validation"),
    obeys=("stop_after_step", "save_tags", "save_best", *Host.UPDATE_DIRECTIVES),
)


class HooksCallback(HasRun, _Callback):
    """`L.Trainer(callbacks=[HooksCallback(hooks)])`. Metrics are whatever the module logs.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        keep_last: How many checkpoints of each tag to keep, of those that `save(tag)` writes beside Lightning's own.
        clear_stop: Whether a resumed run goes on although a hook had stopped it.

    >>> HooksCallback([hl.EarlyStopping("val_loss")]).hooks.hooks
    [EarlyStopping('val_loss')]
    """

    _clear_stop = False
    _baseline: tuple[dict[str, Any], list[Any]] | None = None  # of `trainer.validate`, with the weights' versions
    _hosts_best = ""  # what an unmonitored `ModelCheckpoint` called its best, before we gave it ours
    # Lightning takes longer to call an empty method than we take for the whole step, and passes over None.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]

    def __init__(self, hooks: Any, *, keep_last: int | None = 3, clear_stop: bool = False) -> None:
        HasRun.__init__(self, hooks)
        self._clear_stop = clear_stop
        self._keep_last = None if keep_last is None else checks.whole_number("keep_last", keep_last, at_least=1)
        self._loaded: dict[str, Any] | None = None
        self._seen: dict[str, Any] = {}
        self._attempts = 0

    def state_dict(self) -> dict[str, Any]:
        """The state of the hooks and of their run, for Lightning's checkpoint."""
        return self._bridge.state_dict() if self._latest else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep `state_dict` for the run that is about to start."""
        self._loaded = state_dict

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loaded is None and self._latest and trainer.global_step:  # the same trainer goes on
            self._loaded = self._bridge.state_dict()
        self._patches = Patches()
        self._optimizers = list(trainer.optimizers)
        self._latest = Bridge(
            self.hooks,
            evolve(HOST, clips_first=True, lacks=_CLIPS) if trainer.gradient_clip_val else HOST,
            saver=_Saver(trainer, self._keep_last, goes_on=bool(self._loaded)),
            validates=trainer.enable_validation,
            model=trainer.model,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            **_optimizers(trainer),
        )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaded = self._loaded
        self._loaded = None
        self._seen = dict(trainer.callback_metrics)
        self._bridge.resume(loaded, trainer.global_step, clear_stop=self._clear_stop)
        length = trainer.num_training_batches
        self._bridge.begin(
            will_save=bool(trainer.checkpoint_callbacks),
            model=pl_module,
            max_epochs=max(trainer.max_epochs or 0, 0) or None,
            max_steps=max(trainer.max_steps, 0) or None,
            batches_per_epoch=length if isinstance(length, int) else None,
        )
        if trainer.max_steps > 0 and (trainer.max_epochs or -1) < 0:
            self._bridge.limit_by_steps(trainer.max_steps, length / trainer.accumulate_grad_batches)
        self._attempts = self._bridge.attempted_updates
        self._stand_around(trainer)
        baseline, self._baseline = self._baseline, None
        if baseline and baseline[1] == _versions(pl_module) and self._bridge.add_baseline(baseline[0]):
            self._bridge.settle()
        self._steer(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._bridge.start_epoch(trainer.current_epoch + 1)
        self._steer(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        bridge = self._latest
        assert bridge
        if bridge.is_starting:  # Lightning does not announce the epoch that it resumes in
            bridge.start_epoch(trainer.current_epoch + 1)
        if trainer.strategy.optimizers != self._optimizers:
            self._optimizers = list(trainer.optimizers)
            bridge.use(**_optimizers(trainer))
        bridge.count_batch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        bridge = self._latest
        assert bridge
        attempts, self._attempts = self._attempts, bridge.attempted_updates
        if not bridge.has_work:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        batches = trainer.accumulate_grad_batches  # by which Lightning has divided it
        bridge.complete_batch(loss if loss is None or batches == 1 else loss * batches)
        self._steer(trainer)
        if attempts != self._attempts and not trainer.is_last_batch:
            bridge.settle()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._latest and self._bridge.is_training:  # so not a sanity check
            self._bridge.hold(self._training_values(trainer))
            self._bridge.open_validation()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        values = {"val_loss" if name == "loss" else name: value for name, value in self._fresh_values(trainer).items()}
        if trainer.state.fn == "validate":
            self._baseline = (values, _versions(pl_module)) if not trainer.global_step else None
        elif self._latest and self._bridge.close_validation(values, trainer.global_step):
            if not trainer.is_last_batch and not trainer.should_stop:  # else the epoch's means are about to follow
                self._bridge.add_row(mid_epoch=True)
                self._log_measured(trainer)
                self._bridge.settle()
            self._steer(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.callbacks.insert(0, _AfterTheModule(self._end_epoch))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._patches.undo()
        self._bridge.finish()
        self._name_our_best(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _remove_helper(trainer)
        if self._latest:
            self._patches.undo()
            self._bridge.fail(exception)
            self._name_our_best(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Whatever the `stage`, forget a state that `trainer` has loaded for `pl_module` without resuming from it."""
        self._loaded = None

    def _stand_around(self, trainer: Any) -> None:
        """Lightning's own saving and logging."""
        bridge = self._bridge
        self._patches.replace(trainer, "save_checkpoint", functools.partial(_save_the_scored, bridge, trainer))
        for callback in trainer.callbacks:
            if any(kind.__name__ == "LearningRateMonitor" for kind in type(callback).__mro__):
                self._patches.surround(callback, "on_train_batch_start", bridge.showing_real_rates)
                self._patches.surround(callback, "on_train_epoch_start", bridge.showing_real_rates)
        keeper = _unmonitored(trainer)
        if keeper and bridge.best_checkpoint and keeper.best_model_path == str(bridge.best_checkpoint[1]):
            keeper.best_model_path = self._hosts_best  # or it would delete ours as its previous one

    def _name_our_best(self, trainer: Any) -> None:
        keeper = _unmonitored(trainer)
        best = self._bridge.best_checkpoint
        if keeper and best and keeper.best_model_path != str(best[1]):
            self._hosts_best = keeper.best_model_path
            keeper.best_model_path = str(best[1])

    def _log_measured(self, trainer: Any) -> None:
        if measured := self._bridge.take_measured():
            as_tensors = {name: torch.tensor(value) for name, value in measured.items()}
            self._seen |= as_tensors
            trainer.callback_metrics.update(as_tensors)
            trainer.progress_bar_metrics.update(measured)
            for logger in trainer.loggers:
                logger.log_metrics(measured | {"epoch": trainer.current_epoch}, step=max(trainer.global_step - 1, 0))

    def _end_epoch(self, trainer: Any) -> None:
        _remove_helper(trainer)
        self._bridge.hold(self._training_values(trainer))
        self._bridge.end_epoch()
        self._log_measured(trainer)
        self._bridge.settle()
        self._steer(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_optimizers": [], "_baseline": None}

    def _steer(self, trainer: Any) -> None:
        trainer.should_stop = trainer.should_stop or self._bridge.should_stop

    def _training_values(self, trainer: Any) -> dict[str, Any]:
        """Lightning writes a validation's values once more after `on_validation_end`, so those go by name."""
        fresh = self._fresh_values(trainer)
        return {name: value for name, value in fresh.items() if not self._bridge.comes_from_validation(name)}

    def _fresh_values(self, trainer: Any) -> dict[str, Any]:
        """Lightning keeps every value that was ever logged. A stale one is still the same tensor."""
        seen = self._seen
        self._seen = dict(trainer.callback_metrics)
        return {name: value for name, value in self._seen.items() if seen.get(name) is not value}


_CLIPS = {"disable_gradient_clipping": "it clips first, by gradient_clip_val. Leave that unset"}


class _AfterTheModule(_Monitoring):
    """Lightning calls only its two monitoring callbacks after all else that may log in `on_train_epoch_end`."""

    def __init__(self, end_epoch: Callable[[Any], None]) -> None:
        self._end_epoch = end_epoch

    @property
    def state_key(self) -> str:
        return "hooklib.AfterTheModule"

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """It monitors nothing itself."""

    def state_dict(self) -> dict[str, Any]:
        return {}


class _Saver(Saver):
    """A run that `goes_on` from a checkpoint takes the files that it finds in its folder for its own."""

    def __init__(self, trainer: Any, keep_last: int | None, goes_on: bool) -> None:
        self._trainer = trainer
        self._keep_last = keep_last
        self._goes_on = goes_on
        self._names: dict[str, list[str]] = {}  # by tag, the newest first

    def next_path(self, tag: str | None, epoch: int, step: int) -> Path | str:
        return self.path_of(f"{tag or _DEFAULT_TAG}-epoch{epoch}-step{step}.ckpt")

    def write(self, tag: str | None, path: Path | str | None, snapshot: Callable[[], Any]) -> None:
        self._trainer.save_checkpoint(str(path))

    def remove(self, path: Path | str) -> None:
        if not isinstance(path, Url) or path.is_dir():
            self._trainer.strategy.remove_checkpoint(path)
        elif self._trainer.is_global_zero:
            path.unlink()  # Lightning would take its name for a pattern

    def prune(self, tag: str | None, path: Path | str | None, spared: Collection[str]) -> None:
        tag = tag or _DEFAULT_TAG
        newest = Path(str(path)).name
        earlier = self._names.get(tag) or (self._found(tag) if self._goes_on else [])
        names = [newest, *(name for name in earlier if name != newest and name not in spared)]
        self._keep_only(self._keep_last, names)
        self._names[tag] = names[: self._keep_last]

    def _folder(self) -> Location:
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or f"{trainer.default_root_dir}/checkpoints"
        return location("Lightning's folder of checkpoints", folder)

    def path_of(self, name: str) -> Location:
        return self._folder() / name

    def _found(self, tag: str) -> list[str]:
        paths = self._folder().iterdir() if self._folder().is_dir() else []
        matches = [re.fullmatch(rf"{re.escape(tag)}-epoch(\d+)-step(\d+)\.ckpt", path.name) for path in paths]
        found = sorted(filter(None, matches), key=lambda match: (int(match[2]), int(match[1])), reverse=True)
        return [match[0] for match in found]


def _optimizers(trainer: Any) -> dict[str, Any]:
    """Several are named by their index. Where one has no single scheduler that we can restart, cuts still hold."""
    several = len(trainer.optimizers) > 1
    optimizers = {str(index) if several else "": optimizer for index, optimizer in enumerate(trainer.optimizers)}
    schedulers = {}
    foreign = []
    for name, optimizer in optimizers.items():
        found = [config.scheduler for config in trainer.lr_scheduler_configs if config.scheduler.optimizer is optimizer]
        if len(found) == 1 and not isinstance(found[0], ReduceLROnPlateau):
            schedulers[name] = found[0]
        elif found:
            foreign.append(name)
    return {"optimizer": optimizers, "scheduler": schedulers or None, "foreign": foreign}


def _save_the_scored(bridge: Bridge, trainer: Any, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    path = args[0] if args else kwargs["filepath"]
    choosers = [one for one in trainer.checkpoint_callbacks if path in getattr(one, "best_k_models", ())]
    with bridge.checkpointing(path, choosers[0].monitor if choosers else None):
        save(*args, **kwargs)


def _unmonitored(trainer: Any) -> Any:
    """The callback that `ckpt_path="best"` asks, if it has no best of its own."""
    callback = trainer.checkpoint_callback
    return callback if hasattr(callback, "best_model_path") and callback.monitor is None else None


def _versions(module: Any) -> list[Any]:
    """Each parameter is held, to keep its id taken."""
    return [(id(parameter), parameter._version, parameter) for parameter in module.parameters()]


def _remove_helper(trainer: Any) -> None:
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, _AfterTheModule)]
