"""`check_resume` on a resume in mid-epoch, with shuffling and dropout, in each loop as its own manual shows it."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import hooklib as hl

EPOCHS, BATCH_SIZE, SAVE_EVERY = 3, 32, 5
_generator = torch.Generator().manual_seed(0)
DATA = TensorDataset(torch.randn(384, 256, generator=_generator), torch.randint(10, (384,), generator=_generator))


def parts() -> tuple[nn.Module, torch.optim.Optimizer, DataLoader[Any]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 10))
    return model, torch.optim.AdamW(model.parameters()), DataLoader(DATA, BATCH_SIZE, shuffle=True)


def in_trainer(folder: Path) -> None:
    model, optimizer, loader = parts()
    hooks = [hl.saving_hook | hl.call_every(SAVE_EVERY, unit="step")]
    trainer = hl.Trainer(model, optimizer, cross_entropy, hooks=hooks, checkpoint_dir=folder, progress=False)
    trainer.fit(loader, max_epochs=EPOCHS, resume=True)


def in_run_batches(folder: Path) -> None:
    model, optimizer, loader = parts()
    hooks = [hl.saving_hook | hl.call_every(SAVE_EVERY, unit="step")]
    with hl.attach(hooks, model=model, optimizer=optimizer, checkpoint_dir=folder, resume=True) as run:
        for _ in run.epochs(EPOCHS):
            for inputs, targets in run.batches(loader):
                optimizer.zero_grad()
                run.loss(cross_entropy(model(inputs), targets)).backward()
                optimizer.step()


def in_lightning(folder: Path) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = model

        def training_step(self, batch: Any) -> Tensor:
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    model, optimizer, loader = parts()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=[saver], **quiet)
    trainer.fit(Module(), loader, ckpt_path=next(folder.glob("*.ckpt"), None))


def in_transformers(folder: Path) -> None:
    import transformers

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = parts()[0]

        def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
            return {"loss": cross_entropy(self.net(inputs), labels)}

    options = {"num_train_epochs": EPOCHS, "per_device_train_batch_size": BATCH_SIZE, "save_steps": SAVE_EVERY}
    arguments = transformers.TrainingArguments(folder, report_to="none", disable_tqdm=True, use_cpu=True, **options)
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in DATA]
    transformers.Trainer(Model(), arguments, None, data).train(resume_from_checkpoint=any(folder.iterdir()))


def in_accelerate(folder: Path) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(*parts())
    step = max((int(path.name) for path in folder.iterdir()), default=0)
    if step:
        accelerator.load_state(str(folder / str(step)))
    for _ in range(step // len(loader), EPOCHS):
        done = step % len(loader)
        for inputs, targets in accelerator.skip_first_batches(loader, done) if done else loader:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(inputs), targets))
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                accelerator.save_state(str(folder / str(step)))


LOOPS: dict[str, Callable[[Path], None]] = {
    "Trainer": in_trainer,
    "run.batches": in_run_batches,
    "lightning": in_lightning,
    "transformers": in_transformers,
    "accelerate": in_accelerate,
}


def seconds_of(train: Callable[[Path], None]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        train(Path(folder))
        return time.perf_counter() - start


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name, train in LOOPS.items():
        with contextlib.redirect_stdout(io.StringIO()):
            one_run = min(seconds_of(train) for _ in range(3))
            start = time.perf_counter()
            result = hl.check_resume(train)
            cost = (time.perf_counter() - start) / one_run
        release = hl.__version__ if train in (in_trainer, in_run_batches) else version(name)
        print(f"{name} {release}, in the time of {cost:.1f} runs:\n{result}\n", flush=True)


if __name__ == "__main__":
    main()
