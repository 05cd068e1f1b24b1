"""`attach`: hooks in a loop of your own."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from attrs import evolve

from hooklib.backend.ranks import Ranks, current_ranks
from hooklib.backend.wrappers import each_optimizer, has_fsdp1, is_a, shells
from hooklib.core import events as e
from hooklib.core.directives import actions_on
from hooklib.core.hooks.hook import HookLike
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run.host import NO_FOLDER, OwnHost, without
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.run.run import Run

_EMITTABLE = (*e.PASS_EVENTS, e.BatchCompleted, e.ValidationCompleted)


def attach(
    hooks: HookLike,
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
    writes_lr: bool = False,
    state: Mapping[str, Any] | None = None,
    save_frozen: bool = True,
    save_in_background: bool = False,
) -> Run:
    """Start a run of hooks in your own loop.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        model: The model, for hooks that need it and for checkpoints.
        optimizer: A torch optimizer, whose `step()` then sends the optimizer events and obeys their directives.
            Several that share a backward pass go in a list, and those that step on their own in a dict by name.
        scheduler: A torch scheduler, which you step yourself as before, or a pure schedule, which the run steps.
            For several optimizers it may be a list, or a dict by name.
        schedule_unit: Whether a pure schedule moves with each "epoch" or each "step".
        scaler: Your `GradScaler`, if you use one.
        metric_names: The metrics that the first report lacks, so that hooks may watch them.
        emits: The events that you will send with `run.emit`.
        checkpoint_dir: The folder for checkpoints. The run then also saves at its end, and on a signal.
        keep_last: How many checkpoints of each tag to keep. None keeps all.
        resume: True for the newest good checkpoint in `checkpoint_dir`, if there is one, or the path of one.
        distributed: Under `torchrun`, whether all ranks share this run. They must then all attach and report.
        writes_lr: Whether your loop sets `group["lr"]` itself. It then always finds its own value there, and
            cuts are put in for the length of each update only.
        state: Your loop's own state by name, which checkpoints keep and restore in place: objects with a
            `state_dict`, generators of torch, NumPy or Python, and dicts.
        save_frozen: If false, checkpoints leave out the parameters that have never changed.
        save_in_background: Whether a save is written while the loop goes on. It costs a copy in host memory.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    >>> run = attach([hl.ReduceLROnPlateau(factor=0.5)], optimizer=optimizer)
    >>> for epoch in run.epochs(3):
    ...     optimizer.step()
    ...     run.report(val_loss=1.0)
    >>> run.history["lr"]
    [0.1, 0.1, 0.05]
    """
    emitted: tuple[Any, ...] = (emits,) if isinstance(emits, type) else tuple(emits)
    names = (metric_names,) if isinstance(metric_names, str) else tuple(metric_names or ())
    host = _own_loop(emitted)
    optimizers = Optimizers(optimizer, scheduler, schedule_unit, hosted=True, writes_lr=writes_lr)
    ranks = current_ranks() if distributed else Ranks()
    scaler = scaler or getattr(next(iter(each_optimizer(optimizer)), None), "scaler", None)  # Accelerate keeps it there
    if ranks.size > 1 and has_fsdp1(model):
        host = without(
            host, {"gradient_clip_norm": "FSDP1 hides the whole norm: use its clip_grad_norm_, or fully_shard"}
        )
    if not distributed and any(
        is_a(shell, "DistributedDataParallel") and shell.process_group.size() > 1 for shell in shells(model)
    ):
        host = evolve(host, has_unseen_replicas=True)
    if checkpoint_dir is None:
        host = without(host, NO_FOLDER)
        saver = None
    else:
        from hooklib.run.saving.saver import FolderSaver

        saver = FolderSaver(checkpoint_dir, keep_last, model, ranks, save_in_background)
    run = Lifecycle(
        hooks,
        host,
        optimizers,
        ranks,
        model=model,
        scaler=scaler,
        saver=saver,
        user_state=state,
        save_frozen=save_frozen,
    )
    run.expect(ExpectedMetrics(names))
    try:
        if saver or resume:
            run.open_and_resume(resume)
        run.begin(hook_steps=True, saves_at_steps=True)
        if saver:
            run.check_can_save()
        run.run_pending()
    except BaseException as error:
        run.finish(error=error)
        raise
    return Run(run, emitted)


def _own_loop(emits: tuple[type[e.TrainingEvent], ...]) -> OwnHost:
    for kind in emits:
        if not (isinstance(kind, type) and issubclass(kind, e.TrainingEvent)):
            raise TypeError(f"emits lists event classes, such as hooklib.LossComputed, not {kind!r}.")
        if kind in (*e.EVENTS, *e.BY_NAME_ONLY) and kind not in _EMITTABLE:
            raise ValueError(f"The run sends {kind.__name__} itself. Leave it out of emits.")
    return OwnHost(
        "your loop",
        sends=(*e.OPTIMIZER_EVENTS, *e.CHECKPOINT_EVENTS, "validation", *emits),
        steers_batches=dict.fromkeys(actions_on("batches"), emits) | {"end_epoch": (e.EpochStarted, *emits)},
        lacks=dict.fromkeys(["batch", "wrap_step"], "only Trainer runs the batches itself"),
        advice="declare it with attach(..., emits=[EVENT]), and send it with run.emit",
    )
