"""A run that goes on: a loop that is run again, phases, and a script that has changed."""

import copy
import gc
import itertools
import signal
from pathlib import Path

import pytest
import torch
from kit import Slope, batches, loader, mlp, same_weights, sgd, trainer
from test_rates import step
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler as torchs

import hooklib as hl


def update(run, model, optimizer, batch):
    optimizer.zero_grad()
    run.loss(cross_entropy(model(batch[0]), batch[1])).backward()
    optimizer.step()


def cell(run, model, optimizer, epochs, interrupt_at=None):
    run.baseline(val_loss=9)
    for epoch in run.epochs(epochs):
        for batch in run.batches(loader(shuffle=True)):
            if run.step == interrupt_at:
                signal.raise_signal(signal.SIGINT)
            update(run, model, optimizer, batch)
        run.report(val_loss=abs(epoch - 1))


def set_up(*hooks, **options):
    optimizer = sgd(model := mlp(dropout=0.3), momentum=0.9)
    return hl.attach(hooks, model=model, optimizer=optimizer, **options), model, optimizer


@pytest.mark.parametrize("interrupt_at", [0, 5, 7, 11])
def test_without_a_folder_an_interrupted_loop_goes_on_exactly(interrupt_at):
    cell(*(unbroken := set_up()), 3)
    run, model, optimizer = set_up()
    with pytest.raises(KeyboardInterrupt), run:
        cell(run, model, optimizer, 3, interrupt_at)
    torch.rand(5)
    with run:
        cell(run, model, optimizer, 3)
    same_weights(model, unbroken[1])
    assert run.history == unbroken[0].history
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_iterator_goes_on_where_it_was():
    run, data = hl.attach([]), iter(range(100))
    assert [[*run.batches(data, steps=steps)] for steps in (3, 5)] == [[0, 1, 2], [3, 4]]


def slope_run(*hooks, **options):
    optimizer = sgd(model := Slope(), 1.0)
    return hl.attach(hooks, model=model, optimizer=optimizer, **options), model, optimizer


def descend(run, model, optimizer, epochs, leave_at=None):
    """The best is the first epoch. Returns the weight before each update."""
    weights = []
    for epoch in run.epochs(epochs):
        weights.append(model.w.item())
        step(model, optimizer)
        run.report(val_loss=epoch)
        if epoch == leave_at:
            break
    return weights


@pytest.mark.parametrize(("leave_at", "expected"), [(2, [-2, -3]), (None, [-1])])
def test_it_goes_on_from_the_last_weights_after_a_break_and_from_the_best_after_its_end(leave_at, expected):
    run, model, _ = parts = slope_run(hl.KeepBest())
    descend(*parts, 3, leave_at)
    assert model.w.item() == -1
    assert descend(*parts, 4) == expected
    assert run.history["epoch"] == [1, 2, 3, 4]


def test_weights_that_the_user_has_put_in_stay():
    _, model, _ = parts = slope_run(hl.KeepBest())
    descend(*parts, 3, leave_at=2)
    model.load_state_dict({"w": torch.tensor(7.0)})
    assert descend(*parts, 3) == [7]


def test_a_resumed_script_passes_over_a_loop_that_it_is_beyond():
    descend(*slope_run(hl.KeepBest(), checkpoint_dir="run"), 3)
    parts = slope_run(hl.KeepBest(), checkpoint_dir="run", resume=True)
    with pytest.warns(hl.HooklibWarning, match="nothing to do"):
        descend(*parts, 2)
    assert descend(*parts, 4) == [-3]


@pytest.mark.parametrize("loop", ["epochs", "steps", "batches"])
def test_every_loop_says_that_nothing_is_left(loop):
    def fold():
        run = hl.attach([], checkpoint_dir="run", resume=True)
        return list(run.batches([0], steps=2) if loop == "batches" else getattr(run, loop)(2))

    assert len(fold()) == 2
    with pytest.warns(hl.HooklibWarning, match="nothing to do"):
        assert fold() == []


def test_a_stop_stands_until_it_is_cleared():
    run, *_ = parts = slope_run(hl.EarlyStopping(patience=2))
    descend(*parts, 9)
    with pytest.warns(hl.HooklibWarning, match=r"run.clear_stop\(\)"):
        assert descend(*parts, 9) == []
    run.clear_stop()
    assert descend(*parts, 9) == [-3, -4]


def test_a_newer_run_takes_the_folder_of_an_idle_one_with_its_progress():
    idle, model, optimizer = slope_run(checkpoint_dir="run")
    step(model, optimizer)
    idle.report(val_loss=1)
    newer, model, _ = slope_run(checkpoint_dir="run", resume=True)
    assert model.w.item() == -1
    for _ in newer.epochs(2):
        with pytest.raises(hl.CheckpointError, match="Another live run"):
            slope_run(checkpoint_dir="run", resume=True)


@pytest.mark.parametrize("loop", ["epochs", "steps"])
def test_another_optimizer_on_the_same_parameters_is_refused(loop):
    run, model, _ = slope_run()
    other = sgd(model)
    with pytest.raises(ValueError, match=r"run\.use"):  # noqa: PT012
        for _ in getattr(run, loop)(200):
            step(model, other)


def test_a_critics_warm_up_is_not():
    run, *_ = slope_run()
    other = sgd(critic := Slope())
    assert len([step(critic, other) for _ in run.epochs(3)]) == 3


# Phases


def test_a_phase_starts_the_stop_the_cuts_and_the_counts_afresh_and_keeps_the_best():
    hooks = hl.ReduceLROnPlateau(patience=2, factor=0.5), hl.EarlyStopping(patience=3, restore_best=True)
    run, model, optimizer = parts = slope_run(*hooks)
    descend(*parts, 9)
    run.use(optimizer)
    assert descend(*parts, 9) == [-1, -2, -3]
    assert run.history["lr"] == [1, 1, 1, 0.5, 1, 1, 0.5]
    assert model.w.item() == -1
    assert [(one.epoch, one.reason) for one in run.history.decisions if one.hook == "use"] == [
        (4, "phase 2 begins, with SGD")
    ]


def test_what_the_script_changes_after_a_break_outlasts_the_restoring_of_the_best():
    run, model, optimizer = set_up(hl.KeepBest())
    with run:
        for epoch in run.epochs(9):
            for batch in run.batches(batches()):
                update(run, model, optimizer, batch)
            run.report(val_loss=epoch)
            best = copy.deepcopy(model) if epoch == 1 else best  # noqa: F821
            if epoch == 2:
                break
        torch.nn.init.zeros_(model[4].weight)
        run.use(sgd(model))
        same_weights(model[0], best[0])
        assert not model[4].weight.any()


def test_the_best_has_the_other_parameters_of_each_phase_in_their_places():
    model, first, second = Slope(), torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1))
    run = hl.attach([hl.KeepBest()], model=model, optimizer=torch.optim.SGD([first, model.w]))
    for limit, parameter in (1, first), (2, second):
        for epoch in run.epochs(limit):
            parameter.data += epoch
            run.report(val_loss=epoch)
        if limit == 1:
            run.use(torch.optim.SGD([second, model.w]))
    assert (first.item(), second.item()) == (1, 2)


class Killed(Exception):
    pass


def adam_then_lbfgs(folder, killed_at=None, phases=2, epochs=2):
    """Returns the model, and what the script saw between its loops."""
    ticks = itertools.count(1)

    def tick():
        if next(ticks) == killed_at:
            raise Killed

    def closure(batch):
        optimizer.zero_grad()
        loss = cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        return loss

    def loop(limit):
        for epoch in run.epochs(limit):
            for batch in run.batches(loader(16, shuffle=True)):
                tick()
                optimizer.step(lambda batch=batch: closure(batch))
            run.report(val_loss=[2, 3, 1, 4][epoch - 1])

    model = mlp(dropout=0.1)
    optimizer = torch.optim.Adam(model[4].parameters(), 0.1)
    hooks = hl.KeepBest(), hl.saving_hook | hl.call_every(1, unit="step"), hl.CSVLogger(f"{folder}.csv")
    with hl.attach(hooks, model=model, optimizer=optimizer, checkpoint_dir=folder, keep_last=1, resume=True) as run:
        loop(epochs)
        between = repr([model[4].bias.tolist(), torch.rand(1), run.history["val_loss"]])
        tick()
        if phases == 2:
            run.use(optimizer := torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2))
            loop(4)
    return model, between, run.history


@pytest.mark.filterwarnings("ignore:There is nothing to do")
@pytest.mark.parametrize("killed_at", range(2, 10))
def test_adam_then_lbfgs_resumes_exactly_from_anywhere(killed_at):
    model, *seen = adam_then_lbfgs("unbroken")
    with pytest.raises(Killed):
        adam_then_lbfgs("run", killed_at)
    resumed, *seen_again = adam_then_lbfgs("run")
    same_weights(resumed, model)
    assert seen_again == seen
    assert Path("run.csv").read_text() == Path("unbroken.csv").read_text()


def files():
    return {path: path.read_bytes() for path in [*Path("run").iterdir(), Path("run.csv")]}


@pytest.mark.parametrize("epochs", [2, 4])
def test_a_script_that_never_reaches_the_checkpoints_phase_is_refused_and_changes_nothing(epochs):
    with pytest.raises(Killed):
        adam_then_lbfgs("run", killed_at=9)
    before = files()
    with pytest.raises(hl.CheckpointError, match="is of phase 2, which this script does not reach"):
        adam_then_lbfgs("run", phases=1, epochs=epochs)
    assert files() == before


def head_then_all(folder, *hooks, phases=2):
    model = mlp(dropout=0.2).requires_grad_(False)
    model[4].requires_grad_(True)
    fitted = trainer(hl.KeepBest(), *hooks, model=model, optimizer=sgd(model[4]), checkpoint_dir=folder, autosave=0)
    fitted.fit(loader(shuffle=True), batches(), max_epochs=2, resume=True)
    if phases == 2:
        model.requires_grad_(True)
        fitted.use(torch.optim.AdamW(model.parameters()), hl.Cosine(2))
        fitted.fit(loader(shuffle=True), batches(), max_epochs=4, resume=True)
    return fitted


def dying_at(number):
    def die(event):
        if event.step == number:
            raise Killed

    return die | hl.on(hl.OptimizerStepCompleted)


@pytest.mark.parametrize("killed_at", [3, 11, 16])
def test_head_then_all_resumes_exactly_in_the_trainer(killed_at):
    unbroken = head_then_all("unbroken")
    with pytest.raises(Killed):
        head_then_all("run", dying_at(killed_at))
    resumed = head_then_all("run")
    same_weights(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history
    assert resumed.history["lr"] == pytest.approx([0.1, 0.1, 1e-3, 5e-4])


def test_a_script_that_just_ends_in_a_finished_phase_says_so():
    head_then_all("run")
    with pytest.warns(hl.HooklibWarning, match="does not reach"):  # noqa: PT031
        head_then_all("run", phases=1)
        gc.collect()


def test_use_inside_a_loop_is_refused_and_changes_nothing():
    run, model, optimizer = slope_run()
    for _ in run.epochs(2):
        with pytest.raises(ValueError, match="between two loops"):
            run.use(sgd(model))
        step(model, optimizer)
    assert (run.step, run.history.decisions) == (2, [])
    fitted = trainer(lambda: fitted.use(sgd(fitted.model)))
    with pytest.raises(ValueError, match="between two calls of fit"):
        fitted.fit(batches(), max_epochs=1)


# A script that has changed

SCHEDULERS = {
    "cosine": lambda optimizer, n: torchs.CosineAnnealingLR(optimizer, n),
    "steps": lambda optimizer, n: torchs.MultiStepLR(optimizer, [n // 4, n // 2]),
    "one cycle": lambda optimizer, n: torchs.OneCycleLR(optimizer, n / 10, total_steps=n + 1),
    "sequential": lambda optimizer, n: torchs.SequentialLR(
        optimizer, [torchs.LinearLR(optimizer, total_iters=2), torchs.CosineAnnealingLR(optimizer, n)], [2]
    ),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("build", SCHEDULERS.values(), ids=list(SCHEDULERS))
def test_other_arguments_of_a_torch_scheduler_take_effect_at_the_runs_place_with_its_cuts(build):
    def fit(folder, epochs):
        optimizer = sgd(model := mlp(), momentum=0.9)
        options = {"scheduler": build(optimizer, epochs), "schedule_unit": "epoch", "checkpoint_dir": folder}
        fitted = trainer(hl.scale_lr(0.5) | hl.once(), model=model, optimizer=optimizer, **options)
        return fitted.fit(batches(1), max_epochs=epochs, resume=True)

    fit("run", 4)
    history = fit("run", 8)
    assert history["lr"][4:] == pytest.approx(fit("from the start", 8)["lr"][4:])
    assert [decision.hook for decision in history.decisions] == ["scale_lr", "the script"]


def test_what_the_script_now_freezes_takes_effect_and_what_a_hook_has_frozen_goes_on():
    def fit(epochs, frozen):
        model = mlp()
        model.get_parameter(frozen).requires_grad_(False)
        trainer(hl.freeze("4.bias"), model=model, checkpoint_dir="run").fit(batches(), max_epochs=epochs, resume=True)
        return model.state_dict()

    first, second = fit(1, "0.weight"), fit(2, "0.bias")
    assert [name for name in first if first[name].equal(second[name])] == ["0.bias", "4.bias"]


def test_every_other_option_of_the_optimizer_is_named():
    def fit(epochs, **options):
        optimizer = torch.optim.AdamW((model := mlp()).parameters(), **options)
        trainer(model=model, optimizer=optimizer, checkpoint_dir="run").fit(batches(), max_epochs=epochs, resume=True)
        return optimizer.param_groups[0]["weight_decay"]

    fit(1)
    with pytest.warns(hl.HooklibWarning, match=r"lr=0.5.*betas=\(0.5, 0.9\).*weight_decay=0.3"):
        assert fit(2, lr=0.5, betas=(0.5, 0.9), weight_decay=0.3) == 0.01


def test_a_finished_phase_is_passed_over_under_swa_with_batch_norm():
    def script(folder, epochs):
        job = trainer(hl.SWA(1), model=mlp(norm=True), checkpoint_dir=folder)
        job.fit(batches(), batches(1), max_epochs=2, resume=True)
        job.use(sgd(job.model, 0.01))
        job.fit(batches(), batches(1), max_epochs=epochs, resume=True)
        return hl.load_weights(folder, averaged=True)

    script("broken", 3)
    same_weights(script("broken", 4), script("whole", 4))
