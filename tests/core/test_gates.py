import time

import pytest
from kit import batches, recorder, trainer

import hooklib as hl

FLAT = {"val_loss": [1.0] * 9}


def epochs_called(transformer, *others, first=True):
    seen = []
    hook = (lambda event: seen.append(event.epoch)) | transformer
    hl.replay([hook, *others] if first else [*others, hook], FLAT)
    return seen


@pytest.mark.parametrize(
    ("transformer", "expected"),
    [
        (hl.call_every(3), [3, 6, 9]),
        (hl.call_every(3, 2), [2, 5, 8]),
        (hl.after(epoch=7), [8, 9]),
        (hl.until(epoch=2), [1, 2]),
        (hl.once(), [1]),
        (hl.after(epoch=3) | hl.once(), [4]),
        (hl.once() | hl.after(epoch=3), [4]),
        (hl.transformer(lambda f: lambda e: f(e) if e.epoch > 4 else None) | hl.once(), [5]),
        (hl.after(epoch=3) | hl.until(epoch=5), [4, 5]),
        (hl.call_every(2, unit="call") | hl.after(epoch=5), [7, 9]),
    ],
    ids=repr,
)
def test_gates_over_epochs(transformer, expected):
    assert epochs_called(transformer) == expected


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("stopper", [hl.EarlyStopping(patience=3), hl.stop() | hl.after(epoch=3)], ids=repr)
@pytest.mark.parametrize(
    ("transformer", "expected"),
    [
        (hl.call_every(3), [3, 4]),
        (hl.call_every(2), [2, 4]),
        (hl.call_every(3, final=False), [3]),
        (hl.call_every(3, 5), []),
        (hl.call_every(3) | hl.until(epoch=3), [3]),
        (hl.call_every(5) | hl.call_every(3), [4]),
    ],
    ids=repr,
)
def test_a_periodic_hook_is_called_once_in_the_epoch_of_a_stop(transformer, expected, stopper, first):
    assert epochs_called(transformer, stopper, first=first) == expected


def test_of_a_final_call_only_a_save_counts():
    both = hl.merge(hl.scale_lr(0.1), hl.save("last")) | hl.call_every(100)
    history = hl.replay([both, hl.stop()], FLAT)
    assert [decision.directive for decision in history.decisions] == [hl.stop(), hl.save("last")]


def test_catch_warns_and_goes_on_even_in_a_final_call():
    with pytest.warns(hl.HooklibWarning, match="ZeroDivisionError.* at EpochCompleted"):
        history = hl.replay([(lambda: 1 / 0) | hl.call_every(5) | hl.catch(ArithmeticError), hl.stop()], FLAT)
    assert len(history) == 1
    with pytest.raises(ZeroDivisionError):
        hl.replay([(lambda: 1 / 0) | hl.catch(OSError)], FLAT)


def test_the_default_unit_is_the_triggers_own():
    def called(kind, **options):
        hook, seen = recorder(kind, read=lambda event: event.identity.global_batch_step)
        trainer(hook | hl.call_every(2, **options), accumulate=2).fit(batches(4), max_epochs=2)
        return seen

    assert called(hl.BatchCompleted) == [2, 4, 6, 8]
    assert called(hl.GradientsUnscaled) == called(hl.OptimizerStepCompleted) == [4, 8]
    assert called(hl.MetricsReported) == [8]
    assert called(hl.BatchCompleted, unit="epoch") == [5]  # once for each value of the counter


def test_seconds(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    hook = (lambda: "called") | hl.call_every(10, unit="second")
    results = []
    for now[0] in (100, 105, 111, 119, 155, 156):
        results.append(hook())
    assert results == [None, None, "called", None, "called", None]
    assert hook.trigger == (hl.OptimizerStepCompleted,)


def test_a_counter_needs_an_event():
    with pytest.raises(TypeError, match="leave the unit out"):
        (print | hl.call_every(2, unit="epoch"))(0.5)
    with pytest.raises(TypeError, match="reads an event"):
        (print | hl.after(step=1))(0.5)


def test_an_event_without_an_identity_is_counted_by_calls():
    hook = (lambda event: "called") | hl.call_every(2)
    assert [hook(hl.EpochCompleted(hl.TrainingAccess())) for _ in range(4)] == [None, "called"] * 2


def test_the_final_call_reaches_through_a_wrapper_that_saves_its_pipe_itself():
    class Wrapper(hl.Hook):
        def state_dict(self):
            return {"inner": super().state_dict()}

    seen = []
    hook = Wrapper((lambda event: seen.append(event.epoch)) | hl.call_every(3))
    with hl.attach([hook, hl.stop() | hl.after(epoch=3)]) as run:
        list(run.epochs(9))
    assert (seen, list(run.hooks.state_dict()["<lambda>"])) == ([3, 4], ["wrapped"])
