"""`Remote`: a person as one more hook."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path
from typing import Any

from attrs import evolve

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.handler import Gate
from hooklib.core.events import (
    CheckpointSaved,
    MetricsReported,
    ModelReady,
    OptimizerStepCompleted,
    RunCompleted,
    TrainingEvent,
)
from hooklib.core.hooks.hook import TrainerHook, Transformer
from hooklib.core.hooks.pipe import Stage
from hooklib.core.transformers.routing import on, priority
from hooklib.remote.desk import Desk
from hooklib.remote.status import Standing

_PERIOD = 0.5  # seconds between two looks for commands
_LONGEST_STRIDE = 1000  # updates
_HIGHEST_RATE = 1000.0  # far above it, an optimizer's step raises for overflow
_KEEP_THE_RATE = TrainingDirective(save_tags=[None], reason="so that a resume keeps the new rate")


class _NowAndThen(Gate):
    """Opens about once in `_PERIOD`. Several ranks go by a count of updates, so that they need not talk in between."""

    def __init__(self) -> None:
        super().__init__()
        self._shut_until = 0.0  # on one rank, by the clock
        self._shut = range(0)  # on several, the steps
        self._seconds = -math.inf  # when it last opened there

    def sleeps_at(self, step: int) -> bool:
        return time.monotonic() < self._shut_until or step in self._shut

    def may_open(self, event: TrainingEvent) -> bool:
        return event.step not in self._shut

    def opens(self, event: Any) -> bool:
        if self.sleeps_at(event.step):
            return False
        if event.identity.world_size == 1:
            self._shut_until = time.monotonic() + _PERIOD
            return True
        seconds = event.access.clock()  # which is the same on all ranks
        stride = len(self._shut) + 1
        fitting = stride * _PERIOD / max(seconds - self._seconds, 1e-9)
        self._shut = range(event.step + 1, event.step + int(min(fitting, 1.5 * stride + 1, _LONGEST_STRIDE)))
        self._seconds = seconds
        return True


_last = priority(math.inf)  # so that a command is checked against what all other hooks have decided
_now_and_then = Transformer(Stage("now_and_then", (), {}, lambda handler: [handler.behind(_NowAndThen())]))


class Remote(TrainerHook):
    """Lets `send` and the `hooklib` command watch and steer the run, through files in a folder.

    Args:
        folder: A local folder, which may be the `checkpoint_dir`. Whoever can write to it can steer.

    >>> run = hl.attach([Remote("run")], optimizer=optimizer)
    >>> open("run/stop", "w").close()
    >>> run.report(loss=1.0)
    >>> run.history.stop_reason
    'a file named stop was put in the folder'
    >>> run.close()
    """

    _desk: Desk | None = None  # on rank 0, while the run lasts
    _next_look = 0.0
    _taken_at = -2  # the step

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = checks.local_path("Remote's folder", folder)
        self.parameters = {"folder": str(folder)}

    @_last
    @on(MetricsReported, optional=True)
    def _at_a_row(self, event: MetricsReported) -> list[TrainingDirective] | None:
        directives = self._serve(event)
        if self._desk:
            self._desk.write_soon()
        return directives

    def _serve(self, event: TrainingEvent) -> list[TrainingDirective] | None:
        if self._desk is None:
            return None
        self._desk.standing = _standing(event, self._desk.standing)
        return self._look(self._desk, event) if time.monotonic() >= self._next_look else None

    @_last
    @_now_and_then
    @on(OptimizerStepCompleted, optional=True)
    def _after_an_update(self, event: OptimizerStepCompleted) -> list[TrainingDirective] | None:
        is_too_soon = event.step == self._taken_at + 1  # the journal would count the two in one entry
        return None if is_too_soon else self._serve(event)

    @on(ModelReady)
    def _open(self, event: ModelReady) -> None:
        if self._desk:
            self._desk.close()
        self._desk = None
        self._next_look = 0.0
        if event.identity and event.identity.rank == 0 and not event.access.is_replay:
            self._desk = Desk(self.folder.absolute(), event.history, _standing(event, Standing()))

    @on(CheckpointSaved, optional=True)
    def _saved(self, event: CheckpointSaved) -> None:
        if self._desk and isinstance(event.path, Path):
            self._desk.standing = evolve(self._desk.standing, checkpoint_dir=str(event.path.absolute().parent))

    @on(RunCompleted)
    def _close(self, event: RunCompleted) -> None:
        desk, self._desk = self._desk, None
        if desk:
            desk.standing = evolve(_standing(event, desk.standing), ended=event.completion_reason)
            desk.close()

    def _look(self, desk: Desk, event: TrainingEvent) -> list[TrainingDirective] | None:
        self._next_look = time.monotonic() + _PERIOD / 2
        letter = desk.take()
        if letter is None:
            return None
        try:
            directive = letter.directive()
            _check(directive, event)
        except (ValueError, TypeError, LookupError) as error:
            desk.refuse(letter, str(error))
            return None
        self._taken_at = event.step
        desk.await_the_journal(letter, directive, event.step)
        changes_rates = directive.lr_scales or directive.parameter_group_updates
        return [directive, _KEEP_THE_RATE] if changes_rates and _can_save(event) else [directive]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_desk": None}


def _standing(event: TrainingEvent, earlier: Standing) -> Standing:
    rates = event.access.real_rates() if event.access.real_rates else []
    return evolve(earlier, epoch=event.epoch, step=event.step, lr=rates[0] if rates else None)


def _check(directive: TrainingDirective, event: TrainingEvent) -> None:
    if event.history.stop_reason is not None:
        raise ValueError(f"It is stopping already: {event.history.stop_reason}.")
    event.access.check(directive)
    rates = [values["lr"] for values in directive.parameter_group_updates.values()]
    growth = math.prod(max(scale.factor, 1) for scale in directive.lr_scales)
    highest = max(rates, default=0)
    if growth > 1 and event.access.real_rates:
        highest = growth * max(highest, *event.access.real_rates())
    if not highest <= _HIGHEST_RATE:
        raise ValueError(
            f"That would make a learning rate {highest:.4g}, and a command may go up to {_HIGHEST_RATE:g}."
        )


def _can_save(event: TrainingEvent) -> bool:
    try:
        event.access.check(_KEEP_THE_RATE)
    except ValueError:
        return False
    return True
