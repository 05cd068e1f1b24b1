"""DDP in a group of one, as `torchrun --nproc-per-node=1` gives it."""

import pytest
from kit import batches, in_a_group_of_one, mlp, same_weights, sgd, trainer
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import hooklib as hl


def in_trainer(model, hooks):
    trainer(*hooks, model=model, accumulate=3).fit(batches(), max_epochs=2)


def in_own_loop(model, hooks):
    run = hl.attach(hooks, model=model, optimizer=(optimizer := sgd(model)))
    for _ in run.epochs(2):
        for inputs, targets in batches():
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()


@pytest.mark.parametrize("loop", [in_trainer, in_own_loop])
def test_freezing_gives_the_bare_models_weights(loop):
    def train(model):
        loop(model, [hl.freeze("0"), hl.unfreeze("0") | hl.after(epoch=1)])
        return model

    with in_a_group_of_one():
        same_weights(train(DistributedDataParallel(mlp())).module, train(mlp()))
