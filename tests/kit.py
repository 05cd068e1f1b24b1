"""Small real models and data that the tests share."""

import contextlib

import attrs
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import hooklib as hl


def event(kind=hl.EpochCompleted, metrics=None, *, epoch=1, step=0, **payload):
    return kind(hl.TrainingAccess(metrics=metrics or {}), hl.StepIdentity(epoch=epoch, optimizer_step=step), **payload)


def mlp(dropout=0.0, norm=False, seed=0):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(8) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


class Recurrent(nn.Module):
    """On a GPU, cuDNN keeps the random state of its dropout apart from torch's stream."""

    def __init__(self):
        super().__init__()
        self.layers = nn.GRU(8, 8, num_layers=2, dropout=0.2)

    def forward(self, inputs):
        return self.layers(inputs)[0]


def dataset(size=32, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(size, 4, generator=generator), torch.randint(3, (size,), generator=generator))


def batches(count=4, size=8, seed=1):
    inputs, targets = dataset(count * size, seed).tensors
    return list(zip(inputs.split(size), targets.split(size), strict=True))


def loader(size=32, batch_size=8, **options):
    return DataLoader(dataset(size), batch_size, **options)


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def trainer(*hooks, model=None, optimizer=None, loss_fn=cross_entropy, device="cpu", **options):
    model = mlp() if model is None else model
    options = {"progress": False, "hooks": list(hooks)} | options
    return hl.Trainer(model, optimizer or sgd(model), loss_fn, device=device, **options)


def accuracy(outputs, targets):
    return (outputs.argmax(-1) == targets).float().mean()


def same_weights(first, second, **tolerance):
    first, second = (value if isinstance(value, dict) else value.state_dict() for value in (first, second))
    torch.testing.assert_close(dict(first), dict(second), **(tolerance or {"rtol": 0, "atol": 0}))


@contextlib.contextmanager
def in_a_group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


class Slope(nn.Module):
    """One weight, whose gradient is the mean of the batch. With gradient 1, each step shows its real rate."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, inputs):
        return (self.w * inputs).mean()


def slopes(*gradients):
    return [
        (torch.tensor(value, dtype=torch.float64).reshape(-1), torch.zeros(torch.tensor(value).numel()))
        for value in gradients
    ]


def slope_trainer(*hooks, lr=1.0, **options):
    model = Slope()
    return trainer(*hooks, model=model, optimizer=sgd(model, lr), loss_fn=lambda output, _: output, **options)


def scripted(values):
    """The hook that replaces each val_loss by the next of these. Put it first."""

    def script(event):
        if "val_loss" in event.row:
            count = sum("val_loss" in row for row in event.access.history.rows)
            return attrs.evolve(event, row={**event.row, "val_loss": values[count - 1]})
        return None

    return script | hl.on(hl.MetricsReported)


def recorder(*kinds, read=lambda event: type(event).__name__):
    """A hook, and the list of what it has read off each event."""
    seen = []
    return hl.Hook(lambda event: seen.append(read(event)), "recorder") | hl.on(*kinds), seen


def at_attempt(number, directive, kind=hl.GradientsUnscaled):
    return directive | hl.on(kind) | hl.when(lambda event: event.identity.attempted_updates == number)


def at_batch(number, directive, kind=hl.BatchPrepared):
    return directive | hl.on(kind) | hl.when(lambda event: event.identity.global_batch_step == number)


def at_epoch(number, directive, kind=hl.EpochCompleted):
    return directive | hl.on(kind) | hl.when(lambda event: event.epoch == number)
