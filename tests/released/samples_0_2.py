"""What users of 0.2.0 have stored beyond `samples`. It uses only that release's public API: add, and rename nothing."""

import contextlib
import functools

import samples
import torch
from kit import accuracy, batches, mlp, sgd, trainer
from torch.nn.functional import cross_entropy

import hooklib as hl
import hooklib.adapters

RUNS = [{"val_loss": [9, 9, 0, 0, 0]}]


def epoch_of(event):
    return event.epoch


def hooks():
    return {
        "Recover": hl.Recover(every=2, snapshot_every=4),
        "Recover, used": samples.used(hl.Recover(every=2, snapshot_every=4)),
        "spike": hl.stop() | hl.when(hl.spike(every=3)),
        "rollback": hl.chain(hl.snapshot() | hl.on(hl.ModelReady), hl.rollback() | hl.after(epoch=3) | hl.once()),
        "SaveBest": hl.SaveBest("val_loss", k=2),
        "KeepBest, used": samples.used(hl.KeepBest("val_loss")),
        "measure": hl.measure(seen=epoch_of) | hl.call_every(2),
        "GradNorm": hl.GradNorm(),
        "vary": hl.vary("momentum", hl.Constant() | hl.then(hl.Cosine(3), at=1), unit="epoch", base=0.5),
        "evaluating": samples.note | hl.evaluating(),
        "conditions": hl.set_lr(0.01) | hl.when(hl.below("val_loss", 9) & ~hl.above("val_loss", 99)) | hl.once(),
        "behind": hl.stop() | hl.when(hl.behind(RUNS, min_runs=1)),
        "share_of_remaining": hl.EarlyStopping(patience=hl.share_of_remaining(0.5), min_delta=9),
    }


def values():
    with hl.attach([hl.EarlyStopping(patience=1)]) as run:
        for _ in run.epochs(9):
            run.report(val_loss=1.0)
    search = trainer().find_lr(batches(), start=1e-3, steps=20)
    return {
        "Run": run,
        "dataset_metric": hl.dataset_metric(accuracy),
        "RateSearch": type(search)([0.1, 1.0], [2.0, 1.0]),
        "Host": hl.adapters.Host("mine", sends=[hl.BatchCompleted], obeys=["stop_after_step", "save_tags"]),
        "Table": hl.compare({"a": RUNS[0]}),
    }


def public_names():
    """Classes and functions pickle as the module that defines them."""
    modules = (hl, hl.adapters, hl.tensors, hl.schedules)
    found = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {path: value for path, value in found.items() if hasattr(value, "__qualname__")}


KINDS = [hooks, values]


def own_loop(kind, folder, resume=False, fails_at=None):
    """It reports at the top of its body, so under `run.steps` the best checkpoint lies before a pass's update."""
    model = mlp(dropout=0.2)
    optimizer = sgd(model, 0.05, momentum=0.9)
    state = {"order": torch.Generator().manual_seed(3), "totals": {"seen": 0}}
    own = [hl.SaveBest("val_loss"), hl.EMA(0.5), hl.ReduceLROnPlateau("val_loss", patience=1, factor=0.5, min_delta=9)]
    attach = functools.partial(hl.attach, own, model=model, optimizer=optimizer, state=state)
    with contextlib.suppress(ConnectionError), attach(checkpoint_dir=folder, resume=resume) as run:
        for number in getattr(run, kind)(6):
            state["totals"]["seen"] += 1
            run.report(val_loss=1 / number)
            if number == fails_at:
                raise ConnectionError
            inputs, targets = batches()[torch.randint(4, (), generator=state["order"])]
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return samples.flat(samples.outcome_of(run.history, model) | state["totals"])
