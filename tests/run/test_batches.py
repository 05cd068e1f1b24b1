"""`run.batches`, `run.loss` and `run.baseline`. The generated jobs in `tests/laws` break and resume them."""

import contextlib
import io
from pathlib import Path

import pytest
import torch
from kit import Slope, at_batch, batches, mlp, recorder, same_weights, sgd, slopes, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import hooklib as hl


def attached(*hooks, model=None, lr=0.1, **options):
    model = model or mlp()
    optimizer = sgd(model, lr)
    run = hl.attach(list(hooks), model=model, optimizer=optimizer, **options)

    def update(inputs, targets, through=run.loss):
        optimizer.zero_grad()
        loss = model(inputs) if isinstance(model, Slope) else cross_entropy(model(inputs), targets)
        through(loss).backward()
        optimizer.step()

    return run, update


def saved_steps():
    return sorted(torch.load(path)["position"]["step"] for path in Path("run").glob("*.pt"))


def test_the_loop_trains_and_reports_as_the_trainer_does():
    data = [*batches(3), *batches(1, size=3)]
    hooks = [hl.map_batch(lambda x, y: (2 * x, y)), hl.map_loss(lambda loss, event: 3 * loss)]
    run, update = attached(*hooks, model=(model := mlp()), clip_norm=0.5)
    for _ in run.epochs(2):
        for batch in run.batches(data):
            update(*batch)
    fitted = trainer(*hooks, clip_norm=0.5)
    assert run.history["train_loss"] == fitted.fit(data, max_epochs=2)["train_loss"]
    same_weights(model, fitted.model)


def test_after_a_resume_the_length_is_what_is_left_and_the_numbers_go_on():
    def train(fails_at=None):
        run, update = attached(hl.saving_hook | hl.call_every(3, unit="step"), checkpoint_dir="run", resume=True)
        numbers = []
        with contextlib.suppress(MemoryError), run:
            for _ in run.epochs(1):
                for batch in (bar := tqdm(run.batches(batches(5)), file=io.StringIO())):
                    numbers.append(run.batch)
                    if run.batch == fails_at:
                        raise MemoryError
                    update(*batch)
        return bar.total, numbers

    assert train(fails_at=5) == (5, [1, 2, 3, 4, 5])
    assert train() == (2, [4, 5])


def test_a_stop_ends_the_batches_and_the_rest_of_the_body_runs():
    run, update = attached(at_batch(2, hl.stop(), hl.BatchCompleted))
    for _ in run.epochs(3):
        for batch in run.batches(batches()):
            update(*batch)
        run.report(val_loss=1.0)
    assert (run.history["step"], run.history["val_loss"]) == ([2], [1.0])


def test_the_mean_is_weighted_and_survives_a_loss_that_is_divided_in_place():
    run, _ = attached()
    for _ in run.epochs(1):
        for value, weight in run.batches([(1.0, 1), (4.0, torch.tensor(2))]):
            loss = run.loss(torch.tensor(value), weight=weight)
            loss /= 10
    assert run.history["train_loss"] == [3.0]


def test_a_reported_train_loss_wins():
    run, update = attached()
    for _ in run.epochs(1):
        for batch in run.batches(batches()):
            update(*batch)
        run.report(train_loss=7.0)
    assert run.history["train_loss"] == [7.0]


def test_a_metric_may_first_be_reported_after_an_epoch_with_only_losses():
    def train(reports_at):
        run, update = attached(hl.EarlyStopping("val_loss"))
        for batch in run.batches(batches(), steps=7):
            update(*batch)
            if run.step == reports_at:
                run.report(val_loss=1.0)
        return run.history

    assert train(reports_at=6).curve("val_loss") == ([6], [1.0])
    with pytest.raises(hl.MetricNotFoundError):
        train(reports_at=None)


def test_by_steps_each_time_through_is_an_epoch_that_the_data_is_told_of():
    class Data(list):
        def set_epoch(self, epoch):
            told.append(epoch)

    told = []
    run, update = attached(model=(model := Slope()), lr=1.0)
    for batch in run.batches(Data(slopes(1, 1)), steps=5):
        update(*batch)
    assert (model.w.item(), run.history["step"], told) == (-5, [2, 4, 5], [0, 1, 2])


MISUSES = {
    "belongs in a pass": lambda run: run.loss(torch.zeros(())),
    "second time in epoch 1.*chain or zip": lambda run: run.batches(batches()),
}


@pytest.mark.parametrize("words", MISUSES)
def test_a_misuse_in_mid_run_saves_and_then_raises(words):
    run, update = attached(checkpoint_dir="run")

    def train():
        for _ in run.epochs(2):
            for batch in run.batches(batches()):
                update(*batch)
            MISUSES[words](run)

    with pytest.raises(ValueError, match=words), run:
        train()
    assert saved_steps() == [4]


@pytest.mark.parametrize("data", [[], iter(())], ids=["list", "iterator"])
def test_empty_data_is_refused(data):
    run, _ = attached()
    with pytest.raises(ValueError, match="has no batch"), run:
        [list(run.batches(data)) for _ in run.epochs(1)]


def test_batches_outside_a_loop_and_a_loss_that_is_a_number_are_refused():
    run, _ = attached()
    with pytest.raises(ValueError, match=r"inside run\.epochs"):
        run.batches(batches())
    with pytest.raises(TypeError, match=r"Leave out \.item"), run:
        [run.loss(1.0) for _ in run.steps(1)]


@pytest.mark.parametrize("hook", [hl.map_loss(lambda loss, event: loss), hl.Recover()], ids=repr)
def test_a_hook_whose_event_never_comes_is_refused_at_the_first_update(hook):
    run, update = attached(hook, model=(model := mlp()))
    with pytest.raises(ValueError, match=r"run\.batches.*run\.loss"), run:
        [update(*batch, through=lambda loss: loss) for _ in run.epochs(1) for batch in batches()]
    same_weights(model, mlp())


@pytest.mark.filterwarnings("ignore:There is nothing to do")
def test_a_baseline_can_be_the_best_and_uses_up_no_epoch():
    def train():
        run, update = attached(hl.KeepBest(), hl.CSVLogger("log.csv"), model=model, checkpoint_dir="run", resume=True)
        run.baseline(val_loss=0.5)
        for _ in run.epochs(2):
            for batch in run.batches(batches()):
                update(*batch)
            run.report(val_loss=1.0)
        return run.history

    model = mlp()
    assert train()["epoch"] == [0, 1, 2]
    same_weights(model, mlp())
    assert train()["epoch"] == hl.History.load("log.csv")["epoch"] == [0, 1, 2]
    assert hl.replay([hl.EarlyStopping(patience=2)], "log.csv").stop_reason


def test_a_baseline_after_an_update_is_refused():
    run, update = attached()
    update(*batches()[0], through=lambda loss: loss)
    with pytest.raises(ValueError, match="before the loop"):
        run.baseline(val_loss=1.0)


def test_validating_first_changes_nothing_else():
    first, plain = trainer(model=mlp(0.5)), trainer(model=mlp(0.5))
    before = first.evaluate(batches(2))["loss"]
    torch.manual_seed(1)
    history = first.fit(batches(), batches(2), max_epochs=2, validate_first=True)
    torch.manual_seed(1)
    assert history["val_loss"] == [before, *plain.fit(batches(), batches(2), max_epochs=2)["val_loss"]]
    same_weights(first.model, plain.model)


def test_lazy_layers_are_trained_and_resumed():
    def fit(folder, epochs):
        torch.manual_seed(0)
        fitted = trainer(model=nn.Sequential(nn.LazyLinear(3)), checkpoint_dir=folder)
        fitted.fit(batches(), max_epochs=epochs, resume=True)
        return fitted.model

    fit("run", 1)
    same_weights(fit("run", 2), fit("unbroken", 2))


def test_the_events_of_a_pass_come_in_order():
    hook, seen = recorder(hl.BatchPrepared, hl.LossComputed, hl.OptimizerStepCompleted, hl.BatchCompleted)
    run, update = attached(hook)
    for batch in run.batches(batches(), steps=1):
        update(*batch)
    assert seen == ["BatchPrepared", "LossComputed", "OptimizerStepCompleted", "BatchCompleted"]
