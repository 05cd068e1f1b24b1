"""`replay`: hooks over a recorded history, with no training."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve

from hooklib.backend.ranks import Ranks
from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.hooks.hook import HookLike, TrainerHook, as_hooks
from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run.history import history
from hooklib.run.history.history import History, Row
from hooklib.run.host import OwnHost
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.schedules import Constant

HOST = OwnHost(
    "replay",
    steers_batches={"end_epoch": (e.EpochStarted,)},
    lacks=dict.fromkeys(
        ["skip_optimizer_step", "gradient_clip_norm", "disable_gradient_clipping"], "it makes no updates"
    ),
    only_journals=True,
    advice="a history holds only rows and epochs, so leave this hook out",
)
_LONGEST_GAP = 1000  # of epochs without a row that are still played


class _StandIn:
    """An optimizer that has only rates."""

    def __init__(self, rates: Mapping[str, float]) -> None:
        self.param_groups = [{"params": [], "lr": lr, "name": name} for name, lr in rates.items()]


def replay(hooks: HookLike, source: Any, *, lr: float = 1.0) -> History:
    """What hooks would have decided on a recorded run.

    Args:
        hooks: A list of hooks, or a `HookRegistry`. Copies of them run, so they stay as they are.
        source: A `History`, a list of rows, a dict of columns, a DataFrame, or the path of a log or of
            TensorBoard's event file or folder.
        lr: The rate to start from. The replayed rate is this times the cuts.

    >>> losses = {"val_loss": [0.9, 0.7, 0.8, 0.75, 0.6, 0.65, 0.7, 0.7]}
    >>> {p: len(replay([hl.EarlyStopping(patience=p)], losses)) for p in (2, 3)}
    {2: 4, 3: 8}
    """
    checks.number("replay's lr", lr)
    return replay_history(hooks, *history.recorded(source), lr=lr)


def replay_history(hooks: HookLike, recorded: History, is_own: bool, lr: float = 1.0) -> History:
    """Only a history that hooklib recorded is known to begin with its run's first epoch."""
    rows = recorded.rows
    if not rows:
        raise ValueError("There is nothing to replay: the source has no rows with numbers.")
    names = dict.fromkeys(name for row in rows for name in row)
    groups = [name.removeprefix("lr/") for name in names if name.startswith("lr/")] or ["0"]
    optimizers = Optimizers(_StandIn(dict.fromkeys(groups, lr)), Constant(), "epoch", hosted=False)
    metrics = tuple(name for name in names if not is_bookkeeping(name))
    run = Lifecycle(_copies(hooks), evolve(HOST, reports=metrics), optimizers, Ranks())
    run.expect(ExpectedMetrics(metrics))
    epochs = {row["epoch"] for row in rows}
    max_steps = rows[-1].get("step") if len(epochs) < len(rows) else None  # which then says more than the epochs
    with run.finishing():
        run.begin(max_epochs=max(epochs), max_steps=max_steps or None, is_replay=True, counts_steps=False)
        run.run_pending()
        run.check_metrics()
        _play(run, rows, from_start=is_own)
    _add_note_on_changed_rates(run.history, recorded)
    return run.history


def _play(run: Lifecycle, rows: Iterable[Row], from_start: bool) -> None:
    position = run.position
    for epoch, group in itertools.groupby(rows, key=lambda row: row["epoch"]):
        if from_start and not epoch:
            for row in group:
                run.report({name: value for name, value in row.items() if not is_bookkeeping(name)})
            run.run_pending()
            continue
        if (from_start or position.epoch) and epoch - position.epoch <= _LONGEST_GAP:
            while position.epoch < epoch - 1 and not run.stopped:
                if run.start_epoch():
                    run.end_epoch()
        if run.stopped:
            return
        if not run.start_epoch(epoch):
            continue
        epoch_rows = list(group)
        for row in epoch_rows:
            position.jump_to(row.get("step", position.step))
            values = {name: value for name, value in row.items() if not is_bookkeeping(name)}
            if values:
                run.report(values, mid_epoch=row is not epoch_rows[-1])
                run.run_pending()
            if run.stopped:
                break
        run.end_epoch()
        run.run_pending()


def _copies(hooks: HookLike) -> list[TrainerHook]:
    try:
        return copy.deepcopy(as_hooks(hooks))
    except (TypeError, RuntimeError, copy.Error) as error:
        error.add_note("replay works on deep copies of the hooks. Leave out one that cannot be copied.")
        raise


def _add_note_on_changed_rates(result: History, recorded: History) -> None:
    happened = {(d.epoch, d.step, d.directive) for d in recorded.decisions}
    last = result.rows[-1] if result.rows else {"epoch": 0, "step": 0}
    for decision in result.decisions:
        directive = decision.directive
        moment = (decision.epoch, decision.step)
        changes = (
            directive.lr_scales or directive.restart_schedule or directive.schedule or directive.parameter_group_updates
        )
        if changes and (*moment, directive) not in happened and moment < (last["epoch"], last["step"]):
            result.notes.append(
                f"{decision.hook} changes the rate in epoch {decision.epoch}. "
                "The values after that were recorded in a run without this change."
            )
            return
