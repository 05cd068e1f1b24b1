"""Helpers for hooks that work on weights and gradients. The built-in algorithms use these and no others.

They see through `torch.compile`, DDP and `fully_shard`.

>>> with hl.tensors.preserved_values([model.bias]):
...     _ = model.bias.data.fill_(7)
>>> bool((model.bias == 7).any())
False
"""

from hooklib.backend.data.loaders import side_pass
from hooklib.backend.devices import mover
from hooklib.backend.gradients import drop_gradients, foreach_groups, gradients_of, multiply, parameters_of, total_norm
from hooklib.backend.optimizers import evaluation_weights, is_schedule_free
from hooklib.backend.randomness import preserved_randomness
from hooklib.backend.run_weights import RunWeights as RunWeights
from hooklib.backend.run_weights import WeightsCopy as WeightsCopy
from hooklib.backend.trees import tree_leaves, tree_map
from hooklib.backend.weights import assign, copy_weights, preserved_modes, preserved_values, set_weights, sharded_like
from hooklib.backend.weights import keys_by_name as keys_by_name
from hooklib.backend.weights import swapped_in as swapped_in
from hooklib.backend.wrappers import (
    bare_model,
    named_modules,
    named_parameters,
    outside_parameters,
    reshard,
    sharded_modules,
    wait_for,
)
from hooklib.backend.wrappers import named_buffers as named_buffers

# The names that are imported `as` themselves serve the built-in hooks, and are not yet a promise.
__all__ = [
    "assign",
    "bare_model",
    "copy_weights",
    "drop_gradients",
    "evaluation_weights",
    "foreach_groups",
    "gradients_of",
    "is_schedule_free",
    "mover",
    "multiply",
    "named_modules",
    "named_parameters",
    "outside_parameters",
    "parameters_of",
    "preserved_modes",
    "preserved_randomness",
    "preserved_values",
    "reshard",
    "set_weights",
    "sharded_like",
    "sharded_modules",
    "side_pass",
    "total_norm",
    "tree_leaves",
    "tree_map",
    "wait_for",
]
