"""`Remote`, `send` and the steering commands."""

import contextlib
import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kit import Slope, sgd

import hooklib as hl
from hooklib.remote import hook as remote_hook
from hooklib.remote.mailbox import Mailbox

SCRIPT = str(Path(__file__).with_name("steered.py"))
TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]


def shell(*arguments):
    return subprocess.run([sys.executable, "-m", "hooklib", *arguments], capture_output=True, text=True)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def in_a_process(loop, launcher=()):
    environment = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with subprocess.Popen([sys.executable, *launcher, SCRIPT, loop, "run"], env=os.environ | environment) as process:
        try:
            wait_for(lambda: Path("run/.hooklib-status.json").exists() or process.poll() is not None)
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("loop", "ranks"), [("in_trainer", 1), ("in_an_own_loop", 1), ("in_transformers", 1), ("in_trainer", 2)]
)
def test_a_run_is_shown_cut_saved_and_stopped_from_the_shell(loop, ranks):
    with in_a_process(loop, [*TWO_RANKS, "--rdzv-endpoint=127.0.0.1:0"] if ranks > 1 else []) as process:
        wait_for(lambda: json.loads(shell("show", "run", "--json").stdout)["metrics"])
        assert shell("show", "run").stdout.startswith("run: live, epoch ")
        assert "Remote  lr 0.125 -> 0.0625" in shell("lr", "run", "--scale", "0.5").stdout
        assert "save 'mine'" in shell("save", "run", "--tag", "mine").stdout
        assert "stop: enough" in shell("stop", "run", "--reason", "enough").stdout
        assert process.wait(60) == 0
    for rank in range(ranks):
        end = json.loads(Path(f"end-{rank}.json").read_text())
        (cut, *_), _, (saved, *_), (stopped, *_) = end["journal"]
        assert {hook for _, hook, _ in end["journal"]} == {"Remote"}
        assert end["weight"] == -0.125 * cut - 0.0625 * (stopped - cut)
    assert hl.load_weights("run", tag="mine")["w"] == -0.125 * cut - 0.0625 * (saved - cut)
    shown = json.loads(shell("show", "run", "--json").stdout)
    assert (shown["live"], shown["state"], shown["step"], shown["lr"]) == (False, "stopped", stopped, 0.0625)
    assert shown["checkpoints"]


def test_a_killed_run_is_not_waited_for():
    with in_a_process("in_an_own_loop") as process:
        with pytest.raises(ValueError, match="Another live run's Remote"):
            hl.attach([hl.Remote("run")])
        process.kill()
        wait_for(lambda: not Mailbox(Path("run")).is_live())
        answer = shell("stop", "run")
    assert (answer.returncode, answer.stderr[:31]) == (1, "hooklib: No run is live in run.")
    assert shell("show", "run").stdout.startswith("run: killed")


class Live:
    """A run in a thread of this process."""

    def __init__(self, *hooks, **options):
        self.model = Slope()
        self.optimizer = sgd(self.model, 1.0)
        self.run = hl.attach([hl.Remote("run"), *hooks], model=self.model, optimizer=self.optimizer, **options)
        self._is_wanted = True
        self._pool = ThreadPoolExecutor()

    def _train(self):
        with self.run:
            for _ in self.run.steps(10**6):
                self.optimizer.zero_grad()
                self.model(torch.ones(1)).backward()
                self.optimizer.step()
                time.sleep(0.001)
                if not self._is_wanted:
                    break

    def __enter__(self):
        self._training = self._pool.submit(self._train)
        return self

    def __exit__(self, *_):
        self._is_wanted = False
        self._training.result()

    def is_unchanged(self):
        return self.model.w.item() == -self.run.step and not self.run.history.decisions


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(remote_hook, "_PERIOD", 0.02)


def test_senders_at_once_are_each_obeyed_once():
    factors = [2.0**-power for power in range(1, 9)]
    with Live() as live, ThreadPoolExecutor(8) as pool:
        decisions = list(pool.map(lambda factor: hl.send("run", hl.scale_lr(factor)), factors))
    assert [decision.directive for decision in decisions] == list(map(hl.scale_lr, factors))
    assert sorted(decisions, key=lambda decision: decision.step) == live.run.history.decisions
    assert live.optimizer.param_groups[0]["lr"] == 2.0**-36


def test_a_new_rate_is_saved():
    with Live(checkpoint_dir="run"):
        decision = hl.send("run", hl.set_lr(0.25))
        wait_for(lambda: list(Path("run").glob("*.pt")))
        (path,) = Path("run").glob("*.pt")
        assert path.name.endswith(f"step{decision.step}.pt")
    model = Slope()
    with hl.attach([], model=model, optimizer=(optimizer := sgd(model, 1.0)), resume=path):
        assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    ("directive", "why"),
    [
        (hl.save(), "nowhere to save"),
        (hl.scale_lr(0.5, group="head"), "head"),
        (hl.scale_lr(1e300), "may go up to 1000"),
        (hl.set_lr(1e39), "may go up to 1000"),
        (hl.skip_step(), "one of stop, save"),
        (hl.TrainingDirective(parameter_group_updates={"all": {"momentum": 0.5}}), "one of stop, save"),
        (hl.stop("long" * 9999), "may have 4096 bytes"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_to_the_sender(directive, why):
    with Live() as live, pytest.raises(ValueError, match=why):
        hl.send("run", directive)
    assert live.is_unchanged()


def test_a_command_that_conflicts_with_a_hook_does_not_end_the_run():
    with Live(hl.set_lr(1.0) | hl.on(hl.OptimizerStepCompleted)) as live, pytest.raises(ValueError, match="both"):
        hl.send("run", hl.set_lr(0.5))
    assert live.model.w.item() == -live.run.step


def test_malformed_commands_are_answered():
    contents = [
        *(b"", b"\xff\0", b"[]", b"7", b"{}", b"[" * 4000, b"0" * 10**7, b'{"reason": 5, "stop_after_step": true}'),
        *(b'{"lr_scales": [[NaN]]}', b'{"lr_scales": [["2"]]}', b'{"lr_scales": 1}', b'{"save_tags": ["../x"]}'),
        *(b'{"schedule": "print"}', b'{"parameter_group_updates": {"all": {"lr": "x"}}}', b'{"stop_after_step": 1}'),
        b'{"lr_scales": [[1%s]]}' % (b"0" * 400),
    ]
    with Live() as live:
        os.mkfifo("run/.hooklib-command-pipe")
        Path("run/save").mkdir()
        Path("run/stop").write_text("the user's own")
        for number, content in enumerate(contents):
            Path("draft").write_bytes(content)
            Path("draft").rename(f"run/.hooklib-command-{number}")
        wait_for(lambda: len(list(Path("run").glob(".hooklib-answer-*"))) == len(contents), 20)
    assert all("refusal" in path.read_text() for path in Path("run").glob(".hooklib-answer-*"))
    assert live.is_unchanged()
    assert Path("run/stop").exists()


def test_touching_files_and_those_that_were_left():
    Path("run").mkdir()
    Path("run/stop").touch()
    with pytest.warns(hl.HooklibWarning, match="1 command in .* came before"):
        live = Live(checkpoint_dir="run")
    with live:
        Path("run/save").touch()
        wait_for(lambda: list(Path("run").glob("*.pt")))
        assert not live.run.stopped
        Path("run/stop").touch()
        wait_for(lambda: live.run.stopped)


def test_at_the_timeout_the_command_is_withdrawn():
    live = Live()
    with pytest.raises(TimeoutError, match="withdrawn"):
        hl.send("run", hl.stop(), timeout=0.1)
    with live:
        wait_for(lambda: live.run.step > 100)
    assert live.is_unchanged()


def test_a_deleted_folder_ends_nothing_and_serves_again_once_it_is_back():
    with Live() as live:
        Path("run").rename("moved")
        shutil.rmtree("moved", ignore_errors=True)
        with pytest.raises(ProcessLookupError, match="No run is live"):
            hl.send("run", hl.stop())
        time.sleep(0.3)
        Path("run").mkdir()
        wait_for(Mailbox(Path("run")).is_live)
        assert hl.send("run", hl.stop("back")).step == live.run.step


def test_a_sender_hears_of_a_run_that_ends_while_it_waits():
    live = Live()
    threading.Timer(0.2, live.run.close).start()
    with pytest.raises(ProcessLookupError, match="did not take"):
        hl.send("run", hl.stop())


def test_it_is_an_ordinary_hook():
    with hl.attach([hl.Remote("idle")], optimizer=(optimizer := sgd(Slope()))):
        optimizer.step()  # and no row, which draws no warning
    remote = hl.Remote("run")
    hl.replay([remote], {"loss": [1.0]})
    assert not Path("run").exists()
    hl.attach([remote])
    with hl.attach([hl.Remote("run")]):  # as a set-up cell that is run twice
        assert repr(pickle.loads(pickle.dumps(remote))) == repr(copy.deepcopy(remote)) == "Remote('run')"
    assert not Mailbox(Path("run")).is_live()
