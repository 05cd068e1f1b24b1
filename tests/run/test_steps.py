import contextlib
import copy
import inspect
import multiprocessing
import os
import pickle
import random
import signal
import warnings
from pathlib import Path

import gpt_loop
import numpy as np
import pytest
import torch
from kit import Slope, at_attempt, at_epoch, batches, mlp, recorder, same_weights, sgd
from torch.nn.functional import cross_entropy

import hooklib as hl


def test_the_gpt_loop_gains_hooks_in_six_lines_and_passive_ones_change_nothing():
    before, after = (
        map(str.strip, inspect.getsourcelines(f)[0][1:-1]) for f in (gpt_loop.unchanged, gpt_loop.with_hooks)
    )
    assert len(set(after) - set(before)) <= 6
    model, history = gpt_loop.with_hooks([hl.EMA(), hl.GradNorm(), hl.EarlyStopping(patience=99)], "run")
    same_weights(model, gpt_loop.unchanged())
    assert (history["step"], history["epoch"]) == ([0, 5, 10, 15, 20], [1] * 5)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("attempt", [1, 6, 9, 12, 24])
def test_the_gpt_loop_is_killed_and_resumes_exactly(attempt, number):
    kill = at_attempt(attempt, lambda: os.kill(os.getpid(), number))
    child = multiprocessing.get_context("fork").Process(
        target=gpt_loop.with_hooks, args=([*gpt_loop.active_hooks(), kill], "run")
    )
    child.start(), child.join()
    assert child.exitcode == (-9 if number == signal.SIGKILL else 143)
    assert number == signal.SIGKILL or list(Path("run").glob(f"checkpoint-*step{attempt}.pt"))
    (model, history), expected = (gpt_loop.with_hooks(gpt_loop.active_hooks(), name) for name in ("run", "unbroken"))
    assert (history, len(history.decisions)) == (expected[1], 10)
    same_weights(model, expected[0])


def slope_run(*hooks, **options):
    model = Slope()
    optimizer = sgd(model, 1.0)

    def update():
        optimizer.zero_grad(), model(torch.ones(1)).backward(), optimizer.step()

    return hl.attach(hooks, model=model, optimizer=optimizer, **options), update


def test_a_report_before_the_loop_is_a_row_of_the_one_epoch_and_is_not_repeated():
    for n, passes in [(3, [1, 2, 3]), (5, [4, 5])]:
        run, update = slope_run(checkpoint_dir="run", resume=True)
        run.report(val_loss=9)
        for step in run.steps(n):
            update()
            assert (step, run.step, run.epoch) == (passes.pop(0), step, 1)
            if step % 2 == 0:
                run.report(val_loss=1)
    assert [(row["epoch"], row["step"]) for row in run.history] == [(1, 0), (1, 2), (1, 4)]


@pytest.mark.parametrize("at_the_top", [False, True])
@pytest.mark.parametrize("loop", ["steps", "epochs"])
def test_a_save_that_a_row_asks_for_holds_that_rows_weights(loop, at_the_top):
    model = mlp(norm=True)
    optimizer = sgd(model)
    run = hl.attach([hl.save("best") | hl.when(hl.improved())], model=model, optimizer=optimizer, checkpoint_dir="run")
    data = iter(batches(8))
    for _ in getattr(run, loop)(4):
        for turn in (at_the_top, not at_the_top):
            if turn:
                run.report(val_loss=abs(run.step - 2))
                best = copy.deepcopy(model.state_dict()) if run.step == 2 else locals().get("best")
            else:
                inputs, targets = next(data)
                optimizer.zero_grad(), cross_entropy(model(inputs), targets).backward(), optimizer.step()
    same_weights(hl.load_weights("run", tag="best"), best)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_stop_ends_the_loop_with_the_best_weights(breaks):
    look, models = recorder(hl.ModelReady, read=lambda event: event.model)
    run, update = slope_run(hl.EarlyStopping(patience=1, restore_best=True), look)
    (model,) = models
    for _ in run.steps(99):
        run.report(val_loss=abs(run.step - 2))
        if breaks and run.stopped:
            break
        update()
    assert (run.step, model.w.item()) == (3 if breaks else 4, -2)
    with pytest.raises(ValueError, match="closed"):
        run.report(val_loss=1)


def test_without_an_optimizer_each_pass_is_a_step():
    run = hl.attach([hl.EarlyStopping(patience=hl.share_of_remaining(0.5))])
    for _ in run.steps(20):
        run.report(val_loss=1)
    assert run.history["step"] == [*range(1, 9)]


def test_what_counts_epochs_is_refused():
    with pytest.raises(ValueError, match="schedule_unit='step'"):
        slope_run(scheduler=hl.Cosine(9))[0].steps(9)
    with pytest.raises(ValueError, match="saving_hook.*run.steps.*unit='step'"):
        slope_run(hl.saving_hook | hl.call_every(5), checkpoint_dir="run")[0].steps(9)


def test_the_loops_own_state_is_restored_in_place():
    def draws(folder, n):
        state = {"torch": torch.Generator(), "numpy": np.random.default_rng(0), "python": random.Random(0)}
        state |= {"counters": {"tokens": 0}, "scaler": torch.nn.Linear(1, 1)}
        run = hl.attach([], state=state, checkpoint_dir=folder, resume=True)
        for step in run.steps(n):
            state["counters"]["tokens"] += step
            state["scaler"].bias.data.fill_(0) if step == 1 else state["scaler"].bias.data.add_(1)
            drawn = torch.rand(1, generator=state["torch"]).item(), state["numpy"].random(), state["python"].random()
        return drawn, state["counters"], state["scaler"].bias.item()

    draws("run", 2)
    assert draws("run", 4) == draws("unbroken", 4)
    with pytest.raises(TypeError, match="state\\['n'\\] is of type int.*dict"):
        hl.attach([], state={"n": 0})


def test_a_closed_run_pickles_and_copies_with_its_history():
    run, update = slope_run(at_epoch(1, hl.scale_lr(0.5)), hl.KeepBest())
    update(), run.report(val_loss=1)
    with pytest.raises(TypeError, match="Close it first"):
        pickle.dumps(run)
    run.close()
    for twin in (pickle.loads(pickle.dumps(run)), copy.deepcopy(run)):
        assert (twin.history, twin.step, twin.lr, repr(twin)) == (run.history, 1, [0.5], repr(run))


def test_a_list_of_hooks_may_hold_config_items():
    watch, seen = recorder(hl.MetricsReported)
    history = hl.replay([{"type": "EarlyStopping", "patience": 2}, watch], {"val_loss": [1] * 9})
    assert len(history) == len(seen) == 3


@pytest.mark.filterwarnings("ignore:There is nothing to do")
def test_a_resumed_run_warns_only_of_hooks_that_never_ran_before_the_resume_either():
    def train(folder, steps, emits):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        hooks = [hl.Recover(), hl.around("validation", contextlib.nullcontext)]
        given = {"model": model, "optimizer": optimizer, "emits": [hl.BatchCompleted]}
        run = hl.attach(hooks, **given, checkpoint_dir=folder, resume=True)
        for step in run.steps(steps):
            optimizer.step()
            if emits:
                run.emit(hl.BatchCompleted, loss=torch.ones(()))
            if step == 1:
                with run.validating():
                    pass

    for steps in (2, 2, 3):
        train("emitting", steps, emits=True)
        with pytest.warns(hl.HooklibWarning, match="Recover never ran"):
            train("silent", steps, emits=False)


def test_a_resume_from_the_top_of_a_pass_drops_only_the_reports_that_it_has():
    def train(folder, fails_at=None):
        model = Slope()
        optimizer = sgd(model)
        options = {"metric_names": ["val_loss"], "checkpoint_dir": folder, "resume": True}
        with hl.attach([hl.SaveBest("val_loss")], model=model, optimizer=optimizer, **options) as run:
            for step in run.steps(3):
                run.report(probe=step)
                run.report(val_loss=1 / step)
                if step == fails_at:
                    raise ConnectionError
                optimizer.step()
                run.report(train_loss=step)
        return run.history.rows

    with pytest.raises(ConnectionError):
        train("run", fails_at=2)
    assert train("run") == train("unbroken")


def test_a_finished_run_that_is_started_again_has_no_further_epoch_event():
    for expected in (["EpochStarted", "EpochCompleted"], []):
        hook, seen = recorder(hl.EpochStarted, hl.EpochCompleted)
        with warnings.catch_warnings(action="ignore"):
            list(hl.attach([hook], checkpoint_dir="run", resume=True).steps(2))
        assert seen == expected
