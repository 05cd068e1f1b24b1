"""Law 1. With hooks that only watch, a job runs as it does without hooklib."""

import multiprocessing
import random
import signal

import pytest
import torch
from breaking import in_a_scratch_folder
from jobs import Job
from kit import batches, mlp, same_weights, sgd, trainer
from parts import DEVICE
from torch.nn.functional import cross_entropy


def end_of(job):
    return job.weights(), torch.get_rng_state().tolist(), torch.rand(3, device=DEVICE).tolist()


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


def handlers_in_a_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:  # which ends its workers by SIGTERM
        return pool.apply(names_of_the_handlers)


def names_of_the_handlers():
    return [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.mark.parametrize("seed", range(10))
def test_a_child_process_and_the_script_keep_their_signal_handlers(seed):
    def tick(place="event"):
        ticks.append(place)
        seen.extend([handlers_in_a_child()] if len(ticks) == 30 else [])

    ticks, seen, before = [], [], names_of_the_handlers()
    Job(seed, tick, only_watching=True).run("run")
    assert [*seen, names_of_the_handlers()] == [before, before]


@pytest.mark.parametrize("seed", range(20))
def test_accumulation_and_validation_over_masked_labels_are_those_of_one_big_batch(seed):
    draw = random.Random(seed)
    data = [(inputs, targets.clone()) for inputs, targets in batches(draw.randint(2, 4), 6, seed)]
    for _, targets in data:
        targets[: draw.randint(0, 5)] = -100
    inputs, targets = map(torch.cat, zip(*data, strict=True))
    optimizer = sgd(reference := mlp())
    cross_entropy(reference(inputs), targets).backward()
    optimizer.step()
    history = (fitted := trainer(accumulate=len(data))).fit(data, data, max_epochs=1)
    same_weights(fitted.model, reference, rtol=1e-5, atol=1e-6)
    assert history["val_loss"] == pytest.approx([cross_entropy(reference(inputs), targets).item()])
