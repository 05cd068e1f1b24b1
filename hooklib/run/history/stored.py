"""A history's data as a JSON or CSV file."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hooklib.backend import trees
from hooklib.core import checks
from hooklib.core.text import writing
from hooklib.reporting import views
from hooklib.reporting.logs import reading as logs

T = TypeVar("T")
HEADER = {"format": "hooklib.history", "version": 2}
_NUMBER = "hooklib.number"
_ONLY_ROWS: dict[str, Any] = {"decisions": [], "stop_reason": None, "notes": [], "timings": {}}


def save(data: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    target = checks.local_path("A history's path", path)
    if target.suffix.lower() == ".csv":
        writing.replace_file(target, writing.as_csv(data["rows"], views.columns(data["rows"])))
    elif target.suffix.lower() == ".json":
        summary = trees.tree_map(_marked, data["summary"])
        content = trees.tree_map(_spelled_out, {**HEADER, **data, "summary": summary})
        writing.replace_file(target, json.dumps(content, allow_nan=False, ensure_ascii=False, indent=1) + "\n")
    else:
        raise ValueError(f"{target.name}: end the name with .json for the whole history, or .csv for its rows.")


def load(path: str | os.PathLike[str], build: Callable[[Mapping[str, Any]], T]) -> tuple[T, bool]:
    """What `build` makes of a file's data, and whether hooklib wrote the file."""
    content = logs.read(path)
    if isinstance(content, list):
        return build(_ONLY_ROWS | {"rows": content}), False
    if content["format"] == logs.OWN_TABLE:
        return build(_ONLY_ROWS | {"rows": content["rows"]}), True
    if content.get("format") != HEADER["format"]:
        raise ValueError(f"{path} is JSON, but neither a history nor a log: it has no rows and no log_history.")
    if content.get("version") not in (1, HEADER["version"]):
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this hooklib reads up to version "
            f"{HEADER['version']}. Upgrade hooklib to open a newer one."
        )
    try:
        rows = [{name: _number(value) for name, value in row.items()} for row in content["rows"]]
        for directive in (decision["directive"] for decision in content["decisions"]):
            if "gradient_clip_norm" in directive:
                directive["gradient_clip_norm"] = _number(directive["gradient_clip_norm"])
        summary = trees.tree_map(_unmarked, content.get("summary", {}), is_leaf=_is_marked)
        return build(content | {"rows": rows, "summary": summary}), True
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is a damaged history ({error!r}). Save it again from its run.") from error


def plain_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON holds it. Tensors and arrays become numbers and lists, and any other object its text."""
    return {str(name): _plain(value) for name, value in summary.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return plain_summary(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)


def _marked(value: Any) -> Any:
    """A summary may hold the text "NaN" too."""
    return {_NUMBER: value} if isinstance(value, float) and not math.isfinite(value) else value


def _is_marked(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {_NUMBER}


def _unmarked(value: Any) -> Any:
    return float(value[_NUMBER]) if _is_marked(value) else value


def _spelled_out(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they are written as text."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _number(value: Any) -> Any:
    return value if isinstance(value, int | float) else float(value)
