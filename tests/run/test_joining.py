"""Every hook is reset, set up and checked in the same way, whether it is there from the start or joins later."""

import contextlib

import attrs
import pytest
from kit import at_epoch, batches, mlp, recorder, same_weights, trainer

import hooklib as hl


class Third:
    """A predicate that holds from its third call on."""

    calls = 0

    def __call__(self, event):
        self.calls += 1
        return self.calls >= 3

    def reset(self):
        self.calls = 0


@pytest.mark.parametrize("combine", [lambda predicate: predicate, lambda predicate: hl.any_of(hl.all_of(predicate))])
def test_each_run_resets_a_predicate(combine):
    hook = hl.stop() | hl.when(combine(Third()))
    assert [len(trainer(hook).fit(batches(1), max_epochs=9)) for _ in range(3)] == [3, 3, 3]
    assert len(hl.replay([hook], {"loss": [1] * 9})) == 3


def test_a_predicate_inside_a_combination_is_set_up():
    class Late:
        @hl.on(hl.ModelReady)
        def set_up(self, event):
            self.half = event.access.max_epochs / 2

        def __call__(self, event):
            return event.epoch >= self.half

    assert len(trainer(hl.stop() | hl.when(hl.all_of(Late()))).fit(batches(1), max_epochs=6)) == 3


@pytest.mark.parametrize("moment", ["in a fit", "between fits"])
def test_a_late_freeze_freezes(moment):
    fitted = trainer()
    if moment == "in a fit":
        fitted.hooks.register(at_epoch(2, lambda: fitted.hooks.register_all(hl.freeze("0")), hl.EpochStarted))
    fitted.fit(batches(), max_epochs=1)
    first, last = fitted.model[0].weight.clone(), fitted.model[4].weight.clone()
    if moment == "between fits":
        fitted.hooks.register(hl.freeze("0"))
    fitted.fit(batches(), max_epochs=3)
    assert (first.equal(fitted.model[0].weight), last.equal(fitted.model[4].weight)) == (True, False)


def test_a_late_progress_bar_draws(capsys):
    run = hl.attach([])
    run.hooks.register(hl.ProgressBar())
    for epoch in run.epochs(2):
        run.report(loss=epoch)
    assert capsys.readouterr().err.splitlines() == ["epoch 1/2  step 0  loss 1", "epoch 2/2  step 0  loss 2"]


def test_a_late_average_is_validated_and_a_late_context_closes_with_the_run():
    log = []

    @contextlib.contextmanager
    def bracket():
        log.append("enter")
        yield
        log.append("leave")

    def join():
        late.hooks.register_all([hl.EMA(0.5), hl.around("run", bracket)])

    late = trainer(at_epoch(2, join, hl.EpochStarted))
    early = trainer(hl.EMA(0.5, start_step=5))
    assert late.fit(batches(), batches(), max_epochs=3) == early.fit(batches(), batches(), max_epochs=3)
    assert log == ["enter", "leave"]


def test_a_late_misspelt_metric_raises_at_the_next_row():
    run = hl.attach([])
    run.report(val_loss=1)
    run.hooks.register(hl.EarlyStopping("val_los"))
    with pytest.raises(hl.MetricNotFoundError, match="Did you mean 'val_loss'"):
        run.report(val_loss=1)


def test_a_hook_may_join_together_with_its_metric():
    run = hl.attach([])
    run.report(loss=1)
    run.hooks.register(hl.EarlyStopping("val_f1", patience=1))
    run.report(val_f1=0.5), run.report(val_f1=0.4)
    assert run.stopped


def test_a_late_hook_whose_set_up_fails_is_not_registered():
    model = mlp()
    run = hl.attach([hl.stop() | hl.call_every(2, unit="call")], model=model)
    run.report(loss=1)
    with pytest.raises(ValueError, match="no parameter matches"):
        run.hooks.register(hl.freeze("nothing"))
    run.report(loss=1)
    assert (len(run.hooks), run.stopped) == (1, True)


def test_a_hook_that_joins_during_set_up_is_set_up_once():
    hook, seen = recorder(hl.ModelReady)
    fitted = trainer((lambda: fitted.hooks.register_all(hook)) | hl.on(hl.ModelReady))
    fitted.fit(batches(1), max_epochs=1)
    assert seen == ["ModelReady"]


def test_a_users_hook_can_check_its_metric_before_the_first_update():
    class Needs:
        resumed = metrics_known = "attributes of its own, which nothing calls"

        @hl.on(hl.MetricsKnown)
        def check(self, event):
            hl.MetricExtractor("val_bleu").require_name(event)

    fitted = trainer(Needs())
    with pytest.raises(hl.MetricNotFoundError, match="val_bleu"):
        fitted.fit(batches(), batches(), max_epochs=1)
    same_weights(fitted.model, mlp())


def test_a_users_hook_can_bring_back_a_schedule_that_is_code():
    def halved(schedule):
        return lambda base_lr, t: schedule(base_lr, t) / 2

    def fit(epochs):
        change = at_epoch(1, hl.TrainingDirective(schedule=halved(hl.Constant())))
        again = (lambda event: attrs.evolve(event, schedule_changes=((1, halved),))) | hl.on(hl.RunResumed)
        return trainer(change, again, checkpoint_dir="run").fit(batches(1), max_epochs=epochs, resume=True)

    fit(2)
    assert fit(4)["lr"] == [0.1, 0.05, 0.05, 0.05]


def test_the_events_of_set_up_go_only_to_hooks_that_name_them_and_take_no_directive():
    hook, seen = recorder(hl.TrainingEvent)
    hl.replay([hook], {"loss": [1]})
    assert seen == ["ModelReady", "EpochStarted", "MetricsReported", "EpochCompleted", "RunCompleted"]
    with pytest.raises(ValueError, match="MetricsKnown, which takes no directive"):
        hl.replay([(lambda: hl.stop()) | hl.on(hl.MetricsKnown)], {"loss": [1]})


def test_a_gate_on_a_step_wrapper_sees_the_batch():
    data = batches(2) + batches(2, size=1)
    gated = trainer(hl.SAM(0.5) | hl.when(lambda event: len(event.inputs) > 1))
    counted = trainer(hl.SAM(0.5) | hl.until(step=1))
    gated.fit(data, max_epochs=1), counted.fit(data, max_epochs=1)
    same_weights(gated.model, counted.model)
