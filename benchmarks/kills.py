"""Kills generated jobs with SIGKILL, resumes each, and compares it with its unbroken run.

A third of the kills strike at an event or a line of the loop, a third in the middle of a write, and a third on a timer.
"""

from __future__ import annotations

import argparse
import sys

from breaks import count

FIRST_SEED = 100_000  # beyond those of breaks.py

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    sys.exit(bool(count(range(FIRST_SEED, FIRST_SEED + parser.parse_args().kills), ("kill",))))
