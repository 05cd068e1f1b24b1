"""Set-up for the tests, and for the examples in docstrings."""

import contextlib
import doctest
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import hooklib as hl

sys.path[:0] = [str(Path(__file__).parent / folder) for folder in ("tests", "tests/adapters", "tests/laws")]
os.environ.setdefault("MPLBACKEND", "agg")
os.environ["KERAS_BACKEND"] = "torch"
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
with contextlib.suppress(ImportError):  # the CUDA tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
    settings.load_profile("seeded")


def pytest_collection_finish():
    """Or each full garbage collection walks all that torch and the hosts have imported, which takes a second."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def s3_server():
    import s3

    with s3.serving() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """The URL of a new one."""
    s3_server.reset()
    return s3_server.new_bucket()


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if isinstance(example := getattr(request.node, "dtest", None), doctest.DocTest):
        model = torch.nn.Linear(4, 3)
        batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(4)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        example.globs.update(hl=hl, torch=torch, model=model, optimizer=optimizer)
        example.globs.update(train=batches[:3], val=batches[3:], loss_fn=torch.nn.functional.cross_entropy)
