"""What generated jobs are drawn from: hooks, data and schedules. A new built-in hook gets a line in `HOOKS`."""

import contextlib
import os
import random

import numpy as np
import torch
from kit import batches, dataset, mlp
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import hooklib as hl

DEVICE = os.environ.get("LAWS_DEVICE", "cpu")  # `make gpu-laws` sets it to "cuda"
EPOCHS = 4


class Halve(hl.ChangeSchedulerOnPlateauCallback):
    def get_scheduler(self, epoch, scheduler):
        return scheduler | hl.rescale(0.5)


class Tally(hl.TrainerHook):
    """Counts the events that it gets, so that one which is lost or doubled shows."""

    decides = ()

    def __init__(self, events):
        self.trigger = (*events, hl.OptimizerStepCompleted)
        self.seen = []

    def __repr__(self):
        return "Tally()"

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
    event = draw.choice(events)
    period = draw.randint(3, 7)
    if directive.skip_optimizer_step and event in (hl.BatchPrepared, hl.LossComputed):
        period = max(period, 4)  # or it would skip every update of three batches
    return directive | hl.on(event) | hl.call_every(period, unit="call")


def nothing(event):
    return contextlib.nullcontext()


def drawn(event):
    return torch.rand((), device=DEVICE)


def on_device(batch):
    return tuple(tensor.to(DEVICE) for tensor in batch)


def sample(event):
    event.model(torch.randn(2, 4, device=DEVICE))


def directive(**fields):
    return hl.TrainingDirective(**fields)


class Draw(random.Random):
    """The choices for one job, which knows the events that its loop sends."""

    def choose_a_loop(self, loops):
        self.loop = self.choice(loops)
        has_batches = self.loop in ("Trainer", "batches", "batches by steps")
        prepared = [hl.BatchPrepared] if has_batches else []
        completed, computed = ([], []) if self.loop == "plain" else ([hl.BatchCompleted], [hl.LossComputed])
        backward = [hl.BackwardCompleted] if self.loop == "Trainer" else []
        self.any_time = (hl.EpochStarted, *prepared, *completed, hl.MetricsReported, hl.EpochCompleted)
        self.before_update = (*prepared, *computed, *backward, hl.GradientsUnscaled)
        self.skips_at = (hl.BatchPrepared, *(computed if backward else []))
        lacking = set() if backward else {"SAM", "Mixup", "Distill", "wrap_step", "defer_step"}
        lacking |= set() if prepared else {"map_batch", "skip_batch", "end_epoch"}
        lacking |= set() if computed else {"map_loss", "Recover"}
        self.hook_names = sorted(HOOKS.keys() - lacking)


LOOPS = ("Trainer", "plain", "steps", "batches", "batches by steps")
DISPLAYS = {"LivePlot"}  # which draw in a notebook, and have no state

# By public name: how to draw a hook that uses it.
HOOKS = {
    "EMA": lambda d: hl.EMA(0.8, start_step=d.randint(0, 4)),
    "SWA": lambda d: hl.SWA(d.randint(1, 3), loader=None if d.loop == "Trainer" else batches(2)),
    "SAM": lambda d: maybe_gated(d, hl.SAM()),
    "Mixup": lambda d: maybe_gated(d, hl.Mixup()),
    "Distill": lambda d: maybe_gated(d, hl.Distill(mlp(seed=7))),
    "GradientNoise": lambda d: maybe_gated(d, hl.GradientNoise(0.01)),
    "SkipNonFinite": lambda d: hl.SkipNonFinite(),
    "freeze": lambda d: hl.freeze("0"),
    "unfreeze": lambda d: hl.unfreeze("0") | d.choice([hl.after(epoch=1), hl.after(epoch=2), hl.after(step=3)]),
    "EarlyStopping": lambda d: hl.EarlyStopping(patience=d.randint(2, 6), restore_best=d.random() < 0.5),
    "KeepBest": lambda d: hl.KeepBest(filter_fn=d.choice([hl.get_last, hl.trailing_mean(2), hl.moving_average(0.5)])),
    "ReduceLROnPlateau": lambda d: hl.ReduceLROnPlateau(min_delta=0.02, factor=0.5, cooldown=d.randint(0, 1)),
    "RestartScheduleOnPlateau": lambda d: hl.RestartScheduleOnPlateau(min_delta=0.02, patience=2),
    "ChangeSchedulerOnPlateauCallback": lambda d: Halve(min_delta=0.02),
    "Prune": lambda d: hl.Prune({EPOCHS: 1.0}),
    "measure": lambda d: maybe_gated(d, hl.measure(drawn=drawn) | hl.on(d.choice(d.any_time))),
    "GradNorm": lambda d: hl.GradNorm(),
    "Throughput": lambda d: hl.Throughput(),
    "PeakMemory": lambda d: hl.PeakMemory(),
    "vary": lambda d: maybe_gated(d, hl.vary("weight_decay", hl.Cosine(9), unit=d.choice(["epoch", "step"]), base=0.1)),
    "SaveBest": lambda d: hl.SaveBest(k=2, tag="top"),
    "Recover": lambda d: hl.Recover(every=3, snapshot_every=3),
    "snapshot": lambda d: hl.snapshot("spare") | hl.call_every(3, unit="step"),
    "rollback": lambda d: hl.chain(hl.snapshot() | hl.on(hl.EpochStarted), rarely(d, hl.rollback(), *d.any_time[1:])),
    "CSVLogger": lambda d: hl.CSVLogger("log.csv"),
    "TensorBoardLogger": lambda d: hl.TensorBoardLogger("board"),
    "Remote": lambda d: hl.Remote("remote"),
    "ProgressBar": lambda d: hl.ProgressBar(),
    "log_to": lambda d: hl.log_to(lambda row, step: None),
    "map_batch": lambda d: maybe_gated(d, hl.map_batch(lambda x, y: (x + 0.1 * torch.randn_like(x), y))),
    "map_loss": lambda d: maybe_gated(d, hl.map_loss(lambda loss, event: 2 * loss)),
    "wrap_step": lambda d: maybe_gated(d, hl.wrap_step(lambda event, run: run())),
    "around": lambda d: maybe_gated(d, nothing | hl.around(d.choice(["epoch", "batch", "validation"]), optional=True)),
    "evaluating": lambda d: sample | hl.evaluating() | hl.call_every(3, unit="step"),
    "saving_hook": lambda d: hl.saving_hook | hl.call_every(d.randint(1, 7), unit="step"),
    "save": lambda d: hl.save("best") | hl.when(hl.improved() | ~hl.above("loss", 1.0)),
    "stop": lambda d: hl.stop() | hl.on(d.choice(d.any_time)) | hl.after(step=d.randint(6, 30)),
    "behind": lambda d: (
        hl.scale_lr(0.9) | hl.when(hl.behind([{"train_loss": [2, 1.2, 1], "val_loss": [2, 1.2, 1]}], min_runs=1))
    ),
    "since": lambda d: hl.scale_lr(0.95) | hl.on(d.choice(d.any_time)) | hl.since(hl.plateau(min_delta=0.05)),
    "scale_lr": lambda d: rarely(d, hl.scale_lr(0.9), *d.any_time, *d.before_update),
    "set_lr": lambda d: hl.set_lr(0.03) | hl.when(hl.any_of(hl.plateau(patience=2), lambda event: event.step == 6)),
    "restart_schedule": lambda d: rarely(d, hl.restart_schedule(), *d.any_time),
    "skip_step": lambda d: rarely(d, hl.skip_step(), *d.before_update, hl.OptimizerStepStarting),
    "clip": lambda d: rarely(d, directive(gradient_clip_norm=0.1), *d.before_update),
    "skip_batch": lambda d: rarely(d, directive(skip_batch=True), *d.skips_at),
    "defer_step": lambda d: rarely(d, directive(defer_step=True), hl.BatchPrepared, hl.BackwardCompleted),
    "end_epoch": lambda d: rarely(d, directive(end_epoch=True), hl.BatchPrepared, hl.BatchCompleted),
}
WATCHING = (
    *("EMA", "SWA", "SkipNonFinite", "GradNorm", "Throughput", "PeakMemory", "SaveBest", "snapshot", "saving_hook"),
    *("save", "CSVLogger", "TensorBoardLogger", "ProgressBar", "log_to", "wrap_step", "around", "evaluating"),
    "Remote",
)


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


def by_accelerate(loader):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=1, process_index=0)


def by_fabric(size):
    """Its loader tells the sampler the epoch."""
    from lightning.fabric import Fabric

    data = dataset(size)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, num_replicas=1, rank=0))
    return Fabric(accelerator="cpu").setup_dataloaders(loader, use_distributed_sampler=False)


LOADERS = {
    "list": lambda size, generator: batches(size // 4, 4),
    "shuffled": lambda size, generator: DataLoader(dataset(size), 4, shuffle=True),
    "own generator": lambda size, generator: DataLoader(dataset(size), 4, shuffle=True, generator=generator),
    "augmented": lambda size, generator: DataLoader(Augmented(size), 4, shuffle=True),
    "own augmentation": lambda size, generator: DataLoader(Augmented(size, np.random.default_rng(0)), 4),
    "stream": lambda size, generator: DataLoader(Stream(size), 4),
    "stateful": lambda size, generator: StatefulDataLoader(dataset(size), 4, shuffle=True),
    "Accelerate": lambda size, generator: by_accelerate(DataLoader(Augmented(size), 4, shuffle=True)),
    "Fabric": lambda size, generator: by_fabric(size),
    "workers": lambda size, generator: DataLoader(Augmented(size), 4, shuffle=True, num_workers=1),
    "persistent": lambda size, generator: DataLoader(dataset(size), 4, True, num_workers=1, persistent_workers=True),
}
LOADER_WEIGHTS = [10] * 7 + [6, 4, 1, 1]  # workers are slow to start
SCHEDULES = {
    "none": lambda optimizer: None,
    "pure": lambda optimizer: hl.Cosine(12, min_factor=0.1) | hl.warmup(2),
    "recursive": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
    "absolute": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5),
}
