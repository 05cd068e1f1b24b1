"""One job in every loop: a weight whose gradient is 1, under SGD at rate 1 that a torch scheduler decays by step.

Each function trains for `epochs`, takes its validation losses from `values`, leaves a checkpoint in `folder`
in the host's ordinary way, and with `resume` goes on from it. It returns the history and the weight.
"""

import importlib
import logging
from pathlib import Path

import accelerate
import ignite.engine
import ignite.handlers
import keras
import numpy as np
import skorch
import skorch.helper
import torch
import transformers
from kit import Slope, sgd
from torch.utils.data import DataLoader

import hooklib as hl
from hooklib.adapters import keras as keras_adapter
from hooklib.adapters import lightning as lightning_adapter
from hooklib.adapters import skorch as skorch_adapter
from hooklib.adapters import transformers as transformers_adapter
from hooklib.adapters.ignite import attach_engine

STEPS = 2  # in an epoch
for name in ("lightning.pytorch", "pytorch_lightning", "ignite"):
    logging.getLogger(name).setLevel(logging.CRITICAL)


class Job:
    clip_norm = None  # the Trainer's own

    def __init__(self, hooks, values, epochs, folder="run", resume=False, accumulate=1, every=STEPS):
        self.hooks, self.values, self.epochs, self.resume, self.accumulate = hooks, values, epochs, resume, accumulate
        self.folder, self.every, self.model = Path(folder).absolute(), every, Slope()
        self.optimizer = sgd(self.model, 1.0)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda t: 0.9**t)
        self.data = [torch.ones(1, dtype=torch.float64)] * (STEPS * accumulate)

    def val_loss(self, steps):
        return float(self.values[max(steps - 1, 0) // self.every])

    def attached(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}


def in_trainer(job):
    def step_fn(model, batch):
        return model(batch) if model.training else torch.tensor(job.val_loss(job.scheduler.last_epoch))

    options = {"accumulate": job.accumulate, "checkpoint_dir": job.folder, "progress": False, "device": "cpu"}
    options["clip_norm"] = job.clip_norm
    trainer = hl.Trainer(**job.attached(), step_fn=step_fn, hooks=job.hooks, schedule_unit="step", **options)
    cadence = {"validate_every": job.every, "validate_unit": "step"}
    return trainer.fit(job.data, job.data[:1], max_epochs=job.epochs, resume=job.resume, **cadence)


def hand_written(job, run, backward, model, optimizer, scheduler):
    for _ in run.epochs(job.epochs):
        for index, batch in enumerate(job.data, start=1):
            backward(model(batch) / job.accumulate)
            if index % job.accumulate == 0:
                optimizer.step(), optimizer.zero_grad(), scheduler.step()
                if job.scheduler.last_epoch % job.every == 0:
                    with run.validating():
                        value = job.val_loss(job.scheduler.last_epoch)
                    run.report(val_loss=value)
                if run.stopped:
                    break
    return run.history


def in_own_loop(job):
    run = hl.attach(job.hooks, **job.attached(), checkpoint_dir=job.folder, resume=job.resume)
    return hand_written(job, run, torch.Tensor.backward, **job.attached())


def in_own_loop_with_the_verbs(job):
    run = hl.attach(job.hooks, **job.attached())
    for _ in run.epochs(job.epochs):
        for batch in run.batches(job.data):
            job.optimizer.zero_grad()
            run.loss(job.model(batch)).backward()
            job.optimizer.step()
            job.scheduler.step()
    return run.history


def in_own_loop_that_emits(job):
    """It sends the events of a step itself, and obeys the directives that it is handed."""
    emits = [hl.BatchPrepared, hl.ForwardCompleted, hl.LossComputed, hl.BackwardCompleted, hl.BatchCompleted]
    run = hl.attach(job.hooks, **job.attached(), emits=emits)
    for _ in run.epochs(job.epochs):
        losses = []
        for batch in job.data:
            directive = hl.merge(run.emit(hl.BatchPrepared, inputs=batch)[1])
            if directive.skip_batch:
                continue
            outputs = run.emit(hl.ForwardCompleted, outputs=job.model(batch))[0].outputs
            losses.append(run.emit(hl.LossComputed, loss=outputs)[0].loss)
            if directive.defer_step:
                continue
            torch.stack(losses).mean().backward()
            run.emit(hl.BackwardCompleted)
            job.optimizer.step(), job.optimizer.zero_grad(), job.scheduler.step(), losses.clear()
            run.emit(hl.BatchCompleted)
            if directive.end_epoch:
                break
    return run.history


def in_accelerate(job):
    accelerator = accelerate.Accelerator(cpu=True)
    wrapped = dict(zip(job.attached(), accelerator.prepare(*job.attached().values()), strict=True))
    accelerator.register_for_checkpointing(
        run := hl.attach(job.hooks, **wrapped, checkpoint_dir=job.folder / str(job.resume))
    )
    if job.resume:
        accelerator.load_state(job.folder / "state")
    history = hand_written(job, run, accelerator.backward, **wrapped)
    accelerator.save_state(job.folder / "state")
    return history


def lightning_module(job, package):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = job.model

        def training_step(self, batch):
            self.log("loss", loss := self.slope(batch), on_step=False, on_epoch=True, batch_size=1)
            return loss

        def validation_step(self, batch):
            self.log(
                "val_loss", -99.0 if self.trainer.sanity_checking else job.val_loss(self.global_step), batch_size=1
            )

        def configure_optimizers(self):
            return [job.optimizer], [{"scheduler": job.scheduler, "interval": "step"}]

    return Module()


def in_lightning(job, name="lightning.pytorch", build=lightning_module, **options):
    package, callback = importlib.import_module(name), lightning_adapter.HooksCallback(job.hooks)
    every = (
        {"val_check_interval": job.every * job.accumulate}
        if job.every < STEPS
        else {"check_val_every_n_epoch": job.every // STEPS}
    )
    trainer = package.Trainer(
        callbacks=[callback, package.callbacks.ModelCheckpoint(job.folder, "own")],
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        **(
            {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            | every
            | options
        ),
    )
    loaders = DataLoader(job.data), DataLoader(job.data[:1])
    trainer.fit(build(job, package), *loaders, ckpt_path=job.folder / "own.ckpt" if job.resume else None)
    return callback.run.history


def in_pytorch_lightning(job):
    return in_lightning(job, "pytorch_lightning")


def in_transformers(job, eval_dataset=None, **options):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slope = job.model

        def forward(self, inputs, labels):
            return {
                "loss": self.slope(inputs) if self.training else torch.tensor(job.val_loss(job.scheduler.last_epoch))
            }

    cadence = {"eval_strategy": "epoch"} if job.every == STEPS else {"eval_strategy": "steps", "eval_steps": job.every}
    defaults = {"save_strategy": "epoch", "logging_strategy": "epoch", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(
        str(job.folder),
        report_to="none",
        num_train_epochs=job.epochs,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=job.accumulate,
        use_cpu=True,
        disable_tqdm=True,
        **(defaults | cadence | options),
    )
    data, callback = (
        [{"inputs": batch, "labels": 0} for batch in job.data],
        transformers_adapter.HooksCallback(job.hooks),
    )
    optimizers = job.optimizer, job.scheduler
    trainer = transformers.Trainer(
        Model(),
        arguments,
        train_dataset=data,
        eval_dataset=eval_dataset or data[:1],
        callbacks=[callback],
        optimizers=optimizers,
    )
    trainer.train(resume_from_checkpoint=job.resume or None)
    return callback.run.history


def in_ignite(job):
    def train_step(engine, batch):
        (loss := job.model(batch)).div(job.accumulate).backward()
        if engine.state.iteration % job.accumulate == 0:
            job.optimizer.step(), job.optimizer.zero_grad(), job.scheduler.step()
        return loss

    events, trainer = ignite.engine.Events, ignite.engine.Engine(train_step)
    evaluator = ignite.engine.Engine(
        lambda engine, _: engine.state.metrics.update(loss=job.val_loss(job.scheduler.last_epoch))
    )
    objects = job.attached() | {"trainer": trainer}
    saver = ignite.handlers.DiskSaver(job.folder, require_empty=False)
    saves = ignite.handlers.Checkpoint(
        objects, saver, "asked", global_step_transform=lambda *_: trainer.state.iteration
    )
    run = attach_engine(job.hooks, trainer, evaluator, **job.attached(), checkpoint=saves)
    when = (
        events.EPOCH_COMPLETED if job.every == STEPS else events.ITERATION_COMPLETED(every=job.every * job.accumulate)
    )
    trainer.add_event_handler(when, lambda: evaluator.run([0]))
    trainer.add_event_handler(events.EPOCH_COMPLETED, ignite.handlers.Checkpoint(objects, saver))
    if job.resume:
        ignite.handlers.Checkpoint.load_objects(objects, next(job.folder.glob("checkpoint*.pt")))
    trainer.run(job.data, max_epochs=job.epochs)
    return run.history


class KerasSlope(keras.Model):
    """Its weight is the job's, so that a test can look there."""

    def __init__(self, job):
        super().__init__()
        vars(self)["job"] = job
        self.w = self.add_weight(shape=(), initializer="zeros", dtype="float64")
        self.w.value.data = job.model.w.data

    def call(self, inputs):
        return inputs

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.w.value * 1 if training else torch.tensor(self.job.val_loss(int(self.optimizer.iterations)))


def in_keras(job):
    """Its own scheduler callback goes by epochs, so here one sets the rate before each batch."""

    def decay(batch, logs):
        steps = job.scheduler.last_epoch = int(model.optimizer.iterations)
        if steps:
            model.optimizer.learning_rate = 0.9**steps if steps > 1 else 0.9 * model.optimizer.learning_rate

    model = KerasSlope(job)
    model.compile(keras.optimizers.SGD(1.0), loss="mse")
    callback = keras_adapter.HooksCallback(job.hooks, writes_lr=True)
    done = 0
    if job.resume:
        saved = torch.load(job.folder / "keras.pt")
        model.w.assign(saved["w"]), model.optimizer.iterations.assign(saved["steps"])
        callback.load_state_dict(saved["hooks"])
        done = saved["steps"] // STEPS
    data = np.ones((STEPS, 1)), np.ones((STEPS, 1))
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=decay), callback]
    options = {"validation_data": data, "validation_freq": job.every // STEPS, "callbacks": callbacks, "verbose": 0}
    model.fit(*data, batch_size=1, epochs=job.epochs, initial_epoch=done, **options)
    job.folder.mkdir(exist_ok=True)
    saved = {"w": job.model.w.item(), "steps": int(model.optimizer.iterations), "hooks": callback.state_dict()}
    torch.save(saved, job.folder / "keras.pt")
    return callback.run.history


class SkorchSlope(skorch.NeuralNet):
    job = None

    def get_loss(self, y_pred, y_true, X=None, training=False):
        return y_pred if training else torch.tensor(self.job.val_loss(len(self.history) * STEPS))


def decay_by_step(t):
    return 0.9**t


def in_skorch(job):
    SkorchSlope.job = job
    scheduler = skorch.callbacks.LRScheduler("LambdaLR", lr_lambda=decay_by_step, step_every="batch")
    callback = skorch_adapter.HooksCallback(job.hooks)
    data = skorch.dataset.Dataset(np.ones(STEPS), np.ones(STEPS))
    options = {"batch_size": 1, "lr": 1.0, "verbose": 0, "train_split": skorch.helper.predefined_split(data)}
    net = SkorchSlope(job.model, torch.nn.MSELoss, callbacks=[scheduler, callback], max_epochs=job.epochs, **options)
    net.fit(data)
    return callback.run.history


HOSTS = [in_trainer, in_own_loop, in_accelerate, in_lightning, in_pytorch_lightning, in_transformers, in_ignite]
BY_EPOCHS = [in_keras, in_skorch]  # which validate at an epoch's end only, and leave saving to callbacks of their own
