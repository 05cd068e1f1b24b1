"""The same hooks and the same scripted metric give the same stop, real rates and journal in every loop."""

import contextlib
import itertools
import re
from pathlib import Path

import pytest
from hosts import (
    BY_EPOCHS,
    HOSTS,
    Job,
    in_ignite,
    in_keras,
    in_lightning,
    in_own_loop,
    in_own_loop_that_emits,
    in_own_loop_with_the_verbs,
    in_skorch,
    in_trainer,
    in_transformers,
)
from kit import at_attempt, at_batch, at_epoch, recorder

import hooklib as hl

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning",
    "ignore::FutureWarning",
    "error::hooklib.HooklibWarning",
    "ignore:A checkpoint was written inside epoch",
)
every_host = pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.__name__)
with_keras_and_skorch = pytest.mark.parametrize("host", HOSTS + BY_EPOCHS, ids=lambda host: host.__name__)
VALUES = [4, 2, 3, 3, 1, 3, 3, 3, 3, 0, 0, 0]


def plateau_hooks():
    return [hl.ReduceLROnPlateau(patience=2, factor=0.5), hl.EarlyStopping("val_loss", patience=4, restore_best=True)]


def played(host, hooks, epochs, **options):
    job = Job(hooks, VALUES, epochs, **options)
    moments = hl.EpochStarted, hl.OptimizerStepCompleted
    hook, weights = recorder(*moments, read=lambda event: (type(event), job.model.w.item()))
    job.hooks = [*hooks, hook]
    history = host(job)
    pairs = itertools.pairwise(weights)
    rates = [before - after for (_, before), (kind, after) in pairs if kind is hl.OptimizerStepCompleted]
    return history, rates, job.model.w.item()


def expected_rates(every):
    return [0.9**t * 0.5 ** sum(t >= check * every for check in (4, 7)) for t in range(9 * every)]


@pytest.mark.parametrize(
    ("host", "every", "accumulate"),
    [
        *((host, *cadence) for host in HOSTS for cadence in [(2, 1), (1, 3), (4, 2)]),
        *[(in_keras, 2, 1), (in_keras, 4, 1), (in_skorch, 2, 1)],
    ],
)
def test_the_same_stop_rates_and_journal(host, every, accumulate):
    history, rates, weight = played(host, plateau_hooks(), 24, every=every, accumulate=accumulate)
    expected = expected_rates(every)
    assert history["val_loss"] == VALUES[:9]
    assert rates == pytest.approx(expected)
    assert weight == pytest.approx(-sum(expected[: 5 * every]))
    assert [row["lr"] for row in history if "val_loss" in row] == pytest.approx(expected[every - 1 :: every])
    reference = played(in_trainer, plateau_hooks(), 24, every=every, accumulate=accumulate, folder="reference")[0]
    assert [(d.epoch, d.step, d.hook, d.directive) for d in history.decisions] == [
        (d.epoch, d.step, d.hook, d.directive) for d in reference.decisions
    ]
    assert [(d.hook, d.step) for d in history.decisions][-1] == ("EarlyStopping", 9 * every)
    assert history.stop_reason == reference.stop_reason


@every_host
@pytest.mark.parametrize("pause", [3, 6])
def test_the_hosts_ordinary_resume_brings_the_hooks_state_back(host, pause):
    def hooks():
        return [
            hl.ReduceLROnPlateau(patience=2, factor=0.5),
            hl.EarlyStopping(patience=4),
            at_epoch(7, hl.restart_schedule()),
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "val_loss", lambda job, steps: float(VALUES[max(len(seen) - 1, 0)]))
        counter, seen = recorder(hl.EpochStarted)
        reference, expected, weight = played(in_trainer, [*hooks(), counter], 12, folder="reference")
        seen.clear()
        _, first, _ = played(host, [*hooks(), counter], pause)
        history, second, final = played(host, [*hooks(), counter], 12, resume=True)
    assert (first + second, final) == (pytest.approx(expected), pytest.approx(weight))
    assert expected[14:16] == pytest.approx([0.25, 0.225])
    assert history["val_loss"] == reference["val_loss"]
    assert [(d.epoch, d.hook, d.directive) for d in history.decisions] == [
        (d.epoch, d.hook, d.directive) for d in reference.decisions
    ]


@every_host
def test_resuming_a_stopped_run_makes_no_update(host):
    weight = played(host, [hl.EarlyStopping(patience=1)], 9)[2]
    with pytest.warns(hl.HooklibWarning, match="stopped"):
        history, rates, after = played(host, [hl.EarlyStopping(patience=1)], 9, resume=True)
    assert (history["val_loss"], rates, after) == (VALUES[:3], [], weight)


@every_host
def test_clip_skip_stop_and_save(host):
    clip = hl.TrainingDirective(gradient_clip_norm=0.25)
    hooks = [
        at_attempt(1, clip),
        at_attempt(3, hl.skip_step()),
        at_attempt(3, hl.stop("enough")),
        at_attempt(1, hl.save("asked")),
    ]
    history, rates, weight = played(host, hooks, 9)
    assert (rates, weight, history.stop_reason) == (
        pytest.approx([0.25, 0.9], 1e-5),
        pytest.approx(-1.15, 1e-5),
        "enough",
    )
    assert [*Path("run").rglob("asked*"), *Path("run").glob("checkpoint-1")]


@with_keras_and_skorch
def test_the_average_is_what_is_validated(host):
    job = Job([hl.EMA(0.5)], VALUES, 1)
    job.val_loss = lambda steps: job.model.w.item()
    assert (host(job)["val_loss"], job.model.w.item()) == (pytest.approx([-1.45]), pytest.approx(-1.9))


@with_keras_and_skorch
def test_a_misspelt_metric_is_refused_by_the_first_validation(host):
    job = Job([hl.EarlyStopping("val_los")], VALUES, 9)
    with pytest.raises(hl.MetricNotFoundError, match="Did you mean 'val_loss'"):
        host(job)
    assert job.scheduler.last_epoch <= 2


COLUMNS = {
    "Trainer": in_trainer,
    "attach": in_own_loop,
    "Lightning": in_lightning,
    "Transformers": in_transformers,
    "Ignite": in_ignite,
    "Keras": in_keras,
    "skorch": in_skorch,
}
LINES = (
    (Path(__file__).parents[2] / "docs" / "hosts.md")
    .read_text()
    .partition("## What each loop can do")[2]
    .partition("\n## ")[0]
)
HEADER, _, *ROWS = (
    [cell.strip() for cell in line.strip("|").split("|")] for line in LINES.splitlines() if line.startswith("|")
)


# The job makes two updates, at the rates 1 and 0.9, so with no directive its weight ends at -1.9.
# For each directive: its fields, and the weight that it leads to if it comes in the first update.
EFFECTS = {
    "stop": ({"stop_after_step": True}, -1),
    "save": ({"save_tags": ["asked"]}, -1.9),
    "skip_step": ({"skip_optimizer_step": True}, -0.9),
    "gradient_clip_norm": ({"gradient_clip_norm": 0.25}, -1.15),
    "disable_gradient_clipping": ({"disable_gradient_clipping": True}, -1.9),
    "scale_lr": ({"lr_scales": [(0.5,)]}, -0.95),
    "restart_schedule": ({"restart_schedule": True}, -2),
    "parameter_group_updates": ({"parameter_group_updates": {"all": {"lr": 0.5}}}, -0.95),
    "scheduler_state_updates": ({"scheduler_state_updates": {"last_epoch": 1}}, -1.81),
    "schedule": ({"schedule": hl.Constant()}, -2),
    "skip_scheduler_step": ({"skip_scheduler_step": True}, -2),
    "end_epoch": ({"end_epoch": True}, -1),
    "skip_batch": ({"skip_batch": True}, -1),
    "defer_step": ({"defer_step": True}, -1),
}
IN_TRAINER = {
    "skip_step": -1,  # its schedule waits for a real update
    "disable_gradient_clipping": -1.225,  # only it has a clipping of its own that a hook can turn off
}


def probe(name, emitted=False, sees_gradients=True):
    """A hook that needs the event or directive of this name, and for an event the list of its calls."""
    if scope := re.fullmatch(r'around\("(\w+)"\)', name):
        return hl.around(scope[1], lambda: contextlib.nullcontext(seen.append(1))), (seen := [])
    if name == "wrap_step":
        return hl.wrap_step(lambda event, forward_backward: seen.append(forward_backward())), (seen := [])
    if name[0].isupper():
        return recorder(getattr(hl, name))
    directive = hl.TrainingDirective(**EFFECTS[name][0])
    if emitted or name in ("skip_batch", "defer_step"):
        return at_batch(1, directive), None
    if not sees_gradients:
        return directive | hl.on(hl.OptimizerStepCompleted if name == "stop" else hl.EpochStarted), None
    return at_attempt(2 if name == "restart_schedule" else 1, directive), None


def check_effect(column, name, job, seen):
    if seen is not None:
        assert seen, name
        return
    weight = IN_TRAINER[name] if column == "Trainer" and name in IN_TRAINER else EFFECTS[name][1]
    assert job.model.w.item() == pytest.approx(weight, 1e-5), name
    saved = [*job.folder.rglob("asked*"), *job.folder.glob("checkpoint-1")]
    assert saved or name != "save"


@pytest.mark.parametrize("column", COLUMNS)
def test_the_table_in_the_docs_is_true(column):
    for number, row in enumerate(ROWS):
        for name in re.findall(r"`([^`]+)`", row[0]):
            hook, seen = probe(name, sees_gradients=column != "Keras")
            job = Job(
                [hook, *[hl.saving_hook] * name.startswith("Checkpoint")],
                VALUES,
                1,
                f"run{number}{re.sub('[^a-zA-Z]', '', name)}",
            )
            job.clip_norm = 0.25 if name == "disable_gradient_clipping" else None
            cell = row[HEADER.index(column)]
            if cell == "yes":
                history = COLUMNS[column](job)
                assert history.decisions if seen is None else seen, name
                check_effect(column, name, job, seen)
            else:
                with pytest.raises(ValueError, match=f"{hook.base_hook_name} .*({column}|your loop|too late)"):
                    COLUMNS[column](job)
                assert job.model.w == 0
            if cell.startswith("`run."):
                hook, seen = probe(name)
                in_own_loop_with_the_verbs(job := Job([hook], VALUES, 1))
                check_effect(column, name, job, seen)
            if cell == "emit" or cell.startswith("`run."):
                hook, seen = probe(name, emitted=True)
                in_own_loop_that_emits(job := Job([hook], VALUES, 1))
                check_effect(column, name, job, seen)


def test_the_table_covers_every_event():
    events = {
        name
        for name in hl.__all__
        if isinstance(kind := getattr(hl, name), type) and hl.TrainingEvent in kind.__bases__
    }
    assert events <= set(re.findall(r"`(\w+)`", LINES))
