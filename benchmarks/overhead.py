"""What each loop adds to a tiny job, on one thread: a 64-32-10 MLP, SGD, ready-made batches of 32, a running
mean of the loss, and ten hooks that do nothing after each step. Each round trains one epoch.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
from paired import Stopwatch, ratios, show
from torch import nn
from torch.nn.functional import cross_entropy

import hooklib as hl

STEPS, HOOKS = 100, 10
LONG_ROUND = 50  # epochs
TIMED_STEPS = 95  # the first steps of a run have its one-time checks
STOPWATCH = Stopwatch(TIMED_STEPS)


class Timed(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        STOPWATCH.step()
        return super().forward(inputs)


BATCHES = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(STEPS)]
# One model for all, so that no rival is luckier than another in where its weights lie in memory.
MODEL = nn.Sequential(Timed(64, 32), nn.ReLU(), nn.Linear(32, 10))
Round = Callable[[], object]


def fresh() -> tuple[nn.Module, torch.optim.Optimizer]:
    return MODEL, torch.optim.SGD(MODEL.parameters(), lr=1e-4)


def idle_hooks() -> list[Callable[[Any], None]]:
    return [lambda _: None for _ in range(HOOKS)]


def one_epoch(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    total = 0.0
    for inputs, targets in BATCHES:
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / STEPS


def by_hand() -> Round:
    model, optimizer = fresh()
    return lambda: one_epoch(model, optimizer)


def in_trainer(hl: Any = hl) -> Round:
    hooks = [hook | hl.on(hl.OptimizerStepCompleted) for hook in idle_hooks()]
    trainer = hl.Trainer(*fresh(), cross_entropy, hooks=hooks, progress=False, device="cpu")
    epochs = itertools.count(1)
    return lambda: trainer.fit(BATCHES, max_epochs=next(epochs))


def attached(hl: Any = hl) -> Round:
    """Its run is closed between rounds, since a live one watches all optimizers, and would slow its rivals."""
    model, optimizer = fresh()
    hooks = idle_hooks()

    def one_run() -> None:
        with hl.attach(hooks, model=model, optimizer=optimizer) as run:
            run.report(train_loss=one_epoch(model, optimizer))

    return one_run


def idle_remote() -> None:
    """Its rounds last a second or more, and count whole, so that its looks and its writing are in them."""

    def train(*hooks: Any) -> None:
        model, optimizer = fresh()
        with hl.attach(hooks, model=model, optimizer=optimizer) as run:
            for _ in range(LONG_ROUND):
                loss = one_epoch(model, optimizer)
            run.report(train_loss=loss)
        STOPWATCH.read()

    results = ratios({"attach": train, "attach with an idle Remote": lambda: train(hl.Remote("run"))}, 100)
    show("An idle Remote", results, LONG_ROUND * STEPS, "step")


def in_run_batches() -> Round:
    model, optimizer = fresh()
    hooks = [hook | hl.on(hl.OptimizerStepCompleted) for hook in idle_hooks()]
    run = hl.attach(hooks, model=model, optimizer=optimizer)
    run.close()
    epochs = itertools.count(1)

    def one_more() -> None:
        for _ in run.epochs(next(epochs)):
            for inputs, targets in run.batches(BATCHES):
                optimizer.zero_grad()
                run.loss(cross_entropy(model(inputs), targets)).backward()
                optimizer.step()

    return one_more


def in_poutyne() -> Round:
    import poutyne

    class Idle(poutyne.Callback):
        def on_train_batch_end(self, batch_number: int, logs: Any) -> None:
            pass

    model, callbacks = poutyne.Model(*fresh(), cross_entropy), [Idle() for _ in range(HOOKS)]
    return lambda: model.fit_generator(BATCHES, epochs=1, verbose=False, callbacks=callbacks)


def in_ignite() -> Round:
    from ignite.engine import Events, create_supervised_trainer
    from ignite.metrics import RunningAverage

    engine = create_supervised_trainer(*fresh(), cross_entropy)
    RunningAverage(output_transform=float).attach(engine, "loss")
    for hook in idle_hooks():
        engine.add_event_handler(Events.ITERATION_COMPLETED, hook)
    return lambda: engine.run(BATCHES, max_epochs=1)


def in_drytorch() -> Round:
    import drytorch

    class Ready(list[Any]):
        batch_size, dataset, sampler = 32, range(32 * STEPS), range(32 * STEPS)

    drytorch.remove_all_default_trackers()
    drytorch.Experiment(None, par_dir=os.getcwd()).create_run(record=False).start()
    model, loss = drytorch.Model(fresh()[0], should_compile=False), drytorch.Loss(cross_entropy, name="loss")
    trainer = drytorch.Trainer(
        model, loader=Ready(BATCHES), loss=loss, learning_schema=drytorch.LearningSchema.sgd(1e-4)
    )
    return lambda: trainer.train(1)


def in_lightning() -> Round:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.sgd = fresh()

        def training_step(self, batch: Any) -> torch.Tensor:
            self.log("loss", loss := cross_entropy(self.model(batch[0]), batch[1]), on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return self.sgd

    class Idle(lightning.Callback):
        def on_train_batch_end(self, *_: Any) -> None:
            pass

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    module, data = Module(), torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=0, callbacks=[Idle() for _ in range(HOOKS)], **quiet)

    def one_more() -> None:
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, data)

    return one_more


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rivals = {"hand-written loop, no hooks": by_hand, "the same again (noise)": by_hand}
    rivals |= {"hooklib Trainer": in_trainer, "hooklib attach, epoch hooks": attached}
    rivals |= {"hooklib run.batches and run.loss": in_run_batches}
    if not arguments.no_peers:
        rivals |= {
            "Poutyne": in_poutyne,
            "Ignite": in_ignite,
            "drytorch, no step hooks": in_drytorch,
            "Lightning": in_lightning,
        }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = ratios({name: build() for name, build in rivals.items()}, arguments.rounds, STOPWATCH.read)
        show("CPU time, as a multiple of the hand-written loop's", results, TIMED_STEPS, "step")
        idle_remote()


if __name__ == "__main__":
    main()
