"""What is due runs at the next event that can serve it, and what can never run is refused before training."""

import itertools

import pytest
import torch
from kit import Slope, batches, mlp, sgd, trainer
from test_rates import step

import hooklib as hl


@pytest.mark.parametrize("trigger", [hl.MetricsReported, hl.ValidationCompleted])
def test_a_count_of_epochs_that_has_no_row_is_served_by_the_next(trigger):
    seen = []
    run = hl.attach([(lambda event: seen.append(event.epoch)) | hl.on(trigger) | hl.call_every(4)])
    for epoch in run.epochs(13):
        if epoch % 2:
            run.report(val_loss=1.0)
    assert seen == [5, 9, 13]


def test_a_count_that_another_gate_has_held_back_is_not_made_up():
    hook = hl.measure(at=lambda event: event.epoch) | hl.call_every(3) | hl.after(epoch=4)
    assert trainer(hook).fit(batches(), max_epochs=9)["at"] == [6, 9]


def test_a_count_of_steps_is_served_by_the_next_end_of_an_epoch():
    seen = []
    hook = (lambda event: seen.append(event.step)) | hl.on(hl.EpochCompleted) | hl.call_every(7, unit="step")
    trainer(hook).fit(batches(4), max_epochs=6)
    assert seen == [8, 16, 24]


@pytest.mark.parametrize("switch", [hl.freeze, hl.unfreeze])
def test_a_gate_in_steps_on_freezing_just_works(switch):
    model, moved = mlp(), []
    model[0].requires_grad_(switch is hl.freeze)
    run = hl.attach([switch("0") | hl.after(step=2) | hl.once()], model=model, optimizer=(optimizer := sgd(model)))
    for _ in run.steps(5):
        before = model[0].bias.clone()
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        moved.append(not model[0].bias.equal(before))
    assert moved == [switch is hl.freeze] * 3 + [switch is hl.unfreeze] * 2


WAITING = [hl.saving_hook, hl.SWA(2), print | hl.on(hl.EpochStarted) | hl.after(step=3)]


@pytest.mark.parametrize("hook", WAITING, ids=repr)
@pytest.mark.parametrize("loop", [lambda run: run.steps(9), lambda run: run.batches(itertools.count(), steps=9)])
def test_a_loop_without_epochs_refuses_a_hook_that_waits_for_them(hook, loop):
    run = hl.attach([hook], model=(model := mlp()), optimizer=sgd(model), checkpoint_dir="run")
    with run, pytest.raises(ValueError, match="the whole run is one epoch"):
        loop(run)


def test_also_one_that_joins_it_late():
    run = hl.attach([])
    for _ in run.steps(1):
        with pytest.raises(ValueError, match="one epoch"):
            run.hooks.register(print)


def test_a_short_trial_of_a_job_with_epoch_hooks_is_not_refused():
    fitted = trainer(hl.saving_hook | hl.call_every(5), checkpoint_dir="run")
    assert fitted.fit(batches(20), max_steps=3)["step"] == [3]


def test_a_cut_of_all_spares_an_optimizer_that_waits_for_its_turn():
    first, second = sgd(model := Slope(), 1.0), sgd(model, 1.0)
    run = hl.attach([hl.scale_lr(0.5)], optimizer={"first": first, "second": second})
    assert [step(model, first if epoch < 3 else second) for epoch in run.epochs(4)] == [1, 0.5, 1, 0.5]


@pytest.mark.parametrize(("length", "is_refused"), [(20, True), (5, False), (8, False)])
def test_a_one_cycle_that_is_as_long_as_the_updates_must_say_its_unit(length, is_refused):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer := sgd(model := mlp()), 0.1, total_steps=length)
    fitted = trainer(model=model, optimizer=optimizer, scheduler=scheduler)
    if is_refused:
        with pytest.raises(ValueError, match="schedule_unit='step'"):
            fitted.fit(batches(4), max_epochs=5)
    else:
        fitted.fit(batches(4), max_epochs=5)
    assert scheduler.last_epoch == (0 if is_refused else 5)


def test_a_stop_in_a_run_that_validates_by_steps_names_the_step():
    run = hl.attach([hl.EarlyStopping(patience=2)])
    for number in run.steps(100):
        if number % 10 == 0:
            run.report(val_loss=abs(number - 20))
    assert run.history.stop_reason == "val_loss has not improved on 0 (step 20) for 2 checks"
