import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hooklib as hl
from hooklib import TrainingDirective as Directive


def updating(group="all", **values):
    return Directive(parameter_group_updates={group: values})


def adam(**options):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], **name} for name in ({"name": "body"}, {})]
    return torch.optim.AdamW(groups, **({"lr": 0.1} | options))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Directive(gradient_clip_norm=-1),
        lambda: Directive(gradient_clip_norm=math.nan),
        lambda: Directive(gradient_clip_norm=1, disable_gradient_clipping=True),
        lambda: updating("", lr=1),
        lambda: updating(**{"": 1}),
        lambda: updating(params=[]),
        lambda: updating(group_id="x"),
        lambda: Directive(parameter_group_updates={"lr": 0.1}),
        lambda: Directive(stop_after_step="yes"),
        lambda: Directive(True),
        lambda: hl.scale_lr(0),
        lambda: hl.scale_lr(math.inf),
        lambda: hl.save("../best"),
        lambda: hl.save(""),
        lambda: hl.save("a/b"),
    ],
)
def test_refused_when_built(build):
    with pytest.raises((TypeError, ValueError)):
        build()


def test_a_directive_is_frozen_all_the_way_down_and_pickles():
    given = {"all": {"betas": [0.9, 0.99]}}
    directive = Directive(parameter_group_updates=given)
    given["all"]["betas"][0] = 0
    with pytest.raises(TypeError):
        directive.parameter_group_updates["all"]["lr"] = 1
    assert pickle.loads(pickle.dumps(directive)) == updating(betas=(0.9, 0.99))


def test_merge():
    clips = [Directive(gradient_clip_norm=norm, reason=str(norm)) for norm in (2, 0)]
    assert hl.merge(*clips, None, hl.skip_step()) == Directive(
        gradient_clip_norm=0, skip_optimizer_step=True, reason="2; 0"
    )
    assert hl.merge(updating(lr=1), updating(lr=1, eps=2)) == updating(lr=1, eps=2)
    assert hl.replay([hl.merge(hl.scale_lr(0.5), hl.scale_lr(0.25))], {"loss": [1, 1]})["lr"] == [1, 0.125]


@pytest.mark.parametrize(
    "pair",
    [
        (updating(lr=1), updating(lr=2)),
        (updating(lr=1), updating("body", lr=2)),
        (Directive(gradient_clip_norm=1), Directive(disable_gradient_clipping=True)),
        (Directive(schedule=hl.Cosine(2)), Directive(schedule=hl.Cosine(3))),
        (Directive(scheduler_state_updates={"gamma": 0.1}), Directive(scheduler_state_updates={"gamma": 0.2})),
    ],
)
def test_two_values_for_one_field_conflict(pair):
    with pytest.raises(hl.DirectiveConflictError):
        hl.merge(*pair)


GROUPS = st.sampled_from(["all", "body", "1", "head"])
FIELDS = st.sampled_from(["lr", "eps", "betas", "amsgrad", "weight_decay", "nope"])
VALUES = st.sampled_from([0.5, 0.25, 1, -1.0, math.nan, True, "x", (0.5, 0.5), (0.5, 1.0), None])
DIRECTIVES = st.builds(
    Directive,
    parameter_group_updates=st.dictionaries(GROUPS, st.dictionaries(FIELDS, VALUES, max_size=2), max_size=2),
    scheduler_state_updates=st.dictionaries(st.sampled_from(["gamma", "step_size", "nope"]), VALUES, max_size=1),
    lr_scales=st.lists(st.tuples(st.sampled_from([0.5, 0.1]), GROUPS), max_size=1),
    restart_schedule=st.booleans(),
    reason=st.sampled_from([None, "a", "b"]),
)
SIMPLE = st.sampled_from(
    [
        *(updating(group, lr=lr) for group in ("all", "body", "1") for lr in (1, 2)),
        *(Directive(gradient_clip_norm=norm) for norm in (1, 2)),
        *(Directive(disable_gradient_clipping=True), hl.stop("a"), hl.skip_step("b"), hl.save(), hl.save("x")),
        *(hl.scale_lr(0.1), hl.scale_lr(0.3, group="1"), Directive()),
    ]
)


@given(SIMPLE, SIMPLE, SIMPLE)
def test_merge_is_associative(a, b, c):
    def outcome(merging):
        try:
            return merging()
        except hl.DirectiveConflictError:
            return "conflict"

    assert outcome(lambda: hl.merge(hl.merge(a, b), c)) == outcome(lambda: hl.merge(a, hl.merge(b, c)))


@given(DIRECTIVES, st.booleans())
def test_a_refused_directive_changes_nothing(directive, in_a_run):
    optimizer = adam()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    run = hl.attach([lambda: directive], optimizer=optimizer, scheduler=scheduler)
    before = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict(), run.lr))
    try:
        run.report(loss=1) if in_a_run else hl.apply_training_directive(optimizer, directive, scheduler)
    except (TypeError, ValueError):
        assert (optimizer.state_dict(), scheduler.state_dict(), run.lr) == before


@pytest.mark.parametrize(
    ("directive", "problem"),
    [
        (updating("head", lr=1), "Known: body, 1, all"),
        (updating(weight_decy=1), "Did you mean 'weight_decay'"),
        (updating(lr=-1), "lr"),
        (updating(eps=math.inf), "eps"),
        (updating(lr=True), "lr"),
        (updating(betas=(0.9, 1.0)), r"\[0, 1\)"),
        (updating(betas=(0.9,)), "takes 2 numbers"),
        (updating(amsgrad=1), "holds a bool"),
        (Directive(scheduler_state_updates={"gamma": math.nan}), "finite"),
        (Directive(scheduler_state_updates={"step_size": 1.5}), "holds an int"),
    ],
)
def test_what_is_refused_when_applied(directive, problem):
    optimizer = adam()
    with pytest.raises((TypeError, ValueError), match=problem):
        hl.apply_training_directive(optimizer, directive, torch.optim.lr_scheduler.StepLR(optimizer, 2))


def test_what_is_accepted():
    optimizer = torch.optim.SGD(
        [{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(2)], lr=torch.tensor(1.0)
    )
    tensor = optimizer.param_groups[0]["lr"]
    hl.apply_training_directive(optimizer, updating(momentum=0.9, lr=0.5, foreach=True))
    assert [(group["momentum"], group["foreach"]) for group in optimizer.param_groups] == [(0.9, True)] * 2
    assert optimizer.param_groups[0]["lr"] is tensor
    assert tensor == 0.5
    optimizer = adam()
    both = Directive(parameter_group_updates={"body": {"lr": 3}, "all": {"lr": 2, "betas": [0.5, 0.6]}})
    hl.apply_training_directive(optimizer, both)
    assert [(group["lr"], group["betas"]) for group in optimizer.param_groups] == [(3, (0.5, 0.6)), (2, (0.5, 0.6))]


def test_a_loader_that_raises_is_rolled_back():
    class Fragile(torch.optim.lr_scheduler.StepLR):
        def load_state_dict(self, state):
            self.gamma, self.optimizer.param_groups[0]["lr"] = 99, 99
            raise RuntimeError("no")

    optimizer = adam()
    scheduler = Fragile(optimizer, 2, gamma=0.5)
    directive = hl.merge(updating(lr=1), Directive(scheduler_state_updates={"gamma": 0.1}))
    with pytest.raises(RuntimeError, match="no"):
        hl.apply_training_directive(optimizer, directive, scheduler)
    assert (scheduler.gamma, optimizer.param_groups[0]["lr"]) == (0.5, 0.1)


@pytest.mark.parametrize(("first", "second"), [("head", "head"), ("all", "head"), ("head", "all")])
def test_two_values_conflict_only_where_their_groups_meet(first, second):
    def setting(group, lr):
        return hl.TrainingDirective(parameter_group_updates={group: {"lr": lr}})

    with pytest.raises(hl.DirectiveConflictError, match="group 'head'"):
        hl.merge(setting(first, 0.1), setting(second, 0.2))
    apart = hl.merge(setting("head", 0.1), setting("body", 0.2))
    assert apart.parameter_group_updates == {"head": {"lr": 0.1}, "body": {"lr": 0.2}}
