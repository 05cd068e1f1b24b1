"""The search for a learning rate: a short run whose rate rises until the loss blows up."""

from __future__ import annotations

import copy
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from attrs import define, evolve, field

from hooklib.backend import gradients, randomness, weights
from hooklib.backend.data import loaders
from hooklib.backend.run_weights import RunWeights
from hooklib.backend.wrappers import bare_optimizer
from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, stop
from hooklib.core.errors import require, warn
from hooklib.core.events import MetricsReported
from hooklib.core.transformers.routing import on
from hooklib.train.objective import SideModules

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WINDOW = 10


@define(repr=False)
class RateSearch:
    """What `find_lr` has found: for each update its rate and its loss."""

    rates: list[float] = field(factory=list)
    losses: list[float] = field(factory=list)

    @property
    def smoothed(self) -> list[float]:
        """Each is the mean of the ten losses around it, also at the ends, so that no lucky batch is the lowest."""
        last_start = max(len(self.losses) - _WINDOW, 0)
        starts = [min(max(index - _WINDOW // 2, 0), last_start) for index in range(len(self.losses))]
        return [statistics.fmean(self.losses[start : start + _WINDOW]) for start in starts]

    @property
    def suggestion(self) -> float:
        """A tenth of the rate at the lowest smoothed loss."""
        smoothed = self.smoothed
        return self.rates[smoothed.index(min(smoothed))] / 10

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw the loss against the rate, on `ax` or in a new figure, and return the axes."""
        axes: Axes = ax or require("matplotlib.pyplot", "matplotlib", "Plotting").subplots(layout="constrained")[1]
        (line,) = axes.plot(self.rates, self.smoothed, label="smoothed loss")
        axes.plot(self.rates, self.losses, ".", color=line.get_color(), alpha=0.3, label="loss")
        axes.axvline(self.suggestion, color="tab:red", linestyle="--", label=f"suggestion: {self.suggestion:.2g}")
        low = min(self.losses)
        span = max(self.losses[:_WINDOW]) - low or 1.0  # the last losses would flatten all the others
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss", ylim=(low - 0.1 * span, low + 1.6 * span))
        axes.legend(loc="lower left")
        return axes

    def __repr__(self) -> str:
        return f"<RateSearch over {len(self.rates)} updates: suggestion {self.suggestion:.2g}>"


def search(build: Callable[..., Any], optimizer: Any, train: Any, start: float, end: float, steps: int) -> RateSearch:
    """`build(optimizer, **options)` makes a `Trainer` for the model."""
    checks.number("find_lr's start", start, "(0, inf)")
    checks.number("find_lr's end", end, f"({start}, inf)")
    checks.whole_number("find_lr's steps", steps, at_least=2)
    if isinstance(train, Iterator):
        raise TypeError("find_lr would use up this iterator. Pass a DataLoader, or list(itertools.islice(data, 100)).")
    found = RateSearch()

    def rising(share: float, t: int) -> float:
        return float(share * start * (end / start) ** (t / (steps - 1)))

    @on(MetricsReported)
    def record(event: MetricsReported) -> TrainingDirective | None:
        loss = event.row["train_loss"]
        if math.isfinite(loss):
            found.rates.append(event.access.history.rows[-1]["lr"])
            found.losses.append(loss)
        return stop("the loss has blown up") if not math.isfinite(loss) or _has_blown_up(found.smoothed) else None

    trainer = build(_stand_ins(optimizer), hooks=[record], scheduler=rising, schedule_unit="step")
    with loaders.side_pass(train), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "train_loss is")
        trainer.fit(train, max_steps=steps, report_every=1)
    if not found.rates:
        raise ValueError("The loss is not finite even before the first update. Look at the data and the model.")
    smoothed = found.smoothed
    if smoothed[0] == min(smoothed):
        warn("The loss did not fall at any rate, so the suggestion means little. Lower start, or take more steps.")
    elif smoothed[-1] == min(smoothed):
        warn(f"The loss was still falling at lr={found.rates[-1]:.3g}, so the suggestion may be too low. Raise end.")
    return found


@contextmanager
def leaving_no_trace(of_the_run: RunWeights, modules: SideModules, device: torch.device) -> Iterator[None]:
    model = of_the_run.model
    optimizer = of_the_run.optimizers
    whole = evolve(of_the_run, frozen=None)
    copied = whole.take()
    with ExitStack() as stack:
        stack.enter_context(randomness.preserved_randomness(device, model=model))
        stack.enter_context(weights.preserved_modes(model))
        stack.enter_context(modules.preserved())
        stack.callback(whole.restore, copied, "find_lr")
        held = {parameter: parameter.grad for parameter in [*model.parameters(), *gradients.parameters_of(optimizer)]}
        gradients.drop_gradients(held)
        try:
            yield
        finally:
            for parameter, grad in held.items():
                parameter.grad = grad


def _stand_ins(optimizers: Any) -> list[Any]:
    """Each group's rate is its share of the first's."""
    twins = list(map(_twin, optimizers))
    groups = [group for twin in twins for group in twin.param_groups]
    rates = [float(group.pop("initial_lr", group["lr"]) or 0) for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate / rates[0] if rates[0] else 1.0
    return twins


def _twin(optimizer: Any) -> Any:
    """An optimizer over the same parameters, with a state of its own."""
    optimizer = bare_optimizer(optimizer)
    shared: dict[int, Any] = {id(parameter): parameter for parameter in gradients.parameters_of(optimizer)}
    twin = shared[id(optimizer)] = object.__new__(type(optimizer))
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}  # a scheduler's wrapper
    vars(twin).update(copy.deepcopy(attributes, shared))
    return twin


def _has_blown_up(smoothed: list[float]) -> bool:
    lowest = min(smoothed)
    return smoothed[-1] > max(smoothed[0], lowest + 3 * abs(lowest))
