"""Kills generated jobs with SIGKILL, resumes each, and compares it with its unbroken run.

A third of the kills strike at an event or a line of the loop, a third in the middle of a write, and a third on a timer.
"""

from __future__ import annotations

import argparse
import sys

from breaks import count

# isort: split
import s3  # of the tests, which breaks.py has found

FIRST_SEED = 100_000  # beyond those of breaks.py

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--kills-in-a-store", type=int, default=200, help="against moto's S3 server on this machine")
    options = parser.parse_args()
    print("On a disk")
    wrong = count(range(FIRST_SEED, FIRST_SEED + options.kills), ("kill",))
    print("In a store")
    with s3.serving() as server:
        wrong += count(range(FIRST_SEED, FIRST_SEED + options.kills_in_a_store), ("kill",), server.new_bucket())
    sys.exit(bool(wrong))
