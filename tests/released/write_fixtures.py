"""Write a release's fixtures, with that release's code and nothing of today's:

git archive RELEASE hooklib | tar -x -C FOLDER
KERAS_BACKEND=torch PYTHONPATH=FOLDER:tests:tests/adapters python tests/released/write_fixtures.py
"""

import contextlib
import json
import pickle
import shutil
import tempfile
import zipfile
from pathlib import Path

import hosts
import samples
import samples_0_2
import samples_0_3
import torch

import hooklib as hl

HOST_FILES = {
    "in_lightning": "own.ckpt",
    "in_transformers": "checkpoint-6",
    "in_ignite": "checkpoint*.pt",
}


def write_pickles(target):
    seen = {}
    with zipfile.ZipFile(target / "pickles.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for build in [*samples.KINDS, *samples_0_2.KINDS, *samples_0_3.KINDS]:
            for name, sample in build().items():
                key = f"{build.__name__}/{name}"
                data = pickle.dumps(sample)
                archive.writestr(key, data)
                seen[key] = samples.behaviour(build.__name__, pickle.loads(data), f"run{len(seen)}")
    return seen


def write_checkpoint(target):
    fitted, fit = samples.with_every_stateful_hook("whole")
    history = fit()
    shutil.copy(next(Path("whole").glob("mid-*")), target / "mid-epoch.pt")
    return {"mid-epoch": samples.flat(samples.outcome_of(history, fitted.model))}


def write_own_loops(target):
    (target / "public-names.pickle").write_bytes(pickle.dumps(samples_0_2.public_names()))
    samples_0_2.own_loop("steps", "steps", fails_at=4)
    shutil.copy(max(Path("steps").glob("best-*")), target / "top-of-a-pass.pt")
    return {"top-of-a-pass": samples_0_2.own_loop("steps", "unbroken steps")}


def write_hosts_checkpoints(target):
    for name, pattern in HOST_FILES.items():
        getattr(hosts, name)(samples.host_job(name, 3))
        (path,) = Path(name).glob(pattern)
        (target / name).mkdir()
        shutil.move(path, target / name)
    # These hold this machine's paths and random streams, and a resume does without them.
    for name in ("training_args.bin", "rng_state.pth"):
        (target / "in_transformers" / "checkpoint-6" / name).unlink()
    checkpoint = torch.load(target / "in_lightning" / "own.ckpt")
    checkpoint["callbacks"] = {"HooksCallback": checkpoint["callbacks"]["HooksCallback"]}
    torch.save(checkpoint, target / "in_lightning" / "own.ckpt")


if __name__ == "__main__":
    target = Path(__file__).resolve().parents[1] / "fixtures" / hl.__version__
    target.mkdir()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        seen = write_pickles(target) | write_checkpoint(target) | write_own_loops(target)
        write_hosts_checkpoints(target)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in seen.items()]
    (target / "behaviour.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
