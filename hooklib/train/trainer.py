"""`Trainer`: it checks the arguments, and puts a loop together for each `fit`."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from attrs import evolve

from hooklib.algorithms.schedule_free import ScheduleFree
from hooklib.backend import devices, randomness
from hooklib.backend.data.batches import check_data
from hooklib.backend.data.feed import Feed
from hooklib.backend.data.loaders import side_pass
from hooklib.backend.data.splitting import Splitter
from hooklib.backend.data.workers import outliving_signals
from hooklib.backend.devices import mover
from hooklib.backend.models import wake_pretrained_parts
from hooklib.backend.optimizers import evaluation_weights, is_schedule_free
from hooklib.backend.schedulers import check_length_is_in_epochs
from hooklib.backend.wrappers import bare_model, bare_optimizer, each_optimizer, is_a
from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.directives import actions_on
from hooklib.core.habits import knows_habits
from hooklib.core.hooks import signatures
from hooklib.core.hooks.hook import HookLike, TrainerHook, as_hook
from hooklib.core.registry import HookRegistry
from hooklib.core.text import html
from hooklib.core.text.reprs import printable
from hooklib.reporting.progress import ProgressBar
from hooklib.run.course import Course
from hooklib.run.evaluating import as_in_validation
from hooklib.run.history.history import History
from hooklib.run.host import EPOCHS, NO_FOLDER, ON_AN_ITERATOR, Lacks, OwnHost, without
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.run.saving.autosave import checked_interval
from hooklib.run.saving.checkpoints import Resume
from hooklib.run.saving.saver import FolderSaver
from hooklib.run.signals import Signals
from hooklib.run.state import Position
from hooklib.train import parallel, rate_search
from hooklib.train.loop import Loop, LoopState
from hooklib.train.objective import Extras, Objective
from hooklib.train.precision import Precision, PrecisionName
from hooklib.train.retry import Retry
from hooklib.train.rows import Plan, RowSchedule
from hooklib.train.scores import Scores, batch_metrics, metric_functions, named_metrics
from hooklib.train.step import TrainStep
from hooklib.train.validation import Evaluator, predict
from hooklib.train.window import Window

Unit = Literal["epoch", "step"]
HOST = OwnHost(
    "Trainer",
    sends=(*e.STEP_EVENTS, *e.CHECKPOINT_EVENTS, "batch", "validation", "wrap_step"),
    steers_batches=dict.fromkeys(actions_on("batches"), (e.TrainingEvent,)),
    advice="for an event of your own, use attach and run.emit",
)
_NO_VALIDATION: Lacks = dict.fromkeys([e.ValidationCompleted, "validation"], "fit has no val data")
__tracebackhide__ = True


class Trainer:
    """A minimal loop with hooks, for one device or under `torchrun`.

    A batch `(*inputs, targets)` goes to `loss_fn(model(*inputs), targets)`, and a mapping to `model(**batch)`.

    Args:
        model: The model. It is moved to the device, and under `torchrun` wrapped in DDP.
        optimizer: A torch optimizer over its parameters, or a list of them, which make one update together.
        loss_fn: `f(outputs, targets)`. It returns the loss, or a mapping with `loss`, further values to report,
            and a `weight` in place of the batch size. Without it, the model's output must have a `loss`.
        hooks: A list of hooks, or a `HookRegistry`.
        metrics: By name, functions `f(outputs, targets)` or torchmetrics objects, for training and validation,
            or a `dataset_metric`.
        step_fn: `f(model, batch)`, in place of the forward pass and `loss_fn`. It returns what `loss_fn` does.
        scheduler: A pure schedule or a torch scheduler, which the trainer steps. For a list of optimizers, it may
            be a list.
        schedule_unit: Whether that moves with each "epoch", the default, or with each "step".
        device: Where to train. "auto" is CUDA, else MPS, else the CPU.
        precision: "fp32", "bf16", "fp16", or "auto" for the best that a CUDA device has, and fp32 elsewhere.
        accumulate: How many batches make one update.
        clip_norm: The norm to clip each update's gradients to.
        checkpoint_dir: The folder for checkpoints, or its URL. The run then also saves at its end, and on a signal.
        keep_last: How many checkpoints of each tag to keep. None keeps all.
        progress: Whether to show a `ProgressBar`.
        profile: Whether to time each hook, in `history.timings`.
        split_data: On several ranks, whether to split the data between them. By default it is split if they all
            have the same.
        metric_names: Metrics that a hook adds by editing rows, so that others may watch them. `measure` needs none.
        save_frozen: If false, checkpoints leave out the parameters that have never changed.
        save_in_background: Whether a save is written while training goes on. It costs a copy in host memory.
        state: Further state by name, which checkpoints keep and restore in place, as in `attach`. A `loss_fn` or
            `step_fn` with `state_dict` and `load_state_dict` is saved without this.
        autosave: With a folder, the run saves by itself once it has trained for so many seconds without a
            checkpoint that it can resume from. It keeps one such file. None turns that off.

    >>> trainer = Trainer(model, optimizer, loss_fn, hooks=[hl.EarlyStopping(patience=3)], progress=False)
    >>> trainer.fit(train, val, max_epochs=2).columns
    ['epoch', 'step', 'train_loss', 'val_loss', 'lr']
    """

    @knows_habits
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        loss_fn: Callable[[Any, Any], Any] | None = None,
        *,
        hooks: HookLike = (),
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
        split_data: bool | None = None,
        metric_names: Iterable[str] | None = None,
        save_frozen: bool = True,
        save_in_background: bool = False,
        state: Mapping[str, Any] | None = None,
        autosave: float | None = 600.0,
    ) -> None:
        _check_torch_objects(model, optimizer)
        if keep_last is not None:
            checks.whole_number("keep_last", keep_last, at_least=1)
        if not isinstance(split_data, bool | None):
            raise TypeError(f"split_data must be True, False or None, not {split_data!r}.")
        named = named_metrics(metrics)
        self.model = self._model = model
        self.optimizer = optimizer
        self.device = self._device = devices.choose(device)
        self._objective = Objective(loss_fn, step_fn, metric_functions(named).values(), model, self._device)
        self._precision = Precision(precision, self._device)
        self._accumulate = checks.whole_number("accumulate", accumulate, at_least=1)
        self._clip_norm = None if clip_norm is None else checks.number("clip_norm", clip_norm, "(0, inf]")
        self._declared = (metric_names,) if isinstance(metric_names, str) else tuple(metric_names or ())
        self._progress = progress
        self._unit = schedule_unit
        self._host = without(HOST, NO_FOLDER) if checkpoint_dir is None else HOST
        ranks = parallel.join(self._device)
        network = parallel.prepare(model, optimizer, self._device, ranks)
        saver = None
        if checkpoint_dir is not None:
            saver = FolderSaver(checkpoint_dir, keep_last, network, ranks, save_in_background)
        self._run = Lifecycle(
            hooks,
            self._host,
            Optimizers(optimizer, scheduler, schedule_unit or "epoch", hosted=False),
            ranks,
            model=network,
            scaler=self._precision.scaler,
            saver=saver,
            user_state=_with_the_objectives(state, self._objective),
            save_frozen=save_frozen,
            autosave=checked_interval(autosave, saver is not None),
            profile=profile,
        )
        self._run.sender.update_access(device=self._device)
        self._scores = Scores(batch_metrics(named), self._device, ranks)
        self._run.rollbacks.follow(self._scores.means.drop_non_finite)
        unwrapped = model.module if is_a(model, "DistributedDataParallel") else model  # ranks validate unevenly
        move = None if self._device.type == "cpu" else mover(self._device)
        splitter = Splitter(ranks, split_data)
        self._evaluator = Evaluator(unwrapped, self._objective, self._precision, named, self._device, move, splitter)
        self._build_the_step()
        self._run.busy_with.add("fit")  # outside which it holds no folder
        self._left_off = LoopState()
        self._stop_cleared = False

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_stop_cleared" in vars(self)
        if is_built and name in _ARGUMENTS and value is not vars(self).get(name):
            raise AttributeError(
                f"Setting trainer.{name} would have no effect. Build a new Trainer with it. "
                "To go on with another optimizer or scheduler, call trainer.use(...)."
            )
        super().__setattr__(name, value)

    @property
    def hooks(self) -> HookRegistry:
        """The hooks, which can be changed at any time."""
        return self._run.hooks.registry

    @property
    def history(self) -> History:
        """The rows and the journal of all calls of `fit`."""
        return self._run.history

    @knows_habits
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
        validate_first: bool = False,
    ) -> History:
        """Train until a limit is reached or a hook says stop, and return the history.

        Args:
            train: Any iterable of batches, with or without a length.
            val: The validation batches, or several sets of them by name.
            max_epochs: The limit in epochs, as a total over all calls.
            max_steps: The limit in updates, likewise.
            validate_every: How many epochs or steps lie between two validations. The default is 1.
            validate_unit: Whether that counts each "epoch", the default, or each "step".
            report_every: Add a row of training values after this many steps, too.
            resume: True for the newest good checkpoint in `checkpoint_dir`, if there is one, or the path of one.
            validate_first: Whether to validate before the first update too, in a row of epoch 0 that monitors check.
        """
        plan = Plan(max_epochs, max_steps, validate_every, validate_unit, report_every, val is not None, validate_first)
        if max_steps and self._unit_unsaid:
            raise ValueError("With max_steps, say what the scheduler counts: schedule_unit='step' or 'epoch'.")
        check_data("The training data", train)
        run = self._run
        course = Course(run, Signals(run.ranks), max_epochs, max_steps)
        host = without(self._host, _NO_VALIDATION) if val is None else self._host
        is_one_epoch = max_epochs is None and isinstance(train, Iterator)
        run.sender.use_host(without(host, {EPOCHS: ON_AN_ITERATOR}) if is_one_epoch else host)
        with self._evaluator.beside(train), course.to_the_end():
            checkpoint = run.open_and_resume(resume)
            if run.phases.finished:
                run.sender.update_access(loss_fn=self._objective.loss_fn, training_passes=tuple)  # for hooks' set-up
                run.pass_over_the_phase((max_epochs, max_steps))
                return self.history
            loop = self._assemble(plan, course, train, val, checkpoint)
            lacks_only_its_end = self._left_off.random is not None and not run.position.awaits_the_epochs_end
            is_done = course.is_over() and not lacks_only_its_end
            if is_done:
                course.say_nothing_is_left("trainer")
            if (
                checkpoint or resume or not is_done
            ):  # a finished run that was just loaded still ends as it did, with its clean-up
                self._train(loop, plan)
        return self.history

    def evaluate(
        self, loader: Iterable[Any] | Mapping[str, Iterable[Any]], *, averaged: bool = False
    ) -> dict[str, float]:
        """The `loss` and the metrics of the model as it is now. No row is added.

        Args:
            loader: The batches, or several sets of them by name.
            averaged: Whether to score the average of `EMA` or `SWA`, inside the `around("validation")` hooks.
                Otherwise no hook runs.
        """
        with self._weights_to_score(averaged):
            return self._evaluator(self._evaluator.sets(loader, ""))

    def predict(self, loader: Iterable[Any], *, averaged: bool = False) -> Any:
        """The model's outputs for all the data: on the CPU, in order, and joined along the first axis.

        Args:
            loader: The batches. A tensor, or a batch of one item, is the model's input. Others are as in `fit`.
            averaged: Whether to use the average of `EMA` or `SWA`.

        >>> Trainer(model, optimizer, loss_fn).predict(train).shape
        torch.Size([24, 3])
        """
        with self._weights_to_score(averaged):
            return predict(self._evaluator, loader, self._progress)

    def find_lr(
        self, train: Iterable[Any], *, start: float = 1e-7, end: float = 10.0, steps: int = 100
    ) -> rate_search.RateSearch:
        """Raise the rate until the loss blows up. The result has a `suggestion`, and `plot()`.

        None of your hooks runs, and afterwards all is as it was. Further groups keep their ratio to the first.

        Args:
            train: The training batches, which are gone over again as needed.
            start: The first rate.
            end: The last rate.
            steps: How many updates lead from the one to the other.
        """
        objective = self._objective
        build = functools.partial(
            Trainer,
            self._run.model,
            loss_fn=objective.loss_fn,
            step_fn=objective.step_fn,
            device=self._device,
            precision=self._precision.name,
            accumulate=self._accumulate,
            clip_norm=self._clip_norm,
            split_data=self._evaluator.splitter.wanted,
            progress=False,
        )
        optimizer = self._run.access.optimizers
        with rate_search.leaving_no_trace(self._run.access.weights, objective.modules, self._device):
            return rate_search.search(build, optimizer, train, start, end, steps)

    def use(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        scheduler: Any = None,
        *,
        schedule_unit: Unit | None = None,
    ) -> None:
        """Between two calls of `fit`, begin a new phase, with the same history, best values and folder.

        The stop, the cuts and the counts of bad checks start afresh. Epochs and steps count on.

        Args:
            optimizer: The phase's optimizer, or a list of them.
            scheduler: Its torch scheduler or pure schedule, which starts here.
            schedule_unit: Whether that moves with each "epoch" or each "step". By default, as in the last phase.
        """
        run = self._run
        if run.is_running:
            raise ValueError("trainer.use belongs between two calls of fit. End this one, and call fit again after it.")
        _check_torch_objects(self._model, optimizer)
        parallel.place_optimizer(self._model, optimizer, self._device)
        run.optimizers.clear_cuts_of(optimizer)
        optimizers = Optimizers(optimizer, scheduler, schedule_unit or run.optimizers.unit, hosted=False)
        run.check_fit(optimizers)
        self._retry.forget()
        run.use(optimizers)
        vars(self)["optimizer"] = optimizer
        self._unit = schedule_unit or self._unit
        self._left_off = evolve(self._left_off, random=None)
        self._stop_cleared = False
        self._build_the_step()

    def clear_stop(self) -> None:
        """Let a run that a hook has stopped go on at the next `fit`, also if that resumes it from a checkpoint."""
        self._run.state.clear_stop()
        self._stop_cleared = True

    def __repr__(self) -> str:
        return f"<Trainer {self._standing()}>"

    def _repr_html_(self) -> str:
        hooks = [hook._repr_html_() for hook in self.hooks]
        return html.stack(f"Trainer {self._standing()}", hooks)

    def _standing(self) -> str:
        run = self._run
        optimizers = " and ".join(type(rates.optimizer).__name__ for rates in run.optimizers)
        rate = "".join(f" at lr {lr:.4g}" for lr in run.optimizers.real()[:1])
        where = f"epoch {run.position.epoch}, step {run.position.step}"
        stop = f", stopped: {printable(self.history.stop_reason or '')}" if run.stopped else ""
        return f"of {type(bare_model(self._model)).__name__} on {self._device}, {optimizers}{rate}, at {where}{stop}"

    @property
    def _unit_unsaid(self) -> bool:
        return self._unit is None and any(rates.original or rates.torch for rates in self._run.optimizers)

    def _build_the_step(self) -> None:
        run = self._run
        members = list(run.optimizers)
        window = Window(self._accumulate, [rates.optimizer for rates in members], self._scores.means, run.ranks)
        updates = run.updates(members, self._clip_norm)
        self._step = TrainStep(run, updates, self._objective, self._precision, self._scores, window)
        self._retry = Retry(run, self._step, self._objective)
        run.hooks.set_defaults(_default_hooks(self.optimizer, self._progress))

    def _weights_to_score(self, averaged: bool) -> AbstractContextManager[None]:
        access = self._run.access
        if not averaged:
            return evaluation_weights(access.optimizers)
        self._run.check_owner()
        if not access.averaged_weights:
            raise ValueError("There is no average: add EMA or SWA to the hooks, and fit until it has started.")
        return as_in_validation(access)

    def _assemble(self, plan: Plan, course: Course, train: Any, val: Any, checkpoint: Mapping[str, Any] | None) -> Loop:
        run = self._run
        position = run.position
        rows = RowSchedule(run, plan, self._scores, self._evaluator, val, course, self._declared)
        if checkpoint:
            self._retry.forget()
            self._left_off = LoopState.from_checkpoint(checkpoint, run, self._scores, self._objective.modules)
        if self._stop_cleared:
            run.state.clear_stop()
            self._stop_cleared = False
        plan.check_lasts(train, val, position)
        if self._left_off.rows:
            rows.load_state_dict(self._left_off.rows)
        place = self._left_off.place_in(train, position)
        feed = Feed(train, self._evaluator.splitter, self._device, self._evaluator.move, course.signals.has_come, place)
        self._check_the_epochs_length(plan, feed.length)
        feed.wake(position.epoch)
        self._step.window.expect(feed.sizes_agree)
        return Loop(run, course, feed, self._step, self._retry, rows, self._scores, self._objective.modules)

    def _train(self, loop: Loop, plan: Plan) -> None:
        run = self._run
        feed = loop.feed
        passes = functools.partial(_passes, feed, run.position, self._evaluator)
        run.checkpoints.include(loop)
        run.position.accumulate(self._accumulate)
        if self._left_off.random:
            randomness.restore(self._left_off.random, self._device)
        if not (self._model.training and bare_model(self._model).training):
            run.model.train()
        elif not run.position.attempts:
            wake_pretrained_parts(self._model)
        loop.step.begin(functools.partial(_first_checks, run, loop.rows))
        run.sender.pick_up()
        loop.course.signals.install()
        try:
            run.begin(
                model=self._model,
                device=self._device,
                max_epochs=plan.max_epochs,
                max_steps=plan.max_steps,
                loss_fn=self._objective.loss_fn,
                batches_per_epoch=feed.length,
                training_passes=None if isinstance(feed.original, Iterator) else passes,
            )
            with outliving_signals([feed.data, *loop.rows.validation_data]):
                loop()
                run.save_last()
            loop.course.signals.check()
        except BaseException:
            self._left_off = loop.left_off(randomness.capture(self._device, self._model))
            raise
        else:
            self._left_off = loop.left_off()
        finally:
            loop.retry.put_aside()

    def _check_the_epochs_length(self, plan: Plan, batches: int | None) -> None:
        steps = batches and math.ceil(batches / self._accumulate)
        self._run.epoch_watch.expect(plan.max_steps if plan.max_epochs is None else None, steps)
        for rates in self._run.optimizers if self._unit_unsaid and plan.max_epochs else ():
            check_length_is_in_epochs(rates.scheduler, plan.max_epochs or 0, batches and batches // self._accumulate)


_ARGUMENTS = inspect.signature(Trainer).parameters.keys() - {"hooks", "state", "autosave"}  # users may have these names


def _with_the_objectives(state: Any, objective: Objective) -> Any:
    if not isinstance(state, Mapping | None):
        return state  # which is refused
    given = dict(state or {})
    unlisted = {
        name: owner for name, owner in objective.own_state().items() if id(owner) not in map(id, given.values())
    }
    return unlisted | given


def _default_hooks(optimizer: Any, progress: bool) -> list[TrainerHook]:
    hooks: list[TrainerHook] = [ProgressBar()] if progress else []
    if any(is_schedule_free(bare_optimizer(member)) for member in each_optimizer(optimizer)):
        hooks.append(as_hook(ScheduleFree()))
    return hooks


def _passes(feed: Feed, position: Position, evaluator: Evaluator) -> Iterator[Callable[[], Any]]:
    """A function for each training batch, which runs the model on it."""
    with side_pass(feed.data):
        for batch in itertools.islice(feed.data, feed.length or position.batch):
            yield functools.partial(evaluator.forward, batch)


def _first_checks(run: Lifecycle, rows: RowSchedule, extras: Extras | None) -> None:
    """What the first pass lets us know before any update."""
    rows.check_metrics(extras)
    if run.has_folder:
        run.check_can_save()


def _check_torch_objects(model: Any, optimizer: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}.")
    for member in each_optimizer(optimizer) or [optimizer]:
        _check_optimizer(member)


def _check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, type) or not all(
        hasattr(optimizer, name) for name in ("param_groups", "step", "zero_grad")
    ):
        raise TypeError(f"optimizer must be a torch optimizer or a list, not {optimizer!r}. For a dict, use attach.")
    if hasattr(type(optimizer), "step") and not signatures.accepts(type(optimizer).step, 1):
        raise TypeError(f"{type(optimizer).__name__} needs a closure. Write the loop yourself, and use attach.")
