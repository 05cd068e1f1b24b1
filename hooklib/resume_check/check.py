"""The runs that `check_resume` makes."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hooklib.backend.randomness import preserved_randomness
from hooklib.core import checks
from hooklib.resume_check.recording import Breaker, Recorder, Swallowed, Update
from hooklib.resume_check.verdict import ResumeCheck, agreeing, judge

Train = Callable[[Path], object]
_FIRST_SEED = 20_001
_RESTART_SEED = 20_002
__tracebackhide__ = True


def check_resume(train: Train, *, breaks: int = 3) -> ResumeCheck:
    """Try whether a job resumes exactly. It works on any loop with a torch optimizer in this process.

    It runs the job twice unbroken. Then it breaks it by an exception, starts it again, and compares each update.
    The result is true if all were exact. It has `exact`, `update` and `cause`, and prints the usual remedy.

    Args:
        train: A function of a folder. It builds everything afresh, resumes from there if it can, and trains briefly.
        breaks: At how many points, spread over the run, to try that.

    >>> def train(folder):
    ...     model = torch.nn.Linear(2, 1)
    ...     optimizer = torch.optim.Adam(model.parameters())
    ...     trainer = hl.Trainer(model, optimizer, torch.nn.MSELoss(), hooks=[hl.saving_hook], checkpoint_dir=folder)
    ...     trainer.fit([(torch.ones(1, 2), torch.ones(1, 1))], max_epochs=8, resume=True)
    >>> check_resume(train)
    Exact. Resumed after updates 2, 5, 7 of 8, the run made each later update as if unbroken.
    """
    checks.function("check_resume's train", train)
    breaks = checks.whole_number("breaks", breaks, at_least=1)
    _refuse_several_ranks()
    with _new_folder() as folder:
        unbroken = _record(train, folder, _FIRST_SEED, "its first unbroken run")
    _refuse_several_ranks()
    points = _spread(breaks, len(unbroken))
    with _new_folder() as folder:
        second = _record(train, folder, _FIRST_SEED, "its second unbroken run")
    if (count := agreeing(unbroken, second)) < max(len(unbroken), len(second)):
        return ResumeCheck("nondeterministic", count + 1, len(unbroken))
    fresh = Recorder()
    with _new_folder() as folder, fresh.watching():
        _break(train, folder, _RESTART_SEED, 2)
    restarts = []
    for point in points:
        with _new_folder() as folder:
            if (count := _break(train, folder, _FIRST_SEED, point)) < point:
                return ResumeCheck("nondeterministic", count + 1, len(unbroken))
            seen = _record(train, folder, _RESTART_SEED, f"the restart after a break at update {point}")
        restarts.append(judge(unbroken, seen, point, fresh.updates))
    return ResumeCheck.of(restarts, len(unbroken))


def _spread(breaks: int, updates: int) -> list[int]:
    """The updates to break at. They are staggered, so that they cannot all be an epoch's first."""
    if not updates:
        raise ValueError(
            "check_resume saw no update. train must call step() of a torch optimizer in this process, "
            "when it is given an empty folder."
        )
    if updates <= breaks:
        raise ValueError(f"train makes {updates} updates, too few for breaks={breaks}. Let it make more than {breaks}.")
    stride = updates // (breaks + 1) + 1
    return [min(number * stride, updates - breaks + number) for number in range(1, breaks + 1)]


def _record(train: Train, folder: Path, seed: int, occasion: str) -> list[Update]:
    recorder = Recorder()
    try:
        with _seeded(seed), recorder.watching():
            train(folder)
    except Exception as error:
        error.add_note(f"check_resume: train raised this in {occasion}, having made {len(recorder.updates)} updates.")
        raise
    return recorder.updates


def _break(train: Train, folder: Path, seed: int, point: int) -> int:
    """Returns the number of the last update that was begun."""
    breaker = Breaker(point)
    is_swallowed = True
    try:
        with _seeded(seed), breaker.watching():
            train(folder)
    except Swallowed:
        pass
    except (Exception, SystemExit) as error:  # the loop may have turned the break into one of its own
        if not breaker.has_raised:
            error.add_note(f"check_resume: train raised this in the run that was to be broken at update {point}.")
            raise
        is_swallowed = False
    if breaker.has_raised and is_swallowed:
        raise ValueError(
            f"train swallowed the exception with which check_resume broke it at update {point}. "
            "Let exceptions from optimizer.step() leave train, or catch only those that you expect."
        )
    gc.collect()  # so that the broken run lets go of its files
    return breaker.updates


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    with preserved_randomness(accelerator, seed):
        if accelerator:
            torch.manual_seed(seed)
        yield


@contextmanager
def _new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="hooklib-check-") as folder:
        yield Path(folder)


def _refuse_several_ranks() -> None:
    dist = torch.distributed
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError("check_resume works on one rank. Run it in a process of its own, without torchrun.")
