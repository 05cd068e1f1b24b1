"""What is on disk and in the model once a loop has been left, and what a run may delete or resume from."""

import collections
import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import Slope, batches, mlp, same_weights, sgd, trainer

import hooklib as hl


class Job:
    """Each update takes 1 from the weight."""

    def __init__(self, *hooks, **options):
        self.model = Slope()
        self.optimizer = sgd(self.model, 1.0)
        self.run = hl.attach(list(hooks), model=self.model, optimizer=self.optimizer, checkpoint_dir="run", **options)

    def update(self):
        self.optimizer.zero_grad()
        self.model(torch.ones(1)).backward()
        self.optimizer.step()

    def epoch(self, value=1.0):
        for _ in range(3):
            self.update()
        self.run.report(val_loss=value)

    @property
    def weight(self):
        return self.model.w.item()


def saved():
    """The step of each checkpoint, and whether a resume can go on from it."""
    checkpoints = map(torch.load, Path("run").glob("*.pt"))
    return sorted((checkpoint["position"]["step"], checkpoint["resumable"]) for checkpoint in checkpoints)


@pytest.mark.parametrize("is_in_with", [True, False])
def test_a_break_saves_the_last_weights_and_restores_the_best(is_in_with):
    job = Job(hl.KeepBest())
    with job.run if is_in_with else contextlib.nullcontext():
        for epoch in job.run.epochs(9):
            job.epoch(value=epoch)
            if epoch == 2:
                break
    assert job.weight == -3
    assert saved() == [(6, is_in_with)]
    assert torch.load(next(Path("run").glob("*.pt")))["model"]["w"] == -6


def test_an_exception_neither_saves_nor_restores():
    job = Job(hl.KeepBest())
    with contextlib.suppress(MemoryError), job.run:
        for epoch in job.run.epochs(9):
            job.epoch(value=epoch)
            if epoch == 2:
                raise MemoryError
    assert (job.weight, saved()) == (-6, [])


def test_a_signal_that_comes_before_a_break_still_ends_the_process():
    job = Job()

    def train():
        for _ in job.run.epochs(9):
            job.epoch()
            signal.raise_signal(signal.SIGTERM)
            break
        time.sleep(5)

    with pytest.raises(SystemExit):
        train()
    assert [step for step, _ in saved()] == [3]


def test_a_script_that_ends_in_the_middle_of_the_batches_exits():
    script = """
import hooklib as hl, torch
data = torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True)
batches = hl.attach([], checkpoint_dir="run").batches(data, steps=9)
print(next(batches).item())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout == b"0\n"


def test_a_save_inside_a_plain_epoch_is_marked_and_a_resume_goes_back_before_it():
    job = Job(hl.saving_hook | hl.call_every(2, unit="step"), keep_last=1)

    def train():
        for epoch in job.run.epochs(2):
            job.update()
            if epoch == 2:
                raise MemoryError
            job.update()
            job.update()

    with pytest.warns(hl.HooklibWarning, match=r"run\.batches"), contextlib.suppress(MemoryError), job.run:
        train()
    assert saved() == [(3, True), (4, False)]
    with (resumed := Job(hl.saving_hook | hl.call_every(2, unit="step"), resume=True)).run:
        assert resumed.weight == -3


def test_a_run_with_a_folder_saves_by_itself_and_keeps_one_such_file():
    for autosave, expected in [(None, []), (600.0, []), (0.0, [(5, True)])]:
        job = Job(autosave=autosave)
        with contextlib.suppress(MemoryError), job.run:
            for step in job.run.steps(9):
                if step == 6:
                    raise MemoryError
                job.update()
        assert saved() == expected


def test_an_autosave_does_not_change_what_recover_does():
    def fit(folder, autosave):
        data = batches(12)
        data[4] = (data[4][0] * torch.nan, data[4][1])
        fitted = trainer(hl.Recover(every=4, snapshot_every=4), checkpoint_dir=folder, autosave=autosave)
        return fitted.fit(data, max_epochs=1), fitted.model

    (history, model), (expected, expected_model) = fit("often", 0.0), fit("never", None)
    assert history.decisions == expected.decisions != []
    same_weights(model, expected_model)


def test_a_stale_trainer_deletes_no_checkpoint_of_a_later_run():
    def build():
        return trainer(hl.saving_hook, checkpoint_dir="run", keep_last=1)

    stale = build()
    stale.fit(batches(), max_epochs=1)
    build().fit(batches(), max_epochs=5, resume=True)
    stale.fit(batches(), max_epochs=2)
    assert saved() == [(8, True), (20, True)]


def test_a_checkpoint_with_weights_that_are_not_finite_is_passed_over():
    job = Job(hl.saving_hook)
    for epoch in job.run.epochs(2):
        job.epoch()
        if epoch == 2:
            job.model.w.data.fill_(torch.nan)
    with pytest.warns(hl.HooklibWarning, match="not finite"):
        resumed = Job(hl.saving_hook, resume=True)
    with resumed.run:
        assert resumed.weight == -3


def test_state_comes_back_in_place_at_every_depth():
    def state():
        return {
            "deep": {"sums": torch.zeros(2), "visits": np.zeros(2), "recent": collections.deque(maxlen=2), "ids": set()}
        }

    def count(event):
        deep["sums"] += 1
        deep["visits"] += 2
        deep["recent"].append(np.float32(event.step))
        deep["ids"].add(event.step)

    first, second = state(), state()
    deep = first["deep"]
    trainer(count | hl.on(hl.BatchCompleted), checkpoint_dir="run", state=first).fit(batches(), max_epochs=1)
    held = dict(second["deep"])
    resumed = trainer(count | hl.on(hl.BatchCompleted), checkpoint_dir="run", state=second)
    with pytest.warns(hl.HooklibWarning, match="nothing to do"):
        resumed.fit(batches(), max_epochs=1, resume=True)
    assert repr(held) == repr(deep)


def test_a_scheduler_that_would_not_be_saved_is_refused_before_training():
    model = mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises((ValueError, hl.CheckpointError), match=type(scheduler).__name__):
        trainer(model=model, optimizer=optimizer, checkpoint_dir="run").fit(batches(), max_epochs=1)
    same_weights(model, mlp())


@pytest.mark.parametrize(
    "use",
    [
        lambda url: trainer(checkpoint_dir=Path(url)),
        lambda url: hl.attach([], checkpoint_dir=Path(url)),
        lambda url: hl.CSVLogger(url),
        lambda url: hl.History().save(url),
        lambda url: hl.load_weights(Path(url)),
        hl.History.load,
    ],
)
def test_a_url_never_becomes_a_local_folder(use):
    with pytest.raises(ValueError, match="URL"):
        use("s3://bucket/run.csv")
    assert list(Path().iterdir()) == []
