"""Hooks from plain data. Types come from a table, so a config never imports or evaluates what it names."""

from __future__ import annotations

import itertools
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter, signature
from typing import Any, TypeVar

from hooklib.core import checks
from hooklib.core.errors import suggest
from hooklib.core.events import EVENTS, WeightsNeeded
from hooklib.core.hooks import signatures
from hooklib.core.hooks.hook import TrainerHook, as_hook
from hooklib.core.registry import HookRegistry
from hooklib.core.transformers.conditions import negation
from hooklib.core.transformers.routing import priority
from hooklib.monitors.conditions import MonitorOptions

F = TypeVar("F", bound=Callable[..., Any])
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")  # which PyYAML reads as text
MAX_DEPTH = 32
MAX_VALUES = 10_000

_BUILT_IN = """
    EarlyStopping EarlyStoppingCallback KeepBest Prune PruneCallback ReduceLROnPlateau RestartScheduleOnPlateau
    SkipNonFinite EMA SWA SAM Mixup Distill GradientNoise freeze unfreeze
    ProgressBar LivePlot CSVLogger TensorBoardLogger log_to
    TrainingDirective stop skip_step scale_lr restart_schedule save saving_hook chain
    call_every when since after until once on priority runs_after named rank_zero_only catch capture
    plateau improved all_of any_of trailing_mean moving_average get_last
    Constant Cosine Exponential Polynomial Step warmup rescale restart_at
    evaluating set_lr measure GradNorm Throughput PeakMemory above below not share_of_remaining then vary
    SaveBest Recover snapshot rollback spike behind merge
""".split()  # noqa: SIM905
_AS_THEY_ARE = ("saving_hook", "get_last")
_CONDITIONS = ("plateau", "improved")  # whose `**options` are a monitor's
_EVENTS = {kind.__name__: kind for kind in (*EVENTS, WeightsNeeded)}
_EXCEPTIONS = {
    kind.__name__: kind
    for kind in (Exception, OSError, ConnectionError, TimeoutError, RuntimeError, ValueError, KeyError, TypeError)
}
_NAMED_ARGUMENTS: dict[str, Mapping[str, Any]] = {"on": _EVENTS, "catch": _EXCEPTIONS}
_registered: dict[str, Callable[..., Any]] = {}


def register_type(name: str, factory: F) -> F:
    """Let configs say `{"type": name, ...}` for `factory(...)`. It replaces any type of that name, a built-in too.

    Args:
        name: What configs will call the type.
        factory: A class or function that builds a hook, a transformer, a condition or an argument of one.

    >>> _ = register_type("Budget", lambda epochs: hl.stop("budget") | hl.after(epoch=epochs - 1))
    >>> from_config([{"type": "Budget", "epochs": 3}])
    [stop('budget') | after(epoch=2)]
    """
    if not isinstance(name, str):
        raise TypeError(f"register_type takes the name first, as in register_type('Name', factory), not {name!r}.")
    checks.function("register_type's factory", factory)
    _registered[name] = factory
    return factory


def from_config(items: Any) -> list[TrainerHook]:
    """A list of hooks from plain data, such as loaded JSON or YAML.

    Args:
        items: A list of dicts. Each has a `type`, that type's arguments, and perhaps a `priority` and a `pipe`
            of further items. Hooks that are built already pass through.

    >>> from_config([{"type": "EarlyStopping", "patience": 3, "pipe": [{"type": "call_every", "interval": 2}]}])
    [EarlyStopping(patience=3) | call_every(2)]
    """
    if items is None:
        raise TypeError("The config is empty. List the hooks in it, or write [] for none.")
    if not isinstance(items, list | tuple | HookRegistry):
        raise TypeError(f"from_config takes a list of items, not a {type(items).__name__}. Put a single one in a list.")
    builder = _Builder()
    hooks = []
    for index, item in enumerate(items):
        if isinstance(item, str) or (isinstance(item, Mapping) and "type" not in item):
            raise ValueError(f"items[{index}] needs a 'type', as in {{'type': 'EarlyStopping'}}.")
        built = builder.build(item, f"items[{index}]", 1)
        with _at(f"items[{index}]"):
            hooks.append(as_hook(built))
    return hooks


class _Builder:
    def __init__(self) -> None:
        self._count = itertools.count(1)

    def build(self, value: Any, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH or next(self._count) > MAX_VALUES:
            limit = f"is nested more than {MAX_DEPTH} deep" if depth > MAX_DEPTH else f"has over {MAX_VALUES} values"
            raise ValueError(
                f"The config {limit}, at {where[:60]}. Flatten it, and see that it does not contain itself."
            )
        if isinstance(value, list | tuple):
            return [self.build(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
        if not isinstance(value, Mapping):
            return value
        if value.get("type") in ("measure", "vary") and value["type"] not in _registered:
            value = _with_functions(value)
        built = {key: self.build(item, f"{where}.{key}", depth + 1) for key, item in value.items()}
        if "type" not in built:
            return built
        with _at(where):
            return _make(built)


def _with_functions(item: Mapping[str, Any]) -> dict[str, Any]:
    """Where `measure` and `vary` take a function, the name of a registered one stands for it."""

    def function(value: Any) -> Any:
        if isinstance(value, Mapping) and "type" not in value:
            return {name: function(item) for name, item in value.items()}
        if isinstance(value, Mapping) and value.keys() == {"type"} and value["type"] in _registered:
            factory = _registered[value["type"]]
            return value if isinstance(factory, type) or signatures.accepts(factory, 0) else factory
        return _registered.get(value, value) if isinstance(value, str) else value

    keys = {"target"} if item["type"] == "vary" else item.keys() - {"type", "pipe", "priority"}
    return {key: function(value) if key in keys else value for key, value in item.items()}


def _make(item: dict[str, Any]) -> Any:
    name = item.pop("type")
    pipe = item.pop("pipe", [])
    rank = item.pop("priority", None)
    if not isinstance(name, str) or name not in (*_registered, *_BUILT_IN):
        raise ValueError(f"there is no type {name!r}. {suggest(name, [*_registered, *_BUILT_IN])}")
    factory = _registered.get(name) or (negation if name == "not" else pkgutil.resolve_name(f"hooklib:{name}"))
    is_no_factory = name in _AS_THEY_ARE and name not in _registered
    result = _call(name, (lambda: factory) if is_no_factory else factory, item)
    for transformer in pipe if isinstance(pipe, list) else [pipe]:
        if not callable(transformer):
            raise TypeError(f"each step of a pipe needs a 'type', as in {{'type': 'once'}}, not {transformer!r}.")
        result = result | transformer
    return result if rank is None else result | priority(_by_event(rank))


def _call(name: str, factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A `*parameter` is given as a list under its own name."""
    parameters: dict[str, object] = {key: value.kind for key, value in signature(factory).parameters.items()}
    if name in _CONDITIONS and name not in _registered:
        del parameters["options"]
        parameters |= dict.fromkeys(MonitorOptions.__annotations__, Parameter.KEYWORD_ONLY)
    for key, parameter in signature(factory).parameters.items():
        takes_a_float = "float" in str(parameter.annotation) and "str" not in str(parameter.annotation)
        if takes_a_float and isinstance(text := arguments.get(key), str) and _EXPONENT.fullmatch(text):
            arguments[key] = float(text)
    for key in arguments:
        if key not in parameters and Parameter.VAR_KEYWORD not in parameters.values():
            raise TypeError(f"{name} has no argument {key!r}. {suggest(key, parameters)}")
    starred = next((key for key, kind in parameters.items() if kind is Parameter.VAR_POSITIONAL), "")
    spread = arguments.pop(starred, [])
    spread = spread if isinstance(spread, list) else [spread]
    if table := _NAMED_ARGUMENTS.get(name):
        spread = [_named(value, table) for value in spread]
    if name == "priority" and "n" in arguments:
        arguments["n"] = _by_event(arguments["n"])
    if name.startswith("Prune") and isinstance(thresholds := arguments.get("thresholds"), Mapping):
        arguments["thresholds"] = {int(k) if str(k).isdigit() else k: v for k, v in thresholds.items()}  # JSON's keys
    return factory(*spread, **arguments)


def _by_event(rank: Any) -> Any:
    return {_named(name, _EVENTS): n for name, n in rank.items()} if isinstance(rank, Mapping) else rank


def _named(value: Any, table: Mapping[str, Any]) -> Any:
    if isinstance(value, str):
        checks.choice("This name", value, table)
        return table[value]
    return value


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{where}: {error}") from error
