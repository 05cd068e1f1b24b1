"""The checkpoints that hooks ask the Transformers `Trainer` for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from hooklib.adapters import Bridge, Saver
from hooklib.adapters.kept_folders import OWN_STATE, KeptFolders, unshare


class TrainerSaver(Saver):
    """The Trainer writes one checkpoint a step, once it has logged and evaluated. Until then, saves wait here.

    Args:
        folder: The Trainer's folder for this training.
        keep_last: How many of each tag to keep.
    """

    def __init__(self, trainer: Any, folder: Path, keep_last: int | None) -> None:
        self._trainer = trainer
        self._kept = KeptFolders(folder)
        self._keep_last = keep_last
        self._tags: list[str | None] = []
        self._best: list[str] = []  # their names
        self._dropped: list[str] = []  # once those are there

    @property
    def is_wanted(self) -> bool:
        return bool(self._tags or self._best)

    def next_path(self, tag: str | None, epoch: int, step: int) -> Path:
        return self.path_of(f"{tag or 'last'}-step{step}")

    def path_of(self, name: str) -> Path:
        return self._kept.path_of(name)

    def write(self, tag: str | None, path: Path | str | None, snapshot: Callable[[], Any]) -> None:
        self._tags.append(tag)

    def write_best(self, tag: str, path: Path | str | None, snapshot: Callable[[], Any]) -> None:
        self._best.append(Path(str(path)).name)

    def remove(self, path: Path | str) -> None:
        self._dropped.append(Path(path).name)

    def save(self, bridge: Bridge, write: Callable[[], None], is_the_trainers: bool) -> None:
        """Have the Trainer `write` its checkpoint, and keep it under the tags that wait."""
        step = self._trainer.state.global_step
        folder = self._kept.root / f"checkpoint-{step}"
        is_new = not folder.exists()
        bridge.on_first_rank(lambda: unshare(folder))
        with bridge.checkpointing():
            write()
        if is_new or is_the_trainers or self._tags:
            is_only_ours = not is_the_trainers and not self._tags
            bridge.on_first_rank(lambda: self._kept.mark_as_only_ours(folder, is_only_ours))
        for name in [*self._best, *(f"{tag}-step{step}" for tag in self._tags if tag)]:
            self._keep(bridge, folder, name)
        self._tidy_up(bridge)

    def save_the_end(self, bridge: Bridge) -> None:
        """The model as training has left it. It may have the best weights, so this is nothing to resume from."""
        trainer = self._trainer
        self._tags = [tag or "last" for tag in self._tags]
        for name in [*self._best, *(f"{tag}-step{trainer.state.global_step}" for tag in self._tags)]:
            self._keep(bridge, None, name)
        self._tidy_up(bridge)

    def _keep(self, bridge: Bridge, folder: Path | None, name: str) -> None:
        draft = self._kept.draft(name)
        has_its_weights = folder and bridge.scored_the_average(name) == bridge.scored_the_average()
        if folder:
            bridge.on_first_rank(lambda: self._kept.copy(folder, name))
        if not has_its_weights:
            bridge.on_first_rank(lambda: unshare(draft, "*model*"))
            self._trainer.save_model(str(draft), _internal_call=True)
        with bridge.checkpointing(name) if folder else nullcontext():
            if not folder or self._trainer.args.save_only_model:
                self._add_own_state(bridge, draft, bool(folder) and bridge.scored_the_average(name))
        bridge.on_first_rank(lambda: self._kept.finish(name))

    def _add_own_state(self, bridge: Bridge, draft: Path, is_the_average: bool) -> None:
        """What `load_weights` needs, where there is no optimizer.pt."""
        state = bridge.state_dict() | adapter_of(self._trainer)
        small = {key: state[key] for key in ("format", "version", "best_saves", "tied", "adapter") if key in state}

        def write() -> None:
            torch.save(small | {"averaged": {}, "is_the_average": is_the_average}, draft / OWN_STATE)
            if not (draft / "trainer_state.json").exists():
                self._trainer.state.save_to_json(str(draft / "trainer_state.json"))

        bridge.on_first_rank(write)

    def _tidy_up(self, bridge: Bridge) -> None:
        def delete() -> None:
            for tag in filter(None, self._tags):
                self._kept.keep_the_last(tag, self._keep_last)
            for name in self._dropped:
                self._kept.release(name, self._trainer.state.best_model_checkpoint)

        bridge.on_first_rank(delete)
        self._tags = []
        self._best = []
        self._dropped = []


def adapter_of(trainer: Any) -> dict[str, Any]:
    """For `load_weights`. PEFT's own file has these under names that `load_state_dict` does not know."""
    model = trainer.model
    if not hasattr(model, "peft_config") or trainer.args.fsdp or trainer.args.deepspeed:
        return {}
    weights = {
        name: value.detach()
        for name, value in model.state_dict(keep_vars=True).items()
        if getattr(value, "requires_grad", False) or model.peft_config.keys() & name.split(".")
    }
    return {"adapter": weights}
