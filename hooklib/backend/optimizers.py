"""An optimizer's state: copying it, loading it, and the evaluation weights of a schedule-free one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from hooklib.backend import trees, weights
from hooklib.backend.gradients import parameters_of
from hooklib.backend.weights import preserved_values
from hooklib.backend.wrappers import each_optimizer, local, named_parameters, optimized


def copy_state(optimizer: Any) -> dict[int, Any]:
    """A copy on the host, by the place of each parameter. The groups and their rates are left out."""
    state = getattr(optimizer, "state", {})
    by_place = {index: state[parameter] for index, parameter in enumerate(optimized(optimizer)) if parameter in state}
    copied: dict[int, Any] = trees.tree_map(weights.copy_of, by_place)
    return copied


def set_state(optimizer: Any, copied: Mapping[int, Any]) -> None:
    state = getattr(optimizer, "state", {})
    for index, parameter in enumerate(optimized(optimizer)):
        present = state.pop(parameter, {})
        if index in copied:
            entries = copied[index].items()
            state[parameter] = {key: _restored(value, present.get(key), key, parameter) for key, value in entries}


def load(optimizer: Any, saved: Mapping[str, Any], model: Any) -> None:
    """Load it from a checkpoint, with its groups."""
    for names in saved["groups"][len(optimizer.param_groups) :]:  # groups that were added in mid-run
        named = named_parameters(model)
        optimizer.add_param_group({"params": [named[name] for name in names]})
    parameters = optimized(optimizer)
    state = trees.tree_map(lambda leaf: leaf.clone() if hasattr(leaf, "clone") else leaf, saved["state"])
    for index, entries in state["state"].items():
        entries.update({key: weights.sharded_like(parameters[index], value) for key, value in entries.items()})
    rates = [group.get("lr") for group in optimizer.param_groups]
    if len(optimizer.param_groups) > len(saved["groups"]):  # those that the user has added since stay as they are
        state["param_groups"] += optimizer.state_dict()["param_groups"][len(saved["groups"]) :]
    optimizer.load_state_dict(state)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if hasattr(rate, "fill_"):
            group["lr"] = rate.fill_(float(group["lr"]))


def _restored(value: Any, present: Any, key: str, parameter: Tensor) -> Any:
    """A tensor that is there stays the same object, since a compiled step holds on to it."""
    if isinstance(value, Tensor) and isinstance(present, Tensor) and present.shape == value.shape:
        return present.copy_(weights.sharded_like(present, value))

    def placed(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return weights.sharded_like(parameter, leaf).to("cpu" if key == "step" else parameter.device, copy=True)

    return trees.tree_map(placed, value)


def is_schedule_free(optimizer: Any) -> bool:
    """Whether `optimizer` has `train()` and `eval()`, which move the weights."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


@contextmanager
def evaluation_weights(optimizer: Any) -> Iterator[None]:
    """A context in which a schedule-free `optimizer` is in eval mode. Afterwards the weights are the same to the bit.

    For any other optimizer, or None, it does nothing. It may be a list.
    """
    with ExitStack() as stack:
        for member in filter(is_schedule_free, each_optimizer(optimizer)):
            stack.enter_context(_in_eval_mode(member))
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
