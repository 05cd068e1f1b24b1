"""What the words in a metric's name say: which way it is better, or that it does not measure the model at all."""

from __future__ import annotations

import functools
import re
from typing import Any, Literal

from hooklib.core import checks
from hooklib.core.metric_names import read

Direction = Literal["higher", "lower"]
_LOSSES = "loss logloss mlogloss"
_LOWER = """
    error err merror perplexity ppl nll nloglik entropy crossentropy xent bce kl kld bpc bpb bpd regret brier ece
    fpr fnr bitsperbyte bitsperchar bitspercharacter bitsperdim errorrate
    mse rmse nrmse mae medae mape smape wmape wape mase msle rmsle rmspe crps pinball deviance
    wer cer ter eer der mer wil mcd mindcf
    fid kid fvd lpips niqe brisque epe absrel sqrel silog hausdorff hd95 assd chamfer mpjpe ade fde minade minfde nme
"""
_HIGHER = """
    accuracy accuracies acc f1 f2 fbeta fscore fmeasure auc auroc auprc aucpr aupr prauc rocauc recall precision tpr
    mcc kappa qwk specificity sensitivity exactmatch likelihood loglikelihood loglik elbo nmi ari silhouette
    iou miou dice jaccard ap ar map pq oks pck mota hota idf1 psnr ssim msssim fsim vif inceptionscore clipscore
    bleu sacrebleu rouge rougel rougelsum meteor chrf cider spice bertscore bleurt comet sari mauve
    pesq stoi estoi sdr sisdr sisdri snr sisnr sisnri mos
    r2 rsquared explainedvariance spearman spearmanr spearmanrho pearson pearsonr kendall kendalltau corr corrcoef
    correlation concordance cindex ndcg dcg mrr hit hitrate
    reward rew return success winrate fitness
"""
# These count only where no other word does, as in accuracy/top1 but not top1_error.
_WEAKLY_LOWER = "l1 l2 ce cost distance divergence hinge huber"
_WEAKLY_HIGHER = "top em hr pass gini similarity"
_CLOCKS = "time times timestamp seconds second secs sec ms minutes hours duration elapsed runtime walltime clock eta"
_COUNTERS = """
    epoch epochs step steps iter iters iteration iterations batch batches samples examples tokens count num n
    timesteps episodes updates nupdates frames index fold seed rank size memory mem flos flops len length
"""
_RATES = "lr lrs learningrate fps sps throughput speed momentum epsilon"
BestIs = Literal["auto", "higher", "lower"]
Mode = Literal["min", "max"]


def _table(lower: str, higher: str) -> dict[str, Direction]:
    return {**dict.fromkeys(lower.split(), "lower"), **dict.fromkeys(higher.split(), "higher")}


_TERMS = _table(_LOWER, _HIGHER)


_WEAK_TERMS = _table(_WEAKLY_LOWER, _WEAKLY_HIGHER)


_NEGATED = re.compile(r"neg(ative)?(mean|median|root|max|log|brier|elbo)")  # as scikit-learn names its scorers


def is_loss(name: str) -> bool:
    return not set(_LOSSES.split()).isdisjoint(_terms(name)) and not _is_about_the_run(name)


@functools.lru_cache(maxsize=2**17)
def direction_of(name: str) -> Direction | None:
    """A loss is a loss, whatever it is made of. In any other name, the last known term decides."""
    found: Direction | None = "lower" if is_loss(name) else None
    for table in (_TERMS, _WEAK_TERMS):
        found = found or next((table[term] for term in _terms(name) if term in table), None)
    if found and _NEGATED.match("".join(read(name).words)):
        return "higher" if found == "lower" else "lower"
    if found is None and read(name).words == ("per",):  # the phone error rate, and otherwise a preposition
        return "lower"
    return found


def measures_the_model(name: str) -> bool:
    """False for a clock, a counter or a rate."""
    if _is_about_the_run(name):
        return False
    idle_words = f"{_CLOCKS} {_COUNTERS} {_RATES}".split()
    return direction_of(name) is not None or set(idle_words).isdisjoint(_terms(name))


def _is_about_the_run(name: str) -> bool:
    """As `loss_scale` and `loss_time` are, although they name a metric."""
    return not {*_CLOCKS.split(), "scale", "count"}.isdisjoint(read(name).words[-1:])


@functools.lru_cache(maxsize=2**17)
def _terms(name: str) -> tuple[str, ...]:
    """From the end of the name, and the longest first: `mIoU` is three words, and `AP50` is an `ap`."""
    words = [part for word in read(name).words for part in re.findall(r"[a-z]+\d*", word)]
    terms = []
    for end in range(len(words), 0, -1):
        for start in range(max(end - 3, 0), end):
            term = "".join(words[start:end])
            stem = term.rstrip("0123456789")
            terms += [term, stem]
            if len(stem) > 3:
                terms += [stem.removesuffix("s"), stem.removesuffix("es")]
    return tuple(terms)


def stated_direction(best_is: BestIs | None, mode: Mode | None) -> Direction | None:
    """The direction that these two arguments give, if any."""
    best_is = "auto" if best_is is None else best_is
    checks.choice("best_is", best_is, ("auto", "higher", "lower"))
    if mode is None:
        return None if best_is == "auto" else best_is
    checks.choice("mode", mode, ("min", "max"))
    direction: Direction = "lower" if mode == "min" else "higher"
    if best_is not in ("auto", direction):
        raise ValueError(f"mode={mode!r} contradicts best_is={best_is!r}. Give one of them.")
    return direction


def direction_of_object(metric: Any) -> Direction | None:
    higher = getattr(metric, "higher_is_better", None)
    if higher is None:
        return None
    return "higher" if higher else "lower"
