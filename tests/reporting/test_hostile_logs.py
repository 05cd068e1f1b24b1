"""Sources that hold several runs, never end, or have names that are no ordinary text."""

import functools
import itertools
import json
import operator
from pathlib import Path

import pandas as pd
import pytest

import hooklib as hl
from hooklib.reporting.logs import tables


def loaded(text):
    Path("log.csv").write_text(text)
    return hl.History.load("log.csv")


SEVERAL = {
    "one after the other": ("run,epoch,val_loss\na,1,3\na,2,2\nb,1,4\nb,2,1\n", "'run a', 'run b'"),
    "interleaved": ("setting,epoch,val_loss\na,1,3\nb,1,4\na,2,2\nb,2,1\n", "'setting a', 'setting b'"),
    "by a number": ("seed,step,val_loss\n0,5,3\n1,5,4\n0,9,2\n1,9,1\n", "'seed 0', 'seed 1'"),
    "without counters": ("run,val_loss\na,3\na,2\nb,4\nb,1\n", "'run a', 'run b'"),
    "a stretch twice": ("step,val_loss\n1,3\n2,2\n3,1\n2,2\n3,1\n", "steps go back, from 3 to 2"),
    "inside an epoch": ("epoch,step,val_loss\n1,1,3\n1,3,2\n1,2,2\n", "steps go back"),
    "a chart": ("Step,a - loss,a - loss__MIN,b - loss,b - loss__MIN\n1,2,2,3,3\n", "'a', 'b'"),
}


@pytest.mark.parametrize(("text", "cause"), SEVERAL.values(), ids=list(SEVERAL))
def test_several_runs_never_become_one_curve(text, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(text)
    with pytest.raises(ValueError, match=cause):
        hl.compare([pd.read_csv("log.csv")])


@pytest.mark.filterwarnings("ignore:.*taken for text")
@pytest.mark.parametrize(
    "text",
    [
        "run_id,epoch,loss\na,1,3\na,2,2\nb,3,1\n",  # which was resumed
        "at,epoch,loss\n10:01,1,3\n10:02,1,2\n10:02,2,1\n",
        "epoch,step,loss\n1,1,3\n1,2,2\n2,1,1\n",
        "Step,a - loss,a - loss__MIN,a - loss__MAX\n1,3,3,3\n2,2,2,2\n3,1,1,1\n",
    ],
)
def test_one_run_is_not_taken_for_several(text):
    assert loaded(text)["loss"] == [3, 2, 1]


@pytest.mark.parametrize("form", [list, pd.DataFrame, lambda entries: {"log_history": entries}])
def test_transformers_log_reads_in_memory_as_its_file_does(form):
    entries = [{"eval_loss": 3.0, "epoch": 0, "step": 0}]
    for epoch in (1.0, 2.0):
        entries += [{name: 1 / epoch, "epoch": epoch, "step": 4 * epoch} for name in ("loss", "eval_loss")]
    entries.append({"train_runtime": 2.0, "train_loss": 0.6, "epoch": 2.0, "step": 8})
    Path("trainer_state.json").write_text(json.dumps({"log_history": entries}))
    assert hl.replay([], form(entries)) == hl.replay([], "trainer_state.json")


def test_the_error_names_the_real_cause():
    with pytest.raises(ValueError, match="spaces between its columns"):
        loaded("epoch val_loss\n1 0.5\n2 0.4\n")
    with pytest.raises(TypeError, match="config is empty"):
        hl.from_config(None)


@pytest.mark.parametrize("text", ["a,b\n" + "1,2\n" * 600, "a," * 40 + "b\n" + "1," * 40 + "1\n" + "1\n" * 40])
def test_a_table_beyond_the_limit_is_refused(text, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 1000)
    with pytest.raises(ValueError, match="1,000 cells"):
        loaded(text)


def containing_itself():
    hooks = []
    hooks.append(hooks)
    return hooks


BEYOND = {
    "rows": lambda: hl.replay([], itertools.repeat({"loss": 1})),
    "a column": lambda: hl.replay([], {"loss": itertools.count()}),
    "runs": lambda: hl.compare(itertools.repeat({"loss": [1]})),
    "hooks": lambda: hl.attach(itertools.repeat(print)),
    "lists": lambda: hl.attach(containing_itself()),
    "chains": lambda: functools.reduce(hl.chain, [print] * 5000),
    "conditions": lambda: functools.reduce(operator.or_, [hl.below("loss", 1)] * 5000),
}


@pytest.mark.parametrize("call", BEYOND.values(), ids=list(BEYOND))
def test_what_never_ends_or_is_nested_without_end_is_refused(call):
    with pytest.raises(ValueError, match="has not ended after|more than 100 deep"):
        call()


@pytest.mark.parametrize("name", ["a\0loss", "a\ud800loss", "\x1b[2Jloss", "_loss"])
def test_odd_names_stay_harmless_text(name, capsys):
    hooks = [
        hl.CSVLogger("log.csv"),
        hl.TensorBoardLogger("board"),
        hl.ProgressBar(),
        hl.stop(name) | hl.after(epoch=1),
    ]
    with hl.attach(hooks) as run:
        run.report({name: 2})
        run.report({name: 1})
    history = run.history
    history.save("history.json")
    assert hl.History.load("history.json") == history
    assert [list(row.values())[2] for row in hl.History.load("log.csv")] == [2, 1]
    axes = history.plot()
    axes.figure.canvas.draw()
    legend = axes.get_legend().get_texts()[0].get_text()
    table = hl.compare({name: history}, name, mode="min")
    for text in (str(history), history._repr_html_(), str(table), capsys.readouterr().err, legend):
        assert "loss" in text
        assert text.replace("\n", "").replace("\u200b", "").isprintable()


def test_a_moving_average_that_goes_on_equals_one_that_starts_again():
    values = [(7 * number) % 11 / 3 for number in range(200)]
    stopper = hl.EarlyStopping(patience=999, filter_fn=hl.moving_average(0.99))
    with hl.attach([stopper]) as run:
        for value in values:
            run.report(loss=value)
    assert stopper.monitor.filtered_value == hl.moving_average(0.99)(values)
