"""Generated jobs whose best weights are scored again. `rescore(seed)` gives their score then and now."""

import contextlib
import copy
import random
import warnings
from pathlib import Path

import attrs
import torch
from breaking import Broken, in_a_scratch_folder
from kit import batches, in_a_group_of_one
from parts import DEVICE, on_device
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

import hooklib as hl

EPOCHS = 4
TRAIN = batches(3)
VAL = batches(2, seed=2)


class Folding(nn.Module):
    """An adapter that folds itself into its base at `eval()`, as loralib's do."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.eye(8), requires_grad=False)
        self.delta = nn.Parameter(torch.zeros(8, 8))

    def train(self, mode=True):
        if mode != self.training:
            self.base.data += self.delta.data * (-1 if mode else 1)
        return super().train(mode)

    def forward(self, inputs):
        return inputs @ (self.base + self.delta if self.training else self.base)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0] * 7 + [-torch.inf]))

    def forward(self, inputs):
        return inputs + (inputs + self.mask).softmax(-1)


def tied():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def held_norm():
    norm = nn.BatchNorm1d(8).requires_grad_(False)
    norm.running_mean.fill_(0.5)
    norm.is_held = True
    return norm


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["first"], modules_to_save=["last"]))


def in_fabric(model):
    from lightning.fabric import Fabric

    return Fabric(accelerator=DEVICE, devices=1).setup_module(model)


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(8),
    "held batch norm": held_norm,
    "tied": tied,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "recomputed": lambda: checkpoint_wrapper(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))),
    "folding": Folding,
    "mask": Masked,
    "frozen": lambda: nn.Linear(8, 8).requires_grad_(False),
}
WRAPPERS = {
    "none": lambda model: model,
    "compile": lambda model: torch.compile(model, backend="eager"),
    "DDP": DistributedDataParallel,
    "Fabric": in_fabric,
}
AVERAGES = {
    "none": list,
    "schedule-free": list,
    "EMA": lambda: [hl.EMA(0.7)],
    "EMA of parameters": lambda: [hl.EMA(0.7, buffers=False, start_step=4)],
    "EMA with a warm-up": lambda: [hl.EMA(lambda n: n / (n + 3))],
    "SWA": lambda: [hl.SWA(2, loader=TRAIN)],
    "SWA and EMA": lambda: [hl.SWA(3, loader=TRAIN), hl.EMA(0.7, buffers=False)],
    "EMA and SWA": lambda: [hl.EMA(0.7), hl.SWA(3, loader=TRAIN)],
}


@attrs.frozen
class Choices:
    seed: int
    layers: list
    wrapper: str
    has_lora: bool
    average: str
    scoring: str
    has_teacher: bool
    unfreezes_at: int | None
    edits_after_the_report: bool
    save_frozen: bool
    best_epoch: int
    breaks_at: int | None

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        average = draw.choice(list(AVERAGES))
        scorings = ["Trainer", "Trainer", "live", "validating", "eval first", "report inside", "evaluating"]
        scoring = draw.choice(scorings + ["averaged_model"] * (average in ("EMA", "SWA")))
        first_with_a_mean = 3 if (scoring, average) == ("averaged_model", "SWA") else 1
        best_epoch = draw.randint(first_with_a_mean, EPOCHS - 1)
        layers = draw.sample(sorted(LAYERS), draw.randint(1, 3))
        return cls(
            seed,
            layers,
            wrapper=draw.choices(list(WRAPPERS), [24, "recomputed" not in layers, 4, 4])[0],
            has_lora=draw.random() < 0.15 and "folding" not in layers,
            average=average,
            scoring=scoring,
            has_teacher=draw.random() < 0.3,
            unfreezes_at=draw.choice([None, None, 2, 3]),
            edits_after_the_report=draw.random() < 0.3,
            save_frozen=draw.random() < 0.6,
            best_epoch=best_epoch,
            breaks_at=draw.choice([None, None, best_epoch + 1, EPOCHS]),
        )


class Network(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.middle = nn.Sequential(*(LAYERS[name]() for name in layers))
        self.last = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.last(self.middle(self.first(inputs)))


class Job:
    """The reported values are made up, so that the best epoch is known. `scores` has the true ones."""

    def __init__(self, choices, scores):
        torch.manual_seed(choices.seed)
        self.choices = choices
        self.scores = scores
        self.bare = Network(choices.layers).to(DEVICE)
        self.teacher = copy.deepcopy(self.bare.last).requires_grad_(False) if choices.has_teacher else None
        self.late = self.bare.first.requires_grad_(not choices.unfreezes_at)
        self.bare = with_lora(self.bare) if choices.has_lora else self.bare
        self.model = WRAPPERS[choices.wrapper](self.bare)
        build = AdamWScheduleFree if choices.average == "schedule-free" else torch.optim.AdamW
        self.optimizer = build(self.bare.parameters(), lr=0.03)
        self.averages = AVERAGES[choices.average]()
        self.set_train_mode()

    def set_train_mode(self):
        self.model.train()
        for module in self.bare.modules():
            if hasattr(module, "is_held"):
                module.eval()

    def loss(self, outputs, targets):
        return cross_entropy(outputs + (self.teacher.weight.sum(1) if self.teacher else 0), targets)

    @torch.no_grad()
    def score(self, model=None):
        model = (model or self.bare).eval()
        return float(sum(self.loss(model(inputs), targets) for inputs, targets in map(on_device, VAL)) / len(VAL))

    def made_up(self, epoch, score):
        self.scores[epoch] = score
        return abs(epoch - self.choices.best_epoch)

    def run(self, breaks_at):
        choices = self.choices
        weights = {"weights": "average"} if choices.scoring == "averaged_model" else {}
        hooks = [
            self._start | hl.on(hl.EpochStarted),
            self._teach | hl.on(hl.OptimizerStepCompleted),
            *self.averages,
            *self._scoring_hooks(),
            hl.KeepBest("val_loss", **weights),
            hl.SaveBest("val_loss", **weights),
            self._edit | hl.on(hl.EpochCompleted),
            hl.saving_hook,
        ]
        self.breaks_at = breaks_at
        state = {"teacher": self.teacher} if self.teacher else None
        options = {"checkpoint_dir": "run", "save_frozen": choices.save_frozen, "state": state}
        if choices.scoring == "Trainer":
            options |= {"device": DEVICE, "precision": "fp32", "progress": False}
            trainer = hl.Trainer(self.model, self.optimizer, self.loss, hooks=hooks, **options)
            trainer.fit(TRAIN, VAL, max_epochs=EPOCHS, resume=True)
            return
        with hl.attach(hooks, model=self.model, optimizer=self.optimizer, resume=True, **options) as run:
            for epoch in run.epochs(EPOCHS):
                self._train(run)
                self._report(run, epoch)

    def _scoring_hooks(self):
        def replace(event):
            return attrs.evolve(event, row={**event.row, "val_loss": self.made_up(event.epoch, event.row["val_loss"])})

        measure = hl.measure(val_loss=lambda event: self.made_up(event.epoch, self.score())) | hl.evaluating()
        hooks = {"Trainer": [replace | hl.on(hl.MetricsReported)], "evaluating": [measure]}
        return hooks.get(self.choices.scoring, [])

    def _start(self, event):
        if event.epoch == self.breaks_at:
            raise Broken
        if event.epoch == self.choices.unfreezes_at:
            self.late.requires_grad_()

    def _teach(self, event):
        if self.teacher:
            self.teacher.weight.data.mul_(0.9)

    def _edit(self, event):
        if self.choices.edits_after_the_report:
            self._teach(event)
            list(self.bare.parameters())[-1].data.mul_(0.5)

    def _train(self, run):
        self.set_train_mode()
        getattr(self.optimizer, "train", bool)()
        for inputs, targets in map(on_device, run.batches(TRAIN)):
            self.optimizer.zero_grad()
            run.loss(self.loss(self.model(inputs), targets)).backward()
            self.optimizer.step()

    def _report(self, run, epoch):
        scoring = self.choices.scoring
        if scoring == "evaluating":
            run.report(count=epoch)
            return
        getattr(self.optimizer, "eval", bool)()
        if scoring == "eval first":
            self.model.eval()
        is_started = scoring == "averaged_model" and self.averages[0].count
        with contextlib.nullcontext() if scoring in ("live", "averaged_model") else run.validating():
            value = self.made_up(epoch, self.score(self.averages[0].averaged_model() if is_started else None))
            if scoring == "report inside":
                run.report(val_loss=value)
                return
        run.report(val_loss=value)


def rescore(seed):
    """The choices, the best row's true score, and by way of getting the best weights what those score."""
    choices = Choices.draw(seed)
    scores = {}
    if choices.wrapper == "compile":
        torch.compiler.reset()
    with in_a_scratch_folder(), in_a_group_of_one() if choices.wrapper == "DDP" else contextlib.nullcontext():
        warnings.simplefilter("error", hl.HooklibWarning)
        job = Job(choices, scores)
        try:
            job.run(choices.breaks_at)
        except Broken:
            job = Job(choices, scores)
            job.run(None)
        fresh = Job(attrs.evolve(choices, wrapper="none"), {})
        fresh.bare.load_state_dict(hl.load_weights("run", tag="best"), strict=choices.save_frozen)
        if fresh.teacher:
            saved = torch.load(next(Path("run").glob("best-*")))["state"]["teacher"]
            fresh.teacher.weight.data.copy_(saved["weight"])
        return choices, scores[choices.best_epoch], {"restore_best": job.score(), "load_weights": fresh.score()}
