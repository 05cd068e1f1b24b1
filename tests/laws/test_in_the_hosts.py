"""The laws in Lightning, Transformers, Ignite, skorch and Keras."""

import pytest
from breaking import in_a_scratch_folder
from hosted_jobs import HOSTS, STEPS, Broken, InKeras, InSkorch, score
from jobs import UNREPEATABLE

SEEDS = range(6)
every_host = pytest.mark.parametrize("host", HOSTS)


def finished(job, folder="run", **options):
    job.run(folder, **options)
    return job


@every_host
def test_watching_changes_nothing(host):
    for seed in SEEDS:
        with in_a_scratch_folder():
            bare = finished(host(seed, only_watching=True, with_hooks=False), "bare")
            assert finished(host(seed, only_watching=True)).weights() == bare.weights(), seed


@every_host
def test_the_best_is_what_was_scored_and_the_logs_show_what_happened(host):
    for seed in SEEDS:
        with in_a_scratch_folder():
            job = finished(host(seed))
            assert score(job.best()) == pytest.approx(min(job.history["val_loss"]), rel=1e-5), seed
        logged = {name: [log[name] for log in job.logs if name in log] for name in ("lr", "epoch_lr", "level")}
        assert logged["level"][-1] == job.history["level"][-1]
        if logged["epoch_lr"]:
            assert logged["epoch_lr"] == pytest.approx(job.history["lr"]), seed
        if host is InKeras:
            continue
        rates = [update.rate for update in job.optimizer.updates]
        assert job.history["lr"][-1] == pytest.approx(rates[-1]), seed
        cuts_in_steps = any(
            decision.directive.lr_scales and decision.step % STEPS for decision in job.history.decisions
        )
        if len(logged["lr"]) == len(rates) and not cuts_in_steps:
            assert logged["lr"] == pytest.approx(rates), seed


def outcome(job):
    validated = [row for row in job.history if "val_loss" in row]
    rows = [{name: row[name] for name in row if name not in (*UNREPEATABLE, "train_loss")} for row in validated]
    return job.weights(), rows, list(map(str, job.history.decisions))


@pytest.mark.parametrize("host", [host for host in HOSTS if host is not InSkorch])
def test_broken_equals_unbroken(host):
    for seed in SEEDS:
        with in_a_scratch_folder():
            unbroken = finished(host(seed), "unbroken")
            with pytest.raises(Broken):
                host(seed, broken_at=5 + seed % 4).run("run")
            assert outcome(finished(host(seed), resume=True)) == outcome(unbroken), (seed, unbroken.hooks)
