import copy
import pickle
import threading
from pathlib import Path

import fsspec
import ignite.engine
import lightning.pytorch as lightning
import optuna
import pytest
import torch
import transformers
from hosts import HOSTS, Job, in_ignite, in_lightning, in_skorch, in_transformers, lightning_module
from kit import at_attempt, batches, recorder, scripted, trainer

import hooklib as hl
from hooklib.adapters.ignite import attach_engine
from hooklib.adapters.lightning import HooksCallback
from hooklib.adapters.optuna import OptunaPruning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error::hooklib.HooklibWarning")
VALUES = [4, 2, 3, 3, 1, 3]


def test_lightning_rows_hold_this_epochs_values_and_no_stale_ones():
    def build(job, package):
        class Late(type(lightning_module(job, package))):
            def on_train_epoch_end(self):
                self.log("late", float(self.current_epoch))

        return Late()

    history = in_lightning(Job([hl.KeepBest("late", mode="max")], VALUES, 3, every=4), build=build)
    assert [sorted(row.keys() - {"epoch", "step", "lr"}) for row in history] == [
        ["late", "train_loss"],
        ["late", "train_loss", "val_loss"],
        ["late", "train_loss"],
    ]
    assert (history["late"], history["train_loss"][0]) == ([0, 1, 2], -0.5)


@pytest.mark.parametrize("fused", [False, True])
def test_lightning_with_a_scaler(fused):
    job = Job([at_attempt(1, hl.TrainingDirective(gradient_clip_norm=0.5)), at_attempt(2, hl.skip_step())], VALUES, 1)
    job.model.float()
    job.optimizer = torch.optim.SGD(job.model.parameters(), lr=1.0, fused=fused)
    job.scheduler = torch.optim.lr_scheduler.ConstantLR(job.optimizer, 1.0)
    in_lightning(job, plugins=[lightning.plugins.MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu"))])
    assert job.model.w.item() == pytest.approx(-0.5, 1e-5)


def test_lightning_resumes_from_a_mid_epoch_checkpoint_without_counting_twice():
    def hooks():
        return [
            hl.EarlyStopping(patience=9),
            hl.save("mid") | hl.on(hl.MetricsReported) | hl.when(lambda e: e.step == 3),
        ]

    in_lightning(Job(hooks(), VALUES, 2, every=1))
    job = Job(hooks(), VALUES, 3, every=1, resume=True)
    (job.folder / "mid-epoch2-step3.ckpt").replace(job.folder / "own.ckpt")
    history = in_lightning(job)
    assert (history["val_loss"], history["epoch"]) == (VALUES, [1, 1, 2, 2, 3, 3])


def test_a_lightning_callback_pickles_and_hears_of_a_failure():
    assert repr(pickle.loads(pickle.dumps(HooksCallback([hl.KeepBest()]))).hooks.hooks) == "[KeepBest()]"
    hook, seen = recorder(hl.RunCompleted, read=lambda event: event.completion_reason)
    with pytest.raises(ZeroDivisionError):
        in_lightning(Job([hook, lambda: 1 / 0], VALUES, 2))
    assert seen == ["failed"]


def test_transformers_training_logs_never_count_for_a_validation_monitor():
    history = in_transformers(Job([hook := hl.EarlyStopping()], VALUES, 3), logging_strategy="steps", logging_steps=1)
    assert (hook.monitor.history, len(history["train_loss"])) == (VALUES[:3], 6)


def test_transformers_with_several_evaluation_sets():
    sets = {name: [{"inputs": torch.ones(1), "labels": 0}] for name in "ab"}
    history = in_transformers(Job([hl.EarlyStopping("eval_b_loss", patience=1)], VALUES, 6), eval_dataset=sets)
    assert history["val_a_loss"] == history["val_b_loss"] == VALUES[:3]


@pytest.mark.parametrize("prefix", ["train", "test"])
def test_transformers_evaluation_of_other_data_is_no_validation(prefix, monkeypatch):
    class AlsoOtherData(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            before = copy.copy(control)
            hosts[0].evaluate(hosts[0].train_dataset, metric_key_prefix=prefix)
            return before

    def train(self, **options):
        hosts.append(self)
        self.add_callback(AlsoOtherData())
        return original(self, **options)

    hosts, original = [], transformers.Trainer.train
    monkeypatch.setattr(transformers.Trainer, "train", train)
    history = in_transformers(Job([hook := hl.EarlyStopping()], VALUES, 3), logging_strategy="no")
    assert (hook.monitor.metric_name, hook.monitor.history) == ("val_loss", VALUES[:3])
    assert history.columns == ["epoch", "step", f"{prefix}_loss", "val_loss", "lr"]
    assert history[f"val_{prefix}_loss"] == VALUES[:3]  # as a program of 0.1.0 asks for it


def test_a_checkpoint_from_before_the_callback_was_added_draws_a_warning():
    in_transformers(Job([], VALUES, 1))
    state = torch.load(path := "run/checkpoint-2/optimizer.pt")
    del state["param_groups"][0]["hooklib"]
    torch.save(state, path)
    with pytest.warns(hl.HooklibWarning, match="start afresh"):
        assert in_transformers(Job([], VALUES, 2, resume=True))["step"] == [4]


def test_attaching_to_an_engine_again_replaces_the_run_and_a_failure_is_heard():
    engine = ignite.engine.Engine(lambda engine, batch: 1 / batch)
    hook, seen = recorder(hl.EpochCompleted, hl.RunCompleted, read=lambda e: getattr(e, "completion_reason", e.epoch))
    attach_engine([hook], engine), attach_engine([hook], engine)
    engine.run([1], max_epochs=1)
    attach_engine([hook], engine)
    with pytest.raises(ZeroDivisionError):
        engine.run([0], max_epochs=1)
    assert seen == [1, "normal_completion", "failed"]


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_an_optuna_study_prunes_trials_after_their_clean_up(n_jobs):
    cleaned, building = [], threading.Lock()

    def objective(trial):
        slope = trial.number % 2
        clean_up = (lambda: cleaned.append(trial.number)) | hl.on(hl.RunCompleted) | hl.priority(99)
        with building:
            fitted = trainer(scripted([1 + slope * n for n in range(4)]), OptunaPruning(trial, "val_loss"), clean_up)
        return fitted.fit(batches(), batches(1), max_epochs=4)["val_loss"][-1]

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=2.5))
    study.optimize(objective, n_trials=4, n_jobs=n_jobs)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"] * 2
    assert (study.trials[1].intermediate_values, sorted(cleaned)) == ({1: 1, 2: 2, 3: 3}, [0, 1, 2, 3])


@pytest.mark.download
@pytest.mark.parametrize("loop", ["ours", "theirs"])
def test_fine_tuning_distilgpt2(loop):
    name = "distilbert/distilgpt2"
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )

    def examples(text):
        return [{"input_ids": ids, "labels": ids} for ids in torch.tensor(tokenizer(text).input_ids[:32]).split(16)]

    train, val = (
        examples("Hooks decide, and the loop acts on what they have decided. " * 4),
        examples(torch.optim.Optimizer.__doc__),
    )
    hooks = [hl.ReduceLROnPlateau(patience=1, factor=0.5), hl.EarlyStopping(patience=2, restore_best=True)]
    if loop == "ours":
        fitted = hl.Trainer(model, torch.optim.AdamW(model.parameters(), lr=5e-4), hooks=hooks, device="cpu")
        loaders = [torch.utils.data.DataLoader(data, 1) for data in (train, val)]
        history = fitted.fit(*loaders, max_steps=40, validate_every=3, validate_unit="step")
        final = fitted.evaluate(loaders[1])["loss"]
    else:
        from hooklib.adapters.transformers import HooksCallback

        options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "no", "per_device_train_batch_size": 1}
        arguments = transformers.TrainingArguments(
            "run", report_to="none", max_steps=40, learning_rate=5e-4, use_cpu=True, **options
        )
        fitted = transformers.Trainer(
            model, arguments, train_dataset=train, eval_dataset=val, callbacks=[callback := HooksCallback(hooks)]
        )
        fitted.train()
        history, final = callback.run.history, fitted.evaluate()["eval_loss"]
    assert {decision.hook for decision in history.decisions} == {"ReduceLROnPlateau", "EarlyStopping"}
    assert (history["step"][-1] < 40, final) == (True, pytest.approx(min(history["val_loss"]), rel=1e-4))


def test_replay_of_the_logs_that_lightning_and_transformers_write():
    def hooks():
        return [hl.ReduceLROnPlateau(patience=1), hl.EarlyStopping(patience=2)]

    logger = lightning.loggers.CSVLogger("logs")
    live = in_lightning(Job(hooks(), VALUES, 6), logger=logger, log_every_n_steps=1)
    in_transformers(Job([], VALUES, 6, "theirs"), logging_strategy="steps", logging_steps=1)
    for log in (f"{logger.log_dir}/metrics.csv", "theirs/checkpoint-12/trainer_state.json"):
        replayed = hl.replay(hooks(), log)
        assert replayed["val_loss"] == live["val_loss"] == VALUES[:4]
        assert [(d.epoch, d.hook) for d in replayed.decisions] == [(d.epoch, d.hook) for d in live.decisions]


def test_lightnings_keep_last_holds_across_a_resume():
    for epochs in (4, 6):
        in_lightning(Job([hl.save("each")], VALUES, epochs, resume=epochs == 6))
    assert sorted(path.name[:11] for path in Path("run").glob("each*")) == [f"each-epoch{n}" for n in (4, 5, 6)]


def test_lightning_saves_to_a_url():
    job = Job([hl.save("each")], VALUES, 5)
    job.folder = "memory://bucket/run"
    in_lightning(job)
    names = sorted(Path(path).name[:11] for path in fsspec.filesystem("memory").glob("/bucket/run/each*"))
    assert (names, list(Path().rglob("*.ckpt"))) == ([f"each-epoch{n}" for n in (3, 4, 5)], [])


def test_ignites_mean_of_bf16_losses():
    engine = ignite.engine.Engine(lambda engine, batch: torch.ones((), dtype=torch.bfloat16))
    run = attach_engine([], engine)
    engine.run(range(2000))
    assert run.history["train_loss"] == [1]


@pytest.mark.parametrize("host", HOSTS)
def test_measures_work_in_every_host_and_across_its_resume(host):
    def job(epochs, resume):
        score = hl.measure(val_score=lambda event: event.epoch if "val_loss" in event.row else None)
        decay = hl.vary("dampening", hl.Exponential(0.5), unit="step", base=1.0)
        hooks = [hl.EarlyStopping("val_score", patience=1, mode="max"), score, hl.GradNorm(), hl.Throughput(), decay]
        return Job(hooks, VALUES, epochs, resume=resume)

    host(job(2, resume=False))
    history = host(job(3, resume=True))
    assert (history["val_score"], history.stop_reason) == ([1, 2, 3], None)
    assert (history["grad_norm"], history["dampening"]) == ([1] * 3, [0.5, 0.125, 0.03125])
    assert min(history["steps_per_second"]) > 0


def test_grad_norm_is_refused_where_the_host_clips_first_and_has_none_of_its_own():
    with pytest.raises(ValueError, match="Lightning clips first"):
        in_lightning(Job([hl.GradNorm()], VALUES, 1), gradient_clip_val=0.5)
    assert in_transformers(Job([hl.GradNorm()], VALUES, 1), max_grad_norm=0.5)["grad_norm"] == [1]


def test_optuna_is_told_the_filtered_value():
    study = optuna.create_study()
    hook = OptunaPruning(study.ask(), "loss", filter_fn=hl.trailing_mean(2))
    with hl.attach([hook]) as run:
        for loss in (4, 2):
            run.report(loss=loss)
    assert study.trials[0].intermediate_values == {1: 4, 2: 3}


@pytest.mark.parametrize("host", [host for host in HOSTS if host.__name__ != "in_accelerate"])
def test_the_best_checkpoints_are_kept_in_every_loop_that_saves(host):
    def job(epochs, resume):
        return Job([hl.SaveBest(k=2), hl.EMA(0.0)], [4, 2, 3, 5, 1, 6], epochs, resume=resume)

    host(job(3, resume=False))
    host(resumed := job(6, resume=True))
    kept = resumed.hooks[0].kept
    assert [value for value, _ in kept] == [1, 2]
    assert sorted(Path("run").absolute().glob("best*")) == sorted(path for _, path in kept)
    weights = [*hl.load_weights("run", tag="best").values(), *hl.load_weights(kept[1][1]).values()]
    assert [weight.item() for weight in weights] == pytest.approx([-sum(0.9**t for t in range(n)) for n in (10, 4)])


@pytest.mark.parametrize(("options", "steps"), [({"save_strategy": "no"}, [4, 10]), ({"save_total_limit": 1}, [12])])
def test_in_transformers_no_folder_but_the_best_and_its_own_is_left(options, steps):
    in_transformers(Job([hl.SaveBest(k=2)], [4, 2, 3, 5, 1, 6], 6), **options)
    assert (
        sorted(int(path.parent.name.partition("-")[2]) for path in Path("run").glob("checkpoint*/optimizer.pt"))
        == steps
    )


@pytest.mark.parametrize("host", [*HOSTS, in_skorch])
def test_a_rollback_goes_back_to_the_best_in_every_host(host):
    back = hl.merge(hl.rollback("best"), hl.scale_lr(0.5)) | hl.when(hl.plateau(patience=2))
    host(job := Job([hl.snapshot("best") | hl.when(hl.improved()), back], [4, 2, 3, 3, 1], 5))
    assert job.model.w.item() == pytest.approx(-sum(0.9**t for t in range(4)) - 0.5 * (0.9**8 + 0.9**9))


@pytest.mark.parametrize("host", [in_lightning, in_ignite])
def test_recover_in_the_hosts_that_send_losses(host):
    job = Job([hl.Recover()], VALUES, 2)
    job.data[1] = job.data[1] * torch.nan
    history = host(job)
    assert (job.model.w.item(), history.decisions[-1].reason) == (0, "roll back to step 0: the loss is nan")
