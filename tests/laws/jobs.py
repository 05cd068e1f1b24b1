"""Generated jobs. `Job(seed)` draws a loop, a model, optimizers, data and hooks, and is the same for the same seed."""

import collections
import contextlib
import functools
import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
from kit import Recurrent, accuracy, dataset, mlp
from parts import DEVICE, EPOCHS, HOOKS, LOADER_WEIGHTS, LOADERS, LOOPS, SCHEDULES, WATCHING, Draw, Tally, on_device
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torchmetrics.classification import MulticlassAUROC

import hooklib as hl
from hooklib.core.hooks.handlers import handlers
from hooklib.core.hooks.hook import as_hook
from hooklib.run.host import waits_for_epochs

UNREPEATABLE = ("seconds", "steps_per_second", "samples_per_second", "peak_memory_mb")
UPDATES = 14  # of a loop that goes by steps
NEEDS_A_PURE_SCHEDULE = {"restart_schedule", "RestartScheduleOnPlateau", "ChangeSchedulerOnPlateauCallback"}
ON_ONE_RANK_ONLY = {"CSVLogger", "TensorBoardLogger", "freeze", "unfreeze", "evaluating"}


def go_on(place="event"):
    """What a job calls at each event, and at each place in its loop's body. True means `break`."""
    return False


def needs_epochs(hook):
    return any(waits_for_epochs(handler, "") for handler in handlers(as_hook(hook)))


def Job(seed, tick=go_on, loops=LOOPS, only_watching=False, probe=None):
    """`probe` builds its optimizers, in place of the class that is drawn."""
    draw = Draw(seed)
    draw.choose_a_loop(loops)
    return (TrainerJob if draw.loop == "Trainer" else OwnLoopJob)(seed, draw, tick, only_watching, probe)


class _Job:
    def __init__(self, seed, draw, tick, only_watching, probe):
        random.seed(seed)
        self.loop = draw.loop
        self.tick = tick
        self.has_ranks = dist.is_initialized()
        names = [name for name in draw.hook_names if name in WATCHING or not only_watching]
        names = [name for name in names if not (self.has_ranks and name in ON_ONE_RANK_ONLY)]
        self.names = draw.sample(names, draw.randint(1, 6))
        schedule = draw.choice(sorted(SCHEDULES.keys() - ({"pure"} if only_watching else set())))
        self.schedule = "pure" if NEEDS_A_PURE_SCHEDULE & {*self.names} else schedule
        self.tally = Tally(draw.any_time[:-1])
        drawn = [HOOKS[name](draw) for name in self.names]
        self.hooks = [*(hook for hook in drawn if self.loop != "steps" or not needs_epochs(hook)), self.tally]
        self.hooks.insert(draw.randint(0, len(self.hooks)), hl.Hook(self._hear, "breaker") | hl.on(hl.TrainingEvent))
        self.model = mlp(dropout=draw.choice([0, 0.2]), norm=draw.random() < 0.4)
        build = draw.choice([functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW])
        self.gain = draw.choice([1, 1, 2**19]) if only_watching else 1  # under fp16, the scale then settles below 1
        if DEVICE == "cuda" and seed % 3 == 0 and self.gain == 1:  # under any autocast, cuDNN runs it in fp16
            self.model[3] = Recurrent()
        self.model.to(DEVICE)
        parts = [self.model[:4], self.model[4]] if draw.random() < 0.25 else [self.model]
        self.optimizers = [(probe or build)(part.parameters(), lr=0.05 / self.gain) for part in parts]
        self.schedulers = [SCHEDULES[self.schedule](optimizer) for optimizer in self.optimizers]
        self.options = {
            "schedule_unit": "step" if self.loop == "steps" else draw.choice(["epoch", "step"]),
            "save_frozen": draw.random() < 0.5,
            "save_in_background": draw.random() < 0.3,
            "clip_norm": draw.choice([None, 0.5]),
            "keep_last": draw.choice([1, 3]),
            "autosave": draw.choice([None, None, 600.0, 600.0, 600.0, 0.02, 0.02, 0.0]),
        }
        self.precision = draw.choice(["fp32", "fp32", "bf16", "fp16"])
        self.accumulate = draw.choice([1, 1, 2, 3])
        kinds = list(LOADERS)[: 5 if self.has_ranks else None]
        self.kinds = draw.choices(kinds, LOADER_WEIGHTS[: len(kinds)], k=2)
        self.generator = torch.Generator().manual_seed(seed)
        self.train = LOADERS[self.kinds[0]](draw.choice([16, 22, 28]), self.generator)
        self.validates_first = draw.random() < 0.2
        self.state = {"totals": {"losses": torch.zeros((), device=DEVICE), "passes": 0}}
        if draw.random() < 0.2 and not only_watching:
            self.state["teacher"] = torch.nn.Linear(2, 2).to(DEVICE)
            self.state["teacher"].weight.requires_grad_(False)
            self.hooks.append(self._teach | hl.on(hl.OptimizerStepCompleted))
        self.loss = cross_entropy if self.gain == 1 else lambda *pair: self.gain * cross_entropy(*pair)
        self.history = None
        self.has_two_phases = not (only_watching or probe) and random.Random(f"phases {seed}").random() < 0.25
        self.phase = 1

    def _start_the_second_phase(self, run, as_a_dict=False):
        """What lies between two loops depends on the weights and on the random streams."""
        noise = 0.1 * torch.rand(3, device=DEVICE)
        if self.has_ranks:
            dist.all_reduce(noise)  # or their weights would differ
        with torch.no_grad():
            self.model[4].bias.add_(noise)
        groups = [optimizer.param_groups[0]["params"] for optimizer in self.optimizers]
        self.optimizers = [torch.optim.RMSprop(group, lr=0.01) for group in groups]
        self.schedulers = [SCHEDULES[self.schedule](optimizer) for optimizer in self.optimizers]
        optimizer = dict(zip("ab", self.optimizers, strict=True)) if as_a_dict else self._one_or_all(self.optimizers)
        self.phase = 2
        run.use(optimizer, self._one_or_all(self.schedulers))

    def _teach(self, event):
        self.state["teacher"].bias.data.lerp_(self.model[4].bias.detach()[:2], 0.1)

    def _hear(self, event):
        if not isinstance(event, hl.CheckpointSaving | hl.CheckpointSaved):  # which depend on the clock
            self.tick()

    def _one_or_all(self, things):
        return things if len(things) > 1 else things[0]

    def weights(self):
        return {name: value.tolist() for name, value in self.model.state_dict().items()}

    def outcome(self):
        outcome = {
            "weights": self.weights(),
            "rows": [{name: row[name] for name in row if name not in UNREPEATABLE} for row in self.history],
            "journal": [*map(str, self.history.decisions)],
            "stop": self.history.stop_reason,
            "events": self.tally.seen,
            "state": {name: value for name, value in self.state.items() if not isinstance(value, torch.Generator)},
            "teacher": "teacher" in self.state and self.state["teacher"].bias.tolist(),
        }
        return {name: repr(value) for name, value in outcome.items()}

    def __str__(self):
        settings = [self.schedule, self.kinds, self.precision, self.accumulate, self.options, self.settings]
        return (
            f"{self.loop}, {self.hooks}, {len(self.optimizers)} optimizers, phases: {self.has_two_phases}, {settings}"
        )


class TrainerJob(_Job):
    is_in_with = True

    def __init__(self, seed, draw, tick, only_watching, probe):
        super().__init__(seed, draw, tick, only_watching, probe)
        self.accumulate = 1 if only_watching else self.accumulate  # by hand, a last window would be weighted otherwise
        self.metrics = draw.choice([None, [accuracy], {"auroc": MulticlassAUROC(3)}])
        self.val = draw.choice([None, self.train, *[LOADERS[self.kinds[1]](8, self.generator)] * 4])
        self.settings = {"report_every": draw.choice([None, None, 1, 3])}
        if self.val is not None:
            unit, every = draw.choice([("epoch", 1), ("epoch", 2), ("step", 2), ("step", 5)])
            self.settings |= {"validate_unit": unit, "validate_every": every, "validate_first": self.validates_first}
        self.trainer = None

    def _count(self, event):
        self.state["totals"]["passes"] += 1

    def run(self, folder, resume=False, **limit):
        """A second call goes on with the same `Trainer`."""
        self.trainer = self.trainer or hl.Trainer(
            self.model,
            self._one_or_all(self.optimizers),
            self.loss,
            hooks=[*self.hooks, self._count | hl.on(hl.BatchCompleted)],
            scheduler=self._one_or_all(self.schedulers),
            device=DEVICE,
            checkpoint_dir=folder,
            progress=False,
            precision=self.precision,
            accumulate=self.accumulate,
            metrics=self.metrics,
            state=self.state,
            **self.options,
        )
        self.history = self.trainer.history
        if self.has_two_phases and self.phase == 1:
            self.trainer.fit(self.train, self.val, resume=resume, max_epochs=EPOCHS // 2, **self.settings)
            self._start_the_second_phase(self.trainer)
        self.trainer.fit(self.train, self.val, resume=resume, **{"max_epochs": EPOCHS, **self.settings, **limit})

    def run_without_hooklib(self):
        step = Step(self, None, clips=True)
        for epoch in range(EPOCHS):
            set_epoch(self.train, epoch)
            for inputs, targets in self.train:
                step.backward(inputs, targets)
                step.update()
            step.move_schedulers("epoch")


class OwnLoopJob(_Job):
    step = None
    has_begun = False

    def __init__(self, seed, draw, tick, only_watching, probe):
        super().__init__(seed, draw, tick, only_watching, probe)
        self.is_in_with = draw.random() < 0.6
        has_epochs = self.loop in ("plain", "batches")
        places = ["before an update", "after an update", *(["top", "bottom", "bottom"] if has_epochs else [])]
        self.settings = {
            "reports": set(draw.sample(places, draw.randint(1, 2))),
            "period": draw.randint(2, 5),  # in passes, of the reports inside the inner loop
            "validating": draw.random() < 0.5,
            "clears": draw.choice(["first", "after the update", "to zero"]),
            "schedulers step": draw.choice(["top", "bottom"]),
            "order": draw.choice(["loader"] * 3 + ["randperm", "zip", "own generator", "rebuilt"])
            if has_epochs
            else "loader",
            "turns": len(self.optimizers) > 1 and self.precision != "fp16" and draw.random() < 0.5,
            "breaks at a stop": draw.random() < 0.4,
            "with": self.is_in_with,
            "baseline": self.validates_first,
        }
        if self.loop == "batches by steps":
            self.options["schedule_unit"] = self.options["schedule_unit"] if self.schedule == "pure" else "step"
        self.state |= {"recent": collections.deque(maxlen=3), "visits": np.zeros(4), "order": torch.Generator()}
        self.state["order"].manual_seed(seed)
        if self.loop == "plain" or self.settings["order"] == "zip":  # the run never gets to see the loader
            self.train = LOADERS[draw.choice(["list", "shuffled", "augmented"])](22, None)
        self.val = LOADERS["shuffled"](8, None)
        self.network = DistributedDataParallel(self.model, broadcast_buffers=False) if self.has_ranks else self.model
        torch.manual_seed(seed + (dist.get_rank() if self.has_ranks else 0))

    def run(self, folder, resume=False):
        """A second call goes on with the same run."""
        self.step = self.step or self._attach(folder, resume)
        run = self.step.run
        self.was_left = False
        with run if self.is_in_with else contextlib.nullcontext():
            if self.has_two_phases and self.phase == 1:
                self._train(run, self.step, share=0.5)
                if self.was_left:
                    return
                self._start_the_second_phase(run, self.settings["turns"])
            self._train(run, self.step)

    def _attach(self, folder, resume):
        step = Step(self, None, clips=False)
        turns = self.settings["turns"]
        optimizer = dict(zip("ab", self.optimizers, strict=True)) if turns else self._one_or_all(self.optimizers)
        step.run = run = hl.attach(
            self.hooks,
            model=self.network,
            optimizer=optimizer,
            scheduler=self._one_or_all(self.schedulers),
            scaler=step.scaler,
            state=self.state,
            metric_names=["val_loss"],
            checkpoint_dir=folder,
            resume=resume,
            **self.options,
        )
        self.history = run.history
        return step

    def run_without_hooklib(self):
        run = NoRun(self.optimizers[0])
        self._train(run, Step(self, run, clips=True))

    def _train(self, run, step, share=1):
        if self.validates_first and not self.has_begun:
            run.baseline(val_loss=self._validate(run))
        self.has_begun = True
        if self.loop == "steps":
            passes = (self._sample() for _ in itertools.count())
            for _ in run.steps(int(share * UPDATES) * self.accumulate):
                if self._leaves(run, "top of a pass") or self._pass(run, step, *next(passes)):
                    break
        elif self.loop == "batches by steps":
            for batch in run.batches(self.train, steps=int(share * UPDATES)):
                if self._leaves(run, "top of a pass") or self._pass(run, step, *batch):
                    break
        else:
            self._by_epochs(run, step, int(share * EPOCHS))

    def _by_epochs(self, run, step, epochs):
        totals = self.state["totals"]
        for epoch in run.epochs(epochs):
            if self._leaves(run, "top"):
                break
            totals["losses"] = losses = torch.zeros((), device=DEVICE)
            self._report_at("top", run)
            if self.settings["schedulers step"] == "top" and epoch > 1:
                step.move_schedulers("epoch")
            data = self._data(epoch)
            for batch in run.batches(data) if self.loop == "batches" else data:
                if self.loop == "batches" and self._leaves(run, "top of a pass"):
                    return
                if self._pass(run, step, *batch):
                    if not run.stopped:
                        return
                    break
                assert totals["losses"] is losses
            self.tick("after the batches")
            if self.settings["schedulers step"] == "bottom":
                step.move_schedulers("epoch")
            self._report_at("bottom", run)
            if (run.stopped and self.settings["breaks at a stop"]) or self._leaves(run, self._name_of_the_end()):
                break

    def _name_of_the_end(self):
        """Only a report there shows that the body has come to its end."""
        return "end" if "bottom" in self.settings["reports"] else "unreported end"

    def _pass(self, run, step, inputs, targets):
        """Its gradients may wait across the end of an epoch. Returns whether to leave the loop."""
        totals = self.state["totals"]
        totals["passes"] += 1
        is_due = totals["passes"] % self.settings["period"] == 0
        if is_due:
            self._report_at("before an update", run)
        if self.settings["clears"] == "first" and (totals["passes"] - 1) % self.accumulate == 0:
            self.model.zero_grad()
        loss = step.backward(inputs, targets)
        if not run.stopped:
            self.tick("after the backward pass")
        if totals["passes"] % self.accumulate == 0:
            step.update(self.settings["clears"])
        totals["losses"] += loss
        self.state["recent"].append(np.float32(loss.item()))
        self.state["visits"][totals["passes"] % 4] += 1
        if is_due:
            self._report_at("after an update", run)
        is_plain = self.loop == "plain"
        if is_plain and is_due and not run.stopped and self._is_the_first_report(run):
            return False  # the manual lists a `break` here, which looks like one after the epoch's report
        return (run.stopped and self.settings["breaks at a stop"]) or self._leaves(
            run, "in a plain loop" if is_plain else "end of a pass"
        )

    def _is_the_first_report(self, run):
        return len({row["step"] for row in getattr(run, "history", ()) if row["step"]}) < 2

    def _leaves(self, run, place):
        self.was_left = not run.stopped and self.tick(place)
        return self.was_left

    def _data(self, epoch):
        order = self.settings["order"]
        if order in ("randperm", "own generator"):
            generator = self.state["order"] if order == "own generator" else None
            return [dataset(20)[indices] for indices in torch.randperm(20, generator=generator).split(4)]
        if order == "rebuilt":
            return LOADERS["own generator"](20, torch.Generator().manual_seed(epoch))
        if order == "zip":
            return (first for first, _ in zip(self.train, itertools.chain(self.val, self.val), strict=False))
        return self.train

    def _sample(self):
        return dataset(20)[torch.randint(20, (4,), generator=self.state["order"])]

    def _report_at(self, place, run):
        if place in self.settings["reports"]:
            run.report(val_loss=self._validate(run))

    def _validate(self, run):
        with run.validating() if self.settings["validating"] else contextlib.nullcontext(), torch.no_grad():
            self.model.eval()
            loss = sum(cross_entropy(self.model(inputs), targets) for inputs, targets in map(on_device, self.val))
            self.model.train()
        return loss


class Step:
    """The passes and updates of a hand-written loop."""

    def __init__(self, job, run, clips):
        self.job = job
        self.run = run
        self.scaler = torch.GradScaler(DEVICE, enabled=job.precision == "fp16")
        self._clip_norm = job.options["clip_norm"] if clips else None

    def backward(self, inputs, targets):
        job = self.job
        dtype = torch.float16 if job.precision == "fp16" else torch.bfloat16
        inputs, targets = on_device((inputs, targets))
        with torch.autocast(DEVICE, dtype, enabled=job.precision != "fp32"):
            loss = job.loss(getattr(job, "network", job.model)(inputs), targets)
        if job.loop not in ("plain", "Trainer"):
            loss = self.run.loss(loss)
        if loss.requires_grad:
            self.scaler.scale(loss / job.accumulate).backward()
        return loss.detach()

    def update(self, clears="after the update"):
        job = self.job
        scale = self.scaler.get_scale()
        together = [[optimizer] for optimizer in job.optimizers] if job.settings.get("turns") else [job.optimizers]
        for optimizers in together:
            self._update(optimizers)
        self.scaler.update()
        if self.scaler.get_scale() >= scale:
            self.move_schedulers("step")
        if clears != "first":
            job.model.zero_grad(set_to_none=clears != "to zero")

    def move_schedulers(self, unit):
        if unit == self.job.options["schedule_unit"] and self.job.schedule in ("recursive", "absolute"):
            for scheduler in self.job.schedulers:
                scheduler.step()

    def _update(self, optimizers):
        optimizers = [optimizer for optimizer in optimizers if self._can_step(optimizer)]
        if self._clip_norm is not None or (self.run is None or isinstance(self.run, NoRun)):
            for optimizer in optimizers:
                self.scaler.unscale_(optimizer)
            parameters = hl.tensors.parameters_of(optimizers)
            if not all(parameter.grad.isfinite().all() for parameter in parameters):
                return  # for all of them, as for one
            if self._clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(parameters, self._clip_norm)
        for optimizer in optimizers:
            self.scaler.step(optimizer)

    def _can_step(self, optimizer):
        """A scaler refuses an optimizer without gradients."""
        return not self.scaler.is_enabled() or bool(hl.tensors.gradients_of(hl.tensors.parameters_of(optimizer)))


class NoRun:
    """The same loop, with no hooklib in it."""

    stopped = False

    def __init__(self, optimizer):
        self._updates = 0
        optimizer.register_step_post_hook(self._count)

    def _count(self, *_):
        self._updates += 1

    def epochs(self, n):
        return range(1, n + 1)

    steps = epochs

    def batches(self, data, steps=None):
        if steps is None:
            yield from data
            return
        for epoch in itertools.count():
            set_epoch(data, epoch)
            for batch in data:
                yield batch
                if self._updates == steps:
                    return

    def loss(self, loss):
        return loss

    def validating(self):
        return contextlib.nullcontext()

    def report(self, **values):
        pass

    baseline = report


def set_epoch(loader, epoch):
    for part in (loader, getattr(loader, "sampler", None)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
