"""Law 6. It sees, or it asks."""

import optuna
import pytest
from kit import accuracy, batches, mlp, same_weights, sgd, trainer

import hooklib as hl
from hooklib.adapters.optuna import OptunaPruning

WATCHERS = [hl.EarlyStopping, hl.KeepBest, hl.ReduceLROnPlateau, lambda name: hl.stop() | hl.when(hl.plateau(name))]


@pytest.mark.parametrize("watcher", WATCHERS)
def test_an_unknown_direction_is_asked_for_before_the_first_update(watcher):
    fitted = trainer(watcher("val_solved"), metrics={"solved": accuracy})
    with pytest.raises(ValueError, match="which way val_solved is better. Give mode"):
        fitted.fit(batches(), batches(), max_epochs=1)
    same_weights(fitted.model, mlp())


def test_in_your_own_loop_what_has_been_trained_is_saved_first():
    optimizer = sgd(model := mlp())
    run = hl.attach([hl.EarlyStopping("val_solved")], model=model, optimizer=optimizer, checkpoint_dir="run")
    with pytest.raises(ValueError, match="Give mode"), run:  # noqa: PT012
        for _ in run.epochs(3):
            model(batches()[0][0]).sum().backward()
            optimizer.step()
            run.report(val_solved=0.3)
    same_weights(hl.load_weights("run"), model)


def resumed_with(**options):
    with hl.attach([hl.EarlyStopping("solved", mode="max")], checkpoint_dir="run") as run:
        run.report(solved=2)
    with hl.attach([stopper := hl.EarlyStopping("solved", **options)], checkpoint_dir="run", resume=True) as run:
        run.report(solved=1)
        run.report(solved=1.5)
    return stopper.monitor.best_value


def test_a_resumed_monitor_keeps_its_direction():
    assert resumed_with() == 2


def test_one_that_is_told_the_other_starts_again():
    with pytest.warns(hl.HooklibWarning, match="took higher for better"):
        assert resumed_with(mode="min") == 1


@pytest.mark.parametrize("held_out", ["test_loss", "holdout_loss", "held-out accuracy", "oof_auc"])
def test_nothing_falls_back_to_training_beside_a_held_out_metric(held_out):
    columns = {"train_loss": [2, 1], held_out: [1, 2]}
    for judge in (lambda: hl.replay([hl.EarlyStopping()], columns), lambda: hl.compare([columns])):
        with pytest.raises(ValueError, match=f"train_loss or {held_out}"):
            judge()


def test_nor_beside_one_that_comes_late_unless_it_comes_last():
    run = hl.attach([hl.EarlyStopping()])
    run.report(train_loss=3)
    run.report(train_loss=2, test_loss=1)
    with pytest.raises(ValueError, match="train_loss or test_loss"):
        run.report(train_loss=1)


def test_nor_beside_one_that_could_not_be_read():
    with pytest.raises(ValueError, match=r"val_loss.*tensor\(0.5\).* is not a number"):
        hl.replay([hl.EarlyStopping()], {"train_loss": [2, 1], "val_loss": ["tensor(0.5)", "tensor(0.6)"]})


def reported_to_a_study(direction, metric, **values):
    study = optuna.create_study(direction=direction)
    with hl.attach([OptunaPruning(study.ask(), metric)]) as run:
        run.report(**values)
    return study.trials[0].intermediate_values[1]


def test_optunas_metric_runs_in_the_studys_direction():
    assert reported_to_a_study("maximize", None, val_loss=2, val_accuracy=0.5) == 0.5
    assert reported_to_a_study("minimize", None, val_loss=2, val_accuracy=0.5) == 2
    with pytest.raises(ValueError, match="prune the best.*val_accuracy, val_f1"):
        reported_to_a_study("maximize", None, val_loss=2, val_accuracy=0.5, val_f1=0.4)
    with pytest.raises(ValueError, match="prune the best"):
        reported_to_a_study("maximize", "val_loss", val_loss=2, val_accuracy=0.5)


def by_steps(every, scale, **more):
    return [{"step": step, "val_loss": scale * 100 / step, **more} for step in range(every, 2001, every)]


@pytest.mark.parametrize("more", [{}, {"epoch": 1}])
@pytest.mark.parametrize("every", [50, 400])
@pytest.mark.parametrize(("scale", "lags"), [(1.0, False), (2.0, True)])
def test_behind_matches_runs_by_step(scale, lags, every, more):
    hook = hl.stop() | hl.when(hl.behind([by_steps(100, 1.1, **more)], min_runs=1))
    assert bool(hl.replay([hook], by_steps(every, scale, **more)).stop_reason) == lags


@pytest.mark.parametrize(("scale", "lags"), [(1.0, False), (2.0, True)])
def test_or_by_epoch_whatever_their_batch_size(scale, lags):
    earlier = [{"epoch": epoch, "step": 10 * epoch, "val_loss": 1.1 / epoch} for epoch in range(2, 21, 2)]
    rows = [{"epoch": epoch, "step": 100 * epoch, "val_loss": scale / epoch} for epoch in range(1, 21)]
    assert bool(hl.replay([hl.stop() | hl.when(hl.behind([earlier], min_runs=1))], rows).stop_reason) == lags
