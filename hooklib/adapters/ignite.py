"""Hooks in Ignite."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hooklib.adapters.bridge import ADVICE, STATE_KEY, Bridge
from hooklib.backend.checkpoints.storable import storable
from hooklib.backend.ranks import current_ranks
from hooklib.backend.wrappers import is_a
from hooklib.core import events as e
from hooklib.core.errors import require, warn
from hooklib.core.metrics import is_validation
from hooklib.core.questions import ValidationScope
from hooklib.run.host import Host
from hooklib.run.lifecycle import Lifecycle, Saver
from hooklib.run.optimizers import Optimizers
from hooklib.run.run import Run

__all__ = ["attach_engine"]
_Events = require("ignite.engine", "pytorch-ignite", "hooklib.adapters.ignite").Events
HOST = Host(
    "Ignite",
    sends=(*e.OPTIMIZER_EVENTS, e.BatchCompleted, ValidationScope),
    obeys={"end_epoch": (*e.OPTIMIZER_EVENTS, e.BatchCompleted)},
    advice=ADVICE,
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
) -> Run:
    """Run `hooks` in the engine `trainer`. Their state becomes part of its `state_dict`.

    You run `evaluator` as before, and its metrics get `val_`. The mean of the trainer's output, or of its
    `loss`, is `train_loss`. `checkpoint` is the handler, such as Ignite's `Checkpoint`, that a save calls.

    >>> from ignite.engine import Engine
    >>> engine = Engine(lambda engine, batch: 1.0)
    >>> run = attach_engine([hl.EarlyStopping(patience=2)], engine)
    >>> engine.run([0], max_epochs=10).epoch
    3
    """
    lacks: dict[object, str] = {} if checkpoint else {"save_tags": "give attach_engine a checkpoint=Checkpoint(...)"}
    if evaluator is None:
        lacks |= dict.fromkeys([e.ValidationCompleted, ValidationScope], "it was given no evaluator")
    writes_itself = is_a(scheduler, "ParamScheduler")  # Ignite's own kind, which sets the rate from outside
    optimizers = Optimizers(optimizer, None if writes_itself else scheduler, schedule_unit, hosted=True)
    run = Lifecycle(hooks, HOST.without(lacks), optimizers, current_ranks(), model=model, scaler=scaler)
    if earlier := vars(trainer).get("_hooklib"):
        earlier.detach()
    run.saver = trainer._hooklib = link = _Link(Bridge(run, evaluator is not None), trainer, evaluator, checkpoint)
    return link.bridge.run


class _Link(Saver):
    def __init__(self, bridge: Bridge, trainer: Any, evaluator: Any, checkpoint: Any) -> None:
        self.bridge, self._trainer, self._checkpoint = bridge, trainer, checkpoint
        self._total: Any = 0.0
        self._count = 0
        handlers = [
            (trainer, _Events.STARTED, self._begin),
            (trainer, _Events.EPOCH_STARTED, self._start_epoch),
            (trainer, _Events.ITERATION_STARTED, bridge.count_batch),
            (trainer, _Events.ITERATION_COMPLETED, self._end_batch),
            (trainer, _Events.COMPLETED, bridge.finish),
            (evaluator, _Events.STARTED, bridge.open_validation),
        ]
        self._handles = [engine.add_event_handler(event, handler) for engine, event, handler in handlers if engine]
        self._evaluator, self._late = evaluator, list[Any]()
        vars(trainer).update(state_dict=self._state_dict, load_state_dict=self._load_state_dict, run=self._run)

    def save(self, tag: str | None) -> None:
        self._checkpoint(self._trainer)

    def detach(self) -> None:
        for handle in [*self._handles, *self._late]:
            handle.remove()
        self.bridge.lifecycle.finish("interrupted")

    def _begin(self, trainer: Any) -> None:
        if self.bridge.lifecycle.position.global_batch_step > trainer.state.iteration:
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
        self.bridge.start_epoch(trainer.state.epoch)
        self._steer()

    def _end_batch(self, trainer: Any) -> None:
        output = trainer.state.output
        loss: Any = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, float) or getattr(loss, "ndim", None) == 0:
            loss = loss.detach() if hasattr(loss, "detach") else loss
            self._total, self._count = self._total + loss, self._count + 1
        else:
            loss = None
        self.bridge.complete_batch(loss)
        self._steer(may_save=self._is_mid_epoch())

    def _end_validation(self, evaluator: Any) -> None:
        values = {name if is_validation(name) else f"val_{name}": v for name, v in evaluator.state.metrics.items()}
        state = self._trainer.state
        if self.bridge.close_validation(values, state.iteration):
            self._hold_training_values()
            self.bridge.add_row(mid_epoch=self._is_mid_epoch())
            self._steer(may_save=self._is_mid_epoch())
        elif values and self.bridge.in_epoch and not self.bridge.fresh and state.iteration:
            warn("The evaluator ran twice on the same weights, and only the first counts. Give other data its own.")

    def _end_epoch(self, trainer: Any) -> None:
        self._hold_training_values()
        self.bridge.end_epoch()
        self._steer()

    def _hold_training_values(self) -> None:
        if self._count:
            self.bridge.hold({"loss": self._total / self._count})
        self._total, self._count = 0.0, 0

    def _is_mid_epoch(self) -> bool:
        state = self._trainer.state
        return not state.epoch_length or state.iteration % state.epoch_length != 0

    def _steer(self, may_save: bool = True) -> None:
        run = self.bridge.lifecycle
        if may_save:
            run.settle()
        if run.stopped and (self.bridge.fresh or not self.bridge.in_epoch):
            self._trainer.terminate()
        elif (run.stopped or run.orders.end_epoch) and self._is_mid_epoch():
            self._trainer.terminate_epoch()  # which, unlike terminate, still completes the epoch

    # In place of the engine's own methods. Its user keys would hold stale state, and refuse older checkpoints.

    def _state_dict(self) -> Any:
        return type(self._trainer).state_dict(self._trainer) | {STATE_KEY: storable(self.bridge.state_dict())}

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        type(self._trainer).load_state_dict(self._trainer, state)
        self.bridge.resume(state.get(STATE_KEY), self._trainer.state.iteration)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return type(self._trainer).run(self._trainer, *args, **kwargs)
        except BaseException as error:  # a handler for EXCEPTION_RAISED would change what becomes of it
            self.bridge.lifecycle.finish(error=error)
            raise
