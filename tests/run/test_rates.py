"""Real rates are read off the weights: with a gradient of 1, each step moves a weight by its rate."""

import copy

import pytest
import torch
from kit import Slope, at_epoch, recorder, sgd, slope_trainer, slopes, trainer
from torch.optim import lr_scheduler as torchs

import hooklib as hl

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter")
SCHEDULERS = {
    "step": lambda o: torchs.StepLR(o, 2, 0.7),
    "lambda": lambda o: torchs.LambdaLR(o, lambda t: 1 / (1 + t)),
    "linear": lambda o: torchs.LinearLR(o, 0.2, total_iters=6),
    "cosine": lambda o: torchs.CosineAnnealingLR(o, 12, eta_min=0.1),
    "warm restarts": lambda o: torchs.CosineAnnealingWarmRestarts(o, 4),
    "cyclic": lambda o: torchs.CyclicLR(o, 0.1, 1, step_size_up=3, cycle_momentum=False),
    "one cycle": lambda o: torchs.OneCycleLR(o, 1.0, total_steps=12, cycle_momentum=False),
    "sequential": lambda o: torchs.SequentialLR(
        o, [torchs.LinearLR(o, 0.5, total_iters=3), torchs.ExponentialLR(o, 0.8)], [5]
    ),
    "chained": lambda o: torchs.ChainedScheduler([torchs.ConstantLR(o, 0.5, 4), torchs.ExponentialLR(o, 0.9)]),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.2, anneal_epochs=6),
}


def step(model, optimizer):
    before = model.w.item()
    optimizer.zero_grad()
    model(torch.ones(1)).backward()
    optimizer.step()
    return before - model.w.item()


def rates_used(hooks, make=lambda o: None, loop="Trainer", epochs=10, lr=1.0):
    model = Slope()
    optimizer = sgd(model, lr)
    scheduler, used = make(optimizer), []
    if loop == "Trainer":
        hook, weights = recorder(hl.OptimizerStepCompleted, read=lambda event: model.w.item())
        fitted = trainer(*hooks, hook, model=model, optimizer=optimizer, loss_fn=lambda o, _: o, scheduler=scheduler)
        history = fitted.fit(slopes(1), slopes(0), max_epochs=epochs)
        used = [before - after for before, after in zip([0, *weights], weights, strict=False)]
    else:
        run = hl.attach(hooks, optimizer=optimizer, scheduler=None if loop == "unknown" else scheduler)
        for _ in run.epochs(epochs):
            announced = run.lr[0]
            used.append(step(model, optimizer))
            assert announced == pytest.approx(used[-1])
            if loop == "before":
                scheduler.step()
            run.report(val_loss=0)
            if loop in ("after", "unknown"):
                scheduler.step()
        history = run.history
    assert history["lr"] == pytest.approx(used)
    return used


@pytest.mark.parametrize("loop", ["Trainer", "before", "after", "unknown"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_cuts_compound_on_top_of_every_torch_scheduler(name, loop):
    plain = rates_used([], SCHEDULERS[name], "after")
    cuts = [at_epoch(epoch, hl.scale_lr(0.5), hl.MetricsReported) for epoch in (2, 6)]
    factors = [1] * 2 + [0.5] * 4 + [0.25] * 4
    assert rates_used(cuts, SCHEDULERS[name], loop) == pytest.approx(
        [a * b for a, b in zip(plain, factors, strict=True)]
    )


@pytest.mark.parametrize("loop", ["Trainer", "before", "after"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_restarts_are_exact_and_keep_the_cuts(name, loop):
    plain = rates_used([], SCHEDULERS[name], "after")
    hooks = [at_epoch(1, hl.scale_lr(0.5)), hl.restart_schedule() | hl.on(hl.MetricsReported) | hl.call_every(7)]
    expected = [plain[0]] + [rate / 2 for rate in (plain[1:7] + plain[:7] + plain[:2])]
    assert rates_used(hooks, SCHEDULERS[name], loop, epochs=16) == pytest.approx(expected)


@pytest.mark.parametrize("lr", [1.0, torch.tensor(1.0)])
@pytest.mark.parametrize("loop", ["Trainer", "own"])
def test_a_flat_metric_halves_the_rate_every_second_epoch(loop, lr):
    hook = hl.ReduceLROnPlateau(patience=2, factor=0.5)
    assert rates_used([hook], loop=loop, epochs=8, lr=copy.copy(lr) * 1) == [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]


def test_each_group_restarts_from_its_own_base():
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": lr} for lr in (0.1, 1.0)]
    optimizer = torch.optim.SGD(groups)
    run = hl.attach([at_epoch(5, hl.restart_schedule())], optimizer=optimizer, scheduler=hl.Cosine(4))
    for _ in run.epochs(8):
        optimizer.step()
        run.report(loss=1)
    assert run.history["lr"][4:] == pytest.approx([0, 0.1, 0.0854, 0.05], abs=1e-4)
    assert run.history["lr/1"][4:] == pytest.approx([0, 1, 0.854, 0.5], abs=1e-3)


def test_the_rate_climbs_between_restarts_with_a_warm_up():
    used = rates_used([hl.RestartScheduleOnPlateau(patience=3)], lambda o: hl.Constant() | hl.warmup(4))
    assert used == [0.25, 0.5, 0.75, 1, 0.25, 0.5, 0.75, 0.25, 0.5, 0.75]


def test_a_per_step_schedule_restarts_at_the_next_update():
    restart = hl.restart_schedule() | hl.call_every(3, unit="step")
    fitted = slope_trainer(restart, scheduler=hl.Exponential(0.5), schedule_unit="step")
    assert fitted.fit(slopes(*[1] * 5), max_epochs=1, report_every=1)["lr"] == [1, 0.5, 0.25, 1, 0.5]


def test_min_lr_limits_a_cut_but_not_the_schedule():
    used = rates_used([hl.scale_lr(0.1, min_lr=0.3)], lambda o: hl.Exponential(0.5), epochs=4)
    assert used == pytest.approx([1, 0.15, 0.075, 0.0375])


@pytest.mark.parametrize("make", [lambda o: hl.Exponential(0.5), lambda o: torchs.LambdaLR(o, lambda t: 0.5**t)])
def test_setting_lr_sets_the_base_and_clears_the_cuts(make):
    setting = hl.TrainingDirective(parameter_group_updates={"all": {"lr": 8}})
    assert rates_used([at_epoch(1, hl.scale_lr(0.1)), at_epoch(2, setting)], make, epochs=4) == pytest.approx(
        [1, 0.05, 2, 1]
    )


def test_a_write_from_outside_counts_as_the_schedules_value_even_if_it_looks_the_same():
    model, used = Slope(), []
    run = hl.attach([at_epoch(2, hl.scale_lr(0.5))], optimizer=(optimizer := sgd(model, 1.0)))
    for epoch in run.epochs(4):
        optimizer.param_groups[0]["lr"] = 0.5 ** (epoch - 1)
        used.append(step(model, optimizer))
    assert used == [1, 0.5, 0.125, 0.0625]


def test_param_groups_show_the_real_rate_between_steps():
    fitted = slope_trainer(hl.scale_lr(0.5), scheduler=hl.Exponential(0.1))
    fitted.fit(slopes(1), max_epochs=2)
    assert fitted.optimizer.param_groups[0]["lr"] == pytest.approx(0.0025)


@pytest.mark.parametrize("make", [lambda o: None, lambda o: hl.Constant(), lambda o: torchs.LambdaLR(o, lambda t: 1)])
def test_a_group_added_in_mid_run_joins_with_factor_one(make):
    model = Slope()
    optimizer = sgd(model, 1.0)

    def add(event):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 4.0, "name": "new"})

    hooks = hl.scale_lr(0.5), at_epoch(2, add, hl.EpochStarted)
    fitted = trainer(*hooks, model=model, optimizer=optimizer, loss_fn=lambda o, _: o, scheduler=make(optimizer))
    history = fitted.fit(slopes(1), max_epochs=3)
    assert (history["lr"], history["lr/new"]) == ([1, 0.5, 0.25], [4, 2])


def test_a_restart_keeps_other_hooks_changes():
    model = Slope()
    scheduler = torchs.OneCycleLR(optimizer := sgd(model, momentum=0.9), 1.0, total_steps=9)
    decay = hl.TrainingDirective(parameter_group_updates={"all": {"weight_decay": 0.5}})
    run = hl.attach([at_epoch(1, decay), at_epoch(2, hl.restart_schedule())], optimizer=optimizer, scheduler=scheduler)
    for _ in run.epochs(2):
        step(model, optimizer)
        scheduler.step()
    assert (optimizer.param_groups[0]["weight_decay"], optimizer.param_groups[0]["momentum"]) == (0.5, 0.95)


def test_a_new_run_on_the_same_optimizer_starts_its_schedule_from_the_base():
    optimizer = sgd(Slope(), 1.0)
    for _ in range(2):
        run = hl.attach([], optimizer=optimizer, scheduler=hl.Cosine(2))
        assert [run.lr[0] for _ in run.epochs(3)] == [1, 0.5, 0]


def test_what_is_refused():
    optimizer = sgd(Slope())
    with pytest.raises(TypeError, match="hooklib.ReduceLROnPlateau"):
        hl.attach([], optimizer=optimizer, scheduler=torchs.ReduceLROnPlateau(optimizer))
    with pytest.raises(ValueError, match="another optimizer"):
        hl.attach([], optimizer=sgd(Slope()), scheduler=(scheduler := torchs.StepLR(optimizer, 1)))
    with pytest.raises(ValueError, match="pass scheduler="):
        hl.attach([hl.restart_schedule()], optimizer=optimizer)
    with pytest.raises(ValueError, match="at t=0 must be a number"):
        hl.attach([], optimizer=sgd(Slope()), scheduler=lambda base, t: -1.0)
    optimizer.step(), scheduler.step()
    with pytest.raises(ValueError, match="already moved"):
        hl.attach([hl.restart_schedule()], optimizer=optimizer, scheduler=scheduler).report(loss=1)


def test_a_cut_can_name_all_groups_of_one_optimizer():
    optimizers = {name: torch.optim.SGD([{"params": Slope().w} for _ in range(2)], lr=1.0) for name in "gd"}
    with hl.attach([hl.scale_lr(0.5, group="d/all")], optimizer=optimizers) as run:
        run.report(loss=1)
        assert run.lr == [1, 1, 0.5, 0.5]


def test_an_epoch_without_an_update_shows_the_rate_as_it_stands():
    skip = hl.skip_step() | hl.on(hl.GradientsUnscaled) | hl.after(epoch=1)
    assert slope_trainer(skip, hl.scale_lr(0.5)).fit(slopes(1), max_epochs=3)["lr"] == [1, 0.5, 0.25]


def test_a_restart_holds_the_schedule_for_one_epoch_that_has_no_update():
    restart = at_epoch(2, hl.restart_schedule())
    skip = at_epoch(3, hl.TrainingDirective(end_epoch=True), hl.EpochStarted)
    fitted = slope_trainer(restart, skip, scheduler=hl.Exponential(0.5))
    fitted.fit(slopes(1), max_epochs=5)
    assert fitted.model.w.item() == -(1 + 0.5 + 0.5 + 0.25)


def test_a_restart_survives_a_save_before_the_epochs_end():
    def attached():
        model = Slope()
        restart = at_epoch(2, hl.restart_schedule(), hl.MetricsReported)
        return hl.attach([restart], model=model, optimizer=sgd(model, 1.0), scheduler=hl.Exponential(0.5))

    for _ in (run := attached()).epochs(2):
        run.report(loss=1)
        state = copy.deepcopy(run.state_dict())
    (run := attached()).load_state_dict(state)
    assert [run.lr for _ in run.epochs(4)] == [[1], [0.5]]
