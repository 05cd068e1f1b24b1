"""Train a classifier on scikit-learn's handwritten digits, with piped hooks: `python -m hooklib.demo`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import hooklib as hl
from hooklib.core.errors import require


def digits(seed: int) -> list[DataLoader[Any]]:
    """Training, validation and test data: 60%, 20% and 20% of 1,797 images of 8 by 8 pixels."""
    pixels, labels = require("sklearn.datasets", "scikit-learn", "The demo").load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels))
    parts = torch.utils.data.random_split(data, [0.6, 0.2, 0.2], torch.Generator().manual_seed(seed))
    return [DataLoader(part, batch_size=64, shuffle=part is parts[0]) for part in parts]


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10)),
    )


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs.argmax(dim=1) == targets).float().mean()


def add_noise(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return inputs + 0.1 * torch.randn_like(inputs), targets


def train(epochs: int, seed: int, device: str, plot: Path | None) -> None:
    train_data, val_data, test_data = digits(seed)
    torch.manual_seed(seed)
    model = network()
    hooks = [
        hl.map_batch(add_noise) | hl.until(epoch=10),
        hl.ReduceLROnPlateau("val_loss", patience=3, factor=0.5) | hl.after(epoch=3),
        hl.EarlyStopping("val_loss", patience=8, restore_best=True),
        hl.stop("diverged") | hl.when(lambda event: event.metrics["val_loss"] > 10),
    ]
    trainer = hl.Trainer(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.01),
        nn.functional.cross_entropy,
        hooks=hooks,
        metrics={"accuracy": accuracy},
        scheduler=hl.Cosine(epochs) | hl.warmup(3),
        device=device,
        precision="auto",
    )
    print(f"Training on {trainer.device} with these hooks:", *map(repr, hooks), sep="\n  ", flush=True)
    history = trainer.fit(train_data, val_data, max_epochs=epochs)
    best = history.best("val_loss")
    print("Journal:", *([*map(str, history.decisions)] or ["no hook had to act"]), sep="\n  ")
    print(f"Restored epoch {best['epoch']}, with val_loss {best['val_loss']:.4f}")
    print(f"Test accuracy: {trainer.evaluate(test_data)['accuracy']:.2%}")
    if plot:
        figure = require("matplotlib.figure", "matplotlib", "--plot").Figure(figsize=(8, 4), layout="constrained")
        history.plot(ax=figure.subplots()).set_yscale("log")
        figure.savefig(plot, dpi=110)
        print(f"Saved the plot as {plot}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hooklib.demo", description=__doc__)
    parser.add_argument("--epochs", type=int, default=60, help="the most epochs to train (default: 60)")
    parser.add_argument("--seed", type=int, default=0, help="for the split and the weights (default: 0)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or mps; CUDA uses AMP (default: auto)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save the history's plot here, such as demo.png")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        train(**vars(arguments))
    except (ImportError, ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
