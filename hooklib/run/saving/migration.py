"""Bringing a snapshot of an earlier format version up to today's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def upgraded(snapshot: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a later version only adds is left out, and has its default."""
    return with_a_count_of_passes(_with_all_of_the_rates(snapshot))


def with_a_count_of_passes(snapshot: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 2 kept more of `run.steps` in the position. It could save at the top of a pass, after reports."""
    passes = snapshot["position"].get("passes")
    if not isinstance(passes, Mapping):
        return snapshot
    own_loop = {"resume_at": "passes", "reports": passes["reports"], "had_rows_before": passes["had_rows_before"]}
    return {**snapshot, "position": {**snapshot["position"], "passes": passes["done"]}, "own_loop": own_loop}


def _with_all_of_the_rates(snapshot: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 2 knows more about the rates. None stands for what version 1 cannot tell."""
    if snapshot["version"] > 1:
        return snapshot
    asked = {field for decision in snapshot["history"]["decisions"] for field in decision["directive"]}
    return {
        **snapshot,
        "rates": {name: _rates(saved, snapshot["position"], asked) for name, saved in snapshot["rates"].items()},
    }


def _rates(saved: Mapping[str, Any], position: Mapping[str, Any], asked: set[str]) -> dict[str, Any]:
    epochs_done = position["epoch"] - 1 if position["in_epoch"] else position["epoch"]
    per_step = None
    if asked.isdisjoint(["restart_schedule", "skip_scheduler_step"]):
        per_step = {epochs_done: False, position["step"]: True}.get(saved["t"])
    base_is_as_built = asked.isdisjoint(["parameter_group_updates", "schedule"])
    groups = [
        group | {"built": group["base"] if base_is_as_built else None, "written": False} for group in saved["groups"]
    ]
    return {**saved, "groups": groups, "per_step": per_step, "loop_writes": 0}
