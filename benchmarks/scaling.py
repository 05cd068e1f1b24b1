"""Ten times the steps, rows or hooks: the time should grow at most tenfold."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from overhead import BATCHES, fresh
from paired import ratios

import hooklib as hl


def train(steps: int, hooks: int) -> None:
    idle = [(lambda _: None) | hl.on(hl.OptimizerStepCompleted) for _ in range(hooks)]
    trainer = hl.Trainer(*fresh(), torch.nn.functional.cross_entropy, hooks=idle, progress=False, device="cpu")
    trainer.fit(BATCHES[:100] * (steps // 100), max_epochs=1)


def replayer(folder: str, rows: int) -> Callable[[], object]:
    lines = (f"{row + 1},{row * 10},{1 / (row + 1)},{1 + 1 / (row + 1)}\n" for row in range(rows))
    (path := Path(folder, f"{rows}.csv")).write_text("epoch,step,train_loss,val_loss\n" + "".join(lines))
    return lambda: hl.replay([hl.EarlyStopping(min_delta=0)], path)


def main() -> None:
    torch.set_num_threads(1)
    print("\nTime at ten times the size, as a multiple")
    for title, sizes in [("1,000 steps", [(1000, 10), (10_000, 10)]), ("100 hooks", [(200, 100), (200, 1000)])]:
        results = ratios({str(size): lambda size=size: train(*size) for size in sizes}, 3)
        print(f"  {title:42} {list(results.values())[1][0]:7.1f}", flush=True)
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for replay in (replayer(folder, rows) for rows in (100_000, 1_000_000)):
            start = time.process_time()
            replay()
            seconds.append(time.process_time() - start)
    title = "100,000 rows, loaded and replayed"
    print(f"  {title:42} {seconds[1] / seconds[0]:7.1f}  ({seconds[1]:.0f} s for a million)")


if __name__ == "__main__":
    main()
