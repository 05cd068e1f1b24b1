import pytest
import torch
from kit import Slope, at_attempt, batches, mlp, recorder, sgd, trainer
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR

import hooklib as hl


def hooks():
    clip = hl.TrainingDirective(gradient_clip_norm=0.2) | hl.on(hl.GradientsUnscaled)
    cut = hl.scale_lr(0.5) | hl.call_every(3, unit="step")
    return [clip, cut, at_attempt(2, hl.skip_step()), hl.GradNorm(), hl.GradientNoise(0.01), hl.EMA(0.5)]


def outcome(history, model):
    rows = [{name: row[name] for name in row if "/" not in name} for row in history]
    return rows, history.decisions, {name: value.tolist() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("schedule", [lambda one: hl.Cosine(9), lambda one: ExponentialLR(one, 0.9)])
def test_in_trainer_a_list_equals_one_optimizer(precision, schedule):
    def fit(split, folder, steps):
        model = mlp()
        optimizer = [sgd(model[0], momentum=0.9), sgd(model[4], momentum=0.9)] if split else sgd(model, momentum=0.9)
        scheduler = list(map(schedule, optimizer)) if split else schedule(optimizer)
        options = {"scheduler": scheduler, "schedule_unit": "step", "precision": precision, "checkpoint_dir": folder}
        fitted = trainer(*hooks(), hl.SAM(), model=model, optimizer=optimizer, accumulate=2, **options)
        return outcome(fitted.fit(batches(8), batches(1), max_steps=steps, resume=True), model)

    fit(True, "run", 3)
    assert fit(True, "run", 9) == fit(False, "plain", 9)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("overflowing", [None, 0, 4])
def test_in_your_own_loop_a_list_equals_one_optimizer(fused, order, overflowing):
    def train(split):
        model = mlp()
        optimizers = [sgd(part, fused=fused) for part in ([model[0], model[4]] if split else [model])]
        scaler = torch.GradScaler("cpu", enabled=overflowing is not None)
        own = [hl.scale_lr(0.5) | hl.call_every(3, unit="step"), hl.GradNorm(), hooks()[0], ema := hl.EMA(0.5)]
        own += [hl.skip_step() | hl.on(hl.GradientsUnscaled) | hl.once()]
        run = hl.attach(own, model=model, optimizer=optimizers if split else optimizers[0], scaler=scaler)
        for step in run.steps(8):
            inputs, targets = batches(8)[step - 1]
            model.zero_grad()
            scaler.scale(cross_entropy(model(inputs), targets)).backward()
            if step == 4 and overflowing is not None:
                model[overflowing].bias.grad.fill_(torch.inf)
            for optimizer in optimizers[::order]:
                scaler.step(optimizer)
            scaler.update()
            run.report(loss=scaler.get_scale())
        return outcome(run.history, ema.averaged_model())[::2]  # only a list's hooks hear of every overflow

    assert train(split=True) == train(split=False)


def test_a_cut_reaches_all_of_a_list_whose_schedulers_the_loop_steps():
    model = torch.nn.ModuleList([Slope(), Slope()])
    optimizers = [sgd(part, 1.0) for part in model]
    schedulers = [ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    cut = hl.scale_lr(0.25) | hl.on(hl.OptimizerStepCompleted) | hl.once()
    run = hl.attach([cut], model=model, optimizer=optimizers, scheduler=schedulers)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    for _ in run.steps(3):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        for one in optimizers + schedulers:
            one.step()
    moved = start - torch.nn.utils.parameters_to_vector(model.parameters())
    assert moved.tolist() == [1 + 0.5 * 0.25 + 0.25 * 0.25] * 2


def test_each_event_comes_once_with_the_first_optimizer_and_groups_go_by_index():
    model = mlp()
    optimizers = [sgd(model[0]), sgd(model[4])]
    watch, seen = recorder(hl.GradientsUnscaled, hl.OptimizerStepCompleted, read=lambda event: event.optimizer)
    history = trainer(watch, hl.scale_lr(0.5, group="1/0"), model=model, optimizer=optimizers).fit(
        batches(1), max_epochs=2
    )
    assert (seen, history["lr/0/0"], history["lr/1/0"]) == ([optimizers[0]] * 4, [0.1, 0.1], [0.1, 0.05])


def gan(optimizer, critic_steps=1, hooks=(), **options):
    model = torch.nn.ModuleDict({"g": Slope(), "d": Slope()})
    optimizers = {name: sgd(part, 1.0) for name, part in model.items()}
    run = hl.attach(hooks, model=model, optimizer=optimizer(optimizers), **options)
    for _ in run.epochs(1):
        for name in (["g"] + ["d"] * critic_steps) * 4:
            optimizers[name].zero_grad(), model[name](torch.ones(1)).backward(), optimizers[name].step()
    return model


def test_a_list_of_optimizers_with_their_own_backward_passes_is_an_error():
    with pytest.raises(ValueError, match="backward pass between.*dict"):
        gan(lambda named: list(named.values()))


def test_a_list_under_a_scaler_needs_that_scaler():
    model = mlp()
    scaler = torch.GradScaler("cpu")
    optimizers = [sgd(model[0]), sgd(model[4])]
    with hl.attach([], optimizer=optimizers):
        scaler.scale(model(torch.ones(4)).sum()).backward()
        with pytest.raises(ValueError, match="scaler=scaler"):
            scaler.step(optimizers[0])


def test_a_save_holds_no_half_round():
    with pytest.warns(hl.HooklibWarning, match="run.batches"):
        gan(dict, hooks=[at_attempt(2, hl.save("asked"), hl.OptimizerStepCompleted)], checkpoint_dir="run")
    assert {name: value.item() for name, value in hl.load_weights("run", tag="asked").items()} == {"g.w": -2, "d.w": -2}


def test_calls_are_counted_for_each_optimizer_apart():
    skip = hl.skip_step() | hl.on(hl.OptimizerStepStarting)
    model = gan(dict, hooks=[skip | hl.call_every(2, unit="call"), skip | hl.once()])
    assert (model["g"].w.item(), model["d"].w.item()) == (-1, -2)


def test_when_the_first_rests_for_an_epoch_another_counts_the_steps():
    def train(last):
        model = Slope()
        optimizers = {"adam": sgd(model, 1.0), "lbfgs": sgd(model, 1.0)}
        run = hl.attach([ema := hl.EMA(0.0)], model=model, optimizer=optimizers, checkpoint_dir="run", resume=True)
        for epoch in run.epochs(last):
            model.zero_grad(), model(torch.ones(1)).backward()
            optimizers["adam" if epoch in (1, 6) else "lbfgs"].step()
            run.report(loss=1)
        return run.history["step"], ema.averaged_model().w.item()

    assert train(3) == ([1, 1, 2], -3)
    assert train(6) == ([1, 1, 2, 3, 4, 5], -6)


def test_the_scale_has_a_floor_for_a_list_too():
    first, second = Slope().float(), Slope().float()
    optimizers = [sgd(first), sgd(second)]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)

    def train():
        for _ in range(30):
            second.zero_grad(), first.zero_grad()
            scaler.scale(first.w + second.w * torch.inf).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()

    with hl.attach([], optimizer=optimizers, scaler=scaler), pytest.warns(hl.HooklibWarning, match="overflow even"):
        train()
    assert scaler.get_scale() > 2**-24
    assert (first.w.item(), second.w.item()) == (0, 0)
