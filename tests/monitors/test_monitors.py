import copy
from math import inf, nan
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import batches, event, mlp, recorder, same_weights, scripted, trainer
from torchmetrics.classification import MulticlassAccuracy

import hooklib as hl


def fired(hook, values, name="val_loss"):
    return [decision.epoch for decision in hl.replay([hook], {name: values}).decisions]


def fed(monitor, values, name="val_loss"):
    for epoch, value in enumerate(values, start=1):
        monitor.record_metric_value(event(hl.MetricsReported, epoch=epoch, row={name: value}))
    return monitor


@pytest.mark.parametrize(
    ("hook", "values", "epochs"),
    [
        (hl.EarlyStopping(patience=3), [1, 1.1, 0.9, 0.8, 0.7, 0.6], []),
        (hl.EarlyStopping(patience=2), [1, 1, 1, 1], [3]),
        (hl.ReduceLROnPlateau(patience=2), [1, 1, 1, 1], [3]),
        (hl.RestartScheduleOnPlateau(patience=2), [1, 1, 1, 1], [3]),
        (hl.stop() | hl.when(hl.plateau(patience=2)), [1, 1, 1, 1], [3]),
        (hl.EarlyStopping(patience=0), [1, 0.5, 0.6], [3]),
        (hl.EarlyStopping(patience=2), [1, nan, nan, 0], [3]),
        (hl.EarlyStopping(patience=2), [1, -inf, inf, 0], [3]),
        (hl.EarlyStopping(patience=3, min_delta=0.1, mode="max"), [3, 3.06, 3.12, 3.18], []),
        (hl.EarlyStopping(patience=2), [None, 1, None, 1, None, 1, None, 1], [6]),
        (hl.EarlyStopping(patience=2) | hl.after(epoch=3), [1] * 8, [6]),
        (hl.EarlyStopping(patience=2, start_from_epoch=4), [0, 1, 1, 1, 1, 1], [5]),
        (hl.EarlyStopping(patience=2) | hl.on(hl.EpochCompleted), [1, None, 1, None, 1], [5]),
        (hl.ReduceLROnPlateau(patience=1, cooldown=2), [1] * 8, [2, 5, 8]),
        (hl.EarlyStopping(patience=1, filter_fn=hl.trailing_mean(2)), [4, 2, 3, nan], [4]),
        (hl.Prune({1: 0.5}, "loss"), [9], [1]),
        (hl.Prune({1: 0.5, 3: None}), [0.4, 9, 0.1, 0], [3]),
    ],
    ids=repr,
)
def test_when_a_hook_fires(hook, values, epochs):
    rows = [{"train_loss": 1.0, "val_loss": value} for value in values]
    assert [decision.epoch for decision in hl.replay([hook], rows).decisions] == epochs


def test_the_best_value():
    assert fed(hl.MetricMonitor(), [nan, 0.9, 0.8]).best_value == 0.8
    assert fed(hl.MetricMonitor(), [1, nan, nan]).best_value == 1
    assert fed(hl.MetricMonitor(min_delta=0.1, best_is="higher"), [3, 3.06, 3.12, 3.18]).best_value == 3.18


@pytest.mark.parametrize(("value", "improves"), [(-0.95, False), (-1.05, False), (-1.2, True)])
def test_a_relative_margin_around_a_negative_best(value, improves):
    assert fed(hl.MetricMonitor(min_delta=0.1, relative=True), [-1.0, value]).is_improving() is improves


def test_asking_never_changes_a_monitor():
    monitor = fed(hl.MetricMonitor(patience=2), [1, 2])
    before = monitor.state_dict()
    assert [(monitor.is_improving(), monitor.is_patient(), monitor.is_better(0, 1)) for _ in range(3)] == [
        (False, True, True)
    ] * 3
    assert monitor.state_dict() == before


def test_values_that_are_not_finite_are_kept_from_the_filter():
    monitor = fed(hl.MetricMonitor(filter_fn=hl.moving_average(0.5)), [4, nan, 2, inf, 1])
    assert (monitor.filtered_value, len(monitor.history)) == (2, 5)


@given(
    st.lists(st.sampled_from([1.0, 0.95, 0.9, 0.7, 0.5, 1.2]), min_size=1, max_size=30),
    st.integers(0, 3),
    st.integers(0, 2),
    st.sampled_from(["min", "max"]),
    st.booleans(),
)
def test_cuts_agree_with_torchs_plateau_scheduler(values, patience, cooldown, mode, relative):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    shared = {"mode": mode, "factor": 0.5, "cooldown": cooldown, "min_lr": 0.05}
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=patience, threshold=0.07, threshold_mode="rel" if relative else "abs", **shared
    )
    expected = []
    for value in values:
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(value)
    ours = hl.ReduceLROnPlateau(patience=patience + 1, min_delta=0.07, relative=relative, **shared)
    assert hl.replay([ours], {"val_loss": values})["lr"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("wanted", "names", "found"),
    [
        ("loss", ["train_loss", "val_loss", "loss"], "loss"),
        ("loss", ["train_loss", "val/loss"], "val/loss"),
        ("val_loss", ["eval_loss"], "eval_loss"),
        ("f1", ["train_f1"], "train_f1"),
        (None, ["f1", "train_loss", "valid_loss"], "valid_loss"),
        (None, ["f1", "train_loss"], "train_loss"),
        (None, ["f1", "auc"], "f1"),
        (SimpleNamespace(name="f1"), ["val_f1"], "val_f1"),
    ],
)
def test_which_metric(wanted, names, found):
    extractor = hl.MetricExtractor(wanted)
    assert extractor.extract_metric_value(event(metrics=dict(zip(names, range(9), strict=False)))) == names.index(found)
    assert extractor.metric_name == found


def test_monitor_is_a_name_or_an_object_to_read():
    assert fired(hl.EarlyStopping(monitor="val_loss", patience=1), [1, 2]) == [2]
    source = SimpleNamespace(computed_metrics={"error": torch.tensor(5.0)})
    assert fed(hl.MetricMonitor("error", source), [1, 2]).history == [5, 5]


@pytest.mark.parametrize(
    ("name", "direction"),
    [
        ("val_loss", "lower"),
        ("top5_acc", "higher"),
        ("val_MulticlassF1Score", "higher"),
        ("accuracy_error", "lower"),
        ("loss_auc", "lower"),
        ("glossary", None),
    ],
)
def test_which_direction(name, direction):
    assert hl.MetricExtractor(name).get_metric_best_is() == direction


def test_an_objects_direction_beats_its_name_and_yields_to_an_explicit_one():
    metric = SimpleNamespace(name="loss", higher_is_better=True)
    assert fed(hl.MetricMonitor(metric), [1, 2], "loss").best_value == 2
    assert fed(hl.MetricMonitor(metric, best_is="lower"), [1, 2], "loss").best_value == 1


def test_a_guessed_direction_is_named():
    with pytest.warns(hl.HooklibWarning, match="guesses that higher is better for score"):
        assert fed(hl.MetricMonitor("score", best_is="auto"), [1, 1, nan, 2, 1.5], "score").best_value == 2


def test_prune_quotes_value_and_threshold_and_never_guesses():
    hook = hl.Prune({1: 10.0, 2: 0.5}, "loss")
    with hl.attach([hook]) as run:
        run.report(loss=9), run.report(loss=8)
    assert hook.trial_values == {1: 9, 2: 8}
    assert run.history.stop_reason == "loss is 8 at epoch 2, which does not beat the threshold 0.5"
    with pytest.raises(ValueError, match="mode='min'"):
        fired(hl.Prune({5: 1}, "score"), [1, 2], "score")


def test_prune_judges_an_epochs_last_value_or_else_the_next():
    rows = {"epoch": [1, 1, 2, 3, 4], "val_loss": [9, 0.1, None, 0.7, 0.1], "train_loss": [1] * 5}
    assert hl.replay([hl.Prune({1: 0.5, 2: 0.5})], rows).stop_reason.startswith("val_loss is 0.7 at epoch 3")


@pytest.mark.parametrize(
    "hook",
    [hl.EarlyStopping("val_los") | hl.after(epoch=5), hl.save() | hl.when(hl.all_of(hl.improved("val_los")))],
    ids=repr,
)
def test_a_misspelt_metric_is_refused_before_the_first_update(hook):
    fitted = trainer(hook, checkpoint_dir="run")
    with pytest.raises(hl.MetricNotFoundError, match="Did you mean 'val_loss'. Reported: train_loss, val_loss"):
        fitted.fit(batches(), batches(), max_epochs=9)
    same_weights(fitted.model, mlp())


def test_in_your_own_loop_names_are_checked_at_the_first_report():
    with pytest.raises(hl.MetricNotFoundError):
        hl.attach([hl.EarlyStopping("val_loss")]).report(train_loss=1)
    run = hl.attach([hl.EarlyStopping(patience=1)], metric_names=["val_loss"])
    run.report(train_loss=1), run.report(train_loss=2)
    assert not run.stopped


def test_a_monitor_moves_from_training_to_validation_with_a_warning():
    run = hl.attach([hook := hl.EarlyStopping("loss", patience=1)])
    run.report(train_loss=0.1)
    with pytest.warns(hl.HooklibWarning, match="watched train_loss, and starts again on val_loss"):
        run.report(train_loss=0.1, val_loss=5)
    assert (hook.monitor.best_value, run.stopped) == (5, False)


def test_a_new_run_resets_a_hook_and_the_old_run_raises():
    hook = hl.EarlyStopping(patience=2)
    first = hl.attach([hook])
    first.report(val_loss=0.1)
    second = hl.attach([hook | hl.priority(1)])
    for value in (0.9, 0.8, 0.7):
        second.report(val_loss=value)
    assert not second.stopped
    with pytest.raises(ValueError, match="taken over EarlyStopping"):
        first.report(val_loss=1)


def test_gates_count_for_each_run_apart():
    hook = hl.stop() | hl.call_every(2, unit="call")
    runs = [hl.attach([hook]), hl.attach([hook])]
    for run in runs:
        run.report(loss=1)
    assert [run.stopped for run in runs] == [False, False]


@pytest.mark.parametrize(
    ("hooks", "best"),
    [
        ([hl.EarlyStopping(patience=5, restore_best=True)], 2),
        ([hl.EarlyStopping(patience=5, restore_best=True) | hl.call_every(2)], 2),
        ([hl.KeepBest(), hl.stop() | hl.after(epoch=2)], 2),
        ([hl.KeepBest(min_delta=5)], 2),
        ([hl.EarlyStopping(patience=5)], 3),
    ],
    ids=repr,
)
def test_restore_best_puts_back_weights_and_buffers(hooks, best):
    keeper, kept = recorder(hl.EpochCompleted, read=lambda event: copy.deepcopy(event.model.state_dict()))
    fitted = trainer(scripted([3, 1, 2]), keeper, *hooks, model=mlp(norm=True), checkpoint_dir="run")
    fitted.fit(batches(), batches(), max_epochs=3)
    same_weights(fitted.model, kept[best - 1])
    same_weights(hl.load_weights("run"), kept[2])


def test_after_a_failure_the_best_weights_come_back_on_request():
    keeper, kept = recorder(hl.EpochCompleted, read=lambda event: copy.deepcopy(event.model.state_dict()))
    fitted = trainer(scripted([1, 2]), keeper, best := hl.KeepBest(), (lambda: 1 / 0) | hl.after(epoch=1))
    with pytest.raises(ZeroDivisionError):
        fitted.fit(batches(), batches(), max_epochs=3)
    same_weights(fitted.model, kept[1])
    best.restore()
    same_weights(fitted.model, kept[0])


@pytest.mark.parametrize(
    ("named", "found"), [(lambda m: [m], "val_MulticlassAccuracy"), (lambda m: {"hits": m}, "val_hits")]
)
def test_a_torchmetrics_object_as_the_metric(named, found):
    metric = MulticlassAccuracy(3)
    trainer(hook := hl.EarlyStopping(metric), metrics=named(metric)).fit(batches(), batches(), max_epochs=1)
    assert (hook.monitor.metric_name, hook.monitor.best_is) == (found, "higher")


def test_every_part_of_a_condition_sees_every_value():
    values = [3, 2, 2, 2, 1, 1, 1]
    assert fired(hl.save() | hl.when(hl.any_of(hl.improved(), hl.plateau(patience=2))), values) == [1, 2, 4, 5, 7]
    assert fired(hl.save() | hl.when(hl.all_of(lambda e: e.epoch > 3, hl.plateau(patience=2))), values) == [4, 7]


def test_one_condition_can_serve_two_hooks():
    condition = hl.improved()
    history = hl.replay([hl.save(tag) | hl.when(condition) for tag in "ab"], {"val_loss": [1, 2]})
    assert [str(decision) for decision in history.decisions] == [
        f"epoch 1  save  save '{tag}': val_loss improved to 1" for tag in "ab"
    ]


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: hl.EarlyStopping(patience=-1), "at least 0"),
        (lambda: hl.EarlyStopping(min_delta=-1), "min_delta"),
        (lambda: hl.EarlyStopping(5), "such as 'val_loss'"),
        (lambda: hl.EarlyStopping(mode="lower"), "min, max"),
        (lambda: hl.EarlyStopping(mode="min", best_is="higher"), "contradicts"),
        (lambda: hl.ReduceLROnPlateau(factor=1), r"\(0, 1\)"),
        (lambda: hl.ReduceLROnPlateau(factor=0), r"\(0, 1\)"),
        (lambda: hl.ReduceLROnPlateau(cooldown=-1), "cooldown"),
        (lambda: hl.Prune("loss"), "come first"),
        (lambda: hl.trailing_mean(0), "at least 1"),
        (hl.ChangeSchedulerOnPlateauCallback, "abstract"),
        (lambda: hl.attach([hl.KeepBest()]), "model=model"),
        (lambda: hl.attach([hl.ReduceLROnPlateau()]), "optimizer="),
        (lambda: trainer(hl.RestartScheduleOnPlateau()), "scheduler="),
    ],
)
def test_bad_arguments(build, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        build()


def test_prune_refuses_an_unknown_metric_at_the_first_report():
    with pytest.raises(hl.MetricNotFoundError, match="val_los"), hl.attach([hl.Prune({9: 0.5}, "val_los")]) as run:
        run.report(val_loss=1)


def test_loaded_best_weights_need_a_run_to_be_restored_into():
    trainer(hook := hl.KeepBest()).fit(batches(), batches(), max_epochs=1)
    (loaded := hl.KeepBest()).load_state_dict(hook.state_dict())
    with pytest.raises(ValueError, match="no model for them"):
        loaded.restore()
