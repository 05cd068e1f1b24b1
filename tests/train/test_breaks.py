"""A broken run equals the unbroken one, and looking changes nothing."""

import contextlib
import dataclasses
import itertools
import signal
from pathlib import Path

import pytest
import torch
from kit import at_batch, batches, dataset, loader, mlp, recorder, same_weights, sgd, slope_trainer, slopes, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import hooklib as hl
from hooklib.core.events import EVENTS

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def raises_once(kind, call=2):
    calls = itertools.count(1)

    def fail(event):
        if next(calls) == call:
            raise MemoryError

    return fail | hl.on(kind)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["alone", "persistent"])
@pytest.mark.parametrize("look", ["SWA", "SWA's own loader", "validation", "evaluate"])
def test_a_pass_over_the_training_loader_in_mid_epoch_changes_nothing(kind, workers, look):
    def fit(looks):
        data = kind(dataset(40), 4, shuffle=True, generator=torch.Generator().manual_seed(0), **workers)
        hooks = {
            "SWA": [hl.SWA(1)],
            "SWA's own loader": [hl.SWA(1, loader=data)],
            "evaluate": [(lambda: fitted.evaluate(data) and None) | hl.call_every(7, unit="step")],
        }
        fitted = trainer(*hooks.get(look, []) * looks, model=mlp(norm=True))
        val = data if look == "validation" and looks else batches(1)
        assert fitted.fit(data, val, max_epochs=2, validate_every=7, validate_unit="step")["step"] == [7, 10, 14, 20]
        return fitted.model

    same_weights(fit(looks=True), fit(looks=False))


def test_one_generator_for_the_training_and_the_validation_loader():
    def fit(folder, *hooks):
        generator = torch.Generator().manual_seed(0)
        data = [loader(shuffle=True, generator=generator) for _ in range(2)]
        fitted = trainer(*hooks, checkpoint_dir=folder)
        return fitted.fit(*data, max_epochs=3, validate_every=3, validate_unit="step", resume=True)

    with pytest.raises(SystemExit):
        fit("run", at_batch(7, sigterm))
    assert fit("run") == fit("unbroken")


def test_a_stream_with_a_short_last_window_gets_no_extra_row():
    class Stream:
        def __iter__(self):
            return iter(batches(3))

    def fit(folder, *hooks):
        fitted = trainer(*hooks, accumulate=2, checkpoint_dir=folder)
        return fitted.fit(Stream(), batches(1), max_epochs=2, report_every=1, resume=True)

    with pytest.raises(SystemExit):
        fit("run", at_batch(3, sigterm))
    assert fit("run") == fit("unbroken")


def with_a_learned_scale(*hooks, **options):
    model = mlp()
    scale = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.3)
    return trainer(
        *hooks, model=model, optimizer=optimizer, loss_fn=lambda o, y: cross_entropy(o * scale, y), **options
    )


def test_a_parameter_outside_the_model_is_saved():
    with_a_learned_scale(checkpoint_dir="run").fit(batches(), max_epochs=1)
    resumed = with_a_learned_scale(checkpoint_dir="run").fit(batches(), max_epochs=2, resume=True)
    assert resumed == with_a_learned_scale().fit(batches(), max_epochs=2)


def test_a_parameter_outside_the_model_is_restored_with_the_best_weights():
    fitted = with_a_learned_scale(hl.KeepBest())
    losses = fitted.fit(batches(), batches(seed=2), max_epochs=9)["val_loss"]
    assert fitted.evaluate(batches(seed=2))["loss"] == min(losses) != losses[-1]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", [kind for kind in EVENTS if kind not in (hl.ModelReady, hl.RunCompleted)])
@pytest.mark.parametrize("place", [0, 9], ids=["first", "last"])
def test_after_an_error_at_any_event_fit_loses_and_doubles_nothing(kind, place, precision):
    def fit(folder, *breakers):
        passes = (hl.ForwardCompleted, hl.LossComputed, hl.ModelReady, hl.RunCompleted)
        watch, seen = recorder(*(one for one in EVENTS if one not in passes))
        hooks = [hl.scale_lr(0.9) | hl.on(kind), hl.save("each"), watch]
        hooks[place:place] = breakers
        fitted = trainer(*hooks, accumulate=2, precision=precision, checkpoint_dir=folder, keep_last=None)
        with pytest.raises(MemoryError) if breakers else contextlib.nullcontext():
            fitted.fit(batches(), batches(1), max_epochs=3)
        if breakers:
            fitted.fit(batches(), batches(1), max_epochs=3)
        return fitted, seen, sorted(path.name for path in folder.iterdir())

    broken, *seen = fit(Path("run"), raises_once(kind))
    unbroken, *expected = fit(Path("unbroken"))
    assert (broken.history, seen) == (unbroken.history, expected)
    same_weights(broken.model, unbroken.model)


def test_a_hook_that_raises_again_raises_until_it_is_removed():
    fitted = trainer(at_batch(2, lambda: 1 / 0, hl.BatchCompleted))
    for _ in range(3):
        with pytest.raises(ZeroDivisionError) as caught:
            fitted.fit(batches(), max_epochs=1)
    assert "trainer.hooks.remove('<lambda>')" in caught.value.__notes__[0]
    fitted.hooks.remove("<lambda>")
    assert fitted.fit(batches(), max_epochs=1) == trainer().fit(batches(), max_epochs=1)


def test_a_batch_that_raises_again_raises_until_it_is_skipped_as_its_note_says():
    good = batches(3)
    data = [good[0], (torch.ones(8, 5), good[0][1]), *good[1:]]
    fitted = trainer()
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shapes") as caught:
            fitted.fit(data, max_epochs=1)
    eval(caught.value.__notes__[-1].partition(" after ")[2], {"trainer": fitted, "hl": hl})
    expected = trainer()
    assert fitted.fit(data, max_epochs=1).rows == expected.fit(good, max_epochs=1).rows
    same_weights(fitted.model, expected.model)


@pytest.mark.parametrize("read", [1, 14, 40])
def test_after_an_error_in_the_data_fit_goes_on_exactly(read):
    class Flaky(Dataset):
        def __init__(self, failing):
            self.dataset, self.reads, self.failing = dataset(), itertools.count(1), failing

        def __len__(self):
            return len(self.dataset)

        def __getitem__(self, index):
            if next(self.reads) == self.failing:
                raise OSError
            return self.dataset[index]

    expected = trainer(model=mlp(0.3), accumulate=3).fit(DataLoader(Flaky(0), 4, shuffle=True), max_epochs=2)
    fitted = trainer(model=mlp(0.3), accumulate=3)
    data = DataLoader(Flaky(read), 4, shuffle=True)
    with pytest.raises(OSError):  # noqa: PT011
        fitted.fit(data, max_epochs=2)
    assert fitted.fit(data, max_epochs=2) == expected


def test_an_error_in_a_pass_that_has_drawn_random_numbers_says_that_it_is_not_exact():
    fitted = trainer(raises_once(hl.LossComputed), model=mlp(0.3))
    with pytest.raises(MemoryError):
        fitted.fit(batches(), max_epochs=1)
    with pytest.warns(hl.HooklibWarning, match="not exact.*batch 2"):
        assert fitted.fit(batches(), max_epochs=1)["step"] == [4]


@pytest.mark.filterwarnings("ignore:.*no epoch has ended so far")
@pytest.mark.parametrize("anew", [False, True])
def test_an_epoch_that_limits_cut_short_counts_once(anew):
    def fit(folder, limits):
        fitted = None
        for limit in limits:
            if anew or not fitted:
                fitted = trainer(swa := hl.SWA(1), hl.scale_lr(0.5), checkpoint_dir=folder)
            fitted.fit(batches(), max_steps=limit, resume=anew)
        return swa

    broken, unbroken = fit("run", [1, 2, 3, 6, 8]), fit("unbroken", [8])
    assert broken.count == unbroken.count == 2
    same_weights(broken.averaged_model(), unbroken.averaged_model())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_a_quantization_aware_model_resumes():
    def fit(folder, epochs):
        model = mlp()
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        fitted = trainer(model=torch.ao.quantization.prepare_qat(model), checkpoint_dir=folder)
        return fitted.fit(batches(), max_epochs=epochs, resume=True)

    fit("run", 1)
    assert fit("run", 2) == fit("unbroken", 2)


def test_going_back_to_before_a_hook_added_a_group():
    def build(*hooks, **options):
        def add(event):
            model.zero_grad()
            event.optimizer.add_param_group({"params": model[4].parameters()})

        model = mlp()
        adding = add | hl.on(hl.EpochStarted) | hl.after(epoch=1) | hl.once()
        return trainer(adding, *hooks, model=model, optimizer=sgd(model[0]), **options)

    fitted = build(hl.saving_hook, raises_once(hl.BatchCompleted, 6), checkpoint_dir="run")
    with pytest.raises(MemoryError):
        fitted.fit(batches(), max_epochs=3)
    assert fitted.fit(batches(), max_epochs=3, resume=True).rows == build().fit(batches(), max_epochs=3).rows


def test_evaluating_the_saved_weights_again_is_no_new_check():
    def train(folder, last):
        model = mlp()
        optimizer = sgd(model)
        stopper = hl.EarlyStopping(patience=99)
        with hl.attach([stopper], model=model, optimizer=optimizer, checkpoint_dir=folder, resume=True) as run:
            first = run.history.rows[-1]["step"] if run.history.rows else 0
            for step in range(first, last + 1):
                if step % 2 == 0:
                    run.report(val_loss=1.0)
                if step < last:
                    optimizer.step()
        return run.history["step"], stopper.monitor.bad_checks

    train("run", 4)
    assert train("run", 8) == train("unbroken", 8) == ([0, 2, 4, 6, 8], 4)


@dataclasses.dataclass
class Batch:
    inputs: torch.Tensor
    targets: torch.Tensor


def on_records(**options):
    return trainer(loss_fn=None, step_fn=lambda model, one: cross_entropy(model(one.inputs), one.targets), **options)


def test_a_dataclass_batch_is_weighed_by_its_size():
    ((inputs, targets),) = batches(1)
    parts = [Batch(inputs[:6], targets[:6]), Batch(inputs[6:], targets[6:])]
    assert on_records().evaluate(parts)["loss"] == pytest.approx(cross_entropy(mlp()(inputs), targets).item())


def test_a_changed_dataclass_batch_is_noticed_at_a_resume():
    on_records(checkpoint_dir="run").fit([Batch(*one) for one in batches()], max_steps=2)
    with pytest.warns(hl.HooklibWarning, match="not exact: batch 1"):
        on_records(checkpoint_dir="run").fit([Batch(*one) for one in batches(seed=2)], max_steps=4, resume=True)


def test_what_hooks_draw_and_measure_at_an_epochs_early_end_leaves_no_trace():
    def fit(*limits):
        fitted = trainer(hl.measure(drawn=lambda: torch.rand(())) | hl.on(hl.EpochCompleted), model=mlp(dropout=0.5))
        for limit in limits:
            fitted.fit(batches(4), max_epochs=9, max_steps=limit, report_every=2)
        return fitted

    unbroken, raised = fit(12), fit(6, 12)
    same_weights(raised.model, unbroken.model)
    assert raised.history.rows == unbroken.history.rows


def test_a_rollback_waits_for_the_epochs_true_end():
    def fit(*limits):
        fitted = slope_trainer(hl.snapshot() | hl.call_every(3, unit="step"), hl.rollback())
        for limit in limits:
            fitted.fit(slopes(1, 1, 1, 1, 1), max_epochs=9, max_steps=limit)
        return fitted.model.w.item(), [one.step for one in fitted.history.decisions if one.directive.rollback_tags]

    assert fit(4) == (-4, [])
    assert fit(4, 5) == fit(5) == (-3, [5])
