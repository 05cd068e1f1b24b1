import csv
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import s3
from kit import at_batch, batches, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

import hooklib as hl


def scalars(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(folder).Reload().Scalars(tag)]


def test_loggers_take_metrics_that_appear_late_and_names_stay_text():
    calls = []
    with hl.attach(
        [hl.CSVLogger("logs/a.csv"), hl.TensorBoardLogger("tb"), hl.log_to(lambda row, step: calls.append((step, row)))]
    ) as run:
        run.report(loss=1.0)
        run.report({"=cmd(),\n": 3.0}, loss=0.5)
        run.report(loss=0.25)
    with open("logs/a.csv", newline="") as file:
        assert list(csv.reader(file)) == [
            ["epoch", "step", "loss", "'=cmd(),\n"],
            ["1", "0", "1.0", ""],
            ["2", "0", "0.5", "3.0"],
            ["3", "0", "0.25", ""],
        ]
    assert scalars("tb", "loss") == [(1, 1), (2, 0.5), (3, 0.25)]
    assert calls[2] == (3, {"epoch": 3, "loss": 0.25})


@pytest.mark.parametrize("in_a_store", [False, True])
def test_a_resume_in_the_same_second_is_read_last(in_a_store, request, monkeypatch):
    folder = f"{request.getfixturevalue('bucket')}/tb" if in_a_store else "tb"
    seconds = [time.time()]
    clock = SimpleNamespace(time=lambda: sum(seconds), sleep=seconds.append)
    monkeypatch.setattr(event_file_writer, "time", clock)
    monkeypatch.setattr("hooklib.reporting.loggers.time", clock)
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(9))
    for epochs in (2, 4):
        job = trainer(hl.TensorBoardLogger(folder), checkpoint_dir="run")
        job.fit(batches(2), batches(1), max_epochs=epochs, resume=True)
    if in_a_store:
        s3.store().get(folder, "tb", recursive=True)
    assert [step for step, _ in scalars("tb", "val_loss")] == [2, 4, 6, 8]


def test_a_resume_neither_repeats_nor_loses_a_row():
    def fit(*hooks):
        loggers = hl.CSVLogger("log.csv"), hl.TensorBoardLogger("tb"), hl.saving_hook | hl.call_every(2)
        return trainer(*loggers, *hooks, checkpoint_dir="run").fit(batches(2), batches(1), max_epochs=5, resume=True)

    with pytest.raises(ZeroDivisionError):
        fit(at_batch(7, lambda: 1 / 0))
    assert hl.History.load("log.csv")["epoch"] == [1, 2, 3]
    history = fit()
    assert hl.History.load("log.csv").rows == history.rows
    assert scalars("tb", "val_loss") == [(row["step"], pytest.approx(row["val_loss"])) for row in history]


def test_another_runs_log_is_kept_and_a_replay_leaves_logs_alone():
    Path("log.csv").write_text("precious")
    calls, hooks = [], [hl.CSVLogger("log.csv")]
    hooks.append(hl.log_to(lambda row, step: calls.append(step)))
    with pytest.warns(hl.HooklibWarning, match="kept as log.1.csv"):
        history = trainer(*hooks).fit(batches(), max_epochs=2)
    hl.replay([*hooks, hl.stop()], history)
    assert (Path("log.1.csv").read_text(), len(hl.History.load("log.csv")), calls) == ("precious", 2, [4, 8])


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("tensorboard", lambda: hl.TensorBoardLogger("tb")),
        ("matplotlib", hl.LivePlot),
        ("pandas", lambda: hl.History().to_pandas()),
    ],
)
def test_a_missing_extra_names_the_package(monkeypatch, module, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        use()


def test_a_live_plot_outside_a_notebook_says_so():
    with pytest.warns(hl.HooklibWarning, match="only in a notebook"):
        hl.attach([hl.LivePlot()])
