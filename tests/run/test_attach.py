import io
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import Slope, at_attempt, at_epoch, batches, mlp, recorder, same_weights, scripted, sgd, trainer
from torch.nn.functional import cross_entropy

import hooklib as hl


def train_epoch(model, optimizer, data=None):
    for inputs, targets in data or batches():
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def test_report_takes_numbers_numpy_scalars_and_tensors():
    run = hl.attach([])
    run.report({"a/b": np.float32(0.5)}, c=torch.ones(1, requires_grad=True), d=2)
    run.report(d=3)
    assert run.history.rows == [{"epoch": 1, "step": 0, "a/b": 0.5, "c": 1, "d": 2}, {"epoch": 2, "step": 0, "d": 3}]


@pytest.mark.parametrize("values", [{"loss": "0.5"}, {"loss": torch.ones(2)}, {"loss": None}, {"epoch": 1}, {}])
def test_a_bad_report_adds_nothing(values):
    run = hl.attach([])
    with pytest.raises((TypeError, ValueError)):
        run.report(**values)
    assert run.history.rows == []


def leave_by_break(run):
    for _ in run.epochs(3):
        break


def leave_by_error(run):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        for _ in run.epochs(3):
            raise ZeroDivisionError


def leave_by_error_in_with(run):
    with pytest.raises(ZeroDivisionError), run:  # noqa: PT012
        for _ in run.epochs(3):
            raise ZeroDivisionError


@pytest.mark.parametrize(
    ("drive", "reason"),
    [
        (lambda run: list(run.epochs(3)), "normal_completion"),
        (lambda run: list(run.epochs(9)), "stopped"),
        (leave_by_break, "interrupted"),
        (leave_by_error, "interrupted"),
        (leave_by_error_in_with, "failed"),
    ],
)
def test_run_completed_is_sent_once_with_the_reason(drive, reason):
    hook, seen = recorder(hl.RunCompleted, read=lambda event: event.completion_reason)
    run = hl.attach([hook, hl.stop() | hl.after(epoch=4)], optimizer=(optimizer := sgd(mlp())))
    drive(run)
    assert seen == [reason]
    run.close()
    assert (seen, len(optimizer._optimizer_step_pre_hooks)) == ([reason], 0)
    with pytest.raises(ValueError, match="closed"):
        run.report(loss=1)


def test_every_hook_cleans_up_even_if_another_raises():
    hook, seen = recorder(hl.RunCompleted)
    with pytest.raises(ZeroDivisionError):
        hl.attach([(lambda: 1 / 0) | hl.on(hl.RunCompleted), hook]).close()
    assert seen == ["RunCompleted"]


def test_attaching_again_closes_the_earlier_run():
    model = mlp()
    optimizer, (hook, seen) = sgd(model), recorder(hl.OptimizerStepCompleted, hl.RunCompleted)
    for _ in range(2):
        hl.attach([hook], optimizer=optimizer)
    optimizer.step()
    assert seen == ["RunCompleted", "OptimizerStepCompleted"]


def test_optimizer_step_alone_gives_the_trainers_events_and_weights():
    def hooks():
        clip = hl.TrainingDirective(gradient_clip_norm=0.01) | hl.on(hl.GradientsUnscaled) | hl.call_every(2)
        kinds = hl.GradientsUnscaled, hl.GradientsClipped, hl.OptimizerStepStarting, hl.OptimizerStepCompleted
        hook, seen = recorder(*kinds, read=lambda event: (type(event), event.epoch, event.step, event.lr))
        return [clip, at_attempt(3, hl.skip_step()), hl.scale_lr(0.5) | hl.call_every(3, unit="step"), hook], seen

    (ours, expected), (theirs, seen) = hooks(), hooks()
    model, reference = mlp(), mlp()
    options = {"scheduler": hl.Exponential(0.9), "schedule_unit": "step"}
    trainer(*ours, model=reference, optimizer=torch.optim.AdamW(reference.parameters()), **options).fit(
        batches(), max_epochs=2
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in hl.attach(theirs, optimizer=optimizer, **options).epochs(2):
        train_epoch(model, optimizer)
    assert seen == expected
    same_weights(model, reference)


@pytest.mark.parametrize("give_scaler", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_under_a_scaler_hooks_see_true_gradients_and_an_overflow_moves_nothing(fused, give_scaler):
    model, scaler = Slope().float(), torch.GradScaler("cpu", init_scale=1024)
    optimizer = sgd(model, 1.0, momentum=0.5, fused=fused)
    hook, norms = recorder(hl.GradientsClipped, read=lambda event: float(event.total_norm))
    clip = hl.TrainingDirective(gradient_clip_norm=1) | hl.on(hl.GradientsUnscaled)
    run = hl.attach([clip, hook], optimizer=optimizer, scaler=scaler if give_scaler else None)
    for gradient in (torch.inf, 10.0, 10.0):
        optimizer.zero_grad()
        scaler.scale(model(torch.tensor([gradient]))).backward()
        scaler.step(optimizer)
        scaler.update()
    run.report(loss=0)
    assert (norms[-2:], run.history["step"], model.w.item()) == ([10, 10], [2], pytest.approx(-2.5))


class Forwarding:
    def __init__(self, optimizer):
        self.inner = optimizer

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_the_optimizer_behind_a_wrapper_is_not_taken_for_another():
    model = Slope()
    optimizer = Forwarding(sgd(model, 1.0))
    run = hl.attach([hl.scale_lr(0.5) | hl.on(hl.EpochCompleted)], optimizer=optimizer)
    for _ in run.epochs(3):
        optimizer.zero_grad()
        model(torch.ones(1)).backward()
        optimizer.step()
        run.report(loss=1.0)
    assert model.w.item() == -1.75


def test_a_fused_optimizer_behind_a_wrapper_is_unscaled_once():
    model, scaler = Slope().float(), torch.GradScaler("cpu", init_scale=4)
    optimizer = sgd(model, 1.0, fused=True)
    hl.attach([], optimizer=Forwarding(optimizer))
    scaler.scale(model(torch.tensor([1.0]))).backward()
    scaler.step(optimizer)
    assert model.w.item() == -1


def test_a_scale_that_has_sunk_to_zero_cannot_ruin_the_weights():
    model, scaler = Slope().float(), torch.GradScaler("cpu")
    hl.attach([], optimizer=(optimizer := sgd(model, 1.0)), scaler=scaler)
    with pytest.warns(hl.HooklibWarning, match="overflow even at"):  # noqa: PT031
        for gradient in [torch.nan] * 200 + [1.0, 1.0]:
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([gradient]))).backward()
            scaler.step(optimizer)
            scaler.update()
    assert model.w.item() == -1


def test_with_a_closure_events_come_after_the_backward_pass():
    model = Slope()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    hook, norms = recorder(hl.GradientsUnscaled, read=lambda event: float(event.reduced_summary["grad_norm"]))
    hl.attach([hook], optimizer=optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := (model.w - 3) ** 2).backward()
        return loss.detach()

    optimizer.step(closure)
    assert (norms, model.w.item()) == ([6], pytest.approx(3))


@pytest.mark.parametrize("schedule", [(1, 1, 0.5), (1, 0, 0.5)])
def test_a_cut_under_a_scheduler_reaches_an_optimizer_that_reads_its_rate_before_the_closure(schedule):
    model = Slope()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=1.0, max_iter=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule[step % 3])
    cut = hl.scale_lr(0.25) | hl.on(hl.OptimizerStepCompleted) | hl.once()
    run = hl.attach([cut], optimizer=optimizer, scheduler=scheduler)

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(1))).backward()
        return loss.detach()

    for _ in run.steps(3):
        optimizer.step(closure)
        scheduler.step()
    assert model.w.item() == -(1 + 0.25 * sum(schedule[1:]))


def test_a_subclass_that_calls_super_counts_once_also_after_an_error():
    class Moody(torch.optim.SGD):
        def step(self, fail=False):
            if fail:
                raise MemoryError
            return super().step()

    sgd(mlp())  # which makes torch wrap the base class's step as well
    run = hl.attach([], optimizer=(optimizer := Moody(mlp().parameters())))
    with pytest.raises(MemoryError):
        optimizer.step(fail=True)
    optimizer.step(), optimizer.step()
    run.report(loss=1)
    assert run.history["step"] == [2]


def test_emit_returns_the_changed_event_and_the_directive():
    skip = hl.TrainingDirective(skip_batch=True)
    hooks = [hl.map_loss(lambda loss, event: loss * 2), skip | hl.on(hl.LossComputed) | hl.call_every(2)]
    run = hl.attach(hooks, emits=[hl.LossComputed])
    results = [run.emit(hl.LossComputed, loss=torch.tensor(3.0)) for _ in range(2)]
    assert [(event.loss, event.backward_loss, directive) for event, directive in results] == [
        (6, 6, None),
        (6, 6, skip),
    ]
    with pytest.raises(ValueError, match=r"emits=\[BatchPrepared\]"):
        run.emit(hl.BatchPrepared)


@pytest.mark.parametrize(
    ("hook", "problem"),
    [
        (id | hl.capture("0"), r"id needs ForwardCompleted, which your loop never sends.*emits=\[ForwardCompleted\]"),
        (print | hl.call_every(2, unit="step"), "print needs OptimizerStepCompleted.*optimizer="),
        (hl.saving_hook, "saving_hook asks for save_tags.*checkpoint_dir"),
        (hl.SAM(), "SAM needs wrap_step"),
        (hl.skip_step(), "skip_step asks for skip_optimizer_step at EpochCompleted, which is too late"),
    ],
)
def test_what_the_loop_cannot_do_is_refused_at_once(hook, problem):
    with pytest.raises(ValueError, match=problem):
        hl.attach([hook])


def test_a_hook_that_never_ran_is_named():
    with pytest.warns(hl.HooklibWarning, match="EarlyStopping never ran"):
        list(hl.attach([hl.EarlyStopping()]).epochs(2))


def test_a_hook_can_skip_an_epoch():
    skip = at_epoch(2, hl.TrainingDirective(end_epoch=True), hl.EpochStarted)
    assert list(hl.attach([skip]).epochs(3)) == [1, 3]


def test_several_optimizers_by_name():
    generator, critic = Slope(), Slope()
    optimizers = {"g": sgd(generator, 1.0), "d": sgd(critic, 1.0)}
    run = hl.attach([hl.scale_lr(0.5, group="d/0")], optimizer=optimizers, scheduler={"g": hl.Exponential(0.1)})
    for _ in run.epochs(2):
        for model, name in [(critic, "d"), (critic, "d"), (generator, "g")]:
            optimizers[name].zero_grad()
            model(torch.ones(1)).backward()
            optimizers[name].step()
        run.report(loss=1)
    assert (generator.w.item(), critic.w.item()) == (-1.1, -3)
    assert run.history.rows[1] == {"epoch": 2, "step": 2, "loss": 1, "lr": 0.1, "lr/g/0": 0.1, "lr/d/0": 0.5}


def test_scikit_learn_and_a_plain_loop_need_no_torch():
    script = """
        import json, sys
        import hooklib as hl
        assert not {"torch", "tqdm", "numpy", "lightning", "transformers", "ignite", "optuna"} & sys.modules.keys()
        from sklearn.datasets import load_digits
        from sklearn.linear_model import SGDClassifier
        x, y = load_digits(return_X_y=True)
        model = SGDClassifier(random_state=0)
        run = hl.attach([hl.EarlyStopping("val_accuracy", patience=2)], model=model)
        for epoch in run.epochs(100):
            run.report(val_accuracy=model.partial_fit(x[:1000], y[:1000], classes=range(10)).score(x[1000:], y[1000:]))
        again = hl.attach([hl.EarlyStopping("val_accuracy", patience=2)])
        again.load_state_dict(json.loads(json.dumps(run.state_dict())))
        assert run.stopped and again.history == run.history and len(hl.replay([], run.history)) < 100
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


@pytest.mark.parametrize("route", ["folder", "own file", "own file, then the optimizer's"])
@pytest.mark.parametrize("torch_scheduler", [True, False])
def test_resume_at_an_epochs_boundary_is_exact(route, torch_scheduler):
    def go(seed, stop_after=None, **options):
        model = mlp(dropout=0.3, seed=seed)
        optimizer = sgd(model, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9) if torch_scheduler else hl.Cosine(9)
        hooks = [hl.ReduceLROnPlateau(patience=2, factor=0.5), hl.EMA(0.5), at_epoch(5, hl.restart_schedule())]
        load, file = options.pop("load", None), io.BytesIO()
        run = hl.attach(
            hooks + [hl.saving_hook] * bool(options), model=model, optimizer=optimizer, scheduler=scheduler, **options
        )
        if load:
            run.load_state_dict(load["run"])
            if "optimizer" in route:
                optimizer.load_state_dict(load["optimizer"])
        for epoch in run.epochs(7):
            if epoch - 1 == stop_after and options:
                break
            train_epoch(model, optimizer)
            if torch_scheduler:
                scheduler.step()
            run.report(val_loss=1)
            if epoch == stop_after and not options:
                torch.save({"run": run.state_dict(), "optimizer": optimizer.state_dict()}, file)
                return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        return model, run.history

    if route == "folder":
        model, history = go(0, checkpoint_dir="unbroken")
        go(0, stop_after=4, checkpoint_dir="run")
        resumed, again = go(1, checkpoint_dir="run", resume=True)
    else:
        model, history = go(0)
        resumed, again = go(1, load=go(0, stop_after=4))
    same_weights(resumed, model)
    assert again == history


def test_resume_inside_an_epoch_says_that_it_is_not_exact():
    model = mlp()
    run = hl.attach([], optimizer=(optimizer := sgd(model)))
    train_epoch(model, optimizer)
    state, again = run.state_dict(), hl.attach([], optimizer=optimizer)
    again.load_state_dict(state)
    with pytest.warns(hl.HooklibWarning, match="inside epoch 1, which starts again"):
        assert list(again.epochs(2)) == [1, 2]


@given(
    st.lists(st.sampled_from([1.0, 0.9, 0.8, 0.5, float("nan")]), min_size=8, max_size=8),
    st.integers(1, 3),
    st.sampled_from([None, 1, 3]),
)
def test_replaying_a_runs_history_gives_that_runs_decisions(values, patience, every):
    hooks = [
        hl.ReduceLROnPlateau(patience=patience, factor=0.5),
        hl.EarlyStopping(patience=patience + 2),
        hl.scale_lr(0.9) | hl.call_every(2),
    ]
    cadence = {"validate_every": every, "validate_unit": "step"} if every else {}
    history = trainer(scripted(values), *hooks).fit(batches(2), batches(1), max_epochs=4, **cadence)
    replayed = hl.replay(hooks, history, lr=0.1)
    assert (replayed.decisions, replayed.stop_reason, replayed.notes) == (history.decisions, history.stop_reason, [])
    assert replayed["lr"] == history["lr"]


def test_an_emitted_forward_pass_carries_the_captures():
    model, (inputs, _) = mlp(), batches()[0]
    with hl.attach([id | hl.capture("0")], model=model, emits=[hl.ForwardCompleted]) as run:
        event, _ = run.emit(hl.ForwardCompleted, outputs=model(inputs))
    assert torch.equal(event.captures["0"], model[0](inputs))


def test_a_disabled_scaler_counts_as_none():
    hook, seen = recorder(hl.ModelReady, read=lambda event: event.access.scaler)
    hl.attach([hook], optimizer=sgd(mlp()), scaler=torch.amp.GradScaler("cpu", enabled=False)).close()
    assert seen == [None]


def test_a_path_resumes_without_a_folder_of_its_own():
    trainer(checkpoint_dir="run").fit(batches(), max_epochs=2)
    model = mlp(seed=5)
    assert list(hl.attach([], model=model, optimizer=sgd(model), resume="run").epochs(3)) == [3]
    same_weights(model, hl.load_weights("run"))


def test_the_first_event_that_a_loop_emits_starts_the_epoch():
    hook, seen = recorder(hl.EpochStarted, hl.BatchCompleted, read=lambda event: (type(event), event.epoch))
    with hl.attach([hook], emits=[hl.BatchCompleted]) as run:
        run.emit(hl.BatchCompleted)
    assert seen == [(hl.EpochStarted, 1), (hl.BatchCompleted, 1)]


def test_a_run_whose_hooks_were_taken_over_gives_no_state():
    stopper = hl.EarlyStopping()
    earlier, _later = hl.attach([stopper]), hl.attach([stopper])
    with pytest.raises(ValueError, match="EarlyStopping"):
        earlier.state_dict()


def test_closing_carries_out_what_was_asked_for_in_mid_epoch():
    with hl.attach(
        [hl.save("late") | hl.on(hl.BatchCompleted)], emits=[hl.BatchCompleted], checkpoint_dir="run"
    ) as run:
        run.emit(hl.BatchCompleted)
    assert [path.name.split("-")[:2] for path in sorted(Path("run").glob("*.pt"))] == [
        ["checkpoint", "000002"],
        ["late", "000001"],
    ]
