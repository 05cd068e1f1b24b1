"""Each algorithm against a hand-written version of its formula."""

import copy

import pytest
import torch
from kit import batches, mlp, recorder, same_weights, scripted, sgd, slope_trainer, slopes, trainer
from torch.nn.functional import cross_entropy, log_softmax, softmax
from torch.optim import swa_utils

import hooklib as hl

CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def by_hand(backward=None, after_step=lambda model: None, after_epoch=lambda model, epoch: None, epochs=2, **options):
    optimizer = sgd(model := mlp(**options))
    for epoch in range(1, epochs + 1):
        for inputs, targets in batches():
            optimizer.zero_grad()
            backward(model, inputs, targets) if backward else cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            after_step(model)
        after_epoch(model, epoch)
    return model


def with_hooks(*hooks, epochs=2, **options):
    fitted = trainer(*hooks, model=mlp(**options))
    fitted.fit(batches(), batches(seed=2), max_epochs=epochs)
    return fitted


def mix(inputs, alpha):
    share, order = torch.distributions.Beta(alpha, alpha).sample().item(), torch.randperm(len(inputs))
    return share * inputs + (1 - share) * inputs[order], share, order


def sam_gradients(model, loss, rho):
    parameters = list(model.parameters())
    first = torch.autograd.grad(loss(model), parameters)
    norm, moved = torch.cat([gradient.flatten() for gradient in first]).norm(), copy.deepcopy(model)
    for parameter, gradient in zip(moved.parameters(), first, strict=True):
        parameter.data += rho * gradient / norm
    return torch.autograd.grad(loss(moved), list(moved.parameters()))


def test_ema():
    reference = swa_utils.AveragedModel(mlp(norm=True), multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    live = by_hand(after_step=reference.update_parameters, norm=True)
    fitted = with_hooks(ema := hl.EMA(0.8, buffers=False), norm=True)
    same_weights(ema.averaged_model(), reference.module, **CLOSE)
    same_weights(fitted.model, live)
    expected = trainer(model=reference.module).evaluate(batches(seed=2))["loss"]
    assert fitted.history["val_loss"][-1] == pytest.approx(expected)


def test_validation_uses_live_weights_until_the_average_starts():
    fitted = slope_trainer(hl.EMA(0.5, start_step=10), checkpoint_dir="run")
    history = fitted.fit(slopes(*[1] * 15), slopes(1), max_epochs=1, validate_every=5, validate_unit="step")
    average = -14 - 0.5**5
    assert (history["val_loss"], fitted.model.w.item()) == ([-5, -10, average], -15)
    assert (hl.load_weights("run")["w"], hl.load_weights("run", averaged=True)["w"]) == (-15, average)


def test_restore_best_puts_back_the_average_that_earned_it_even_with_tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight, ema = model[0].weight, hl.EMA(0.8)
    hook, kept = recorder(hl.EpochCompleted, read=lambda event: ema.averaged_model())
    trainer(scripted([3, 1, 2]), ema, hook, hl.KeepBest(), model=model).fit(batches(), batches(), max_epochs=3)
    same_weights(model, kept[1])


def test_ema_in_your_own_loop():
    model = mlp()
    run = hl.attach([ema := hl.EMA(0.5)], model=model, optimizer=(optimizer := sgd(model)))
    for inputs, targets in batches():
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    live, average = copy.deepcopy(model), ema.averaged_model()
    with run.validating():
        same_weights(model, average)
    same_weights(model, live)
    assert not torch.equal(live[0].weight, average[0].weight)


@pytest.mark.parametrize("own_loader", [False, True])
def test_swa_with_batch_norm(own_loader):
    reference = swa_utils.AveragedModel(mlp(norm=True))
    live = by_hand(
        after_epoch=lambda model, epoch: epoch >= 2 and reference.update_parameters(model), epochs=4, norm=True
    )
    swa_utils.update_bn(batches(), reference)
    fitted = with_hooks(swa := hl.SWA(2, loader=batches() if own_loader else None), epochs=4, norm=True)
    same_weights(swa.averaged_model(), reference.module, **CLOSE)
    same_weights(fitted.model, live)
    expected = trainer(model=reference.module).evaluate(batches(seed=2))["loss"]
    assert fitted.history["val_loss"][-1] == pytest.approx(expected)


def test_sam():
    def backward(model, inputs, targets):
        gradients = sam_gradients(model, lambda net: cross_entropy(net(inputs), targets), 0.5)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient

    same_weights(with_hooks(hl.SAM(0.5), norm=True).model, by_hand(backward, norm=True), **CLOSE)


def test_sam_survives_an_overflow_in_its_first_pass():
    fitted = slope_trainer(hl.SAM(), hl.SkipNonFinite())
    fitted.fit(slopes(torch.inf, 1), max_epochs=1)
    assert fitted.model.w.item() == -1


def test_mixup_until_an_epoch():
    def backward(model, inputs, targets):
        calls.append(None)
        mixed, share, order = mix(inputs, 1.0) if len(calls) <= 4 else (inputs, 1, slice(None))
        outputs = model(mixed)
        (share * cross_entropy(outputs, targets) + (1 - share) * cross_entropy(outputs, targets[order])).backward()

    calls = []
    same_weights(with_hooks(hl.Mixup(1.0) | hl.until(epoch=1)).model, by_hand(backward), **CLOSE)


def test_distill():
    teacher = mlp(dropout=0.5, seed=7)

    def backward(model, inputs, targets):
        outputs, soft = model(inputs), softmax(copy.deepcopy(teacher).eval()(inputs).detach() / 3, 1)
        divergence = (soft * (soft.log() - log_softmax(outputs / 3, 1))).sum(1).mean()
        (0.3 * cross_entropy(outputs, targets) + 0.7 * 9 * divergence).backward()

    same_weights(with_hooks(hl.Distill(teacher, 3, 0.7)).model, by_hand(backward), **CLOSE)
    assert (teacher.training, teacher[0].weight.grad) == (True, None)


def test_gradient_noise():
    def backward(model, inputs, targets):
        cross_entropy(model(inputs), targets).backward()
        for parameter in model.parameters():
            parameter.grad += 0.3 * torch.randn_like(parameter)

    same_weights(with_hooks(hl.GradientNoise(0.3)).model, by_hand(backward), **CLOSE)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_skip_non_finite_keeps_weights_and_means_clean_and_stops_past_its_limit(precision):
    fitted = slope_trainer(hl.SkipNonFinite(2), accumulate=2, precision=precision, metrics={"m": lambda o, t: o})
    history = fitted.fit(slopes(1, 1, 5, torch.nan, 1, 1), max_epochs=1)
    assert (fitted.model.w.item(), history["train_loss"], history["train_m"]) == (-2, [-0.5], [-0.5])
    history = fitted.fit(slopes(*[torch.nan] * 20), max_epochs=2)
    assert (fitted.model.w.item(), history.stop_reason) == (-2, "the gradients were not finite in 3 updates in a row")


def test_a_scaler_that_is_still_backing_off_does_not_stop_the_run():
    model = mlp()
    fitted = trainer(
        hl.SkipNonFinite(1),
        hl.map_loss(lambda loss, _: loss * 100),
        model=model,
        optimizer=sgd(model, 1e-4),
        precision="fp16",
    )
    history = fitted.fit(batches(12), max_epochs=1)
    assert (history.stop_reason, len(history.decisions) > 2, history["step"][0] > 0) == (None, True, True)


def test_freeze_and_unfreeze_also_across_a_resume():
    def build():
        hook, seen = recorder(hl.EpochCompleted, read=lambda event: torch.equal(event.model[0].weight, start))
        hooks = hl.freeze("0.*"), hl.unfreeze("0") | hl.after(epoch=2) | hl.once(), hook
        return trainer(*hooks, checkpoint_dir="run"), seen

    start, unmoved = mlp()[0].weight, []
    for epochs in (1, 3, 4):
        fitted, seen = build()
        fitted.fit(batches(), max_epochs=epochs, resume=True)
        unmoved += seen
    assert (unmoved, fitted.model[0].weight.requires_grad) == ([True, True, False, False], True)


@pytest.mark.parametrize(
    ("hook", "options", "remedy"),
    [
        (hl.freeze("body.*"), {}, "no parameter matches"),
        (hl.unfreeze("body.*") | hl.after(epoch=9), {}, "no parameter matches"),
        (hl.freeze("0.*") | hl.after(epoch=3), {}, "EpochStarted"),
        (hl.Mixup(), {"loss_fn": None, "step_fn": max}, "loss_fn"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(hook, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        trainer(hook, **options).fit(batches(), max_epochs=1)


def test_everything_at_once():
    data, reference = batches(8), mlp()
    optimizer, average = sgd(reference), None
    for window in zip(data[::2], data[1::2], strict=True):
        for parameter in reference.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for inputs, targets in window:
            mixed, share, order = mix(inputs, 1.0)

            def loss(net, mixed=mixed, share=share, order=order, targets=targets):
                outputs = net(mixed)
                mixed_loss = share * cross_entropy(outputs, targets) + (1 - share) * cross_entropy(
                    outputs, targets[order]
                )
                return mixed_loss + 0.1 * net[0].weight.square().sum()

            for parameter, gradient in zip(reference.parameters(), sam_gradients(reference, loss, 0.3), strict=True):
                parameter.grad += gradient / 2
        assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3) > 0.3
        optimizer.step()
        now = copy.deepcopy(reference.state_dict())
        average = {name: 0.7 * average[name] + 0.3 * now[name] for name in now} if average else now
    penalty = hl.map_loss(lambda loss, event: loss + 0.1 * event.model[0].weight.square().sum())
    fitted = trainer(
        penalty, hl.SAM(0.3), hl.Mixup(1.0), ema := hl.EMA(0.7), accumulate=2, clip_norm=0.3, precision="fp16"
    )
    assert fitted.fit(data, max_epochs=1)["step"] == [4]
    same_weights(fitted.model, reference, rtol=0, atol=2e-4)
    same_weights(ema.averaged_model(), average, rtol=0, atol=2e-4)


def test_an_average_can_be_called_by_hand():
    model, ema = torch.nn.Linear(1, 1, bias=False), hl.EMA(0.75)
    for weight in (4.0, 8.0):
        torch.nn.init.constant_(model.weight, weight)
        ema(hl.OptimizerStepCompleted(hl.TrainingAccess(model=model), hl.StepIdentity()))
    assert ema.averaged_model().weight.item() == 5.0
