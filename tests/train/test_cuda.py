"""Run these with `make gpu`. They need only torch and pytest, and download nothing."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch
from kit import Recurrent, accuracy, batches, loader, mlp, same_weights, sgd, trainer
from torch.nn.functional import cross_entropy

import hooklib as hl
from hooklib.adapters import Bridge, Host

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", None), ("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_it_equals_the_hand_written_loop(precision, dtype, pinned):
    optimizer, scaler = sgd(reference := mlp().cuda()), torch.GradScaler("cuda", enabled=precision == "fp16")
    for inputs, targets in loader(256):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = cross_entropy(reference(inputs.cuda()), targets.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    (fitted := trainer(device="auto", precision=precision)).fit(loader(256, pin_memory=pinned), max_epochs=1)
    same_weights(fitted.model, reference, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_resume_in_mid_epoch(precision):
    def fit(folder, steps, seed=0):
        model = mlp(dropout=0.3, seed=seed)
        options = {"optimizer": torch.optim.AdamW(model.parameters()), "precision": precision, "checkpoint_dir": folder}
        fitted = trainer(hl.EMA(0.9), hl.Mixup(), model=model, device="cuda", accumulate=2, **options)
        fitted.fit(loader(64, shuffle=True, pin_memory=True), max_steps=steps, resume=True)
        return hl.load_weights(folder, averaged=True)

    fit("run", 6)
    same_weights(fit("run", 11, seed=1), fit("unbroken", 11), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_steps_never_wait_for_the_gpu(precision):
    def watch(event):
        torch.cuda.set_sync_debug_mode("error" if 2 <= event.identity.batch < 600 else "default")

    hooks = watch | hl.on(hl.BatchCompleted), hl.EMA(), hl.SAM(), hl.EarlyStopping()
    fitted = trainer(*hooks, device="cuda", precision=precision, clip_norm=1, metrics=[accuracy], accumulate=2)
    try:
        assert fitted.fit(loader(1200, 2, pin_memory=True), batches(), max_epochs=1)["step"] == [300]
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_best_weights_wait_on_the_host():
    fitted = trainer(hook := hl.KeepBest(), device="cuda")
    history = fitted.fit(batches(), batches(), max_epochs=2)
    assert all(tensor.is_cpu for tensor in hook.state_dict()["weights"].values())
    assert fitted.evaluate(batches())["loss"] == pytest.approx(min(history["val_loss"]))


def test_kept_losses_pin_no_memory():
    def watch(event):
        held.append(torch.cuda.memory_allocated())

    held = []
    inputs = torch.randn(16, 3, 64, 64)
    options = {"model": torch.nn.Conv2d(3, 3, 1), "loss_fn": torch.nn.functional.mse_loss, "device": "cuda"}
    trainer(watch | hl.on(hl.BatchCompleted), **options).fit([(inputs, inputs)] * 200, max_epochs=1)
    assert held[-1] - held[5] < 2 * inputs.nbytes


@pytest.mark.parametrize("hooks", [list, lambda: [hl.SAM()]], ids=["plain", "SAM"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_cuda_graphs_give_what_eager_mode_does(accumulate, hooks):
    def fit(model):
        fitted = trainer(*hooks(), model=model, device="cuda", accumulate=accumulate, metrics=[accuracy])
        return fitted.fit(batches(12), batches(), max_epochs=2).rows

    torch.compiler.reset()
    expected = [pytest.approx(row, rel=1e-3) for row in fit(mlp())]
    assert fit(torch.compile(mlp(), mode="reduce-overhead")) == expected


def test_ema_over_a_bf16_body_and_an_fp32_head():
    def fit(*hooks):
        model = mlp()
        model[0].bfloat16()
        trainer(*hooks, model=model, device="cuda", precision="bf16").fit(batches(), batches(), max_epochs=2)
        return model

    same_weights(fit(hl.EMA(0.5)), fit())


def test_the_random_stream_of_a_model_that_is_moved_after_attach_is_saved():
    run = hl.attach([], model=(model := mlp()))
    model.cuda()
    state = run.state_dict()
    expected = torch.rand(3, device="cuda")
    run.load_state_dict(state)
    assert torch.equal(torch.rand(3, device="cuda"), expected)


@pytest.fixture
def only_nccl(tmp_path):
    torch.distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("only_nccl")
@pytest.mark.parametrize("offload", [False, True])
def test_fully_shard_accumulates_clips_and_saves(offload):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    def fit(model, folder):
        trainer(model=model, device="cuda", accumulate=2, clip_norm=0.1, checkpoint_dir=folder).fit(
            batches(), max_epochs=2
        )
        return hl.load_weights(folder)

    sharded = fully_shard(mlp(), offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy())
    same_weights(fit(sharded, "sharded"), fit(mlp(), "plain"), rtol=1e-4, atol=1e-5)


def test_a_sharded_checkpoint_opens_beside_a_process_group(only_nccl):
    assert hl.load_weights(Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.dcp")


def test_throughput_counts_the_gpus_time_and_peak_memory_its_bytes():
    def slow(event):
        torch.cuda._sleep(10**8)
        torch.empty(2**26, dtype=torch.uint8, device="cuda")

    hooks = slow | hl.on(hl.BatchPrepared) | hl.until(epoch=2), hl.Throughput(), hl.PeakMemory()
    history = trainer(*hooks, device="cuda").fit(batches(), batches(), max_epochs=3)
    assert history["steps_per_second"][1] < 50
    assert history["peak_memory_mb"][1] > history["peak_memory_mb"][2] + 60


@pytest.mark.parametrize("fused", [False, True])
def test_attach_under_a_scaler_equals_the_bare_loop(fused):
    def train(hooks):
        model, scaler = mlp().cuda(), torch.GradScaler("cuda", init_scale=2.0**24)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        run = hooks and hl.attach(hooks, model=model, optimizer=optimizer, scaler=scaler)
        for inputs, targets in batches(20):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = cross_entropy(model(inputs.cuda()), targets.cuda())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert not run or 0 < run.step < 20
        return model

    same_weights(train([hl.GradNorm(), hl.EMA()]), train(None), rtol=1e-5, atol=1e-6)


def test_a_host_that_maps_its_checkpoint_to_the_gpu_leaves_the_best_weights_on_the_host():
    def bridge(hook):
        return Bridge([hook], Host("a host"), model=mlp().cuda())

    (first := bridge(hl.KeepBest())).begin()
    first.start_epoch(1)
    first.hold({"loss": 1.0})
    first.end_epoch()
    torch.save(first.state_dict(), "state.pt")
    bridge(hook := hl.KeepBest()).resume(torch.load("state.pt", map_location="cuda"), step=0)
    assert all(tensor.is_cpu for tensor in hook.state_dict()["weights"].values())


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
def test_lightning_ends_with_the_best_weights():
    import lightning

    from hooklib.adapters.lightning import HooksCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()
            self.seen = []

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def on_train_epoch_end(self):
            self.seen.append(copy.deepcopy(self.net).cpu())
            self.log("val_loss", abs(self.current_epoch - 1.0))

        def configure_optimizers(self):
            return sgd(self)

    options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed", "logger": False, "max_epochs": 3}
    lightning.Trainer(callbacks=[HooksCallback([hl.KeepBest()])], **options).fit(module := Module(), loader())
    same_weights(module.net.cpu(), module.seen[1])


@pytest.mark.usefixtures("only_nccl")
def test_ddp_over_nccl_unfreezes_and_saves():
    def fit(model, folder):
        hooks = hl.freeze("0"), hl.unfreeze("0") | hl.after(epoch=1)
        trainer(*hooks, model=model, device="cuda", checkpoint_dir=folder).fit(batches(), max_epochs=2)
        return hl.load_weights(folder)

    same_weights(
        fit(torch.nn.parallel.DistributedDataParallel(mlp().cuda()), "ddp"), fit(mlp(), "plain"), atol=1e-6, rtol=0
    )


def test_a_background_save_pins_no_more_than_it_holds():
    from hooklib.backend.checkpoints.files import HostBuffers

    weights = torch.rand(2**20 + 1, device="cuda")
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    copied = HostBuffers().copy(weights)
    assert copied.is_pinned()
    assert copied.equal(weights.cpu())
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_random_streams_of_all_gpus_are_saved():
    run = hl.attach([], model=mlp().cuda())
    state = run.state_dict()
    expected = torch.rand(3, device="cuda:1")
    run.load_state_dict(state)
    assert torch.equal(torch.rand(3, device="cuda:1"), expected)


def test_a_background_save_holds_its_own_step_although_the_gpu_runs_behind():
    def fit(folder, steps, *hooks):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 2048), torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 3))
        options = {"checkpoint_dir": folder, "save_in_background": bool(hooks), "keep_last": None}
        trainer(*hooks, model=model, optimizer=sgd(model, 1e-3), device="cuda", **options).fit(
            batches(6), max_steps=steps
        )

    slow = (lambda: torch.cuda._sleep(10**8)) | hl.on(hl.BatchPrepared)
    fit("run", 6, slow, hl.save("each") | hl.call_every(1, unit="step"))
    for steps, file in enumerate(sorted(Path("run").glob("each-*"))[:3], start=1):
        fit(f"until {steps}", steps)
        same_weights(hl.load_weights(file), hl.load_weights(f"until {steps}"))
    assert steps == 3


def test_steps_of_run_batches_never_wait_for_the_gpu():
    optimizer = torch.optim.AdamW((model := mlp().cuda()).parameters())
    hooks = [hl.EMA(), hl.GradientNoise(0.01), hl.GradNorm(), hl.EarlyStopping("train_loss")]
    run = hl.attach(
        hooks, model=model, optimizer=optimizer, scheduler=hl.Cosine(300), schedule_unit="step", clip_norm=1
    )
    data = [(inputs.cuda(), targets.cuda()) for inputs, targets in batches(300)]
    try:
        for _ in run.epochs(1):
            for inputs, targets in run.batches(data):
                torch.cuda.set_sync_debug_mode("error" if 2 <= run.batch < 299 else "default")
                optimizer.zero_grad()
                run.loss(cross_entropy(model(inputs), targets)).backward()
                optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.history["step"] == [300]


def test_a_cut_reaches_a_rate_that_is_a_tensor_on_the_gpu():
    def fit(model, **options):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        fitted = trainer(hl.scale_lr(0.5), model=model, optimizer=optimizer, scheduler=scheduler, device="cuda")
        assert fitted.fit(batches(), max_epochs=3)["lr"] == pytest.approx([0.01, 0.0045, 0.002025])
        return model

    on_the_gpu = fit(mlp().cuda(), lr=torch.tensor(0.01, device="cuda"), capturable=True)
    same_weights(on_the_gpu, fit(mlp(), lr=0.01), rtol=1e-2, atol=1e-4)


def recurrent():
    model = mlp(norm=True)
    model[3] = Recurrent()
    return model


def test_watching_leaves_the_dropout_of_recurrent_layers_alone():
    def sample(event):
        torch.manual_seed(event.step)
        event.model.train()(torch.rand(2, 4, device="cuda"))

    optimizer = sgd(reference := recurrent().cuda())
    for inputs, targets in batches() * 3:
        optimizer.zero_grad()
        cross_entropy(reference(inputs.cuda()), targets.cuda()).backward()
        optimizer.step()
    hooks = hl.SWA(1), sample | hl.evaluating(), hl.saving_hook
    fitted = trainer(*hooks, model=recurrent(), device="cuda", precision="fp32", checkpoint_dir="run")
    fitted.find_lr(batches())
    fitted.fit(batches(), batches(), max_epochs=3)
    same_weights(dict(fitted.model.named_parameters()), dict(reference.named_parameters()))


@pytest.mark.parametrize("has_cudnn", [True, False])
def test_the_dropout_of_recurrent_layers_resumes_exactly(has_cudnn):
    def fit(folder, steps):
        fitted = trainer(model=recurrent(), device="cuda", checkpoint_dir=folder)
        with torch.backends.cudnn.flags(enabled=has_cudnn):
            fitted.fit(batches(), max_steps=steps, resume=True)
        return fitted.model

    fit("run", 6)
    same_weights(fit("run", 11), fit("unbroken", 11))


@pytest.mark.parametrize("device", ["cuda", torch.device("cuda"), torch.device("cuda", 0)])
def test_the_gpus_stream_is_put_back_however_it_is_named(device):
    with hl.tensors.preserved_randomness(device):
        expected = torch.rand(3, device="cuda")
    assert torch.equal(torch.rand(3, device="cuda"), expected)


def test_dropout_under_cuda_graphs_resumes_exactly():
    def fit(folder, steps):
        torch.compiler.reset()
        model = torch.compile(mlp(dropout=0.3), mode="reduce-overhead")
        trainer(hl.EMA(), model=model, device="cuda", checkpoint_dir=folder).fit(
            batches(), batches(), max_steps=steps, resume=True
        )
        return hl.load_weights(folder)

    fit("run", 6)
    same_weights(fit("run", 14), fit("unbroken", 14))
