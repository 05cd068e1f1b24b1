import copy
import math
import pickle

import pytest
from kit import batches, mlp, scripted, trainer
from torch.optim import SGD

import hooklib as hl

ROWS = [{"a": 1, "b": 9}, {"a": 5}, {"a": 9, "b": 1}, {"b": 9}, {"a": math.nan, "b": math.nan}, {"a": 9, "b": 9}]
A = hl.above("a", 5)
B = hl.below("b", 5)


def is_even(event):
    return event.epoch % 2 == 0


class HighB(hl.Condition):
    metric_key = "b"

    def __call__(self, event):
        return event.row.get("b", 0) > 5


def holds_at(condition, rows=ROWS):
    return [decision.epoch for decision in hl.replay([hl.save() | hl.when(condition)], rows).decisions]


@pytest.mark.parametrize(
    ("condition", "source", "epochs"),
    [
        (A, "above('a', 5)", [3, 6]),
        (~A, "~above('a', 5)", [1, 2, 5]),
        (~~A, "~~above('a', 5)", [3, 6]),
        (A & B, "above('a', 5) & below('b', 5)", [3]),
        (A & is_even, "above('a', 5) & is_even", [6]),
        (B | is_even, "below('b', 5) | is_even", [2, 3, 4, 6]),
        (~(A | B), "~(above('a', 5) | below('b', 5))", [1, 5]),
        (~A & ~B, "~above('a', 5) & ~below('b', 5)", [1, 5]),
        (~(A & B), "~(above('a', 5) & below('b', 5))", [1, 2, 4, 5, 6]),
        (~HighB(), "~HighB(...)", [3, 5]),
    ],
    ids=str,
)
def test_conditions_combine(condition, source, epochs):
    for twin in (condition, copy.deepcopy(condition), pickle.loads(pickle.dumps(condition))):
        assert (repr(twin), holds_at(twin)) == (source, epochs)


def test_every_part_sees_every_value():
    assert holds_at(hl.above("loss", 2) | hl.improved("loss"), {"loss": [3, 1, 5, 1.5]}) == [1, 2, 3]
    assert holds_at(hl.below("loss", 9) & hl.plateau("loss", 2), {"loss": [9, 9, 8, 9, 8]}) == [5]


def test_a_pipe_stays_a_pipe_and_a_hook_on_the_left_points_to_when():
    assert isinstance(hl.improved() | hl.after(epoch=2), hl.TrainerHook)
    for hook in (hl.stop(), hl.EarlyStopping(), is_even):
        with pytest.raises(TypeError, match=r"when\(above"):
            hook | A


def test_a_limits_metric_is_checked_before_the_first_update():
    with pytest.raises(hl.MetricNotFoundError, match="Did you mean 'val_loss'"):
        trainer(hl.stop() | hl.when(~hl.above("val_los", 1))).fit(batches(), batches(), max_epochs=1)


def test_patience_may_be_a_function():
    hook = hl.EarlyStopping(patience=lambda event: 9 if event.epoch < 5 else 1)
    assert len(hl.replay([hook], {"val_loss": [1] * 9})) == 5
    with pytest.raises(TypeError, match="whole number"):
        hl.replay([hl.EarlyStopping(patience=lambda event: None)], {"val_loss": [1]})


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 20},
        {"max_epochs": 40, "validate_every": 2},
        {"max_epochs": 10, "validate_every": 2, "validate_unit": "step"},
        {"max_steps": 60, "validate_every": 3, "validate_unit": "step"},
        {"max_steps": 60, "max_epochs": 99, "validate_every": 3, "validate_unit": "step"},
    ],
)
def test_share_of_remaining_counts_the_checks_to_come(options):
    stopper = hl.EarlyStopping(patience=hl.share_of_remaining(0.5))
    history = trainer(scripted([1] * 20), stopper).fit(batches(), batches(1), **options)
    assert len(history["val_loss"]) == next(n for n in range(1, 21) if n - 1 >= math.ceil(0.5 * (20 - n))) == 8


def test_share_of_remaining_needs_the_runs_length():
    with pytest.raises(ValueError, match="needs the run's length"):
        hl.attach([hl.EarlyStopping(patience=hl.share_of_remaining())]).report(val_loss=1)


def test_a_plateau_cuts_one_group():
    def build(group):
        model = mlp()
        groups = [{"params": model[0].parameters()}, {"params": model[4].parameters(), "name": "head"}]
        return hl.attach([hl.ReduceLROnPlateau(factor=0.5, group=group)], optimizer=SGD(groups, lr=1.0))

    run = build("head")
    run.report(loss=1), run.report(loss=1)
    assert run.lr == [1, 0.5]
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        build("haed").report(loss=1)


def test_reset_patience_keeps_the_best():
    run = hl.attach([stopper := hl.EarlyStopping(patience=2)])
    for loss in (1, 2, 2, 2):
        stopper.monitor.reset_patience()
        run.report(loss=loss)
    assert (run.stopped, stopper.monitor.best_value) == (False, 1)
