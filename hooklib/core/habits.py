"""Habits from other libraries, each with our spelling. They get an error that names it, and never become aliases."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_OURS = {
    "restore_best_weights=": "restore_best=True",
    "threshold=": "min_delta=",
    "save_top_k=": "SaveBest(k=...)",
    "callbacks=": "hooks=, in Trainer(...) or attach(...)",
    "epochs=": "fit(..., max_epochs=n), or run.epochs(n)",
    "max_epochs=": "fit(..., max_epochs=n), or run.epochs(n)",
    "validation_data=": "fit(train, val)",
    "ckpt_path=": "resume=",
    "resume_from_checkpoint=": "resume=",
    "output_dir=": "checkpoint_dir=",
    "gradient_clip_val=": "clip_norm=",
    "accumulate_grad_batches=": "accumulate=",
    "gradient_accumulation_steps=": "accumulate=",
    "lr_scheduler=": "scheduler=",
    "ModelCheckpoint": "SaveBest(metric), or saving_hook, with checkpoint_dir=",
    "LearningRateScheduler": "scheduler=",
    "Callback": "a function of one event, or a subclass of TrainerHook",
    "should_stop": "run.stopped",
    "early_stop": "run.stopped",
    "global_step": "run.step",
    "current_epoch": "run.epoch",
    "log": "run.report(name=value)",
    "a scheduler as a hook": "scheduler=",
    "a call with a value": "run = attach([hook]), then run.report(val_loss=value) and run.stopped",
}

__tracebackhide__ = True


def advice(subject: str, habit: str) -> str:
    return f"{subject}: hooklib does not take {habit}. Its spelling is {_OURS[habit]}."


def no_attribute(owner: str, name: str) -> AttributeError:
    ours = f" Its spelling is {_OURS[name]}." if name in _OURS else ""
    return AttributeError(f"{owner} has no attribute {name!r}.{ours}", name=name)


def is_a_scheduler(value: Any) -> bool:
    return not callable(value) and hasattr(value, "step") and hasattr(value, "optimizer")


def check_keywords(function: Callable[..., Any], subject: str, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if f"{keyword}=" in _OURS:
            parameters = inspect.signature(function).parameters
            if keyword not in parameters and all(one.kind is not one.VAR_KEYWORD for one in parameters.values()):
                raise TypeError(advice(subject, f"{keyword}="))


def knows_habits(function: F) -> F:
    """A decorator for a public function, which users may call as they call another library's."""
    name = function.__qualname__.removesuffix(".__init__")
    takes_nothing = not function.__code__.co_argcount

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if takes_nothing and args and callable(args[0]):
            raise TypeError(f"{name} needs its parentheses: write @{name}(...), or hook | {name}(...).")
        check_keywords(function, name, kwargs)
        return function(*args, **kwargs)

    return cast(F, checked)
