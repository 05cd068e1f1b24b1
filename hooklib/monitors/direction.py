"""Whether a metric is better higher or lower."""

from __future__ import annotations

import re
from typing import Any, Literal

from hooklib.core import checks

Direction = Literal["higher", "lower"]
BestIs = Literal["auto", "higher", "lower"]
Mode = Literal["min", "max"]

_LOWER = "loss losses error errors err perplexity ppl mse rmse mae mape nll wer cer fid entropy bpc bpb regret"
_HIGHER = (
    "accuracy acc f1 fbeta auc auroc auprc recall precision iou miou dice bleu rouge map ndcg mrr r2 psnr ssim "
    "reward mcc kappa specificity sensitivity jaccard"
)
_WORDS: dict[str, Direction] = {**dict.fromkeys(_LOWER.split(), "lower"), **dict.fromkeys(_HIGHER.split(), "higher")}


def stated(best_is: BestIs, mode: Mode | None) -> Direction | None:
    """The direction that these two arguments give, if any."""
    checks.choice("best_is", best_is, ("auto", "higher", "lower"))
    if mode is None:
        return None if best_is == "auto" else best_is
    checks.choice("mode", mode, ("min", "max"))
    direction: Direction = "lower" if mode == "min" else "higher"
    if best_is not in ("auto", direction):
        raise ValueError(f"mode={mode!r} contradicts best_is={best_is!r}. Give one of them.")
    return direction


def of_object(metric: Any) -> Direction | None:
    higher = getattr(metric, "higher_is_better", None)
    return None if higher is None else "higher" if higher else "lower"


def of_name(name: str) -> Direction | None:
    """The direction of the last well-known word in `name`."""
    name = re.sub(r"^(val|eval|train)(?=loss|acc)", "", name)
    words = [word.lower() for word in re.findall(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)\d*", name)]
    known = [_WORDS.get(word) or _WORDS.get(word.rstrip("0123456789")) for word in words]
    return next(filter(None, reversed(known)), None)
