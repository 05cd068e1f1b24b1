"""Law 5. The rate in the history is the one by which a weight moved, and each line of the journal has its effect."""

import math
import re
from pathlib import Path

import pytest
from breaking import in_a_scratch_folder
from jobs import Job
from probes import Probed

import hooklib as hl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Witness:
    """What a job has really done."""

    def __init__(self, seed):
        self.job = job = Job(seed, probe=Probed)
        self.updates = job.optimizers[-1].updates
        self.attempts = []  # for each, how many updates there had been
        self.epoch_starts = {0: 0}
        job.hooks += [self._attempt | hl.on(hl.OptimizerStepStarting), self._start | hl.on(hl.EpochStarted)]

    def _attempt(self, event):
        self.attempts.append(len(self.updates))

    def _start(self, event):
        self.epoch_starts[event.epoch] = len(self.updates)

    def check_rows(self):
        for row in self.job.history:
            if row["step"] > self.epoch_starts[row["epoch"]]:
                shown = [row[name] for name in row if name.partition("/")[0] == "lr"][-1]
                assert shown == pytest.approx(self.updates[row["step"] - 1].rate), row

    def check_rates(self):
        """Without a schedule, the journal alone says what the rate is."""
        rate, decisions = 0.05, list(self.job.history.decisions)
        for step, update in enumerate(self.updates):
            while decisions and decisions[0].step <= step:
                directive = decisions.pop(0).directive
                rate = directive.parameter_group_updates.get("all", {}).get("lr", rate)
                rate *= math.prod(scale.factor for scale in directive.lr_scales)
            assert update.rate == pytest.approx(rate), step

    def check(self, decision):
        directive, step = decision.directive, decision.step
        later = self.updates[step:]
        if directive.stop_after_step:
            assert max(self.epoch_starts) <= max(decision.epoch, 1)
            assert len(later) <= 1 or self.job.loop == "plain"
        if directive.skip_optimizer_step and later:
            assert self.attempts.count(step) > 1
        if directive.gradient_clip_norm and later and self.attempts.count(step) == 1:
            assert later[0].norm <= directive.gradient_clip_norm * 1.001
        for tag in filter(None, directive.save_tags):
            assert list(Path("run").glob(f"{tag}-*.pt"))
        if directive.rollback_tags and len(later) > 1:
            back_to = int(re.search(r"to step (\d+)", decision.reason)[1])
            assert self.updates[back_to].weights in [update.weights for update in later[:2]]


@pytest.mark.parametrize("first_seed", range(0, 200, 25))
def test_the_history_and_the_journal_are_true(first_seed):
    for seed in range(first_seed, first_seed + 25):
        with in_a_scratch_folder():
            witness = Witness(seed)
            job = witness.job
            if job.settings.get("turns"):  # then the steps are the first optimizer's, which may be frozen
                continue
            job.run("run")
            try:
                witness.check_rows()
                if job.schedule == "none" and {"set_lr", "scale_lr"} - {*job.names}:  # in one event, set comes first
                    witness.check_rates()
                for decision in job.history.decisions:
                    witness.check(decision)
            except AssertionError as error:
                error.add_note(f"seed {seed}: {job}\n{job.history}")
                raise
