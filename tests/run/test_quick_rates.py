"""Under a loop's scheduler, plain numbers take a quick way through `Rates`. It must agree with the thorough one."""

import random

import pytest
import torch
from kit import Slope
from torch.optim import lr_scheduler as torchs

from hooklib.core.errors import RefusedError
from hooklib.run.rates import Rates

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
SCHEDULERS = [
    lambda optimizer: torchs.StepLR(optimizer, 3, 0.5),
    lambda optimizer: torchs.CosineAnnealingLR(optimizer, 7),
    lambda optimizer: torchs.LambdaLR(optimizer, lambda t: t % 4 / 3),
]


class Thorough(Rates):
    def _cut_numbers(self, groups):
        return False

    def _uncut_numbers(self):
        self._show()


def disturb(rates, draw):
    optimizer = rates.optimizer
    index = draw.randrange(len(optimizer.param_groups))
    group = optimizer.param_groups[index]
    draw.choice(
        [
            lambda: (rates.refresh(), rates.scale([index], 0.5, 0.0)),
            lambda: (rates.refresh(), rates.rebase(index, 0.3)),
            lambda: (rates.leave_real(), rates.undo_cuts(applied=False)),
            lambda: optimizer.load_state_dict(optimizer.state_dict()),
            lambda: group.update(lr=0.7),
            lambda: group.update(lr=torch.tensor(0.7)),
            rates.restart,
            rates.clear_cuts,
        ]
    )()


def rates_seen(kind, seed):
    """What the groups hold in each update and after it."""
    draw = random.Random(seed)
    optimizer = torch.optim.SGD([{"params": Slope().parameters()} for _ in range(draw.randint(1, 3))], lr=0.5)
    scheduler = draw.choice(SCHEDULERS)(optimizer)
    rates = kind(optimizer, scheduler, per_step=True, hosted=True)
    seen = []
    try:
        for _ in range(30):
            if draw.random() < 0.3:
                disturb(rates, draw)
            rates.apply_cuts()
            seen.append([float(group["lr"]) for group in optimizer.param_groups])
            if draw.random() < 0.1:
                disturb(rates, draw)
            rates.undo_cuts(applied=True)
            rates.advance()
            seen.append([rates.used, [float(group["lr"]) for group in optimizer.param_groups]])
            if draw.random() < 0.1:
                disturb(rates, draw)
            if draw.random() < 0.8:
                scheduler.step()
    except RefusedError as error:
        seen.append(str(error))
    return seen


def test_the_quick_way_gives_the_rates_of_the_thorough_one():
    for seed in range(300):
        assert rates_seen(Rates, seed) == rates_seen(Thorough, seed), seed
