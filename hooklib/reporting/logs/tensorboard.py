"""Reading TensorBoard's event files, through its own reader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hooklib.core.errors import require
from hooklib.core.metric_names import read
from hooklib.reporting.logs import records
from hooklib.reporting.logs.epochs import Row

_EVENT_FILES = "*tfevents*"
_NOT_CURVES = ("hp_metric", "train/total_flos", "train/train_")  # Lightning's placeholder, and Transformers' summary
_KERAS_EPOCHS = "epoch_"  # which starts the tags whose steps are epochs

Scalars = dict[str, dict[int, float]]  # by tag and step


def holds_events(path: Path) -> bool:
    return any(path.rglob(_EVENT_FILES)) if path.is_dir() else path.match(_EVENT_FILES)


def rows(path: Path) -> list[Row]:
    """One row for each step. Of two values for one step, the later counts, as after a resume."""
    scalars = _of_one_run(path)
    counter = "step"
    if f"{_KERAS_EPOCHS}loss" in {tag.rpartition("/")[2] for tag in scalars} and "epoch" not in scalars:
        scalars = {tag.replace(_KERAS_EPOCHS, "", 1): values for tag, values in scalars.items() if _KERAS_EPOCHS in tag}
        counter = "epoch"
    by_step: dict[int, Row] = defaultdict(dict)
    for tag, values in scalars.items():
        name = "epoch" if read(tag).words == ("epoch",) else tag
        for step, value in values.items():
            by_step[step][name] = value
    table = [{counter: step} | row for step, row in sorted(by_step.items())]
    return records.from_memory(table, lambda index: f"{path.name}, {counter} {table[index][counter]}")


def _of_one_run(path: Path) -> Scalars:
    """A run may have a folder for each split, as Keras and `add_scalars` write it."""
    places = sorted({file.parent for file in path.rglob(_EVENT_FILES)}) if path.is_dir() else [path]
    found = {place: scalars for place in places if (scalars := _scalars(place))}
    if not found:
        raise ValueError(f"{path} has no scalars. Give the event file or folder of a run that logged some.")
    if len(found) == 1:
        return next(iter(found.values()))
    splits = {place: read(place.name).split for place in found}
    owners = {place.parent if splits[place] and place != path else place for place in found}
    named = [
        (f"{splits[place]}/{tag}" if place not in owners else tag, values)
        for place, scalars in found.items()
        for tag, values in scalars.items()
    ]
    if len(owners) > 1 or len(dict(named)) < len(named):
        some = ", ".join(str(place.relative_to(path)) for place in list(found)[:3])
        raise ValueError(f"{path} holds several runs, such as {some}. Give one, or give a list of them to compare.")
    return dict(named)


def _scalars(place: Path) -> Scalars:
    scalars: Scalars = defaultdict(dict)
    for tag, step, value in _points(place):
        if not tag.startswith(_NOT_CURVES):
            scalars[tag][step] = value
    return dict(scalars)


def _points(place: Path) -> Iterator[tuple[str, int, float]]:
    """PyTorch writes scalars, and TensorFlow tensors."""
    purpose = "Reading an event file"
    reader = require("tensorboard.backend.event_processing.event_accumulator", "tensorboard", purpose)
    arrays = require("tensorboard.util.tensor_util", "tensorboard", purpose)
    place.stat()  # which says so if it is not there
    events = reader.EventAccumulator(str(place), size_guidance={"scalars": 0, "tensors": 0}).Reload()
    for tag in events.Tags()["scalars"]:
        for point in events.Scalars(tag):
            yield tag, point.step, point.value
    for tag in events.Tags()["tensors"]:
        for point in events.Tensors(tag):
            value = arrays.make_ndarray(point.tensor_proto)
            if value.ndim == 0 and value.dtype.kind in "fiu" and not tag.startswith("_hparams_"):
                yield tag, point.step, float(value)
