"""A cut is applied once, whatever the loop does to the rates, and the schedule is where the run is."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Slope, at_epoch, batches, mlp, recorder, same_weights, sgd, slope_trainer, slopes, trainer
from test_rates import SCHEDULERS, step
from torch.optim import lr_scheduler as torchs
from transformers.optimization import Adafactor

import hooklib as hl

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter", "ignore:Detected call of")


def own_loop(actions, cuts, scheduler=None, attached=True, as_tensor=False, **options):
    """Each epoch has two updates, and `actions` says what the loop does to the rate, and where."""
    model = Slope()
    optimizer = sgd(model, torch.tensor(1.0, dtype=torch.float64) if as_tensor else 1.0)
    group, used = optimizer.param_groups[0], []
    schedulers = [SCHEDULERS[scheduler[0]](optimizer)] if scheduler and scheduler[1] != "built after" else []
    hooks = [at_epoch(epoch, hl.scale_lr(0.5), kind) for epoch, kind in cuts.items()]
    given_one = schedulers[0] if scheduler and scheduler[1] == "given" else None
    run = hl.attach(hooks, optimizer=optimizer, scheduler=given_one, **options) if attached else None
    if scheduler and not schedulers:
        schedulers.append(SCHEDULERS[scheduler[0]](optimizer))
    plateau = torchs.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
    plateau.step(1.0)

    def act(action, here):
        what, value, where = action
        if where == here and what == "set":
            group["lr"] = group["lr"].fill_(value) if as_tensor else value
        if where == here and what == "multiply":
            group["lr"] *= value
        if where == here and what == "step":
            schedulers[0].step() if schedulers else plateau.step(1.0)

    for _, action in zip(run.epochs(len(actions)) if run else actions, actions, strict=True):
        act(action, "first")
        used.append(step(model, optimizer))
        act(action, "between updates")
        used.append(step(model, optimizer))
        act(action, "before the report")
        if run:
            run.report(loss=1)
        act(action, "after the report")
    return used


ACTIONS = st.tuples(
    st.sampled_from(["set", "multiply", "step", "nothing"]),
    st.sampled_from([0.25, 0.5, 0.9, 1.0]),
    st.sampled_from(["first", "between updates", "before the report", "after the report"]),
)


@settings(max_examples=300)
@given(
    st.lists(ACTIONS, min_size=2, max_size=8),
    st.dictionaries(st.integers(1, 7), st.sampled_from([hl.MetricsReported, hl.EpochCompleted]), max_size=3),
    st.none() | st.tuples(st.sampled_from(list(SCHEDULERS)), st.sampled_from(["given", "not given", "built after"])),
    st.booleans(),
    st.booleans(),
)
def test_each_real_rate_is_that_of_the_loop_without_hooks_times_the_cuts(actions, cuts, scheduler, says_so, as_tensor):
    plain = own_loop(actions, {}, scheduler, attached=False, as_tensor=as_tensor)
    expected = [rate * 0.5 ** sum(epoch <= index // 2 for epoch in cuts) for index, rate in enumerate(plain)]
    used = own_loop(actions, cuts, scheduler, as_tensor=as_tensor, writes_lr=says_so)
    only_multiplies = all(what != "set" for what, _, _ in actions)
    if says_so or scheduler or not cuts or only_multiplies:
        assert used == pytest.approx(expected)


DECAY = [("multiply", 0.9, "before the report")] * 5


def test_a_loop_that_has_written_twice_finds_its_own_value():
    assert own_loop(DECAY, {2: hl.EpochCompleted})[::2] == pytest.approx([1, 0.9, 0.405, 0.3645, 0.32805])
    assert own_loop([("set", 1.0, "first")] * 4, {2: hl.EpochCompleted})[::2] == [1, 1, 0.5, 0.5]


def rates_after_a_cut(write):
    model, used = Slope(), []
    run = hl.attach([hl.scale_lr(0.5) | hl.once()], optimizer=(optimizer := sgd(model, 1.0)))
    for epoch in run.epochs(4):
        write(epoch, optimizer.param_groups[0])
        used.append(step(model, optimizer))
        run.report(loss=1)
    assert run.history["lr"] == pytest.approx(used)
    return used, [decision.reason for decision in run.history.decisions if decision.hook == "the loop"]


def test_the_uncut_value_keeps_a_cut_and_shows_that_the_loop_writes_its_rate():
    def write(epoch, group):
        group.update({2: {"lr": 1.0}, 3: {"lr": 0.2}}.get(epoch, {}))

    assert rates_after_a_cut(write) == (pytest.approx([1, 0.5, 0.1, 0.1]), [])


def test_any_other_value_is_the_real_rate_with_a_line_in_the_journal():
    def write(epoch, group):
        group.update({"lr": group["lr"] * 0.1} if epoch == 3 else {})

    used, journal = rates_after_a_cut(write)
    assert used == pytest.approx([1, 0.5, 0.05, 0.05])
    assert journal == ["lr 0.5 -> 0.05: group['lr'] was written over a cut"]


def test_a_scheduler_that_is_built_on_a_cut_rate_does_not_cut_it_again():
    run = hl.attach([hl.scale_lr(0.5) | hl.once()], optimizer=(optimizer := sgd(model := Slope(), 1.0)))
    run.report(loss=1)
    torchs.StepLR(optimizer, 1)
    assert step(model, optimizer) == 0.5


def decaying(epochs, folder):
    model = Slope()
    hooks = [at_epoch(4, hl.scale_lr(0.5))]
    run = hl.attach(hooks, model=model, optimizer=(optimizer := sgd(model, 1.0)), checkpoint_dir=folder, resume=True)
    for _ in run.epochs(epochs):
        step(model, optimizer)
        optimizer.param_groups[0]["lr"] *= 0.9
    return model.w.item()


@pytest.mark.parametrize("pause", [1, 3, 5])
def test_the_loops_habit_survives_a_resume(pause):
    decaying(pause, "run")
    assert decaying(7, "run") == pytest.approx(-sum(0.9**t * (0.5 if t >= 4 else 1) for t in range(7)))


def test_the_version_2_checkpoint_opens_and_resumes():
    Path("run").mkdir()
    Path("run/checkpoint-000001-epoch3-step3.pt").write_bytes((FIXTURES / "checkpoint-v2.pt").read_bytes())
    assert decaying(7, "run") == decaying(7, "unbroken")  # the file is from decaying(3, ...)


@pytest.mark.parametrize("loop", ["Trainer", "own"])
@pytest.mark.parametrize("scheduler", [lambda o: None, lambda o: hl.Cosine(6), lambda o: torchs.ExponentialLR(o, 0.9)])
@pytest.mark.parametrize("group", ["all", 0, 1])
def test_groups_that_share_a_tensor_get_the_rates_of_floats(group, scheduler, loop):
    def weights(lr):
        model = torch.nn.ModuleList([Slope(), Slope(), Slope()])
        optimizer = torch.optim.SGD([{"params": part.parameters()} for part in model[:2]], lr=lr)
        hooks = [hl.scale_lr(0.5, group=group) | hl.once()]
        schedule = scheduler(optimizer)
        if not hasattr(schedule, "step"):
            hooks.append(at_epoch(2, lambda: optimizer.add_param_group({"params": model[2].parameters()})))

        def loss(model, batch):
            return sum(part(batch[0]) for part in model)

        if loop == "Trainer":
            options = {"step_fn": loss, "loss_fn": None, "scheduler": schedule}
            trainer(*hooks, model=model, optimizer=optimizer, **options).fit(slopes(1), max_epochs=4)
            return [part.w.item() for part in model]
        for _ in hl.attach(hooks, optimizer=optimizer, scheduler=schedule).epochs(4):
            model.zero_grad(), loss(model, *slopes(1)).backward(), optimizer.step()
            if hasattr(schedule, "step"):
                schedule.step()
        return [part.w.item() for part in model]

    assert weights(torch.tensor(0.1, dtype=torch.float64)) == pytest.approx(weights(0.1))


def test_a_longer_schedule_takes_over_at_once_on_a_resume():
    slope_trainer(lr=0.1, scheduler=hl.Cosine(3), checkpoint_dir="run").fit(slopes(1), max_epochs=3)
    before = hl.load_weights("run")["w"].item()
    resumed = slope_trainer(lr=0.1, scheduler=hl.Cosine(6), checkpoint_dir="run")
    assert resumed.fit(slopes(1), max_epochs=6, resume=True)["lr"][3:] == pytest.approx([0.05, 0.025, 0.0067], abs=1e-4)
    assert before - resumed.model.w.item() == pytest.approx(0.0817, abs=1e-4)


def test_but_a_rate_that_a_hook_wrote_over_the_schedule_stays():
    def fit(steps, folder):
        write = at_epoch(1, lambda event: event.optimizer.param_groups[0].update(lr=0.25), hl.EpochStarted)
        fitted = slope_trainer(write, scheduler=hl.Constant(), schedule_unit="epoch", checkpoint_dir=folder)
        fitted.fit(slopes(1, 1, 1), max_steps=steps, resume=True)
        return fitted.model.w.item()

    fit(1, "run")
    assert fit(4, "run") == -1.75


@pytest.mark.parametrize("version", [1, 2])
def test_a_per_step_schedule_that_is_added_on_a_resume_goes_on_from_the_step(version):
    slope_trainer(checkpoint_dir="run").fit(slopes(*[1] * 5), max_epochs=4)
    if version == 1:
        (path,) = Path("run").iterdir()
        state = torch.load(path)
        del state["rates"][""]["per_step"]
        torch.save(state | {"version": 1}, path)
    resumed = slope_trainer(scheduler=lambda base, t: base * (30 - t) / 10, schedule_unit="step")
    resumed.fit(slopes(*[1] * 5), max_steps=23, resume="run")
    assert resumed.model.w.item() == pytest.approx(-20 - 1 - 0.9 - 0.8)


def test_a_resume_at_another_rate_keeps_the_saved_one_and_points_to_set_lr():
    def fit(lr, epochs, *hooks):
        fitted = slope_trainer(at_epoch(1, hl.scale_lr(0.5)), *hooks, lr=lr, checkpoint_dir="run")
        fitted.fit(slopes(1), max_epochs=epochs, resume=True)
        return fitted.model.w.item()

    assert (fit(1.0, 1), fit(1.0, 2)) == (-1, -1.5)
    with pytest.warns(hl.HooklibWarning, match=r"built with lr=0.25.*set_lr\(0.25\)"):
        assert fit(0.25, 3) == -2
    assert fit(0.125, 4, hl.set_lr(0.125) | hl.on(hl.ModelReady)) == -2.125
    assert fit(0.125, 5) == -2.25


def test_going_back_to_a_checkpoint_with_the_same_optimizer_draws_no_warning():
    first = slope_trainer(hl.scale_lr(0.5), hl.saving_hook, checkpoint_dir="run")
    first.fit(slopes(1), max_epochs=3)
    again = trainer(model=first.model, optimizer=first.optimizer, loss_fn=lambda output, _: output)
    again.fit(slopes(1), max_epochs=2, resume=min(Path("run").iterdir()))
    assert again.model.w.item() == -1.5


def test_set_lr_is_an_ordinary_directive():
    directive = hl.set_lr(0.5, group="head")
    long_form = hl.TrainingDirective(parameter_group_updates={"head": {"lr": 0.5}})
    assert directive == long_form == directive
    assert hash(directive) == hash(long_form)
    assert repr(pickle.loads(pickle.dumps(directive))) == repr(copy.deepcopy(directive)) == "set_lr(0.5, group='head')"
    hooks = hl.from_config([{"type": "set_lr", "value": 0.25, "pipe": [{"type": "once"}]}])
    history = hl.replay(hooks, {"loss": [1, 1]})
    assert (history["lr"], history.decisions[0].hook) == ([1, 0.25], "set_lr")
    with pytest.raises(ValueError, match="set_lr's value"):
        hl.set_lr(-1)


class ByEpoch:
    """As timm's schedulers are."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 1 / (1 + epoch)

    def state_dict(self):
        return {}


def test_a_scheduler_that_is_told_the_epoch_takes_cuts_and_refuses_restarts():
    scheduler = ByEpoch(optimizer := sgd(model := Slope(), 1.0))
    with pytest.raises(ValueError, match="restart_schedule.*tells its scheduler the epoch"):
        hl.attach([hl.restart_schedule()], optimizer=optimizer, scheduler=scheduler)
    with pytest.raises(TypeError, match="cannot step ByEpoch, whose step.. needs 'epoch'"):
        trainer(model=model, optimizer=optimizer, scheduler=scheduler)
    used = []
    for epoch in hl.attach([hl.scale_lr(0.5) | hl.once()], optimizer=optimizer, scheduler=scheduler).epochs(3):
        used.append(step(model, optimizer))
        scheduler.step(epoch)
    assert used == pytest.approx([1, 0.25, 1 / 6])


def test_a_restart_that_the_loop_undoes_is_an_error():
    scheduler = torchs.CosineAnnealingWarmRestarts(optimizer := sgd(model := Slope()), 9)
    run = hl.attach([at_epoch(3, hl.restart_schedule())], optimizer=optimizer, scheduler=scheduler)
    with pytest.raises(ValueError, match="has not held"):  # noqa: PT012
        for epoch in run.epochs(6):
            step(model, optimizer)
            scheduler.step(epoch)


def test_an_optimizer_without_a_rate_trains_and_resumes():
    def fit(epochs, folder, *hooks):
        model = mlp()
        fitted = trainer(*hooks, model=model, optimizer=Adafactor(model.parameters(), lr=None), checkpoint_dir=folder)
        assert fitted.fit(batches(), max_epochs=epochs, resume=True).columns == ["epoch", "step", "train_loss"]
        return model

    optimizer = Adafactor((reference := mlp()).parameters(), lr=None)
    for inputs, targets in batches() * 2:
        (
            optimizer.zero_grad(),
            torch.nn.functional.cross_entropy(reference(inputs), targets).backward(),
            optimizer.step(),
        )
    fit(1, "run", hl.EMA())
    same_weights(fit(2, "run", hl.EMA()), reference)
    with pytest.raises(ValueError, match="ReduceLROnPlateau asks for lr_scales.*no learning rate"):
        fit(1, "other", hl.ReduceLROnPlateau())


class Wrapper:
    def __init__(self, inner):
        self.param_groups, self.step, self.zero_grad = inner.param_groups, inner.step, inner.zero_grad


class HalfBuilt(Wrapper, torch.optim.Optimizer): ...


@pytest.mark.parametrize("wrap", [Wrapper, HalfBuilt])
def test_an_optimizer_without_step_hooks_trains_and_only_hooks_that_need_them_are_refused(wrap):
    optimizer = wrap(sgd(model := Slope(), 1.0))
    for hook in (hl.EMA(), hl.SkipNonFinite(), recorder(hl.OptimizerStepCompleted)[0]):
        with pytest.raises(ValueError, match=f"{hook.base_hook_name} needs .*{wrap.__name__} lacks torch's step hooks"):
            hl.attach([hook], model=model, optimizer=optimizer)
    used, logged = [], []
    hooks = [hl.ReduceLROnPlateau(factor=0.5), hl.log_to(lambda row, step: logged.append(step))]
    for _ in (run := hl.attach(hooks, optimizer=optimizer)).epochs(3):
        used.append(step(model, optimizer))
        run.report(val_loss=1)
    assert (used, logged) == ([1, 1, 0.5], [1, 2, 3])


def test_the_trainer_needs_no_step_hooks():
    optimizer = Wrapper(sgd(model := Slope(), 1.0))
    cut = hl.scale_lr(0.5) | hl.call_every(1, unit="step")
    trainer(cut, model=model, optimizer=optimizer, loss_fn=lambda output, _: output).fit(slopes(1, 1), max_epochs=1)
    assert model.w.item() == -1.5


def test_a_new_tensor_rate_is_noticed_although_it_may_lie_where_the_old_one_did():
    for lr in range(2, 22):
        model = Slope()
        optimizer = torch.optim.SGD([{"params": model.parameters(), "lr": torch.tensor(1.0)}])
        run = hl.attach([hl.scale_lr(0.5) | hl.on(hl.GradientsUnscaled)], optimizer=optimizer, writes_lr=True)
        for _ in run.epochs(1):
            optimizer.param_groups[0]["lr"] = None
            optimizer.param_groups[0]["lr"] = torch.tensor(float(lr))
            model(torch.ones(1)).backward(), optimizer.step()
        assert -model.w.item() == lr / 2
