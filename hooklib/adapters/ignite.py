"""Hooks in Ignite."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from hooklib import tensors
from hooklib.adapters import Bridge, Host, Saver
from hooklib.adapters.patches import inside
from hooklib.core.errors import require
from hooklib.core.events import BatchCompleted, ValidationCompleted
from hooklib.core.metric_names import VALIDATION_PREFIXES
from hooklib.core.metrics import RunningSum
from hooklib.run.run import Run

__all__ = ["attach_engine"]
_Events = require("ignite.engine", "pytorch-ignite", "hooklib.adapters.ignite").Events
_handlers = require("ignite.handlers", "pytorch-ignite", "hooklib.adapters.ignite")

# Ignite has no public list of them. A look through `vars` would slow down every later use of the engine.
_handlers_of = operator.attrgetter("_event_handlers")

STATE_KEY = "hooklib"
HOST = Host(
    "Ignite",
    sends=(*Host.UPDATE_EVENTS, BatchCompleted, "validation"),
    obeys=("stop_after_step", "save_tags", "save_best", "end_epoch", *Host.UPDATE_DIRECTIVES),
)


def attach_engine(
    hooks: Any,
    trainer: Any,
    evaluator: Any = None,
    *,
    model: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    schedule_unit: str = "epoch",
    scaler: Any = None,
    checkpoint: Callable[[Any], Any] | None = None,
    clear_stop: bool = False,
) -> Run:
    """Run hooks in an Ignite engine. Their state becomes part of its `state_dict`.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        trainer: The engine that trains. The mean of its output, or of that output's `loss`, is `train_loss`.
        evaluator: The engine that validates, which you run as before. Its metrics get the prefix `val_`.
        model: The model, for hooks that need it.
        optimizer: The optimizer, for hooks that concern updates or rates.
        scheduler: A scheduler that you step as before, or a pure schedule, which the run steps.
        schedule_unit: Whether a pure schedule moves with each "epoch" or each "step".
        scaler: Your `GradScaler`, if you use one.
        checkpoint: The handler that a `save` calls, such as Ignite's `Checkpoint`.
        clear_stop: Whether a resumed run goes on although a hook had stopped it.

    >>> from ignite.engine import Engine
    >>> engine = Engine(lambda engine, batch: 1.0)
    >>> run = attach_engine([hl.EarlyStopping(patience=2)], engine)
    >>> engine.run([0], max_epochs=10).epoch
    3
    """
    lacks: dict[object, str] = {} if checkpoint else {"save_tags": "give attach_engine a checkpoint=Checkpoint(...)"}
    if not hasattr(getattr(checkpoint, "save_handler", None), "dirname"):
        lacks["save_best"] = "give attach_engine a checkpoint=Checkpoint(objects, folder)"
    if evaluator is None:
        lacks |= dict.fromkeys([ValidationCompleted, "validation"], "it was given no evaluator")
    writes_itself = isinstance(
        scheduler, _handlers.ParamScheduler
    )  # Ignite's own kind, which sets the rate from outside
    saver = _Saver(trainer, checkpoint)
    saver.bridge = bridge = Bridge(
        hooks,
        evolve(HOST, lacks=lacks),
        saver=saver,
        validates=evaluator is not None,
        model=model,
        optimizer=optimizer,
        scheduler=None if writes_itself else scheduler,
        schedule_unit=schedule_unit,
        scaler=scaler,
        writes_lr=writes_itself,
    )
    if earlier := getattr(trainer, "_hooklib", None):
        earlier.detach()
    trainer._hooklib = _Link(bridge, trainer, evaluator, clear_stop)
    return bridge.run


class _Saver(Saver):
    bridge: Bridge

    def __init__(self, trainer: Any, checkpoint: Any) -> None:
        self._trainer = trainer
        self._checkpoint = checkpoint

    def write(self, tag: str | None, path: Path | str | None, snapshot: Callable[[], Any]) -> None:
        with self.bridge.checkpointing() if _holds(self._checkpoint, self._trainer) else nullcontext():
            self._checkpoint(self._trainer)

    def next_path(self, tag: str | None, epoch: int, step: int) -> Path | None:
        return self.path_of(f"{tag}-epoch{epoch}-step{step}.pt")

    def path_of(self, name: str) -> Path | None:
        folder = getattr(getattr(self._checkpoint, "save_handler", None), "dirname", None)
        return Path(folder, name) if folder else None

    def write_best(self, tag: str, path: Path | str | None, snapshot: Callable[[], Any]) -> None:
        """Beside the handler's own files, which it rotates."""
        objects = {"trainer": self._trainer} | dict(self._checkpoint.to_save)
        bare = {
            name: tensors.bare_model(value) if isinstance(value, torch.nn.Module) else value
            for name, value in objects.items()
        }
        with self.bridge.checkpointing(path):
            states = {name: value.state_dict() for name, value in bare.items()}
            self._checkpoint.save_handler(states, Path(str(path)).name)

    def remove(self, path: Path | str) -> None:
        Path(path).unlink(missing_ok=True)


class _Link:
    """The handlers on the engines."""

    def __init__(self, bridge: Bridge, trainer: Any, evaluator: Any, clear_stop: bool) -> None:
        self.bridge = bridge
        self._clear_stop = clear_stop
        self._ran_twice = False
        self._epoch_began = 0  # the iteration
        self._trainer = trainer
        self._losses = RunningSum()
        self._rollbacks = 0
        handlers = [
            (trainer, _Events.STARTED, self._begin),
            (trainer, _Events.EPOCH_STARTED, self._start_epoch),
            (trainer, _Events.ITERATION_STARTED, bridge.count_batch),
            (trainer, _Events.ITERATION_COMPLETED, self._end_batch),
            (trainer, _Events.COMPLETED, bridge.finish),
            (evaluator, _Events.STARTED, bridge.open_validation),
        ]
        self._handles = [engine.add_event_handler(event, handler) for engine, event, handler in handlers if engine]
        starting = _handlers_of(trainer)[_Events.STARTED]
        starting.insert(0, starting.pop())  # ahead of an evaluation before training
        self._evaluator = evaluator
        self._late: list[Any] = []
        trainer.state_dict = self._state_dict
        trainer.load_state_dict = self._load_state_dict
        trainer.run = self._run

    def detach(self) -> None:
        for handle in [*self._handles, *self._late]:
            handle.remove()
        self.bridge.fail()

    def _begin(self, trainer: Any) -> None:
        if self.bridge.batches > trainer.state.iteration:
            raise ValueError("The engine is starting over, but its hooks' run is not new. Call attach_engine again.")
        for handle in self._late:
            handle.remove()
        # Added now, these follow the user's own handlers: those that validate, and those that compute metrics.
        self._late = [trainer.add_event_handler(_Events.EPOCH_COMPLETED, self._end_epoch)]
        if self._evaluator:
            self._late.append(self._evaluator.add_event_handler(_Events.COMPLETED, self._end_validation))
        self.bridge.begin(max_epochs=trainer.state.max_epochs, batches_per_epoch=trainer.state.epoch_length)
        self._steer()

    def _start_epoch(self, trainer: Any) -> None:
        self._check_it_ran_once()
        state = trainer.state
        done = state.iteration % state.epoch_length if self.bridge.is_starting and state.epoch_length else 0
        self._epoch_began = state.iteration - done
        self.bridge.start_epoch(state.epoch)
        self._steer()

    def _end_batch(self) -> None:
        if self._ran_twice:
            self._check_it_ran_once()
        loss = self._trainer.state.output
        if type(loss) is float:  # as a rule, and a call of `add` would show in a tiny step
            self._losses.total += loss
            self._losses.count += 1
        elif (loss := _loss_in(loss)) is not None:
            self._losses.add(loss)
        if self.bridge.has_work:
            self.bridge.complete_batch(loss)
            self._steer(may_save=self._is_mid_epoch())

    def _end_validation(self, evaluator: Any) -> None:
        metrics = evaluator.state.metrics
        values = {name if name.startswith(VALIDATION_PREFIXES) else f"val_{name}": metrics[name] for name in metrics}
        state = self._trainer.state
        if self.bridge.add_baseline(values):
            self._steer()
        elif self.bridge.close_validation(values, state.iteration):
            self._hold_training_values()
            self.bridge.add_row(mid_epoch=self._is_mid_epoch())
            state.metrics.update(self.bridge.take_measured())
            self._steer(may_save=self._is_mid_epoch())
        elif values and (self.bridge.is_training if state.iteration else self.bridge.is_running):
            self._ran_twice = True

    def _check_it_ran_once(self) -> None:
        """In the trainer's own handlers, since an engine that a handler has raised in cannot run again."""
        if self._ran_twice:
            self._ran_twice = False
            raise ValueError(
                "The evaluator ran twice on the same weights, so nobody can know which was the validation. "
                "Give other data an evaluator of its own."
            )

    def _end_epoch(self, trainer: Any) -> None:
        self._check_it_ran_once()
        self._hold_training_values()
        self.bridge.end_epoch()
        trainer.state.metrics.update(self.bridge.take_measured())
        self._steer()

    def _drop_losses_that_were_rolled_back(self) -> None:
        if self._rollbacks != self.bridge.rollbacks and not self._losses.is_finite():
            self._losses = RunningSum()
        self._rollbacks = self.bridge.rollbacks

    def _hold_training_values(self) -> None:
        self._drop_losses_that_were_rolled_back()
        if self._losses.count:
            self.bridge.hold({"loss": self._losses.mean().value})
        self._losses = RunningSum()

    def _is_mid_epoch(self) -> bool:
        state = self._trainer.state
        return not state.epoch_length or state.iteration - self._epoch_began < state.epoch_length

    def _steer(self, may_save: bool = True) -> None:
        bridge = self.bridge
        if may_save:
            bridge.settle()
            self._drop_losses_that_were_rolled_back()
        if bridge.should_stop and not bridge.is_training:
            self._trainer.terminate()
        elif (bridge.should_stop or bridge.should_end_epoch) and self._is_mid_epoch():
            self._trainer.terminate_epoch()  # which, unlike terminate, still completes the epoch

    # In place of the engine's own methods. Its user keys would hold stale state, and refuse older checkpoints.

    def _state_dict(self) -> Any:
        return type(self._trainer).state_dict(self._trainer) | {STATE_KEY: self.bridge.state_dict()}

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        type(self._trainer).load_state_dict(self._trainer, state)
        self.bridge.resume(state.get(STATE_KEY), self._trainer.state.iteration, clear_stop=self._clear_stop)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._standing_around():
                return type(self._trainer).run(self._trainer, *args, **kwargs)
        except BaseException as error:  # a handler for EXCEPTION_RAISED would change what becomes of it
            self.bridge.fail(error)
            raise

    @contextmanager
    def _standing_around(self) -> Iterator[None]:
        """Ignite's own handlers that save or log."""
        engines = filter(None, [self._trainer, self._evaluator])
        lists = [(engine, entries) for engine in engines for entries in _handlers_of(engine).values()]
        originals = {}
        for engine, entries in lists:
            for index, (handler, *rest) in enumerate(entries):
                if context := self._context_for(inspect.unwrap(handler), engine):
                    entries[index] = (stand_in := functools.partial(inside, context, handler), *rest)
                    originals[stand_in] = handler
        try:
            yield
        finally:
            for _, entries in lists:
                entries[:] = [
                    (originals.get(one, one) if isinstance(one, functools.partial) else one, *rest)
                    for one, *rest in entries
                ]

    def _context_for(self, handler: Any, engine: Any) -> Callable[[], AbstractContextManager[None]] | None:
        if any(kind.__name__ == "BaseOptimizerParamsHandler" for kind in type(handler).__mro__):
            return self.bridge.showing_real_rates
        if isinstance(handler, _handlers.Checkpoint) and (handler.score_function or _holds(handler, self._trainer)):
            return functools.partial(self._checkpointing, handler, engine)
        return None

    def _checkpointing(self, handler: Any, engine: Any) -> AbstractContextManager[None]:
        """A score is one of the validation if it is among the evaluator's values, whatever its sign."""
        if handler.score_function is None or engine is self._evaluator:
            return self.bridge.checkpointing()
        metrics = self._evaluator.state.metrics.values() if self._evaluator else ()
        scores = [abs(float(value)) for value in metrics if isinstance(value, float) or getattr(value, "ndim", 1) == 0]
        is_validated = abs(float(handler.score_function(self._trainer))) in scores
        return self.bridge.checkpointing() if is_validated else nullcontext()


def _loss_in(output: Any) -> Any:
    loss: Any = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, float) and getattr(loss, "ndim", None) != 0:
        return None
    return loss.detach().clone() if isinstance(loss, Tensor) else float(loss)


def _holds(checkpoint: Any, trainer: Any) -> bool:
    """Whether it saves the trainer, and with that the hooks' state."""
    return any(part is trainer for part in getattr(checkpoint, "to_save", {}).values())
