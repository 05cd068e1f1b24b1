import collections
import errno
import multiprocessing
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from kit import at_batch, at_epoch, batches, loader, mlp, sgd, trainer

import hooklib as hl

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def names(folder="run"):
    return sorted(path.name for path in Path(folder).glob("*.pt"))


def signal_the_job(number):
    def send():
        for pid in [os.getpid(), *(child.pid for child in multiprocessing.active_children())]:
            os.kill(pid, number)
        time.sleep(0.2)

    return send


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_that_reaches_the_workers_too_saves_and_resumes_exactly(number, raised):
    def fit(folder, *hooks):
        fitted = trainer(*hooks, accumulate=8, checkpoint_dir=folder)
        return fitted.fit(loader(64, 2, shuffle=True, num_workers=1), max_epochs=1, resume=True)

    with pytest.raises(raised) as caught:
        fit("run", at_batch(9, signal_the_job(number)))
    assert raised is KeyboardInterrupt or caught.value.code == 143
    assert names() == ["checkpoint-000001-epoch1-step2.pt"]
    assert fit("run") == fit("unbroken")


def test_workers_that_die_of_the_signal_still_leave_a_checkpoint_of_the_last_update():
    class Hidden:
        def __iter__(self):
            return iter(loader(64, 2, num_workers=1))

    def fit(*hooks):
        return trainer(*hooks, accumulate=8, checkpoint_dir="run").fit(Hidden(), max_epochs=1, resume=True)

    with pytest.raises(SystemExit, match="143"):
        fit(at_batch(9, signal_the_job(signal.SIGTERM)))
    assert names() == ["checkpoint-000001-epoch1-step1.pt"]
    with pytest.warns(hl.HooklibWarning, match="not exact"):
        assert fit() == trainer(accumulate=8).fit(Hidden(), max_epochs=1)


@pytest.mark.filterwarnings("ignore:train_loss is nan")
def test_a_mask_of_minus_infinity_does_not_cost_the_last_healthy_checkpoint():
    model = mlp()
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    diverge = at_batch(9, hl.map_loss(lambda loss, event: loss * torch.nan), hl.LossComputed)
    trainer(hl.saving_hook, diverge, model=model, checkpoint_dir="run", keep_last=1).fit(batches(), max_epochs=5)
    assert names() == ["checkpoint-000002-epoch2-step8.pt", "checkpoint-000005-epoch5-step20.pt"]


class Recent(hl.TrainerHook):
    def __init__(self, state=lambda: collections.deque()):
        self.state = state

    def __call__(self, event):
        pass

    def state_dict(self):
        return {"recent": self.state()}


def test_state_that_cannot_be_saved_is_found_before_the_first_update():
    fitted = trainer(Recent(), checkpoint_dir="run")
    with pytest.raises(hl.CheckpointError, match="Recent.*deque"):
        fitted.fit(batches(), max_epochs=9)
    assert torch.equal(fitted.model[0].weight, mlp()[0].weight)
    with pytest.raises(hl.CheckpointError, match="Recent.*deque"):
        hl.attach([Recent()], checkpoint_dir="other")


def test_a_state_dict_that_raises_at_the_start_is_tried_at_the_first_save():
    fitted = trainer(Recent(lambda: fitted.history.rows[-1]["step"]), checkpoint_dir="run")
    fitted.fit(batches(), max_epochs=1)
    assert torch.load(f"run/{names()[0]}")["hooks"]["Recent"]["wrapped"] == {"recent": 4}


def test_a_save_that_failed_is_written_by_the_next_fit():
    fitted = trainer(at_epoch(2, hl.save("best")), checkpoint_dir="run")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
    try:
        with pytest.raises(hl.CheckpointError):
            fitted.fit(batches(), max_epochs=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert len(fitted.fit(batches(), max_epochs=3).decisions) == 1
    assert names() == ["best-000001-epoch2-step8.pt", "checkpoint-000002-epoch3-step12.pt"]


def test_the_lock_holds_through_a_backup_of_the_folder():
    with hl.attach([], checkpoint_dir="run"):
        shutil.copytree("run", "backup")
        script = "import hooklib; hooklib.attach([], checkpoint_dir='run')"
        assert b"Another live run" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr


def test_a_folder_that_is_deleted_in_mid_run_is_made_again():
    with pytest.warns(hl.HooklibWarning, match="deleted or moved"):
        trainer(at_epoch(1, lambda: shutil.rmtree("run")), checkpoint_dir="run").fit(batches(), max_epochs=2)
    assert names() == ["checkpoint-000001-epoch2-step8.pt"]


def test_a_folder_that_cannot_be_synced(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    hl.attach([], model=(model := mlp()), checkpoint_dir="run").close()
    assert torch.equal(hl.load_weights("run")["0.bias"], model[0].bias)


def test_float8_buffers_are_saved():
    model = mlp()
    model.register_buffer("packed", torch.ones(4).to(torch.float8_e4m3fn))
    hl.attach([], model=model, optimizer=sgd(model), checkpoint_dir="run").close()
    assert hl.load_weights("run")["packed"].float().tolist() == [1] * 4


@pytest.mark.parametrize("in_background", [False, True])
def test_a_folder_that_has_become_a_file_is_a_clear_error(in_background):
    def replace():
        shutil.rmtree("run")
        Path("run").touch()

    fitted = trainer(replace | hl.once(), hl.saving_hook, checkpoint_dir="run", save_in_background=in_background)
    with pytest.raises(hl.CheckpointError, match="checkpoint_dir"):
        fitted.fit(batches(), max_epochs=2)
