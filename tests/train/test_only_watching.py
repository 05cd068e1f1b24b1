"""Jobs that must run as they do in plain torch: small loss scales, masked labels, signal handlers, child processes."""

import multiprocessing
import signal
import time
from pathlib import Path

import pytest
import torch
import transformers
from kit import accuracy, batches, mlp, same_weights, sgd, trainer
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy

import hooklib as hl


def test_a_loss_scale_may_settle_below_one():
    def loss_fn(outputs, targets):
        return (outputs.float() - targets).square().sum()

    def by_hand(hooked):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.GradScaler("cpu")
        run = hooked and hl.attach([], model=model, optimizer=optimizer, scaler=scaler)
        for inputs, targets in data:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_fn(model(inputs), targets)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 1
        assert not run or run.step > 10
        return model

    data = [(torch.randn(64, 4), torch.full((64, 3), 3000.0))] * 40
    model = mlp()
    trainer(model=model, optimizer=torch.optim.Adam(model.parameters()), loss_fn=loss_fn, precision="fp16").fit(
        data, max_epochs=1
    )
    same_weights(model, by_hand(hooked=False))
    same_weights(model, by_hand(hooked=True))


def test_the_scripts_own_handler_is_called_after_the_save():
    found = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: found.append(len([*Path("run").glob("*.pt")])))
    try:
        with pytest.raises(SystemExit):
            trainer(lambda: signal.raise_signal(signal.SIGTERM), checkpoint_dir="run").fit(batches(), max_epochs=2)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert found == [1]


def test_a_child_that_a_hook_forks_can_be_terminated():
    def wait(started):
        started.set()
        time.sleep(30)

    def fork():
        context = multiprocessing.get_context("fork")
        child = context.Process(target=wait, args=(started := context.Event(),))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    codes = []
    trainer(fork).fit(batches(), max_epochs=1)
    assert codes == [-signal.SIGTERM]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(32, 8), nn.Conv1d(8, 32, 1))


@pytest.mark.parametrize("build", [llama, tagger])
def test_with_masked_labels_neither_the_update_nor_the_loss_depends_on_the_batching(build):
    def fit(size):
        data = list(zip(ids.split(size), labels.split(size), strict=True))
        options = {"accumulate": 8 // size}
        if build is llama:
            data = [{"input_ids": inputs, "labels": targets} for inputs, targets in data]
            options["loss_fn"] = None
        fitted = trainer(model=build(), **options)
        return fitted.fit(data, data, max_epochs=1), fitted.model

    ids = torch.randint(32, (8, 8))
    labels = ids.clone()
    labels[4:, 2:] = -100
    labels[6:] = -100
    (history, model), (expected, expected_model) = fit(2), fit(8)
    same_weights(model, expected_model, rtol=1e-4, atol=1e-6)
    assert history.rows[0] == pytest.approx(expected.rows[0])


def test_a_pretrained_model_under_peft_is_trained_in_training_mode():
    base = llama().eval()
    base.norm = nn.BatchNorm1d(1).eval()
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    ids = torch.randint(32, (2, 8))
    trainer(model=model, loss_fn=None).fit([{"input_ids": ids, "labels": ids}], max_epochs=1)
    assert (base.model.layers[0].training, base.norm.training) == (True, False)


def test_another_models_optimizer_is_refused_at_its_first_update():
    model = mlp()
    optimizer = sgd(mlp())
    with hl.attach([], model=model, optimizer=optimizer):
        model(torch.ones(1, 4)).sum().backward()
        with pytest.raises(ValueError, match=r"from model\.parameters"):
            optimizer.step()


def test_metrics_get_the_logits_where_they_need_a_tensor():
    from torchmetrics.classification import MulticlassAccuracy
    from transformers.modeling_outputs import SequenceClassifierOutput

    class Classifier(torch.nn.Linear):
        def forward(self, inputs, labels):
            logits = super().forward(inputs)
            return SequenceClassifierOutput(loss=cross_entropy(logits, labels), logits=logits)

    metrics = {
        "of a tensor": accuracy,
        "of the output": lambda outputs, targets: accuracy(outputs.logits, targets),
        "object": MulticlassAccuracy(3, average="micro"),
        "whole": hl.dataset_metric(accuracy),
    }
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in batches()]
    scores = trainer(model=(model := Classifier(4, 3)), loss_fn=None, metrics=metrics).evaluate(data)
    expected = sum(accuracy(model(**batch).logits, batch["labels"]).item() for batch in data) / len(data)
    assert [scores[name] for name in metrics] == pytest.approx([expected] * 4)


def test_run_loss_weighs_a_batch_of_tokens_by_its_labels():
    data = [{"labels": torch.tensor([[1, 1, 1]])}, {"labels": torch.tensor([[1, -100, -100]])}]
    with hl.attach([]) as run:
        for _ in run.epochs(1):
            for _ in run.batches(data):
                run.loss(torch.tensor(4.0 * run.batch))
    assert run.history["train_loss"] == [5]


def test_a_fused_optimizer_under_a_scaler_costs_one_read_an_update(monkeypatch):
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), fused=True)
    scaler, reads = torch.GradScaler("cpu"), []
    run = hl.attach([hl.GradNorm()], model=model, optimizer=optimizer, scaler=scaler)
    for name in ("item", "__bool__", "__float__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: reads.append(1) or read(tensor))
    for inputs, targets in batches(5):
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(inputs), targets)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert len(reads) == run.step == 5
