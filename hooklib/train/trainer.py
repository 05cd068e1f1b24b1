"""`Trainer`: it checks the arguments, and puts a loop together for each `fit`."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from hooklib.backend import randomness
from hooklib.backend.wrappers import bare_model, is_a
from hooklib.core import arity, checks
from hooklib.core import events as e
from hooklib.core import questions as q
from hooklib.core.errors import warn
from hooklib.core.registry import HookRegistry
from hooklib.reporting.progress import ProgressBar
from hooklib.run.history import History
from hooklib.run.host import LOOP_ACTIONS, NO_FOLDER, Host
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.run.saving import FolderSaver, Resume, open_and_resume
from hooklib.run.signals import Signals
from hooklib.run.updates import Updates
from hooklib.train import devices, parallel
from hooklib.train.bookmark import Bookmark
from hooklib.train.feed import Feed, check_data
from hooklib.train.loop import Loop
from hooklib.train.objective import Objective
from hooklib.train.plan import Plan
from hooklib.train.precision import Precision, PrecisionName
from hooklib.train.rows import Rows
from hooklib.train.scores import Scores, named_metrics
from hooklib.train.step import Step
from hooklib.train.validation import Evaluator

Unit = Literal["epoch", "step"]
HOST = Host(
    "Trainer",
    sends=(*e.STEP_EVENTS, *e.CHECKPOINT_EVENTS, q.BatchScope, q.ValidationScope, q.StepWrapping),
    obeys=dict.fromkeys(LOOP_ACTIONS, (e.TrainingEvent,)),
    advice="for an event of your own, use attach and run.emit",
)
_NO_VALIDATION: Mapping[Any, str] = dict.fromkeys([e.ValidationCompleted, q.ValidationScope], "fit has no val data")
__tracebackhide__ = True


class Trainer:
    """A minimal loop with hooks, for one device or under `torchrun`.

    A batch `(*inputs, targets)` goes to `loss_fn(model(*inputs), targets)`, and a mapping to `model(**batch)`.
    `step_fn(model, batch)` replaces both. Either may return a mapping with `loss`, further values to report,
    and a `weight`. `metrics` maps names to `f(outputs, targets)` or to torchmetrics objects.

    >>> trainer = Trainer(model, optimizer, loss_fn, hooks=[hl.EarlyStopping(patience=3)], progress=False)
    >>> trainer.fit(train, val, max_epochs=2).columns
    ['epoch', 'step', 'train_loss', 'val_loss', 'lr']
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        *,
        hooks: Any = (),
        metrics: Mapping[str, Any] | Sequence[Any] | None = None,
        step_fn: Callable[[Any, Any], Any] | None = None,
        scheduler: Any = None,
        schedule_unit: Unit | None = None,
        device: str | torch.device = "auto",
        precision: PrecisionName = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        keep_last: int | None = 3,
        progress: bool = True,
        profile: bool = False,
    ) -> None:
        _check_torch_objects(model, optimizer)
        self.model, self.optimizer, self.device = model, optimizer, devices.choose(device)
        self._objective, self._precision = Objective(loss_fn, step_fn), Precision(precision, self.device)
        self._accumulate = checks.whole("accumulate", accumulate, at_least=1)
        self._unit_unsaid = scheduler is not None and schedule_unit is None
        self._clip_norm = None if clip_norm is None else checks.number("clip_norm", clip_norm, "(0, inf]")
        if keep_last is not None:
            checks.whole("keep_last", keep_last, at_least=1)
        ranks = parallel.join(self.device)
        self._network = parallel.prepare(model, optimizer, self.device, ranks)
        self._run = run = Lifecycle(
            hooks,
            HOST.without(NO_FOLDER) if checkpoint_dir is None else HOST,
            Optimizers(optimizer, scheduler, schedule_unit or "epoch", hosted=False),
            ranks,
            model=self._network,
            scaler=self._precision.scaler,
            profile=profile,
            defaults=[ProgressBar()] if progress else [],
        )
        self._host, self._scores = run.host, Scores(named := named_metrics(metrics), self.device, ranks)
        unwrapped = model.module if is_a(model, "DistributedDataParallel") else model  # ranks validate unevenly
        self._evaluator = Evaluator(
            unwrapped, self._objective, self._precision, named, self.device, devices.mover(self.device), ranks
        )
        self._saver = None if checkpoint_dir is None else FolderSaver(run, checkpoint_dir, keep_last)
        self._paused: Bookmark | None = None
        self._stop_cleared = False

    @property
    def hooks(self) -> HookRegistry:
        return self._run.registry

    @property
    def history(self) -> History:
        return self._run.history

    def fit(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        validate_every: int | None = None,
        validate_unit: Unit | None = None,
        report_every: int | None = None,
        resume: Resume = False,
    ) -> History:
        """Train until a limit is reached or a hook says stop. The limits are totals over all calls.

        `resume=True` takes the newest good checkpoint in `checkpoint_dir`, if there is one; a path takes that one.
        """
        plan = Plan(max_epochs, max_steps, validate_every, validate_unit, report_every, val is not None)
        if max_steps and self._unit_unsaid:
            raise ValueError("With max_steps, say what the scheduler counts: schedule_unit='step' or 'epoch'.")
        check_data("The training data", train)
        run, signals = self._run, Signals(self._run.ranks)
        run.host = self._host.without(_NO_VALIDATION) if val is None else self._host
        try:
            with run.finishing():
                loop = self._assemble(plan, train, val, resume, signals)
                if is_over := loop.is_over():
                    warn(_nothing_to_do(run))
                if resume or not is_over:  # a finished run that was just loaded still ends as it did, with its clean-up
                    self._train(loop)
        finally:
            signals.restore()
            run.host = self._host
        return run.history

    def evaluate(self, loader: Iterable[Any] | Mapping[str, Iterable[Any]]) -> dict[str, float]:
        """The `loss` and the metrics of the model as it is now. No hook runs, and no row is added."""
        return self._evaluator(self._evaluator.sets(loader, ""))

    def clear_stop(self) -> None:
        """Let a run that a hook has stopped go on at the next `fit`, also if that resumes it from a checkpoint."""
        self._run.history.stop_reason, self._stop_cleared = None, True

    def _assemble(self, plan: Plan, train: Any, val: Any, resume: Resume, signals: Signals) -> Loop:
        run = self._run
        rows = Rows(run, plan, self._scores, self._evaluator, val, signals)
        loaded = open_and_resume(run, self._saver, resume)
        if self._stop_cleared:
            run.history.stop_reason, self._stop_cleared = None, False
        bookmark = Bookmark.of(loaded, self._scores, run) if loaded else self._paused
        plan.check_lasts(train, val, run.position)
        place = bookmark.place_in(train, run.position) if bookmark else None
        if bookmark:
            rows.load_state_dict(bookmark.rows)
        self._paused = bookmark
        feed = Feed(train, run.ranks, self.device, place)
        updates = Updates(run, next(iter(run.optimizers)), self._clip_norm)
        step = Step(updates, self._objective, self._precision, self._scores, self._accumulate)
        return Loop(run, plan, feed, self._evaluator.move, step, rows, signals)

    def _train(self, loop: Loop) -> None:
        run, feed, step = self._run, loop.feed, loop.step
        position, forward = run.position, self._evaluator.forward  # for `passes`, which outlives the fit

        def check_names(extras: Any) -> None:
            step.before_first_update = None
            loop.rows.check_names(extras)

        def passes() -> Iterator[Callable[[], Any]]:
            batches = itertools.islice(feed.data, feed.length or position.batch)
            return (functools.partial(forward, batch) for batch in batches)

        if self._saver:
            self._saver.loop_state = lambda: Bookmark.here(loop).stored(self._scores)
        if self._paused and self._paused.random:
            randomness.restore(self._paused.random, self.device)
        if not (self.model.training and bare_model(self.model).training):
            self._network.train()
        step.before_first_update, run.position.accumulation_steps = check_names, self._accumulate
        step.discard()
        loop.signals.install()
        try:
            run.begin(
                model=self.model,
                device=self.device,
                max_epochs=loop.plan.max_epochs,
                max_steps=loop.plan.max_steps,
                loss_fn=self._objective.loss_fn,
                batches_per_epoch=feed.length,
                training_passes=None if isinstance(feed.original, Iterator) else passes,
            )
            loop()
            run.saver.save_last()
            loop.signals.check()
        except BaseException:
            self._paused = Bookmark.here(loop, randomness.capture(self.device))
            raise
        else:
            self._paused = Bookmark.here(loop)
        finally:
            step.before_first_update = None  # it holds the step, and the cycle would keep the model alive
            step.discard()


def _check_torch_objects(model: Any, optimizer: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}.")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be one torch optimizer, not {optimizer!r}. For several, use attach.")
    if not arity.accepts(type(optimizer).step, 1):
        raise TypeError(f"{type(optimizer).__name__} needs a closure. Write the loop yourself, and use attach.")


def _nothing_to_do(run: Lifecycle) -> str:
    if run.stopped:
        return f"The run has stopped: {run.history.stop_reason}. To go on, call trainer.clear_stop() first."
    where = f"epoch {run.position.epoch}, step {run.position.step}"
    return f"There is nothing to do: the run is at {where}, and the limits are totals. Raise max_epochs or max_steps."
