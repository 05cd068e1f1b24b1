"""Frozen means unchanged: what is left out of copies, averages and checkpoints, and what must not be."""

import copy
from pathlib import Path

import pytest
import torch
from kit import at_epoch, batches, mlp, recorder, same_weights, scripted, trainer
from torch import nn

import hooklib as hl
from hooklib.backend import frozen
from hooklib.backend import weights as weights_module


class Adapted(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 512)).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(512, 64), nn.Linear(64, 3))

    def forward(self, inputs):
        return self.adapter(self.base(inputs))


def adapted(*hooks, seed=0, **options):
    model = Adapted(seed)
    return trainer(*hooks, model=model, optimizer=torch.optim.AdamW(model.parameters()), **options)


def size_of(module):
    return 4 * sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("save_frozen", [False, True])
def test_a_checkpoint_holds_the_base_once_or_not_at_all(save_frozen):
    fitted = adapted(hl.EMA(), hl.KeepBest(), checkpoint_dir="run", save_frozen=save_frozen)
    fitted.fit(batches(), batches(), max_epochs=2)
    (path,) = Path("run").glob("*.pt")
    rest = path.stat().st_size - save_frozen * size_of(fitted.model.base)
    assert 5 * size_of(fitted.model.adapter) < rest < 5 * size_of(fitted.model.adapter) + 100_000
    assert ("base.0.weight" in hl.load_weights("run", averaged=True)) == save_frozen


def test_without_the_base_a_resume_is_exact_and_another_base_is_refused():
    def fit(folder, epochs, **options):
        hooks = hl.EMA(0.5), hl.KeepBest(), hl.unfreeze("base.0") | hl.after(epoch=2)
        fitted = adapted(*hooks, checkpoint_dir=folder, save_frozen=False, **options)
        return fitted.fit(batches(), batches(seed=2), max_epochs=epochs, resume=True), fitted.model

    for epochs in (1, 3):
        fit("run", epochs)
    with pytest.raises(hl.CheckpointError, match="leaves out the frozen parameters.*base.1"):
        fit("run", 4, seed=1)
    (history, model), expected = fit("run", 4), fit("unbroken", 4)
    assert history == expected[0]
    same_weights(model, expected[1])


def test_a_base_that_came_from_a_checkpoint_is_not_left_out():
    adapted(checkpoint_dir="run").fit(batches(), max_epochs=1)
    for epochs in (2, 3):
        (fitted := adapted(seed=epochs, checkpoint_dir="run", save_frozen=False)).fit(
            batches(), max_epochs=epochs, resume=True
        )
    same_weights(fitted.model.base, Adapted().base)


def test_a_base_with_the_same_values_in_another_order_is_refused():
    adapted(checkpoint_dir="run", save_frozen=False).fit(batches(), max_epochs=1)
    other = adapted(checkpoint_dir="run", save_frozen=False)
    other.model.base[1].weight.data = other.model.base[1].weight.data.flip(0)
    with pytest.raises(hl.CheckpointError, match="base.1.weight"):
        other.fit(batches(), max_epochs=2, resume=True)


def test_tied_weights_are_copied_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    trainer(keeper := hl.KeepBest(), model=model).fit(batches(), batches(), max_epochs=1)
    kept = keeper.state_dict()["weights"]
    assert kept["0.weight"] is kept["1.weight"]


def run_and_record(*hooks, **options):
    watch, weights = recorder(hl.MetricsReported, read=lambda event: copy.deepcopy(event.model.state_dict()))
    model = mlp()
    model[0].requires_grad_(False)
    trainer(scripted([2, 1, 3, 3]), *hooks, watch, model=model, **options).fit(batches(), batches(), max_epochs=4)
    return model, weights


def teach(event):
    event.model[0].weight.data.mul_(0.9)


@pytest.mark.parametrize(
    "change",
    [
        teach | hl.on(hl.OptimizerStepCompleted),
        hl.unfreeze("0") | hl.after(epoch=2),
        (lambda event: event.model.requires_grad_() and None) | hl.on(hl.BatchPrepared) | hl.after(step=9),
    ],
    ids=["momentum teacher", "unfreeze", "by hand"],
)
def test_what_changes_is_restored_and_saved(change):
    model, weights = run_and_record(change, hl.KeepBest(), checkpoint_dir="run", save_frozen=False)
    same_weights(model, weights[1])
    assert torch.equal(hl.load_weights("run")["0.weight"], weights[-1]["0.weight"])
    assert not torch.equal(weights[1]["0.weight"], weights[-1]["0.weight"])


def test_one_that_starts_to_change_unannounced_is_restored_unless_it_was_vouched_for():
    model, weights = run_and_record(at_epoch(3, teach), hl.KeepBest())
    same_weights(model, weights[1])
    with pytest.raises(hl.CheckpointError, match=r"KeepBest lacks 0\.weight"):
        run_and_record(at_epoch(3, teach), hl.KeepBest(), save_frozen=False)


@pytest.mark.parametrize("vouching", ["nobody", "PEFT", "save_frozen"])
def test_a_base_is_copied_once_or_not_at_all(vouching, monkeypatch):
    from peft import LoraConfig, get_peft_model

    copied = []
    copy_of = weights_module.copy_of
    monkeypatch.setattr(
        weights_module, "copy_of", lambda value: copied.append(getattr(value, "shape", ())) or copy_of(value)
    )
    model = get_peft_model(Adapted(), LoraConfig(target_modules=["base.1"])) if vouching == "PEFT" else Adapted()
    hooks = [scripted([3, 2, 1]), hl.EMA(), hl.KeepBest(), hl.snapshot()]
    trainer(*hooks, model=model, save_frozen=vouching != "save_frozen").fit(batches(), batches(), max_epochs=3)
    assert copied.count((512, 1024)) == (vouching == "nobody")


def test_a_frozen_teacher_in_the_state_is_left_out_too_and_another_is_refused():
    def fit(seed, epochs):
        options = {"state": {"teacher": Adapted(seed).base}, "checkpoint_dir": "run", "save_frozen": False}
        return trainer(hl.KeepBest(), **options).fit(batches(), batches(), max_epochs=epochs, resume=True)

    fit(0, 1)
    assert next(Path("run").glob("*.pt")).stat().st_size < size_of(Adapted().base) / 20
    assert len(fit(0, 2)) == 2
    with pytest.raises(hl.CheckpointError, match=r"other values in state\['teacher'\]"):
        fit(1, 3)


@pytest.mark.parametrize("build", [lambda: hl.EMA(0.8), lambda: hl.SWA(1)])
@pytest.mark.parametrize("change", [teach | hl.on(hl.OptimizerStepCompleted), hl.unfreeze("0") | hl.after(epoch=2)])
def test_an_average_is_what_it_would_be_with_nothing_left_out(build, change, monkeypatch):
    run_and_record(light := build(), change)
    monkeypatch.setattr(frozen.Frozen, "begin", lambda self: None)
    run_and_record(heavy := build(), change)
    same_weights(light.averaged_model(), heavy.averaged_model())
