"""Directives: what a hook decides, as a value. What each field means stands at its definition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from attrs import field, fields, frozen, validators

from hooklib.core import checks
from hooklib.core import directive_fields as parts
from hooklib.core import events as e
from hooklib.core.directive_fields import BestSave, Kind, Meaning, RateScale, means
from hooklib.core.errors import DirectiveConflictError
from hooklib.core.text.reprs import show, show_call

if TYPE_CHECKING:
    from hooklib.core.hooks.hook import TrainerHook

_FLAG = validators.instance_of(bool)


@frozen(kw_only=True, repr=False)
class TrainingDirective:
    """What the loop should do. On the left of a pipe, it is the hook that always returns it.

    Args:
        parameter_group_updates: By group id, or "all", new values for fields of the optimizer's groups.
        gradient_clip_norm: Clip the gradients of the update in hand to this norm.
        disable_gradient_clipping: Do not clip the update in hand.
        skip_optimizer_step: Drop the gradients of the update in hand.
        skip_scheduler_step: Hold the schedule once.
        scheduler_state_updates: New values for entries of a torch scheduler's state.
        stop_after_step: End the run after the update in hand.
        skip_batch: Leave out the batch in hand.
        end_epoch: Leave out the rest of the epoch.
        defer_step: Go on accumulating, although the window is full.
        schedule: A pure schedule that takes over, at the same `t`.
        lr_scales: Changes of the rates, as `scale_lr` makes them.
        restart_schedule: Take the schedule back to its start.
        save_tags: Write a checkpoint under each of these tags. None is the default tag.
        reason: Why, for the journal.
        save_best: For tags among `save_tags`, as `(tag, value, k, mode)`: keep the `k` checkpoints whose values
            are lowest, for the mode "min", or highest, for "max".
        snapshot_tags: Copy the training state to host memory under each of these tags.
        rollback_tags: Put back the snapshot of this one tag.

    >>> TrainingDirective(parameter_group_updates={"all": {"weight_decay": 0.0}}, reason="fine-tuning")
    TrainingDirective(parameter_group_updates={'all': {'weight_decay': 0.0}}, reason='fine-tuning')
    """

    parameter_group_updates: Mapping[str, Mapping[str, Any]] = field(
        default=None,
        converter=parts.as_group_updates,
        hash=False,
        metadata=means("rates", parts.group_words, merge=parts.same_group_fields),
    )
    gradient_clip_norm: float | None = field(
        default=None,
        converter=parts.as_norm,
        metadata=means(
            "update",
            lambda norm: [f"clip gradients to {norm:.4g}"],
            events=e.up_to(e.GradientsUnscaled),
            merge=parts.smaller,
        ),
    )
    disable_gradient_clipping: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("update", "no clipping", events=e.up_to(e.GradientsUnscaled)),
    )
    skip_optimizer_step: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("update", "skip the update", events=e.up_to(e.OptimizerStepStarting)),
    )
    skip_scheduler_step: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("update", "hold the schedule", events=e.up_to(e.EpochCompleted)),
    )
    scheduler_state_updates: Mapping[str, Any] = field(
        default=None,
        converter=parts.as_updates,
        hash=False,
        metadata=means("rates", parts.scheduler_words, merge=parts.same_scheduler_fields),
    )
    stop_after_step: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("run", "stop", events=e.up_to(e.CheckpointSaved)),
    )
    skip_batch: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("batches", "skip the batch", events=(e.BatchPrepared, e.ForwardCompleted, e.LossComputed)),
    )
    end_epoch: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("batches", "end the epoch", events=e.up_to(e.MetricsReported)[1:]),
    )
    defer_step: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("batches", "defer the update", events=e.PASS_EVENTS),
    )
    schedule: Callable[[float, int], float] | None = field(
        default=None,
        validator=validators.optional(checks.valid(checks.function)),
        metadata=means("rates", lambda schedule: [f"change the schedule to {show(schedule)}"]),
    )
    lr_scales: tuple[RateScale, ...] = field(
        default=(),
        converter=parts.as_scales,
        metadata=means("rates", lambda scales: [], merge=parts.joined),  # the journal gives the rates that result
    )
    restart_schedule: bool = field(
        default=False,
        validator=_FLAG,
        metadata=means("rates", "restart the schedule"),
    )
    save_tags: tuple[str | None, ...] = field(
        default=(),
        converter=parts.as_tags,
        metadata=means(
            "run",
            parts.save_words,
            events=(*e.up_to(e.EpochCompleted), e.RunCompleted),
            merge=parts.joined,
        ),
    )
    reason: str | None = field(default=None, validator=validators.optional(validators.instance_of(str)))
    save_best: tuple[BestSave, ...] = field(
        default=(),
        converter=parts.as_best_saves,
        metadata=means(
            "run", lambda saves: [], events=(*e.up_to(e.EpochCompleted), e.RunCompleted), merge=parts.joined
        ),
    )
    snapshot_tags: tuple[str | None, ...] = field(
        default=(),
        converter=parts.as_tags,
        metadata=means("weights", parts.snapshot_words, events=e.up_to(e.EpochCompleted), merge=parts.joined),
    )
    rollback_tags: tuple[str | None, ...] = field(
        default=(),
        converter=parts.as_tags,
        validator=validators.max_len(1),
        metadata=means("weights", lambda tags: [], events=e.up_to(e.EpochCompleted)),  # the journal gives the step
    )

    def __attrs_post_init__(self) -> None:
        if self.gradient_clip_norm is not None and self.disable_gradient_clipping:
            raise ValueError("Give gradient_clip_norm or disable_gradient_clipping, not both.")
        if any(save.tag not in self.save_tags for save in self.save_best):
            raise ValueError("Each tag of save_best must be among the save_tags.")

    def __or__(self, transformer: Callable[[Any], Any]) -> TrainerHook:
        from hooklib.core.hooks.hook import as_hook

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
            case {"snapshot_tags": [tag], **rest} if not rest:
                return show_call("snapshot", *filter(None, [tag]))
            case {"rollback_tags": [tag], **rest} if rest.keys() <= {"reason"}:
                return show_call("rollback", *filter(None, [tag]), **rest)
            case everything:
                return show_call("TrainingDirective", **everything)


# An action is a field through which a directive asks for something: any but its reason.
ACTIONS: Mapping[str, Meaning] = {
    attribute.name: attribute.metadata["meaning"] for attribute in fields(TrainingDirective) if attribute.metadata
}


def actions_on(*kinds: Kind) -> tuple[str, ...]:
    return tuple(name for name, meaning in ACTIONS.items() if meaning.kind in kinds)


def actions(directive: TrainingDirective) -> list[str]:
    """The fields that `directive` sets. A clip norm of 0 is set."""
    return [name for name in ACTIONS if (value := getattr(directive, name)) or type(value) is float]


def phrases(directive: TrainingDirective) -> list[str]:
    """What a directive asks for, in the journal's words: its flags, then its values."""
    flags: list[str] = []
    values: list[str] = []
    for name in actions(directive):
        words = ACTIONS[name].words
        if isinstance(words, str):
            flags.append(words)
        else:
            values += words(getattr(directive, name))
    return flags + values


def keywords(directive: TrainingDirective) -> dict[str, Any]:
    """The keywords that build `directive`, in built-in containers."""
    result = {name: _plain(getattr(directive, name)) for name in actions(directive)}
    if directive.reason is not None:
        result["reason"] = directive.reason
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, MappingProxyType):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, RateScale):
        return value.factor, value.group, value.min_lr
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def stop(reason: str | None = None) -> TrainingDirective:
    """End the run after the step in hand. `reason` goes into the journal, and becomes the history's `stop_reason`.

    >>> stop("diverged").stop_after_step
    True
    """
    return TrainingDirective(stop_after_step=True, reason=reason)


def skip_step(reason: str | None = None) -> TrainingDirective:
    """Drop the gradients of the update in hand. `reason` goes into the journal.

    >>> skip_step("outlier").skip_optimizer_step
    True
    """
    return TrainingDirective(skip_optimizer_step=True, reason=reason)


def scale_lr(factor: float, *, group: str | int = "all", min_lr: float = 0.0) -> TrainingDirective:
    """Multiply the learning rate from now on, on top of any schedule.

    Args:
        factor: What to multiply it by.
        group: The name or index of one parameter group, or "all".
        min_lr: A cut goes no lower than this rate.

    >>> scale_lr(0.1) | hl.call_every(30)
    scale_lr(0.1) | call_every(30)
    """
    return TrainingDirective(lr_scales=[RateScale(factor, group, min_lr)])


def set_lr(value: float, *, group: str | int = "all") -> TrainingDirective:
    """Set the base rate, from which any schedule goes on, and clear the cuts.

    Args:
        value: The new rate.
        group: The name or index of one parameter group, or "all".

    >>> set_lr(1e-4) | hl.on(hl.ModelReady)
    set_lr(0.0001) | on(ModelReady)
    """
    directive = _SetLr(parameter_group_updates={group: {"lr": value}})  # type: ignore[dict-item]
    checks.number("set_lr's value", directive.parameter_group_updates[str(group)]["lr"])
    return directive


class _SetLr(TrainingDirective):
    """Equal to its long form. That keeps its own repr, since a hook's state is stored under the name in it."""

    __hash__ = TrainingDirective.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainingDirective) and keywords(self) == keywords(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(_SetLr, **keywords(self)), ()

    def __repr__(self) -> str:
        match keywords(self):
            case {"parameter_group_updates": groups, **rest} if not rest and [*map(list, groups.values())] == [["lr"]]:
                ((group, values),) = groups.items()
                return show_call("set_lr", values["lr"], **({} if group == "all" else {"group": group}))
        return super().__repr__()


def restart_schedule() -> TrainingDirective:
    """Take the schedule back to its start. Cuts are kept.

    >>> restart_schedule() | hl.call_every(10)
    restart_schedule() | call_every(10)
    """
    return TrainingDirective(restart_schedule=True)


def save(tag: str | None = None) -> TrainingDirective:
    """Write a checkpoint at the next point between updates.

    Args:
        tag: The start of the file's name. `keep_last` counts for each tag apart.

    >>> save("best") | hl.when(hl.improved("val_loss"))
    save('best') | when(improved('val_loss'))
    """
    return TrainingDirective(save_tags=[tag])


def snapshot(tag: str | None = None) -> TrainingDirective:
    """Copy the weights, buffers, optimizer state and averages to host memory, at the next point between updates.

    Args:
        tag: A name for the copy. It takes the place of that tag's last one.

    >>> snapshot("best") | hl.when(hl.improved())
    snapshot('best') | when(improved())
    """
    return TrainingDirective(snapshot_tags=[tag])


def rollback(tag: str | None = None, reason: str | None = None) -> TrainingDirective:
    """Put a snapshot back, at the next point between updates. The data, counters, rates, history and hooks go on.

    Args:
        tag: The snapshot's name.
        reason: Why, for the journal.

    >>> rollback("best") | hl.when(hl.plateau(patience=3))
    rollback('best') | when(plateau(patience=3))
    """
    return TrainingDirective(rollback_tags=[tag], reason=reason)


def merge(*directives: TrainingDirective | None) -> TrainingDirective:
    """One directive that does all that these `directives` do. None is passed over.

    Flags are or-ed, factors multiply, the smaller clip norm wins and all reasons are kept.
    Two values for one field raise `DirectiveConflictError`.

    >>> merge(stop("flat"), stop("too slow"))
    stop('flat; too slow')
    """
    merged: dict[str, Any] = {}
    for directive in directives:
        if directive is None:
            continue
        if not isinstance(directive, TrainingDirective):
            raise TypeError(f"merge takes directives, each as an argument of its own, not {directive!r}.")
        for name, value in keywords(directive).items():
            if name not in merged:
                merged[name] = value
            elif name == "reason":
                merged[name] += f"; {value}"
            else:
                merged[name] = ACTIONS[name].merge(name, merged[name], value)
    if "gradient_clip_norm" in merged and "disable_gradient_clipping" in merged:
        raise DirectiveConflictError("One directive sets gradient_clip_norm and another disables clipping.")
    return TrainingDirective(**merged)
