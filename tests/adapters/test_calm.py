"""Updates that concern no hook take a short way. Whatever comes after a few of them must still be obeyed."""

import pytest
import torch
from kit import Slope, sgd

import hooklib as hl
from hooklib.adapters import Bridge, Host, Saver
from hooklib.core.errors import RefusedError

HOST = Host(
    "a loop",
    sends=(*Host.UPDATE_EVENTS, hl.BatchCompleted),
    obeys=("stop_after_step", "save_tags", *Host.UPDATE_DIRECTIVES),
)


class Job(Saver):
    """Each update moves the weight down by its rate. `moves` has how far each one did."""

    def __init__(self, *hooks, has_closure=False, model=None, optimizer=None, **options):
        self.model = model or Slope()
        self.optimizer = optimizer or sgd(self.model, 1.0)
        self.bridge = Bridge(hooks, HOST, saver=self, model=self.model, optimizer=self.optimizer, **options)
        self.has_closure = has_closure
        self.moves = []
        self.saved_at = []
        self.bridge.begin()
        self.bridge.start_epoch(1)
        self.train(3)

    def write(self, tag, path, snapshot):
        self.saved_at.append(self.bridge.run.step)

    def train(self, count, in_the_pass=lambda: None):
        def closure():
            self.optimizer.zero_grad()
            in_the_pass()
            self.model(torch.ones(1)).backward()

        for _ in range(count):
            before = self.model.w.item()
            self.bridge.count_batch()
            if self.has_closure:
                self.optimizer.step(closure=closure)
            else:
                closure()
                self.optimizer.step()
            self.moves.append(before - self.model.w.item())
            if self.bridge.has_work:
                self.bridge.complete_batch(0.0)
                self.bridge.settle()

    def order(self, directive):
        self.bridge.run.hooks.register((lambda event: directive) | hl.on(hl.ModelReady))

    def report(self):
        self.bridge.hold({"loss": 1.0})
        self.bridge.add_row(mid_epoch=True)


def at_a_row(directive):
    return (lambda event: directive) | hl.on(hl.MetricsReported)


either_step = pytest.mark.parametrize("has_closure", [False, True])


@either_step
def test_a_calm_update_is_counted_and_follows_the_schedule(has_closure):
    job = Job(has_closure=has_closure, scheduler=lambda base, t: base / 2**t, schedule_unit="step")
    assert job.bridge._run.pending.is_calm
    assert job.moves == [1, 0.5, 0.25]
    assert (job.bridge.run.step, job.bridge.attempted_updates, job.bridge.used_rate) == (3, 3, 0.25)


@either_step
@pytest.mark.parametrize(
    ("directive", "moves"),
    [
        (hl.skip_step(), [0, 1, 1]),
        (hl.TrainingDirective(gradient_clip_norm=0.5), [0.5, 1, 1]),
        (hl.scale_lr(0.25), [0.25, 0.25, 0.25]),
    ],
)
def test_an_order_from_inside_the_pass_acts_on_that_update(has_closure, directive, moves):
    job = Job(has_closure=has_closure)
    job.train(1, lambda: job.order(directive))
    job.train(2)
    assert job.moves[3:] == pytest.approx(moves, abs=1e-5)
    assert job.bridge.run.step == 3 + sum(map(bool, moves))


@either_step
def test_a_cut_is_applied_around_each_calm_update_of_a_scheduler(has_closure):
    model = Slope()
    optimizer = sgd(model, 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    job = Job(
        at_a_row(hl.scale_lr(0.25)), has_closure=has_closure, model=model, optimizer=optimizer, scheduler=scheduler
    )
    job.report()
    for _ in range(3):
        job.train(1)
        scheduler.step()
    assert job.moves[3:] == [0.25, 0.125, 0.0625]


def test_a_held_schedule_waits_for_one_update():
    job = Job(scheduler=lambda base, t: base / 2**t, schedule_unit="step")
    job.order(hl.TrainingDirective(skip_scheduler_step=True))
    job.train(3)
    assert job.moves[3:] == [1 / 8, 1 / 8, 1 / 16]


def test_a_save_that_was_asked_for_between_updates_is_written_after_the_next():
    job = Job(at_a_row(hl.save()))
    job.report()
    job.train(2)
    assert job.saved_at == [4]


def test_a_stop_stays_the_adapters_work():
    job = Job(at_a_row(hl.stop()))
    job.report()
    job.train(2)
    assert job.bridge.has_work


@either_step
@pytest.mark.parametrize("kind", [hl.GradientsUnscaled, hl.OptimizerStepCompleted, hl.BatchCompleted])
def test_a_hook_that_joins_inside_the_pass_hears_of_that_update_and_all_later(has_closure, kind):
    job = Job(has_closure=has_closure)
    heard = []
    note = (lambda event: heard.append(event.identity.global_batch_step)) | hl.on(kind)
    job.train(1, lambda: job.bridge.run.hooks.register(note))
    job.train(2)
    assert heard == [4, 5, 6]


@either_step
def test_blocked_steps_do_nothing(has_closure):
    job = Job(has_closure=has_closure)
    job.bridge.block_steps()
    job.train(3)
    assert (job.moves[3:], job.bridge.run.step) == ([0, 0, 0], 3)


@either_step
def test_a_step_after_an_epochs_end_starts_the_next(has_closure):
    job = Job(has_closure=has_closure)
    job.train(1, job.bridge.end_epoch)
    job.train(1)
    assert job.bridge.run.epoch == 2


def test_a_loaded_order_is_obeyed():
    skipping = Job()
    skipping.order(hl.skip_step())
    job = Job()
    job.bridge.resume(skipping.bridge.state_dict(), 3)
    job.train(2)
    assert job.moves[3:] == [0, 1]


def test_of_optimizers_that_take_turns_only_the_first_counts():
    model = Slope()
    first, second = sgd(model), sgd(model)
    bridge = Bridge([], HOST, optimizer={"first": first, "second": second})
    bridge.begin()
    for optimizer in [first, second] * 3:
        optimizer.step()
    assert bridge.run.step == 3


def test_a_step_that_never_calls_its_closure_is_no_update_and_leaves_its_order_to_the_next():
    class Lazy(torch.optim.Optimizer):
        def step(self, closure=None):
            if closure is None:
                model.w.data -= model.w.grad or 0

    model = Slope()
    job = Job(model=model, optimizer=Lazy(model.parameters(), {"lr": 1.0}))
    job.optimizer.step(lambda: None)
    job.order(hl.skip_step())
    job.optimizer.step(lambda: None)
    job.train(2)
    assert (job.moves[3:], job.bridge.run.step) == ([0, 1], 4)


@pytest.mark.parametrize("kind", [hl.MetricsReported, hl.OptimizerStepCompleted])
def test_a_model_that_a_hook_leaves_in_eval_mode_is_refused(kind):
    def evaluate(event):
        job.model.eval()
        if kind is hl.OptimizerStepCompleted:
            job.bridge.run.hooks.remove(hook)

    job = Job()
    job.model.dropout = torch.nn.Dropout()
    job.bridge.run.hooks.register(hook := evaluate | hl.on(kind))
    job.train(1)
    job.report()
    with pytest.raises(RefusedError, match="left the model in eval mode"):
        job.train(1)


def test_a_run_that_has_lost_a_hook_is_refused():
    stopper = hl.EarlyStopping()
    job = Job(stopper)
    Job(stopper)
    with pytest.raises(ValueError, match="A newer run has taken over"):
        job.train(1)


def test_so_is_one_that_loses_it_inside_an_update():
    stopper = hl.EarlyStopping()
    job = Job(stopper)
    job.order(hl.TrainingDirective(gradient_clip_norm=9))  # which ends the calm
    with job.optimizer.register_step_pre_hook(lambda *_: Job(stopper) and None):
        job.train(1)
    with pytest.raises(ValueError, match="A newer run has taken over"):
        job.train(1)


def test_a_base_weight_that_is_unfrozen_is_copied_before_its_first_update():
    model = Slope()
    model.peft_config = {}
    model.w.requires_grad_(False)
    model.other = torch.nn.Parameter(torch.zeros(()))
    model.register_forward_hook(lambda module, inputs, output: output + module.other)
    seen = []
    job = Job((lambda event: seen.append(event.access.frozen)) | hl.on(hl.EpochStarted), model=model)
    (frozen,) = seen
    assert frozen.names() == {"w"}
    model.w.requires_grad_(True)
    job.train(1)
    assert (model.w.item(), frozen.original("w").item()) == (-1, 0)


def test_an_overflow_under_a_scaler_that_the_host_has_not_named_is_no_update():
    model = Slope().float()
    job = Job(model=model, optimizer=sgd(model, 1.0, fused=True))
    scaler = torch.GradScaler("cpu", init_scale=4)
    for gradient in (torch.inf, 1.0):
        job.optimizer.zero_grad()
        scaler.scale(model(torch.tensor([gradient]))).backward()
        scaler.step(job.optimizer)
        scaler.update()
    assert (model.w.item(), job.bridge.run.step) == (-4, 4)


def test_under_the_hosts_scaler_gradients_that_are_not_finite_are_never_applied():
    job = Job(scaler=torch.GradScaler("cpu"))
    job.model.w.grad.fill_(torch.nan)
    job.optimizer.step()
    assert (job.model.w.item(), job.bridge.run.step) == (-3, 3)
