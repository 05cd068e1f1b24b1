import pickle

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import hooklib as hl


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (hl.Cosine(8, min_factor=0.1), lambda o: torchs.CosineAnnealingLR(o, 8, eta_min=0.05)),
        (hl.Exponential(0.9), lambda o: torchs.ExponentialLR(o, 0.9)),
        (hl.Polynomial(6, power=2), lambda o: torchs.PolynomialLR(o, 6, power=2)),
        (hl.Step([2, 5], 0.3), lambda o: torchs.MultiStepLR(o, [2, 5], 0.3)),
        (hl.Constant() | hl.warmup(5), lambda o: torchs.LinearLR(o, 0.2, total_iters=4)),
    ],
)
def test_a_schedule_equals_torchs(ours, theirs):
    scheduler = theirs(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.5))
    for t in range(9):
        assert ours(0.5, t) == pytest.approx(scheduler.get_last_lr()[0])
        scheduler.step()


def test_schedules_pipe_like_hooks():
    schedule = hl.Cosine(100, 0.1) | (hl.warmup(5) | hl.rescale(2))
    assert (
        schedule == hl.Cosine(100, 0.1).bind(hl.warmup(5)).bind(hl.rescale(2)) == pickle.loads(pickle.dumps(schedule))
    )
    assert repr(schedule) == "Cosine(100, min_factor=0.1) | warmup(5) | rescale(2.0)"
    assert schedule.parameters == {"length": 100, "min_factor": 0.1, "warmup": 5, "factor": 2}
    assert (schedule.length, schedule(1, 0), schedule(1, 999)) == (105, 0.4, 0.2)


def test_users_functions_pipe_too():
    floored = hl.Exponential(0.5) | (lambda inner: lambda base, t: max(inner(base, t), 0.2))
    assert ([floored(1, t) for t in (1, 9)], floored.parameters) == ([0.5, 0.2], {"gamma": 0.5})
    assert ((lambda base, t: base * 3) | hl.warmup(2))(1, 0) == 1.5


def test_a_schedule_plots_its_own_length():
    (line,) = (hl.Cosine(4) | hl.warmup(2)).plot(base_lr=2).get_lines()
    assert list(line.get_ydata()) == pytest.approx([1, 2, 2, 1.7071, 1, 0.2929, 0], abs=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: hl.Cosine(0),
        lambda: hl.Cosine(5, 2),
        lambda: hl.Step(3),
        lambda: hl.warmup(-1),
        lambda: hl.Cosine(5) | hl.once(),
    ],
)
def test_bad_arguments(build):
    with pytest.raises((TypeError, ValueError)):
        build()


def test_then_runs_the_second_from_its_own_start_and_is_stored():
    schedule = hl.Polynomial(2, min_factor=0.5) | hl.then(hl.Exponential(0.5)) | hl.then(hl.Polynomial(2), at=5)
    assert [schedule(8, t) for t in range(8)] == [8, 6, 8, 4, 2, 8, 4, 0]
    assert repr(schedule) == "Polynomial(2, min_factor=0.5) | then(Exponential(0.5)) | then(Polynomial(2), at=5)"
    history = hl.replay([hl.TrainingDirective(schedule=schedule)], {"loss": [1]})
    history.save("history.json")
    assert (hl.History.load("history.json").decisions[0].directive.schedule, schedule.length) == (schedule, 7)
    with pytest.raises(ValueError, match="has no end.*at="):
        hl.Constant() | hl.then(hl.Cosine(3))
