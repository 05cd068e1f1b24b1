"""What a step costs, by counting. Times are for the benchmarks."""

import gc
import signal
import sys
import tracemalloc
import weakref

import pytest
import torch
from kit import accuracy, batches, loader, mlp, sgd, trainer
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import hooklib as hl

READS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "__bool__",
    "__float__",
    "__int__",
    "__repr__",
    "__format__",
    "equal",
    "nonzero",
}


def in_a_trainer(hooks, data, **options):
    fitted = trainer(*hooks, **options)
    return lambda: fitted.fit(data, data[:2], max_epochs=1)


def in_run_batches(hooks, data, **options):
    model = mlp()
    optimizer = sgd(model)
    run = hl.attach(list(hooks), model=model, optimizer=optimizer, **options)

    def train():
        for inputs, targets in run.batches(data, steps=len(data) // 2):
            run.loss(torch.nn.functional.cross_entropy(model(inputs), targets)).backward()
            if run.batch % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()

    return train


def reads_in_a_step(*hooks, loop=in_a_trainer, **options):
    """From device to host, as the difference between a longer and a shorter epoch."""

    def reads(steps):
        found = []

        class Functions(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                found.extend({getattr(function, "__name__", "")} & READS)
                return function(*args, **(kwargs or {}))

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                hidden.append(function is torch.ops.aten._local_scalar_dense.default)
                return function(*args, **(kwargs or {}))

        hidden = []
        train = loop(hooks, batches(steps), **options)
        with Functions(), Operators():
            train()
        return max(len(found), sum(hidden))

    return (reads(24) - reads(8)) / 16


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_reads_nothing_from_the_device(precision):
    hooks = (
        hl.EMA(),
        hl.SAM(),
        hl.GradientNoise(0.1),
        hl.GradNorm(),
        hl.Throughput(),
        hl.measure(size=lambda event: event.model[0].weight.grad.norm()) | hl.on(hl.BackwardCompleted),
        hl.EarlyStopping(),
        hl.ReduceLROnPlateau(),
        id | hl.on(hl.TrainingEvent),
    )
    options = {
        "metrics": [accuracy],
        "clip_norm": 1,
        "accumulate": 2,
        "scheduler": hl.Cosine(99),
        "schedule_unit": "step",
    }
    assert reads_in_a_step(*hooks, precision=precision, progress=True, **options) == 0


def test_a_pass_of_run_batches_reads_nothing_from_the_device():
    hooks = hl.EMA(), hl.GradNorm(), hl.Throughput(), hl.map_loss(lambda loss, event: 2 * loss)
    assert reads_in_a_step(*hooks, loop=in_run_batches, clip_norm=1) == 0
    assert reads_in_a_step(hl.SkipNonFinite(), loop=in_run_batches) == 0.5


def test_fp16_and_skip_non_finite_each_read_once():
    assert (reads_in_a_step(hl.SkipNonFinite()), reads_in_a_step(precision="fp16")) == (1, 1)


def library_calls_in_a_step(prepare):
    def calls(steps):
        def count(frame, kind, _):
            found.append(kind == "call" and frame.f_globals.get("__name__", "").startswith("hooklib"))

        found, train = [], prepare(batches(1) * steps)
        sys.setprofile(count)
        try:
            train()
        finally:
            sys.setprofile(None)
        return sum(found)

    calls(1)  # imports and caches
    return (calls(120) - calls(20)) / 100


def test_a_step_of_the_trainer_with_one_hook_makes_24_library_calls_at_most():
    def prepare(data):
        fitted = trainer((lambda event: None) | hl.on(hl.OptimizerStepCompleted))
        return lambda: fitted.fit(data, max_epochs=1)

    assert 0 < library_calls_in_a_step(prepare) <= 24


def test_a_step_of_your_own_loop_makes_8_library_calls_at_most():
    def prepare(data):
        hl.attach([], optimizer=(optimizer := sgd(mlp())))
        return lambda: [optimizer.step() for _ in data]

    assert 0 < library_calls_in_a_step(prepare) <= 8


def test_hooks_cause_no_recompilation_and_no_graph_break():
    torch.compiler.reset()
    model = torch.compile(mlp(), backend=(counter := CompileCounter()), fullgraph=True)
    hooks = (
        hl.EMA(),
        hl.SAM(),
        hl.Mixup(),
        hl.KeepBest(),
        hl.scale_lr(0.5),
        hl.saving_hook,
        id | hl.on(hl.TrainingEvent),
    )
    trainer(*hooks, model=model, checkpoint_dir="run", clip_norm=1).fit(batches(), batches(), max_epochs=3)
    assert counter.frame_count == 2  # one for training and one for validation


def test_memory_is_flat_in_steps():
    def held(event):
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])

    sizes, clip = [], hl.TrainingDirective(gradient_clip_norm=1) | hl.on(hl.GradientsUnscaled)
    fitted = trainer(clip, held | hl.call_every(512, unit="step"), metrics=[accuracy])
    tracemalloc.start()
    try:
        fitted.fit(batches(1) * 2048, max_epochs=1)
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 10_000


def in_trainer(hooks, model, data):
    options = {"checkpoint_dir": "run", "metrics": [accuracy], "progress": True, "profile": True}
    trainer(*hooks, model=model, **options).fit(data, data, max_epochs=2, resume=True)


def by_hand(hooks, model, data):
    run = hl.attach(hooks, model=model, optimizer=(optimizer := sgd(model)), checkpoint_dir="run")
    for _ in run.epochs(2):
        optimizer.step()
        run.report(val_loss=1.0)


@pytest.mark.parametrize("train", [in_trainer, by_hand])
@pytest.mark.parametrize(
    ("ending", "raised"),
    [
        (id, None),
        ((lambda: 1 / 0) | hl.on(hl.RunCompleted), ZeroDivisionError),  # as a pruned trial ends
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_a_finished_run_frees_its_model_and_loader_without_the_collector(train, ending, raised):
    """Left to it, a model holds on to GPU memory, and each persistent worker stalls the program for 5 seconds."""
    sgd(mlp())  # the first optimizer's imports keep the frames above them alive
    model, data, caught = mlp(), loader(), None
    alive = [weakref.ref(model), weakref.ref(data)]
    gc.disable()
    try:
        train([hl.EMA(), hl.EarlyStopping(restore_best=True), hl.saving_hook | hl.once(), ending], model, data)
    except (ZeroDivisionError, KeyboardInterrupt) as error:
        caught = type(error)
    finally:
        del model, data
        left = [reference() for reference in alive]
        gc.enable()
    assert (caught, left) == (raised, [None, None])


def test_work_grows_linearly_in_rows_and_hooks():
    def calls(rows, hooks):
        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            hl.replay([hl.ReduceLROnPlateau(patience=5) for _ in range(hooks)], {"val_loss": [1.0] * rows})
        finally:
            sys.setprofile(None)
        return count[0]

    assert calls(1000, 1) < 10.5 * calls(100, 1)
    assert calls(20, 100) < 10.5 * calls(20, 10)


def test_recover_and_spike_each_read_once_in_every_updates():
    assert reads_in_a_step(hl.Recover(every=4, snapshot_every=8)) == 1 / 4
    assert reads_in_a_step(hl.stop() | hl.when(hl.spike(every=4)), accumulate=2) == 1 / 8
