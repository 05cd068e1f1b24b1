"""What saves, and copies of a mostly frozen model, cost. Each figure is a ratio within this run."""

from __future__ import annotations

import gc
import multiprocessing
import re
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from paired import ratios
from torch import nn
from torch.nn.functional import cross_entropy

import hooklib as hl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import s3


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def large_job() -> tuple[nn.Module, torch.optim.Optimizer]:
    """300 MB of weights and AdamW state."""
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    return model, torch.optim.AdamW(model.parameters())


def stalls(folder: Path) -> None:
    """Each write has ended before the next is timed."""
    model, optimizer = large_job()
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    written = []
    hooks = [hl.saving_hook, written.append | hl.on(hl.CheckpointSaved)]
    run = hl.attach(hooks, model=model, optimizer=optimizer, checkpoint_dir=folder / "run", save_in_background=True)
    shares: dict[str, list[float]] = {"save_in_background": [], "torch.distributed.checkpoint.async_save": []}
    for index in range(9):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        bare = seconds(lambda state=state: torch.save(state, folder / "bare.pt"))
        shares["save_in_background"].append(seconds(lambda: run.report(loss=1.0)) / bare)
        while len(written) <= index:
            time.sleep(0.05)
            optimizer.zero_grad()
            optimizer.step()  # a point between updates
        start = time.perf_counter()
        future = dcp.async_save(state, checkpoint_id=folder / "dcp")
        shares["torch.distributed.checkpoint.async_save"].append((time.perf_counter() - start) / bare)
        future.result()
    run.close()
    for name, values in shares.items():
        report(f"stall of {name}, over torch.save", statistics.median(values[1:]))
    report("the same for the first save, which gets the buffers", shares["save_in_background"][0])


def stalls_in_a_store(folder: Path) -> None:
    """With the next update's share of the work, such as deleting. Each answer of the store takes 50 ms more."""

    def stall(place: Path | str) -> float:
        written: list[Any] = []
        hooks = [hl.saving_hook, written.append | hl.on(hl.CheckpointSaved)]
        options = {"checkpoint_dir": place, "save_in_background": True, "keep_last": 1}
        times = []
        with hl.attach(hooks, model=model, optimizer=optimizer, **options) as run:
            for _ in range(6):
                start = seconds(lambda: run.report(loss=1.0))
                while any(thread.name == "hooklib-save" for thread in threading.enumerate()):
                    time.sleep(0.05)
                times.append(start + seconds(optimizer.step))
        assert len(written) >= len(times)
        return statistics.median(times[1:])

    model, optimizer = large_job()
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with s3.serving() as server:
        server.set(delay=0.05)
        report(
            "stall of a background save to a store, over one to a disk",
            stall(server.new_bucket()) / stall(folder / "disk"),
        )


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12))).requires_grad_(False)
        self.adapter = nn.Linear(1024, 12)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.adapter(self.base(inputs))


def frozen_base(folder: Path) -> None:
    model = Adapted()
    data = [(torch.randn(4, 1024), torch.randint(12, (4,)))]

    def fit(hooks: list[Any], **options: Any) -> None:
        optimizer = torch.optim.AdamW(model.parameters())
        trainer = hl.Trainer(model, optimizer, cross_entropy, hooks=hooks, progress=False, device="cpu", **options)
        trainer.fit(data * 200, data, max_epochs=2)

    _, (share, _) = ratios({"without": lambda: fit([]), "with": lambda: fit([hl.EMA(), hl.KeepBest()])}, 15).values()
    report("a run with EMA and KeepBest over one without, 99.9% frozen", share)
    fit([hl.EMA(), hl.KeepBest()], checkpoint_dir=folder / "light", save_frozen=False)
    size = next((folder / "light").glob("*.pt")).stat().st_size
    adapter = 4 * sum(parameter.numel() for parameter in model.adapter.parameters())
    report(f"its checkpoint with save_frozen=False ({size // 1000} kB), over the adapter", size / adapter)


def long_history(folder: Path) -> None:
    run = hl.attach([hl.saving_hook], checkpoint_dir=folder / "long")
    rows = run.history.rows
    rows.extend({"epoch": 0, "step": step, "train_loss": 1 / (step + 1), "lr": 0.1} for step in range(100_000))
    rivals = {"torch.save": lambda: torch.save(rows, folder / "rows.pt"), "ours": lambda: run.report(loss=1.0)}
    report("a save at 100,000 rows, over torch.save of those rows", ratios(rivals, 7, time.perf_counter)["ours"][0])
    run.close()


def peak_bytes(epochs: int, options: dict[str, Any], resume: bool) -> int:
    """The most memory that this process has held, after training the large job."""
    torch.set_num_threads(1)
    model, optimizer = large_job()
    hooks = [hl.saving_hook] if options else []
    trainer = hl.Trainer(model, optimizer, cross_entropy, hooks=hooks, progress=False, device="cpu", **options)
    trainer.fit([(torch.ones(1, 1024), torch.tensor([0]))] * 2, max_epochs=epochs, resume=resume)
    return int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def memory(folder: Path) -> None:
    """Each peak is that of a new process. It needs Linux."""
    saving = {"checkpoint_dir": folder / "memory"}
    jobs = [(3, {}, False), (3, saving | {"save_in_background": True}, False), (4, saving, True)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, in_background, resumed = pool.starmap(peak_bytes, jobs, chunksize=1)
    size = next((folder / "memory").glob("*.pt")).stat().st_size
    report("memory that background saves add to training, in checkpoints", (in_background - plain) / size)
    report("memory that a resume adds to training, in checkpoints", (resumed - plain) / size)


def registering() -> None:
    def register(count: int) -> None:
        model = nn.Linear(1, 1)
        trainer = hl.Trainer(model, torch.optim.SGD(model.parameters()), cross_entropy, device="cpu")
        for _ in range(count):
            trainer.hooks.register((lambda event: None) | hl.call_every(2, unit="step"))

    gc.freeze()  # or a collection of all that torch has imported falls on the longer one
    times = ratios({"100": lambda: register(100), "1000": lambda: register(1000)}, 5)
    report("registering 1,000 hooks one at a time, over 100", times["1000"][0])


def report(what: str, ratio: float) -> None:
    print(f"{what:75} {ratio:6.2f}", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        for measure in (stalls, stalls_in_a_store, frozen_base, long_history, memory):
            measure(Path(folder))
    registering()


if __name__ == "__main__":
    main()
