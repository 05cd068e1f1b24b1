"""A small transformer under AMP: in hooklib's loop, in the usual hand-written one, and in Lightning if it is there.

It downloads nothing. `--device cpu` only checks that the script runs.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from paired import ratios, show
from torch import Tensor, nn

import hooklib as hl

VOCABULARY, WIDTH, LENGTH = 4096, 256, 128
Batches = list[tuple[Tensor, Tensor]]


def fresh(device: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(4))
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def loss_fn(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def by_hand(device: str, data: Batches) -> Callable[[], object]:
    model, optimizer = fresh(device)

    def one_epoch() -> float:
        total = 0.0
        for batch in data:
            inputs, targets = (tensor.to(device, non_blocking=True) for tensor in batch)
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = loss_fn(model(inputs), targets)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            total += loss.item()
        return total

    return one_epoch


def in_trainer(device: str, data: Batches) -> Callable[[], object]:
    trainer = hl.Trainer(*fresh(device), loss_fn, device=device, precision="bf16", clip_norm=1.0, progress=False)
    epochs = itertools.count(1)
    return lambda: trainer.fit(data, max_epochs=next(epochs))


def in_lightning(device: str, data: Batches) -> Callable[[], object]:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.adam = fresh(device)

        def training_step(self, batch: Any) -> Tensor:
            self.log("loss", loss := loss_fn(self.model(batch[0]), batch[1]), on_step=False, on_epoch=True)
            return loss

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return self.adam

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator=device, devices=1, precision="bf16-mixed", max_epochs=0, **quiet)
    module, loader = Module(), torch.utils.data.DataLoader(data, batch_size=None)

    def one_more() -> None:
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, loader)

    return one_more


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    warnings.simplefilter("ignore")
    steps, size, rounds = (200, 32, 9) if device == "cuda" else (2, 1, 1)
    tokens = torch.randint(VOCABULARY, (steps, 2, size, LENGTH))
    data = [(inputs, targets) for inputs, targets in (tokens.pin_memory() if device == "cuda" else tokens)]
    rivals = {"hand-written loop with loss.item()": by_hand, "hooklib Trainer": in_trainer}
    rivals |= {"Lightning": in_lightning} if importlib.util.find_spec("lightning") else {}

    def clock() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    results = ratios({name: build(device, data) for name, build in rivals.items()}, rounds, clock)
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    show(f"Wall time on {name}, torch {torch.__version__}, bf16", results, steps, "step")


if __name__ == "__main__":
    main()
