"""Checkpoint format 3, from `run.batches`. `PYTHONPATH=tests python tests/released/test_version_3.py` wrote it."""

import collections
import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from kit import loader, mlp, same_weights, sgd
from torch.nn.functional import cross_entropy

import hooklib as hl

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v3.pt"


def train(folder, resume=False):
    """Its gradients wait across the end of the first epoch."""
    model = mlp(dropout=0.2, norm=True)
    optimizer = sgd(model, 0.05, momentum=0.9)
    totals = {"passes": 0, "recent": collections.deque(maxlen=2), "visits": np.zeros(5)}
    state = {"totals": totals}
    hooks = [hl.EMA(0.9), hl.KeepBest(), hl.save("mid") | hl.call_every(4, unit="step") | hl.once()]
    data = loader(40, shuffle=True)
    with hl.attach(hooks, model=model, optimizer=optimizer, state=state, checkpoint_dir=folder, resume=resume) as run:
        run.baseline(val_loss=9.0)
        for epoch in run.epochs(3):
            for inputs, targets in run.batches(data):
                run.loss(cross_entropy(model(inputs), targets)).backward()
                totals["passes"] += 1
                totals["recent"].append(run.batch)
                totals["visits"][run.batch - 1] += 1
                if totals["passes"] % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            run.report(val_loss=1 / epoch)
    return model, run.history, repr(state)


def test_it_resumes_to_the_unbroken_run():
    model, history, state = train("run", resume=FIXTURE)
    unbroken_model, unbroken, unbroken_state = train("unbroken")
    same_weights(model, unbroken_model, rtol=1e-3, atol=1e-4)
    assert history["train_loss"] == pytest.approx(unbroken["train_loss"], rel=1e-3)
    assert state == unbroken_state


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        train("run")
        shutil.copy(next(Path("run").glob("mid-*")), FIXTURE)
