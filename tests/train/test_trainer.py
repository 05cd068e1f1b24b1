import copy
import io
import itertools
import random
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from kit import accuracy, at_batch, batches, dataset, loader, mlp, recorder, same_weights, scripted, sgd, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassF1Score

import hooklib as hl


class Unsized:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (1, 0.3), (3, 0.3)])
def test_fp32_equals_the_hand_written_loop_bit_for_bit(accumulate, clip):
    def build():
        model = mlp(dropout=0.3, norm=True)
        groups = [{"params": model[4].parameters()}, {"params": model[:4].parameters(), "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3), loader(48, shuffle=True)

    reference, optimizer, scheduler, data = build()
    for _ in range(3):
        for index, (inputs, targets) in enumerate(data, start=1):
            (cross_entropy(reference(inputs), targets) / accumulate).backward()
            if index % accumulate == 0:
                if clip:
                    nn.utils.clip_grad_norm_(reference.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    model, optimizer, scheduler, data = build()
    options = {"scheduler": scheduler, "accumulate": accumulate, "clip_norm": clip, "metrics": [accuracy]}
    trainer(hl.EarlyStopping(), model=model, optimizer=optimizer, **options).fit(
        data, loader(shuffle=True), max_epochs=3
    )
    same_weights(model, reference)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_mixed_precision_equals_the_hand_written_loop(precision, dtype):
    optimizer, scaler = sgd(reference := mlp()), torch.GradScaler("cpu", enabled=precision == "fp16")
    for inputs, targets in batches(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = cross_entropy(reference(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    hook, seen = recorder(hl.ForwardCompleted, read=lambda event: event.outputs.dtype)
    (fitted := trainer(hook, precision=precision)).fit(batches(12), max_epochs=1)
    same_weights(fitted.model, reference)
    assert set(seen) == {dtype}


def test_rows_hold_means_weighted_by_batch_size():
    model, (inputs, targets) = mlp(), dataset(601).tensors
    metrics = {"accuracy": accuracy, "f1": MulticlassF1Score(3), "all": MetricCollection({"f1": MulticlassF1Score(3)})}
    fitted = trainer(hl.KeepBest("all_f1"), model=model, optimizer=sgd(model, 0.0), metrics=metrics)
    row = fitted.fit(loader(601, 2), loader(601, 7), max_epochs=2).rows[1]
    outputs = model(inputs).detach()
    f1 = MulticlassF1Score(3)(outputs, targets)
    expected = {"loss": cross_entropy(outputs, targets), "accuracy": accuracy(outputs, targets), "f1": f1, "all_f1": f1}
    expected = {name: pytest.approx(value.item()) for name, value in expected.items()}
    assert fitted.evaluate(loader(601, 50)) == expected
    both = {f"{prefix}_{name}": value for prefix in ("train", "val") for name, value in expected.items()}
    assert row == {"epoch": 2, "step": 602, "lr": 0} | both


def test_named_validation_sets():
    hook, seen = recorder(hl.ValidationCompleted, read=lambda event: (event.total_loss, event.target_losses))
    fitted = trainer(hook, stopper := hl.EarlyStopping())
    (row,) = fitted.fit(batches(), {"near": batches(), "far": batches(seed=5)}, max_epochs=1)
    losses = {"near": row["val_near_loss"], "far": row["val_far_loss"]}
    assert (seen, stopper.monitor.metric_name) == ([(sum(losses.values()), losses)], "val_near_loss")


class TwoInputs(nn.Linear):
    def forward(self, left, right, labels=None):
        outputs = super().forward(left + right)
        return outputs if labels is None else {"loss": cross_entropy(outputs, labels), "logits": outputs}


Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda x, y: (x, x, y), {}),
        (lambda x, y: {"left": x, "right": x, "labels": y}, {"loss_fn": None}),
        (lambda x, y: {"left": x, "right": x, "labels": y}, {"loss_fn": lambda o, y: cross_entropy(o["logits"], y)}),
        (Pair, {"loss_fn": None, "step_fn": lambda model, batch: cross_entropy(model(batch.x, batch.x), batch.y)}),
    ],
)
def test_forms_of_batches_also_through_a_hook(form, options):
    model = TwoInputs(4, 3)
    optimizer = sgd(reference := copy.deepcopy(model))
    for x, y in batches():
        optimizer.zero_grad()
        cross_entropy(reference(x, x), 2 - y).backward()
        optimizer.step()
    flip = hl.map_batch(lambda inputs, targets: (inputs, 2 - targets))
    trainer(flip, model=model, **options).fit([form(*batch) for batch in batches()], max_epochs=1)
    same_weights(model, reference)


def test_a_step_function_reports_further_values_with_a_weight():
    def step_fn(model, batch):
        only_in_validation = {} if model.training else {"hits": 1}
        return {"loss": model(torch.ones(4)).sum(), "size": batch, "weight": batch, **only_in_validation}

    fitted = trainer(hl.KeepBest("val_hits", mode="max"), loss_fn=None, step_fn=step_fn)
    (row,) = fitted.fit(data := [torch.tensor(1), torch.tensor(3)], data, max_epochs=1)
    assert (row["train_size"], row["val_size"], row["val_hits"]) == (2.5, 2.5, 1)


def test_validation_leaves_the_random_streams_and_the_modes_alone():
    class Noisy:
        def __iter__(self):
            random.random(), np.random.rand(), torch.rand(1)
            assert not any(module.training for module in model.modules())
            return iter(batches())

    def draws(val):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        trainer(model=model).fit(batches(), val, max_epochs=1)
        return random.random(), np.random.rand(), torch.rand(1), [module.training for module in model.modules()]

    model = mlp(norm=True)
    model[1].eval()
    assert draws(Noisy()) == draws(None)
    assert (model.training, model[1].training) == (True, False)


def test_data_is_not_read_ahead():
    log = []

    def stream():
        for batch in batches(3):
            log.append("read")
            yield batch

    trainer((lambda: log.append("step")) | hl.on(hl.OptimizerStepCompleted)).fit(stream(), max_steps=2)
    assert log == ["read", "step"] * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_epochs": 3, "validate_every": 2}, "4t 8tv 12tv"),
        ({"max_steps": 7, "validate_every": 3, "validate_unit": "step"}, "3tv 4t 6tv 7tv"),
        ({"max_steps": 8, "validate_every": 2, "validate_unit": "step"}, "2tv 4tv 6tv 8tv"),
        ({"max_epochs": 2, "report_every": 3}, "3t 4tv 6t 8tv"),
        ({"max_epochs": 1, "report_every": 2}, "2t 4tv"),
    ],
)
def test_when_rows_are_added(options, expected):
    history = trainer().fit(batches(4), batches(1), **options)
    assert " ".join(f"{r['step']}{'t' * ('train_loss' in r)}{'v' * ('val_loss' in r)}" for r in history) == expected


def test_a_stop_finishes_the_window_and_the_epoch_ends_as_usual():
    hook, seen = recorder(hl.EpochCompleted, read=lambda event: event.identity.batch)
    fitted = trainer(at_batch(3, hl.stop("enough")), hook, accumulate=2)
    history = fitted.fit(batches(8), batches(1), max_epochs=5, validate_every=5)
    assert (seen, history["step"], len(history["val_loss"]), history.stop_reason) == ([4], [2], 1, "enough")


def test_a_stop_between_validations_is_followed_by_one():
    history = trainer(hl.stop()).fit(batches(), batches(), max_epochs=9, validate_every=5)
    assert ["val_loss" in row for row in history] == [False, True]


@pytest.mark.parametrize(
    "data", [lambda: loader(shuffle=True), lambda: Unsized(batches()), lambda: itertools.cycle(batches())]
)
@pytest.mark.parametrize("pause", [3, 4])
def test_the_limits_are_totals(data, pause):
    def build():
        return trainer(model=mlp(dropout=0.3), scheduler=hl.Exponential(0.5), schedule_unit="epoch"), data()

    unbroken, source = build()
    unbroken.fit(source, max_steps=10)
    paused, source = build()
    paused.fit(source, max_steps=pause)
    paused.fit(source, max_steps=10)
    same_weights(paused.model, unbroken.model)
    with pytest.warns(hl.HooklibWarning, match="nothing to do"):
        paused.fit(source, max_steps=10)


def test_a_stopped_run_stays_stopped_until_it_is_cleared():
    fitted = trainer(scripted([1, 2, 0, 0]), hl.EarlyStopping(patience=1))
    fitted.fit(batches(), batches(), max_epochs=3)
    with pytest.warns(hl.HooklibWarning, match="val_loss has not improved.*clear_stop"):
        assert len(fitted.fit(batches(), batches(), max_epochs=3)) == 2
    fitted.clear_stop()
    assert len(fitted.fit(batches(), batches(), max_epochs=3)) == 3


def used_up():
    list(iterator := iter(batches()))
    return iterator


@pytest.mark.parametrize(
    ("options", "fit", "remedy"),
    [
        ({"precision": "16"}, {}, "fp16"),
        ({"accumulate": 0}, {}, "at least 1"),
        ({"clip_norm": -1}, {}, "clip_norm"),
        ({"device": "gpu"}, {}, "'auto'"),
        ({"device": "cuda:99"}, {}, "device='auto'"),
        ({"loss_fn": nn.CrossEntropyLoss}, {}, r"CrossEntropyLoss\(\)"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, {}, r"shape \(8,\).*mean"),
        ({"loss_fn": lambda outputs, targets: 1.0}, {}, "must be a tensor"),
        ({"loss_fn": None}, {}, "Pass loss_fn"),
        ({"step_fn": max}, {}, "one of them"),
        ({"optimizer": sgd(mlp())}, {}, "none of this model's parameters"),
        ({"optimizer": torch.optim.LBFGS(mlp().parameters())}, {}, "attach"),
        ({"metrics": accuracy}, {}, "maps names"),
        ({"hooks": [print | hl.on(hl.ValidationCompleted)]}, {}, "no val data"),
        ({"scheduler": hl.Cosine(5)}, {"max_steps": 5}, "schedule_unit"),
        ({}, {"max_epochs": None}, "max_epochs or max_steps"),
        ({}, {"val": batches(), "max_steps": 5, "validate_every": 2}, "validate_unit"),
        ({}, {"train": []}, "empty"),
        ({}, {"val": []}, "empty"),
        ({}, {"train": used_up()}, "used up"),
        ({}, {"train": iter(batches()), "max_epochs": 2}, "second epoch"),
        ({}, {"val": iter(batches()), "max_epochs": 2}, "second validation"),
        ({}, {"train": dataset()}, "DataLoader"),
        ({}, {"train": [torch.ones(2, 4)]}, "step_fn"),
        ({}, {"resume": True}, "checkpoint_dir"),
    ],
)
def test_bad_arguments_fail_before_any_update(options, fit, remedy):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=remedy):
        trainer(model=model, **options).fit(**({"train": batches(), "max_epochs": 1} | fit))
    same_weights(model, mlp())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_one():
    with pytest.raises(ValueError, match="sees 0 CUDA devices"):
        trainer(device="cuda")


def test_a_loss_that_is_not_finite_draws_one_warning():
    with pytest.warns(hl.HooklibWarning, match="train_loss is nan at epoch 1.*SkipNonFinite") as caught:
        trainer().fit([(torch.full((2, 4), torch.nan), torch.tensor([0, 1]))], max_epochs=3)
    assert len(caught) == 1


def test_without_a_terminal_progress_is_a_few_plain_lines(capsys):
    fitted = trainer(progress=True)
    fitted.fit(batches(1), max_epochs=200)
    text = capsys.readouterr().err
    assert text.startswith("epoch 1/200  step 1  train_loss ")
    assert text.splitlines()[-1].startswith("epoch 200/200")
    assert ("\r" in text, len(text.splitlines()) < 30, fitted.hooks.hooks) == (False, True, [])


@pytest.mark.parametrize(("interval", "draws"), [(0, range(20, 40)), (999, range(1, 6))])
def test_in_a_terminal_progress_is_one_bar_throttled_by_time(monkeypatch, interval, draws):
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    trainer(hl.ProgressBar(interval), progress=True).fit(batches(10), max_epochs=2)
    assert terminal.getvalue().count("\r") in draws
    assert (terminal.getvalue().count("\n"), "20/20" in terminal.getvalue()) == (1, True)


def test_set_epoch_counts_from_0_as_in_a_hand_written_loop():
    class Data(list):
        set_epoch = (told := []).append

    trainer().fit(Data(batches()), max_epochs=2)
    assert Data.told == [0, 1]


def test_values_beside_the_loss_are_weighted_by_batch_size():
    def loss_fn(outputs, targets):
        return {"loss": cross_entropy(outputs, targets), "size": len(targets)}

    assert trainer(loss_fn=loss_fn).fit(loader(10, 8), max_epochs=1)["train_size"] == [(8 * 8 + 2 * 2) / 10]


def test_what_would_fail_later_is_refused_before_any_update():
    with pytest.raises(TypeError, match=r"The metric 'half'.*f\(outputs, targets\)"):
        trainer(metrics={"half": lambda outputs: 0.5})
    with pytest.raises(ValueError, match="second validation"):
        (fitted := trainer()).fit(batches(), iter(batches()), max_steps=4, validate_every=2, validate_unit="step")
    same_weights(fitted.model, mlp())


def test_a_stop_at_a_row_without_validation_is_validated_before_the_epoch_ends():
    hook, seen = recorder(hl.EpochCompleted, read=lambda event: "val_loss" in event.metrics)
    trainer(hl.stop() | hl.on(hl.MetricsReported), hook).fit(batches(), batches(), max_epochs=9, validate_every=5)
    assert seen == [True]


def test_the_first_stop_gives_the_reason():
    history = trainer(hl.stop("first") | hl.on(hl.BatchCompleted), hl.stop("second")).fit(batches(), max_epochs=2)
    assert history.stop_reason == "first"
