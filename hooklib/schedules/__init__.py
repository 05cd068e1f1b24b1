"""Learning-rate schedules as pure functions `(base_lr, t) -> lr`, with `t` the units finished, from 0.

>>> schedule = Cosine(100) | warmup(5)
>>> schedule.length, schedule(1.0, 0), schedule(1.0, 5), schedule(1.0, 105)
(105, 0.2, 1.0, 0.0)
"""

from hooklib.schedules.curves import Constant, Cosine, Exponential, Polynomial, Step
from hooklib.schedules.schedule import Schedule
from hooklib.schedules.transformers import rescale, restart_at, then, warmup

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "Polynomial",
    "Schedule",
    "Step",
    "rescale",
    "restart_at",
    "then",
    "warmup",
]
