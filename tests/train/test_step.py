import contextlib

import attrs
import pytest
import torch
from kit import (
    Slope,
    at_attempt,
    at_batch,
    at_epoch,
    batches,
    mlp,
    recorder,
    same_weights,
    sgd,
    slope_trainer,
    slopes,
    trainer,
)

import hooklib as hl
from hooklib import TrainingDirective as Directive


def moves(*hooks, data, epochs=1, precision="fp32", fused=False, **options):
    """How far each update moves a weight under SGD at rate 1, which is its gradient."""
    model = Slope().float()
    hook, weights = recorder(hl.OptimizerStepCompleted, read=lambda event: model.w.item())
    options |= {"optimizer": sgd(model, 1.0, fused=fused), "loss_fn": lambda output, _: output, "precision": precision}
    trainer(*hooks, hook, model=model, **options).fit(data, max_epochs=epochs)
    return pytest.approx([before - after for before, after in zip([0, *weights], weights, strict=False)], rel=1e-5)


class Unsized(list):
    __len__ = None


MODES = pytest.mark.parametrize("mode", [{}, {"precision": "fp16"}, {"precision": "fp16", "fused": True}], ids=str)


def test_events_come_in_the_stated_order():
    hook, seen = recorder(hl.TrainingEvent)
    trainer(hook, accumulate=2, clip_norm=1, checkpoint_dir="run").fit(batches(2), batches(1), max_epochs=1)
    one_pass = "BatchPrepared ForwardCompleted LossComputed BackwardCompleted"
    assert " ".join(seen) == (
        f"ModelReady EpochStarted {one_pass} BatchCompleted {one_pass} GradientsUnscaled GradientsClipped "
        "OptimizerStepStarting OptimizerStepCompleted BatchCompleted ValidationCompleted MetricsReported "
        "EpochCompleted CheckpointSaving CheckpointSaved RunCompleted"
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_gradients_are_said_to_be_scaled_in_fp16_alone(precision):
    hook, seen = recorder(hl.BackwardCompleted, read=lambda event: event.gradients_are_scaled)
    trainer(hook, precision=precision).fit(batches(4), max_epochs=1)
    assert seen == [precision == "fp16"] * 4


@pytest.mark.parametrize(("kind", "expected"), [(list, [False, True]), (iter, [False, False])])
def test_the_last_batch_is_marked_if_the_data_has_a_length(kind, expected):
    hook, seen = recorder(hl.BatchPrepared, read=lambda event: event.metadata["is_last"])
    trainer(hook).fit(kind(batches(2)), max_epochs=1)
    assert seen == expected


def test_payloads():
    hook, seen = recorder(hl.TrainingEvent, read=lambda event: event)
    fitted = slope_trainer(hook, accumulate=2, clip_norm=1, scheduler=hl.Exponential(0.5), schedule_unit="step")
    fitted.fit(slopes(3, 3, 3, 3), max_epochs=1)
    last = {type(event): event for event in seen}
    assert last[hl.BatchPrepared].identity == hl.StepIdentity(1, 4, 4, 1, 1, 2, 0, 1, 1)
    assert (last[hl.LossComputed].loss.item(), last[hl.LossComputed].backward_loss.item()) == pytest.approx((-3, -1.5))
    assert [e.optimizer_step_due for e in seen if type(e) is hl.BackwardCompleted] == [False, True, False, True]
    assert last[hl.GradientsUnscaled].reduced_summary["grad_norm"] == last[hl.GradientsClipped].total_norm == 3
    assert (last[hl.GradientsClipped].max_norm, last[hl.OptimizerStepCompleted].step) == (1, 2)
    assert not last[hl.BatchCompleted].loss.requires_grad
    assert (dict(last[hl.EpochStarted].metrics), list(last[hl.EpochCompleted].metrics)) == ({}, ["train_loss"])
    access = last[hl.RunCompleted].access
    assert (access.model, access.max_epochs, access.extra) == (fitted.model, 1, {})
    assert access.extra is last[hl.ModelReady].access.extra
    assert (access.parameter_catalog["w"].parameter is fitted.model.w, access.parameter_catalog["w"].group_id) == (
        True,
        "0",
    )


def test_an_event_that_nobody_listens_to_is_never_built(monkeypatch):
    built = []
    for kind in (hl.BatchPrepared, hl.LossComputed, hl.GradientsUnscaled, hl.OptimizerStepCompleted, hl.BatchCompleted):
        monkeypatch.setattr(kind, "__init__", lambda event, *args, **kwargs: built.append(event))
    assert len(trainer(repr, clip_norm=1).fit(batches(), max_epochs=1)) == 1
    assert built == []


@MODES
def test_gradients_are_unscaled_and_then_clipped(mode):
    assert moves(data=slopes(10), clip_norm=1, **mode) == [1]


def test_one_unscale_one_clip_and_one_step_for_each_window(monkeypatch):
    unscale, calls = torch.GradScaler.unscale_, []
    monkeypatch.setattr(torch.GradScaler, "unscale_", lambda *args: (calls.append("unscale"), unscale(*args)))
    hook, seen = recorder(hl.GradientsClipped, hl.OptimizerStepCompleted)
    assert moves(hook, data=slopes(*[2] * 8), accumulate=4, clip_norm=1, precision="fp16") == [1, 1]
    assert (calls, seen) == (["unscale"] * 2, ["GradientsClipped", "OptimizerStepCompleted"] * 2)


@MODES
@pytest.mark.parametrize("container", [list, Unsized])
def test_a_window_equals_one_big_batch(mode, container):
    assert moves(data=container(slopes(*[1] * 5)), accumulate=4, epochs=2, **mode) == [1] * 4
    assert moves(data=container(slopes([4], [0, 0, 0])), accumulate=2, **mode) == [1]
    assert moves(data=container(slopes([0, 0, 0], [4])), accumulate=5, **mode) == [1]


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_window_is_weighted_by_the_weight_that_comes_with_the_loss(kind):
    model = Slope()

    def step_fn(model, batch):
        return {"loss": model(torch.tensor(batch[0])), "weight": kind(batch[1])}

    trainer(model=model, optimizer=sgd(model, 1.0), loss_fn=None, step_fn=step_fn, accumulate=3).fit(
        [(9.0, 0), (4.0, 1), (0.0, 3)], max_epochs=1
    )
    assert model.w.item() == pytest.approx(-1)


def test_a_step_hook_counts_updates_not_batches():
    seen = []
    hook = (lambda event: seen.append(event.identity.batch)) | hl.call_every(2, unit="step")
    trainer(hook, accumulate=4).fit(batches(16), max_epochs=1)
    assert seen == [8, 16]


@MODES
class TestDirectivesUnderAccumulation:
    DATA = slopes(1, 3, 5, 7, 9, 11)

    def test_skip_every_third_update(self, mode):
        skip = hl.skip_step() | hl.on(hl.OptimizerStepStarting) | hl.call_every(3)
        assert moves(skip, data=slopes(*range(1, 11)), **mode) == [1, 2, 4, 5, 7, 8, 10]
        assert moves(skip, data=self.DATA, accumulate=2, epochs=2, **mode) == [2, 6, 2, 6]

    @pytest.mark.parametrize("kind", [hl.BatchPrepared, hl.ForwardCompleted, hl.LossComputed])
    def test_skip_a_batch(self, mode, kind):
        skips = [at_batch(number, Directive(skip_batch=True), kind) for number in (2, 6)]
        assert moves(*skips, data=self.DATA, accumulate=3, **mode) == [13 / 3, 9]

    def test_defer_an_update_but_never_past_the_epoch(self, mode):
        defers = [at_batch(number, Directive(defer_step=True), hl.BackwardCompleted) for number in (2, 5, 6)]
        assert moves(*defers, data=self.DATA, accumulate=2, **mode) == [3, 9]

    def test_end_or_skip_an_epoch(self, mode):
        end = Directive(end_epoch=True)
        hooks = at_batch(3, end, hl.BatchCompleted), at_epoch(2, end, hl.EpochStarted)
        assert moves(*hooks, data=self.DATA, accumulate=2, epochs=3, **mode) == [2, 5, 2, 6, 10]

    def test_a_clip_lasts_for_one_update(self, mode):
        hooks = at_batch(1, Directive(gradient_clip_norm=0.5)), at_attempt(2, Directive(disable_gradient_clipping=True))
        assert moves(*hooks, data=self.DATA, accumulate=2, clip_norm=1, **mode) == [0.5, 6, 1]

    def test_skip_a_scheduler_step(self, mode):
        hold, options = Directive(skip_scheduler_step=True), {"scheduler": hl.Exponential(0.5), "accumulate": 2, **mode}
        assert moves(at_attempt(1, hold), data=slopes(*[1] * 6), schedule_unit="step", **options) == [1, 1, 0.5]
        assert moves(at_epoch(2, hold), data=slopes(1, 1), epochs=3, **options) == [1, 0.5, 0.5]


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_moves_neither_optimizer_nor_schedule_nor_average(fused):
    model = Slope().float()
    options = {
        "scheduler": hl.Exponential(0.5),
        "schedule_unit": "step",
        "precision": "fp16",
        "loss_fn": lambda o, _: o.nan_to_num(),
    }
    hook, seen = recorder(hl.OptimizerStepStarting, read=lambda event: event.skip_optimizer_step)
    fitted = trainer(
        ema := hl.EMA(0.5), hook, model=model, optimizer=sgd(model, 1.0, momentum=0.5, fused=fused), **options
    )
    history = fitted.fit(slopes(1e36, 1, 1), max_epochs=1)
    assert (seen, history["step"], history["lr"], model.w.item()) == ([True, False, False], [2], [0.5], -1.75)
    assert (ema.count, ema.averaged_model().w.item()) == (2, -1.375)


def test_the_scale_has_a_floor():
    with pytest.warns(hl.HooklibWarning):
        assert moves(data=slopes(*[torch.nan] * 200, 1), precision="fp16") == [1]


def test_a_nan_written_after_unscaling_never_reaches_the_weights():
    spoil = at_attempt(1, lambda event: event.model.w.grad.fill_(torch.nan), hl.OptimizerStepStarting)
    assert moves(spoil, data=slopes(1, 2), precision="fp16") == [2]


def test_clipping_follows_edits_of_the_gradients():
    assert moves((lambda e: e.model.w.grad.mul_(100)) | hl.on(hl.GradientsUnscaled), data=slopes(1), clip_norm=2) == [2]


def test_changed_events_reach_the_loop():
    def changing(kind, field, change):
        return (lambda event: attrs.evolve(event, **{field: change(getattr(event, field))})) | hl.on(kind)

    hooks = [
        hl.map_batch(lambda x, y: (x + 1, y)),
        changing(hl.ForwardCompleted, "outputs", lambda outputs: outputs * 2),
        hl.map_loss(lambda loss, event: loss + event.model.w),
        changing(hl.LossComputed, "backward_loss", lambda loss: loss * 10),
        hl.map_loss(lambda loss, event: loss + 3 * event.model.w),
    ]
    assert moves(*hooks, data=slopes(1, 1), accumulate=2) == [((1 + 1) * 2 + 1) * 10 + 3]


@pytest.mark.parametrize(
    ("hooks", "problem"),
    [
        (
            [hl.Hook(lambda e: hl.skip_step(), "tardy")],
            "tardy asks for skip_optimizer_step at EpochCompleted.*too late",
        ),
        ([hl.Hook(lambda e: Directive(gradient_clip_norm=1), "tardy") | hl.on(hl.GradientsClipped)], "tardy.*too late"),
        (
            [
                at_batch(1, Directive(gradient_clip_norm=1)) | hl.named("a"),
                at_attempt(1, Directive(disable_gradient_clipping=True)) | hl.named("b"),
            ],
            "a and b conflict",
        ),
        ([hl.wrap_step(lambda event, forward_backward: None) | hl.named("lazy")], "lazy never called forward_backward"),
        ([print | hl.capture("0.weight")], "no module '0.weight'"),
    ],
)
def test_errors_name_the_hooks(hooks, problem):
    with pytest.raises(ValueError, match=problem):
        trainer(*hooks).fit(batches(), max_epochs=1)


def test_captured_activations_can_feed_the_loss():
    def keep(event):
        event.access.extra["hidden"] = event.captures["2"]

    fitted = trainer(keep | hl.capture("2"), hl.map_loss(lambda loss, event: event.access.extra["hidden"].sum()))
    fitted.fit(data := batches(1), data, max_epochs=1)
    optimizer = sgd(reference := mlp())
    reference[:3](data[0][0]).sum().backward()
    optimizer.step()
    same_weights(fitted.model, reference)
    assert not fitted.model[2]._forward_hooks


def test_wrappers_nest_and_each_loss_hook_applies_once_a_pass():
    log = []

    def twice(name):
        def wrapper(event, forward_backward):
            log.append(name)
            forward_backward(), forward_backward()

        return hl.wrap_step(wrapper)

    tenfold = hl.map_loss(lambda loss, event: loss * 10) | hl.call_every(2)
    assert moves(twice("outer"), twice("inner"), tenfold, data=slopes(1, 1)) == [4, 40]
    assert log == ["outer", "inner", "inner"] * 2


def logging_contexts(log):
    @contextlib.contextmanager
    def logged(name):
        log.append(f"<{name}")
        try:
            yield
        except ZeroDivisionError:
            log.append(f"{name}!")  # and tries to swallow it
        else:
            log.append(f"{name}>")

    return [hl.around(scope, lambda scope=scope: logged(scope)) for scope in ("batch", "validation", "epoch", "run")]


def test_contexts_wrap_their_scopes():
    trainer(*logging_contexts(log := [])).fit(batches(2), batches(1), max_epochs=1)
    assert " ".join(log) == "<run <epoch <batch batch> <batch batch> <validation validation> epoch> run>"


@pytest.mark.parametrize("culprit", ["hook", "model"])
def test_contexts_unwind_when_something_raises(culprit):
    model, (hook, seen) = mlp(), recorder(hl.RunCompleted, read=lambda event: event.completion_reason)
    if culprit == "model":
        model.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer(*logging_contexts(log := []), hook, (lambda: 1 / 0) | hl.on(hl.LossComputed), model=model).fit(
            batches(), batches(), max_epochs=1
        )
    assert (" ".join(log), seen) == ("<run <epoch <batch batch! epoch! run!", ["failed"])
