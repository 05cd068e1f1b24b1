import copy
import itertools
import pickle
import time
from pathlib import Path

import attrs
import pytest
import torch
from kit import at_attempt, batches, mlp, recorder, sgd, slope_trainer, slopes, trainer
from torch.nn.functional import cross_entropy

import hooklib as hl
from hooklib.run import clock


def epoch_share(event):
    return event.epoch / 100


def test_a_score_every_third_epoch_that_always_improves_never_stops_the_run():
    hooks = hl.EarlyStopping("val_bleu", patience=1), hl.measure(val_bleu=epoch_share) | hl.call_every(3)
    history = trainer(*hooks).fit(batches(), batches(), max_epochs=12)
    assert (len(history), history.stop_reason) == (12, None)
    assert history.curve("val_bleu") == ([12, 24, 36, 48], [0.03, 0.06, 0.09, 0.12])
    assert history.curve("val_bleu", by="epoch")[0] == [3, 6, 9, 12]


def test_measures_run_first_in_order_and_everyone_sees_the_full_row():
    watch, seen = recorder(hl.ValidationCompleted, hl.MetricsReported, read=lambda event: event.metrics["b"])
    first = hl.measure({"a/x": lambda: torch.ones(1)}, nothing=lambda: None)
    second = hl.measure(b=lambda event: event.row["a/x"] + event.metrics["a/x"])
    hooks = hl.CSVLogger("log.csv"), watch | hl.priority(-9), first, second
    assert trainer(*hooks).fit(batches(), batches(), max_epochs=1).columns[-3:] == ["a/x", "b", "lr"]
    assert (seen, hl.History.load("log.csv")["b"]) == ([2, 2], [2])


def test_on_another_trigger_the_next_row_has_the_mean():
    by_step = hl.measure(slope=lambda event: event.model.w.grad) | hl.on(hl.BackwardCompleted)
    after_validation = hl.measure(twice=lambda event: 2 * event.total_loss) | hl.on(hl.ValidationCompleted)
    history = slope_trainer(by_step, after_validation).fit(slopes(1, 2, 3, 6), slopes(1), max_epochs=1, report_every=2)
    assert (history["slope"], history["twice"]) == ([1.5, 4.5], [-24])


def test_a_mapping_gives_columns_that_can_be_watched():
    scores = hl.measure(val_rouge=lambda event: {"1": -event.epoch, "2": event.epoch})
    assert len(trainer(scores, hl.EarlyStopping("val_rouge/1", patience=1)).fit(batches(), max_epochs=9)) == 2
    for name in ("val_rouge", "val_rouge/3"):
        with pytest.raises(hl.MetricNotFoundError, match="val_rouge/2"):
            trainer(scores, hl.EarlyStopping(name)).fit(batches(), max_epochs=2)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ([hl.measure(score=lambda: "good")], r"measure\(score=.*'score' must be one number, but it is 'good'"),
        ([hl.measure(score=lambda: torch.ones(3))], r"measure\(score=.*'score'.*shape \(3,\)"),
        ([hl.measure(score=lambda: {"a": [1]}) | hl.on(hl.BatchCompleted)], r"measure\(score=.*'score/a'"),
        ([hl.measure(train_loss=lambda: 1)], r"measure\(train_loss=.*'train_loss', which Trainer reports too"),
        ([hl.measure(a=lambda: 1), hl.measure(a=epoch_share)], r"measure\(a=epoch_share\) measures 'a'"),
    ],
)
def test_a_bad_value_names_the_hook_and_the_metric(hooks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer(*hooks).fit(batches(), max_epochs=1)


def test_a_name_that_your_own_loop_reports_too():
    with pytest.raises(ValueError, match="measures 'loss', which the row has already"):
        hl.attach([hl.measure(loss=lambda: 1)]).report(loss=2)


@pytest.mark.parametrize("arguments", [{}, {"lr": id}, {"a": 3}, {"a": lambda x, y: 1}])
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match="measure"):
        hl.measure(**arguments)


class Count:
    calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_state_reaches_through_to_a_function():
    for epochs in (2, 4):
        history = trainer(hl.measure(n=Count()), checkpoint_dir="run").fit(batches(), max_epochs=epochs, resume=True)
    assert history["n"] == [1, 2, 3, 4]


def test_after_an_error_in_a_measure_the_row_is_finished():
    values = iter([1, None, 2])
    fitted = trainer(hl.measure(n=Count()), hl.measure(flaky=lambda: -next(values)))
    with pytest.raises(TypeError):
        fitted.fit(batches(), max_epochs=2)
    history = fitted.fit(batches(), max_epochs=2)
    assert (history["n"], history["flaky"]) == ([1, 2], [-1, -2])


def test_replay_keeps_a_recorded_column_and_computes_one_that_it_lacks():
    hooks = [hl.measure(a=lambda: 1 / 0, b=lambda event: 2 * event.row["a"]), hl.GradNorm(), hl.Throughput()]
    history = hl.replay([*hooks, hl.PeakMemory()], {"a": [1, 2], "grad_norm": [3, 4]})
    assert (history.columns[2:], history["b"]) == (["a", "grad_norm", "b", "lr"], [2, 4])


def test_under_evaluating_a_measure_scores_the_average():
    def score(event):
        return cross_entropy(event.model(inputs), targets)

    ((inputs, targets),) = batches(1)
    fitted = trainer(hl.EMA(0.9), hl.measure(score=score) | hl.evaluating(), model=mlp(0.5))
    history = fitted.fit(batches(), batches(1), max_epochs=2)
    assert history["score"] == history["val_loss"]


def test_metric_names_declares_what_a_hook_adds_by_itself():
    add = (lambda event: attrs.evolve(event, row={**event.row, "val_x": 1})) | hl.on(hl.MetricsReported)
    fitted = trainer(add, hl.EarlyStopping("val_x", patience=1, mode="min"), metric_names=["val_x"])
    assert len(fitted.fit(batches(), max_epochs=9)) == 2


@pytest.mark.parametrize(
    "hook",
    [
        hl.measure({"val/x": epoch_share}, n=Count()) | hl.call_every(2),
        hl.GradNorm(),
        hl.vary("momentum", hl.Cosine(4), unit="step", base=0.9, group=0),
    ],
    ids=repr,
)
def test_they_copy_and_pickle(hook):
    expected = trainer(copy.deepcopy(hook)).fit(batches(), max_epochs=2)
    for twin in (copy.deepcopy(hook), pickle.loads(pickle.dumps(hook))):
        assert (repr(twin), trainer(twin).fit(batches(), max_epochs=2)) == (repr(hook), expected)


def test_configs_name_functions_through_register_type():
    hl.register_type("epoch_share", epoch_share)
    hl.register_type("Count", Count)
    schedule = {"type": "Constant", "pipe": [{"type": "then", "schedule": {"type": "Cosine", "length": 1}, "at": 1}]}
    high = {"type": "not", "condition": {"type": "below", "metric": "a", "value": 0.03}}
    items = [
        {"type": "measure", "a": "epoch_share", "values": {"b/c": {"type": "epoch_share"}}, "n": {"type": "Count"}},
        {"type": "vary", "target": "momentum", "schedule": schedule, "unit": "epoch", "base": 0.5},
        {"type": "stop", "pipe": [{"type": "when", "condition": high}]},
        *({"type": name} for name in ("GradNorm", "Throughput", "PeakMemory")),
    ]
    history = trainer(*hl.from_config(items)).fit(batches(), max_epochs=9)
    assert (history["b/c"], history["n"], history["momentum"]) == ([0.01, 0.02, 0.03], [1, 2, 3], [0.5, 0.5, 0])


def test_grad_norm_is_the_mean_over_the_updates_before_clipping():
    fitted = slope_trainer(hl.GradNorm(), at_attempt(3, hl.skip_step()), clip_norm=0.1)
    assert fitted.fit(slopes(1, -2, 50, 6), max_epochs=1)["grad_norm"] == [3]


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def taking(now, seconds):
    return lambda: now.__setitem__(0, now[0] + seconds)


def test_throughput_leaves_validation_and_saves_out(now):
    def step_fn(model, batch):
        taking(now, 0.5 if model.training else 100)()
        return {"loss": cross_entropy(model(batch[0]), batch[1]), "weight": torch.tensor(30)}

    saves = hl.saving_hook | hl.call_every(3, unit="step"), taking(now, 1000) | hl.on(hl.CheckpointSaving)
    fitted = trainer(hl.Throughput(), *saves, loss_fn=None, step_fn=step_fn, accumulate=2, checkpoint_dir="run")
    history = fitted.fit(batches(), batches(1), max_epochs=2)
    assert (history["steps_per_second"], history["samples_per_second"]) == ([1, 1], [60, 60])
    assert history["seconds"] == [102, 1204]


def test_throughput_in_a_loop_that_validates_without_saying_so(now):
    run = hl.attach([hl.Throughput()], optimizer=(optimizer := sgd(mlp())))
    for _ in run.epochs(2):
        for _ in range(4):
            taking(now, 0.25)(), optimizer.step()
        taking(now, 100)(), run.report(val_loss=1)
    assert (run.history["steps_per_second"], "samples_per_second" in run.history) == ([4, 4], False)


def test_throughput_waits_for_a_device_that_runs_behind(now, monkeypatch):
    def wait_for(device):
        now[0] += sum(queued)
        queued.clear()

    queued = []
    monkeypatch.setattr(clock, "wait_for", wait_for)
    monkeypatch.setattr(hl.tensors, "wait_for", wait_for)
    model = mlp().to("meta")
    run = hl.attach([hl.Throughput()], model=model, optimizer=(optimizer := sgd(model)))
    for epoch in run.epochs(2):
        for _ in range(4):
            queued.append(0.25), optimizer.step()
        if epoch == 2:
            with run.validating():
                queued.append(100)
        run.report(loss=1)
    assert run.history["steps_per_second"] == [4, 4]


def test_peak_memory_on_the_cpu_is_the_processs():
    (peak,) = trainer(hl.PeakMemory()).fit(batches(), max_epochs=1)["peak_memory_mb"]
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    assert peak == pytest.approx(int(lines["VmHWM"].split()[0]) / 1024, rel=0.05)


def test_vary_has_each_value_in_place_before_its_step():
    model = mlp()
    optimizer = torch.optim.SGD(
        [{"params": model[0].parameters()}, {"params": model[4].parameters(), "momentum": 0.4}], 0.1, 0.8
    )
    watch, seen = recorder(hl.OptimizerStepStarting, read=lambda e: [g["momentum"] for g in e.optimizer.param_groups])
    fitted = trainer(hl.vary("momentum", hl.Exponential(0.5), unit="step"), watch, model=model, optimizer=optimizer)
    history = fitted.fit(batches(2), max_epochs=2)
    assert seen == [[0.8 * 0.5**t, 0.4 * 0.5**t] for t in range(4)]
    assert (history["momentum"], history.decisions) == ([0.4, 0.1], [])


def test_vary_gives_a_function_its_value_again_after_a_resume():
    def fit(steps):
        hook = hl.vary((values := []).append, hl.Exponential(0.5), unit="epoch", base=8, name="heat")
        trainer(hook, checkpoint_dir="run").fit(batches(), max_steps=steps, resume=True)
        return values

    assert (fit(6), fit(12)) == ([8, 4], [4, 2])


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("lr", {}, "scheduler="),
        (print, {"base": 1}, "name="),
        ("momentun", {}, "Did you mean 'momentum'"),
        ("nesterov", {}, "not one number"),
        ("momentum", {"group": "head"}, "no parameter group 'head'"),
    ],
)
def test_what_vary_refuses(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer(hl.vary(target, hl.Constant(), unit="step", **options)).fit(batches(), max_epochs=1)


EPOCH_HOOKS = [
    (hl.stop() | hl.when(lambda event: False), r"on\(MetricsReported\)"),
    (id | hl.on(hl.ValidationCompleted) | hl.call_every(2), r"call_every\(2, unit='call'\)"),
    (id | hl.on(hl.BatchCompleted) | hl.after(epoch=1), r"after\(step=...\)"),
    (hl.EarlyStopping(start_from_epoch=3), "EarlyStopping.*counts epochs"),
]
BY_STEPS = {"max_steps": 8, "validate_every": 2, "validate_unit": "step"}


@pytest.mark.parametrize(("hook", "remedy"), EPOCH_HOOKS)
@pytest.mark.parametrize(("data", "rows"), [(lambda: itertools.cycle(batches()), 0), (lambda: batches(20), 2)])
def test_a_run_without_epochs_refuses_epoch_hooks_and_a_short_one_warns(hook, remedy, data, rows):
    fitted = trainer(hook)
    with pytest.raises(hl.HooklibWarning if rows else ValueError, match=remedy):
        fitted.fit(data(), batches(1), **BY_STEPS)
    assert len(fitted.history) == rows


def test_no_warning_if_epochs_end_in_time_or_the_hooks_count_steps():
    assert len(trainer(*(hook for hook, _ in EPOCH_HOOKS)).fit(batches(7), batches(1), **BY_STEPS)) == 5
    hooks = hl.stop() | hl.when(hl.above("val_loss", 9)), id | hl.call_every(2, unit="step"), hl.EMA(), hl.GradNorm()
    assert len(trainer(*hooks, progress=True).fit(itertools.cycle(batches()), batches(1), **BY_STEPS)) == 4


def test_a_gate_that_is_due_at_a_step_without_a_row_opens_at_the_next():
    def steps_measured(interval, **options):
        hook = hl.measure(at=lambda event: event.step) | hl.call_every(interval, unit="step")
        return trainer(hook).fit(batches(4), max_epochs=6, **options)["at"]

    assert steps_measured(8) == [8, 16, 24]
    assert steps_measured(6, report_every=3) == [6, 12, 18, 24]
    assert steps_measured(6) == [8, 12, 20, 24]
