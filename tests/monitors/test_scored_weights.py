"""Which weights a value has scored, and what a monitor does where nobody can know."""

import contextlib
from pathlib import Path

import pytest
import torch
from kit import Slope, batches, mlp, same_weights, sgd, trainer
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import hooklib as hl


def kept(report, keeper=None, **options):
    """After two updates the live weight is -2, and its average -1.5."""
    model = Slope()
    optimizer = sgd(model, 1.0)
    ema = hl.EMA(0.5)
    with hl.attach(
        [ema, keeper or hl.KeepBest("score", mode="min")], model=model, optimizer=optimizer, **options
    ) as run:
        for _ in run.epochs(1):
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.ones(1)).backward()
                optimizer.step()
            report(run, ema)
    return model.w.item()


def after_taking_the_average(run, ema):
    run.report(score=ema.averaged_model().w)


def twice_after_one_validation(run, ema):
    with run.validating():
        pass
    run.report(other=1.0)
    run.report(score=1.0)


@pytest.mark.parametrize("report", [after_taking_the_average, twice_after_one_validation])
def test_where_nobody_can_know_a_monitor_saves_and_asks(report):
    with pytest.raises(ValueError, match="weights='live' or weights='average'"):
        kept(report, checkpoint_dir="run", metric_names=["score"])
    assert hl.load_weights("run")["w"] == -2
    for weights, expected in {"live": -2, "average": -1.5}.items():
        assert kept(report, hl.KeepBest("score", mode="min", weights=weights), metric_names=["score"]) == expected


def test_a_monitor_that_keeps_no_weights_does_not_ask():
    assert kept(after_taking_the_average, hl.EarlyStopping("score", mode="min")) == -2


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize(("metric", "expected"), [("train_loss", -2), ("val_loss", -1.5)])
def test_a_training_metric_in_a_validations_row_scored_the_live_weights(metric, expected, is_inside):
    def report(run, ema):
        with contextlib.ExitStack() as scope:
            scope.enter_context(run.validating())
            if not is_inside:
                scope.close()
            run.report(train_loss=1.0, val_loss=1.0)

    assert kept(report, hl.KeepBest(metric)) == expected
    kept(report, hl.SaveBest(metric), checkpoint_dir="run")
    assert hl.load_weights("run", tag="best")["w"] == expected


def test_a_hook_under_evaluating_does_not_make_the_loops_own_value_the_averages():
    look = (lambda: None) | hl.evaluating() | hl.on(hl.OptimizerStepCompleted)
    assert kept(lambda run, ema: run.report(val_loss=1.0), hl.chain(look, hl.KeepBest())) == -2


def test_buffers_are_averaged_as_torch_does_it():
    model = mlp(norm=True)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    follow = (lambda: theirs.update_parameters(model)) | hl.on(hl.OptimizerStepCompleted)
    trainer(ema := hl.EMA(0.8), follow, model=model).fit(batches(), max_epochs=2)
    torch.testing.assert_close(ema.averaged_model()[1].running_var, theirs.module[1].running_var)
    assert not torch.allclose(model[1].running_var, theirs.module[1].running_var)


def test_a_buffer_that_is_replaced_at_each_pass_keeps_its_average():
    class Counting(nn.Linear):
        def forward(self, inputs):
            self.passes = self.passes + 1
            return super().forward(inputs)

    model = Counting(4, 3)
    model.register_buffer("passes", torch.zeros(()))
    trainer(ema := hl.EMA(0.5), model=model).fit(batches(3), max_epochs=1)
    assert ema.averaged_model().passes == 2.25


def test_a_mask_that_is_filled_in_mid_run_stays_a_mask():
    model = mlp()
    model.register_buffer("mask", torch.zeros(1))
    fill = (lambda: model.mask.fill_(-torch.inf) is None) | hl.on(hl.OptimizerStepCompleted)
    trainer(ema := hl.EMA(0.9), fill, model=model).fit(batches(), max_epochs=1)
    assert ema.averaged_model().mask == -torch.inf


def test_a_warm_up_is_asked_with_the_count_of_updates_so_far():
    seen = []
    record = (lambda event: seen.append(event.model[0].weight.detach().clone())) | hl.on(hl.OptimizerStepCompleted)
    trainer(ema := hl.EMA(lambda n: n / (n + 1)), record).fit(batches(), max_epochs=1)
    torch.testing.assert_close(ema.averaged_model()[0].weight, torch.stack(seen).mean(0))
    with pytest.raises(ValueError, match=r"decay\(1\)"):
        trainer(hl.EMA(lambda n: 2)).fit(batches(), max_epochs=1)


def test_the_average_of_a_model_with_the_old_weight_norm_can_be_copied():
    with pytest.warns(FutureWarning):
        model = nn.utils.weight_norm(nn.Linear(4, 3))
    trainer(ema := hl.EMA(0.0), model=model).fit(batches(), max_epochs=1)
    same_weights(ema.averaged_model(), model)


def test_a_rollback_and_a_rate_search_take_the_modules_in_the_state_along():
    def step_fn(model, batch):
        teacher.bias.data += 1
        return model(batch[0]).square().mean()

    teacher = nn.Linear(1, 1)
    teacher.bias.data.zero_()
    hooks = hl.snapshot() | hl.on(hl.ModelReady), hl.rollback()
    fitted = trainer(*hooks, loss_fn=None, step_fn=step_fn, state={"nets": [teacher]})
    fitted.find_lr(batches(), start=1e-3, end=1e3, steps=20)
    assert teacher.bias == 0
    fitted.fit(batches(), max_epochs=1)
    assert teacher.bias == 0


def best_epoch_of(keeper, folder, epochs, resume):
    model = nn.Linear(1, 1)
    run = hl.attach([keeper], model=model, checkpoint_dir=folder, resume=resume)
    for epoch in run.epochs(epochs):
        model.bias.data.fill_(epoch)
        run.report(val_loss=abs(epoch - 2))
    return model.bias.item()


@pytest.mark.parametrize("names", [(None, "val_loss"), ("val_loss", None), ("loss", "val_loss")])
def test_the_best_survives_another_way_of_naming_the_metric(names):
    best_epoch_of(hl.KeepBest(names[0]), "run", 4, True)
    assert best_epoch_of(hl.KeepBest(names[1]), "run", 6, True) == 2


def test_the_best_checkpoint_comes_along_to_a_new_folder():
    best_epoch_of(hl.SaveBest(), "old", 4, False)
    best_epoch_of(hl.SaveBest(), "new", 6, "old")
    assert hl.load_weights("new", tag="best")["bias"] == 2
    assert len([*Path().glob("*/best-*")]) == 2
