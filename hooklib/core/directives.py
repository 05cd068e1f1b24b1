"""Directives: what a hook decides, as a value."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from attrs import field, fields, frozen, validators

from hooklib.core import checks
from hooklib.core.errors import DirectiveConflictError
from hooklib.core.source import show_call

if TYPE_CHECKING:
    from hooklib.core.hooks import TrainerHook

_TAG = re.compile(r"\w[\w .=+-]{0,49}")


def _settled(value: Any) -> Any:
    """`value` in a form that cannot change and compares plainly."""
    if isinstance(value, list | tuple):
        return tuple(map(_settled, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _updates(values: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(values, Mapping | None):
        raise TypeError(f"An update maps field names to values, as in {{'lr': 0.1}}, not {values!r}.")
    for name in values or ():
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"An update needs the name of a field, such as 'lr', not {name!r}.")
        if name in ("params", "group_id"):
            raise ValueError(f"A directive cannot update {name!r}. Change the optimizer's groups directly.")
    return MappingProxyType({name: _settled(value) for name, value in (values or {}).items()})


def _group_id(group: str | int) -> str:
    if not isinstance(group, str | int) or not str(group).strip():
        raise ValueError(f"A group id is a group's name, its index or 'all', not {group!r}.")
    return str(group)


def _group_updates(groups: Mapping[str, Mapping[str, Any]] | None) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(groups, Mapping | None):
        raise TypeError(f"parameter_group_updates looks like {{'all': {{'lr': 0.1}}}}, not {groups!r}.")
    return MappingProxyType({_group_id(group): _updates(values) for group, values in (groups or {}).items()})


def _norm(value: Any) -> float | None:
    return None if value is None else checks.number("gradient_clip_norm", _settled(value), "[0, inf]")


def _tags(tags: Iterable[str | None]) -> tuple[str | None, ...]:
    unique = tuple(dict.fromkeys([tags] if isinstance(tags, str) else tags))
    for tag in unique:
        if tag is not None and not (isinstance(tag, str) and _TAG.fullmatch(tag)):
            raise ValueError(
                f"The tag {tag!r} is not a name. Use up to 50 letters, digits, spaces and '_.=+-', "
                "and choose the folder with checkpoint_dir."
            )
    return unique


@frozen
class RateScale:
    """One change of a group's factor."""

    factor: float = field(converter=_settled)
    group: str = field(default="all", converter=_group_id)
    min_lr: float = field(default=0.0, converter=_settled)

    def __attrs_post_init__(self) -> None:
        checks.number("scale_lr's factor", self.factor, "(0, inf)")
        checks.number("scale_lr's min_lr", self.min_lr)


def _scales(scales: Iterable[Any]) -> tuple[RateScale, ...]:
    return tuple(scale if isinstance(scale, RateScale) else RateScale(*scale) for scale in scales)


_FLAG = validators.instance_of(bool)


@frozen(kw_only=True, repr=False)
class TrainingDirective:
    """What the loop should do. On the left of a pipe, it is the hook that always returns it.

    >>> TrainingDirective(parameter_group_updates={"all": {"weight_decay": 0.0}}, reason="fine-tuning")
    TrainingDirective(parameter_group_updates={'all': {'weight_decay': 0.0}}, reason='fine-tuning')
    """

    parameter_group_updates: Mapping[str, Mapping[str, Any]] = field(default=None, converter=_group_updates, hash=False)
    gradient_clip_norm: float | None = field(default=None, converter=_norm)
    disable_gradient_clipping: bool = field(default=False, validator=_FLAG)
    skip_optimizer_step: bool = field(default=False, validator=_FLAG)
    skip_scheduler_step: bool = field(default=False, validator=_FLAG)
    scheduler_state_updates: Mapping[str, Any] = field(default=None, converter=_updates, hash=False)
    stop_after_step: bool = field(default=False, validator=_FLAG)
    skip_batch: bool = field(default=False, validator=_FLAG)
    end_epoch: bool = field(default=False, validator=_FLAG)
    defer_step: bool = field(default=False, validator=_FLAG)
    schedule: Callable[[float, int], float] | None = field(
        default=None, validator=validators.optional(checks.valid(checks.function))
    )
    lr_scales: tuple[RateScale, ...] = field(default=(), converter=_scales)
    restart_schedule: bool = field(default=False, validator=_FLAG)
    save_tags: tuple[str | None, ...] = field(default=(), converter=_tags)
    reason: str | None = field(default=None, validator=validators.optional(validators.instance_of(str)))

    def __attrs_post_init__(self) -> None:
        if self.gradient_clip_norm is not None and self.disable_gradient_clipping:
            raise ValueError("Give gradient_clip_norm or disable_gradient_clipping, not both.")

    def __or__(self, transformer: Callable[[Any], Any]) -> TrainerHook:
        from hooklib.core.chains import as_hook

        return as_hook(self).bind(transformer)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(TrainingDirective, **keywords(self)), ()

    def __repr__(self) -> str:
        match keywords(self):
            case {"stop_after_step": True, **rest} if rest.keys() <= {"reason"}:
                return show_call("stop", *rest.values())
            case {"skip_optimizer_step": True, **rest} if rest.keys() <= {"reason"}:
                return show_call("skip_step", *rest.values())
            case {"lr_scales": [(factor, group, min_lr)], **rest} if not rest:
                options = {"group": group} if group != "all" else {}
                return show_call("scale_lr", factor, **options, **({"min_lr": min_lr} if min_lr else {}))
            case {"restart_schedule": True, **rest} if not rest:
                return "restart_schedule()"
            case {"save_tags": [tag], **rest} if not rest:
                return show_call("save", *filter(None, [tag]))
            case everything:
                return show_call("TrainingDirective", **everything)


ACTIONS = tuple(attribute.name for attribute in fields(TrainingDirective) if attribute.name != "reason")


def actions(directive: TrainingDirective) -> list[str]:
    """The fields through which `directive` asks for something."""
    return [name for name in ACTIONS if (value := getattr(directive, name)) or type(value) is float]


def keywords(directive: TrainingDirective) -> dict[str, Any]:
    """The keywords that build `directive`, in built-in containers."""

    def plain(value: Any) -> Any:
        if isinstance(value, MappingProxyType):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, RateScale):
            return value.factor, value.group, value.min_lr
        return tuple(map(plain, value)) if isinstance(value, tuple) else value

    names = actions(directive) + ["reason"] * (directive.reason is not None)
    return {name: plain(getattr(directive, name)) for name in names}


def stop(reason: str | None = None) -> TrainingDirective:
    """End the run after the step in hand.

    >>> stop("diverged").stop_after_step
    True
    """
    return TrainingDirective(stop_after_step=True, reason=reason)


def skip_step(reason: str | None = None) -> TrainingDirective:
    """Drop the gradients of the update in hand.

    >>> skip_step("outlier").skip_optimizer_step
    True
    """
    return TrainingDirective(skip_optimizer_step=True, reason=reason)


def scale_lr(factor: float, *, group: str | int = "all", min_lr: float = 0.0) -> TrainingDirective:
    """Multiply a group's rate from now on, on top of any schedule. A cut goes no lower than `min_lr`.

    >>> scale_lr(0.1) | hl.call_every(30)
    scale_lr(0.1) | call_every(30)
    """
    return TrainingDirective(lr_scales=[RateScale(factor, group, min_lr)])


def restart_schedule() -> TrainingDirective:
    """Take the schedule back to its start. Cuts are kept.

    >>> restart_schedule() | hl.call_every(10)
    restart_schedule() | call_every(10)
    """
    return TrainingDirective(restart_schedule=True)


def save(tag: str | None = None) -> TrainingDirective:
    """Write a checkpoint at the next point between updates.

    >>> save("best") | hl.when(hl.improved("val_loss"))
    save('best') | when(improved('val_loss'))
    """
    return TrainingDirective(save_tags=[tag])


def merge(*directives: TrainingDirective | None) -> TrainingDirective:
    """One directive that does all that these do.

    Flags are or-ed, factors multiply, the smaller clip norm wins and all reasons are kept.
    Two values for one field raise `DirectiveConflictError`.

    >>> merge(stop("flat"), stop("too slow"))
    stop('flat; too slow')
    """
    merged: dict[str, Any] = {}
    for directive in directives:
        if not isinstance(directive, TrainingDirective | None):
            raise TypeError(f"merge takes directives, each as an argument of its own, not {directive!r}.")
        for name, value in keywords(directive).items() if directive else ():
            merged[name] = _COMBINE.get(name, _same)(name, merged[name], value) if name in merged else value
    if "gradient_clip_norm" in merged and "disable_gradient_clipping" in merged:
        raise DirectiveConflictError("One directive sets gradient_clip_norm and another disables clipping.")
    return TrainingDirective(**merged)


def _same(name: str, first: Any, second: Any) -> Any:
    if first is not second and first != second:
        raise DirectiveConflictError(f"{name} is set both to {first!r} and to {second!r}.")
    return first


def _same_fields(owner: str, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    for name in first.keys() & second.keys():
        _same(f"{name!r} of {owner}", first[name], second[name])
    return first | second


def _same_groups(_: str, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    for one in first:
        for other in second:
            if one == other or "all" in (one, other):
                _same_fields(f"group {other if one == 'all' else one!r}", first[one], second[other])
    return {group: first.get(group, {}) | second.get(group, {}) for group in first | second}


_COMBINE: dict[str, Callable[[str, Any, Any], Any]] = {
    "parameter_group_updates": _same_groups,
    "scheduler_state_updates": lambda _, first, second: _same_fields("the scheduler", first, second),
    "gradient_clip_norm": lambda _, first, second: min(first, second),
    "lr_scales": lambda _, first, second: first + second,
    "save_tags": lambda _, first, second: first + second,
    "reason": lambda _, first, second: f"{first}; {second}",
}
