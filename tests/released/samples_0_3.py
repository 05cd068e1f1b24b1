"""What users of 0.3.0 have stored beyond the earlier samples. Add, and rename nothing."""

import functools

import samples
from kit import batches, sgd, trainer

import hooklib as hl


def hooks():
    return {
        "Remote": hl.Remote("remote"),
        "since": hl.scale_lr(0.5) | hl.on(hl.EpochCompleted) | hl.since(hl.below("val_loss", 9)),
        "EMA with a warm-up": samples.used(hl.EMA(functools.partial(min, 0.5))),
        "KeepBest of the live weights": hl.KeepBest("val_loss", weights="live"),
    }


def values():
    fitted = trainer()
    fitted.fit(batches(), max_epochs=1)
    fitted.use(sgd(fitted.model))
    fitted.history.summary["test_loss"] = 0.25
    fitted.history.rows.clear()  # whose digits depend on the processor
    return {"History with a phase and a summary": fitted.history}


KINDS = [hooks, values]
