import collections
import time

import pytest
import torch
from kit import batches, dataset, loader, mlp, recorder, same_weights, trainer
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import hooklib as hl

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
INPUTS = dataset(21).tensors[0]
Pair = collections.namedtuple("Pair", "first rest")


@pytest.mark.parametrize(
    "data",
    [loader(21), DataLoader(INPUTS, 8), DataLoader(TensorDataset(INPUTS), 8), [{"input": x} for x in INPUTS.split(8)]],
    ids=["pairs", "tensors", "one item", "mappings"],
)
def test_predict_runs_as_validation_does(data):
    fitted = trainer(model=(model := mlp(0.5, norm=True)))
    stream = torch.get_rng_state()
    outputs = fitted.predict(data)
    assert (model.training, outputs.requires_grad, torch.equal(stream, torch.get_rng_state())) == (True, False, True)
    torch.testing.assert_close(outputs, model.eval()(INPUTS).detach())


def test_outputs_keep_their_structure():
    class Heads(nn.Linear):
        def forward(self, inputs):
            logits = super().forward(inputs)
            return {"pair": Pair(logits, [inputs, inputs]), "none": None, "names": [f"{x:.2f}" for x in inputs[:, 0]]}

    outputs = trainer(model=Heads(4, 3), precision="bf16").predict(loader(21))
    assert (outputs["pair"].first.shape, outputs["pair"].first.dtype) == ((21, 3), torch.float32)
    assert torch.equal(outputs["pair"].rest[1], INPUTS)
    assert (outputs["none"], outputs["names"]) == (None, [f"{x:.2f}" for x in INPUTS[:, 0]])


def test_outputs_of_unequal_width_name_the_remedy():
    with pytest.raises(ValueError, match="Pad all batches"):
        trainer(model=nn.Linear(4, 3)).predict([torch.ones(2, 5, 4), torch.ones(2, 6, 4)])


def test_a_long_prediction_shows_progress(monkeypatch, capsys):
    trainer(progress=True).predict(batches())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(time, "monotonic", iter(range(0, 999, 3)).__next__)
    trainer(progress=True).predict(batches())
    assert "predicting: batch 1 of 4" in capsys.readouterr().err


@pytest.mark.parametrize("build", [lambda: hl.EMA(0.9), lambda: hl.SWA(1)])
def test_averaged_uses_the_average_and_leaves_the_weights(build):
    fitted = trainer(hook := build(), model=mlp(norm=True))
    with pytest.raises(ValueError, match="no average"):
        fitted.predict(batches(), averaged=True)
    history = fitted.fit(batches(), batches(), max_epochs=3)
    live = fitted.predict(loader(21))
    assert fitted.evaluate(batches(), averaged=True)["loss"] == history["val_loss"][-1]
    torch.testing.assert_close(fitted.predict(loader(21), averaged=True), hook.averaged_model()(INPUTS).detach())
    assert torch.equal(fitted.predict(loader(21)), live)


def test_auroc_on_data_that_is_sorted_by_label_is_scikit_learns():
    def auroc(outputs, targets):
        return roc_auc_score(targets, outputs[:, 1])

    targets = (torch.arange(21) > 12).long()
    data = DataLoader(TensorDataset(INPUTS, targets), 4)
    metrics = {"auroc": hl.dataset_metric(auroc), "both": hl.dataset_metric(lambda o, y: {"auroc": auroc(o, y)})}
    fitted = trainer(hl.EarlyStopping("val_both_auroc"), metrics=metrics)
    history = fitted.fit(data, data, max_epochs=2)
    assert history.columns[2:-1] == ["train_loss", "val_loss", "val_auroc", "val_both_auroc"]
    assert history["val_auroc"][-1] == auroc(fitted.model(INPUTS).detach(), targets)


def test_find_lr_finds_where_gradient_descent_stops_converging():
    model = nn.Linear(1, 1, bias=False)
    data = [(torch.full((1, 1), 10.0), torch.full((1, 1), 50.0))]  # it diverges beyond lr = 0.01
    found = trainer(model=model, loss_fn=nn.MSELoss()).find_lr(data)
    assert found.rates[:2] == pytest.approx([1e-7, 1e-7 * 1e8 ** (1 / 99)])
    assert 0.01 < found.rates[-1] < 0.2
    assert 0.0005 < found.suggestion < 0.002
    axes = found.plot()
    assert (axes.get_xscale(), list(axes.lines[0].get_xdata())) == ("log", found.rates)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("before", [0, 6])
@pytest.mark.parametrize("torch_scheduler", [False, True])
def test_a_fit_after_find_lr_equals_one_without_it(kind, before, torch_scheduler):
    def fit(searches):
        model = mlp(0.2, norm=True)
        scale = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.AdamW([*model.parameters(), scale], lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2) if torch_scheduler else hl.Cosine(9) | hl.warmup(2)
        watch, seen = recorder(hl.TrainingEvent)
        options = {"scheduler": schedule, "schedule_unit": "step", "precision": "fp16", "model": model}
        fitted = trainer(
            watch, hl.EMA(), optimizer=optimizer, loss_fn=lambda o, y: cross_entropy(o * scale, y), **options
        )
        data = kind(dataset(), 8, shuffle=True, generator=torch.Generator().manual_seed(1))
        if before:
            fitted.fit(data, max_steps=before)
        if searches:
            assert 1e-4 < fitted.find_lr(data, end=100, steps=60).suggestion < 1
        return model, fitted.fit(data, batches(), max_steps=12), seen

    (model, *outcome), (expected_model, *expected) = fit(searches=True), fit(searches=False)
    assert outcome == expected
    same_weights(model, expected_model)


def test_find_lr_says_when_it_cannot_tell():
    with pytest.raises(TypeError, match="use up this iterator"):
        trainer().find_lr(iter(batches()))
    with pytest.warns(hl.HooklibWarning, match="still falling"):
        trainer().find_lr(batches(1), start=1e-3, end=1e-2, steps=20)


def test_a_search_leaves_a_model_in_eval_mode_so():
    fitted = trainer(model=mlp(dropout=0.5).eval())
    fitted.find_lr(batches(), end=1e4)
    assert not any(module.training for module in fitted.model.modules())


def test_a_search_leaves_the_buffers_of_a_loss_module():
    class Counting(nn.CrossEntropyLoss):
        def forward(self, outputs, targets):
            self.calls += 1
            return super().forward(outputs, targets)

    loss_fn = Counting()
    loss_fn.register_buffer("calls", torch.zeros(()))
    trainer(loss_fn=loss_fn).find_lr(batches(), end=1e4)
    assert loss_fn.calls == 0
