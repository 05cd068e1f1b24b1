"""The random streams of Python, NumPy and torch, as far as those are loaded."""

from __future__ import annotations

import array
import importlib
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hooklib.backend.wrappers import is_module


def capture(device: Any = None, model: Any = None) -> dict[str, Any]:
    """The state of each stream, in a form that loads with `weights_only=True`. A model may have one more."""
    state: dict[str, Any] = {"python": _python_state(random)}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = _listed(numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if (kind := getattr(device, "type", "cpu")) != "cpu" and hasattr(getattr(torch, kind, None), "get_rng_state"):
            state[kind] = getattr(torch, kind).get_rng_state(device)
        if kind == "cuda" and torch.cuda.device_count() > 1:  # the model may be spread over them
            state["all_gpus"] = torch.cuda.get_rng_state_all()
        if kind == "cuda" and is_module(model):
            from hooklib.backend import cudnn_dropout

            if cudnn_dropout.is_in(model):
                state["cudnn"] = cudnn_dropout.capture(device)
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
    kind = getattr(device, "type", "cpu")
    if kind == "cuda" and kind in state:
        _restore_on_gpus(device, state)
    elif kind in state:
        getattr(sys.modules["torch"], kind).set_rng_state(state[kind].cpu(), device)


def _restore_on_gpus(device: Any, state: Mapping[str, Any]) -> None:
    """Each stream is set through a second handle. Through the first, torch would seed cuDNN's dropout anew."""
    from hooklib.backend import cudnn_dropout

    cuda = sys.modules["torch"].cuda
    cuda.init()
    if "cudnn" in state:
        cudnn_dropout.restore(state["cudnn"], device)
    generators = cuda.default_generators
    own = generators[cuda.current_device() if device.index is None else device.index]
    for generator, stream in [*zip(generators, state.get("all_gpus", ()), strict=False), (own, state["cuda"])]:
        generator.graphsafe_get_state().set_state(stream.cpu())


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
def preserved_randomness(device: Any = None, seed: int | None = None, *, model: Any = None) -> Iterator[None]:
    """A context after which the random streams of Python, NumPy and torch are as they were before it.

    Args:
        device: An accelerator whose stream is put back too.
        seed: If given, the CPU's streams start from it inside the context.
        model: One that runs inside. On a GPU, the dropout of its recurrent layers has a stream of its own.
    """
    if isinstance(device, str):
        device = importlib.import_module("torch").device(device)
    state = capture(device, model)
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
