import math
import pickle
import random
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from kit import batches, same_weights, scripted, trainer
from torch.utils.tensorboard import SummaryWriter

import hooklib as hl


def losses(*values):
    return {"val_loss": list(values)}


def walks(count, seed=0):
    chance = random.Random(seed)
    levels = [chance.random() / 3 for _ in range(count)]
    return [[level + 1 / t + chance.gauss(0, 0.1) for t in range(1, chance.randint(5, 30))] for level in levels]


def lagging(runs, reason=None, **options):
    return hl.stop(*filter(None, [reason])) | hl.when(hl.behind(runs, **options))


def test_compare_takes_runs_of_any_length_and_tool():
    Path("keras.csv").write_text("Epoch;Val Loss;Loss\n0;0,9;1\n1;0,4;1\n2;0,5;1\n")
    stopped = trainer(scripted([3, 1, 2]), hl.EarlyStopping(patience=1)).fit(batches(), batches(), max_epochs=9)
    table = hl.compare(["keras.csv", stopped, losses(math.nan)])
    assert table.rows[:2] == [
        {"run": "keras.csv", "best": 0.4, "epoch": 2, "step": None, "last": 0.5, "stop_reason": None},
        {"run": "run 2", "best": 1, "epoch": 2, "step": 8, "last": 2, "stop_reason": stopped.stop_reason},
    ]
    assert table.to_pandas()["best"].isna().tolist() == [False, False, True]
    assert table.notes == []


def test_runs_that_would_be_judged_by_different_metrics_are_refused():
    for judge in (hl.compare, lambda runs: hl.what_if({"none": []}, runs)):
        with pytest.raises(ValueError, match="val_loss in 'run 1', val_accuracy in 'run 2'"):
            judge([losses(1, 2), {"val_accuracy": [1, 2]}])


@pytest.mark.parametrize(
    "use",
    [
        lambda runs: hl.compare(runs, "val_loss"),
        lambda runs: hl.what_if({"none": []}, runs, "val_loss"),
        lambda runs: hl.replay([lagging(runs)], losses(1)),
    ],
)
@pytest.mark.parametrize(
    ("bad", "error"), [({"accuracy": [1]}, hl.MetricNotFoundError), ("gone.csv", FileNotFoundError), (7, TypeError)]
)
def test_a_bad_run_is_named(use, bad, error):
    with pytest.raises(error, match="In the run 'second'"):
        use({"first": losses(1), "second": bad})


@pytest.mark.parametrize("one", ["log.csv", hl.History([{"epoch": 1, "loss": 1}])])
def test_one_run_is_not_taken_for_several(one):
    with pytest.raises(TypeError, match="a list of runs"):
        hl.compare(one)


def test_names_stay_text():
    name = "_<b>$\\x$</b>"
    for table in hl.compare({name: losses(2, 1)}), hl.what_if({name: []}, [losses(2, 1)]):
        assert "<b>" not in table._repr_html_()
        axes = table.plot()
        axes.figure.canvas.draw()
        assert axes.get_legend().get_texts()[0].get_text().lstrip("\u200b").startswith("_<b>\\$")


@pytest.mark.parametrize("sign", [1, -1])
def test_what_if_equals_the_definitions(sign):
    curves = walks(12)
    name = "val_loss" if sign == 1 else "val_accuracy"
    candidates = {
        "one": hl.EarlyStopping(patience=1),
        "piped": hl.stop() | hl.when(hl.plateau(patience=3)),
        "either": [hl.EarlyStopping(patience=hl.share_of_remaining()), hl.EarlyStopping(patience=4)],
        "a function": lambda event: hl.stop() if event.epoch == 6 else None,
        "before an epoch": hl.stop() | hl.on(hl.EpochStarted) | hl.when(lambda event: event.epoch == 3),
    }
    runs = [{name: [sign * value for value in curve]} for curve in curves]
    for row, hooks in zip(hl.what_if(candidates, runs), candidates.values(), strict=True):
        ends = [len(hl.replay(hooks, run)) for run in runs]
        regrets = [(min(c[:end]) - min(c)) / (c[0] - min(c)) for c, end in zip(curves, ends, strict=True)]
        assert row["share"] == pytest.approx(np.mean(np.divide(ends, list(map(len, curves)))))
        assert (row["regret"], row["worst_regret"]) == pytest.approx((np.mean(regrets), max(regrets)))
        assert row["share"] < 1


def test_with_several_rows_an_epoch_the_share_is_of_steps():
    run = {"epoch": [1, 1, 1], "step": [10, 20, 100], "val_loss": [1, 2, 0]}
    assert hl.what_if({"": hl.EarlyStopping(patience=1)}, [run]).rows[0] == {
        "candidate": "", "share": 0.2, "regret": 1, "worst_regret": 1
    }  # fmt: skip


def test_a_candidate_that_changes_rates_gets_a_note_and_a_broken_one_is_named():
    runs = [losses(1, 2, 3, 4)]
    (note,) = hl.what_if({"cuts": hl.ReduceLROnPlateau(), "stops": hl.EarlyStopping()}, runs).notes
    assert note.startswith("cuts, on run 1: ReduceLROnPlateau changes the rate")
    with pytest.raises(hl.MetricNotFoundError, match="in the candidate 'typo'"):
        hl.what_if({"fine": hl.EarlyStopping(), "typo": hl.EarlyStopping("val_los")}, runs)


@pytest.mark.parametrize(("quantile", "grace", "sign"), [(0.5, 0.2, 1), (0.6, 0, -1), (0.3, 0.25, -1), (0, 0.1, 1)])
def test_a_sweep_with_behind_equals_numpy(quantile, grace, sign):
    name = "val_loss" if sign == 1 else "val_accuracy"
    histories, whole = [], []
    hook = lagging(histories, "too slow", quantile=quantile, grace=grace, min_runs=3)
    for curve in walks(40):
        stops = [
            check
            for check in range(1, len(curve) + 1)
            if len(whole) >= 3
            and check > grace * max(map(len, whole))
            and min(curve[:check]) > np.quantile([c[check - 1] if check <= len(c) else min(c) for c in whole], quantile)
        ]
        histories.append(hl.replay([hook], {name: [sign * value for value in curve]}))
        assert len(histories[-1]) == min(stops, default=len(curve))
        assert bool(histories[-1].stop_reason) == bool(stops)
        whole += [] if stops else [curve]
    assert 3 < len(whole) < 40


def test_a_stored_run_that_behind_stopped_is_left_out_and_a_diverged_one_is_the_worst():
    hl.replay([lagging([losses(1, 1)], min_runs=1)], losses(9, 9)).save("stopped.json")
    assert len(hl.replay([lagging(["stopped.json", losses(1, 1)], min_runs=1)], losses(2, 2))) == 1
    runs = [losses(1, 1), losses(3, 3), losses(math.nan, math.nan)]
    assert [len(hl.replay([lagging(runs, min_runs=1)], losses(x, x))) for x in (2, 4, math.nan)] == [2, 1, 1]


def test_a_resumed_run_is_held_to_the_runs_that_it_began_with():
    def fit(runs, epochs, folder):
        hook = pickle.loads(pickle.dumps(lagging(runs, min_runs=1)))
        fitted = trainer(scripted([5, 4, 3, 3, 3, 3]), hook, checkpoint_dir=folder)
        return fitted, fitted.fit(batches(), batches(), max_epochs=epochs, resume=True)

    earlier = [losses(5, 4, 3, 2, 1, 0)]
    unbroken, history = fit(earlier, 6, "whole")
    fit(earlier, 2, "run")
    same_weights(fit([], 6, "run")[0].model, unbroken.model)
    assert len(history) == 4


def fits_in_its_figure(axes):
    axes.figure.canvas.draw()
    box = axes.get_legend().get_window_extent()
    return all(axes.figure.bbox.padded(1).contains(*corner) for corner in box.corners())


@pytest.mark.parametrize("count", [2, 50])
def test_every_run_is_drawn_and_the_legend_fits(count):
    runs = {f"a/long/path/to/the/sweep/of/today/{n}/metrics.csv": losses(*c) for n, c in enumerate(walks(count))}
    axes = hl.compare(runs).plot()
    stars = [line.get_ydata()[0] for line in axes.get_lines() if line.get_marker() == "*"]
    assert stars == sorted(map(min, walks(count)))
    assert fits_in_its_figure(axes)


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_histories_share_their_axes(layout):
    figure, axes = plt.subplots(layout=layout)
    for n, curve in enumerate(walks(5)):
        hl.replay([hl.EarlyStopping(patience=2)], losses(*curve), lr=n + 1).plot(ax=axes, label=f"seed {n}")
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert len(figure.axes) == 2
    assert figure.axes[1].get_ylim()[1] >= 5
    assert (labels.count("stop"), labels.count("learning rate"), labels.count("seed 4: val_loss")) == (1, 1, 1)
    assert fits_in_its_figure(axes)


def test_our_own_event_files_read_back():
    history = trainer(hl.TensorBoardLogger("board")).fit(batches(), batches(), max_epochs=3)
    for source in "board", next(Path("board").iterdir()):
        assert hl.History.load(source).rows == [pytest.approx(row) for row in history.rows]


def write_events(folder, **curves):
    with SummaryWriter(folder) as writer:
        for tag, points in curves.items():
            for step, value in points:
                writer.add_scalar(tag, value, step, new_style="validation" in folder)
        writer.add_text("notes", "not a number")


def test_event_files_in_the_layout_of_keras():
    write_events("fit/train", epoch_loss=[(0, 3), (1, 2)])
    write_events("fit/validation", epoch_loss=[(0, 4), (1, 5)], evaluation_loss_vs_iterations=[(70, 4), (140, 5)])
    history = hl.replay([], "fit")
    assert (history["epoch"], history["train_loss"], history["val_loss"]) == ([1, 2], [3, 2], [4, 5])


def test_no_point_of_a_long_event_file_is_dropped_and_a_later_value_wins():
    write_events("long", loss=[*((step, step) for step in range(11000)), (5, -1)])
    assert hl.History.load("long")["loss"] == [-1 if step == 5 else step for step in range(11000)]


def test_a_folder_of_several_runs_is_refused():
    for name in "ab":
        write_events(f"sweep/{name}", **{name: [(1, 1)]})
    with pytest.raises(ValueError, match="several runs, such as a, b"):
        hl.replay([], "sweep")
