"""Run these with `make gpu`. They need only torch and pytest, and download nothing."""

import pytest
import torch
from kit import accuracy, batches, loader, mlp, same_weights, sgd, trainer
from torch.nn.functional import cross_entropy

import hooklib as hl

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
