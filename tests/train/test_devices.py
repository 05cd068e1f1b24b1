"""Each test runs on CUDA, if there is one, and on torch's lazy device, which computes on the CPU but is not it."""

import dataclasses

import pytest
import torch
from kit import accuracy, batches, loader, mlp, same_weights, sgd, trainer
from second_device import second_device
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_sequence

import hooklib as hl

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        with second_device() as name:
            yield name


def on_host(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}


def same_on_both(device, build, data=None, epochs=2):
    """`build(device)` gives a trainer."""
    data = data or batches(3)
    outcomes = []
    for place in ("cpu", device):
        fitted = build(place)
        outcomes.append((fitted.fit(data, data[:2], max_epochs=epochs), on_host(fitted.model)))
    assert {parameter.device.type for parameter in fitted.model.parameters()} == {device}
    (expected, expected_weights), (history, weights) = outcomes
    assert history.rows == [pytest.approx(row, rel=1e-3) for row in expected.rows]
    same_weights(weights, expected_weights, **CLOSE)
    return fitted


def test_the_device_refuses_mixed_tensors(device):
    outputs = torch.ones(2, 3).to(device)
    targets = torch.tensor([0, 1]).to(device)
    with pytest.raises(RuntimeError):
        cross_entropy(outputs, targets, weight=torch.ones(3))
    with pytest.raises(RuntimeError):
        outputs + torch.ones(3)


ALGORITHMS = {
    "none": list,
    "EMA": lambda: [hl.EMA(0.5), hl.KeepBest()],
    "SWA": lambda: [hl.SWA(1), hl.EarlyStopping(restore_best=True)],
    "SWA with a loader": lambda: [hl.SWA(1, loader=loader())],
    "SAM": lambda: [hl.SAM()],
    "Mixup": lambda: [hl.Mixup()],
    "Distill": lambda: [hl.Distill(mlp(seed=3))],
    "GradientNoise": lambda: [hl.GradientNoise(1e-7)],
    "SkipNonFinite": lambda: [hl.SkipNonFinite()],
    "Recover": lambda: [hl.Recover(every=1, snapshot_every=1), hl.EMA(0.5)],
    "rollback": lambda: [
        hl.snapshot() | hl.once(),
        hl.rollback() | hl.on(hl.BatchCompleted) | hl.after(step=2) | hl.once(),
    ],
    "measures": lambda: [hl.GradNorm(), hl.measure(last=lambda event: event.loss) | hl.on(hl.BatchCompleted)],
    "freeze": lambda: [hl.freeze("0"), hl.unfreeze("0") | hl.after(epoch=1)],
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_gives_what_it_does_on_the_cpu(device, name):
    def build(place):
        options = {"accumulate": 2, "clip_norm": 0.5, "metrics": [accuracy]}
        return trainer(*ALGORITHMS[name](), model=mlp(norm=True), device=place, **options)

    same_on_both(device, build)


def test_a_metric_object(device):
    metric = pytest.importorskip("torchmetrics").MeanSquaredError()
    data = [(inputs, inputs[:, :3]) for inputs, _ in batches(3)]
    same_on_both(device, lambda place: trainer(loss_fn=nn.MSELoss(), metrics={"mse": metric}, device=place), data)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, model, batch):
        return self.loss(model(batch[0]), batch[1])


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"loss_fn": Weighted().loss},
        lambda: {"loss_fn": None, "step_fn": Weighted()},
        lambda: {"loss_fn": None, "step_fn": Weighted().forward},
        lambda: {"metrics": {"weighted": Weighted().loss}},
    ],
    ids=["loss_fn", "step_fn", "method", "metric"],
)
def test_a_module_that_is_given_as_a_function_is_moved(device, options):
    same_on_both(device, lambda place: trainer(device=place, **options()))


def test_a_parameter_outside_the_model_is_moved_and_trained(device):
    def build(place):
        model = mlp()
        scales.append(scale := nn.Parameter(torch.ones(3)))
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
        return trainer(model=model, optimizer=optimizer, loss_fn=lambda o, y: cross_entropy(o * scale, y), device=place)

    scales = []
    same_on_both(device, build)
    assert not torch.equal(scales[0], torch.ones(3))
    torch.testing.assert_close(scales[1].cpu(), scales[0], **CLOSE)


@dataclasses.dataclass(frozen=True)
class Record:
    inputs: torch.Tensor
    targets: torch.Tensor


class MovesItself:
    def __init__(self, inputs, targets):
        self.inputs = inputs
        self.targets = targets

    def to(self, device):
        return MovesItself(self.inputs.to(device), self.targets.to(device))


@pytest.mark.parametrize("form", [Record, MovesItself])
def test_a_batch_that_is_an_object_is_moved_whole(device, form):
    def build(place):
        return trainer(loss_fn=None, step_fn=lambda model, b: cross_entropy(model(b.inputs), b.targets), device=place)

    same_on_both(device, build, [form(*batch) for batch in batches(3)])


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(device):
    def step_fn(model, batch):
        seen.append((batch[0].data.device.type, batch[0].batch_sizes.device.type))
        return cross_entropy(model(batch[0].data), batch[1])

    seen = []
    packed = pack_sequence([torch.ones(3, 4), torch.ones(2, 4)])
    trainer(loss_fn=None, step_fn=step_fn, device=device).fit([(packed, torch.zeros(5).long())], max_epochs=1)
    assert seen == [(device, "cpu")]


def test_a_resume_in_mid_epoch_and_then_on_the_cpu(device):
    def fit(folder, steps, place):
        model = mlp(norm=True)
        options = {"optimizer": sgd(model, momentum=0.9), "checkpoint_dir": folder, "metrics": [accuracy]}
        options["save_in_background"] = place != "cpu"
        fitted = trainer(hl.EMA(0.5), hl.SWA(9), hl.KeepBest("train_loss"), model=model, device=place, **options)
        fitted.fit(loader(shuffle=True), max_steps=steps, resume=True)
        return hl.load_weights(folder)

    fit("run", 3, device)
    fit("run", 6, device)
    same_weights(fit("run", 8, "cpu"), fit("unbroken", 8, "cpu"), **CLOSE)


def test_attach_follows_a_model_that_is_moved_afterwards(device):
    def train(folder, epochs):
        model = mlp()
        optimizer = sgd(model, momentum=0.9)
        seen = []
        hooks = [ema := hl.EMA(0.5), lambda event: seen.append(event.access.device.type)]
        run = hl.attach(hooks, model=model, optimizer=optimizer, checkpoint_dir=folder, resume=True)
        for parameter in model.parameters():  # what `model.to` does on CUDA
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to(device)))
        for _ in run.epochs(epochs):
            for inputs, targets in batches(2):
                optimizer.zero_grad()
                cross_entropy(model(inputs.to(device)), targets.to(device)).backward()
                optimizer.step()
            run.report(loss=1.0)
        assert set(seen) == {device}
        return on_host(ema.averaged_model())

    train("run", 1)
    same_weights(train("run", 2), train("unbroken", 2), **CLOSE)


def test_predictions_and_a_dataset_metric_come_to_the_cpu(device):
    largest = hl.dataset_metric(lambda outputs, targets: outputs.numpy().max())
    fitted = trainer(device=device, metrics={"largest": largest})
    expected = mlp()(torch.cat([inputs for inputs, _ in batches()])).detach()
    torch.testing.assert_close(fitted.predict(batches()), expected, **CLOSE)
    assert fitted.evaluate(batches())["largest"] == pytest.approx(expected.max().item(), rel=1e-3)
