"""Random jobs, each run once unbroken and once with a break. `compare(seed)` says how the two differ."""

import contextlib
import functools
import io
import random
import signal
import tempfile
import warnings
from pathlib import Path

import attrs
import numpy as np
import torch
from kit import accuracy, batches, dataset, mlp
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics.classification import MulticlassAUROC

import hooklib as hl

EPOCHS = 4
UNREPEATABLE = ("seconds", "steps_per_second", "samples_per_second", "peak_memory_mb")


class Halve(hl.ChangeSchedulerOnPlateauCallback):
    def get_scheduler(self, epoch, scheduler):
        return scheduler | hl.rescale(0.5)


class Tally(hl.TrainerHook):
    """Counts the events that it gets, so that one which is lost or doubled shows."""

    trigger = (hl.EpochStarted, hl.BatchPrepared, hl.OptimizerStepCompleted, hl.BatchCompleted, hl.MetricsReported)
    decides = ()

    def __init__(self):
        self.seen = []

    def __call__(self, event):
        self.seen.append((type(event).__name__, event.identity.global_batch_step))

    def state_dict(self):
        return {"seen": list(self.seen)}

    def load_state_dict(self, state):
        self.seen = list(state["seen"])


def counting_gate(draw):
    return draw.choice(
        [
            hl.call_every(draw.randint(1, 4)),
            hl.call_every(draw.randint(2, 4), unit="call"),
            hl.after(step=draw.randint(1, 9)),
            hl.until(epoch=draw.randint(1, 3)),
            hl.after(epoch=1) | hl.once(),
            hl.when(lambda event: event.identity.global_batch_step % 3 == 1),
        ]
    )


def maybe_gated(draw, hook):
    return hook | counting_gate(draw) if draw.random() < 0.4 else hook


def rarely(draw, directive, *events):
    return directive | hl.on(draw.choice(events)) | hl.call_every(draw.randint(3, 7), unit="call")


def nothing(event):
    return contextlib.nullcontext()


def sample(event):
    event.model(torch.randn(2, 4))


def directive(**fields):
    return hl.TrainingDirective(**fields)


ANY_TIME = (hl.EpochStarted, hl.BatchPrepared, hl.BatchCompleted, hl.MetricsReported, hl.EpochCompleted)
BEFORE_UPDATE = (hl.BatchPrepared, hl.LossComputed, hl.BackwardCompleted, hl.GradientsUnscaled)
DISPLAYS = {"LivePlot"}  # which draw in a notebook, and have no state

# By public name: how to draw a hook that uses it.
HOOKS = {
    "EMA": lambda d: hl.EMA(0.8, start_step=d.randint(0, 4)),
    "SWA": lambda d: hl.SWA(d.randint(1, 3)),
    "SAM": lambda d: maybe_gated(d, hl.SAM()),
    "Mixup": lambda d: maybe_gated(d, hl.Mixup()),
    "Distill": lambda d: maybe_gated(d, hl.Distill(mlp(seed=7))),
    "GradientNoise": lambda d: maybe_gated(d, hl.GradientNoise(0.01)),
    "SkipNonFinite": lambda d: hl.SkipNonFinite(),
    "freeze": lambda d: hl.freeze("0"),
    "unfreeze": lambda d: hl.unfreeze("0") | hl.after(epoch=d.randint(1, 2)),
    "EarlyStopping": lambda d: hl.EarlyStopping(patience=d.randint(2, 6), restore_best=d.random() < 0.5),
    "KeepBest": lambda d: hl.KeepBest(filter_fn=d.choice([hl.get_last, hl.trailing_mean(2), hl.moving_average(0.5)])),
    "ReduceLROnPlateau": lambda d: hl.ReduceLROnPlateau(min_delta=0.02, factor=0.5, cooldown=d.randint(0, 1)),
    "RestartScheduleOnPlateau": lambda d: hl.RestartScheduleOnPlateau(min_delta=0.02, patience=2),
    "ChangeSchedulerOnPlateauCallback": lambda d: Halve(min_delta=0.02),
    "Prune": lambda d: hl.Prune({EPOCHS: 1.0}),
    "measure": lambda d: maybe_gated(d, hl.measure(drawn=lambda event: torch.rand(())) | hl.on(d.choice(ANY_TIME))),
    "GradNorm": lambda d: hl.GradNorm(),
    "Throughput": lambda d: hl.Throughput(),
    "PeakMemory": lambda d: hl.PeakMemory(),
    "vary": lambda d: maybe_gated(d, hl.vary("weight_decay", hl.Cosine(9), unit=d.choice(["epoch", "step"]), base=0.1)),
    "SaveBest": lambda d: hl.SaveBest(k=2, tag="top"),
    "Recover": lambda d: hl.Recover(every=3, snapshot_every=3),
    "snapshot": lambda d: hl.snapshot("spare") | hl.call_every(3, unit="step"),
    "rollback": lambda d: hl.chain(hl.snapshot() | hl.on(hl.EpochStarted), rarely(d, hl.rollback(), *ANY_TIME[1:])),
    "CSVLogger": lambda d: hl.CSVLogger("log.csv"),
    "TensorBoardLogger": lambda d: hl.TensorBoardLogger("board"),
    "ProgressBar": lambda d: hl.ProgressBar(),
    "log_to": lambda d: hl.log_to(lambda row, step: None),
    "map_batch": lambda d: maybe_gated(d, hl.map_batch(lambda x, y: (x + 0.1 * torch.randn_like(x), y))),
    "map_loss": lambda d: maybe_gated(d, hl.map_loss(lambda loss, event: 2 * loss)),
    "wrap_step": lambda d: maybe_gated(d, hl.wrap_step(lambda event, run: run())),
    "around": lambda d: maybe_gated(d, nothing | hl.around(d.choice(["epoch", "batch", "validation"]), optional=True)),
    "evaluating": lambda d: sample | hl.evaluating() | hl.call_every(3, unit="step"),
    "saving_hook": lambda d: hl.saving_hook | hl.call_every(d.randint(1, 7), unit="step"),
    "save": lambda d: hl.save("best") | hl.when(hl.improved() | ~hl.above("loss", 1.0)),
    "stop": lambda d: hl.stop() | hl.on(d.choice(ANY_TIME)) | hl.after(step=d.randint(6, 30)),
    "behind": lambda d: (
        hl.scale_lr(0.9) | hl.when(hl.behind([{"train_loss": [2, 1.2, 1], "val_loss": [2, 1.2, 1]}], min_runs=1))
    ),
    "scale_lr": lambda d: rarely(d, hl.scale_lr(0.9), *ANY_TIME, *BEFORE_UPDATE),
    "set_lr": lambda d: hl.set_lr(0.03) | hl.when(hl.any_of(hl.plateau(patience=2), lambda event: event.step == 6)),
    "restart_schedule": lambda d: rarely(d, hl.restart_schedule(), *ANY_TIME),
    "skip_step": lambda d: rarely(d, hl.skip_step(), *BEFORE_UPDATE, hl.OptimizerStepStarting),
    "clip": lambda d: rarely(d, directive(gradient_clip_norm=0.1), *BEFORE_UPDATE),
    "skip_batch": lambda d: rarely(d, directive(skip_batch=True), hl.BatchPrepared, hl.LossComputed),
    "defer_step": lambda d: rarely(d, directive(defer_step=True), hl.BatchPrepared, hl.BackwardCompleted),
    "end_epoch": lambda d: rarely(d, directive(end_epoch=True), hl.BatchPrepared, hl.BatchCompleted),
}


class Augmented(Dataset):
    def __init__(self, size, rng=None):
        self.dataset = dataset(size)
        self.rng = rng

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        inputs, target = self.dataset[index]
        return inputs + 0.1 * (self.rng.normal() if self.rng else random.random()), target


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (self.sample(index) for index in range(self.size))

    def sample(self, index):
        return dataset(self.size)[index]


LOADERS = {
    "list": lambda size, generator: batches(size // 4, 4),
    "shuffled": lambda size, generator: DataLoader(dataset(size), 4, shuffle=True),
    "own generator": lambda size, generator: DataLoader(dataset(size), 4, shuffle=True, generator=generator),
    "augmented": lambda size, generator: DataLoader(Augmented(size), 4, shuffle=True),
    "own augmentation": lambda size, generator: DataLoader(Augmented(size, np.random.default_rng(0)), 4),
    "stream": lambda size, generator: DataLoader(Stream(size), 4),
    "stateful": lambda size, generator: StatefulDataLoader(dataset(size), 4, shuffle=True),
    "workers": lambda size, generator: DataLoader(Augmented(size), 4, shuffle=True, num_workers=1),
    "persistent": lambda size, generator: DataLoader(dataset(size), 4, True, num_workers=1, persistent_workers=True),
}
LOADER_WEIGHTS = [10] * 7 + [1, 1]  # workers are slow to start
SCHEDULES = {
    "none": lambda optimizer: None,
    "pure": lambda optimizer: hl.Cosine(12, min_factor=0.1) | hl.warmup(2),
    "recursive": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
    "absolute": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5),
}


class Broken(Exception):
    pass


@attrs.define
class Breaker:
    """Does its harm at the event with this number, once."""

    number: int = 0
    harm: object = None
    events: int = 0

    def __call__(self, event):
        self.events += not isinstance(event, hl.CheckpointSaved)  # which a background save sends when it can
        if self.events == self.number and self.harm:
            harm, self.harm = self.harm, None
            harm()


def fail():
    raise Broken


class Job:
    def __init__(self, seed, breaker, folder):
        draw = random.Random(seed)
        random.seed(seed)
        self.names = draw.sample(sorted(HOOKS), draw.randint(1, 6))
        if "SWA" in self.names and "EMA" in self.names:
            self.names.remove("EMA")
        schedule = draw.choice(sorted(SCHEDULES))
        if {"restart_schedule", "RestartScheduleOnPlateau", "ChangeSchedulerOnPlateauCallback"} & {*self.names}:
            schedule = "pure"
        self.hooks = [HOOKS[name](draw) for name in self.names] + [tally := Tally()]
        self.tally = tally
        self.hooks.insert(draw.randint(0, len(self.hooks)), hl.Hook(breaker, "breaker") | hl.on(hl.TrainingEvent))
        model = mlp(dropout=draw.choice([0, 0.2]), norm=draw.random() < 0.4)
        optimizer = draw.choice([functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW])
        parts = [model[:4], model[4]] if draw.random() < 0.2 else [model]
        optimizers = [optimizer(part.parameters(), lr=0.05) for part in parts]
        schedulers = [SCHEDULES[schedule](one) for one in optimizers]
        self.options = {
            "schedule_unit": draw.choice(["epoch", "step"]),
            "precision": draw.choice(["fp32", "fp32", "bf16", "fp16"]),
            "accumulate": draw.choice([1, 1, 2, 3]),
            "save_frozen": draw.random() < 0.5,
            "save_in_background": draw.random() < 0.3,
            "clip_norm": draw.choice([None, 0.5]),
            "metrics": draw.choice([None, [accuracy], {"auroc": MulticlassAUROC(3)}]),
        }
        self.trainer = hl.Trainer(
            model,
            optimizers if len(parts) > 1 else optimizers[0],
            cross_entropy,
            hooks=self.hooks,
            scheduler=schedulers if len(parts) > 1 else schedulers[0],
            device="cpu",
            checkpoint_dir=folder,
            progress=False,
            **self.options,
        )
        kinds = draw.choices(list(LOADERS), LOADER_WEIGHTS, k=2)
        generator = torch.Generator().manual_seed(seed)
        self.train = LOADERS[kinds[0]](draw.choice([16, 22, 28]), generator)
        self.val = draw.choice([None, self.train, *[LOADERS[kinds[1]](8, generator)] * 4])
        self.cadence = {"report_every": draw.choice([None, None, 1, 3])}
        if self.val is not None:
            unit, every = draw.choice([("epoch", 1), ("epoch", 2), ("step", 2), ("step", 5)])
            self.cadence |= {"validate_unit": unit, "validate_every": every}
        self.words = f"{self.hooks}, {schedule} schedule, {kinds}, {self.options}, {self.cadence}"

    def fit(self, resume=False, **limit):
        self.trainer.fit(self.train, self.val, resume=resume, **{"max_epochs": EPOCHS, **self.cadence, **limit})

    def outcome(self):
        history = self.trainer.history
        weights = {name: value.tolist() for name, value in self.trainer.model.state_dict().items()}
        rows = [{name: row[name] for name in row if name not in UNREPEATABLE} for row in history]
        outcome = {
            "weights": weights,
            "rows": rows,
            "journal": [*map(str, history.decisions)],
            "stop": history.stop_reason,
        }
        return {name: repr(value) for name, value in (outcome | {"events": self.tally.seen}).items()}


def lower_limit(draw, unbroken):
    """A limit adds a row with a validation, so it is put where the unbroken run has one."""
    rows = unbroken.trainer.history.rows
    steps = [row["step"] for row in rows]
    last_of_epoch = {row["epoch"]: row for row in rows}
    validated = [row for row in rows[:-1] if unbroken.val is None or "val_loss" in row]
    limits = [{"max_epochs": row["epoch"]} for row in validated if row is last_of_epoch[row["epoch"]]]
    seen = unbroken.tally.seen
    row_batches = [batch for name, batch in seen if name == "MetricsReported"]
    at_updates = [row for row, n in zip(rows, row_batches, strict=True) if ("OptimizerStepCompleted", n) in seen]
    limits += [{"max_steps": row["step"]} for row in validated if row in at_updates and steps.count(row["step"]) == 1]
    return draw.choice(limits) if limits else None


def run_broken(seed, unbroken, events):
    draw = random.Random(-seed - 1)
    kind = draw.choice(["signal", "exception", "limit"])
    limit = lower_limit(draw, unbroken) if kind == "limit" else None
    if limit:
        breaker = Breaker()
    elif kind == "exception":
        breaker = Breaker(draw.randint(1, events), fail)
    else:
        number = draw.choice([signal.SIGTERM, signal.SIGINT])
        breaker = Breaker(draw.randint(1, events), lambda: signal.raise_signal(number))
    job = Job(seed, breaker, "run")
    with contextlib.suppress(Broken, SystemExit, KeyboardInterrupt):
        job.fit(**limit or {})
    has_restored = any(getattr(hook, "restore_best", False) for hook in job.hooks) and limit
    is_new = draw.random() < 0.5 or bool(has_restored)  # the same trainer would go on from the best weights
    if is_new:
        job = Job(seed, breaker, "run")
    job.fit(resume=is_new)
    return job, f"{limit or kind} at event {breaker.number}, {'a new' if is_new else 'the same'} Trainer"


@attrs.frozen
class Comparison:
    differences: dict
    warned: bool
    words: str

    @property
    def verdict(self):
        return "exact" if not self.differences else "warned" if self.warned else "wrong"


def compare(seed):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        Path("unbroken").mkdir()
        with contextlib.chdir("unbroken"):
            unbroken = Job(seed, counter := Breaker(), "run")
            unbroken.fit()
        said.clear()
        broken, how = run_broken(seed, unbroken, counter.events)
    wanted, got = unbroken.outcome(), broken.outcome()
    differences = {name: (wanted[name], got[name]) for name in wanted if wanted[name] != got[name]}
    messages = " ".join(str(warning.message) for warning in said)
    stopped_at_the_limit = "max_steps" in how and "The run has stopped" in messages  # as its last epoch ended there
    warned = "not exact" in messages or stopped_at_the_limit
    return Comparison(differences, warned, f"seed {seed}: {how}; {unbroken.words}")
