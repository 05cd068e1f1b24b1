"""What each adapter adds to its host's own step on the job of overhead.py, with no hook on batches."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
from overhead import BATCHES, STOPWATCH, fresh
from torch.nn.functional import cross_entropy
from turns import in_turns

import hooklib as hl

os.environ["KERAS_BACKEND"] = "torch"
INPUTS, TARGETS = map(torch.cat, zip(*BATCHES, strict=True))


def hooks() -> list[Any]:
    return [hl.EarlyStopping(), hl.ReduceLROnPlateau()]


def in_lightning(with_hooks: bool) -> None:
    import lightning

    from hooklib.adapters.lightning import HooksCallback

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.optimizer = fresh()

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return self.optimizer

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [HooksCallback(hooks())] * with_hooks
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **quiet
    )
    trainer.fit(Module(), BATCHES_AS_DATA)


def in_transformers(with_hooks: bool, sees_losses: bool = False, has_cut: bool = False) -> None:
    import transformers

    from hooklib.adapters.transformers import HooksCallback, attach_trainer

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = model

        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": cross_entropy(self.net(inputs[0]), labels[0])}

    model, optimizer = fresh()
    quiet = {
        "save_strategy": "no",
        "logging_strategy": "epoch",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(".", num_train_epochs=1, per_device_train_batch_size=1, **quiet)
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in BATCHES]
    trainer = transformers.Trainer(Model(), arguments, None, data, optimizers=(optimizer, None))
    if with_hooks and sees_losses:
        attach_trainer(hooks(), trainer)
    elif with_hooks:
        cuts = [hl.scale_lr(0.5) | hl.on(hl.ModelReady)] if has_cut else []
        trainer.add_callback(HooksCallback(hooks() + cuts))
    trainer.train()


def in_ignite(with_hooks: bool) -> None:
    from ignite.engine import create_supervised_trainer
    from ignite.metrics import RunningAverage

    from hooklib.adapters.ignite import attach_engine

    model, optimizer = fresh()
    engine = create_supervised_trainer(model, optimizer, cross_entropy)
    RunningAverage(output_transform=float).attach(engine, "loss")
    if with_hooks:
        attach_engine(hooks(), engine, model=model, optimizer=optimizer)
    engine.run(BATCHES)


def in_keras(with_hooks: bool) -> None:
    import keras

    from hooklib.adapters.keras import HooksCallback

    def loss(targets: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        STOPWATCH.step()
        return cross_entropy(outputs, targets.long())

    net = keras.Sequential([keras.Input((64,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)])
    net.compile("sgd", loss)
    net.fit(INPUTS, TARGETS, 32, verbose=0, callbacks=[HooksCallback(hooks())] * with_hooks)


def in_skorch(with_hooks: bool) -> None:
    import skorch

    from hooklib.adapters.skorch import HooksCallback

    options = {"max_epochs": 1, "batch_size": 32, "train_split": None, "verbose": 0}
    callbacks = [HooksCallback(hooks())] * with_hooks
    skorch.NeuralNet(fresh()[0], torch.nn.CrossEntropyLoss, callbacks=callbacks, **options).fit(INPUTS, TARGETS)


BATCHES_AS_DATA = torch.utils.data.DataLoader(BATCHES, batch_size=None)
HOSTS: dict[str, Callable[[bool], None]] = {
    "Lightning": in_lightning,
    "Transformers": in_transformers,
    "attach_trainer": functools.partial(in_transformers, sees_losses=True),
    "Transformers-cut": functools.partial(in_transformers, has_cut=True),
    "Ignite": in_ignite,
    "Keras": in_keras,
    "skorch": in_skorch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", nargs="*", default=list(HOSTS))
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--control", action="store_true", help="time each host beside itself")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in options.hosts:
        host = HOSTS[name]
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            rivals = [functools.partial(host, False), functools.partial(host, not options.control)]
            ratio, margin, seconds = in_turns(rivals, options.rounds, STOPWATCH)
        print(f"{name:18} {ratio - 1:+6.1%} ± {margin:.1%} of {seconds * 1e6:5.0f} us per step", flush=True)


if __name__ == "__main__":
    main()
