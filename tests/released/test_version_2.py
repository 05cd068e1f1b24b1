"""Checkpoint format 2, with all that it added. `PYTHONPATH=tests python tests/released/test_version_2.py` wrote it."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from kit import batches, mlp, same_weights, sgd, trainer

import hooklib as hl

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v2-trained-only.pt"


def fit(folder, **options):
    model = mlp(norm=True)
    with torch.no_grad():
        for parameter in model[0].requires_grad_(False).parameters():  # which must be the same on every machine
            parameter.copy_(torch.arange(parameter.numel()).remainder(7).sub(3).div(8).view_as(parameter))
    hooks = [
        hl.EMA(0.9),
        hl.SaveBest(k=2),
        hl.Recover(),
        hl.GradNorm(),
        hl.snapshot("early") | hl.once(),
        hl.rollback("early") | hl.after(epoch=3) | hl.once(),
        hl.scale_lr(0.5) | hl.when(hl.behind([{"val_loss": [9, 9, 9, 0, 9]}], min_runs=1)),
        hl.save("mid") | hl.call_every(1010, unit="step"),
    ]
    fitted = trainer(*hooks, model=model, optimizer=sgd(model, 0.001), checkpoint_dir=folder, save_frozen=False)
    return model, fitted.fit(100 * batches(), batches(), max_epochs=5, report_every=1, **options)


def test_it_resumes_to_the_unbroken_run():
    model, history = fit("run", resume=FIXTURE)
    unbroken_model, unbroken = fit("unbroken")
    same_weights(model, unbroken_model, rtol=1e-3, atol=1e-4)
    assert history["train_loss"] == pytest.approx(unbroken["train_loss"], rel=1e-3)
    assert history["lr"][-1] == 0.0005
    assert [decision.hook for decision in history.decisions] == [decision.hook for decision in unbroken.decisions]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        fit("run")
        shutil.copy(next(Path("run").glob("mid-*")), FIXTURE)
