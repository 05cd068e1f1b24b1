"""The best weights are the ones that earned the best value."""

import contextlib
import copy
import signal
from pathlib import Path

import pytest
import schedulefree
import torch
from kit import Slope, at_epoch, batches, mlp, recorder, same_weights, scripted, sgd, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune

import hooklib as hl


def walk(leave, *more, within=contextlib.nullcontext, **options):
    """The weight is the epoch's number, and the best is 2."""
    model = Slope()
    hook, reasons = recorder(hl.RunCompleted, read=lambda event: event.completion_reason)
    stopper = hl.EarlyStopping(patience=2, restore_best=True)
    run = hl.attach([stopper, hook, *more], model=model, **options)
    with within(run):
        for epoch in run.epochs(10):
            nn.init.constant_(model.w, epoch)
            run.report(val_loss=abs(epoch - 2))
            if leave(run, epoch):
                break
    return model, reasons, stopper


both_ways = pytest.mark.parametrize("within", [contextlib.nullcontext, lambda run: run], ids=["bare", "with run"])


@both_ways
def test_a_break_on_a_stop_is_the_same_as_none(within):
    ends, seen = recorder(hl.EpochCompleted, read=lambda event: event.epoch)
    model, reasons, _ = walk(lambda run, _: run.stopped, ends | hl.call_every(3), within=within, checkpoint_dir="run")
    assert (model.w.item(), reasons, seen, hl.load_weights("run")["w"].item()) == (2, ["stopped"], [3, 4], 4)


@both_ways
def test_any_other_break_restores_the_best_weights_too(within):
    model, reasons, _ = walk(lambda _, epoch: epoch == 3, within=within)
    assert (model.w.item(), reasons) == (2, ["interrupted"])


def test_an_error_at_such_a_close_is_not_lost():
    failing = (lambda: 1 / 0) | hl.on(hl.RunCompleted)
    with pytest.warns(hl.HooklibWarning, match="ZeroDivisionError.*with run"):
        walk(lambda run, _: run.stopped, failing)
    with pytest.raises(ZeroDivisionError):
        walk(lambda run, _: run.stopped, failing, within=lambda run: run)


@pytest.mark.parametrize("patience", [2, 9], ids=["stopped", "at the limit"])
def test_a_signal_as_the_last_epoch_ends_then_fit_again(patience):
    def build(*hooks):
        return trainer(scripted([1, 2, 3]), hl.EarlyStopping(patience=patience, restore_best=True), *hooks)

    (unbroken := build()).fit(batches(), batches(), max_epochs=3)
    fitted = build(at_epoch(3, lambda: signal.raise_signal(signal.SIGINT), hl.MetricsReported))
    with pytest.raises(KeyboardInterrupt):
        fitted.fit(batches(), batches(), max_epochs=3)
    assert fitted.fit(batches(), batches(), max_epochs=3) == unbroken.history
    same_weights(fitted.model, unbroken.model)


@pytest.mark.parametrize("gate", [hl.priority(0), hl.call_every(1)])
def test_the_weights_that_a_context_has_changed_are_the_ones_kept(gate):
    @contextlib.contextmanager
    def shifted(event):
        event.model[4].bias.data[0] += 0.5
        yield
        event.model[4].bias.data[0] -= 0.5

    fitted = trainer(hl.around("validation", shifted) | gate, hl.KeepBest(mode="max"))
    history = fitted.fit(batches(), batches(), max_epochs=3)
    assert fitted.evaluate(batches())["loss"] == max(history["val_loss"])


OPTIMIZERS = {
    "own class": lambda model: schedulefree.SGDScheduleFree(model.parameters(), lr=1.0),
    "wrapper": lambda model: schedulefree.ScheduleFreeWrapper(sgd(model, 1.0)),
}
schedule_free = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=list(OPTIMIZERS))


def val_loss(model):
    return cross_entropy(model(batches(1, seed=2)[0][0]), batches(1, seed=2)[0][1]).item()


def train_epoch(model, optimizer):
    for inputs, targets in batches():
        optimizer.zero_grad(), cross_entropy(model(inputs), targets).backward(), optimizer.step()


@schedule_free
def test_the_trainer_switches_a_schedule_free_optimizer_as_a_hand_written_loop_does(build):
    optimizer, expected = build(reference := mlp()), []
    for _ in range(3):
        optimizer.train(), train_epoch(reference, optimizer), optimizer.eval()
        expected.append(val_loss(reference))
    fitted = trainer(model=(model := mlp()), optimizer=build(model))
    assert fitted.fit(batches(), batches(1, seed=2), max_epochs=3)["val_loss"] == expected
    assert val_loss(model) == pytest.approx(expected[-1])


@schedule_free
def test_its_best_weights_and_its_checkpoints_score_the_best_value_and_resume_exactly(build):
    def fit(folder, **options):
        model = mlp()
        hooks = hl.KeepBest(), hl.save("best") | hl.when(hl.improved()), hl.save("mid") | hl.call_every(6, unit="step")
        fitted = trainer(*hooks, model=model, optimizer=build(model), checkpoint_dir=folder, keep_last=None)
        return fitted.fit(batches(), batches(1, seed=2), max_epochs=6, **options), fitted

    history, fitted = fit("run")
    fitted.optimizer.eval()
    (loaded := mlp()).load_state_dict(hl.load_weights("run", tag="best"))
    assert history.best()["epoch"] < 6
    assert [val_loss(fitted.model), val_loss(loaded)] == pytest.approx([min(history["val_loss"])] * 2)
    assert fit("again", resume=min(Path("run").glob("mid*")))[0] == history


@schedule_free
@pytest.mark.parametrize("reports_in_eval_mode", [True, False])
def test_in_your_own_loop_too(build, reports_in_eval_mode):
    optimizer = build(model := mlp())
    run = hl.attach([hl.KeepBest()], model=model, optimizer=optimizer)
    optimizer.train()
    for _ in run.epochs(6):
        train_epoch(model, optimizer), optimizer.eval()
        value = val_loss(model)
        if not reports_in_eval_mode:
            optimizer.train()
        run.report(val_loss=value), optimizer.train()
    optimizer.eval()
    assert val_loss(model) == pytest.approx(min(run.history["val_loss"]))


def replace(event):
    event.model[4] = nn.Linear(8, 5)
    event.optimizer.add_param_group({"params": event.model[4].parameters()})


def reparametrise(event):
    parametrizations.weight_norm(event.model[4])
    event.optimizer.add_param_group({"params": event.model[4].parametrizations.parameters()})


CHANGES = {
    "replaced": replace,
    "pruned": lambda event: prune.l1_unstructured(event.model[4], "weight", 0.5),
    "reparametrised": reparametrise,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
@pytest.mark.parametrize("epoch", [2, 3])
def test_an_average_follows_the_parameters(change, epoch):
    def fit(*hooks, **options):
        fitted = trainer(at_epoch(epoch, change), *hooks, **options)
        return fitted.fit(batches(), batches(), max_epochs=3), fitted.model

    history, model = fit(hl.EMA(0.0), checkpoint_dir="run")
    assert history["val_loss"] == pytest.approx(fit()[0]["val_loss"])
    same_weights(hl.load_weights("run", averaged=True), model, rtol=1e-6, atol=1e-7)


def test_a_pruned_parameter_keeps_its_average_and_a_mean_says_when_one_starts_anew():
    def average(*hooks):
        trainer(ema := hl.EMA(0.9), *hooks).fit(batches(), max_epochs=2)
        return ema.state_dict()["average"]

    identity = at_epoch(1, lambda event: prune.identity(event.model[4], "weight"))
    assert average(identity)["4.weight_orig"].equal(average()["4.weight"])
    with pytest.warns(hl.HooklibWarning, match=r"4.weight, 4.bias changed in mid-run, so SWA\(1\)"):
        trainer(hl.SWA(1), at_epoch(1, replace)).fit(batches(), max_epochs=2)


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_best_weights_that_no_longer_fit_are_named_and_the_last_stay(change):
    last, seen = recorder(hl.EpochCompleted, read=lambda event: copy.deepcopy(event.model.state_dict()))
    fitted = trainer(scripted([1, 2, 3]), hl.KeepBest(), at_epoch(2, change), last)
    with pytest.raises(ValueError, match=r"KeepBest cannot restore epoch 1.* 4\.(weight|param)"):
        fitted.fit(batches(), batches(), max_epochs=3)
    same_weights(fitted.model, seen[-1])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_parameters_of_any_dtype_are_averaged_and_kept(dtype):
    model = nn.ParameterDict({"w": nn.Parameter(torch.zeros(2).to(dtype)), "other": nn.Parameter(torch.zeros(1))})
    optimizer = torch.optim.SGD([model["other"]])
    run = hl.attach([hl.EMA(0.5), hl.KeepBest()], model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        model["w"].data = torch.full((2,), 2.0 * epoch).to(dtype)
        optimizer.step()
        with run.validating():
            value = abs(model["w"].data.to(torch.complex64)[0] - 3)
        run.report(val_loss=value)
    assert (run.history["val_loss"], model["w"].data.to(torch.complex64).tolist()) == ([1, 0, 1.5], [3, 3])


def test_the_best_value_of_a_parameter_outside_the_model_survives_a_resume():
    def fit(epochs):
        model, outside = Slope(), nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([model.w, outside], lr=1.0)
        run = hl.attach([hl.KeepBest()], model=model, optimizer=optimizer, checkpoint_dir="run", resume=True)
        for epoch in run.epochs(epochs):
            outside.grad = torch.ones(())
            optimizer.step()
            run.report(val_loss=epoch)
        return outside.item()

    assert [fit(2), fit(4)] == [-1, -1]
