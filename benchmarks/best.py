"""Scores the best weights of generated jobs again, as `restore_best` and `load_weights` give them."""

from __future__ import annotations

import argparse
import concurrent.futures
import math
import sys
from pathlib import Path

import torch

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/laws")]
from scored_jobs import Choices, rescore


def is_right(seed: int) -> bool:
    try:
        choices, earned, now = rescore(seed)
    except Exception as error:
        print(f"{Choices.draw(seed)} raised {error!r}", flush=True)
        return False
    wrong = {way: score for way, score in now.items() if not math.isclose(score, earned, rel_tol=1e-5)}
    if wrong:
        print(f"{choices} earned {earned}, and now {wrong}", flush=True)
    return not wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    jobs = parser.parse_args().jobs
    torch.set_num_threads(1)
    with concurrent.futures.ProcessPoolExecutor() as pool:
        right = sum(pool.map(is_right, range(jobs), chunksize=10))
    print(f"Of {jobs}: {right} earn their value again")
    sys.exit(right < jobs)
