"""The random streams of Python, NumPy and torch, as far as those are loaded."""

from __future__ import annotations

import array
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def capture(device: Any = None) -> dict[str, Any]:
    """The state of each stream, in a form that loads with `weights_only=True`."""
    state: dict[str, Any] = {"python": _python_state(random)}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = _listed(numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if (kind := getattr(device, "type", "cpu")) != "cpu" and hasattr(getattr(torch, kind, None), "get_rng_state"):
            state[kind] = getattr(torch, kind).get_rng_state(device)
        if kind == "cuda" and torch.cuda.device_count() > 1:  # the model may be spread over them
            state["all_gpus"] = torch.cuda.get_rng_state_all()
    return state


def restore(state: Mapping[str, Any], device: Any = None) -> None:
    _set_python_state(random, state["python"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(_with_key(state["numpy"]))
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.as_tensor(state["torch"], dtype=torch.uint8).cpu())
        restore_on(device, state)


def restore_on(device: Any, state: Mapping[str, Any]) -> None:
    """Only the stream of this accelerator, and of the other GPUs, if `state` has one of its kind."""
    if (kind := getattr(device, "type", "cpu")) in state:
        cuda = sys.modules["torch"].cuda
        for index, stream in zip(range(cuda.device_count()), state.get("all_gpus", ()), strict=False):
            cuda.set_rng_state(stream.cpu(), index)
        getattr(sys.modules["torch"], kind).set_rng_state(state[kind].cpu(), device)


def is_generator(value: Any) -> bool:
    """Whether it is a random stream of Python, NumPy or torch that has a state."""
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    torch = sys.modules.get("torch")
    is_numpys = numpy is not None and isinstance(value, numpy.Generator | numpy.RandomState)
    return is_numpys or (torch is not None and isinstance(value, torch.Generator))


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return _python_state(generator)
    if hasattr(generator, "bit_generator"):
        return _listed(generator.bit_generator.state)
    return _listed(generator.get_state(legacy=False)) if hasattr(generator, "randn") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        _set_python_state(generator, state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = _with_key(state)
    else:
        generator.set_state(_with_key(state))


@contextmanager
def preserved_randomness(device: Any = None, seed: int | None = None) -> Iterator[None]:
    """A context after which the random streams of Python, NumPy and torch are as they were before it.

    Args:
        device: An accelerator whose stream is put back too.
        seed: If given, the CPU's streams start from it inside the context.
    """
    state = capture(device)
    try:
        if seed is not None:
            random.seed(seed)
            if "numpy" in state:
                sys.modules["numpy"].random.seed(seed % 2**32)
            sys.modules["torch"].default_generator.manual_seed(seed)
        yield
    finally:
        restore(state, device)


@contextmanager
def preserved_states(generators: Iterable[Any]) -> Iterator[None]:
    states = [(generator, state_of(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def _python_state(generator: Any) -> tuple[Any, ...]:
    """A Mersenne Twister's 624 words are kept as text, which is much quicker to store than as many numbers."""
    version, words, gaussian = generator.getstate()
    return version, array.array("I", words).tobytes().hex(), gaussian


def _set_python_state(generator: Any, state: Any) -> None:
    version, words, gaussian = state
    generator.setstate((version, tuple(_words(words)), gaussian))


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    if getattr(value, "shape", None) == (624,):
        return value.astype("uint32").tobytes().hex()
    return value.tolist() if hasattr(value, "tolist") else value


def _with_key(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _words(item) if name == "key" else _with_key(item) for name, item in value.items()}


def _words(stored: Any) -> Any:
    return array.array("I", bytes.fromhex(stored)).tolist() if isinstance(stored, str) else stored
