"""The random state of the dropout between a recurrent module's layers, which cuDNN keeps apart from torch's stream.

torch has one for each GPU. It seeds it from the GPU's stream at the first pass, and again after that stream was set.
"""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor, nn


class _Found(Exception):
    """Ends a pass before its kernel runs."""


def is_in(model: nn.Module) -> bool:
    layers = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    return any(layer.dropout and layer.num_layers > 1 for layer in layers)


def capture(device: torch.device) -> Tensor | None:
    """None if it has yet to be seeded."""
    stream = torch.cuda.get_rng_state(device)
    live = _live_state(device)
    if live is not None and torch.cuda.get_rng_state(device).equal(stream):
        return live.cpu()
    torch.cuda.set_rng_state(stream, device)  # to look has seeded it, which is for the model's next pass to do
    return None


def restore(state: Tensor | None, device: torch.device) -> None:
    """This may draw on the GPU's stream, so restore that afterwards."""
    live = None if state is None else _live_state(device)
    if state is not None and live is not None and live.shape == state.shape:  # its size goes by the kind of GPU
        live.copy_(state)
    else:
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


def _live_state(device: torch.device) -> Tensor | None:
    """torch shows it only as the bytes that a pass saves for its backward pass. None if cuDNN is off."""
    found: list[Tensor] = []

    def look(saved: Tensor) -> Tensor:
        if saved.dtype is torch.uint8:
            found.append(saved.data)
            raise _Found
        return saved.detach()

    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(look, look):
        layers = nn.RNN(1, 1, num_layers=2, dropout=0.5, device="meta").to_empty(device=device)
        with suppress(_Found):
            layers(torch.zeros(1, 1, device=device))
    return found[0] if found else None
