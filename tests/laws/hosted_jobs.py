"""Generated jobs in the hosts. Each is checked through the host's own files, loaders and logs."""

import contextlib
import logging
import random
from pathlib import Path

import ignite.engine
import ignite.handlers
import keras
import lightning
import safetensors.torch
import skorch
import skorch.helper
import torch
import transformers
from kit import batches, mlp
from parts import DEVICE, HOOKS, WATCHING, Draw, on_device
from probes import Probed
from torch.nn.functional import cross_entropy

import hooklib as hl
from hooklib.adapters import keras as keras_adapter
from hooklib.adapters import lightning as lightning_adapter
from hooklib.adapters import skorch as skorch_adapter
from hooklib.adapters.ignite import attach_engine
from hooklib.adapters.transformers import HooksCallback, attach_trainer

EPOCHS, STEPS = 4, 3
TRAIN, (VAL,) = batches(STEPS), batches(1, seed=2)
# They need the step itself or a pure schedule, or draw on a stream that not every host saves.
LEFT_OUT = {"restart_schedule", "RestartScheduleOnPlateau", "ChangeSchedulerOnPlateauCallback", "GradientNoise"}
LEFT_OUT |= {"measure", "evaluating", "SaveBest", "KeepBest", "EarlyStopping", "stop", "EMA", "SWA", "ProgressBar"}
BY_NAME = {"freeze", "unfreeze"}  # of a layer, which a host's model may call otherwise
SAVING = {"save", "saving_hook"}
logging.getLogger("lightning.pytorch").setLevel(logging.CRITICAL)


class Broken(Exception):
    pass


def score(model):
    inputs, targets = on_device(VAL)
    with torch.no_grad():
        return cross_entropy(model.to(DEVICE).eval()(inputs), targets).item()


class HostedJob:
    """`run` trains, or resumes in the host's own way. `best` is what the host's own loader gives as the best."""

    lacks = frozenset()
    saves = True

    def __init__(self, seed, only_watching=False, with_hooks=True, broken_at=None):
        draw = Draw(seed)
        draw.choose_a_loop(["plain"])
        names = [name for name in draw.hook_names if name in WATCHING or not only_watching]
        names = draw.sample(sorted({*names} - LEFT_OUT - self.lacks), draw.randint(1, 4))
        self.model = mlp(norm=draw.random() < 0.5)
        self.optimizer = Probed(self.model.parameters(), lr=0.3)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda t: 0.9**t)
        average = draw.choice([[], [hl.EMA(0.7)], [hl.SWA(2, loader=TRAIN)]][: 2 + self.saves])
        keeper = [hl.SaveBest("val_loss", tag="top")] if self.saves else [] if only_watching else [hl.KeepBest()]
        cut = [] if only_watching else [hl.scale_lr(0.5) | hl.call_every(2)]
        self.hooks = [*(HOOKS[name](draw) for name in names), *average, *keeper, *cut]
        self.hooks.append(hl.measure(level=lambda event: event.step))
        self.hooks.append(self._break | hl.on(hl.OptimizerStepCompleted))
        self.hooks = self.hooks if with_hooks else None
        self.broken_at = broken_at
        self.logs = []  # what the host's loggers got
        random.seed(seed)

    def _break(self, event):
        if event.step == self.broken_at:
            raise Broken

    def weights(self):
        return {name: value.tolist() for name, value in self.model.state_dict().items()}

    def loaded(self, state):
        model = mlp(norm="1.weight" in self.model.state_dict())
        model.load_state_dict({name.removeprefix("net."): value for name, value in state.items()})
        return model


class InLightning(HostedJob):
    lacks = BY_NAME

    def run(self, folder, resume=False):
        job = self

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = job.model

            def forward(self, inputs):
                return self.net(inputs)

            def training_step(self, batch):
                return cross_entropy(self.net(batch[0]), batch[1])

            def validation_step(self, batch):
                self.log("val_loss", self.training_step(batch), batch_size=1)

            def configure_optimizers(self):
                return [job.optimizer], [{"scheduler": job.scheduler, "interval": "step"}]

        class Logger(lightning.pytorch.loggers.Logger):
            name = version = "own"

            def log_metrics(self, metrics, step):
                job.logs.append({name.replace("lr-Probed", "lr"): value for name, value in metrics.items()})

            def log_hyperparams(self, *args):
                pass

        self.callback = self.hooks and lightning_adapter.HooksCallback(self.hooks)
        callbacks = [self.callback, lightning.pytorch.callbacks.ModelCheckpoint(folder, "own")]
        callbacks.append(lightning.pytorch.callbacks.LearningRateMonitor("step"))
        self.trainer = lightning.Trainer(
            callbacks=list(filter(None, callbacks)),
            max_epochs=EPOCHS,
            logger=Logger(),
            log_every_n_steps=1,
            accelerator=DEVICE,
            devices=1,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loaders = (torch.utils.data.DataLoader(data, batch_size=None) for data in (TRAIN, [VAL]))
        self.trainer.fit(Module(), *loaders, ckpt_path=Path(folder, "own.ckpt") if resume else None)
        self.history = self.callback and self.callback.run.history

    def best(self):
        return self.loaded(torch.load(self.trainer.checkpoint_callback.best_model_path)["state_dict"])


class InTransformers(HostedJob):
    lacks = BY_NAME

    def run(self, folder, resume=False):
        class Model(torch.nn.Module):
            def __init__(self, net):
                super().__init__()
                self.net = net

            def forward(self, inputs, labels=None):
                outputs = self.net(inputs.view(-1, 4))
                return outputs if labels is None else {"loss": cross_entropy(outputs, labels[0])}

        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=1,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=2,
            logging_steps=1,
            max_grad_norm=0,
            report_to="none",
            use_cpu=DEVICE == "cpu",
            disable_tqdm=True,
        )
        train, val = ([{"inputs": x, "labels": y} for x, y in data] for data in (TRAIN, [VAL]))
        optimizers = self.optimizer, self.scheduler
        self.trainer = transformers.Trainer(Model(self.model), arguments, None, train, val, optimizers=optimizers)
        callback = self.hooks and self._add_the_hooks()
        with contextlib.redirect_stdout(None):
            self.trainer.train(resume_from_checkpoint=resume or None)
        self.history = callback and callback.run.history
        self.logs = [
            {name.replace("learning_rate", "lr"): entry[name] for name in entry}
            for entry in self.trainer.state.log_history
        ]

    def _add_the_hooks(self):
        return attach_trainer(self.hooks, self.trainer)

    def best(self):
        file = Path(self.trainer.state.best_model_checkpoint, "model.safetensors")
        return self.loaded(safetensors.torch.load_file(file))


class InTransformersByCallback(InTransformers):
    def _add_the_hooks(self):
        self.trainer.add_callback(callback := HooksCallback(self.hooks))
        return callback


class InTransformersWithRecover(InTransformers):
    """One batch is poisoned, unless the job only watches."""

    def __init__(self, seed, only_watching=False, **options):
        super().__init__(seed, only_watching, **options)
        if not only_watching:
            self.hooks.append(hl.Recover(every=1, snapshot_every=2))
            self.model.register_forward_hook(self._poison)

    def _poison(self, model, inputs, outputs):
        return outputs * torch.nan if model.training and self.trainer.state.global_step == 4 else outputs


class InIgnite(HostedJob):
    lacks = SAVING  # which call a handler of the user's own

    def run(self, folder, resume=False):
        events, handlers = ignite.engine.Events, ignite.handlers
        trainer = ignite.engine.create_supervised_trainer(self.model.to(DEVICE), self.optimizer, cross_entropy, DEVICE)
        evaluator = ignite.engine.Engine(lambda engine, _: engine.state.metrics.update(loss=score(self.model)))
        objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "trainer": trainer}
        disk = handlers.DiskSaver(folder, require_empty=False)
        own = handlers.Checkpoint(objects, disk, "own")
        self.keeper = handlers.Checkpoint(objects, disk, score_function=lambda _: -evaluator.state.metrics["loss"])
        trainer.add_event_handler(events.ITERATION_COMPLETED, lambda: self.scheduler.step())
        trainer.add_event_handler(events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        evaluator.add_event_handler(events.COMPLETED, self.keeper)
        given = {name: objects[name] for name in ("model", "optimizer", "scheduler")}
        run = self.hooks and attach_engine(self.hooks, trainer, evaluator, checkpoint=own, **given)
        trainer.add_event_handler(events.EPOCH_COMPLETED, own)
        trainer.add_event_handler(events.COMPLETED, lambda: self.logs.append(trainer.state.metrics))
        if resume:
            handlers.Checkpoint.load_objects(objects, next(Path(folder).glob("own*.pt")))
        trainer.run(TRAIN, max_epochs=EPOCHS)
        self.history = run and run.history

    def best(self):
        return self.loaded(torch.load(self.keeper.last_checkpoint)["model"])


class InSkorch(HostedJob):
    lacks = SAVING
    saves = False

    def run(self, folder):
        callback = self.hooks and skorch_adapter.HooksCallback(self.hooks)
        net = skorch.NeuralNet(
            self.model,
            torch.nn.CrossEntropyLoss,
            optimizer=Probed,
            lr=0.3,
            max_epochs=EPOCHS,
            batch_size=8,
            train_split=skorch.helper.predefined_split(skorch.dataset.Dataset(*VAL)),
            callbacks=list(filter(None, [skorch.callbacks.LRScheduler("ExponentialLR", gamma=0.9), callback])),
            device=DEVICE,
            verbose=0,
        )
        net.fit(*map(torch.cat, zip(*TRAIN, strict=True)))
        self.optimizer = net.optimizer_
        self.history = callback and callback.run.history
        self.logs = [{**row, "epoch_lr": row["event_lr"]} for row in net.history]

    def best(self):
        return self.model


class InKeras(HostedJob):
    lacks = SAVING | {"SkipNonFinite", "GradNorm", "snapshot", "rollback", "skip_step", "clip", "scale_lr", "vary"}
    lacks |= BY_NAME
    saves = False

    def run(self, folder, resume=False):
        keras.utils.set_random_seed(0)
        self.net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        self.net.compile(keras.optimizers.SGD(0.3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        callback = self.hooks and keras_adapter.HooksCallback(self.hooks)
        scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.3 * 0.9**epoch)
        callbacks = list(filter(None, [callback, scheduler, keras.callbacks.BackupAndRestore(folder)]))
        x, y = map(torch.cat, zip(*TRAIN, strict=True))
        log = self.net.fit(x, y, 8, EPOCHS, 0, callbacks, validation_data=VAL, shuffle=False).history
        self.history = callback and callback.run.history
        self.logs = [{"epoch_lr": lr} for lr in log["learning_rate"]] + [{"level": n} for n in log.get("level", ())]

    def weights(self):
        return [weight.tolist() for weight in self.net.get_weights()]

    def best(self):
        return self.net


HOSTS = [InLightning, InTransformers, InTransformersByCallback, InTransformersWithRecover, InIgnite, InSkorch, InKeras]
