"""Breaks generated jobs, resumes them, and compares each with its unbroken run."""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import functools
import gc
import logging
import sys
from pathlib import Path

import torch

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/laws")]
from breaking import WAYS, compare
from parts import LOADERS


def verdicts(ways: tuple[str, ...], bucket: str | None, seed: int) -> list[str]:
    try:
        comparison = compare(seed, ways, folder=f"{bucket}/{seed}" if bucket else "run")
    except Exception as error:
        print(f"seed {seed} raised {error!r}", flush=True)
        return ["wrong"]
    if comparison.verdict == "wrong" or comparison.losses:
        print(f"{[*comparison.differences, *comparison.losses]} at {comparison.words}", flush=True)
        return ["wrong"]
    verdict = f"listed: {comparison.listed}" if comparison.verdict == "listed" else comparison.verdict
    return [verdict] + ["killed"] * comparison.was_killed + ["killed in a write"] * comparison.left_a_torn_file


def count(seeds: range, ways: tuple[str, ...], bucket: str | None = None) -> int:
    """Returns how many were wrong."""
    torch.set_num_threads(1)
    logging.getLogger("hooklib").setLevel(logging.ERROR)
    for name in ("Accelerate", "Fabric"):  # their imports are slow, and the workers inherit them
        LOADERS[name](4, None)
    gc.freeze()
    with concurrent.futures.ProcessPoolExecutor() as pool:
        results = pool.map(functools.partial(verdicts, ways, bucket), seeds, chunksize=5)
        counts = collections.Counter(verdict for result in results for verdict in result)
    print(f"Of {len(seeds)}: {counts.pop('exact', 0)} exact, {counts['wrong']} wrong")
    for name in sorted(counts.keys() - {"wrong"}):
        print(f"  {counts[name]} {name}")
    return counts["wrong"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.exit(bool(count(range(arguments.first_seed, arguments.first_seed + arguments.jobs), WAYS)))
