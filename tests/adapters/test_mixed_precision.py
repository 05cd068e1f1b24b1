"""Hosts under their own mixed precision, on a GPU. `make gpu` runs those that are installed."""

import pytest
import torch
from kit import batches, loader, mlp, same_weights
from torch.nn.functional import cross_entropy

import hooklib as hl

pytestmark = pytest.mark.cuda
WATCHERS = [hl.GradNorm, hl.EMA, hl.SkipNonFinite]


class Broken(Exception):
    pass


def first_gradient_norm():
    cross_entropy((model := mlp())(batches()[0][0]), batches()[0][1]).backward()
    return torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()


def norms():
    """A hook, and the gradient norms that it has seen."""

    def see(event):
        seen.append(torch.nn.utils.get_total_norm([parameter.grad for parameter in event.model.parameters()]).item())

    seen = []
    return see | hl.on(hl.GradientsUnscaled), seen


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_lightning_trains_as_without_hooks_and_they_see_true_gradients(precision, fused):
    lightning = pytest.importorskip("lightning")
    from hooklib.adapters.lightning import HooksCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=fused)

    def fit(*callbacks):
        options = {"accelerator": "cuda", "devices": 1, "logger": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(callbacks=list(callbacks), precision=precision, max_epochs=2, **options)
        trainer.fit(module := Module(), loader())
        return module

    hook, seen = norms()
    same_weights(fit(HooksCallback([hook, *(build() for build in WATCHERS)])), fit())
    assert seen[0] == pytest.approx(first_gradient_norm(), rel=0.05)


@pytest.mark.parametrize("fused", [False, True])
def test_accelerate_counts_only_the_updates_that_did_not_overflow(fused):
    accelerate = pytest.importorskip("accelerate")

    def train(hooks):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        scaling = accelerate.GradScalerKwargs(init_scale=2.0**22)
        accelerator = accelerate.Accelerator(mixed_precision="fp16", kwargs_handlers=[scaling])
        adam = torch.optim.AdamW((model := mlp()).parameters(), fused=fused)
        model, optimizer, data = accelerator.prepare(model, adam, loader(128))
        run = hooks and hl.attach(hooks, model=model, optimizer=optimizer)
        for inputs, targets in data:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(inputs), targets))
            optimizer.step()
        assert not run or 0 < run.step == adam.state[model[0].weight]["step"] < len(data)
        return model

    try:
        same_weights(train([hl.GradNorm(), hl.EMA()]), train(None))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_lora_fine_tune_in_transformers_resumes_exactly_and_its_best_earns_its_value(precision, tmp_path):
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    from hooklib.adapters.transformers import attach_trainer

    def base():
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config)

    def build(folder, model):
        data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(320).view(20, 16) % 29]
        options = {"max_steps": 12, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "logging_steps": 1, precision: True}
        options |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "report_to": "none", "disable_tqdm": True}
        return transformers.Trainer(
            model, transformers.TrainingArguments(folder, **options), None, data[:16], data[16:]
        )

    def train(folder, broken_at=99):
        def interrupt():
            raise Broken

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
        trainer = build(folder, peft.get_peft_model(base(), config))
        hooks = [hl.EMA(0.5), hl.GradNorm(), hl.Recover(every=2, snapshot_every=2), hl.SaveBest("val_loss")]
        hooks.append(hl.ReduceLROnPlateau("val_loss", min_delta=9, patience=2, factor=0.5))
        callback = attach_trainer([*hooks, interrupt | hl.on(hl.BatchCompleted) | hl.after(step=broken_at)], trainer)
        trainer.train(resume_from_checkpoint=any((tmp_path / folder).glob("checkpoint-*")))
        assert [log["learning_rate"] for log in trainer.state.log_history if "loss" in log][-1] == 0.01 / 4
        return trainer, callback.run.history

    unbroken, _ = train("unbroken")
    with pytest.raises(Broken):
        train("run", broken_at=6)
    resumed, history = train("run")
    same_weights(resumed.model, unbroken.model)
    best = peft.PeftModel.from_pretrained(base(), resumed.state.best_model_checkpoint)
    assert build("scratch", best).evaluate()["eval_loss"] == pytest.approx(min(history["val_loss"]))
