"""Keeping the checkpoints of the best values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from attrs import define, field

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, save
from hooklib.core.events import ModelReady, TrainingEvent
from hooklib.core.text.reprs import also_takes
from hooklib.core.transformers.routing import on
from hooklib.monitors.filters import Filter, get_last
from hooklib.monitors.monitor import JUDGING_ARGUMENTS
from hooklib.monitors.scoring import WEIGHTS_ARGUMENT, Weights, checked, scored_by
from hooklib.monitors.vocabulary import BestIs, Mode
from hooklib.monitors.watcher import Watcher, takes_effect


@also_takes(WEIGHTS_ARGUMENT)
@also_takes(JUDGING_ARGUMENTS)
@define(eq=False, repr=False, slots=False, init=False)
class SaveBest(Watcher):
    """Keeps the checkpoints of the `k` best values, also across resumes. `keep_last` does not touch them.

    `load_weights(folder, tag="best")` gives the weights that earned the best of them.

    Args:
        k: How many to keep.
        tag: The start of their names.

    >>> best = SaveBest("val_loss", k=2)
    >>> with hl.attach([best], model=model, checkpoint_dir="run") as run:
    ...     for loss in [3, 1, 4, 2]:
    ...         run.report(val_loss=loss)
    >>> [(value, path.name) for value, path in best.kept]
    [(1.0, 'best-000002-epoch2-step0.pt'), (2.0, 'best-000003-epoch4-step0.pt')]
    """

    best_is: BestIs | None = field(default=None, on_setattr=takes_effect)
    filter_fn: Filter = field(default=get_last, on_setattr=takes_effect)
    weights: Weights | None = field(default=None, kw_only=True, converter=checked)

    decides = ("save_tags", "save_best")

    def __init__(
        self,
        metric: Any = None,
        k: int = 1,
        *,
        tag: str = "best",
        monitor: Any = None,
        min_delta: float = 1e-8,
        best_is: BestIs | None = None,
        filter_fn: Filter = get_last,
        mode: Mode | None = None,
        relative: bool = False,
        weights: Weights | None = None,
    ) -> None:
        self.__attrs_init__(
            metric, monitor, min_delta, best_is, filter_fn, mode=mode, relative=relative, weights=weights
        )
        self.k = self.parameters["k"] = checks.whole_number("SaveBest's k", k, at_least=1)
        self.tag = self.parameters["tag"] = tag
        if save(tag).save_tags == (None,):
            raise ValueError("SaveBest needs a tag, so that its checkpoints can be told from the others.")
        self._saves: Mapping[str, list[tuple[float, Any]]] = {}

    @property
    def kept(self) -> list[tuple[float, Any]]:
        """The value and the path of each checkpoint, the best first."""
        return list(self._saves.get(self.tag, ()))

    def __call__(self, event: TrainingEvent, /) -> TrainingDirective | None:
        monitor = self.monitor
        self._saves = event.access.best_saves
        scored = scored_by(self, event)
        if not monitor.record_metric_value(event):
            return None
        value = monitor.filtered_value
        if value is None or not math.isfinite(value):
            return None
        if len(self.kept) >= self.k and not monitor.is_better(value, self.kept[self.k - 1][0]):
            return None
        mode = "max" if monitor.best_is == "higher" else "min"
        standing = "the best" if monitor.is_best else f"among the best {self.k}"
        reason = f"{monitor.metric_name} is {value:.4g}, {standing} so far"
        return TrainingDirective(
            save_tags=[self.tag], save_best=[(self.tag, value, self.k, mode, scored)], reason=reason
        )

    @on(ModelReady)
    def _claim_the_tag(self, event: ModelReady) -> None:
        """Values of two metrics cannot be ranked together."""
        self._saves = event.access.best_saves
        metrics = event.access.extra.setdefault("SaveBest", {})  # by tag
        if self.tag not in metrics and self.kept and not self.monitor.history:
            raise ValueError(
                f"The saved run keeps the checkpoints {self.tag!r} for another SaveBest than {self!r}. "
                "Build it as it was saved, or give it another tag."
            )
        metric = self._plateau.metric_key
        if metrics.setdefault(self.tag, metric) != metric:
            raise ValueError(
                f"{self!r} shares the tag {self.tag!r} with a SaveBest of another metric. "
                "Give each its own, as in tag='best-accuracy'."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"weights": None} | state)
