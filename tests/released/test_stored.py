"""What each release wrote still opens, and does what it did there."""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import hosts
import pytest
import samples
import samples_0_2
import torch

import hooklib as hl

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = ("0.1.0", "0.2.0", "0.3.0")
BEHAVIOUR = {release: json.loads((FIXTURES / release / "behaviour.json").read_text()) for release in RELEASES}
PICKLES = {}
for release in RELEASES:
    with zipfile.ZipFile(FIXTURES / release / "pickles.zip") as archive:
        PICKLES |= {(release, name): archive.read(name) for name in archive.namelist()}
COPIES = {"as it is": lambda sample: sample, "stored again": lambda sample: pickle.loads(pickle.dumps(sample))}
HOSTS = {
    "in_lightning": lambda folder: torch.load(folder / "own.ckpt")["callbacks"]["HooksCallback"],
    "in_transformers": lambda folder: torch.load(folder / "checkpoint-6/optimizer.pt")["param_groups"][0]["hooklib"],
    "in_ignite": lambda folder: torch.load(next(folder.glob("checkpoint*.pt")))["trainer"]["hooklib"],
}
# 0.1.0 left out the pipes of a chain's members.
CORRECTED = {
    "hooks/order": {
        "/repr": "chain(tick, note | priority(2) | priority({EpochStarted: -0.5}) | runs_after('tick'))",
    },
    "hooks/catch": {"/repr": "chain(fail | catch(OSError, KeyError), fail | catch()) | rank_zero_only()"},
    "hooks/final call": {"/repr": "chain(note | call_every(9), stop('enough') | after(epoch=2))"},
    "hooks/around": {"/repr": "chain(around('run', bracket), around('epoch', bracket) | call_every(2))"},
    "hooks/freezing": {"/repr": "chain(freeze('0.*', '4.bias'), unfreeze('0') | after(epoch=2) | once())"},
    "hooks/Distill": {  # it now watches how the student is called
        "/listing": "ModelReady       Distill\naround('batch')  Distill\n"
        "LossComputed     Distill(Sequential(...), 3.0, 0.25)"
    },
    "counting/chain": {"/0": "chain(stop('a') | call_every(2), stop('b') | call_every(3)) | Counted"},
}

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning",
    "ignore::FutureWarning",
    "error::hooklib.HooklibWarning",
    "ignore:fail raised OSError",
    "ignore:LivePlot draws only in a notebook",
)


def behaviour(kind, sample, folder):
    """Without the keys that states have gained since."""
    return without_later_keys(samples.behaviour(kind, sample, folder))


def without_later_keys(seen):
    return {key: value for key, value in seen.items() if not re.search(r"/(direction|when/places|when/unit)", key)}


def as_in_the_release(release, name):
    """Exactly, but for the rounding of another processor."""
    seen = without_later_keys(BEHAVIOUR[release][name]) | (CORRECTED.get(name, {}) if release == "0.1.0" else {})
    if name in ("hooks/SWA", "hooks/TensorBoardLogger"):  # they listen to more: for eval modes, and to try a store
        seen = seen | {"/listing": mock.ANY}
    return seen | {key: pytest.approx(value, rel=1e-3, abs=1e-4) for key, value in seen.items() if type(value) is float}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize(("release", "name"), PICKLES)
def test_a_pickle_opens_and_behaves_as_it_did(release, name, way):
    sample = COPIES[way](pickle.loads(PICKLES[release, name]))
    assert behaviour(name.partition("/")[0], sample, "run") == as_in_the_release(release, name)


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_pickled_class_or_function_is_todays(release):
    stored = pickle.loads((FIXTURES / release / "public-names.pickle").read_bytes())
    assert stored.items() <= samples_0_2.public_names().items()


@pytest.mark.parametrize("build", samples.KINDS, ids=lambda build: build.__name__)
def test_the_same_source_builds_what_behaves_as_it_did(build):
    for number, (name, sample) in enumerate(build().items()):
        seen = behaviour(build.__name__, copy.deepcopy(sample), f"run{number}")
        assert seen == as_in_the_release("0.1.0", f"{build.__name__}/{name}"), name


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "name", ["transformers_and_conditions/one", "hooks/saving_hook", "values/History", "values/Mean"]
)
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(name, release):
    data = PICKLES[release, name]
    script = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)))"
    result = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=True)
    assert result.stdout.decode().strip("\n") == repr(pickle.loads(data))


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_checkpoint_from_the_top_of_a_pass_resumes(release):
    resumed = samples_0_2.own_loop("steps", "run", resume=FIXTURES / release / "top-of-a-pass.pt")
    assert resumed == as_in_the_release(release, "top-of-a-pass")


@pytest.mark.parametrize("release", RELEASES)
def test_a_mid_epoch_checkpoint_with_every_stateful_hook_resumes(release):
    fitted, fit = samples.with_every_stateful_hook("run")
    history = fit(resume=FIXTURES / release / "mid-epoch.pt")
    assert samples.flat(samples.outcome_of(history, fitted.model)) == as_in_the_release(release, "mid-epoch")
    assert hl.History.load("run/logs/rows.csv").rows == history.rows


ONLY_IN_OUR_OWN = [
    "outside",
    "state",
    "built_frozen",
    *("state_identities", "resumable", "autosave", "lineage", "/loop/feed/before_latest"),
    *("/hooks/EMA/wrapped/average/1.running_mean", "/hooks/EMA/wrapped/average/1.running_var"),
    *("/loop/feed/failed", "/loop/feed/strayed"),
    *("/hooks/mean/wrapped/added_at/0", "/hooks/mean/wrapped/added_at/1", "/hooks/mean/wrapped/before"),
]


def without_options(checkpoint):
    """Their names are torch's."""
    return [key for key in samples.keys_of(checkpoint) if not re.match("/rates//(options|start/bounds)|/?live_w", key)]


def in_version_3(keys):
    orders = ["/orders/best_saves", "/orders/snapshots", "/orders/rollback"]
    rates = ["per_step", "loop_writes", "groups/0/built", "groups/0/written"]
    return sorted(
        {
            *keys,
            "averaged",
            "validated",
            "scored",
            "measured",
            "frozen",
            "best_saves",
            "snapshots",
            "phases",
            "/history/summary",
            *orders,
            "/position/passes",
            *(f"/rates//{key}" for key in rates),
        }
    )


def test_a_checkpoint_is_written_with_the_keys_of_version_3():
    samples.with_every_stateful_hook("run")[1]()
    written = torch.load(next(Path("run").glob("mid-*")))
    keys = samples.keys_of(torch.load(FIXTURES / "0.1.0" / "mid-epoch.pt"))
    keys = [key for key in keys if not re.match(r"/hooks/.*/0\.bias", key)]  # which is frozen
    assert without_options(written) == in_version_3([*keys, *ONLY_IN_OUR_OWN])


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", HOSTS)
def test_the_hooks_state_in_a_hosts_checkpoint_resumes(name, release):
    shutil.copytree(FIXTURES / release / name, "run")
    resumed = samples.host_job("run", 9, resume=True)
    unbroken = samples.host_job("unbroken", 9)
    history = getattr(hosts, name)(resumed)
    expected = getattr(hosts, name)(unbroken)
    assert history.decisions == expected.decisions
    assert history["val_loss"] == samples.VALUES[:8]
    assert history["lr"] == pytest.approx(expected["lr"])
    assert resumed.model.w.item() == pytest.approx(unbroken.model.w.item())


@pytest.mark.parametrize("name", HOSTS)
def test_a_hosts_checkpoint_is_written_with_the_keys_of_version_3(name):
    getattr(hosts, name)(samples.host_job("run", 3))
    assert without_options(HOSTS[name](Path("run"))) == in_version_3(
        samples.keys_of(HOSTS[name](FIXTURES / "0.1.0" / name))
    )


@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("in_lightning/own.ckpt", "slope.w"),
        ("in_transformers/checkpoint-6", "slope.w"),
        ("in_ignite/checkpoint_6.pt", "w"),
    ],
)
@pytest.mark.parametrize("release", RELEASES)
def test_the_average_in_a_hosts_checkpoint_opens(path, key, release):
    job = samples.host_job("run", 3)
    hosts.in_trainer(job)
    expected = job.hooks[0].averaged_model().w.item()
    assert hl.load_weights(FIXTURES / release / path, averaged=True)[key].item() == pytest.approx(expected)
