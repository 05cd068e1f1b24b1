import json
import math
import time
from pathlib import Path

import attrs
import pandas as pd
import pytest
from IPython.lib.pretty import pretty
from kit import batches, slope_trainer, slopes, trainer
from matplotlib.figure import Figure

import hooklib as hl

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOSSES = [0.9, 0.5, math.nan, 0.7, 0.8]


def eventful():
    change = hl.TrainingDirective(schedule=hl.Cosine(9) | hl.warmup(1), reason="why not") | hl.once()
    hooks = [
        change,
        hl.ReduceLROnPlateau(patience=1),
        hl.RestartScheduleOnPlateau(patience=2),
        hl.EarlyStopping(patience=3),
    ]
    return hl.replay(hooks, {"val_loss": LOSSES, "=sum": [1, None, math.inf, 2, 3]})


def test_a_decision_reads_as_a_line_with_its_step_also_in_a_notebook():
    history = trainer(hl.stop("enough") | hl.call_every(6, unit="step")).fit(batches(4), max_epochs=9)
    assert pretty(history.decisions) == "[epoch 2  step 6  stop  stop: enough]"


def test_json_keeps_everything_and_is_strict():
    history = eventful()
    history.save("h.json")
    json.loads(Path("h.json").read_text(), parse_constant=pytest.fail)
    for loaded in (hl.History.load("h.json"), hl.History.load(FIXTURES / "history-v1.json")):
        assert repr(loaded.rows) == repr(history.rows)
        assert (loaded.decisions, loaded.stop_reason, loaded.notes) == (
            history.decisions,
            history.stop_reason,
            history.notes,
        )


def test_csv_keeps_the_rows_and_a_formula_stays_text():
    history = eventful()
    history.save("h.csv")
    assert Path("h.csv").read_text().startswith("epoch,step,val_loss,'=sum,lr")
    assert repr(hl.History.load("h.csv").rows) == repr(history.rows)


@pytest.mark.parametrize(
    ("change", "problem"), [({"version": 3}, "Upgrade"), ({"rows": 1}, "damaged"), ({"format": "x"}, "neither")]
)
def test_a_file_that_cannot_be_read_says_why(change, problem):
    Path("h.json").write_text(json.dumps(json.loads((FIXTURES / "history-v1.json").read_text()) | change))
    with pytest.raises(ValueError, match=problem):
        hl.History.load("h.json")


def test_lookups():
    history = eventful()
    assert history.best()["epoch"] == history.best("loss")["epoch"] == 2
    assert history.best("=sum", mode="max")["epoch"] == 5
    assert history["eval_loss"][:2] == LOSSES[:2]
    assert history.to_pandas().shape == (5, 5)
    with pytest.raises(KeyError, match="Did you mean 'val_loss'"):
        history["val_los"]
    with pytest.raises(ValueError, match="mode="):
        history.best("=sum")


def test_the_plot_marks_the_decisions_on_the_given_axes():
    ax = Figure().subplots()
    assert eventful().plot(ax=ax) is ax
    marks = {line.get_label(): line.get_xdata()[0] for line in ax.get_lines()}
    assert marks == {"val_loss": 1, "best val_loss: 0.5": 2, "rate cut": 3, "_": 5, "restart": 4, "stop": 5}
    assert list(ax.figure.axes[1].get_lines()[0].get_ydata()) == eventful()["lr"]


def test_a_long_history_stays_short_on_screen():
    history = hl.replay([hl.scale_lr(0.999)], {"loss": range(5000)})
    assert len(repr(history).splitlines()) < 40
    assert history._repr_html_().count("<tr") < 40


def test_a_directive_on_every_step_does_not_grow_the_journal():
    def adaptive(event):
        return hl.TrainingDirective(gradient_clip_norm=1 + event.step, reason=f"step {event.step}")

    history = slope_trainer(adaptive | hl.on(hl.GradientsUnscaled)).fit(slopes(*[1] * 50), max_epochs=4)
    assert [decision.count for decision in history.decisions] == [1, 1, 1, 1, 196]
    assert "196 times, up to step 199" in str(history.decisions[-1])
    sparse = slope_trainer(adaptive | hl.on(hl.GradientsUnscaled) | hl.call_every(2)).fit(
        slopes(*[1] * 50), max_epochs=6
    )
    assert (len(sparse.decisions), sum(decision.count for decision in sparse.decisions)) == (100, 150)


def test_profile_counts_each_hooks_calls():
    start = time.perf_counter()
    history = trainer(repr, id | hl.on(hl.BatchCompleted), profile=True).fit(batches(4), max_epochs=2)
    assert {name: timing.calls for name, timing in history.timings.items()} == {"repr": 2, "id": 8}
    assert 0 < history.timings["repr"].seconds < time.perf_counter() - start


@pytest.mark.parametrize(
    "source",
    [
        [{"val_loss": 3}, {"val_loss": 2}, {"val_loss": 2.5}],
        {"epoch": [0, 1, 2], "val_loss": [3, 2, 2.5]},
        {"epoch": [0.5, 2.0, 2.1], "val_loss": [3, 2, 2.5]},
        pd.DataFrame({"Epoch": [1, 2, 2, 3], "val_loss": [3, 2, None, 2.5], "train_loss": [1, 1, 1, 1]}),
        pd.DataFrame({"val_loss": [3, 2, math.nan], "train_loss": [1, 1, math.nan]}),
    ],
)
def test_replay_takes_many_sources_and_leaves_the_hooks_alone(source):
    history = hl.replay([hook := hl.EarlyStopping(patience=1, restore_best=True)], source)
    assert (history.decisions[0].epoch, history["val_loss"][:2], hook.monitor.history) == (3, [3, 2], [])


def test_replay_says_when_values_come_from_a_run_without_the_change():
    history = hl.replay([hl.ReduceLROnPlateau()], {"val_loss": [1, 2, 3]})
    assert "ReduceLROnPlateau changes the rate in epoch 2" in repr(history)
    assert hl.replay([hl.ReduceLROnPlateau()], {"val_loss": [1, 2]}).notes == []


@pytest.mark.parametrize(
    ("hooks", "source", "problem"),
    [
        ([], {"a": [1, 2], "b": [1]}, "differ in length"),
        ([], [0.5, 0.4], "a row maps names"),
        ([], [], "nothing to replay"),
        ([], [{"loss": 1}, {"loss": "high"}], "Row 2, column 'loss'"),
        ([], {"epoch": [2, 1], "loss": [1, 1]}, "go back"),
        ([hl.EMA()], {"loss": [1]}, "EMA needs OptimizerStepCompleted, which replay never sends"),
    ],
)
def test_what_replay_refuses(hooks, source, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        hl.replay(hooks, source)


def test_a_hook_can_take_a_value_out_of_the_row():
    drop = (lambda event: attrs.evolve(event, row={"a": event.row["a"]})) | hl.on(hl.MetricsReported)
    with hl.attach([drop]) as run:
        run.report(a=1, b=2)
    assert run.history.columns == ["epoch", "step", "a"]


def test_thousands_are_shown_without_an_exponent():
    shown = repr(hl.replay([], {"samples_per_second": [27012.3, 2.5e12, 0.123456]}))
    assert [line.split()[2] for line in shown.splitlines()[1:]] == ["27012", "2.5e+12", "0.1235"]
