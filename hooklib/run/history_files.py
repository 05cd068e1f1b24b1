"""A history as a JSON or CSV file."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from hooklib.backend import trees
from hooklib.reporting import logfiles, writing
from hooklib.run.history import History, dump_history, load_history

HEADER = {"format": "hooklib.history", "version": 1}


def save(history: History, path: str | os.PathLike[str]) -> None:
    target = Path(path)
    if target.suffix.lower() == ".csv":
        writing.replace_file(target, writing.as_csv(history.rows, history.columns))
    elif target.suffix.lower() == ".json":
        data = trees.mapped(_spelled_out, HEADER | dump_history(history))
        writing.replace_file(target, json.dumps(data, allow_nan=False, ensure_ascii=False, indent=1) + "\n")
    else:
        raise ValueError(f"{target.name}: end the name with .json for the whole history, or .csv for its rows.")


def load(path: str | os.PathLike[str]) -> History:
    content = logfiles.read(path)
    if isinstance(content, list):
        return History(content)
    if content.get("format") != HEADER["format"]:
        raise ValueError(f"{path} is JSON, but neither a history nor a log: it has no rows and no log_history.")
    if content.get("version") != HEADER["version"]:
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this hooklib reads up to version "
            f"{HEADER['version']}. Upgrade hooklib to open a newer one."
        )
    try:
        rows = [{name: _number(value) for name, value in row.items()} for row in content["rows"]]
        for directive in (decision["directive"] for decision in content["decisions"]):
            if "gradient_clip_norm" in directive:
                directive["gradient_clip_norm"] = _number(directive["gradient_clip_norm"])
        return load_history(content | {"rows": rows})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is a damaged history ({error!r}). Save it again from its run.") from error


def _spelled_out(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they are written as text."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _number(value: Any) -> Any:
    return value if isinstance(value, int | float) else float(value)
