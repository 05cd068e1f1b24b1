"""Functional hook composition for PyTorch training. Hooks decide, the loop acts."""

import importlib as _importlib
import typing as _typing

from hooklib import schedules
from hooklib.core.chains import chain
from hooklib.core.composition import Transformer, transformer
from hooklib.core.directives import TrainingDirective, merge, restart_schedule, save, scale_lr, skip_step, stop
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
    MetricsReported,
    ModelReady,
    OptimizerStepCompleted,
    OptimizerStepStarting,
    RunCompleted,
    StepIdentity,
    TrainingAccess,
    TrainingEvent,
    ValidationCompleted,
)
from hooklib.core.gates import after, once, until, when
from hooklib.core.hooks import Hook, StaticHook, TrainerHook, saving_hook, static_hook_class
from hooklib.core.param_groups import apply_training_directive
from hooklib.core.payload import around, map_batch, map_loss, wrap_step
from hooklib.core.periodic import CallEvery, call_every
from hooklib.core.registry import HookRegistry
from hooklib.core.transformers import capture, catch, named, on, priority, rank_zero_only, runs_after
from hooklib.monitors.conditions import all_of, any_of, improved, plateau
from hooklib.monitors.extractor import MetricExtractor
from hooklib.monitors.filters import get_last, moving_average, trailing_mean
from hooklib.monitors.monitor import MetricMonitor
from hooklib.monitors.plateaus import ChangeSchedulerOnPlateauCallback, ReduceLROnPlateau, RestartScheduleOnPlateau
from hooklib.monitors.prune import Prune, PruneCallback
from hooklib.monitors.stopping import EarlyStopping, EarlyStoppingCallback, KeepBest
from hooklib.schedules import Constant, Cosine, Exponential, Polynomial, Schedule, Step, rescale, restart_at, warmup

__version__ = "0.1.0"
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
    "MetricsReported",
    "Mixup",
    "ModelReady",
    "OptimizerStepCompleted",
    "OptimizerStepStarting",
    "Polynomial",
    "ProgressBar",
    "Prune",
    "PruneCallback",
    "ReduceLROnPlateau",
    "RestartScheduleOnPlateau",
    "Run",
    "RunCompleted",
    "Schedule",
    "SkipNonFinite",
    "StaticHook",
    "Step",
    "StepIdentity",
    "TensorBoardLogger",
    "Trainer",
    "TrainerHook",
    "TrainingAccess",
    "TrainingDirective",
    "TrainingEvent",
    "Transformer",
    "ValidationCompleted",
    "after",
    "all_of",
    "any_of",
    "apply_training_directive",
    "around",
    "attach",
    "call_every",
    "capture",
    "catch",
    "chain",
    "freeze",
    "from_config",
    "get_last",
    "improved",
    "load_weights",
    "log_to",
    "map_batch",
    "map_loss",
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
    "runs_after",
    "save",
    "saving_hook",
    "scale_lr",
    "schedules",
    "skip_step",
    "static_hook_class",
    "stop",
    "trailing_mean",
    "transformer",
    "unfreeze",
    "until",
    "warmup",
    "when",
    "wrap_step",
]  # fmt: skip

# These load on first use, so that `import hooklib` is quick and does not import torch.
if _typing.TYPE_CHECKING:
    from hooklib.algorithms.averaging import EMA, SWA
    from hooklib.algorithms.freezing import freeze, unfreeze
    from hooklib.algorithms.gradient_hooks import GradientNoise, SkipNonFinite
    from hooklib.algorithms.losses import Distill, Mixup
    from hooklib.algorithms.sam import SAM
    from hooklib.backend.checkpoints.folder import load_weights
    from hooklib.config import from_config, register_type
    from hooklib.reporting.live import LivePlot
    from hooklib.reporting.loggers import CSVLogger, TensorBoardLogger, log_to
    from hooklib.reporting.progress import ProgressBar
    from hooklib.run.agreement import Mean
    from hooklib.run.attach import attach
    from hooklib.run.history import History
    from hooklib.run.journal import Decision
    from hooklib.run.replay import replay
    from hooklib.run.run import Run
    from hooklib.train.trainer import Trainer
else:
    _ON_USE = {
        "algorithms.averaging": ["EMA", "SWA"],
        "algorithms.freezing": ["freeze", "unfreeze"],
        "algorithms.gradient_hooks": ["GradientNoise", "SkipNonFinite"],
        "algorithms.losses": ["Distill", "Mixup"],
        "algorithms.sam": ["SAM"],
        "backend.checkpoints.folder": ["load_weights"],
        "config": ["from_config", "register_type"],
        "reporting.live": ["LivePlot"],
        "reporting.loggers": ["CSVLogger", "TensorBoardLogger", "log_to"],
        "reporting.progress": ["ProgressBar"],
        "run.agreement": ["Mean"],
        "run.attach": ["attach"],
        "run.history": ["History"],
        "run.journal": ["Decision"],
        "run.replay": ["replay"],
        "run.run": ["Run"],
        "train.trainer": ["Trainer"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _ON_USE.items():
            if name in names:
                return globals().setdefault(name, getattr(_importlib.import_module(f"hooklib.{module}"), name))
        raise AttributeError(f"module 'hooklib' has no attribute {name!r}", name=name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
