"""`attach`: hooks in a loop of your own."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from hooklib.backend.ranks import Ranks, current_ranks
from hooklib.backend.wrappers import ddp_of, each_optimizer, has_fsdp1
from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.directives import actions_on
from hooklib.core.habits import knows_habits
from hooklib.core.hooks.hook import HookLike
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run.host import NO_FOLDER, without
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.loop_events import host_of_a_loop
from hooklib.run.optimizers import Optimizers
from hooklib.run.run import Run
from hooklib.run.saving.autosave import checked_interval

_ON_ONE_REPLICA = (
    "it would change the rate on this rank alone, and the DDP model's replicas would drift apart. "
    "Leave distributed=False out, and have the other ranks call run.report() with no values"
)


@knows_habits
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
    clip_norm: float | None = None,
    autosave: float | None = 600.0,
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
        emits: The events that you will send yourself, with `run.emit`.
        checkpoint_dir: The folder for checkpoints, or its URL. The run then also saves at its end, and on a signal.
        keep_last: How many checkpoints of each tag to keep. None keeps all.
        resume: True for the newest good checkpoint in `checkpoint_dir`, if there is one, or the path of one.
        distributed: Under `torchrun`, whether all ranks share this run. They must then all attach and report.
        writes_lr: Whether your loop sets `group["lr"]` itself. It then always finds its own value there, and
            cuts are put in for the length of each update only.
        state: Your loop's own state by name, which checkpoints keep and restore in place: objects with a
            `state_dict`, generators of torch, NumPy or Python, tensors, arrays, dicts, lists, deques and sets.
        save_frozen: If false, checkpoints leave out the parameters that have never changed.
        save_in_background: Whether a save is written while the loop goes on. It costs a copy in host memory.
        clip_norm: The norm to clip each update's gradients to.
        autosave: With a folder, the run saves by itself once it has trained for so many seconds without a
            checkpoint that it can resume from. It keeps one such file. None turns that off.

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
    host = host_of_a_loop(emitted)
    optimizers = Optimizers(optimizer, scheduler, schedule_unit, hosted=True, writes_lr=writes_lr)
    ranks = current_ranks() if distributed else Ranks()
    scaler = scaler or getattr(next(iter(each_optimizer(optimizer)), None), "scaler", None)  # Accelerate keeps it there
    if ranks.size > 1 and has_fsdp1(model):
        host = without(
            host, {"gradient_clip_norm": "FSDP1 hides the whole norm: use its clip_grad_norm_, or fully_shard"}
        )
    if not distributed and (ddp := ddp_of(model)) is not None and ddp.process_group.size() > 1:
        host = without(host, dict.fromkeys(actions_on("rates"), _ON_ONE_REPLICA))
    if clip_norm is not None:
        checks.number("clip_norm", clip_norm, "(0, inf]")
        if why := optimizers.why_updates_are_unseen() or host.lacks.get("gradient_clip_norm"):
            raise ValueError(f"clip_norm cannot be carried out in your loop: {why}.")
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
        autosave=checked_interval(autosave, saver is not None),
    )
    run.expect(ExpectedMetrics(names))
    attached = Run(run, emitted, clip_norm=clip_norm, writes_lr=writes_lr)
    attached._loop.start(resume)
    attached._can_go_on = True
    return attached
