"""An optimizer that knows by which rate it has really moved a weight."""

from typing import NamedTuple

import torch


class Update(NamedTuple):
    rate: float
    norm: float
    weights: list  # before it


class Probed(torch.optim.SGD):
    """Each update also moves a weight from 0, whose gradient is 1."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.updates = []

    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        parameters = self.param_groups[0]["params"]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        weights = parameters[-1].tolist()
        probe = torch.zeros((), dtype=torch.float64)
        probe.grad = torch.ones_like(probe)
        parameters.append(probe)
        super().step()
        parameters.pop()
        self.state.pop(probe, None)
        if gradients:
            self.updates.append(Update(-probe.item(), torch.nn.utils.get_total_norm(gradients).item(), weights))
        return loss
