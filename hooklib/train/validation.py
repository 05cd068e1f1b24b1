"""Evaluating a model without disturbing its training."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from attrs import define
from torch import Tensor

from hooklib.backend import randomness, trees, weights
from hooklib.backend.data import loaders
from hooklib.backend.data.batches import check_data, length_of, no_batches, split, weight_of
from hooklib.backend.data.splitting import Splitter
from hooklib.backend.means import FOLD_AT
from hooklib.backend.ranks import Ranks
from hooklib.backend.wrappers import reshard, sharded_modules
from hooklib.reporting.progress import with_progress
from hooklib.train.objective import Objective
from hooklib.train.precision import Precision
from hooklib.train.scores import Scores, joined, on_host

__tracebackhide__ = True


@define
class Evaluator:
    model: Any
    objective: Objective
    precision: Precision
    metrics: Mapping[str, Any]
    device: torch.device
    move: Callable[[Any], Any] | None
    splitter: Splitter
    _training_data: Any = None  # of the `fit` that is under way

    @property
    def ranks(self) -> Ranks:
        return self.splitter.ranks

    @contextmanager
    def beside(self, training_data: Any) -> Iterator[None]:
        """In here, no evaluation moves this data."""
        self._training_data = training_data
        try:
            yield
        finally:
            self._training_data = None

    def sets(self, data: Any, prefix: str) -> dict[str, Any]:
        """This rank's share of each set, by the prefix of its values."""
        named = (
            {f"{prefix}{name}_": batches for name, batches in data.items()}
            if isinstance(data, Mapping)
            else {prefix: data}
        )
        if not named:
            raise no_batches("The validation data")
        for batches in named.values():
            check_data("The validation data", batches)
            if all(self.ranks.gather(length_of(batches) == 0)):
                raise no_batches("The validation data")
        return {key: self.splitter.share_of(batches, None) for key, batches in named.items()}

    def __call__(
        self, sets: Mapping[str, Any], between_batches: Callable[[], None] = lambda: None, limit: int | None = None
    ) -> dict[str, float]:
        values: dict[str, float] = {}
        with self.evaluating():
            for prefix, data in sets.items():
                scores = Scores(self.metrics, self.device, self.ranks)
                with self.unmoved(data):
                    for batch in self.in_step(itertools.islice(data, limit), self.forward):
                        between_batches()
                        self._score(batch, scores)
                values |= scores.take(prefix)
                if f"{prefix}loss" not in values:
                    raise no_batches("The validation data")
        return values

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        same_streams = randomness.preserved_randomness(self.device, model=self.model)
        with same_streams, weights.preserved_modes(self.model), torch.no_grad():
            self.model.eval()
            try:
                yield
            finally:
                reshard(self.model)

    def forward(self, batch: Any) -> tuple[Any, ...]:
        """The batch on the device, its targets, the outputs, the loss and the mapping that came with it."""
        objective = self.objective
        batch = self.move(batch) if self.move else batch
        inputs, targets = split(batch)
        with self.precision.autocast():
            outputs, returned = objective.forward(self.model, batch, inputs)
            return batch, targets, outputs, *objective.loss(outputs, returned, batch, targets, is_weighed=True)

    @contextmanager
    def unmoved(self, data: Any) -> Iterator[None]:
        """A pass in here is the same whichever came before it, and leaves the training data where it is."""
        with ExitStack() as stack:
            stack.enter_context(loaders.preserved_generators(self._training_data))
            if any(part is self._training_data for part in loaders.all_parts_of(data)):
                stack.enter_context(loaders.side_pass(data))
            elif getattr(data, "persistent_workers", False) and getattr(data, "_iterator", ...) is None:
                with randomness.preserved_randomness(), loaders.preserved_generators(data):
                    iter(data)  # they draw a seed when they start, and never again
            stack.enter_context(loaders.preserved_generators(data))
            yield

    def _score(self, batch: Any, scores: Scores) -> None:
        batch, targets, outputs, loss, extras = self.forward(batch)
        weight = weight_of(batch, targets, extras)
        scores.means.add({"loss": loss}, weight)
        scores.add_values(outputs, targets, extras, weight)
        scores.update_objects(outputs, targets, extras)
        if len(scores.means["loss"].values) >= FOLD_AT:
            scores.means.fold()

    def in_step(self, batches: Iterator[Any], forward: Callable[[Any], Any]) -> Iterator[Any]:
        """A sharded model needs every rank in every pass, so one that has run out repeats a batch uncounted."""
        if self.ranks.size == 1 or not sharded_modules(self.model):
            yield from batches
            return
        pending = list(itertools.islice(batches, 1))
        on_host = trees.tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf, pending)
        lacking = self.ranks.maximum(not pending)[0]
        filler = next(filter(None, self.ranks.gather(on_host)), []) if lacking else pending
        while self.ranks.maximum(bool(pending))[0]:
            yield from pending
            if not pending:
                forward(filler[0])
            pending = list(itertools.islice(batches, 1))


def predict(evaluator: Evaluator, data: Any, progress: bool) -> Any:
    """Every rank gets all of them, in the data's order."""
    check_data("The data to predict", data)
    ranks = evaluator.ranks
    share = evaluator.splitter.share_of_batches(data)
    run_model = functools.partial(_outputs, evaluator)
    with evaluator.evaluating(), evaluator.unmoved(share):
        batches = evaluator.in_step(iter(share), run_model)
        if progress and ranks.rank == 0:
            batches = with_progress(batches, length_of(share), "predicting", "batch")
        local = [on_host(run_model(batch)) for batch in batches]
    everyone = ranks.gather(local)
    was_dealt = share is not data and getattr(share, "is_dealt", True)
    if was_dealt:
        everyone = [[outputs for outputs in turn if outputs is not None] for turn in itertools.zip_longest(*everyone)]
    parts = list(itertools.chain.from_iterable(everyone))
    if not parts:
        raise no_batches("The data to predict")
    return joined(parts)


def _outputs(evaluator: Evaluator, batch: Any) -> Any:
    objective = evaluator.objective
    batch = evaluator.move(batch) if evaluator.move else batch
    with evaluator.precision.autocast():
        if isinstance(batch, Tensor):
            outputs = evaluator.model(batch)
        elif isinstance(batch, list | tuple) and len(batch) == 1:
            outputs = evaluator.model(batch[0])
        else:
            outputs, _ = objective.forward(evaluator.model, batch, split(batch)[0])
    if outputs is None:
        raise ValueError("predict needs the model's outputs. Have step_fn return {'loss': ..., 'outputs': ...}.")
    return outputs
