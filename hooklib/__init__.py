"""Functional hook composition for PyTorch training. Hooks decide, the loop acts."""

import importlib as _importlib
import typing as _typing

from hooklib import old_pickles as _old_pickles
from hooklib import schedules
from hooklib.backend.param_groups import apply_training_directive
from hooklib.core.access import StepIdentity, TrainingAccess
from hooklib.core.directives import (
    TrainingDirective,
    merge,
    restart_schedule,
    rollback,
    save,
    scale_lr,
    set_lr,
    skip_step,
    snapshot,
    stop,
)
from hooklib.core.errors import CheckpointError, DirectiveConflictError, HooklibWarning, MetricNotFoundError
from hooklib.core.events import (
    BackwardCompleted,
    BatchCompleted,
    BatchPrepared,
    CheckpointSaved,
    CheckpointSaving,
    EpochCompleted,
    EpochStarted,
    ForwardCompleted,
    GradientsClipped,
    GradientsUnscaled,
    LossComputed,
    MetricsKnown,
    MetricsReported,
    ModelReady,
    OptimizerStepCompleted,
    OptimizerStepStarting,
    RunCompleted,
    RunResumed,
    TrainingEvent,
    ValidationCompleted,
    WeightsNeeded,
    WeightsValidated,
)
from hooklib.core.hooks.builders import chain, saving_hook, static_hook_class, transformer
from hooklib.core.hooks.hook import Hook, StaticHook, TrainerHook, Transformer
from hooklib.core.registry import HookRegistry
from hooklib.core.transformers.conditions import Condition, all_of, any_of
from hooklib.core.transformers.gates import after, once, until, when
from hooklib.core.transformers.measuring import measure
from hooklib.core.transformers.payload import around, map_batch, map_loss, wrap_step
from hooklib.core.transformers.periodic import CallEvery, call_every
from hooklib.core.transformers.routing import capture, named, on, priority, runs_after
from hooklib.core.transformers.wrapping import catch, rank_zero_only
from hooklib.monitors.conditions import above, below, improved, plateau
from hooklib.monitors.extractor import MetricExtractor
from hooklib.monitors.filters import get_last, moving_average, trailing_mean
from hooklib.monitors.monitor import MetricMonitor
from hooklib.monitors.patience import share_of_remaining
from hooklib.monitors.plateaus import ChangeSchedulerOnPlateauCallback, ReduceLROnPlateau, RestartScheduleOnPlateau
from hooklib.monitors.prune import Prune, PruneCallback
from hooklib.monitors.save_best import SaveBest
from hooklib.monitors.stopping import EarlyStopping, EarlyStoppingCallback, KeepBest
from hooklib.schedules import (
    Constant,
    Cosine,
    Exponential,
    Polynomial,
    Schedule,
    Step,
    rescale,
    restart_at,
    then,
    warmup,
)

__version__ = "0.2.0"
__all__ = [
    "EMA",
    "SAM",
    "SWA",
    "BackwardCompleted",
    "BatchCompleted",
    "BatchPrepared",
    "CSVLogger",
    "CallEvery",
    "ChangeSchedulerOnPlateauCallback",
    "CheckpointError",
    "CheckpointSaved",
    "CheckpointSaving",
    "Condition",
    "Constant",
    "Cosine",
    "Decision",
    "DirectiveConflictError",
    "Distill",
    "EarlyStopping",
    "EarlyStoppingCallback",
    "EpochCompleted",
    "EpochStarted",
    "Exponential",
    "ForwardCompleted",
    "GradNorm",
    "GradientNoise",
    "GradientsClipped",
    "GradientsUnscaled",
    "History",
    "Hook",
    "HookRegistry",
    "HooklibWarning",
    "KeepBest",
    "LivePlot",
    "LossComputed",
    "Mean",
    "MetricExtractor",
    "MetricMonitor",
    "MetricNotFoundError",
    "MetricsKnown",
    "MetricsReported",
    "Mixup",
    "ModelReady",
    "OptimizerStepCompleted",
    "OptimizerStepStarting",
    "PeakMemory",
    "Polynomial",
    "ProgressBar",
    "Prune",
    "PruneCallback",
    "Recover",
    "ReduceLROnPlateau",
    "RestartScheduleOnPlateau",
    "Run",
    "RunCompleted",
    "RunResumed",
    "SaveBest",
    "Schedule",
    "SkipNonFinite",
    "StaticHook",
    "Step",
    "StepIdentity",
    "TensorBoardLogger",
    "Throughput",
    "Trainer",
    "TrainerHook",
    "TrainingAccess",
    "TrainingDirective",
    "TrainingEvent",
    "Transformer",
    "ValidationCompleted",
    "WeightsNeeded",
    "WeightsValidated",
    "above",
    "after",
    "all_of",
    "any_of",
    "apply_training_directive",
    "around",
    "attach",
    "behind",
    "below",
    "call_every",
    "capture",
    "catch",
    "chain",
    "compare",
    "dataset_metric",
    "evaluating",
    "freeze",
    "from_config",
    "get_last",
    "improved",
    "load_weights",
    "log_to",
    "map_batch",
    "map_loss",
    "measure",
    "merge",
    "moving_average",
    "named",
    "on",
    "once",
    "plateau",
    "priority",
    "rank_zero_only",
    "register_type",
    "replay",
    "rescale",
    "restart_at",
    "restart_schedule",
    "rollback",
    "runs_after",
    "save",
    "saving_hook",
    "scale_lr",
    "schedules",
    "set_lr",
    "share_of_remaining",
    "skip_step",
    "snapshot",
    "spike",
    "static_hook_class",
    "stop",
    "tensors",
    "then",
    "trailing_mean",
    "transformer",
    "unfreeze",
    "until",
    "vary",
    "warmup",
    "what_if",
    "when",
    "wrap_step",
]
_old_pickles.install(__all__)

# These load on first use, so that `import hooklib` is quick and does not import torch.
if _typing.TYPE_CHECKING:
    from hooklib import tensors
    from hooklib.algorithms.averaging import EMA, SWA
    from hooklib.algorithms.freezing import freeze, unfreeze
    from hooklib.algorithms.gauges import GradNorm, PeakMemory, Throughput
    from hooklib.algorithms.gradient_hooks import GradientNoise, SkipNonFinite
    from hooklib.algorithms.losses import Distill, Mixup
    from hooklib.algorithms.recover import Recover
    from hooklib.algorithms.sam import SAM
    from hooklib.algorithms.spikes import spike
    from hooklib.backend.checkpoints.loading import load_weights
    from hooklib.comparing.behind import behind
    from hooklib.comparing.compare import compare
    from hooklib.comparing.what_if import what_if
    from hooklib.config import from_config, register_type
    from hooklib.reporting.live import LivePlot
    from hooklib.reporting.loggers import CSVLogger, TensorBoardLogger, log_to
    from hooklib.reporting.progress import ProgressBar
    from hooklib.run.attach import attach
    from hooklib.run.evaluating import evaluating
    from hooklib.run.history.history import History
    from hooklib.run.history.journal import Decision
    from hooklib.run.replay import replay
    from hooklib.run.run import Run
    from hooklib.run.state.means import Mean
    from hooklib.run.varying import vary
    from hooklib.train.scoring.whole import dataset_metric
    from hooklib.train.trainer import Trainer
else:
    _ON_USE = {
        "algorithms.averaging": ["EMA", "SWA"],
        "algorithms.freezing": ["freeze", "unfreeze"],
        "algorithms.gauges": ["GradNorm", "PeakMemory", "Throughput"],
        "algorithms.gradient_hooks": ["GradientNoise", "SkipNonFinite"],
        "algorithms.losses": ["Distill", "Mixup"],
        "algorithms.recover": ["Recover"],
        "algorithms.sam": ["SAM"],
        "algorithms.spikes": ["spike"],
        "backend.checkpoints.loading": ["load_weights"],
        "comparing.behind": ["behind"],
        "comparing.compare": ["compare"],
        "comparing.what_if": ["what_if"],
        "config": ["from_config", "register_type"],
        "reporting.live": ["LivePlot"],
        "reporting.loggers": ["CSVLogger", "TensorBoardLogger", "log_to"],
        "reporting.progress": ["ProgressBar"],
        "run.attach": ["attach"],
        "run.evaluating": ["evaluating"],
        "run.history.history": ["History"],
        "run.history.journal": ["Decision"],
        "run.replay": ["replay"],
        "run.run": ["Run"],
        "run.state.means": ["Mean"],
        "run.varying": ["vary"],
        "train.scoring.whole": ["dataset_metric"],
        "train.trainer": ["Trainer"],
    }

    def __getattr__(name: str) -> object:
        if name == "tensors":
            return _importlib.import_module("hooklib.tensors")
        for module, names in _ON_USE.items():
            if name in names:
                return globals().setdefault(name, getattr(_importlib.import_module(f"hooklib.{module}"), name))
        raise AttributeError(f"module 'hooklib' has no attribute {name!r}", name=name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
