import errno
import signal
import threading
from pathlib import Path

import pytest
import torch
from kit import accuracy, at_batch, batches, mlp, recorder, same_weights, scripted, trainer

import hooklib as hl

EVERY_OTHER = hl.saving_hook | hl.call_every(2, unit="step")


def names(pattern="*.pt", folder="run"):
    return sorted(path.name for path in Path(folder).glob(pattern))


def test_the_best_k_are_kept_across_resumes_and_beside_keep_last():
    for epochs in (3, 7):
        hooks = scripted([4, 2, 3, 9, torch.nan, 1, 2]), (best := hl.SaveBest(k=3)), hl.save("best")
        trainer(*hooks, checkpoint_dir="run", keep_last=1).fit(batches(), batches(), max_epochs=epochs, resume=True)
    assert [(value, path.name[12:18]) for value, path in best.kept] == [(1, "epoch6"), (2, "epoch2"), (2, "epoch7")]
    assert [name[12:18] for name in names("best*")] == ["epoch2", "epoch5", "epoch6", "epoch7"]
    same_weights(hl.load_weights("run", tag="best"), hl.load_weights(best.kept[0][1]))


@pytest.mark.parametrize("average", [None, lambda: hl.EMA(0.9), lambda: hl.SWA(1)])
def test_the_best_gives_the_weights_that_earned_the_value(average):
    fitted = trainer(
        best := hl.SaveBest(k=2), *([average()] if average else []), model=mlp(norm=True), checkpoint_dir="run"
    )
    history = fitted.fit(batches(), batches(seed=2), max_epochs=6, validate_every=3, validate_unit="step")
    Path("run").rename("moved")
    fitted.model.load_state_dict(hl.load_weights("moved", tag="best"))
    assert fitted.evaluate(batches(seed=2))["loss"] == best.kept[0][0] == min(history["val_loss"])


def test_a_best_save_that_a_kill_left_undone_still_gives_the_average():
    def fit():
        hooks = hl.EMA(0.9), hl.SaveBest(tag="first"), hl.SaveBest()
        trainer(*hooks, checkpoint_dir="run").fit(batches(), batches(), max_epochs=1, resume=True)
        return hl.load_weights("run", tag="best")

    unbroken = fit()
    for name in names("best*") + names("checkpoint*"):
        Path("run", name).unlink()
    with pytest.warns(hl.HooklibWarning, match="nothing to do"):
        same_weights(fit(), unbroken)


def test_if_the_best_is_damaged_the_next_is_taken():
    trainer(scripted([1, 2]), best := hl.SaveBest(k=2), checkpoint_dir="run").fit(batches(), batches(), max_epochs=2)
    best.kept[0][1].write_bytes(b"")
    with pytest.warns(hl.HooklibWarning, match="damaged.*next best"):
        same_weights(hl.load_weights("run", tag="best"), hl.load_weights(best.kept[1][1]))


def test_in_a_replay_save_best_is_only_journalled():
    history = hl.replay([hl.SaveBest("accuracy", k=2)], {"accuracy": [2, 3, 1, 2, 4]})
    assert [decision.epoch for decision in history.decisions] == [1, 2, 5]


@pytest.fixture
def slow_disk(monkeypatch):
    """Writes wait until the event is set."""
    save, go = torch.save, threading.Event()
    monkeypatch.setattr(torch, "save", lambda state, file: (go.wait(20), save(state, file)))
    return go


def test_training_goes_on_while_a_save_is_written(slow_disk):
    watch, saved = recorder(hl.CheckpointSaved, read=lambda event: (event.step >= 5, event.path.exists()))
    hooks = at_batch(2, hl.save("early")), at_batch(6, slow_disk.set), watch
    trainer(*hooks, checkpoint_dir="run", save_in_background=True).fit(batches(8), max_epochs=1)
    (reference := trainer()).fit(batches(8)[:2], max_epochs=1)
    same_weights(hl.load_weights("run", tag="early"), reference.model)
    assert saved == [(True, True)] * 2


def test_a_signal_waits_for_the_write(slow_disk):
    threading.Timer(0.3, slow_disk.set).start()
    hooks = at_batch(2, hl.save("early")), at_batch(3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer(*hooks, checkpoint_dir="run", save_in_background=True).fit(batches(8), max_epochs=1)
    assert names() == ["checkpoint-000002-epoch1-step3.pt", "early-000001-epoch1-step2.pt"]


def test_the_buffers_are_kept_from_one_save_to_the_next(monkeypatch):
    save, places = torch.save, []
    monkeypatch.setattr(
        torch, "save", lambda state, file: (places.append(state["model"]["0.weight"]), save(state, file))
    )
    (fitted := trainer(EVERY_OTHER, checkpoint_dir="run", save_in_background=True)).fit(batches(8), max_epochs=1)
    assert len(places) > 3
    assert len({tensor.data_ptr() for tensor in [*places, fitted.model[0].weight]}) == 2


def test_a_write_that_fails_raises_and_the_next_fit_makes_it(monkeypatch):
    def full(state, file):
        raise OSError(errno.ENOSPC, "No space left on device")

    wait = at_batch(3, lambda: [one.join() for one in threading.enumerate() if one.name == "hooklib-save"] and None)
    fitted = trainer(at_batch(2, hl.save("early")), wait, checkpoint_dir="run", save_in_background=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        with pytest.raises(hl.CheckpointError, match="No space left"):
            fitted.fit(batches(8), max_epochs=1)
    assert names("*") == []
    assert fitted.fit(batches(8), max_epochs=1).rows == trainer().fit(batches(8), max_epochs=1).rows
    (reference := trainer()).fit(batches(8)[:2], max_epochs=1)
    same_weights(hl.load_weights("run", tag="early"), reference.model)


def test_a_long_history_is_packed_and_comes_back_as_it_was(monkeypatch):
    def report(run, count):
        for index in range(count):
            run.report({"loss": 1 / (index + 1)} | ({"val/x": float("inf")} if index % 7 else {}))
        run.close()

    report(run := hl.attach([hl.EarlyStopping("loss"), hl.CSVLogger("log.csv")], checkpoint_dir="run"), 1500)
    assert not isinstance(torch.load(f"run/{names()[0]}")["history"]["rows"], list)
    again = hl.attach([stopper := hl.EarlyStopping("loss"), hl.CSVLogger("log.csv")], checkpoint_dir="run", resume=True)
    assert (repr(again.history.rows), stopper.monitor.history) == (repr(run.history.rows), run.history["loss"])


def test_pruning_opens_no_checkpoint_that_the_run_has_written(monkeypatch):
    monkeypatch.delattr(torch, "load")
    trainer(EVERY_OTHER, checkpoint_dir="run", keep_last=2).fit(batches(12), max_epochs=1)
    assert len(names()) == 2


def test_hooks_that_are_registered_one_at_a_time_run_as_a_list_of_them_does():
    def order(register):
        seen = []
        hooks = [(lambda n=n: seen.append(n)) | hl.on(hl.MetricsReported) | hl.priority(n % 3) for n in range(9)]
        hooks[4:4] = [hl.log_to(lambda row, step: seen.append("log")), hl.measure(a=lambda: seen.append("measure"))]
        register(hooks).fit(batches(), max_epochs=1)
        return seen

    def one_at_a_time(hooks):
        fitted = trainer(progress=True)
        for hook in hooks:
            fitted.hooks.register(hook)
        return fitted

    assert order(one_at_a_time) == order(lambda hooks: trainer(*hooks)) == ["measure", 0, 3, 6, 1, 4, 7, 2, 5, 8, "log"]


def test_two_metrics_are_never_ranked_under_one_tag():
    def fit(*hooks, epochs=2):
        fitted = trainer(*hooks, checkpoint_dir="run", metrics=[accuracy])
        return fitted.fit(batches(), batches(), max_epochs=epochs, resume=True)

    with pytest.raises(ValueError, match="shares the tag 'best'"):
        fit(hl.SaveBest("val_loss"), hl.SaveBest("val_accuracy"))
    fit(hl.SaveBest("val_loss"))
    with pytest.warns(hl.HooklibWarning, match="state"), pytest.raises(ValueError, match="for another SaveBest"):
        fit(hl.SaveBest("val_accuracy"), epochs=3)
    hooks = hl.SaveBest("val_loss"), hl.SaveBest("val_accuracy", tag="accurate")
    with pytest.warns(hl.HooklibWarning, match="state"):
        history = fit(*hooks, epochs=3)
    assert [hook.kept[0][0] for hook in hooks] == [min(history["val_loss"]), history["val_accuracy"][-1]]


def test_a_best_checkpoint_that_was_deleted_gives_up_its_place():
    def fit(epochs):
        best = hl.SaveBest(k=2)
        fitted = trainer(scripted([1, 2, 3]), best, checkpoint_dir="run")
        fitted.fit(batches(), batches(), max_epochs=epochs, resume=True)
        return best.kept

    fit(2)[0][1].unlink()
    assert [(value, path.exists()) for value, path in fit(3)] == [(2, True), (3, True)]


def test_hooks_hear_of_a_background_save_in_the_middle_of_the_epoch():
    def wait():
        for thread in set(threading.enumerate()) - earlier:
            thread.join()

    earlier = set(threading.enumerate())
    hook, steps = recorder(hl.CheckpointSaved, read=lambda event: event.step)
    saves = hl.saving_hook | hl.call_every(99, start=2, unit="step")
    fitted = trainer(saves, at_batch(4, wait), hook, checkpoint_dir="run", save_in_background=True)
    fitted.fit(batches(9), max_epochs=1)
    assert 2 <= steps[0] <= 4
