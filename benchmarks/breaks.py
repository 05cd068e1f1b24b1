"""Breaks random jobs, resumes them, and compares each with its unbroken run."""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from broken_runs import compare


def verdict(seed: int) -> str:
    torch.set_num_threads(1)
    try:
        comparison = compare(seed)
    except Exception as error:
        print(f"seed {seed} raised {error!r}", flush=True)
        return "raised"
    if comparison.verdict == "wrong":
        print(f"{list(comparison.differences)} differ at {comparison.words}", flush=True)
    return str(comparison.verdict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.jobs)
    with concurrent.futures.ProcessPoolExecutor() as pool:
        counts = collections.Counter(pool.map(verdict, seeds, chunksize=10))
    print(f"{counts['exact']} exact, {counts['warned']} not exact with a warning, {counts['wrong']} wrong in silence")
    sys.exit(f"{counts['raised']} raised" if counts["raised"] else bool(counts["wrong"]))


if __name__ == "__main__":
    main()
