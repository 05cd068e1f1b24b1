"""A loop in the shape of nanoGPT's, as it is and with hooks. It runs on one rank or on several."""

import math
import os

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import hooklib as hl

TEXT = torch.tensor([byte % 32 for byte in b"to be, or not to be, that is the question. " * 9])
STEPS = 24
RANK = int(os.environ.get("RANK", "0"))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, 32)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1] - 1)
        logits = self.head(self.block(self.embedding(tokens[:, :-1]), mask))
        return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def set_up():
    torch.manual_seed(0)
    bare = GPT()
    torch.manual_seed(RANK)
    matrices = [one for one in bare.block.parameters() if one.ndim == 2]
    others = [one for one in bare.parameters() if not any(one is matrix for matrix in matrices)]
    model = nn.parallel.DistributedDataParallel(bare) if torch.distributed.is_initialized() else bare
    return model, bare, [torch.optim.Muon(matrices), torch.optim.AdamW(others)], torch.Generator().manual_seed(RANK)


def sample(rng):
    return TEXT[torch.randint(len(TEXT) - 9, (4, 1), generator=rng) + torch.arange(9)]


@torch.no_grad()
def estimate(model, rng):
    loss = model.eval()(sample(rng))
    model.train()
    return loss


def update(model, optimizers, tokens, step):
    model(tokens).backward()
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(step / STEPS * math.pi))
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def unchanged():
    model, bare, optimizers, rng = set_up()
    for step in range(1, STEPS + 1):
        tokens = sample(rng)
        if step % 5 == 1:
            values = {"val_loss": estimate(bare, rng)} if RANK == 0 else {}
            print(values)
        update(model, optimizers, tokens, step)
    return bare


def with_hooks(hooks, folder):
    model, bare, optimizers, rng = set_up()
    with hl.attach(hooks, model=model, optimizer=optimizers, state={"rng": rng}, checkpoint_dir=folder, resume=True) as run:  # fmt: skip  # noqa: E501
        for step in run.steps(STEPS):
            tokens = sample(rng)
            if step % 5 == 1:
                with run.validating():
                    values = {"val_loss": estimate(bare, rng)} if RANK == 0 else {}
                run.report(values)
            update(model, optimizers, tokens, step)
    return bare, run.history


def active_hooks():
    return [
        hl.EMA(0.5),
        hl.ReduceLROnPlateau(patience=2, min_delta=9, factor=0.5),
        hl.EarlyStopping(patience=9, restore_best=True),
        hl.save("row") | hl.on(hl.MetricsReported),
        hl.saving_hook | hl.call_every(7, unit="step"),
    ]
