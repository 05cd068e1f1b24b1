"""Law 1. With hooks that only watch, a job runs as it does without hooklib."""

import pytest
import torch
from breaking import in_a_scratch_folder
from jobs import Job


def end_of(job):
    return job.weights(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_the_weights_and_the_random_stream_are_those_of_the_bare_job(first_seed):
    for seed in range(first_seed, first_seed + 20):
        with in_a_scratch_folder():
            bare = Job(seed, only_watching=True)
            bare.run_without_hooklib()
            expected = end_of(bare)
            watched = Job(seed, only_watching=True)
            watched.run("run")
        assert end_of(watched) == expected, f"seed {seed}: {watched}"
