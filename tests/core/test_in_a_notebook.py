"""What a person at a keyboard needs: views of state, hooks by name, a summary, and answers to old habits."""

import math
import pickle
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from kit import accuracy, batches, mlp, sgd, trainer

import hooklib as hl

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_since_keeps_the_trigger_and_stays_open():
    seen = []
    hook = (lambda event: seen.append(event.step)) | hl.on(hl.OptimizerStepCompleted) | hl.since(hl.below("level", 2))
    level = hl.measure(level=lambda event: [3, 1, 3][event.epoch - 1])
    trainer(level, hook).fit(batches(2), max_epochs=3)
    assert seen == [5, 6]


def test_since_opens_at_the_very_row_and_gives_its_reason():
    hook = hl.stop() | hl.on(hl.MetricsReported) | hl.since(hl.plateau(patience=2))
    history = hl.replay([hook], {"loss": [1, 1, 1, 1]})
    assert (len(history), history.stop_reason) == (3, "since loss has not improved on 1 (epoch 1) for 2 checks")


def test_a_hook_is_found_and_replaced_by_name_in_a_live_run():
    run = hl.attach([print, hl.EarlyStopping(patience=9), hl.ProgressBar()])
    run.hooks["EarlyStopping"] = stopper = hl.EarlyStopping(patience=1)
    assert run.hooks["EarlyStopping"] is run.hooks.hooks[1] is stopper
    assert len([run.report(loss=1) for _ in run.epochs(9)]) == 2
    with pytest.raises(KeyError, match="Did you mean 'EarlyStopping'"):
        run.hooks["EarlyStoping"]


def test_views_show_the_state_and_text_reprs_the_call():
    hook = hl.EarlyStopping("val_loss", patience=9) | hl.after(epoch=0)
    (fitted := trainer(hl.measure(val_loss=lambda event: event.epoch), hook)).fit(batches(), max_epochs=3)
    standing = "val_loss: lower is better, by its name; best 1 in epoch 1; bad checks in a row: 2"
    assert all(standing in text for text in (repr(hook.monitor), hook._repr_html_(), fitted._repr_html_()))
    assert "runs at MetricsReported" in hook._repr_html_()
    assert repr(hook) == "EarlyStopping('val_loss', patience=9) | after(epoch=0)"
    assert repr(fitted) == "<Trainer of Sequential on cpu, SGD at lr 0.1, at epoch 3, step 12>"


def test_a_plot_has_a_panel_for_each_kind_and_a_strip_for_the_rate():
    history = trainer(metrics=[accuracy]).fit(batches(), batches(), max_epochs=2)
    axes = history.plot("train_loss", "val_accuracy", "val_loss", log=True)
    panels = [(one.get_ylabel(), one.get_yscale()) for one in axes.figure.axes]
    assert panels == [("loss", "log"), ("val_accuracy", "log"), ("rate", "log")]
    assert history.plot(ax=axes, label="again") is axes is axes.figure.axes[0]
    assert [len(axes.figure.axes), len(axes.figure.axes[2].get_lines())] == [3, 2]


SUMMARY = {"test_accuracy": 0.75, "lost": math.inf, "note": "NaN", "settings": {"layers": [8, 3]}, "best": True}


def test_a_summary_is_kept_in_files_pickles_and_checkpoints():
    run = hl.attach([], checkpoint_dir="run")
    run.history.summary.update(SUMMARY, test_accuracy=torch.tensor(0.75), settings={"layers": np.array([8, 3])})
    run.report(val_loss=1)
    run.close()
    run.history.save("history.json")
    assert hl.History.load("history.json").summary == SUMMARY
    assert pickle.loads(pickle.dumps(run.history)).summary["note"] == "NaN"
    assert hl.attach([], checkpoint_dir="run", resume=True).history.summary == SUMMARY


def test_compare_shows_it_in_columns():
    table = hl.compare([FIXTURES / "history-v2.json", FIXTURES / "history-v1.json"], "val_loss")
    assert [(row["test_accuracy"], row["summary/best"]) for row in table] == [(0.75, True), (None, None)]
    assert hl.History.load(FIXTURES / "history-v2.json").summary == SUMMARY


HABITS = {
    "restore_best=True": lambda: hl.EarlyStopping(restore_best_weights=True),
    "hooks=": lambda: trainer(callbacks=[]),
    "max_epochs=n": lambda: trainer().fit(batches(), epochs=3),
    "SaveBest": lambda: hl.ModelCheckpoint,
    "run.stopped": lambda: hl.attach([]).should_stop,
    "@once": lambda: hl.once(print),
    "is scheduler=": lambda: hl.attach([torch.optim.lr_scheduler.StepLR(sgd(mlp()), 1)]),
    "spelling is scheduler=": lambda: hl.attach([hl.Cosine(3)]),
    "run.report": lambda: hl.EarlyStopping()(0.5),
}


@pytest.mark.parametrize("ours", HABITS)
def test_a_habit_from_another_library_is_told_our_spelling(ours):
    with pytest.raises((TypeError, AttributeError), match=ours):
        HABITS[ours]()


def test_users_may_still_use_the_new_names():
    @attrs.frozen(slots=False)
    class Mine(hl.TrainingEvent):
        history: str = "mine"

    assert Mine(hl.TrainingAccess()).history == "mine"
