"""A run that goes on until it is stopped: `steered.py LOOP FOLDER`. Each update moves its weight by the real rate."""

import json
import sys
import time
from pathlib import Path

import torch
from kit import Slope, sgd, slopes

import hooklib as hl

RATE = 0.125


def in_trainer(model, hooks, folder):
    options = {"hooks": hooks, "checkpoint_dir": folder, "progress": False, "device": "cpu"}
    trainer = hl.Trainer(model, sgd(model, RATE), lambda output, _: output, **options)
    return trainer.fit(slopes(*[1.0] * 100), max_epochs=100)


def in_an_own_loop(model, hooks, folder):
    optimizer = sgd(model, RATE)
    with hl.attach(hooks, model=model, optimizer=optimizer, checkpoint_dir=folder) as run:
        for inputs, _ in run.batches(slopes(*[1.0] * 100), steps=10_000):
            optimizer.zero_grad()
            run.loss(model(inputs)).backward()
            optimizer.step()
    return run.history


def in_transformers(model, hooks, folder):
    import transformers

    from hooklib.adapters.transformers import attach_trainer

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["inputs"])

    options = {"max_steps": 10_000, "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 50}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **options, **quiet)
    trainer = Trainer(model, arguments, None, [{"inputs": torch.ones(1)}] * 800, optimizers=(sgd(model, RATE), None))
    callback = attach_trainer(hooks, trainer)
    trainer.train()
    return callback.run.history


if __name__ == "__main__":
    loop, folder = sys.argv[1:]
    model = Slope()
    pause = hl.Hook(lambda event: time.sleep(0.01), "pause") | hl.on(hl.OptimizerStepCompleted)
    history = globals()[loop](model, [pause, hl.Remote(folder)], folder)
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    journal = [[decision.step, decision.hook, decision.summary] for decision in history.decisions]
    Path(f"end-{rank}.json").write_text(json.dumps({"weight": model.w.item(), "journal": journal}))
