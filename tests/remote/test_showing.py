"""`hooklib show` and `hooklib compare`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import Job, in_lightning, in_transformers
from kit import batches, scripted, trainer

import hooklib as hl
from hooklib.cli.main import main


@pytest.fixture
def hooklib(capsys, monkeypatch):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    monkeypatch.setenv("COLUMNS", "80")
    return run


def fit(folder, *hooks, values=(3, 1, 2), epochs=3):
    job = trainer(scripted(values), hl.ReduceLROnPlateau(factor=0.5), *hooks, checkpoint_dir=folder)
    return job.fit(batches(), batches(1), max_epochs=epochs, resume=True)


def test_every_source_tells_the_same(hooklib, bucket):
    fit("run", hl.Remote("watched"), hl.CSVLogger("log.csv"), hl.TensorBoardLogger("board")).save("history.json")
    fit(bucket)
    for source in ("run", next(Path("run").glob("*.pt")), "watched", "log.csv", "history.json", "board", bucket):
        shown = json.loads(hooklib("show", source, "--json"))
        assert (shown["live"], shown["epoch"], shown["step"], shown["metrics"]["val_loss"]) == (False, 3, 12, 2)
        assert shown["best"]["val_loss"] == {"value": 1, "epoch": 2, "step": 8}
    text = hooklib("show", "watched")
    for part in ("watched: finished, epoch 3, step 12, lr 0.05", "ReduceLROnPlateau  lr 0.1 -> 0.05", "-step12.pt"):
        assert part in text


@pytest.mark.parametrize("host", [in_lightning, in_transformers])
def test_a_hosts_checkpoints(hooklib, host):
    host(job := Job([], [3, 1, 2], 3))
    assert json.loads(hooklib("show", job.folder, "--json"))["best"]["val_loss"]["value"] == 1


def test_a_run_that_went_on_without_its_remote(hooklib):
    fit("run", hl.Remote("run"), epochs=2)
    fit("run")
    assert json.loads(hooklib("show", "run", "--json"))["step"] == 12


def test_logs_and_live_folders_need_no_torch_and_are_not_written_to():
    def files():
        return {path: path.stat().st_mtime_ns for path in [Path("run"), *Path("run").iterdir()]}

    fit("run", hl.CSVLogger("log.csv"))
    script = (
        "import sys; from hooklib.cli.main import main; assert not main(sys.argv[1:]) and 'torch' not in sys.modules"
    )
    with hl.attach([hl.Remote("run")]):
        before = files()
        for source in ("log.csv", "run"):
            subprocess.run([sys.executable, "-c", script, "show", source], check=True)
        assert files() == before


def test_users_text_stays_text_and_fits(hooklib):
    name = "val_loss/\x1b[31m" + " long" * 30
    history = hl.replay([hl.stop("\x07why " * 50) | hl.after(epoch=1)], {name: [1e-7, float("nan")], "odd": [1, 2]})
    history.summary["note"] = "a\nb"
    history.save(path := "r" * 100 + ".json")
    for text in (hooklib("show", path), hooklib("compare", path, "--metric", name)):
        assert max(map(len, text.splitlines())) <= 80
        assert text.replace("\n", "").isprintable()
    assert json.loads(hooklib("show", path, "--json"), parse_constant=pytest.fail)["metrics"] == {name: None, "odd": 2}


def test_compare_and_plots(hooklib):
    fit("a", hl.Remote("a"))
    fit("b", values=(5, 4, 0.5))
    assert hooklib("compare", "a", "b", "--plot", "both.png").split() == (
        "run best epoch step last  a 1 2 8 2  b 0.5 3 12 0.5".split()  # noqa: SIM905
    )
    hooklib("show", "a", "--plot", "a.png")
    assert Path("both.png").read_bytes()[:4] == Path("a.png").read_bytes()[:4] == b"\x89PNG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "missing"], "missing does not exist"),
        (["show", "."], "is a folder"),
        (["show", "bad.pt"], "is damaged"),
        (["show", "s3://a:secret@b/c"], "credentials"),
        (["lr", ".", "--scale", "-1"], "factor"),
        (["save", ".", "--tag", "../up"], "tag"),
        (["stop", "bad.pt"], "No run is live"),
    ],
)
def test_an_error_is_a_sentence(hooklib, arguments, message):
    Path("bad.pt").write_text("nonsense")
    text = " ".join(hooklib(*arguments, code=1).split())
    assert text.startswith("hooklib: ")
    assert message in text
    assert "secret" not in text
