"""What `log_to` must know of MLflow and W&B, for them to take every row."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Row = Mapping[str, Any]
Send = Callable[[Row, int], Any]


def sender_for(function: Callable[..., Any], earlier_rows: Iterable[Row]) -> Send:
    """The function of a row and its step that calls `function`."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    name = getattr(function, "__name__", "")
    if package == "wandb" and name in ("log", "wandb.log"):
        return _Wandb(getattr(function, "__self__", None))
    if package == "mlflow" and name == "log_metrics":
        return _Mlflow(function, earlier_rows)
    return lambda row, step: function(row, step=step)


class _Wandb:
    """W&B drops a row whose step is behind its own counter, and merges rows of one step."""

    def __init__(self, run: Any) -> None:
        self._run = run  # None if the hook was built before `wandb.init`
        self._last = -1

    def __call__(self, row: Row, step: int) -> None:
        wandb = sys.modules["wandb"]
        is_live = self._run is not None and not getattr(self._run, "_is_finished", False)
        run = self._run if is_live else wandb.run
        if run is None:
            raise ValueError("log_to(wandb.log) has no W&B run to write to. Call wandb.init() before training.")
        self._last = max(step, run.step, self._last + 1)
        run.log({**row, "step": step}, step=self._last, commit=True)


class _Mlflow:
    """MLflow refuses some characters. Its file store keeps a metric as a file, so `lr` cannot stand beside `lr/0`."""

    def __init__(self, function: Callable[..., Any], earlier_rows: Iterable[Row]) -> None:
        self._function = function
        self._names: dict[str, str] = {}
        uri = sys.modules["mlflow"].get_tracking_uri()
        self._uses_files = uri.startswith("file:") or ("://" not in uri and not uri.startswith("databricks"))
        for row in earlier_rows:
            self._renamed(row)

    def __call__(self, row: Row, step: int) -> None:
        self._function(self._renamed(row), step=step)

    def _renamed(self, row: Row) -> dict[str, Any]:
        for name in row:
            if name not in self._names:
                self._names[name] = self._free_name(name)
        return {self._names[name]: value for name, value in row.items()}

    def _free_name(self, name: str) -> str:
        taken = self._names.values()
        name = re.sub(r"[^\w\-./: ]", "_", name.replace("@", "_at_"))
        if self._uses_files and any(name.startswith(f"{other}/") for other in taken):
            name = name.replace("/", "_")
        while name in taken or (self._uses_files and any(other.startswith(f"{name}/") for other in taken)):
            name += "_"
        return name
