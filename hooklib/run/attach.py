"""`attach`: hooks in a loop of your own."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal

from hooklib.backend.ranks import Ranks, current_ranks
from hooklib.core import events as e
from hooklib.core.metrics import Catalog
from hooklib.core.questions import BatchScope, StepWrapping, ValidationScope
from hooklib.run.host import LOOP_ACTIONS, NO_FOLDER, Host
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.run.run import Run

_EMITTABLE = (*e.PASS_EVENTS, e.BatchCompleted, e.ValidationCompleted)


def own_loop(emits: tuple[type[e.TrainingEvent], ...] = ()) -> Host:
    for kind in emits:
        if not (isinstance(kind, type) and issubclass(kind, e.TrainingEvent)):
            raise TypeError(f"emits lists event classes, such as hooklib.LossComputed, not {kind!r}.")
        if kind in e.EVENTS and kind not in _EMITTABLE:
            raise ValueError(f"The run sends {kind.__name__} itself. Leave it out of emits.")
    return Host(
        "your loop",
        sends=(*e.OPTIMIZER_EVENTS, *e.CHECKPOINT_EVENTS, ValidationScope, *emits),
        obeys=dict.fromkeys(LOOP_ACTIONS, emits) | {"end_epoch": (e.EpochStarted, *emits)},
        lacks=dict.fromkeys([BatchScope, StepWrapping], "only Trainer runs the batches itself"),
        advice="declare it with attach(..., emits=[EVENT]), and send it with run.emit",
    )


def attach(
    hooks: Any,
    *,
    model: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    schedule_unit: Literal["epoch", "step"] = "epoch",
    scaler: Any = None,
    metric_names: Iterable[str] | None = None,
    emits: Iterable[type[e.TrainingEvent]] = (),
    checkpoint_dir: str | os.PathLike[str] | None = None,
    keep_last: int | None = 3,
    resume: bool | str | os.PathLike[str] = False,
    distributed: bool = True,
) -> Run:
    """Start a run of `hooks` in your own loop.

    With an `optimizer`, its `step()` sends the optimizer events and obeys their directives. You step a torch
    `scheduler` yourself, as before; the run steps a pure schedule. Both may be dicts by name.
    `metric_names` lists metrics that the first report lacks, and `emits` the events that you will `emit`.
    Under `torchrun` every rank must attach, unless `distributed` is False.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    >>> run = attach([hl.ReduceLROnPlateau(factor=0.5)], optimizer=optimizer)
    >>> for epoch in run.epochs(3):
    ...     optimizer.step()
    ...     run.report(val_loss=1.0)
    >>> run.history["lr"]
    [0.1, 0.1, 0.05]
    """
    declared: tuple[Any, ...] = (emits,) if isinstance(emits, type) else tuple(emits)
    host = own_loop(declared) if checkpoint_dir is not None else own_loop(declared).without(NO_FOLDER)
    optimizers = Optimizers(optimizer, scheduler, schedule_unit, hosted=True)
    ranks = current_ranks() if distributed else Ranks()
    scaler = scaler or getattr(optimizer, "scaler", None)  # Accelerate keeps it there
    run = Lifecycle(hooks, host, optimizers, ranks, model=model, scaler=scaler)
    run.expect(Catalog((metric_names,) if isinstance(metric_names, str) else tuple(metric_names or ())))
    try:
        if checkpoint_dir is not None or resume:
            from hooklib.run.saving import FolderSaver, open_and_resume

            saver = None if checkpoint_dir is None else FolderSaver(run, checkpoint_dir, keep_last)
            open_and_resume(run, saver, resume)
        run.begin(tap=True)
    except BaseException as error:
        run.finish(error=error)
        raise
    return Run(run, declared)
