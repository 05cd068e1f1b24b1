"""The job of `overhead.py` under today's code and under an earlier commit's, in one process and in shuffled rounds."""

from __future__ import annotations

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import torch
from overhead import STOPWATCH, TIMED_STEPS, attached, by_hand, in_trainer
from paired import ratios, show

import hooklib


def earlier_package(commit: str, folder: Path) -> ModuleType:
    """That commit's package, under another name so that both can be imported."""
    root = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", commit, "hooklib"], cwd=root, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    package = (folder / "hooklib").rename(folder / "earlier")
    for path in package.rglob("*.py"):
        path.write_text(re.sub(r"\bhooklib\b", "earlier", path.read_text()))
    sys.path.insert(0, str(folder))
    return importlib.import_module("earlier")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=300)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        earlier = earlier_package(arguments.commit, Path(folder))
        rivals = {"hand-written loop, no hooks": by_hand(), "the same again (noise)": by_hand()}
        for name, package in {"today": hooklib, arguments.commit: earlier}.items():
            rivals[f"Trainer, {name}"] = in_trainer(package)
            rivals[f"attach, {name}"] = attached(package)
        results = ratios(rivals, arguments.rounds, STOPWATCH.read)
    show("CPU time, as a multiple of the hand-written loop's", results, TIMED_STEPS, "step")


if __name__ == "__main__":
    main()
