"""The host's own tools see what hooklib did."""

import os
from pathlib import Path

import ignite.engine
import keras
import lightning
import numpy as np
import pytest
import skorch
import torch
import transformers
from hosts import Job, in_ignite, in_lightning, in_transformers, lightning_module
from huggingface_hub.utils import filter_repo_objects
from kit import mlp, same_weights, sgd
from sklearn.model_selection import GridSearchCV

import hooklib as hl
from hooklib.adapters import keras as keras_adapter
from hooklib.adapters import lightning as lightning_adapter
from hooklib.adapters import skorch as skorch_adapter
from hooklib.adapters.ignite import attach_engine
from hooklib.adapters.transformers import HooksCallback, attach_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error::hooklib.HooklibWarning")
TEXTS = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (24, 8), generator=torch.manual_seed(0))]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def gpt():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def tuner(*hooks, folder="run", kind=transformers.Trainer, val=TEXTS[16:], score=None, **options):
    defaults = {"max_steps": 8, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "learning_rate": 0.03}
    defaults |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "report_to": "none", "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **defaults | options)
    trainer = kind(gpt(), arguments, train_dataset=TEXTS[:16], eval_dataset=val, compute_metrics=score)
    return trainer, attach_trainer(hooks, trainer)


def loss_of(trainer, weights):
    trainer.model.load_state_dict(weights)
    return trainer.evaluate(TEXTS[16:])["eval_loss"]


def refuse_links(*args, **kwargs):
    raise OSError(95, "Operation not supported")


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("options", [{"save_total_limit": 1}, {"save_only_model": True}, {"save_strategy": "no"}])
def test_the_best_folder_earns_its_value_through_every_loader_and_is_not_pushed(options, has_links, monkeypatch):
    for name in () if has_links else ("symlink", "link"):
        monkeypatch.setattr(os, name, refuse_links)
    trainer, _ = tuner(hl.EMA(0.8), best := hl.SaveBest(k=2), **options)
    trainer.train()
    value, path = best.kept[0]
    assert trainer.state.best_model_checkpoint == str(path)
    for weights in transformers.GPT2LMHeadModel.from_pretrained(path).state_dict(), hl.load_weights("run", tag="best"):
        assert loss_of(trainer, weights) == pytest.approx(value, abs=1e-6)
    files = [path.relative_to("run").as_posix() for path in Path("run").glob("**/*") if path.is_file()]
    assert list(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"])) == []


def test_a_best_by_a_training_metric_has_the_live_weights_beside_the_hosts_average():
    trainer, _ = tuner(hl.EMA(0.8), best := hl.SaveBest("train_step_count", mode="max"), logging_steps=2)
    trainer.callback_handler.callbacks[-1].hooks.register(hl.measure(train_step_count=lambda event: event.step))
    trainer.train()
    same_weights(transformers.GPT2LMHeadModel.from_pretrained(best.kept[0][1]), trainer.model)
    hosts = transformers.GPT2LMHeadModel.from_pretrained("run/checkpoint-8")
    same_weights(hosts, hl.load_weights("run/checkpoint-8", averaged=True))
    same_weights(trainer.model, hl.load_weights("run/checkpoint-8"))


def test_under_an_average_and_two_evaluation_sets_a_resume_is_exact():
    sets = {"a": TEXTS[16:20], "b": TEXTS[20:]}
    (whole, first), (resumed, second) = (tuner(hl.EMA(0.8), folder=name, val=sets) for name in ("whole", "resumed"))
    whole.train()
    resumed.train(resume_from_checkpoint="whole/checkpoint-4")
    same_weights(resumed.model, whole.model)
    assert second.run.history == first.run.history


def test_what_the_host_calls_its_best_is_never_deleted():
    values = iter([(0.1, 0.1), (0.8, 0.2), (0.9, 0.3), (0.2, 0.4)])
    options = {"save_steps": 4, "load_best_model_at_end": True, "metric_for_best_model": "f1"}
    score = lambda _: dict(zip(("f1", "recall"), next(values), strict=True))  # noqa: E731
    trainer, _ = tuner(hl.SaveBest("eval_recall"), score=score, **options)
    trainer.train()
    same_weights(trainer.model, transformers.GPT2LMHeadModel.from_pretrained("run/checkpoint-6"))


@pytest.mark.parametrize(
    "options", [{"save_strategy": "no"}, {"save_strategy": "best", "metric_for_best_model": "loss"}]
)
def test_our_saves_are_written_and_found_by_their_tag(options):
    hooks = hl.save("mid") | hl.call_every(4, unit="step") | hl.once(), hl.save("end") | hl.on(hl.RunCompleted)
    trainer, _ = tuner(*hooks, greater_is_better=True, **options)
    trainer.train()
    same_weights(hl.load_weights("run", tag="end"), trainer.model)
    same_weights(hl.load_weights("run", tag="mid"), hl.load_weights("run/checkpoint-4"))


def test_an_evaluation_on_start_is_a_baseline():
    trainer, callback = tuner(hl.KeepBest(), best := hl.SaveBest(), eval_on_start=True, learning_rate=3.0)
    trainer.train()
    assert callback.run.history["step"][0] == 0
    same_weights(trainer.model, gpt())
    same_weights(transformers.GPT2LMHeadModel.from_pretrained(best.kept[0][1]), gpt())


def test_a_metric_that_is_logged_for_training_too_gets_its_prefix():
    class LogsBoth(transformers.Trainer):
        def log(self, logs, *rest):
            super().log(logs | ({"accuracy": self.state.global_step} if "loss" in logs else {}), *rest)

    falling = iter([0.9, 0.8, 0.7, 0.6])
    stopper = hl.EarlyStopping("accuracy", patience=2)
    trainer, callback = tuner(stopper, kind=LogsBoth, logging_steps=2, score=lambda _: {"accuracy": next(falling)})
    trainer.train()
    assert (stopper.monitor.history, callback.run.history["train_accuracy"]) == ([0.9, 0.8, 0.7], [2, 4, 6])


def test_attach_trainer_judges_an_updates_whole_window_and_rolls_back():
    class Poisoned(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            return loss * torch.nan if self.state.global_step == 5 and model.training else loss

    losses = []
    note = (lambda event: losses.append(event.loss.item())) | hl.on(hl.BatchCompleted)
    trainer, _ = tuner(note, hl.Recover(every=2), kind=Poisoned, gradient_accumulation_steps=3, logging_steps=1)
    trainer.train()
    assert losses[:5] == pytest.approx([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][:5])
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_attach_trainer_keeps_a_loss_whose_memory_the_next_batch_reuses():
    class Graphed(transformers.Trainer):
        output = torch.zeros(())

        def training_step(self, *args, **kwargs):
            return self.output.copy_(super().training_step(*args, **kwargs))

    losses = []
    note = (lambda event: losses.append(event.loss.item())) | hl.on(hl.BatchCompleted)
    trainer, _ = tuner(note, kind=Graphed, gradient_accumulation_steps=2, logging_steps=1)
    trainer.train()
    assert losses == pytest.approx([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def test_a_hook_that_joins_inside_a_window_gets_the_loss_of_all_of_it():
    class Latecomer(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 3:
                callback.hooks.register((lambda event: losses.append(event.loss.item())) | hl.on(hl.BatchCompleted))

    losses = []
    trainer, callback = tuner(gradient_accumulation_steps=2, logging_steps=1)
    trainer.add_callback(Latecomer())
    trainer.train()
    assert losses == pytest.approx([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][3:])


def test_a_plain_callback_refuses_what_needs_the_loss_by_naming_attach_trainer():
    trainer, callback = tuner()
    trainer.remove_callback(callback)
    trainer.add_callback(HooksCallback([hl.Recover()]))
    with pytest.raises(ValueError, match="attach_trainer"):
        trainer.train()


@pytest.mark.parametrize("host", [in_lightning, in_transformers, in_ignite])
def test_with_clear_stop_a_stopped_run_goes_on(host, monkeypatch):
    host(Job([hl.EarlyStopping(patience=2)], [1] * 9, 9))
    for kind in lightning_adapter.HooksCallback, HooksCallback:
        monkeypatch.setattr(kind.__init__, "__kwdefaults__", kind.__init__.__kwdefaults__ | {"clear_stop": True})
    monkeypatch.setattr(attach_engine, "__kwdefaults__", attach_engine.__kwdefaults__ | {"clear_stop": True})
    assert host(Job([hl.EarlyStopping(patience=2)], [1] * 9, 9, resume=True))["epoch"] == [1, 2, 3, 4, 5]


def lightning_trainer(*callbacks, **options):
    job = Job([], [3, 1, 2, 4, 5, 6], 4)
    module, data = lightning_module(job, lightning.pytorch), torch.utils.data.DataLoader(job.data)
    return lightning.Trainer(callbacks=list(callbacks), max_epochs=4, **QUIET | options), module, data


def test_lightnings_best_is_ours_and_a_later_fit_does_not_delete_it():
    trainer, module, data = lightning_trainer(lightning_adapter.HooksCallback([best := hl.SaveBest()]))
    trainer.fit(module, data, data)
    trainer.fit_loop.max_epochs = 6
    trainer.fit(module, data, data)
    trainer.validate(module, data, ckpt_path="best")
    assert module.slope.w.item() == pytest.approx(-sum(0.9**t for t in range(4)))
    assert best.kept[0][1].exists()


def test_a_measure_reaches_lightnings_progress_bar():
    trainer, module, data = lightning_trainer(lightning_adapter.HooksCallback([hl.measure(level=lambda: 7)]))
    trainer.fit(module, data, data)
    assert lightning.pytorch.callbacks.TQDMProgressBar().get_metrics(trainer, module)["level"] == 7


def test_lightnings_validate_before_fit_is_a_baseline():
    trainer, module, data = lightning_trainer(callback := lightning_adapter.HooksCallback([]))
    trainer.validate(module, data)
    trainer.fit(module, data, data)
    assert callback.run.history["epoch"] == [0, 1, 2, 3, 4]


def test_lightnings_validate_is_no_baseline_for_a_new_parameter_that_lies_where_the_old_one_did():
    trainer, module, data = lightning_trainer(callback := lightning_adapter.HooksCallback([]))
    module.head = torch.nn.Parameter(torch.zeros(()))
    trainer.validate(module, data)
    address, module.head = id(module.head), None
    heads = [torch.nn.Parameter(torch.ones(())) for _ in range(1000)]
    module.head = next((head for head in heads if id(head) == address), heads[0])
    trainer.fit(module, data, data)
    assert callback.run.history["epoch"] == [1, 2, 3, 4]


def test_what_a_later_lightning_callback_logs_is_in_its_own_epochs_row():
    class Score(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("number", trainer.current_epoch + 1.0)

    trainer, module, data = lightning_trainer(callback := lightning_adapter.HooksCallback([]), Score())
    trainer.fit(module, data, data)
    assert callback.run.history["number"] == callback.run.history["epoch"]


def test_the_run_follows_lightnings_new_optimizers():
    class Switch(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                module.configure_optimizers = lambda: sgd(module, 0.2)
                trainer.strategy.setup_optimizers(trainer)

    trainer, module, data = lightning_trainer(callback := lightning_adapter.HooksCallback([hl.scale_lr(0.5)]), Switch())
    trainer.fit(module, data, data)
    assert (callback.run.step, callback.run.history["lr"][2:]) == (8, [0.2, 0.1])


def test_a_scheduler_that_went_through_fabric_is_its_optimizers():
    optimizer = sgd(model := mlp())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer, scheduler = lightning.Fabric(accelerator="cpu").setup(model, optimizer, scheduler=scheduler)
    run = hl.attach([], model=model, optimizer=optimizer, scheduler=scheduler)
    optimizer.step()
    assert run.step == 1


def test_in_ignite_a_stop_after_a_short_epoch_is_on_time():
    def at(number, directive):
        return directive | hl.on(hl.BatchCompleted) | hl.when(lambda event: event.step == number)

    optimizer = sgd(mlp())
    engine = ignite.engine.Engine(lambda *_: optimizer.step())
    run = attach_engine([at(2, hl.TrainingDirective(end_epoch=True)), at(5, hl.stop())], engine, optimizer=optimizer)
    engine.run(range(5), max_epochs=3)
    assert run.step == 5


@pytest.mark.parametrize("event", ["STARTED", "EPOCH_COMPLETED"])
def test_ignites_evaluator_gives_a_baseline_and_must_not_run_twice(event):
    engine = ignite.engine.Engine(lambda *_: 1.0)
    evaluator = ignite.engine.Engine(lambda engine, _: engine.state.metrics.update(loss=1.0))
    engine.add_event_handler(ignite.engine.Events[event], lambda: [evaluator.run([0]) for _ in range(2)])
    run = attach_engine([], engine, evaluator)
    with pytest.raises(ValueError, match="ran twice"):
        engine.run([0], max_epochs=2)
    assert run.history["epoch"] == [int(event != "STARTED")]


X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y = X.sum(1, keepdims=True) + X[::-1, :1]


def keras_net(optimizer):
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    net.compile(optimizer, "mse")
    return net


def test_keras_compiled_anew_begins_a_phase_at_its_own_rate():
    net, callback = keras_net(keras.optimizers.SGD(0.5**4)), keras_adapter.HooksCallback([hl.scale_lr(0.5)])
    net.fit(X, Y, epochs=2, callbacks=[callback], verbose=0)
    net.compile(keras.optimizers.SGD(0.5**10), "mse")
    net.fit(X, Y, epochs=4, initial_epoch=2, callbacks=[callback], verbose=0)
    assert callback.run.history["lr"] == [0.5**4, 0.5**5, 0.5**10, 0.5**11]


@pytest.mark.parametrize("order", [1, -1])
def test_under_kerass_own_average_the_best_is_what_was_scored(order):
    net = keras_net(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.9))
    callbacks = [keras.callbacks.SwapEMAWeights(), keras_adapter.HooksCallback([hl.KeepBest()])][::order]
    losses = net.fit(X, Y, 8, 6, 0, callbacks, validation_data=(X, Y)).history["val_loss"]
    assert net.evaluate(X, Y, 8, verbose=0) == pytest.approx(min(losses))


def test_what_keras_and_skorch_cannot_do_is_refused_before_training():
    scheduled = keras.optimizers.LossScaleOptimizer(
        keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9))
    )
    with pytest.raises(ValueError, match="rate cannot be set"):
        keras_net(scheduled).fit(X, Y, callbacks=[keras_adapter.HooksCallback([hl.scale_lr(0.5)])])
    callbacks = [
        keras_adapter.HooksCallback([hl.EMA()]),
        keras.callbacks.ModelCheckpoint("m.keras", save_best_only=True),
    ]
    with pytest.raises(ValueError, match="ModelCheckpoint would choose by the average"):
        keras_net("sgd").fit(X, Y, validation_split=0.5, callbacks=callbacks)
    callbacks = [skorch_adapter.HooksCallback([hl.EMA()]), skorch.callbacks.Checkpoint()]
    with pytest.raises(ValueError, match="Checkpoint would choose by the average"):
        skorch.NeuralNetRegressor(torch.nn.Linear(4, 1), callbacks=callbacks).fit(X, Y)


def test_a_grid_search_over_a_hooks_argument():
    hooks = [hl.GradNorm(), stopper := hl.EarlyStopping(min_delta=99)]
    callbacks = [("h", skorch_adapter.HooksCallback(hooks))]
    net = skorch.NeuralNetRegressor(torch.nn.Linear(4, 1), callbacks=callbacks, verbose=0)
    grid = {"callbacks__h__hooks_1_patience": [1, 3]}
    search = GridSearchCV(net, grid, cv=2, scoring=lambda net, *_: len(net.history)).fit(X, Y)
    assert (list(search.cv_results_["mean_test_score"]), stopper.patience) == ([2, 4], 10)
