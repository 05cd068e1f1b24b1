"""Ways to leave a job, and what then comes of it beside the unbroken run. `compare(seed)` does all of it."""

import contextlib
import http.client
import io
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import attrs
import s3
import torch
import torch.distributed as dist
from jobs import Job
from parts import DEVICE, LOOPS

import hooklib as hl

KILLS = ["kill"] if DEVICE == "cpu" else []  # it is a forked child that dies, and that cannot use CUDA
WAYS = ("exception", "signal", *KILLS, "break", "full disk", "limit")
BREAKS_AT = ("top", "end", "top of a pass", "end of a pass", "in a plain loop")
# The manual lists these as out of reach, by the warning that they draw.
LISTED = {
    "an error cut off": "fit again after an error inside a pass",
    "Persistent workers": "persistent workers",
    "The run has stopped": "a stop at a limit that is raised later",
}


class Broken(Exception):
    pass


@attrs.define
class Breaker:
    """Does its harm once, at the tick of this number. A `break` waits for a place where a loop would have one."""

    way: str | None = None
    number: int = 0
    ticks: int = 0
    has_struck: bool = False

    def __call__(self, place="event"):
        self.ticks += 1
        if self.has_struck or self.way is None or self.ticks < self.number:
            return False
        if self.way == "break" and place not in BREAKS_AT:
            return False
        is_outside_the_run = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self.way.startswith("SIG") and dist.is_initialized() and is_outside_the_run:
            return False  # one rank would die at once, and torchrun would end the other
        self.has_struck = True
        if self.way == "exception":
            raise Broken
        if self.way == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.RLIM_INFINITY))
        if self.way in ("SIGTERM", "SIGINT", "SIGKILL") and (not dist.is_initialized() or dist.get_rank() == 1):
            signal.raise_signal(getattr(signal, self.way))
        return self.way == "break"


@attrs.define
class Comparison:
    words: str = ""
    differences: dict = attrs.Factory(dict)  # from the unbroken run
    losses: list = attrs.Factory(list)  # what should have been on disk, or have reached the user
    listed: str | None = None
    was_killed: bool = False
    left_a_torn_file: bool = False

    @property
    def verdict(self):
        return "exact" if not self.differences else "listed" if self.listed else "wrong"


@contextlib.contextmanager
def in_a_scratch_folder():
    """All ranks share it. Gives the warnings."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own,
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        folder = [own]
        if dist.is_initialized():
            dist.broadcast_object_list(folder)
        with contextlib.chdir(folder[0]):
            yield said
        if dist.is_initialized():
            dist.barrier()


def compare(seed, ways=WAYS, loops=LOOPS, folder="run"):
    """`folder` may be a URL. The unbroken job always saves to a disk."""
    with in_a_scratch_folder() as said:
        Path("unbroken").mkdir(exist_ok=True)
        with contextlib.chdir("unbroken"):
            unbroken = Job(seed, counter := Breaker(), loops)
            began = time.monotonic()
            unbroken.run("run")
        trial = _Trial(seed, loops, unbroken, counter.ticks, time.monotonic() - began, said, folder)
        said.clear()
        resumed = trial.break_and_resume(ways)
        result = trial.result
        _bring_to_the_disk(folder)
        wanted, got = unbroken.outcome() | _files("unbroken", unbroken), resumed.outcome() | _files(".", resumed)
    result.differences = {name: (wanted[name], got[name]) for name in wanted if wanted[name] != got[name]}
    messages = " ".join(str(warning.message) for warning in said)
    listed = [
        case for words, case in LISTED.items() if words in messages and ("limit" in case) == (trial.way == "limit")
    ]
    result.listed = next(iter(listed), None)
    result.words = f"seed {seed}: {result.words}; {unbroken}"
    return result


def _files(root, job):
    """What a user would ship or look at."""
    found = {"best": None, "log": None}
    if any(Path(root, "run").glob("top-*")):
        found["best"] = repr(
            {name: value.tolist() for name, value in hl.load_weights(Path(root, "run"), tag="top").items()}
        )
    if Path(root, "log.csv").exists():
        found["log"] = hl.History.load(Path(root, "log.csv"))["step"] == job.history["step"]
    return found


class _Trial:
    def __init__(self, seed, loops, unbroken, ticks, seconds, said, folder):
        self._folder = folder
        self.result = Comparison()
        self.way = None
        self._draw = random.Random(-seed - 1)
        self._new_job = lambda breaker: Job(seed, breaker, loops)
        self._unbroken = unbroken
        self._number = self._draw.randint(1, ticks)
        self._seconds = seconds
        self._said = said

    def break_and_resume(self, ways):
        is_trainer = self._unbroken.loop == "Trainer"
        self.way = self._draw.choice([way for way in ways if way != ("break" if is_trainer else "limit")])
        self.result.words = f"{self.way} at tick {self._number}"
        job = self._kill() if self.way == "kill" else self._leave()
        has_restored = self.way == "limit" and any(getattr(hook, "restore_best", False) for hook in job.hooks)
        is_at_a_safe_point = self.way == "signal" or (self.way == "break" and job.loop != "plain")
        if (is_trainer or is_at_a_safe_point) and job and not has_restored and self._draw.random() < 0.5:
            self.result.words += ", in the same process"
            job.run(self._folder)
            return job
        before = _furthest(self._folder)
        if self._folder != "run" and not dist.is_initialized():
            shutil.rmtree("run")
        job = self._new_job(Breaker())
        job.run(self._folder, resume=True)
        if _furthest(self._folder) < before and self.way != "limit":
            self.result.losses.append("the checkpoint that was furthest on")
        return job

    def _leave(self):
        way = self._draw.choice(["SIGTERM", "SIGINT"]) if self.way == "signal" else self.way
        breaker = Breaker(way, self._number)
        job = self._new_job(breaker)
        limit = _lower_limit(self._draw, self._unbroken) if way == "limit" else {}
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # in place of the process's death
        raised = None
        try:
            job.run(self._folder, **limit)
            time.sleep(0)  # where a signal lands that a `break` could not pass on
        except (Broken, SystemExit, KeyboardInterrupt, OSError) as error:
            raised = type(error)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGTERM, earlier)
        if breaker.has_struck:
            self._check_nothing_is_lost(job, raised)
        return job

    def _check_nothing_is_lost(self, job, raised):
        losses = self.result.losses
        is_over = job.history is not None and job.outcome() == self._unbroken.outcome()
        if self.way == "signal" and raised not in (SystemExit, KeyboardInterrupt) and not is_over:
            losses.append("the signal")
        was_told = raised is not None or any("Could not write" in str(warning.message) for warning in self._said)
        must_be_saved = self.way in ("signal", "break") or (self.way == "full disk" and not was_told)
        steps = job.tally.seen and sum(name == "OptimizerStepCompleted" for name, _ in job.tally.seen)
        if must_be_saved and steps and _furthest(self._folder, marked_too=True) < steps:
            losses.append(f"the updates up to {steps}")

    def _kill(self):
        """At a tick, in the middle of a write, or on a timer."""
        moment = self._draw.choice(["tick", "write", "timer"])
        share = self._draw.random()
        saves = max((int(path.name.split("-")[-3]) for path in Path("unbroken/run").glob("*.pt")), default=1)
        self.result.words += f" ({moment}, {share})"

        def doomed():
            os.setpgid(0, 0)
            job = self._new_job(Breaker("SIGKILL" if moment == "tick" else None, self._number))
            if moment == "write":
                die = _die_in_write if self._folder == "run" else _die_in_upload
                die(1 + int(share * saves), share * saves % 1)
            if moment == "timer":
                signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                signal.setitimer(
                    signal.ITIMER_REAL, share * (self._seconds + (self._folder != "run") * 0.04 * saves) + 1e-4
                )
            job.run(self._folder)
            os.kill(os.getpid(), signal.SIGKILL)

        child = multiprocessing.get_context("fork").Process(target=doomed)
        child.start()
        while child.is_alive():  # `join` would wait for its loader's workers too
            time.sleep(0.005)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        self.result.was_killed = child.exitcode == -signal.SIGKILL
        self.result.left_a_torn_file = any(Path("run").glob(".*.tmp")) or Path("uploading").exists()


def _die_in_write(number, share):
    """Let the write of this number get `share` of the way."""
    save = torch.save
    writes = []

    def dying(state, file):
        writes.extend([] if isinstance(file, io.BytesIO) else [file])
        if len(writes) < number:
            return save(state, file)
        save(state, whole := io.BytesIO())
        file.write(whole.getvalue()[: int(share * whole.tell())])
        file.flush()
        return os.kill(os.getpid(), signal.SIGKILL)

    torch.save = dying


def _die_in_upload(number, share):
    """Send `share` of the bytes of the upload of this number, on a connection that then breaks."""
    kind = type(s3.store())
    put_file = kind._put_file
    uploads = itertools.count(0)  # the first is the trial

    async def dying(store, source, path, **options):
        if next(uploads) < number:
            return await put_file(store, source, path, **options)
        content = Path(source).read_bytes()
        connection = http.client.HTTPConnection(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"))
        connection.request("PUT", f"/{path}", content[: int(share * len(content))], {"Content-Length": len(content)})
        Path("uploading").touch()
        return os.kill(os.getpid(), signal.SIGKILL)

    kind._put_file = dying
    kind.clear_instance_cache()


def _bring_to_the_disk(folder):
    if folder == "run":
        return
    if dist.is_initialized():
        dist.barrier()
    if not dist.is_initialized() or dist.get_rank() == 0:
        shutil.rmtree("run", ignore_errors=True)
        Path("run").mkdir()
        for name in s3.names(folder):
            s3.store().get_file(f"{folder}/{name}", f"run/{name}")
    if dist.is_initialized():
        dist.barrier()


def _furthest(folder, marked_too=False):
    """The step of the checkpoint that is furthest on, read without hooklib."""
    _bring_to_the_disk(folder)
    if dist.is_initialized():
        dist.barrier()
    checkpoints = [torch.load(path, weights_only=True) for path in Path("run").glob("*.pt")]
    if dist.is_initialized():
        dist.barrier()
    return max((one["position"]["step"] for one in checkpoints if marked_too or one["resumable"]), default=0)


def _lower_limit(draw, unbroken):
    """A limit adds a row with a validation, so it is put where the unbroken run has one."""
    rows = [row for row in unbroken.history.rows if row["epoch"]]
    steps = [row["step"] for row in rows]
    last_of_epoch = {row["epoch"]: row for row in rows}
    validated = [row for row in rows[:-1] if unbroken.val is None or "val_loss" in row]
    limits = [{"max_epochs": row["epoch"]} for row in validated if row is last_of_epoch[row["epoch"]]]
    seen = unbroken.tally.seen
    row_batches = [batch for name, batch in seen if name == "MetricsReported"][-len(rows) :] if rows else []
    at_updates = [row for row, n in zip(rows, row_batches, strict=True) if ("OptimizerStepCompleted", n) in seen]
    limits += [{"max_steps": row["step"]} for row in validated if row in at_updates and steps.count(row["step"]) == 1]
    return draw.choice(limits) if limits and not unbroken.has_two_phases else {}
