"""Ten times the size should cost about ten times the time and memory. Input beyond a limit is refused at once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import torch
from overhead import BATCHES, fresh

import hooklib as hl

Job = Callable[[], object]
MEMORY_CAP = 2**30  # beyond what the process has after its imports
SECONDS_CAP = 30


def train(steps: int, hooks: int = 10) -> Job:
    idle = [(lambda _: None) | hl.on(hl.OptimizerStepCompleted) for _ in range(hooks)]
    trainer = hl.Trainer(*fresh(), torch.nn.functional.cross_entropy, hooks=idle, progress=False, device="cpu")
    return lambda: trainer.fit(BATCHES[:100] * (steps // 100), max_epochs=1)


def table(rows: int, columns: int) -> Path:
    path = Path(tempfile.mkdtemp(dir="."), "log.csv")
    header = ",".join(["epoch", "val_loss", *(f"m{column}" for column in range(columns))])
    lines = (",".join([str(row), *[f"{1 / row:.6g}"] * (columns + 1)]) for row in range(1, rows + 1))
    path.write_text("\n".join([header, *lines]))
    return path


def replay(rows: int, columns: int) -> Job:
    return functools.partial(hl.replay, [hl.EarlyStopping(min_delta=0, patience=rows)], table(rows, columns))


def cut(groups: int) -> Job:
    optimizer = torch.optim.SGD([{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(groups)], lr=0.1)
    run = hl.attach([hl.scale_lr(0.9)], optimizer=optimizer)
    return lambda: [run.report(loss=1.0) for _ in range(20)]


def grow_a_dict(steps: int) -> Job:
    model, optimizer = fresh()
    losses: dict[int, float] = {}
    folder = tempfile.mkdtemp(dir=".")
    run = hl.attach([], model=model, optimizer=optimizer, state={"losses": losses}, checkpoint_dir=folder)

    def loop() -> None:
        for step in run.steps(steps):
            optimizer.step()
            losses[step] = 0.5

    return loop


def smooth(rows: int) -> Job:
    hook = hl.EarlyStopping(patience=rows, filter_fn=hl.moving_average(0.999))
    return functools.partial(hl.replay, [hook], {"val_loss": [1 / row for row in range(1, rows + 1)]})


CASES: dict[str, tuple[int, Callable[[int], Job]]] = {
    "steps": (1000, train),
    "hooks": (100, lambda hooks: train(200, hooks)),
    "rows, loaded and replayed": (10_000, lambda rows: replay(rows, 2)),
    "columns, loaded and replayed": (500, lambda columns: replay(50, columns)),
    "groups in a cut": (200, cut),
    "entries of a growing dict in state=": (2000, grow_a_dict),
    "rows under moving_average(0.999)": (2000, smooth),
}


def cost(job: Callable[[], Job]) -> tuple[float, int]:
    """The least CPU time of three runs, and the peak of Python's memory in a fourth."""
    seconds = []
    for prepared in (job() for _ in range(3)):
        start = time.process_time()
        prepared()
        seconds.append(time.process_time() - start)
    prepared = job()
    tracemalloc.start()
    prepared()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def read(text: str) -> None:
    Path("log").write_text(text)
    hl.replay([], "log")


BEYOND: dict[str, Job] = {
    "a table of 6 million rows": lambda: read("loss\n" + "1\n" * 6_000_000),
    "a table of 25 million cells": lambda: read("a," * 49 + "b\n" + ("1," * 49 + "1\n") * 500_000),
    "JSON Lines nested 200,000 deep": lambda: read('{"loss": 1}\n' + '{"a":' * 200_000 + "1" + "}" * 200_000),
    "an endless generator as a log": lambda: hl.replay([], ({"loss": 1 / row} for row in itertools.count(1))),
    "conditions nested 100,000 deep": lambda: functools.reduce(operator.or_, [hl.below("loss", 1)] * 100_000),
    "lists nested 100,000 deep": lambda: hl.attach(functools.reduce(lambda inner, _: [inner], range(100_000), print)),
}


def refuse(title: str) -> None:
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    start = time.process_time()
    try:
        BEYOND[title]()
    except ValueError:
        print(f"  {title:42} {time.process_time() - start:7.2f} s")
    else:
        sys.exit(f"{title} was not refused")


def main() -> None:
    torch.set_num_threads(1)
    print("\nTime and memory at ten times the size, as multiples")
    for title, (size, build) in CASES.items():
        small, large = (cost(functools.partial(build, n)) for n in (size, 10 * size))
        print(f"  {f'{size:,} {title}':42} {large[0] / small[0]:7.1f} {large[1] / small[1]:7.1f}", flush=True)
    path = table(20_000, 10)
    _, peak = cost(lambda: functools.partial(hl.History.load, path))
    print(f"  Reading a CSV takes {peak / path.stat().st_size:.0f} times its size")
    print("\nRefusals, under a cap of 1 GiB", flush=True)
    for title in BEYOND:
        subprocess.run([sys.executable, SCRIPT, title], check=True, timeout=SECONDS_CAP)


if __name__ == "__main__":
    SCRIPT = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        refuse(sys.argv[1]) if sys.argv[1:] else main()
