"""Optimizers with `train()` and `eval()`. They train at other weights than those that are to be evaluated."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hooklib.backend.gradients import parameters_of
from hooklib.backend.weights import preserved_values
from hooklib.backend.wrappers import each_optimizer, local


def is_schedule_free(optimizer: Any) -> bool:
    """Whether `optimizer` has `train()` and `eval()`, which move the weights."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


@contextmanager
def evaluation_weights(optimizer: Any) -> Iterator[None]:
    """A context in which a schedule-free `optimizer` is in eval mode. Afterwards the weights are the same to the bit.

    For any other optimizer, or None, it does nothing. It may be a list.
    """
    with ExitStack() as stack:
        for one in filter(is_schedule_free, each_optimizer(optimizer)):
            stack.enter_context(_in_eval_mode(one))
        yield


@contextmanager
def _in_eval_mode(optimizer: Any) -> Iterator[None]:
    was_training = is_training(optimizer)
    with preserved_values(parameters_of(optimizer)):
        optimizer.eval()
        try:
            yield
        finally:
            if was_training:
                optimizer.train()
            else:
                optimizer.eval()


def is_training(optimizer: Any) -> bool:
    """One that does not say is in train mode if `train()` leaves the weights where they are."""
    said = optimizer.param_groups[0].get("train_mode", getattr(optimizer, "train_mode", None))
    if said is not None:
        return bool(said)
    parameters = parameters_of(optimizer)
    before = [part.detach().clone() for part in local(parameters)]
    with preserved_values(parameters):
        optimizer.train()
        moved = not all(part.equal(old) for part, old in zip(local(parameters), before, strict=True))
        if moved:
            optimizer.eval()
    return not moved
