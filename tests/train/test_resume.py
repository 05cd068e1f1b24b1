import os
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import accuracy, at_batch, at_epoch, batches, dataset, loader, mlp, same_weights, scripted, sgd, trainer
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics.classification import MulticlassF1Score

import hooklib as hl

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


class Augmented(Dataset):
    def __init__(self):
        self.data = dataset(36)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, target = self.data[index]
        return inputs + 0.1 * torch.randn(4) + 0.1 * random.random() + 0.1 * np.random.rand(), target


class Stream:
    def __iter__(self):
        yield from DataLoader(Augmented(), 8, shuffle=True)
        torch.rand(1)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 8, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "sampler's generator": lambda: DataLoader(
        data := dataset(36), 8, sampler=RandomSampler(data, generator=torch.Generator())
    ),
    "no length": Stream,
    "workers": lambda: DataLoader(Augmented(), 8, shuffle=True, num_workers=2),
    "torchdata": lambda: StatefulDataLoader(Augmented(), 8, shuffle=True),
}


def job(*hooks, seed=0, data="shuffled", **options):
    """A trainer with something of everything, and the call that fits it."""
    random.seed(seed), np.random.seed(seed)
    model = mlp(dropout=0.2, norm=True, seed=seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    fitted = trainer(
        hl.EMA(0.7),
        hl.Mixup(),
        hl.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=9),
        hl.restart_schedule() | hl.after(epoch=1) | hl.once(),
        hl.skip_step() | hl.on(hl.OptimizerStepStarting) | hl.call_every(5, unit="call"),
        *hooks,
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20),
        schedule_unit="step",
        metrics={"accuracy": accuracy, "f1": MulticlassF1Score(3)},
        accumulate=2,
        precision="fp16",
        **options,
    )
    train = LOADERS[data]() if isinstance(data, str) else data
    return fitted, lambda **more: fitted.fit(
        train, batches(2), max_epochs=3, validate_every=2, validate_unit="step", **more
    )


@pytest.mark.parametrize("data", LOADERS)
def test_every_checkpoint_resumes_to_the_same_weights_and_history(data):
    def savers():
        return [hl.save() | hl.on(kind) for kind in (hl.OptimizerStepCompleted, hl.EpochStarted, hl.EpochCompleted)]

    unbroken, fit = job(*savers(), data=data, checkpoint_dir="run", keep_last=None)
    history, paths = fit(), sorted(Path("run").iterdir())
    assert len(paths) >= 11
    for index, path in list(enumerate(paths[:-1]))[:: 3 if data == "workers" else 1]:
        resumed, fit = job(*savers(), seed=9, data=data, checkpoint_dir=f"again{index}")
        assert fit(resume=path) == history, path
        same_weights(resumed.model, unbroken.model)
        same_weights(hl.load_weights(f"again{index}", averaged=True), hl.load_weights("run", averaged=True))


def signalling(number, batch, kind=hl.BatchPrepared):
    return at_batch(batch, lambda: os.kill(os.getpid(), number), kind)


@pytest.mark.parametrize("new_process", [True, False])
@pytest.mark.parametrize(
    ("number", "raised", "batch"),
    [(signal.SIGINT, KeyboardInterrupt, 1), (signal.SIGINT, KeyboardInterrupt, 5), (signal.SIGTERM, SystemExit, 8)],
)
def test_a_signal_finishes_the_window_saves_and_adds_no_row(number, raised, batch, new_process):
    unbroken, fit = job()
    history, handler = fit(), signal.getsignal(number)
    resumed, fit = job(signalling(number, batch), checkpoint_dir="run")
    with pytest.raises(raised) as caught:
        fit()
    assert (getattr(caught.value, "code", 143), signal.getsignal(number)) == (143, handler)
    assert resumed.history.rows == history.rows[: len(resumed.history)]
    assert (
        torch.load(next(Path("run").iterdir()), weights_only=True)["position"]["global_batch_step"]
        == {1: 2, 5: 5, 8: 9}[batch]
    )
    if new_process:
        resumed, fit = job(seed=9, checkpoint_dir="run")
    torch.rand(1)
    assert fit(resume=new_process) == history
    same_weights(resumed.model, unbroken.model)


def test_a_signal_during_validation_adds_its_row_after_the_resume():
    class Interrupting(list):
        def __iter__(self):
            if not signalled:
                signalled.append(os.kill(os.getpid(), signal.SIGINT))
            return super().__iter__()

    fitted, signalled = trainer(), []
    with pytest.raises(KeyboardInterrupt):
        fitted.fit(batches(), Interrupting(batches()), max_epochs=1)
    assert fitted.history.rows == []
    assert fitted.fit(batches(), batches(), max_epochs=1) == trainer().fit(batches(), batches(), max_epochs=1)


def test_a_second_ctrl_c_acts_at_once_and_the_next_fit_goes_on():
    fitted = trainer(signalling(signal.SIGINT, 1), signalling(signal.SIGINT, 2), accumulate=4, checkpoint_dir="run")
    with pytest.raises(KeyboardInterrupt):
        fitted.fit(batches(), max_epochs=1)
    assert (os.listdir("run"), fitted.model[0].weight.grad) == ([], None)
    assert fitted.fit(batches(), max_epochs=1)["step"] == [1]


def test_in_your_own_loop_a_signal_is_acted_on_at_the_epochs_end():
    run = hl.attach([], model=mlp(), checkpoint_dir="run")
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        for epoch in run.epochs(9):
            if epoch == 2:
                os.kill(os.getpid(), signal.SIGINT)
            run.report(loss=epoch)
    assert list(hl.attach([], model=mlp(), checkpoint_dir="run", resume=True).epochs(4)) == [3, 4]


def test_off_the_main_thread():
    fitted = trainer(checkpoint_dir="run")
    thread = threading.Thread(target=lambda: fitted.fit(batches(), max_epochs=2))
    thread.start(), thread.join()
    assert len(fitted.history) == 2


def test_skipping_to_the_position_does_not_run_the_model():
    trainer(checkpoint_dir="run").fit(batches(9), max_steps=7)
    model, calls = mlp(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    trainer(model=model, checkpoint_dir="run").fit(batches(9), max_steps=9, resume=True)
    assert len(calls) == 2


def test_where_a_resume_cannot_be_exact_it_says_why():
    trainer(checkpoint_dir="run").fit(batches(9), max_steps=7)
    with pytest.warns(hl.HooklibWarning, match="batch 1 of this epoch is not the one that was trained on"):
        trainer().fit(batches(9, seed=4), max_steps=9, resume="run")
    with pytest.warns(hl.HooklibWarning, match="batch 7 of this epoch"):
        trainer().fit(batches(9)[:1] + batches(8, seed=4), max_steps=9, resume="run")


@pytest.mark.parametrize("pause", [5, 7])
def test_persistent_workers_resume_in_the_same_order(pause):
    def fit(steps, **options):
        data = DataLoader(dataset(40), 8, shuffle=True, num_workers=1, persistent_workers=True)
        (fitted := trainer(checkpoint_dir=options.pop("folder", None))).fit(data, max_steps=steps, **options)
        return fitted.model

    fit(pause, folder="run")
    with pytest.warns(hl.HooklibWarning, match="Persistent workers"):
        same_weights(fit(14, resume="run"), fit(14))


def stopping(values, epochs, *hooks):
    fitted = trainer(scripted(values), *hooks, checkpoint_dir="run")
    return fitted.fit(batches(1), batches(1), max_epochs=epochs, resume=True)


@pytest.mark.parametrize(("patience", "stops_at"), [(3, 4), (5, 6)])
def test_bad_checks_are_counted_across_a_resume_and_patience_may_change(patience, stops_at):
    values = [1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6]
    assert stopping(values, 3, hl.EarlyStopping(patience=3)).stop_reason is None
    assert len(stopping(values, 7, hl.EarlyStopping(patience=patience))) == stops_at


@pytest.mark.parametrize("order", [1, -1])
def test_a_save_comes_after_every_hook_of_its_point(order):
    stopping([1, 1.1, 1.2], 3, *[hl.save("x") | hl.on(hl.MetricsReported), hl.EarlyStopping()][::order])
    state = torch.load(next(Path("run").glob("x-*-epoch2-*")), weights_only=True)
    assert state["hooks"]["EarlyStopping"]["wrapped"]["monitor"]["bad_checks"] == 1


def test_two_stoppers_on_one_metric_each_get_their_own_state():
    stopping([3, 2, 1], 2, hl.EarlyStopping("val_loss"), hl.EarlyStopping("val_loss", min_delta=5))
    stopping([3, 2, 1], 3, keen := hl.EarlyStopping("val_loss"), strict := hl.EarlyStopping("val_loss", min_delta=5))
    assert (keen.monitor.bad_checks, strict.monitor.bad_checks) == (0, 2)


def test_resuming_a_stopped_run_makes_no_step_and_says_why():
    history = stopping([1, 2, 0], 3, hl.EarlyStopping(patience=1))
    with pytest.warns(hl.HooklibWarning, match="stopped: val_loss has not improved"):
        assert stopping([1, 2, 0], 3, hl.EarlyStopping(patience=1)) == history


def test_resuming_a_finished_run_still_ends_with_the_best_weights():
    def fit():
        fitted = trainer(scripted([1, 2]), hl.EarlyStopping(patience=1, restore_best=True), checkpoint_dir="run")
        fitted.fit(batches(), batches(), max_epochs=3, resume=True)
        return fitted.model

    best = fit()
    with pytest.warns(hl.HooklibWarning, match="stopped"):
        same_weights(fit(), best)


class Halve(hl.ChangeSchedulerOnPlateauCallback):
    def get_scheduler(self, epoch, scheduler):
        return lambda base, t: scheduler(base, t) / 2


@pytest.mark.parametrize(
    "hook",
    [lambda: Halve(patience=1), lambda: at_epoch(1, hl.TrainingDirective(schedule=hl.Cosine(5) | hl.warmup(2)))],
)
def test_a_replaced_schedule_survives(hook):
    expected = trainer(scripted([1] * 6), hook()).fit(batches(1), batches(1), max_epochs=6)["lr"]
    stopping([1] * 6, 3, hook())
    assert stopping([1] * 6, 6, hook())["lr"] == expected
    assert len(set(expected)) > 2


def test_a_group_that_was_added_in_mid_run_survives():
    def fit(epochs, folder):
        model = mlp()
        optimizer = torch.optim.Adam(model[4].parameters())
        add = at_epoch(1, lambda: optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.3}))
        trainer(add, model=model, optimizer=optimizer, checkpoint_dir=folder).fit(
            batches(), max_epochs=epochs, resume=True
        )
        return model

    fit(2, "run")
    same_weights(fit(3, "run"), fit(3, "unbroken"))


def test_the_version_1_checkpoint_opens_and_resumes():
    def build(folder):
        hooks = (
            hl.EMA(0.5),
            hl.EarlyStopping(restore_best=bool(folder)),
            hl.scale_lr(0.5) | hl.call_every(3, unit="step"),
        )
        model = mlp()
        return trainer(
            *hooks,
            model=model,
            optimizer=sgd(model, momentum=0.9),
            scheduler=hl.Cosine(4),
            schedule_unit="epoch",
            checkpoint_dir=folder,
        )

    os.mkdir("run")
    shutil.copy(FIXTURES / "checkpoint-v1.pt", "run/checkpoint-000001-epoch2-step6.pt")  # written by fit(max_steps=6)
    history = build("run").fit(batches(), batches(1), max_steps=12, resume=True)
    (unbroken := build(None)).fit(batches(), batches(1), max_steps=6)
    expected = unbroken.fit(batches(), batches(1), max_steps=12)
    assert (history.decisions, history["val_loss"]) == (expected.decisions, pytest.approx(expected["val_loss"]))
    same_weights(hl.load_weights("run"), unbroken.model, rtol=1e-5, atol=1e-6)


def test_the_version_1_sharded_checkpoint_opens_and_resumes():
    def fit(**options):
        model = mlp()
        fitted = trainer(hl.EMA(0.5), hl.KeepBest(), model=model, optimizer=sgd(model, momentum=0.9), **options)
        return fitted.fit(loader(32, 8), loader(), max_epochs=2, resume=bool(options)), model

    # written by two ranks with fully_shard, each with half of every batch
    shutil.copytree(FIXTURES / "checkpoint-v1.dcp", "run/checkpoint-000001-epoch1-step4.dcp")
    with pytest.warns(hl.HooklibWarning, match="saved by 2 ranks"):
        history, model = fit(checkpoint_dir="run")
    expected, unbroken = fit()
    assert history["val_loss"] == pytest.approx(expected["val_loss"])
    same_weights(model, unbroken, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("anew", [False, True])
def test_a_cleared_stop_stays_cleared_when_the_run_resumes(tmp_path, anew):
    def build():
        return trainer(at_epoch(2, hl.stop("enough")), checkpoint_dir=tmp_path)

    (fitted := build()).fit(batches(), max_epochs=4, resume=True)
    fitted = build() if anew else fitted
    fitted.clear_stop()
    history = fitted.fit(batches(), max_epochs=4, resume=True)
    assert (history["epoch"], history.stop_reason) == ([1, 2, 3, 4], None)


def test_a_part_in_eval_mode_resumes_in_eval_mode():
    (model := mlp(norm=True))[1].eval()
    trainer(model=model, checkpoint_dir="run").fit(batches(), max_epochs=1)
    trainer(model=(resumed := mlp(norm=True)), checkpoint_dir="run").fit(batches(), max_epochs=2, resume=True)
    assert (resumed[0].training, resumed[1].training, resumed[1].num_batches_tracked) == (True, False, 0)


def test_a_repeated_sigterm_still_finishes_the_window():
    with pytest.raises(SystemExit):
        trainer(*[signalling(signal.SIGTERM, 1)] * 2, accumulate=2, checkpoint_dir="run").fit(batches(), max_epochs=1)
    assert os.listdir("run") == ["checkpoint-000001-epoch1-step1.pt"]


def test_a_save_at_run_completed_is_written():
    fitted = trainer(hl.save("final") | hl.on(hl.RunCompleted), checkpoint_dir="run")
    fitted.fit(batches(), max_epochs=1)
    same_weights(hl.load_weights("run", tag="final"), fitted.model)


def test_a_stream_that_had_run_out_is_not_read_again():
    class Stream:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(batches())

    fitted, stream = trainer(), Stream()
    with pytest.raises(ZeroDivisionError):
        fitted.fit(stream, (1 / zero for zero in [0]), max_epochs=1)  # it fails in validation
    assert (fitted.fit(stream, batches(), max_epochs=1)["step"], stream.passes) == ([4], 1)


def test_a_row_at_a_limit_is_judged_as_in_the_longer_run():
    def fit(*limits):
        job = trainer(hl.scale_lr(0.5) | hl.when(hl.behind([{"val_loss": [0, 0, 0]}], min_runs=1, grace=0)))
        for limit in limits:
            job.fit(batches(), batches(1), max_steps=limit, validate_every=2, validate_unit="step")
        return job.history.decisions

    assert fit(2, 8) == fit(8) != []
