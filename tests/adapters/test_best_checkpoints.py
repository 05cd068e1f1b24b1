"""A host's best checkpoint gives the weights that earned the score, and a tagged one survives."""

import json
from pathlib import Path

import ignite.engine
import ignite.handlers
import lightning.pytorch as lightning
import pytest
import torch
from hosts import Job, in_lightning, in_transformers

import hooklib as hl
from hooklib.adapters.ignite import attach_engine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error::hooklib.HooklibWarning")


def averaging_job():
    job = Job([hl.EMA(0.5)], [], 4)
    job.val_loss = lambda steps: abs(job.model.w.item() + 3)
    return job


def check_scored(weight, history):
    assert abs(weight.item() + 3) == pytest.approx(min(history["val_loss"]), 1e-6)


def check_best(path, history, key="slope.w"):
    best = pytest.approx(min(history["val_loss"]), 1e-6)
    assert abs(hl.load_weights(path, averaged=True)[key].item() + 3) == best
    assert abs(hl.load_weights(path)[key].item() + 3) != best


def test_lightnings_best_checkpoint_holds_the_average(monkeypatch):
    best = lightning.callbacks.ModelCheckpoint("best", monitor="val_loss")
    monkeypatch.setattr(lightning.callbacks, "ModelCheckpoint", lambda *_: best)
    history = in_lightning(averaging_job())
    check_scored(torch.load(best.best_model_path)["state_dict"]["slope.w"], history)
    check_best(best.best_model_path, history)


def test_transformers_best_checkpoint_holds_the_average():
    history = in_transformers(job := averaging_job(), load_best_model_at_end=True)
    check_scored(job.model.w, history)
    check_best(json.loads(Path("run/checkpoint-8/trainer_state.json").read_text())["best_model_checkpoint"], history)


def test_ignites_best_checkpoint_holds_the_average():
    def train_step(engine, batch):
        job.optimizer.zero_grad(), job.model(batch).backward(), job.optimizer.step()

    job, events = averaging_job(), ignite.engine.Events
    trainer = ignite.engine.Engine(train_step)
    evaluator = ignite.engine.Engine(lambda engine, _: engine.state.metrics.update(loss=job.val_loss(0)))
    run = attach_engine(job.hooks, trainer, evaluator, model=job.model, optimizer=job.optimizer)
    objects = {"net": job.model, "trainer": trainer}
    best = ignite.handlers.Checkpoint(objects, "best", score_function=lambda _: -evaluator.state.metrics["loss"])
    trainer.add_event_handler(events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    trainer.add_event_handler(events.EPOCH_COMPLETED, best)
    trainer.run(job.data, max_epochs=4)
    check_scored(torch.load(best.last_checkpoint)["net"]["w"], run.history)
    check_best(best.last_checkpoint, run.history, "w")


def test_a_tagged_checkpoint_survives_save_total_limit_also_across_a_resume():
    def train(epochs, resume):
        job = Job([hl.save("best") | hl.when(hl.improved())], [9, 8, 7, 6, 5, 7, 7, 7, 7], epochs, resume=resume)
        in_transformers(job, save_total_limit=2)

    train(3, resume=False)
    train(9, resume=True)
    names = {path.name for path in Path("run").iterdir()}
    assert names == {"_kept", *(f"best-step{n}" for n in (6, 8, 10)), "checkpoint-16", "checkpoint-18"}
    assert hl.load_weights("run/best-step10")["slope.w"].item() == pytest.approx(-sum(0.9**t for t in range(10)))
    assert len(list(Path("run/_kept").iterdir())) == 3


@pytest.mark.parametrize("averaging", [[], [hl.EMA(0.5)]], ids=["live", "averaged"])
def test_the_best_adapter_of_a_peft_model_loads_into_a_new_one_and_earns_its_score(averaging):
    import peft
    import transformers

    from hooklib.adapters.transformers import HooksCallback

    def built():
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, modules_to_save=["ln_f"])
        return peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)

    def score(model):
        return model(input_ids=ids, labels=ids).loss

    ids = torch.arange(16).view(2, 8)
    data = [{"input_ids": row, "labels": row} for row in ids]
    target = hl.measure(val_error=lambda event: abs(event.epoch - 2), val_score=lambda event: score(event.model))
    callback = HooksCallback([*averaging, target | hl.evaluating(), hl.SaveBest("val_error", k=2)])
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1, "report_to": "none"}
    arguments = transformers.TrainingArguments("run", num_train_epochs=4, learning_rate=0.1, use_cpu=True, **options)
    transformers.Trainer(built(), arguments, train_dataset=data, eval_dataset=data, callbacks=[callback]).train()

    model = built().eval()
    assert not model.load_state_dict(hl.load_weights("run", tag="best"), strict=False).unexpected_keys
    history = callback.run.history
    scores = dict(zip(history["epoch"], history["val_score"], strict=True))
    assert score(model).item() == pytest.approx(scores[2], 1e-6) != scores[4]
