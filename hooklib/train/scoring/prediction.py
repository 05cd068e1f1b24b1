"""A model's outputs for all of some data."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from torch import Tensor

from hooklib.reporting.progress import with_progress
from hooklib.train.data.batches import check_data, length_of, no_batches
from hooklib.train.scoring.validation import Evaluator
from hooklib.train.scoring.whole import joined, on_host

__tracebackhide__ = True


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
        own = [on_host(run_model(batch)) for batch in batches]
    everyone = ranks.gather(own)
    was_dealt = share is not data and getattr(share, "is_dealt", True)
    if was_dealt:
        everyone = [[one for one in turn if one is not None] for turn in itertools.zip_longest(*everyone)]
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
            outputs, _ = objective.forward(evaluator.model, batch, objective.split(batch)[0])
    if outputs is None:
        raise ValueError("predict needs the model's outputs. Have step_fn return {'loss': ..., 'outputs': ...}.")
    return outputs
