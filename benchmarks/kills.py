"""Kill real training processes with SIGKILL, resume each in a new process, and compare with an unbroken run.

One kill in three strikes in the middle of a write, one in three at a seeded batch, and the rest at a seeded
time. The job shuffles and augments, and has dropout, batch norm, accumulation, fp16, EMA and plateau cuts,
with a frozen layer and its best checkpoints kept. The saves are in turn ordinary, in the background, and trained-only.
"""

from __future__ import annotations

import argparse
import io
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hooklib as hl

EPOCHS, BATCHES, SAVES = 4, 12, 12
WAYS_TO_SAVE = [{}, {"save_in_background": True}, {"save_frozen": False}]


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_write(number: int, share: float) -> None:
    """Let the write with this number get `share` of the way."""
    save, count = torch.save, itertools.count(1)

    def dying(state: Any, file: Any) -> None:
        if next(count) < number:
            return save(state, file)
        save(state, whole := io.BytesIO())
        file.write(whole.getvalue()[: int(share * whole.tell())])
        file.flush()
        return die()

    torch.save = dying


def train(folder: Path, way: dict[str, bool], kill: tuple[str, float] | None) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(8 * BATCHES, 16), torch.randint(4, (8 * BATCHES,)))
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4))
    model[0].requires_grad_(False)
    hooks = [
        hl.Mixup(),
        hl.EMA(0.9),
        hl.SaveBest(k=2),
        hl.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=0.1),
        hl.saving_hook | hl.call_every(2, unit="step"),
    ]
    match kill:
        case ("write", share):
            die_in_write(1 + int(share * SAVES), share * SAVES % 1)
        case ("batch", share):
            batch = int(share * EPOCHS * BATCHES)
            hooks.append(die | hl.on(hl.LossComputed) | hl.when(lambda e: e.identity.global_batch_step > batch))
        case ("time", seconds):
            hooks.append(threading.Timer(seconds, die).start | hl.on(hl.ModelReady))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    options = {"accumulate": 2, "precision": "fp16", "keep_last": 1, "progress": False, "device": "cpu"} | way
    trainer = hl.Trainer(model, optimizer, nn.functional.cross_entropy, hooks=hooks, checkpoint_dir=folder, **options)
    began = time.monotonic()
    trainer.fit(DataLoader(data, 8, shuffle=True), DataLoader(data, 32), max_epochs=EPOCHS, resume=True)
    seconds = time.monotonic() - began
    if kill:
        time.sleep(60)  # the timer is still to strike
    trainer.history.save(folder / "history.json")
    (folder / "seconds").write_text(str(seconds))


def in_a_process(folder: Path, way: dict[str, bool], kill: tuple[str, float] | None = None) -> int | None:
    process = multiprocessing.get_context("fork").Process(target=train, args=(folder, way, kill))
    process.start()
    process.join(120)
    return process.exitcode


def outcome(folder: Path) -> Any:
    weights = [hl.load_weights(folder, averaged=averaged).values() for averaged in (False, True)]
    weights += [hl.load_weights(folder, tag="best").values(), [torch.tensor(len(list(folder.glob("best*"))))]]
    return [[tensor.tolist() for tensor in tensors] for tensors in weights], hl.History.load(folder / "history.json")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, chance, exact, half_written = parser.parse_args().kills, random.Random(0), 0, 0
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "There is nothing to do")  # a timer may strike after the last save
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # its imports are slow, and the children inherit them
    with tempfile.TemporaryDirectory() as root:
        for number, way in enumerate(WAYS_TO_SAVE):
            in_a_process(Path(root, f"unbroken{number}"), way)
        for index, kind in zip(range(kills), itertools.cycle(["write", "batch", "time"])):
            number = index // 3 % len(WAYS_TO_SAVE)
            way, unbroken = WAYS_TO_SAVE[number], Path(root, f"unbroken{number}")
            scale = float((unbroken / "seconds").read_text()) if kind == "time" else 1
            killed = in_a_process(folder := Path(root, str(index)), way, (kind, chance.random() * scale))
            half_written += kind == "write" and any(folder.glob(".*.tmp"))
            if killed == -signal.SIGKILL and in_a_process(folder, way) == 0 and outcome(folder) == outcome(unbroken):
                exact += 1
            else:
                print(f"kill {index} ({kind}) did not resume exactly")
    print(f"{exact} of {kills} resumed exactly; at least {half_written} of the kills left a half-written file")
    return int(exact != kills)


if __name__ == "__main__":
    sys.exit(main())
