import math
import random
import signal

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
from torch.nn.functional import cross_entropy

import hooklib as hl

DONE = hl.BatchCompleted


def adam_trainer(*hooks, split=False, **options):
    model = mlp(norm=True)
    parts = [model[:4], model[4]] if split else [model]
    return trainer(
        *hooks, model=model, optimizer=[torch.optim.AdamW(part.parameters(), 0.01) for part in parts], **options
    )


def rollbacks(history):
    return [(one.step, one.reason) for one in history.decisions if one.directive.rollback_tags]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "precision": "fp16", "split": True}], ids=["plain", "mixed"])
@pytest.mark.parametrize("start", [0, 4])
def test_a_rollback_leaves_the_batches_in_between_behind(options, start):
    take = at_batch(start, hl.snapshot(), DONE) if start else hl.snapshot() | hl.on(hl.ModelReady)
    fitted = adam_trainer(take, at_batch(8, hl.rollback(reason="why"), DONE), ema := hl.EMA(0.5), **options)
    history = fitted.fit(data := batches(12), max_epochs=1)
    (reference := adam_trainer(expected := hl.EMA(0.5), **options)).fit(data[:start] + data[8:], max_epochs=1)
    same_weights(fitted.model, reference.model)
    same_weights(ema.averaged_model(), expected.averaged_model())
    each = options.get("accumulate", 1)
    assert (rollbacks(history), history["step"]) == (
        [(8 // each, f"roll back to step {start // each}: why")],
        [12 // each],
    )
    assert "rollback" in [line.get_label() for line in history.plot().lines]


def test_a_rollback_comes_before_a_snapshot_and_then_the_saves_and_rates_go_on():
    at_once = hl.merge(hl.save("then"), hl.snapshot(), hl.rollback(), hl.scale_lr(0.5))
    fitted = slope_trainer(
        at_epoch(1, hl.snapshot()), at_epoch(2, at_once), at_epoch(3, hl.rollback()), checkpoint_dir="run"
    )
    fitted.fit(slopes(1), max_epochs=4)
    assert (hl.load_weights("run", tag="then")["w"].item(), fitted.model.w.item()) == (-1, -1.5)


def test_snapshots_travel_in_checkpoints_and_do_not_flood_the_journal():
    for epochs in (9, 11):
        fitted = slope_trainer(
            hl.snapshot("a") | hl.until(epoch=8), at_epoch(10, hl.rollback("a")), checkpoint_dir="run"
        )
        history = fitted.fit(slopes(1), max_epochs=epochs, resume=True)
    assert (fitted.model.w.item(), [one.count for one in history.decisions]) == (-9, [8, 1])


def test_a_rollback_without_a_snapshot_names_the_hook():
    with pytest.raises(ValueError, match=r"panic asks for a rollback, but no snapshot\('a'\)"):
        trainer(hl.rollback("a") | hl.named("panic")).fit(batches(), max_epochs=1)
    with pytest.raises(ValueError, match="needs a torch model and optimizer"):
        hl.attach([hl.snapshot()])


def test_in_a_replay_they_are_only_journalled():
    hooks = [hl.snapshot() | hl.when(hl.improved()), hl.rollback() | hl.when(hl.plateau(patience=2))]
    assert rollbacks(hl.replay(hooks, {"loss": [2, 1, 3, 3], "step": [5, 10, 15, 20]}))[0][1].startswith(
        "roll back to step 10"
    )


def test_weights_are_needed_before_each_validation_and_save_and_at_the_end():
    watch, seen = recorder(hl.WeightsNeeded, hl.ValidationCompleted, hl.CheckpointSaving, hl.RunCompleted)
    everything, all_seen = recorder(hl.TrainingEvent)
    trainer(watch, everything, checkpoint_dir="run").fit(batches(), batches(), max_epochs=1)
    assert seen[::2] == ["WeightsNeeded"] * 3
    assert (seen[1::2], "WeightsNeeded" in all_seen) == (
        ["ValidationCompleted", "CheckpointSaving", "RunCompleted"],
        False,
    )


def alarms(losses, condition):
    run = hl.attach([hl.TrainingDirective() | hl.when(condition)], emits=[DONE])
    held = []
    for number, loss in enumerate(losses, start=1):
        held += [number] * bool(run.emit(DONE, loss=torch.tensor(loss))[1])
    return held


def test_spike_follows_its_formula():
    healthy = [3.0] * 10 + [1.5, 0.5] * 65
    limit = 1 + 4 * (0.5 + 0.02 * (3 - 1))
    assert alarms(healthy + [limit - 0.01] * 10, hl.spike()) == []
    assert alarms(healthy + [limit + 0.01] * 20 + [1.0] * 10, hl.spike()) == [150, 160]
    assert alarms([1.0] * 20 + [99.0] * 10 + [math.nan] * 10, hl.spike()) == [40]


@pytest.mark.parametrize(
    "curve",
    [
        lambda t, noise: 2 * 0.99**t + abs(noise),
        lambda t, noise: 0.9**t * math.exp(2 * noise),
        lambda t, noise: -t / 50 + noise,
        lambda t, noise: 0.1,
    ],
    ids=["noisy", "near zero", "negative", "constant"],
)
def test_on_a_healthy_run_the_weights_are_those_without_it(curve):
    def fit(*hooks):
        chance = random.Random(0)
        shown = hl.map_loss(lambda loss, event: loss - loss.detach() + curve(event.step, chance.gauss()))
        fitted = adam_trainer(shown, *hooks)
        fitted.model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return fitted.fit(batches(100), batches(1), max_epochs=3, validate_every=7, validate_unit="step"), fitted.model

    (history, model), expected = fit(hl.Recover()), fit()
    assert (history.rows, len(history.decisions) <= 2) == (expected[0].rows, True)
    same_weights(model, expected[1])


def between(first, last, hook):
    return hook | hl.when(lambda event: first <= event.identity.global_batch_step <= last)


DAMAGE = {
    "a burst": (between(73, 76, hl.map_loss(lambda loss, event: 50 * loss)), "the loss has jumped"),
    "NaN": (between(73, 73, hl.map_batch(lambda x, y: (x * torch.nan, y))), "the loss is nan"),
    "a huge input": (between(73, 73, hl.map_batch(lambda x, y: (x * 1e12, y))), "the buffer 1.running_mean has grown"),
    "optimizer state": (
        at_batch(73, lambda e: e.optimizer.state[e.model[0].bias]["exp_avg_sq"].fill_(torch.inf) is None and None),
        "exp_avg_sq 1 of optimizer 0 is not finite",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
@pytest.mark.parametrize("length", [75, 100])
def test_damage_is_undone_also_just_before_the_end(name, length):
    harm, cause = DAMAGE[name]
    fitted = adam_trainer(hl.Recover(), harm)
    history = fitted.fit(data := batches(length), max_epochs=1)
    ((step, reason),) = rollbacks(history)
    assert (step, reason.startswith(f"roll back to step 40: {cause}")) == (min(length, 80), True)
    assert math.isfinite(history["train_loss"][0])
    (reference := adam_trainer()).fit(data[:40] + data[80:], max_epochs=1)
    same_weights(fitted.model, reference.model)


def test_no_validation_best_weights_or_checkpoint_has_the_damage():
    hooks = (
        hl.Recover(),
        DAMAGE["NaN"][0],
        hl.KeepBest(),
        hl.SaveBest(k=9),
        hl.saving_hook | hl.call_every(73, unit="step"),
    )
    fitted = adam_trainer(*hooks, checkpoint_dir="run")
    history = fitted.fit(batches(80), batches(1), max_epochs=1, validate_every=37, validate_unit="step")
    assert all(map(math.isfinite, history["val_loss"]))
    for path in hooks[3].kept[0][1].parent.glob("*.pt"):
        assert all(tensor.isfinite().all() for tensor in hl.load_weights(path).values())


def test_a_lasting_shift_becomes_the_new_normal():
    history = adam_trainer(hl.Recover(), between(61, 999, hl.map_loss(lambda loss, e: loss + 9))).fit(
        batches(250), max_epochs=1
    )
    assert ([step for step, _ in rollbacks(history)], history.stop_reason) == ([70, 80, 90, 100, 110], None)
    assert "new normal" in history.decisions[-1].reason


def test_it_stops_if_nothing_helps():
    fitted = adam_trainer(hl.Recover(max_rollbacks=7), between(31, 999, DAMAGE["NaN"][0].wrapped), precision="fp16")
    with pytest.warns(hl.HooklibWarning, match="overflow even at"):
        history = fitted.fit(batches(250), max_epochs=1)
    assert (len(rollbacks(history)), "7 rollbacks in a row" in history.stop_reason) == (7, True)
    same_weights(fitted.model, mlp(norm=True))


@pytest.mark.parametrize("attempt", [45, 74, 80])
def test_a_run_that_is_broken_between_two_checks_or_at_an_alarm_resumes_exactly(attempt):
    def fit(folder, *hooks):
        saves = hl.saving_hook | hl.call_every(35, unit="step")
        fitted = adam_trainer(hl.Recover(), DAMAGE["a burst"][0], saves, *hooks, checkpoint_dir=folder)
        return fitted.fit(batches(120), max_epochs=1, resume=True), fitted.model

    harm = (lambda: 1 / 0) if attempt == 74 else lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises((SystemExit, ZeroDivisionError)):
        fit("run", at_attempt(attempt, harm))
    (history, model), expected = fit("run"), fit("unbroken")
    assert history == expected[0]
    same_weights(model, expected[1])


@pytest.mark.parametrize("loop", ["steps", "epochs"])
def test_in_your_own_loop(loop):
    def train(data, *hooks):
        model = mlp()
        optimizer = sgd(model, momentum=0.9)
        run = hl.attach(hooks, model=model, optimizer=optimizer, emits=[DONE])
        for number in getattr(run, loop)(len(data) if loop == "steps" else 1):
            for inputs, targets in [data[number - 1]] if loop == "steps" else data:
                optimizer.zero_grad(), (loss := cross_entropy(model(inputs), targets)).backward(), optimizer.step()
                run.emit(DONE, loss=loss)
        return model

    data = batches(70)
    data[54] = (data[54][0] * torch.nan, data[54][1])
    same_weights(train(data, hl.Recover()), train(data[:20] + data[60:]))


def steps_with_losses(hook, losses, model=None, **options):
    """A loop whose one weight counts the updates that stand."""
    model = model or Slope()
    optimizer = sgd(model, 1.0)
    run = hl.attach([hook], model=model, optimizer=optimizer, emits=[DONE], **options)
    for step in run.steps(len(losses)):
        model.w.grad = -torch.ones_like(model.w)
        optimizer.step()
        run.emit(DONE, loss=losses[step - 1])
    return model.w.item(), run.history


def test_only_rollbacks_in_a_row_count_towards_the_stop():
    losses = 6 * ([1.0] * 8 + [math.nan, 1.0])
    weight, history = steps_with_losses(hl.Recover(every=2, snapshot_every=2, max_rollbacks=2), losses)
    assert (weight, history.stop_reason) == (6 * 6, None)


def test_after_a_rollback_a_snapshot_is_trusted_only_after_a_whole_clean_stretch():
    losses = [1.0] * 9 + [math.nan] + [1.0] * 7 + [math.nan]
    assert steps_with_losses(hl.Recover(every=2, snapshot_every=4), losses)[0] == 4


def test_a_second_run_is_not_held_to_the_first_ones_losses():
    recover = hl.Recover()
    steps_with_losses(recover, [1.0] * 50)
    assert steps_with_losses(recover, [9.0] * 50)[0] == 50


def test_a_constant_loss_is_no_spike_although_its_mean_is_rounded():
    for value in (0.1, 0.7, 1.1, 2.3, 1 / 3):
        assert steps_with_losses(hl.Recover(every=3), [value] * 150)[0] == 150


def test_a_mask_is_still_no_alarm_after_a_resume():
    for steps in (15, 40):
        model = Slope()
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        weight, _ = steps_with_losses(hl.Recover(), [1.0] * steps, model, checkpoint_dir="run", resume=True)
        assert weight == steps


def test_a_rollback_that_a_row_asks_for_is_done_when_report_returns():
    model = Slope()
    hooks = [hl.snapshot() | hl.on(hl.ModelReady), hl.rollback() | hl.when(hl.above("loss", 1))]
    run = hl.attach(hooks, model=model, optimizer=(optimizer := sgd(model)))
    for _ in run.epochs(1):
        model(torch.ones(1)).backward()
        optimizer.step()
        run.report(loss=2)
        assert model.w.item() == 0
