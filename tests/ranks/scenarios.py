"""What each rank of a real `torchrun` job runs: `scenarios.py NAME...`. A scenario asserts on every rank."""

import contextlib
import datetime
import os
import random
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import breaking
import pytest
import torch
import torch.distributed as dist
from kit import (
    accuracy,
    at_attempt,
    at_batch,
    batches,
    dataset,
    loader,
    mlp,
    recorder,
    same_weights,
    sgd,
    slope_trainer,
    slopes,
    trainer,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import MulticlassF1Score

import hooklib as hl

RANK = int(os.environ.get("RANK", "0"))
CLOSE = {"rtol": 1e-5, "atol": 1e-6}
TIMEOUT = datetime.timedelta(hours=4)
SCENARIOS = {}


def scenario(function):
    return SCENARIOS.setdefault(function.__name__, function)


def on_rank(rank):
    return hl.when(lambda event: event.identity.rank == rank)


def whole(model):
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in model.state_dict().items()
    }


def everywhere_the_same(value):
    dist.all_gather_object(values := [None, None], value)
    if isinstance(value, dict):
        same_weights(*values)
    else:
        assert values[0] == values[1]


def sharded(model):
    fully_shard(model[0])
    return fully_shard(model)


def one_process(data, model, clip=None):
    optimizer = sgd(model)
    for inputs, targets in data:
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


@contextlib.contextmanager
def counting_collectives():
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "all_gather_object"):
            real = getattr(dist, name)
            patch.setattr(dist, name, lambda *args, real=real, **kwargs: (calls.append(1), real(*args, **kwargs))[1])
        yield calls


@scenario
def only_rank_1_asks_to_stop():
    history = trainer(at_attempt(3, hl.stop("rank 1 has had enough")) | on_rank(1)).fit(loader(64, 4), max_epochs=9)
    assert (history["step"], history.stop_reason, len(history.decisions)) == ([3], "rank 1 has had enough", 1)
    everywhere_the_same(history)


@scenario
def metrics_are_reduced_before_hooks_see_them():
    with hl.attach([hook := hl.EarlyStopping()]) as run:
        for value in [[1, 0.8], [1, 1.4]][RANK]:
            run.report(val_loss=value, weighted=hl.Mean(RANK, count=1 + 2 * RANK))
    assert (hook.monitor.history, run.history["weighted"]) == ([1, pytest.approx(1.1)], [0.75] * 2)


@scenario
def an_equal_directive_counts_once():
    def halve(event):
        return hl.merge(hl.scale_lr(0.5), hl.TrainingDirective(reason=f"says rank {RANK}"))

    history = slope_trainer(halve | hl.once()).fit(slopes(1, 1), max_epochs=2)
    assert (history["lr"], len(history.decisions)) == ([1, 0.5], 1)


@scenario
def nan_on_rank_1_is_skipped_by_both():
    for model in (mlp(), sharded(mlp())):
        spoil = at_batch(3, hl.map_batch(lambda x, y: (x * torch.nan, y))) | on_rank(1)
        history = trainer(spoil, hl.SkipNonFinite(), model=model).fit(loader(32, 4), max_epochs=1)
        assert (history["step"], history["train_loss"][0] < 9) == ([3], True)
        same_weights(whole(model), one_process([b for i, b in enumerate(batches()) if i != 2], mlp()), **CLOSE)


@scenario
def no_padded_sample_counts():
    data = TensorDataset(torch.tensor([1.0, 0, 0]), torch.zeros(3))
    for val in (
        DataLoader(data),
        DataLoader(data, sampler=DistributedSampler(data)),
        slopes(1, 0, 0),
        iter(slopes(1, 0, 0)),
    ):
        fitted = slope_trainer()
        fitted.model.w.data.fill_(1)
        assert fitted.evaluate(val) == {"loss": pytest.approx(1 / 3)}


@scenario
def two_ranks_equal_one_process_with_the_double_batch():
    for wrap, accumulate in [(lambda m: m, 1), (DistributedDataParallel, 2), (sharded, 2)]:
        model, metrics = wrap(mlp()), {"accuracy": accuracy, "f1": MulticlassF1Score(3)}
        fitted = trainer(model=model, accumulate=accumulate, clip_norm=0.3, metrics=metrics)
        (row,) = fitted.fit(loader(37, 4), loader(9, 2), max_epochs=1)
        reference = one_process(loader(37, 8 * accumulate), mlp(), clip=0.3)
        same_weights(whole(getattr(model, "module", model)), reference, **CLOSE)
        outputs, targets = reference(dataset(9).tensors[0]), dataset(9).tensors[1]
        expected = [cross_entropy(outputs, targets), accuracy(outputs, targets), MulticlassF1Score(3)(outputs, targets)]
        assert [row["val_loss"], row["val_accuracy"], row["val_f1"]] == pytest.approx([x.item() for x in expected])


@scenario
def shuffled_data_is_split_and_changes_each_epoch():
    torch.manual_seed(RANK)
    hook, seen = recorder(hl.BatchPrepared, read=lambda event: event.inputs.tolist())
    slope_trainer(hook).fit(
        DataLoader(TensorDataset(torch.arange(12.0), torch.zeros(12)), 6, shuffle=True), max_epochs=2
    )
    dist.all_gather_object(both := [None, None], seen)
    assert [sorted(a + b) for a, b in zip(*both, strict=True)] == [list(range(12))] * 2
    assert seen[0] != seen[1]


@scenario
def no_gradient_traffic_inside_a_window():
    model, exchanges = DistributedDataParallel(mlp()), []
    model.register_comm_hook(None, lambda _, bucket: (exchanges.append(1), allreduce_hook(None, bucket))[1])
    trainer(hl.SAM(), model=model, accumulate=4).fit(loader(64, 4), max_epochs=1)
    assert len(exchanges) == 2


@scenario
def steps_at_which_nothing_can_be_decided_cost_no_collective():
    def count(steps, *hooks):
        fitted = trainer(hl.EarlyStopping(), hl.EMA(), *hooks, progress=True, clip_norm=1)
        with counting_collectives() as calls:
            fitted.fit(loader(4 * steps, 2), loader(), max_epochs=1)
        return len(calls)

    assert count(10) == count(40)
    assert count(40, repr | hl.call_every(10, unit="step") | hl.rank_zero_only()) == count(40) + 4


@scenario
def uneven_batches_do_not_hang():
    class Stream:
        def __iter__(self):
            return iter(batches(5 - 2 * RANK, seed=RANK))

    for wrap in (lambda m: m, sharded):
        for data in (list(Stream()), Stream()):
            with pytest.warns(hl.HooklibWarning) if RANK == 0 and isinstance(data, list) else contextlib.nullcontext():
                history = trainer(model=(model := wrap(mlp())), accumulate=2).fit(data, batches(1), max_epochs=2)
            assert history["step"] == [2, 4]
            everywhere_the_same(whole(model))


@scenario
def ranks_with_unequal_batch_sizes_equal_one_process():
    whole_batches = batches(3, size=8)
    share = [slice(0, 2), slice(2, 8)][RANK]
    trainer(model=(model := mlp())).fit([(x[share], y[share]) for x, y in whole_batches], max_epochs=1)
    same_weights(model, one_process(whole_batches, mlp()), **CLOSE)


@scenario
def a_hook_that_raises_on_one_rank_raises_on_both():
    with pytest.raises(ZeroDivisionError):
        trainer(at_attempt(2, lambda: 1 / 0) | on_rank(1)).fit(loader(), max_epochs=9)


@scenario
def ranks_may_have_different_hooks():
    history = trainer(*[hl.stop() | hl.call_every(3, unit="step")] * RANK).fit(loader(), max_epochs=9)
    assert history["step"] == [2, 3]


@scenario
def time_gates_follow_rank_0():
    hook, seen = recorder(hl.OptimizerStepCompleted, read=lambda event: event.step)
    trainer(hook | hl.call_every(0.01, unit="second")).fit(loader(200, 1), max_epochs=1)
    assert seen
    everywhere_the_same(seen)


@scenario
def unfreezing_in_mid_run_keeps_the_ranks_equal():
    hooks = (
        hl.freeze("0"),
        hl.unfreeze("0") | hl.on(hl.OptimizerStepCompleted) | hl.after(step=1) | hl.once(),
        hl.GradientNoise(0.01),
    )
    fitted = trainer(*hooks)
    torch.manual_seed(RANK)
    fitted.fit(loader(32, 4), max_epochs=2)
    assert not torch.equal(fitted.model[0].weight, mlp()[0].weight)
    everywhere_the_same(whole(fitted.model))


@scenario
def a_hand_written_ddp_loop_agrees_too():
    model = DistributedDataParallel(mlp())
    optimizer = sgd(model)
    run = hl.attach(
        [at_attempt(2, hl.skip_step()) | on_rank(1), hl.stop() | on_rank(0)], model=model, optimizer=optimizer
    )
    for _ in run.epochs(9):
        for inputs, targets in batches(seed=RANK):
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        run.report(loss=RANK)
    assert run.history.rows == [{"epoch": 1, "step": 3, "loss": 0.5, "lr": 0.1}]
    everywhere_the_same(whole(model))


@scenario
def only_rank_0_writes():
    calls = []
    hooks = (
        hl.CSVLogger(f"log{RANK}.csv"),
        hl.log_to(lambda row, step: calls.append(1)),
        (lambda: calls.append(2)) | hl.rank_zero_only(),
    )
    trainer(*hooks).fit(loader(), max_epochs=1)
    assert (calls, Path(f"log{RANK}.csv").exists()) == [([1, 2], True), ([], False)][RANK]


@scenario
def a_sharded_model_with_ema_and_restore_best():
    def fit(model):
        worsen = hl.map_loss(lambda loss, event: -loss) | hl.after(epoch=2)
        history = trainer(hl.EMA(0.5), hl.KeepBest(), worsen, model=model, clip_norm=1).fit(
            loader(), loader(), max_epochs=4
        )
        assert history.best()["epoch"] == 2
        return whole(model)

    same_weights(fit(sharded(mlp())), fit(mlp()), **CLOSE)
    with pytest.raises(ValueError, match="SAM needs"):
        trainer(hl.SAM(), model=sharded(mlp())).fit(loader(), max_epochs=1)


def resumable(kind, folder, *hooks, resume=True):
    model = mlp(dropout=0.2)
    model = sharded(model) if kind == "sharded" and "RANK" in os.environ else model
    hooks = [hl.EMA(0.5), hl.KeepBest(), hl.saving_hook | hl.call_every(3, unit="step"), *hooks]
    fitted = trainer(*hooks, model=model, optimizer=torch.optim.AdamW(model.parameters()), checkpoint_dir=folder)
    torch.manual_seed(RANK)
    history = fitted.fit(loader(40, 4, shuffle=True), loader(), max_epochs=3, resume=resume)
    return history, whole(model)


@scenario
def a_signal_to_one_rank_stops_both_and_they_resume_exactly():
    for kind in ("plain", "sharded"):
        history, weights = resumable(kind, f"unbroken-{kind}")
        with pytest.raises(SystemExit):
            resumable(
                kind,
                f"signal-{kind}",
                at_batch(6, hl.map_batch(lambda *batch: (os.kill(os.getpid(), signal.SIGTERM), batch)[1])) | on_rank(1),
            )
        assert "-step7." in max(os.listdir(f"signal-{kind}"))
        again, resumed = resumable(kind, f"signal-{kind}")
        assert again == history
        same_weights(resumed, weights)


@scenario
def lightning_stops_together():
    from hosts import Job, in_lightning

    job = Job([hl.stop("rank 1") | hl.after(epoch=1) | on_rank(1)], [RANK] * 9, 9)
    history = in_lightning(job, devices=2, strategy="ddp")
    assert (history["val_loss"], history.stop_reason) == ([0.5, 0.5], "rank 1")


@scenario
def a_hook_that_changes_weights_cannot_be_for_rank_0_alone():
    for hook in (hl.GradientNoise(0.1), hl.EMA(), hl.KeepBest(), hl.SAM(), hl.freeze("0")):
        with pytest.raises(ValueError, match="changes the weights.*rank_zero_only"):
            trainer(hook | hl.rank_zero_only())


@scenario
def a_hook_that_changes_weights_must_be_on_all_ranks():
    with pytest.raises(ValueError, match="GradientNoise changes weights, but not all ranks"):
        trainer(*[hl.GradientNoise(0.1)][:RANK]).fit(batches(), max_epochs=1)


@scenario
def weights_that_a_plain_function_makes_drift_end_the_run():
    def shrink(event):
        event.model[0].weight.data.mul_(0.5)

    with pytest.raises(ValueError, match="drifted"):
        trainer(shrink | hl.rank_zero_only()).fit(batches(), max_epochs=1)


@scenario
def a_gate_that_differs_between_ranks_is_agreed():
    def fit(gate):
        watch = hl.stop() | hl.on(hl.LossComputed) | hl.when(lambda event: event.loss > 1e9)
        (fitted := trainer(hl.SAM() | gate, hl.GradientNoise(0.1) | gate, watch)).fit(batches(12), max_epochs=1)
        return fitted.model

    on_either = fit(hl.when(lambda event: event.identity.batch % 3 == RANK))
    same_weights(on_either, fit(hl.when(lambda event: event.identity.batch % 3 < 2)))


class OwnAugmentation(torch.utils.data.Dataset):
    def __init__(self, offset=0):
        self.rng = random.Random()
        self.offset = offset

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.full((4,), index + 0.1 * self.rng.random()), (index + self.offset) % 3


def samples_seen(data, **options):
    watch, seen = recorder(hl.BatchPrepared, read=lambda event: event.inputs[:, 0].long().tolist())
    trainer(watch, **options).fit(data, max_epochs=1)
    dist.all_gather_object(everyone := [None, None], [index for batch in seen for index in batch])
    return sorted(everyone[0] + everyone[1])


@scenario
def a_data_set_that_augments_from_its_own_generator_is_split():
    with pytest.warns(hl.HooklibWarning, match="is split.*split_data") if RANK == 0 else contextlib.nullcontext():
        assert samples_seen(DataLoader(OwnAugmentation(), 4, shuffle=True)) == [*range(32)]
    assert samples_seen(DataLoader(OwnAugmentation(offset=RANK), 4)) == sorted([*range(32)] * 2)


@scenario
def split_data_settles_it():
    assert samples_seen(DataLoader(OwnAugmentation(offset=RANK), 4), split_data=True) == [*range(32)]
    assert samples_seen(DataLoader(OwnAugmentation(), 4), split_data=False) == sorted([*range(32)] * 2)
    assert trainer(split_data=False).fit(batches(4), max_epochs=1)["step"] == [4]
    assert trainer(split_data=True).fit(iter(batches(4, seed=RANK)), max_epochs=1)["step"] == [2]


@scenario
def a_sampler_with_randomness_of_its_own_gives_each_sample_once():
    class Shuffled:
        rng = random.Random()

        def __len__(self):
            return 32

        def __iter__(self):
            return iter(self.rng.sample(range(32), 32))

    data = TensorDataset(torch.arange(32.0)[:, None].expand(32, 4), torch.zeros(32).long())
    assert samples_seen(DataLoader(data, 4, sampler=Shuffled())) == [*range(32)]


@scenario
def a_stateful_loader_that_shuffles_is_split_and_resumes():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def fit(folder, steps):
        fitted = trainer(checkpoint_dir=folder)
        fitted.fit(StatefulDataLoader(dataset(), 4, shuffle=True), max_steps=steps, resume=True)
        return fitted.model

    data = TensorDataset(torch.arange(32.0)[:, None].expand(32, 4), torch.zeros(32).long())
    assert samples_seen(StatefulDataLoader(data, 4, shuffle=True)) == [*range(32)]
    for steps in (4, 6):
        fit("stateful", steps)
    same_weights(fit("stateful", 11), fit("stateful-unbroken", 11))


@scenario
def an_empty_share_of_the_validation_data():
    fitted = trainer()
    history = fitted.fit(batches(4), batches(1)[RANK::2], max_epochs=1)
    ((inputs, targets),) = batches(1)
    assert history["val_loss"] == [pytest.approx(cross_entropy(fitted.model(inputs), targets).item())]


@scenario
def a_parameter_outside_the_model_stays_equal():
    model = mlp()
    scale = torch.nn.Parameter(torch.full((3,), 1.0 + RANK))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    fitted = trainer(model=model, optimizer=optimizer, loss_fn=lambda o, y: cross_entropy(o * scale, y), accumulate=2)
    fitted.fit(batches(8), max_epochs=1)
    everywhere_the_same({"scale": scale.detach()})
    assert 0 < (scale - 1).abs().max() < 0.1


@scenario
def hosts_that_run_ahead_of_each_other_stop_at_one_step():
    def like_nccl(state, bucket):
        queued = store.add(f"queued{RANK}", 1)
        while queued - store.add(f"queued{1 - RANK}", 0) > 3:
            time.sleep(0.001)
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def lag(event) -> None:
        steps.append(event.step)
        if RANK == 0 and event.step == 10:
            time.sleep(0.3)
            signal.raise_signal(signal.SIGTERM)

    steps = []
    store = dist.distributed_c10d._get_default_store()
    (model := DistributedDataParallel(mlp())).register_comm_hook(None, like_nccl)
    with pytest.raises(SystemExit):
        trainer(lag | hl.on(hl.BatchCompleted), model=model, checkpoint_dir="ahead").fit(batches(200), max_epochs=1)
    everywhere_the_same(steps)
    assert 11 < steps[-1] < 20
    assert list(Path("ahead").glob(f"*step{steps[-1]}.pt"))


@scenario
def what_cannot_be_trained_or_saved_is_refused_by_name():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(ValueError, match="FSDP1"):
        trainer(model=FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")))
    zero = ZeroRedundancyOptimizer((model := mlp()).parameters(), torch.optim.SGD, lr=0.1)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        trainer(model=model, optimizer=zero, checkpoint_dir="zero")
    trainer(model=model, optimizer=zero).fit(batches(), max_epochs=1)
    (plain := trainer()).fit(batches(), max_epochs=1)
    same_weights(model, plain.model)


@scenario
def sharded_gradients_stay_sharded_while_they_accumulate():
    watch, seen = recorder(hl.BackwardCompleted, read=lambda event: type(event.model[0].weight.grad).__name__)
    trainer(watch, model=sharded(mlp()), accumulate=2).fit(batches(4), max_epochs=1)
    assert seen == ["DTensor"] * 2


@scenario
def our_group_takes_the_users_timeout():
    from hooklib.backend.ranks import current_ranks

    assert current_ranks().group._get_backend(torch.device("cpu")).options._timeout == TIMEOUT


@scenario
def measures_are_averaged_or_rank_0s():
    hooks = [
        hl.measure(rank=lambda: RANK),
        hl.measure(seen=lambda event: event.row["rank"] + RANK) | hl.rank_zero_only(),
        hl.measure(by_step=lambda: torch.tensor(4.0 * RANK)) | hl.on(hl.BatchCompleted),
        hl.Throughput(),
        hl.PeakMemory() | hl.rank_zero_only(),
        *([hl.measure(only_here=lambda: 7)] if RANK else []),
    ]
    history = trainer(*hooks).fit(batches(), max_epochs=1)
    (row,) = history.rows
    assert [row[name] for name in ("rank", "seen", "by_step", "only_here")] == [0.5, 0.5, 2, 7]
    assert row["samples_per_second"] == pytest.approx(16 * row["steps_per_second"])
    assert min(row["seconds"], row["peak_memory_mb"]) > 0
    everywhere_the_same(history)


@scenario
def predictions_give_every_sample_once_and_in_order():
    data = dataset(21)
    expected = mlp()(data.tensors[0]).detach()
    for model in (mlp(), sharded(mlp())):
        fitted = trainer(model=model)
        for source in (
            DataLoader(data, 5),
            DataLoader(data, 32),
            DataLoader(data, 5, sampler=DistributedSampler(data)),
            list(DataLoader(data, 5)),
            iter(DataLoader(data, 5)),
            [data[:4], data[4:9]] if RANK == 0 else [data[9:]],
        ):
            torch.testing.assert_close(fitted.predict(source), expected)


@scenario
def a_dataset_metric_sees_all_ranks_samples():
    from sklearn.metrics import roc_auc_score

    def auroc(outputs, targets):
        return roc_auc_score(targets, outputs[:, 1])

    inputs, targets = dataset(37).tensors[0], (torch.arange(37) > 20).long()
    values = trainer(metrics=[hl.dataset_metric(auroc)]).evaluate(DataLoader(TensorDataset(inputs, targets), 5))
    assert values["auroc"] == pytest.approx(auroc(mlp()(inputs).detach(), targets))


@scenario
def a_search_for_the_rate_changes_nothing():
    fitted = trainer(model=mlp(0.2))
    everywhere_the_same(fitted.find_lr(loader(shuffle=True), end=1e3, steps=30).suggestion)
    searched = fitted.fit(loader(shuffle=True), max_epochs=2)
    assert searched == trainer(model=mlp(0.2)).fit(loader(shuffle=True), max_epochs=2)


@scenario
def a_gpt_loop_is_unchanged_by_passive_hooks_and_resumes():
    import gpt_loop

    same_weights(gpt_loop.with_hooks([hl.EMA(), hl.EarlyStopping(patience=99)], "gpt-passive")[0], gpt_loop.unchanged())
    expected = gpt_loop.with_hooks(gpt_loop.active_hooks(), "gpt-unbroken")
    everywhere_the_same(expected[1])
    crash = at_attempt(17, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gpt_loop.with_hooks([*gpt_loop.active_hooks(), crash], "gpt")
    resumed = gpt_loop.with_hooks(gpt_loop.active_hooks(), "gpt")
    same_weights(resumed[0], expected[0])
    assert resumed[1] == expected[1]


@scenario
def a_list_of_optimizers_is_one_update():
    model = mlp()
    options = {"accumulate": 2, "clip_norm": 0.1, "precision": "fp16"}
    trainer(model=model, optimizer=[sgd(model[0]), sgd(model[4])], **options).fit(batches(10), max_epochs=1)
    (plain := trainer(**options)).fit(batches(10), max_epochs=1)
    same_weights(model, plain.model)


@scenario
def a_rank_that_waits_in_report_says_what_to_do():
    with pytest.MonkeyPatch.context() as patch, hl.attach([]) as run:
        patch.setattr("hooklib.run.reports._LONG_WAIT", 0.05)
        if RANK == 0:
            with pytest.warns(hl.HooklibWarning, match=r"must call run.report\(\)"):
                run.report(val_loss=1)
        else:
            time.sleep(0.5), run.report()
    assert run.history["val_loss"] == [1]


@scenario
def a_cut_on_one_rank_of_a_ddp_model_is_refused():
    model = DistributedDataParallel(mlp())
    with pytest.raises(ValueError, match="on this rank alone"):
        hl.attach([hl.scale_lr(0.5)], model=model, optimizer=sgd(model), distributed=False)


@scenario
def background_and_trained_only_saves_resume_exactly():
    def fit(kind, folder, steps, **options):
        model = mlp(0.2)
        model[0].requires_grad_(False)
        model = sharded(model) if kind == "sharded" else model
        hooks = hl.EMA(0.5), hl.KeepBest(), hl.SaveBest(k=2), hl.saving_hook | hl.call_every(2, unit="step")
        fitted = trainer(
            *hooks, model=model, optimizer=torch.optim.AdamW(model.parameters()), checkpoint_dir=folder, **options
        )
        return fitted.fit(loader(64, shuffle=True), batches(2), max_steps=steps, resume=True), whole(model)

    for kind in ("plain", "sharded"):
        fit(kind, f"light-{kind}", 8, save_frozen=False, save_in_background=True)
        history, weights = fit(kind, f"light-{kind}", 20, save_frozen=False, save_in_background=True)
        expected = fit(kind, f"heavy-{kind}", 20)
        assert history == expected[0]
        same_weights(weights, expected[1])
        assert sorted(hl.load_weights(f"light-{kind}", tag="best")) == ["4.bias", "4.weight"]
        assert len(list(Path(f"light-{kind}").glob("best*"))) == 2


@scenario
def damage_on_one_rank_takes_all_back_together():
    def fit(model, *hooks):
        optimizer = torch.optim.AdamW(model.parameters())
        history = trainer(hl.Recover(), hl.EMA(), *hooks, model=model, optimizer=optimizer).fit(
            batches(140), max_epochs=1
        )
        return history, whole(model)

    spoil = at_batch(55, hl.map_batch(lambda x, y: (x * torch.nan, y))) | on_rank(1)
    skip = hl.skip_step() | hl.on(hl.GradientsUnscaled) | hl.when(lambda event: 20 < event.identity.batch <= 60)
    for build in (mlp, lambda: sharded(mlp())):
        history, weights = fit(build(), spoil)
        assert str(history.decisions[-1]).endswith("roll back to step 20: the loss is nan")
        same_weights(weights, fit(build(), skip)[1])


@scenario
def a_rank_that_validates_alone_rolls_all_back():
    model = DistributedDataParallel(mlp())
    optimizer = sgd(model)
    run = hl.attach([hl.Recover()], model=model, optimizer=optimizer, emits=[hl.BatchCompleted])
    for _ in run.steps(1):
        (loss := model(torch.full((1, 4), torch.nan)).sum()).backward()
        optimizer.step(), run.emit(hl.BatchCompleted, loss=loss)
        with run.validating() if RANK == 0 else contextlib.nullcontext():
            values = {"val_loss": model.module(torch.ones(4)).sum()} if RANK == 0 else {}
        run.report(values)
    assert run.history["val_loss"] == [mlp()(torch.ones(4)).sum().item()]
    same_weights(model.module, mlp())


@scenario
def a_communication_hook_outlasts_unfreezing():
    def counted(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(state, bucket)

    calls = []
    model = mlp()
    model[0].requires_grad_(False)
    network = DistributedDataParallel(model)
    network.register_comm_hook(None, counted)
    trainer(hl.unfreeze("0") | hl.after(epoch=1), model=network).fit(batches(2), max_epochs=3)
    assert len(calls) == 3
    assert not model[0].weight.equal(mlp()[0].weight)


def generated_jobs_resume_exactly():
    comparisons = [breaking.compare(seed, ["signal", "exception", "limit", "break"]) for seed in range(300, 316)]
    assert [
        (one.words, one.losses, one.differences) for one in comparisons if one.losses or one.verdict == "wrong"
    ] == []


@scenario
def an_idle_remote_costs_no_collective_at_most_steps():
    def count(*hooks):
        with counting_collectives() as calls:
            slope_trainer(*hooks).fit(slopes(*[1.0] * 800), max_epochs=1)
        return len(calls)

    assert count(hl.Remote("remote")) - count() < 60


@scenario
def check_resume_is_refused():
    with pytest.raises(ValueError, match="one rank"):
        hl.check_resume(print)


def resumed_from_a_store():
    bucket = os.environ["BUCKET"]
    (history, weights), (again, resumed) = resumable("plain", "expected"), resumable("plain", f"{bucket}/killed-plain")
    assert again == history
    same_weights(resumed, weights)
    with pytest.raises(hl.CheckpointError, match="sharded model"):
        resumable("sharded", f"{bucket}/sharded")
    ways = ["signal", "exception", "break"]
    comparisons = [breaking.compare(seed, ways, folder=f"{bucket}/{seed}") for seed in range(320, 326)]
    assert [one.words for one in comparisons if one.losses or one.verdict == "wrong"] == []


def killed(kind):
    folder = os.path.join(os.environ.get("BUCKET", ""), f"killed-{kind}")
    resumable(kind, folder, at_batch(8, lambda: os.kill(os.getpid(), signal.SIGKILL)) | on_rank(1))


def resumed_after_the_kill():
    for kind in ("plain", "sharded"):
        (history, weights), (again, resumed) = resumable(kind, f"expected-{kind}"), resumable(kind, f"killed-{kind}")
        assert again == history
        same_weights(resumed, weights)


if __name__ == "__main__":
    warnings.simplefilter("error", hl.HooklibWarning)
    torch.set_num_threads(1)
    if len(sys.argv) > 3:
        dist.init_process_group("gloo", timeout=TIMEOUT)
    else:
        trainer()  # which starts the process group
    if sys.argv[1] == "killed":
        killed(sys.argv[2])
    for name in sys.argv[1:]:
        try:
            globals()[name]()
        except BaseException:
            Path(f"{name}.{RANK}").write_text(traceback.format_exc())
            raise
        Path(f"{name}.{RANK}").write_text("ok")
