"""Bringing a snapshot of an earlier format version up to today's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def upgraded(snapshot: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 2 knows more about the rates. None stands for what version 1 cannot tell."""
    if snapshot["version"] > 1:
        return snapshot
    asked = {field for decision in snapshot["history"]["decisions"] for field in decision["directive"]}
    return {
        **snapshot,
        "rates": {name: _rates(one, snapshot["position"], asked) for name, one in snapshot["rates"].items()},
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
    return {**saved, "groups": groups, "per_step": per_step, "loop_writes": 0, "written_over_a_cut": False}
