"""Healthy and damaged runs, with and without `Recover`: a batch-norm MLP on digits, and a character-level transformer.

All runs clip their gradients. The table has the final validation loss, as a mean over the seeds.
"""

from __future__ import annotations

import argparse
import inspect
import statistics
import textwrap
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import hooklib as hl

Batch = tuple[Tensor, Tensor]
Job = tuple[nn.Module, list[Batch], list[Batch]]
STEPS = 1000
LATE = 940


def digits() -> Job:
    images, labels = load_digits(return_X_y=True)
    inputs, targets = torch.tensor(images / 16).float(), torch.tensor(labels)
    val, train = torch.randperm(len(inputs)).tensor_split([400])
    model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    picks = train[torch.randint(len(train), (STEPS, 64))]
    return model, [(inputs[pick], targets[pick]) for pick in picks], [(inputs[val], targets[val])]


class CharacterModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(128, 32)
        self.places = nn.Parameter(torch.zeros(16, 32))
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
        self.head = nn.Linear(32, 128)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(16))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * self.head(self.block(self.characters(tokens) + self.places, self.mask)).transpose(1, 2)


def characters() -> Job:
    text = torch.tensor(list(inspect.getsource(textwrap).encode("ascii", "ignore")))

    def sample(size: int) -> Batch:
        tokens = text[torch.randint(len(text) - 17, (size, 1)) + torch.arange(17)]
        return tokens[:, :-1], tokens[:, 1:]

    return CharacterModel(), [sample(16) for _ in range(STEPS)], [sample(512)]


def during(first: int, last: int, hook: Any) -> Any:
    return hook | hl.when(lambda event: first <= event.identity.batch <= last)


def poison(event: hl.BatchPrepared) -> Any:
    """Batch norm hides a huge input from the loss. The transformer has none, so its buffer is hit directly."""
    if event.inputs.is_floating_point():
        return hl.map_batch(lambda inputs, targets: (inputs * 1e12, targets))(event)
    event.model.scale.mul_(1e3)
    return None


def shifted(inputs: Tensor, targets: Tensor) -> Batch:
    """A third of the labels are noise from then on."""
    return inputs, torch.where(torch.rand(targets.shape) < 1 / 3, torch.randint_like(targets, 10), targets)


WRONG_LABELS = hl.map_batch(lambda inputs, targets: (inputs, torch.randint_like(targets, 10)))
DAMAGE = {
    "healthy": [],
    "20 batches of wrong labels, early": [during(200, 219, WRONG_LABELS)],
    "20 batches of wrong labels, late": [during(LATE + 25, LATE + 44, WRONG_LABELS)],
    "a poisoned buffer": [during(LATE, LATE, poison | hl.on(hl.BatchPrepared))],
    "a lasting shift": [during(STEPS // 2, STEPS, hl.map_batch(shifted))],
}


def fit(build: Callable[[], Job], seed: int, hooks: list[Any]) -> tuple[hl.History, float]:
    torch.manual_seed(seed)
    model, train, val = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    trainer = hl.Trainer(model, optimizer, cross_entropy, hooks=hooks, clip_norm=1.0, progress=False, device="cpu")
    start = time.process_time()
    return trainer.fit(train, val, max_epochs=1), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", category=hl.HooklibWarning)
    for build in (digits, characters):
        print(f"\n{build.__name__:36} {'without':>9} {'Recover':>9} {'rollbacks':>10} {'stops':>6} {'time':>6}")
        for name, damage in DAMAGE.items():
            pairs = [(fit(build, seed, damage), fit(build, seed, [*damage, hl.Recover()])) for seed in seeds]
            without, healed = ([pair[side][0] for pair in pairs] for side in (0, 1))
            losses = [statistics.mean(history["val_loss"][0] for history in side) for side in (without, healed)]
            rollbacks = [
                sum(one.count for one in history.decisions if one.directive.rollback_tags) for history in healed
            ]
            stops = sum(history.stop_reason is not None for history in healed)
            cost = statistics.median(pair[1][1] / pair[0][1] for pair in pairs)
            print(f"{name:36} {losses[0]:9.3f} {losses[1]:9.3f} {rollbacks!s:>10} {stops:6} {cost:6.2f}", flush=True)


if __name__ == "__main__":
    main()
