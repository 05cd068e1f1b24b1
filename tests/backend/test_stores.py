"""Checkpoints in object storage, through s3fs and moto's server."""

import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import fsspec
import pytest
import s3
import torch
from kit import at_epoch, batches, loader, mlp, recorder, same_weights, scripted, sgd, trainer

import hooklib as hl
from hooklib.backend import stores
from hooklib.reporting import loggers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Nothing is left in it."""
    trainer().fit(batches(), max_epochs=1)  # so that torch has made its own temporary folders
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.glob("hooklib*")) == []


def fit(url, *hooks, epochs=6, resume=True, model=None, **options):
    job = trainer(hl.saving_hook, *hooks, model=model or mlp(dropout=0.2), checkpoint_dir=url, **options)
    job.fit(loader(shuffle=True), batches(1), max_epochs=epochs, resume=resume)
    return job


@pytest.mark.parametrize("in_background", [False, True])
def test_it_is_a_folder_like_any_other(bucket, in_background):
    def hooks():
        return [scripted([5, 1, 3, 2, 6, 7]), hl.SaveBest(k=2)]

    local = fit("run", *hooks(), keep_last=2)
    hook, paths = recorder(hl.CheckpointSaved, read=lambda event: event.path)
    fit(f"{bucket}/run", *hooks(), epochs=3, keep_last=2, save_in_background=in_background)
    stored = fit(f"{bucket}/run/", *(last := hooks()), hook, keep_last=2, save_in_background=in_background)
    same_weights(stored.model, local.model)
    assert s3.names(bucket) == sorted(path.name for path in Path("run").iterdir())
    same_weights(hl.load_weights(paths[-1]), local.model)
    for best in (hl.load_weights(f"{bucket}/run", tag="best"), hl.load_weights(str(last[1].kept[0][1]))):
        same_weights(best, hl.load_weights("run", tag="best"))


def test_a_resume_downloads_one_checkpoint(bucket, s3_server):
    def large():
        return torch.nn.Sequential(torch.nn.Linear(4, 2**17), torch.nn.Linear(2**17, 3))

    fit(bucket, hl.save("other"), epochs=3, model=large())
    size = s3.store().size(f"{bucket}/{s3.names(bucket)[-1]}")
    s3_server.reset()
    fit(bucket, hl.save("other"), epochs=4, model=large())
    sizes = [count for _, count in s3_server.downloads()]
    assert sum(count > size / 10 for count in sizes) == 1
    assert sum(sizes) < 1.2 * size


def test_training_asks_the_store_nothing_during_background_saves(bucket, monkeypatch):
    fit(bucket, epochs=2, keep_last=1)
    threads = []
    reach = fsspec.core.url_to_fs

    def watched(url):
        threads.append(threading.current_thread())
        return reach(url)

    start = (lambda: monkeypatch.setattr(fsspec.core, "url_to_fs", watched)) | hl.on(hl.EpochStarted)
    fit(bucket, start, keep_last=1, save_in_background=True)
    assert threads
    assert threading.main_thread() not in threads
    assert len(s3.names(bucket)) == 1


def test_a_bracket_is_no_pattern(bucket):
    fit(f"{bucket}/x1", epochs=2)
    before = s3.names(f"{bucket}/x1")
    fit(f"{bucket}/x[1]", epochs=3, keep_last=1)
    assert (s3.names(f"{bucket}/x1"), len(s3.names(f"{bucket}/x[1]"))) == (before, 1)


def test_a_damaged_one_is_passed_over_and_a_run_moves_between_disk_and_store(bucket):
    unbroken = fit("whole", hl.SaveBest())
    fit("run", hl.SaveBest(), epochs=2)
    fit(bucket, hl.SaveBest(), epochs=4, resume="run")
    newest = max(name for name in s3.names(bucket) if name.startswith("checkpoint"))
    s3.store().pipe_file(f"{bucket}/{newest}", s3.store().cat_file(f"{bucket}/{newest}")[:-100])
    with pytest.warns(hl.HooklibWarning, match=f"{newest} is damaged"):
        same_weights(fit("back", hl.SaveBest(), resume=bucket).model, unbroken.model)
    same_weights(hl.load_weights("back", tag="best"), hl.load_weights("whole", tag="best"))


def test_what_would_fail_is_refused_before_training(bucket, s3_server, monkeypatch):
    hook, steps = recorder(hl.OptimizerStepCompleted)
    with pytest.raises(hl.CheckpointError, match="bucket does not exist"):
        fit("s3://missing/run", hook)
    assert not s3.store().exists("missing")
    for method in ("PUT", "DELETE"):
        s3_server.set(forbidden=[method])
        with pytest.raises(hl.CheckpointError, match="Access Denied"):
            fit(bucket, hook)
        with pytest.raises(hl.CheckpointError, match="Access Denied"):
            fit("run", hook, hl.TensorBoardLogger(bucket))
    with pytest.raises(ImportError, match="gcsfs"):
        fit("gs://bucket/run", hook)
    with pytest.raises(ValueError, match="no driver for s4://"):
        fit("s4://bucket/run", hook)
    s3_server.reset()
    fit(f"{bucket}/taken", epochs=1)
    with pytest.raises(hl.CheckpointError, match="another run"):
        fit(f"{bucket}/taken", hook, resume=False)
    assert steps == []


@pytest.mark.parametrize("in_background", [False, True])
def test_a_store_that_goes_away_loses_nothing(bucket, s3_server, monkeypatch, in_background):
    monkeypatch.setattr(type(s3.store()), "retries", 1)
    unbroken = fit("run")
    outage = at_epoch(3, lambda: s3_server.set(cut=["PUT", "GET", "HEAD", "DELETE"]) and None, hl.EpochStarted)
    job = trainer(hl.saving_hook, outage, model=mlp(0.2), checkpoint_dir=bucket, save_in_background=in_background)
    train = loader(shuffle=True)
    with pytest.raises(hl.CheckpointError, match="Could not .*[Cc]onnect"):
        job.fit(train, batches(1), max_epochs=6)
    with pytest.raises(hl.CheckpointError, match="Could not"):
        hl.load_weights(bucket)
    s3_server.reset()
    assert s3.names(bucket)[0] == "checkpoint-000001-epoch1-step4.pt"
    job.fit(train, batches(1), max_epochs=6)
    same_weights(hl.load_weights(bucket), unbroken.model)


def test_a_resume_that_cannot_read_does_not_start_afresh(bucket, s3_server):
    fit(bucket, epochs=2)
    before = s3.names(bucket)
    s3_server.set(forbidden=["GET"])
    with pytest.raises(hl.CheckpointError, match="Access Denied"):
        fit(bucket)
    s3_server.reset()
    assert s3.names(bucket) == before


def test_two_live_runs_overwrite_and_delete_nothing_of_each_other(bucket):
    def in_another_thread():
        thread = threading.Thread(target=lambda: others.append(fit(bucket, epochs=1, model=mlp(seed=5))))
        thread.start()
        thread.join()

    others = []
    with pytest.raises(hl.CheckpointError, match="Another live run"):
        fit(bucket, at_epoch(1, in_another_thread, hl.EpochStarted))
    same_weights(hl.load_weights(bucket), others[0].model)


@pytest.mark.parametrize(
    "url", ["s3://key:hunter/2@bucket/run", "s3://bucket/run?secret=hunter/2", "https://hunter@a/b"]
)
@pytest.mark.parametrize(
    "use", [fit, lambda url: fit("run", resume=url), hl.load_weights, hl.TensorBoardLogger, hl.CSVLogger]
)
def test_credentials_are_never_repeated(use, url, s3_server):
    with pytest.raises(ValueError, match="URL") as caught:
        use(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_tensorboard_logs_arrive_whole(bucket, monkeypatch):
    monkeypatch.setattr(loggers, "_LARGEST_UPLOAD", 400)
    for epochs in (3, 6):
        job = fit(f"{bucket}/run", hl.TensorBoardLogger(f"{bucket}/logs"), epochs=epochs)
    s3.store().get(f"{bucket}/logs", "logs", recursive=True)
    assert len(s3.names(f"{bucket}/logs")) > 2
    assert hl.History.load("logs")["val_loss"] == pytest.approx(job.history["val_loss"])


def test_an_own_loop_saves_at_its_break(bucket):
    model = mlp()
    run = hl.attach([], model=model, optimizer=(optimizer := sgd(model)), checkpoint_dir=bucket)
    for inputs, _ in run.batches(batches(), steps=9):
        run.loss(model(inputs).sum()).backward()
        optimizer.step()
        break
    same_weights(hl.load_weights(bucket), model)


def test_a_killed_process_leaves_scratch_files_only_until_the_next(scratch):
    script = f"""if True:
        import os, tempfile
        from hooklib.backend import stores
        tempfile.tempdir = {str(scratch)!r}
        with stores.scratch_folder() as folder:
            (folder / "large").touch()
            os._exit(0)
    """
    with stores.scratch_folder() as live:
        subprocess.run([sys.executable, "-c", script], check=True)
        assert len(list(scratch.glob("*/large"))) == 1
        with stores.scratch_folder():
            assert (list(scratch.glob("*/large")), live.is_dir()) == ([], True)
