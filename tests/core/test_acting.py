"""Any hook acts, or says why it cannot."""

import copy
import csv
import functools
import itertools
import pickle
import time

import attrs
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from kit import batches, event, mlp, recorder, same_weights, sgd, trainer
from torch.nn.functional import cross_entropy

import hooklib as hl


def warns_once(pattern):
    class Once:
        def __enter__(self):
            self.context = pytest.warns(hl.HooklibWarning, match=pattern)
            self.caught = self.context.__enter__()

        def __exit__(self, *error):
            self.context.__exit__(*error)
            assert len(self.caught) == 1

    return Once()


def plain_class(**attributes):
    def call(self, event):
        self.seen.append(type(event).__name__)

    return type("Plain", (), {"seen": [], "__call__": call} | attributes)()


@pytest.mark.parametrize("trigger", [(hl.BatchCompleted,), [hl.BatchCompleted], hl.BatchCompleted])
@pytest.mark.parametrize("pipe", [lambda hook: hook, hl.priority(1)])
def test_a_class_without_the_base_class_has_its_trigger(trigger, pipe):
    trainer(pipe(hook := plain_class(trigger=trigger))).fit(batches(2), max_epochs=1)
    assert hook.seen == ["BatchCompleted"] * 2


def test_it_also_has_its_decides_and_attributes_that_mean_something_else_are_left_alone():
    with pytest.raises(ValueError, match="Plain asks for lr_scales"):
        hl.attach([plain_class(decides=("lr_scales",))])
    list(hl.attach([hook := plain_class(trigger="loss", decides=("who wins",))]).epochs(1))
    assert hook.seen == ["EpochCompleted"]


def test_a_methods_first_parameter_may_have_any_name():
    class Short:
        def __init__(me):
            me.log = []

        @hl.on(hl.EpochStarted)
        def start(s, e):
            s.log.append(e.epoch)

        @hl.on(hl.EpochCompleted)
        def end(this):
            this.log.append("end")

        @staticmethod
        @hl.on(hl.EpochCompleted)
        def static(value):
            return value

    list(hl.attach([short := Short()]).epochs(2))
    assert (short.log, short.static(5)) == ([1, "end", 2, "end"], 5)


def test_the_members_of_a_wrapped_chain_keep_their_triggers():
    hook = hl.Hook(hl.chain(hl.EarlyStopping(patience=1), repr), "both")
    assert len(hl.replay([hook], {"val_loss": [1, 2, 3]})) == 2


CELL = """
@registry.on(hl.EpochStarted)
@registry.on(hl.EpochCompleted)
def stacked(event):
    log.append("stacked")

for place in "ab":
    registry.on(hl.EpochCompleted)(Upload(place))
    registry.on(hl.EpochCompleted)(uploader(place.upper()))
registry.on(hl.EpochCompleted)(Upload("c"))
"""


@pytest.mark.parametrize("runs", [1, 3])
def test_registry_on_keeps_each_hook_of_a_cell_once(runs):
    class Upload:
        def __init__(self, place):
            self.place = place

        def __call__(self, event):
            log.append(self.place)

    def uploader(place):
        def upload(event):
            log.append(place)

        return upload

    registry, log = hl.HookRegistry(), []
    names = {"hl": hl, "registry": registry, "log": log, "Upload": Upload, "uploader": uploader}
    for _ in range(runs):
        exec(CELL, names)
    list(hl.attach(registry).epochs(1))
    assert sorted(log) == ["A", "B", "a", "b", "c", "stacked", "stacked"]


def test_a_function_that_is_defined_again_for_another_event_moves_there():
    registry = hl.HookRegistry()
    for kind in (hl.EpochStarted, hl.RunCompleted):

        @registry.on(kind)
        def note(event): ...

    assert repr(registry) == "RunCompleted  note"


def yielding(event):
    yield hl.stop()


async def waiting(event):
    return hl.stop()


@pytest.mark.parametrize(
    ("hook", "remedy"),
    [
        (lambda: hl.stop, r"Return stop\(...\)"),
        (lambda: [hl.skip_step], r"Return skip_step\(...\)"),
        (yielding, "yielding is a generator"),
        (waiting | hl.call_every(1), "waiting is a coroutine"),
    ],
)
def test_a_slip_is_an_error_with_the_remedy(hook, remedy):
    with pytest.raises(TypeError, match=remedy):
        hl.replay([hook], {"loss": [1, 2, 3]})


def test_what_can_have_no_effect_is_named_where_it_is_written():
    with pytest.raises(TypeError, match="always hold"):
        hl.when(waiting)
    with pytest.raises(TypeError, match="no effect on SAM"):
        hl.SAM() | hl.on(hl.EpochStarted)
    with pytest.raises(ValueError, match="counts steps"):
        list(hl.attach([hl.stop() | hl.after(step=1)]).epochs(3))


def test_a_pipe_shows_and_sets_the_attributes_of_what_it_wraps():
    pipe = hl.EarlyStopping(patience=1) | hl.after(epoch=1)
    pipe.patience = 2
    run = hl.attach([pipe, counted := plain_class() | hl.once()])
    for _ in run.epochs(9):
        run.report(val_loss=1)
    assert (pipe.monitor.history, counted.seen) == ([1, 1, 1], ["EpochCompleted"])
    with pytest.raises(AttributeError, match="patiense"):
        _ = pipe.patiense


@pytest.mark.parametrize(
    ("hook", "name", "value", "epochs"),
    [
        (hl.EarlyStopping(patience=2), "patience", 4, [5]),
        (hl.EarlyStopping(patience=2), "start_from_epoch", 5, [6]),
        (hl.EarlyStopping(patience=2, min_delta=9), "min_delta", 0, [3]),
        (hl.ReduceLROnPlateau(patience=1), "cooldown", 2, [2, 5]),
        (hl.EarlyStopping(patience=2), "filter_fn", lambda values: -len(values), []),
    ],
)
def test_an_argument_that_is_set_later_takes_effect(hook, name, value, epochs):
    run = hl.attach([hook], optimizer=sgd(mlp()))
    for _ in run.epochs(7):
        setattr(hook, name, value)
        run.report(val_loss=1)
    assert [decision.epoch for decision in run.history.decisions] == epochs


def test_an_assignment_that_cannot_take_effect_says_so():
    fitted = trainer(periodic := print | hl.call_every(2))
    for name, value in {"optimizer": sgd(mlp()), "accumulate": 5}.items():
        with pytest.raises(AttributeError, match="Build a new Trainer"):
            setattr(fitted, name, value)
    assignments = [
        (hl.EarlyStopping(), "mode", "max"),
        (periodic, "trigger", (hl.EpochStarted,)),
    ]
    for owner, name, value in assignments:
        with pytest.raises(AttributeError, match="no effect"):
            setattr(owner, name, value)
    with pytest.raises(ValueError, match="at least 0"):
        hl.EarlyStopping().patience = -1
    fitted.notes = "an attribute of the user's own"


class Bell:
    def __call__(self):
        return "ring"


class Rebound(Bell): ...


Rebound = hl.static_hook_class(Rebound)


def test_static_hook_class_as_a_function_leaves_the_class_as_it_was():
    for hook in (hl.static_hook_class(Bell)(), Rebound(), Bell()):
        for clone in (pickle.loads(pickle.dumps(hook)), copy.deepcopy(hook)):
            assert (clone(), type(clone)) == ("ring", type(hook))


@pytest.mark.parametrize(
    "guard",
    [
        hl.skip_step() | hl.on(hl.GradientsUnscaled),
        hl.TrainingDirective(skip_batch=True) | hl.on(hl.BatchPrepared),
        (lambda event: attrs.evolve(event, skip_optimizer_step=True)) | hl.on(hl.OptimizerStepStarting),
    ],
)
def test_a_hundred_skips_in_a_row_draw_a_warning_and_no_stop(guard):
    def fit(skips):
        gate = hl.when(lambda event: event.identity.global_batch_step <= skips)
        return trainer(guard | gate | hl.named("guard")).fit(itertools.cycle(batches(1)), max_steps=2)

    fit(99)
    with warns_once("100 .* in a row were skipped, the last by guard"):
        assert fit(250)["step"] == [2]


def sample(event):
    event.model.eval()


def test_a_model_that_is_left_in_eval_mode_is_saved_and_not_trained_so():
    fitted = trainer(sample, model=mlp(dropout=0.5), checkpoint_dir="run")
    with pytest.raises(ValueError, match=r"sample left the model in eval mode at EpochCompleted.*evaluating\(\)"):
        fitted.fit(batches(), batches(), max_epochs=4)
    (once := trainer(model=mlp(dropout=0.5))).fit(batches(), batches(), max_epochs=1)
    same_weights(hl.load_weights("run"), once.model)


def test_that_is_no_fault_in_a_model_whose_mode_does_not_matter():
    assert len(trainer(sample, model=torch.nn.Linear(4, 3)).fit(batches(), max_epochs=3)) == 3


def test_a_new_interval_reaches_the_run_that_has_the_hook_and_no_other_hook():
    every, seen, others = hl.call_every(2), [], []
    hook = (lambda event: seen.append(event.epoch)) | every
    fitted = trainer(hook, (lambda event: others.append(event.epoch)) | every)
    fitted.fit(batches(), max_epochs=2)
    hook.interval = 3
    fitted.fit(batches(), max_epochs=6)
    assert (seen, others) == ([2, 3, 6], [2, 4, 6])


def test_but_none_where_that_is_meant_or_harmless():
    for kind in (hl.ModelReady, hl.EpochStarted, hl.RunCompleted):
        trainer(sample | hl.on(kind)).fit(batches(), max_epochs=2)
    trainer(lambda event: event.model[1].eval()).fit(batches(), max_epochs=2)
    model = mlp()
    for _ in hl.attach([sample], model=model, optimizer=(optimizer := sgd(model))).epochs(2):
        model.train()
        optimizer.step()
    assert not model.training


@pytest.mark.parametrize("average", [lambda: hl.EMA(0.5), lambda: hl.SWA(1)])
@pytest.mark.parametrize("validates", [True, False])
def test_evaluating_sees_what_validation_sees_and_changes_nothing(average, validates):
    def look(event):
        torch.rand(1)
        inputs, targets = batches(1)[0]
        losses.append(cross_entropy(event.model(inputs), targets))

    def fit(*hooks, validates):
        fitted = trainer(average(), *hooks, model=mlp(dropout=0.5, norm=True))
        fitted.fit(batches(), batches(1) if validates else None, max_epochs=3)
        return fitted

    losses = []
    reference = fit(validates=True)
    same_weights(fit(look | hl.evaluating(), validates=validates).model, reference.model)
    assert [loss.item() for loss in losses] == pytest.approx(reference.history["val_loss"], 1e-6)
    assert not losses[0].requires_grad


def test_evaluating_pickles_comes_from_configs_and_needs_no_model():
    (hook,) = hl.from_config([{"type": "stop", "pipe": [{"type": "evaluating"}]}])
    assert repr(pickle.loads(pickle.dumps(hook))) == "stop() | evaluating()"
    assert (len(hl.replay([hook], {"loss": [1, 2]})), hook(event())) == (1, hl.stop())


@pytest.fixture
def wait(monkeypatch):
    """Lets seconds pass."""
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_the_clock_stands_before_and_between_fits(wait):
    hook, seen = recorder(hl.OptimizerStepCompleted, read=lambda event: event.step)
    fitted = trainer((lambda: wait(1)) | hl.on(hl.BatchPrepared), hook | hl.call_every(3, unit="second"))
    for epochs in (1, 2):
        wait(100)
        fitted.fit(batches(4), max_epochs=epochs)
    assert seen == [3, 6]


@pytest.mark.parametrize("uses_epochs", [True, False])
def test_the_clock_starts_with_your_own_loop(wait, uses_epochs):
    hook, seen = recorder(hl.OptimizerStepCompleted, read=lambda event: event.step)
    run = hl.attach([hook | hl.call_every(3, unit="second")], optimizer=(optimizer := sgd(mlp())))
    wait(100)
    for _ in run.epochs(7) if uses_epochs else range(7):
        optimizer.step()
        run.report(loss=1)
        wait(1)
    assert seen == [4, 7]


def test_the_clock_stands_between_the_cells_of_a_notebook(wait):
    shell = InteractiveShell.instance()
    try:
        shell.user_ns.update(hl=hl, wait=wait, hook=(hook := recorder(hl.MetricsReported, read=lambda e: e.epoch))[0])
        shell.run_cell("run = hl.attach([hook | hl.call_every(3, unit='second')])").raise_error()
        for _ in range(4):
            wait(100)
            shell.run_cell("wait(1); run.report(loss=1)").raise_error()
    finally:
        InteractiveShell.clear_instance()
    assert hook[1] == [3]


@hl.on(hl.MetricsReported)
def edit(event):
    return attrs.evolve(event, row={"norm": torch.tensor(2.0), "b": event.row["b"]})


def test_loggers_get_the_finished_row_wherever_they_stand():
    rows = []
    hooks = [hl.CSVLogger("log.csv"), hl.log_to(lambda row, step: rows.append(row)), edit | hl.priority(9)]
    with hl.attach(hooks) as run:
        run.report(a=1, b=3)
    assert hl.History.load("log.csv").rows == run.history.rows == [{"epoch": 1, "step": 0, "norm": 2, "b": 3}]
    assert rows == [{"epoch": 1, "norm": 2, "b": 3}]


def test_a_hook_that_runs_after_a_logger_finds_the_row_written():
    def upload(event):
        with open("log.csv") as file:
            log.append(list(csv.DictReader(file))[-1]["norm"])

    log = []
    hooks = [
        hl.CSVLogger("log.csv"),
        upload | hl.on(hl.MetricsReported) | hl.runs_after("CSVLogger"),
        (lambda: log.append("then")) | hl.on(hl.MetricsReported) | hl.runs_after("upload"),
        edit,
    ]
    hl.attach(hooks).report(b=1)
    assert log == ["2.0", "then"]


class Picky(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs["x"] if isinstance(inputs, dict) else inputs[0])


@pytest.mark.parametrize("form", ["dict", "tuple", "step_fn"])
def test_the_teacher_is_called_as_the_student_is(form):
    def step_fn(model, batch):
        outputs = model({"x": batch[0] * 9})
        return {"loss": cross_entropy(outputs, batch[1]), "outputs": outputs}

    wrap = {"dict": lambda x: {"x": x}, "tuple": lambda x: (x, None), "step_fn": lambda x: x}[form]
    options = {"step_fn": step_fn, "loss_fn": None} if form == "step_fn" else {}
    student = Picky(4, 3)
    fit = functools.partial(trainer, model=student, optimizer=sgd(student, 0.0), **options)
    history = fit(hl.Distill(copy.deepcopy(student), weight=1.0)).fit(
        [(wrap(x), y) for x, y in batches()], max_epochs=1
    )
    assert history["train_loss"] == pytest.approx([0], abs=1e-6)
