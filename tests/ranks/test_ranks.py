"""Real `torchrun` jobs of two gloo ranks on loopback, each with a time limit."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import s3
import scenarios
from kit import same_weights
from parts import DEVICE

import hooklib as hl

pytestmark = pytest.mark.xdist_group("torchrun")


def torchrun(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", scenarios.__file__, *arguments]
    paths = os.pathsep.join(sys.path)
    gpus = "0" if DEVICE == "cuda" else ""  # gloo lets two ranks share one
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as job:
        try:
            return job.communicate(timeout=100)[1]
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGQUIT)  # torchrun passes it on to the ranks
            return "It hung.\n" + job.communicate()[1]


def check(folder, name, log):
    outcomes = [path.read_text() for path in sorted(folder.glob(f"{name}.[01]"))]
    assert outcomes == ["ok", "ok"], "\n".join(outcomes) or f"It did not run to its end. {log[-1000:]}"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, torchrun(folder, *scenarios.SCENARIOS)


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_on_two_ranks(job, name):
    check(job[0], name, job[1])


def test_generated_jobs_resume_exactly(tmp_path):
    check(tmp_path, "generated_jobs_resume_exactly", torchrun(tmp_path, "generated_jobs_resume_exactly"))


def test_a_killed_job_resumes_exactly_and_also_as_one_process(tmp_path):
    for kind in ("plain", "sharded"):
        assert "Signal 9" in torchrun(tmp_path, "killed", kind)
        shutil.copytree(f"killed-{kind}", f"alone-{kind}")
        saved = hl.load_weights(f"alone-{kind}")
        start = (lambda event, saved=saved: same_weights(event.model, saved)) | hl.on(hl.ModelReady)
        with pytest.warns(hl.HooklibWarning, match="saved by 2 ranks and is resumed by 1"):
            history, _ = scenarios.resumable(kind, f"alone-{kind}", start)
        assert history["step"] == [5, 14, 24]
    same_weights(hl.load_weights("killed-plain"), hl.load_weights("killed-sharded"), rtol=1e-4, atol=1e-5)
    check(tmp_path, "resumed_after_the_kill", torchrun(tmp_path, "resumed_after_the_kill"))
    shard = next(max(Path("killed-sharded").iterdir()).glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.warns(hl.HooklibWarning, match="damaged"):
        hl.load_weights("killed-sharded")


def test_a_killed_job_resumes_from_a_store(tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("BUCKET", bucket)
    assert "Signal 9" in torchrun(tmp_path, "killed", "plain")
    assert s3.names(bucket)
    check(tmp_path, "resumed_from_a_store", torchrun(tmp_path, "resumed_from_a_store"))
