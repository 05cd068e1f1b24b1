"""Law 3. However a run is left, it resumes to the unbroken run's weights and rows."""

import contextlib
import inspect

import parts
import pytest
import torch
from breaking import compare, in_a_scratch_folder
from jobs import Job

import hooklib as hl


@pytest.mark.parametrize("first_seed", range(0, 160, 10))
def test_a_broken_job_resumes_to_the_unbroken_one(first_seed):
    comparisons = [compare(seed) for seed in range(first_seed, first_seed + 10)]
    assert [(one.words, one.differences) for one in comparisons if one.verdict == "wrong"] == []
    assert sum(one.verdict == "exact" for one in comparisons) >= 8


@pytest.mark.parametrize("first_seed", [200, 210])
def test_so_does_one_in_a_store(first_seed, bucket):
    comparisons = [compare(seed, folder=f"{bucket}/{seed}") for seed in range(first_seed, first_seed + 10)]
    assert [
        (one.words, one.differences, one.losses) for one in comparisons if one.verdict == "wrong" or one.losses
    ] == []
    assert sum(one.verdict == "exact" for one in comparisons) >= 8


def test_check_resume_agrees():
    with in_a_scratch_folder():
        causes = [
            hl.check_resume(lambda folder, seed=seed: Job(seed).run(folder, resume=True)).cause for seed in range(8)
        ]
    assert set(causes) <= {None, "not resumed"}
    assert causes.count(None) >= 4


@pytest.mark.parametrize("seed", [1040, 1741, 1760, 2009, 2414, 3779, 3976, 4064, 4200, 4311, 4367])
def test_the_rare_ways_out_of_the_long_trial(seed):
    assert compare(seed).verdict == "exact"


@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize("in_with", [False, True])
@pytest.mark.parametrize("poison", [1.0, float("nan")])
def test_going_on_after_a_break_with_a_rollback_or_a_snapshot_pending(folder, in_with, poison):
    def train(break_at):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
        data = list(torch.randn(18, 4, 2))
        data[6] *= poison
        hooks = [
            hl.snapshot() | hl.on(hl.EpochStarted),
            hl.snapshot() | hl.on(hl.BatchCompleted) | hl.call_every(10, unit="call"),
            hl.rollback() | hl.on(hl.BatchCompleted) | hl.call_every(7, unit="call"),
            average := hl.EMA(0.5),
            hl.KeepBest("train_loss"),
        ]
        run = hl.attach(hooks, model=model, optimizer=optimizer, checkpoint_dir=f"run{break_at}" if folder else None)
        for limit in (break_at, None) if break_at else (None,):
            with run if in_with else contextlib.nullcontext():
                for inputs in run.batches(data, steps=6):
                    if run.batch == limit:
                        break
                    run.loss(model(inputs).square().mean()).backward()
                    if run.batch % 3 == 0:
                        optimizer.step()
                        optimizer.zero_grad()
        return repr([model.weight.tolist(), average.averaged_model().weight.tolist(), run.history.rows])

    unbroken = train(None)
    assert [batch for batch in range(2, 18) if train(batch) != unbroken] == []


def test_the_jobs_draw_from_every_built_in_hook():
    def is_a_hook(value):
        if inspect.isclass(value):
            return issubclass(value, hl.TrainerHook)
        returned = getattr(value, "__annotations__", {}).get("return", "")
        return isinstance(value, hl.TrainerHook) or returned.startswith(("TrainerHook", "TrainingDirective"))

    builders = {"TrainerHook", "Hook", "StaticHook", "CallEvery", "chain", "merge", "from_config"}
    drawn = [getattr(hl, name, None) for name in {*parts.HOOKS, *parts.DISPLAYS, *builders}]
    assert [name for name in hl.__all__ if is_a_hook(getattr(hl, name)) and getattr(hl, name) not in drawn] == []


def test_the_comparison_notices_state_that_is_lost(monkeypatch):
    monkeypatch.setattr(parts.Tally, "load_state_dict", lambda self, state: None)
    assert any(compare(seed, ["signal"]).verdict == "wrong" for seed in range(10))
