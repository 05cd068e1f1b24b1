"""What users of a release have stored: objects to pickle, and jobs to checkpoint.

`write_fixtures.py` runs this under the release, and the tests under today's code. So it uses only the public API
of 0.1.0. The pickles name what is defined here: add to it, and rename nothing.
"""

import contextlib
import copy
import functools
import operator
from pathlib import Path

import optuna
import torch
from hosts import Job
from kit import accuracy, batches, loader, mlp, sgd, trainer
from torchmetrics.classification import MulticlassF1Score

import hooklib as hl
from hooklib.adapters import lightning, transformers
from hooklib.adapters.optuna import OptunaPruning

CALLS = []
VALUES = [4, 2, 3, 3, 1, 3, 3, 3, 3]


def note(event):
    CALLS.append(f"{type(event).__name__} {event.epoch} {event.step}")


def tick():
    CALLS.append("tick")


def log(row, step):
    CALLS.append(f"log {step} {sorted(row)}")


def fail(event):
    raise OSError("no network")


def echo(value):
    return value


def is_even(event):
    return event.epoch % 2 == 0


def halve_inputs(inputs, targets):
    return inputs / 2, targets


def double_loss(loss, event):
    return 2 * loss


def two_passes(event, forward_backward):
    forward_backward()
    forward_backward()


def halving(base_lr, t):
    return base_lr / 2**t


def floored(schedule):
    return functools.partial(_at_least, schedule)


def _at_least(schedule, base_lr, t):
    return max(schedule(base_lr, t), 0.03)


@contextlib.contextmanager
def bracket(event):
    CALLS.append(f"enter {event.epoch}")
    yield
    CALLS.append("leave")


@hl.call_every(2)
def decorated(event):
    note(event)


@hl.capture("0")
def note_capture(event):
    CALLS.append(str(list(event.captures)))


@hl.transformer
def twice(hook):
    return lambda event: [hook(event), hook(event)]


def rarely(hook):
    return hook | hl.call_every(2, unit="call")


class Tally:
    def __init__(self):
        self.reset()

    def __call__(self, event):
        self.count += 1
        CALLS.append(f"tally {self.count}")

    def reset(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Third(Tally):
    """A predicate with state."""

    def __call__(self, event):
        self.count += 1
        return self.count == 3


class Counted(Tally):
    """A transformer whose result has state."""

    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def __call__(self, event):
        self.count += 1
        return self.hook(event)


class Subclass(Tally, hl.TrainerHook):
    trigger = (hl.OptimizerStepCompleted,)

    @hl.call_every(2, unit="call")
    @hl.on(hl.EpochStarted)
    def start(self, event):
        note(event)


class OnlyMethods:
    def __init__(self):
        self.ends = 0

    @hl.on(hl.ModelReady)
    def set_up(self):
        tick()

    @hl.call_every(2, unit="call")
    @hl.on(hl.EpochCompleted)
    def end(self, event):
        self.ends += 1
        note(event)

    @hl.around("validation")
    def validating(self, event):
        return bracket(event)

    def state_dict(self):
        return {"ends": self.ends}

    def load_state_dict(self, state):
        self.ends = state["ends"]


class Periodic:
    @hl.call_every(2)
    def log(self, value):
        return value


@hl.static_hook_class
class Greeter:
    def __init__(self, word, times=1):
        self.text = word * times

    def __call__(self):
        CALLS.append(self.text)


class Halve(hl.ChangeSchedulerOnPlateauCallback):
    def get_scheduler(self, epoch, scheduler):
        return lambda base_lr, t: scheduler(base_lr, t) / 2


class Decay(hl.ChangeSchedulerOnPlateauCallback):
    def get_scheduler(self, epoch, scheduler):
        return hl.Exponential(0.5)


def called(hook, times):
    for value in range(times):
        hook(value)
    return hook


def used(hook):
    train_with(hook, None)
    return hook


def hooks():
    never = {"min_delta": 9}  # so that every check after the first is bad
    return {
        "Hook": hl.Hook(note, "renamed", {"a": 1}),
        "Hook of a pipe": hl.Hook(note | hl.call_every(2), "outer"),
        "StaticHook": hl.StaticHook(tick),
        "static_hook_class": Greeter("ha", times=2) | hl.once(),
        "decorated function": decorated,
        "CallEvery": hl.CallEvery(note, 3, 1, unit="step", final=False),
        "gates": note | hl.when(is_even) | hl.after(epoch=1) | hl.until(epoch=4, step=99) | hl.once(),
        "routing": note | hl.on(hl.EpochStarted, hl.ValidationCompleted, optional=True) | hl.named("n"),
        "order": hl.chain(tick, note | hl.priority(2) | hl.priority({hl.EpochStarted: -0.5}) | hl.runs_after("tick")),
        "capture": note_capture | hl.call_every(5, unit="batch"),
        "catch": hl.chain(fail | hl.catch(OSError, KeyError), fail | hl.catch()) | hl.rank_zero_only(),
        "seconds": note | hl.call_every(3600.5, unit="second"),
        "final call": hl.chain(note | hl.call_every(9), hl.stop("enough") | hl.after(epoch=2)),
        "user's transformers": Tally() | twice | Counted | rarely | hl.call_every(1),
        "predicate with state": hl.stop("third") | hl.when(Third()),
        "subclass": Subclass() | hl.call_every(3) | hl.priority(1),
        "only methods": OnlyMethods() | hl.after(epoch=1) | hl.call_every(1) | hl.named("methods"),
        "nested chains": hl.chain(Tally(), hl.chain(note, OnlyMethods()) | hl.call_every(2)) | hl.once(),
        "registry": hl.HookRegistry([note | hl.call_every(2), hl.EarlyStopping(patience=2, **never)]),
        "directives": hl.merge(hl.scale_lr(0.5, min_lr=0.01), hl.save("tag")) | hl.call_every(2),
        "schedule directive": hl.TrainingDirective(schedule=hl.Cosine(9) | hl.warmup(2)) | hl.once(),
        "saving_hook": hl.saving_hook,
        "map_batch": hl.map_batch(halve_inputs) | hl.until(epoch=2),
        "map_loss": hl.map_loss(double_loss),
        "wrap_step": hl.wrap_step(two_passes) | hl.call_every(2),
        "around": hl.chain(hl.around("run", bracket), hl.around("epoch", bracket) | hl.call_every(2)),
        "around batch": hl.around("batch", bracket) | hl.call_every(7),
        "around as a pipe": bracket | hl.around("validation", optional=True),
        "plateau": hl.stop() | hl.when(hl.plateau("val_loss", 2, cooldown=1, **never)),
        "improved": hl.save("best") | hl.when(hl.improved(filter_fn=hl.moving_average(0.5))),
        "all_of": hl.stop() | hl.when(hl.all_of(is_even, hl.any_of(hl.plateau(**never), hl.improved("accuracy")))),
        "EarlyStopping": hl.EarlyStopping("val_loss", patience=2, filter_fn=hl.trailing_mean(2), **never),
        "EarlyStopping, used": used(hl.EarlyStopping(patience=3, restore_best=True, **never)),
        "KeepBest": hl.KeepBest("val_loss", mode="max"),
        "Prune": hl.Prune({1: 9.0, 3: 0.0}, "val_loss"),
        "ReduceLROnPlateau": hl.ReduceLROnPlateau("val_loss", patience=1, factor=0.5, **never),
        "RestartScheduleOnPlateau": hl.RestartScheduleOnPlateau(patience=2, **never),
        "ChangeSchedulerOnPlateauCallback": Decay(patience=2, **never),
        "EMA": hl.EMA(0.5, start_step=2) | hl.rank_zero_only(),
        "EMA, used": used(hl.EMA(0.5)),
        "SWA": hl.SWA(2),
        "SAM": hl.SAM(0.5) | hl.after(epoch=1),
        "Mixup": hl.Mixup(0.4),
        "Distill": hl.Distill(mlp(seed=3), 3.0, 0.25),
        "GradientNoise": hl.GradientNoise(0.1),
        "SkipNonFinite": hl.SkipNonFinite(3),
        "freezing": hl.chain(hl.freeze("0.*", "4.bias"), hl.unfreeze("0") | hl.after(epoch=2) | hl.once()),
        "CSVLogger": hl.CSVLogger("pickled.csv"),
        "TensorBoardLogger": hl.TensorBoardLogger("pickled"),
        "log_to": hl.log_to(log),
        "ProgressBar": hl.ProgressBar(1.0),
        "ProgressBar, used": used(hl.ProgressBar()),
        "LivePlot": hl.LivePlot("val_loss"),
        "OptunaPruning": OptunaPruning(optuna.trial.FixedTrial({}), "val_loss"),
    }


def counting():
    """Pipes in mid-count, as a plain loop leaves them."""
    owner = Periodic()
    owner.log(0)
    return {
        "call_every": called(echo | hl.call_every(3) | hl.call_every(2), 3),
        "once": called(echo | hl.once(), 1),
        "user's transformers": called(echo | hl.call_every(2) | Counted | rarely | hl.call_every(1), 3),
        "chain": called(hl.chain(hl.stop("a") | hl.call_every(2), hl.stop("b") | hl.call_every(3)) | Counted, 4),
        "method": owner,
    }


def transformers_and_conditions():
    return {
        "one": hl.call_every(2),
        "several": hl.call_every(1, unit="step") | hl.after(step=9) | twice | hl.named("n") | hl.priority(-1),
        "user's": twice,
        "plateau": hl.plateau("val_loss", 2, min_delta=9),
        "any_of": hl.any_of(hl.improved(), is_even),
    }


def schedules():
    return {
        "Constant": hl.Constant(),
        "Cosine": hl.Cosine(4, 0.1) | hl.warmup(2),
        "Exponential": hl.Exponential(0.5) | hl.restart_at(3),
        "Polynomial": hl.Polynomial(5, 2.0) | hl.rescale(0.5),
        "Step": hl.Step([1, 3], 0.5),
        "user's": halving | hl.warmup(2) | floored,
        "transformer": hl.warmup(2) | hl.rescale(3) | floored,
    }


def callbacks():
    def own():
        return [hl.ReduceLROnPlateau(patience=2, factor=0.5), hl.EarlyStopping(patience=3) | hl.call_every(1)]

    return {"Lightning": lightning.HooksCallback(own(), keep_last=2), "Transformers": transformers.HooksCallback(own())}


def values():
    history = hl.replay([hl.ReduceLROnPlateau(), hl.EarlyStopping(patience=2)], {"val_loss": VALUES})
    monitor = hl.MetricMonitor("loss", patience=2)
    monitor.record_metric_value(hl.MetricsReported(hl.TrainingAccess(), row={"loss": 0.5}))
    return {
        "History": history,
        "Decision": history.decisions[0],
        "Mean": hl.Mean(0.5, 3),
        "StepIdentity": hl.StepIdentity(1, 2),
        "directive": hl.TrainingDirective(parameter_group_updates={"all": {"lr": 0.5}}, lr_scales=[(0.5, "0")]),
        "MetricMonitor": monitor,
        "error": hl.MetricNotFoundError("text"),
        "timings": train_with(note, None, profile=True)[0].history.timings["note"].__class__(2, 0.5),
    }


def train_with(hook, folder, **options):
    CALLS.clear()
    options |= {"hooks": hook, "scheduler": hl.Exponential(0.9), "metrics": [accuracy], "checkpoint_dir": folder}
    fitted = trainer(**options)
    fitted.fit(batches(), batches(1), max_epochs=5)
    return fitted, list(CALLS)


def flat(tree, path=""):
    """The numbers and texts in a state, by their path."""
    if isinstance(tree, dict | list | tuple) and tree:
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return functools.reduce(operator.or_, (flat(value, f"{path}/{key}") for key, value in items))
    if isinstance(tree, torch.Tensor):
        return {path: tree.double().sum().item()}
    return {path: tree if isinstance(tree, int | float | str | None) else repr(tree)}


def outcome_of(history, model):
    return {"rows": history.rows, "journal": list(map(str, history.decisions)), "weights": dict(model.state_dict())}


def behaviour(kind, sample, folder):
    """What a user can see of a sample, flat."""
    if kind == "hooks":
        seen = {"repr": repr(sample), "listing": repr(hl.HookRegistry(sample))}
        seen["state"] = copy.deepcopy(sample.state_dict())
        fitted, calls = train_with(sample, folder)
        keys = {name: sorted(state) for name, state in fitted.hooks.state_dict().items()}
        return flat(seen | outcome_of(fitted.history, fitted.model) | {"calls": calls, "keys": keys})
    if kind == "counting":
        hook = getattr(sample, "log", sample)
        return flat([repr(hook), hook.state_dict(), [hook(value) for value in range(12)]])
    if kind == "transformers_and_conditions":
        hook = note | (sample if isinstance(sample, hl.Transformer) else hl.when(sample))
        return flat([repr(sample), train_with(hook, folder)[1]])
    if kind == "schedules":
        schedule = sample if isinstance(sample, hl.Schedule) else hl.Constant() | sample
        return flat([repr(schedule), [schedule(0.1, t) for t in range(8)]])
    if kind == "callbacks":
        return flat([repr(sample.hooks), list(map(str, hl.replay(sample.hooks, {"val_loss": VALUES}).decisions))])
    return flat(sample.state_dict() if isinstance(sample, hl.MetricMonitor) else repr(sample))


KINDS = [hooks, counting, transformers_and_conditions, schedules, callbacks, values]


def with_every_stateful_hook(folder, *more):
    """A trainer, and the call that fits it. It saves in mid-epoch, at step 8."""
    model = mlp(dropout=0.2, norm=True)
    fitted = trainer(
        hl.EMA(0.5),
        hl.SWA(1, loader=batches()) | hl.named("mean"),
        hl.SkipNonFinite(),
        hl.Mixup(),
        hl.EarlyStopping("val_loss", patience=9, restore_best=True),
        hl.KeepBest("val_accuracy") | hl.after(epoch=1),
        hl.ReduceLROnPlateau(patience=2, factor=0.5, cooldown=1, min_delta=9),
        hl.RestartScheduleOnPlateau(patience=3, min_delta=9),
        Halve(patience=1, min_delta=9),
        hl.Prune({1: 9.0, 4: 9.0}),
        OptunaPruning(optuna.trial.FixedTrial({}), "val_loss"),
        hl.CSVLogger(Path(folder, "logs", "rows.csv")),
        hl.TensorBoardLogger(Path(folder, "logs")),
        hl.scale_lr(0.9) | hl.when(hl.any_of(hl.plateau(patience=3, min_delta=9), Third())),
        hl.skip_step() | hl.on(hl.GradientsUnscaled) | hl.call_every(11, unit="call"),
        hl.chain(hl.freeze("0.bias"), hl.unfreeze("0.bias") | hl.after(epoch=3) | hl.once()),
        hl.save("mid") | hl.on(hl.OptimizerStepCompleted) | hl.after(step=7) | hl.once(),
        Tally() | hl.transformer(Counted) | rarely,
        Subclass(),
        OnlyMethods() | hl.call_every(1),
        *more,
        model=model,
        optimizer=sgd(model, 0.05, momentum=0.9),
        scheduler=hl.Cosine(9),
        metrics={"accuracy": accuracy, "f1": MulticlassF1Score(3)},
        accumulate=2,
        checkpoint_dir=folder,
    )
    data = loader(48, 8, shuffle=True, generator=torch.Generator().manual_seed(5))
    return fitted, functools.partial(fitted.fit, data, batches(2), max_epochs=5)


def host_job(folder, epochs, resume=False):
    own = [
        hl.EMA(0.5),
        hl.ReduceLROnPlateau(patience=2, factor=0.5),
        hl.EarlyStopping(patience=3, restore_best=True),
        hl.scale_lr(0.9) | hl.call_every(2, unit="call"),
    ]
    return Job(own, VALUES, epochs, folder, resume)


def keys_of(checkpoint):
    """The keys that a checkpoint is written with, as paths, without the names of weights and of metrics."""
    whole = ("position", "orders", "rates", "switches", "hooks")
    paths = [*checkpoint, *flat({key: checkpoint[key] for key in whole})]
    paths += [f"/history/{key}" for key in checkpoint["history"]]
    paths += [f"/history/decisions/{key}" for key in checkpoint["history"]["decisions"][0]]
    paths += [f"/loop/{part}/{key}" for part, state in checkpoint.get("loop", {}).items() for key in state]
    paths += [f"/optimizers/{key}" for key in checkpoint.get("optimizers", {}).get("", ())]
    return sorted(paths)
