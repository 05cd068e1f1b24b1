import collections
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import at_epoch, batches, mlp, recorder, same_weights, scripted, sgd, trainer

import hooklib as hl


def fit(*hooks, epochs=3, resume=False, **options):
    fitted = trainer(hl.saving_hook, *hooks, checkpoint_dir="run", **options)
    fitted.fit(batches(1), batches(1), max_epochs=epochs, resume=resume)
    return fitted


def listing():
    return sorted(os.listdir("run"))


def test_keep_last_counts_for_each_tag_and_spares_other_files():
    strangers = ["best-final.pt", "checkpoint-000000-epoch0-step0.pt", "notes.txt"]
    plant = at_epoch(1, lambda: [Path("run", name).write_text("mine") for name in strangers])
    hook, seen = recorder(hl.CheckpointSaving, hl.CheckpointSaved, read=lambda event: event.path.exists())
    fit(scripted([3, 2, 1, 5, 5]), hl.save("best") | hl.when(hl.improved()), plant, hook, epochs=5, keep_last=2)
    ours = [
        "best-000003-epoch2-step2.pt",
        "best-000005-epoch3-step3.pt",
        "checkpoint-000007-epoch4-step4.pt",
        "checkpoint-000008-epoch5-step5.pt",
    ]
    assert (listing(), seen) == (sorted(ours + strangers), [False, True] * 8)
    same_weights(hl.load_weights("run", tag="best"), hl.load_weights(Path("run", ours[1])))


def test_the_last_finite_weights_are_never_deleted():
    with pytest.warns(hl.HooklibWarning, match="train_loss is nan"):
        fit(at_epoch(3, lambda event: event.model[0].weight.data.fill_(torch.nan)), epochs=5, keep_last=1)
    assert [name.split("-")[2] for name in listing()] == ["epoch2", "epoch5"]


def test_keys_are_plain_when_the_model_is_compiled_whole_or_in_part():
    model = mlp()
    model[0] = torch.compile(model[0], backend="eager")
    fit(hl.EMA(), model=torch.compile(model, backend="eager"))
    assert list(hl.load_weights("run", averaged=True)) == list(mlp().state_dict())
    same_weights(fit(hl.EMA(), epochs=4, resume=True).model, trainer_after(4))


def trainer_after(epochs):
    (fitted := trainer()).fit(batches(1), max_epochs=epochs)
    return fitted.model


def flip_a_weight(data):
    weight = hl.load_weights("run")["0.weight"].numpy().tobytes()
    return data.replace(weight, bytes([weight[0] ^ 1]) + weight[1:])


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", flip_a_weight])
def test_a_damaged_checkpoint_is_passed_over_by_name(damage):
    fit()
    newest = Path("run", listing()[-1])
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.raises(hl.CheckpointError, match="damaged"):
        hl.load_weights(newest)
    with pytest.warns(hl.HooklibWarning, match=newest.name):
        same_weights(fit(epochs=4, resume=True).model, trainer_after(4))


def test_if_all_are_damaged_there_is_no_fresh_start():
    fit()
    for name in listing():
        Path("run", name).write_bytes(b"junk")
    with pytest.warns(hl.HooklibWarning), pytest.raises(hl.CheckpointError, match="All 3 checkpoints"):
        fit(resume=True)


def test_a_fresh_run_refuses_another_runs_folder():
    fit()
    with pytest.raises(hl.CheckpointError, match="resume=True"):
        fit()


@pytest.mark.parametrize("misfit", ["version", "shape", "keys", "optimizer", "scheduler"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(misfit):
    fit(hl.EarlyStopping())
    model, path = mlp(seed=5, norm=misfit == "keys"), Path("run", listing()[-1])
    if misfit == "version":
        torch.save(torch.load(path) | {"version": 99}, path)
    if misfit == "shape":
        model[4] = torch.nn.Linear(8, 5)
    optimizer = torch.optim.Adam(model.parameters()) if misfit == "optimizer" else sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if misfit == "scheduler" else None
    before, files = model[0].weight.clone(), listing()
    fitted = trainer(
        hook := hl.EarlyStopping(), model=model, optimizer=optimizer, scheduler=scheduler, checkpoint_dir="run"
    )
    with pytest.raises(hl.CheckpointError, match="Upgrade" if misfit == "version" else "does not fit"):
        fitted.fit(batches(), batches(), max_epochs=9, resume=True)
    assert (torch.equal(model[0].weight, before), fitted.history.rows, hook.monitor.history, listing()) == (
        True,
        [],
        [],
        files,
    )


def test_a_full_disk_leaves_the_earlier_checkpoint_good():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(hl.CheckpointError, match="File too large.*Earlier checkpoints are untouched"):
            fit(at_epoch(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))), keep_last=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits), signal.signal(signal.SIGXFSZ, handler)
    assert listing() == ["checkpoint-000001-epoch1-step1.pt"]
    same_weights(hl.load_weights("run"), trainer_after(1))


class Hoarder(hl.TrainerHook):
    def __call__(self, event):
        self.kept = np.float32(1) if event.epoch == 1 else collections.deque()

    def state_dict(self):
        return {"kept": self.kept}


def test_state_that_cannot_be_saved_names_its_hook():
    with pytest.raises(hl.CheckpointError, match="Hoarder.*kept holds a deque"):
        fit(Hoarder(), keep_last=1)
    assert torch.load(Path("run", *listing()), weights_only=True)["hooks"]["Hoarder"] == {"wrapped": {"kept": 1.0}}


def test_an_unwritable_folder_is_reported_before_training():
    Path("run").write_text("a file")
    with pytest.raises(hl.CheckpointError, match="Cannot write to"):
        fit(model=(model := mlp()))
    same_weights(model, mlp())


def test_two_live_runs_cannot_share_a_folder():
    with hl.attach([], checkpoint_dir="run"):
        with pytest.raises(hl.CheckpointError, match="Another live run"):
            fit(resume=True)
        script = "import hooklib; hooklib.attach([], checkpoint_dir='run', resume=True)"
        assert (
            "Another live run" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
        )
    hl.attach([], checkpoint_dir="run", resume=True).close()
