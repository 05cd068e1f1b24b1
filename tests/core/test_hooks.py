import copy
import functools
import gc
import pickle
from unittest import mock

import pytest
import toolz
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import batches, event, same_weights, trainer

import hooklib as hl


def echo(value):
    return value


@hl.call_every(2)
def decorated(value):
    return value


@hl.transformer
def counting(hook):
    calls = []

    def counted(value):
        calls.append(value)
        return len(calls), hook(value)

    return counted


@hl.static_hook_class
class Greeter:
    def __init__(self, word, times=1):
        self.text = word * times

    def __call__(self):
        return self.text


class Tally:
    def __init__(self):
        self.count = 0

    def __call__(self, event):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def reset(self):
        self.count = 0


class Periodic:
    @hl.call_every(2)
    def log(self, value):
        return value


def passing(hook, values=range(1, 13)):
    return [value for value in values if hook(value) is not None]


@pytest.mark.parametrize(
    "build",
    [
        lambda t: hl.Hook(echo).bind(t),
        lambda t: hl.Hook(echo) | t,
        lambda t: echo | t,
        lambda t: t(echo),
        lambda t: toolz.pipe(echo, t),
    ],
)
def test_every_spelling_builds_the_same_hook(build):
    hook = build(hl.call_every(3, 2))
    assert isinstance(hook, hl.CallEvery)
    assert (hook.base_hook_name, hook.parameters) == ("echo", {"interval": 3, "start": 2})
    assert repr(hook) == "echo | call_every(3, start=2)"
    assert passing(hook) == [2, 5, 8, 11]


def test_bind_leaves_the_hook_as_it_was_and_merges_parameters():
    hook = hl.Hook(echo, "name", {"a": 1, "interval": 9}) | hl.call_every(2)
    piped = hook.bind(lambda inner: hl.Hook(lambda value: inner(value), parameters={"b": 2}))
    assert piped.parameters == {"a": 1, "interval": 2, "start": 0, "b": 2}
    assert piped.base_hook_name == "name"
    assert piped(1) is None
    assert (hook(1), hook.parameters) == (None, {"a": 1, "interval": 2, "start": 0})


def test_the_last_transformer_is_outermost():
    def tag(name):
        return lambda hook: lambda value: f"{name}({hook(value)})"

    assert (hl.Hook(echo) | tag("a") | tag("b"))("x") == "b(a(x))"


def test_each_use_of_a_transformer_has_its_own_state_around_a_shared_object():
    tally, every_other = Tally(), hl.call_every(2) | hl.named("x")
    first, second = tally | every_other, tally | every_other
    first(None), second(None)
    assert tally.count == 0
    first(None), second(None)
    assert tally.count == 2


GATES = st.sampled_from(
    [hl.call_every(2), hl.call_every(3, 1), hl.once(), hl.when(lambda n: n % 5), hl.named("n"), hl.catch(), counting]
)


@given(GATES, GATES, GATES)
def test_pipes_are_associative(a, b, c):
    hooks = [
        ((echo | a) | b) | c,
        echo | (a | b) | c,
        echo | (a | (b | c)),
        hl.Hook(echo) | toolz.compose_left(a, b, c),
    ]
    results = [[hook(n) for n in range(1, 30)] for hook in hooks]
    assert all(result == results[0] for result in results)
    assert len({repr(hook) for hook in hooks[:3]}) == 1
    assert all(hook.parameters == hooks[0].parameters for hook in hooks)


def test_arity_picks_the_wrapper():
    kinds = [type(hook) for hook in hl.HookRegistry([echo, lambda: 1, gc.collect, print, lambda event=None: 1])]
    assert kinds == [hl.Hook, hl.StaticHook, hl.StaticHook, hl.Hook, hl.Hook]


def test_a_static_hook_class_records_its_arguments():
    hook = Greeter("ha", times=2)
    assert isinstance(hook, hl.StaticHook)
    assert (hook("ignored"), hook.base_hook_name, hook.parameters) == ("haha", "Greeter", {"times": 2, "args": ("ha",)})
    assert repr(hook | hl.once()) == "Greeter('ha', times=2) | once()"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda hook: pickle.loads(pickle.dumps(hook))])
class TestCopies:
    def test_decorated_functions_classes_and_methods(self, clone):
        assert passing(clone(decorated)) == [2, 4, 6, 8, 10, 12]
        assert clone(Greeter("a") | hl.once())() == "a"
        owner = Periodic()
        assert owner.log(1) is None
        assert (clone(owner).log(2), owner.log(2)) == (2, 2)

    def test_no_state_is_shared_through_a_closure(self, clone):
        tally = Tally()
        hook = tally | counting | hl.call_every(1)
        hook(None)
        assert clone(hook)(None) == (1, None)
        assert (hook(None), tally.count) == ((2, None), 2)

    def test_gates_keep_their_counts(self, clone):
        hook = hl.chain(hl.stop("now"), Tally()) | hl.call_every(2)
        assert hook(1) is None
        assert clone(hook)(2) == hl.stop("now")

    @pytest.mark.parametrize(
        "hook",
        [
            hl.EarlyStopping("val_loss", filter_fn=hl.trailing_mean(2)) | hl.priority({hl.MetricsReported: 1}),
            hl.save("best") | hl.when(hl.any_of(hl.improved(), hl.plateau("f1", 2))),
            hl.map_batch(max) | hl.until(epoch=3),
            hl.SAM() | hl.catch(OSError),
            hl.EMA() | hl.rank_zero_only(),
            hl.Prune({1: 2.0}),
            hl.saving_hook | hl.call_every(5, unit="step"),
        ],
        ids=repr,
    )
    def test_built_in_hooks(self, clone, hook):
        assert repr(hl.HookRegistry([clone(hook)])) == repr(hl.HookRegistry([hook]))

    @pytest.mark.parametrize(
        "build",
        [
            lambda: hl.EMA(0.5, start_step=3) | hl.rank_zero_only(),
            lambda: hl.SWA(2),
            lambda: hl.SAM(0.5) | hl.catch(OSError),
            lambda: hl.Mixup(2.0) | hl.until(epoch=2),
            lambda: hl.EarlyStopping("val_loss", patience=2, mode="max", restore_best=True) | hl.priority(1),
            lambda: hl.scale_lr(0.5) | hl.when(hl.any_of(hl.plateau(patience=2, min_delta=9))),
            lambda: hl.Prune({2: 0.1}),
        ],
        ids=lambda build: repr(build()),
    )
    def test_a_copy_trains_as_the_original_does_and_has_its_state(self, clone, build):
        def trained(*hooks):
            (fitted := trainer(*hooks)).fit(batches(), batches(1), max_epochs=4)
            return fitted

        hook = build()
        copied, original = trained(clone(hook)), trained(hook)
        assert copied.history == original.history != trained().history
        same_weights(copied.model, original.model)
        assert str(clone(hook).state_dict()) == str(hook.state_dict())

    def test_a_used_average_keeps_its_decay_and_goes_on_from_its_own_values(self, clone):
        (fitted := trainer(ema := hl.EMA(0.25))).fit(batches(), max_epochs=1)
        twin, before = clone(ema), copy.deepcopy(ema.state_dict()["average"])
        with torch.no_grad():
            for parameter in fitted.model.parameters():
                parameter.zero_()
        twin(hl.OptimizerStepCompleted(hl.TrainingAccess(fitted.model)))
        same_weights(twin.averaged_model(), {name: value / 4 for name, value in before.items()}, rtol=1e-6, atol=0)
        same_weights(ema.state_dict()["average"], before)


def test_state_reaches_through_pipes_chains_and_users_transformers():
    def build():
        tally = Tally()
        return tally, hl.chain(echo, hl.chain(tally | counting | hl.call_every(2))) | hl.named("outer")

    (_, hook), (tally, fresh) = build(), build()
    for _ in range(3):
        hook(None)
    fresh.load_state_dict(hook.state_dict())
    fresh(None)
    assert tally.count == 2
    fresh.reset()
    fresh(None)
    assert tally.count == 0


def test_reset_also_clears_a_closure():
    hook = echo | counting
    hook(1)
    hook.reset()
    assert hook(1) == (1, 1)


def test_a_users_transformer_keeps_the_trigger_and_may_use_built_in_ones():
    kept = hl.EarlyStopping() | counting
    set_inside = hl.Hook(echo) | (lambda hook: hook | hl.call_every(2, unit="step"))
    assert (kept.trigger, set_inside.trigger) == ((hl.MetricsReported,), (hl.OptimizerStepCompleted,))


def test_an_exception_passes_through_with_a_note():
    def broken(event):
        raise KeyError("mine")

    with pytest.raises(KeyError) as caught:
        hl.HookRegistry([broken]).execute(event(epoch=3, step=40))
    assert caught.value.args == ("mine",)
    assert caught.value.__notes__ == ["in the hook broken at EpochCompleted (epoch 3, step 40)"]


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: hl.call_every(0), "at least 1"),
        (lambda: hl.call_every(2.5), "whole number"),
        (lambda: hl.call_every(1, -1), "at least 0"),
        (lambda: hl.call_every(1, unit="steps"), "Did you mean 'step'"),
        (lambda: hl.call_every(echo), r"@call_every\(3\)"),
        (lambda: hl.Hook(lambda a, b: None), "one argument, the event"),
        (lambda: hl.HookRegistry([functools.partial(lambda a, b, c: None, 1)]), "functools.partial"),
        (lambda: hl.StaticHook(echo), "no argument"),
        (lambda: hl.HookRegistry([hl.EarlyStopping]), r"Call it: EarlyStopping\("),
        (lambda: hl.HookRegistry([hl.stop]), r"Call it: stop\("),
        (lambda: hl.HookRegistry([hl.call_every(2)]), "Pipe a hook into it"),
        (lambda: hl.HookRegistry(["stop"]), "function of one event"),
        (lambda: hl.Hook(echo) | hl.once, "parentheses"),
        (lambda: hl.Hook(echo) | hl.Hook(echo), "chain"),
        (lambda: hl.Hook(echo) | hl.warmup(2), "hooks and schedules"),
        (lambda: hl.Hook(echo) | (lambda hook: None), "must return a callable"),
        (lambda: hl.after(), "epoch or a step"),
        (lambda: hl.on("EpochStarted"), "event classes"),
        (lambda: hl.when(hl.improved), "Call it first"),
        (lambda: hl.when(True), "function of the event"),
        (lambda: hl.catch("OSError"), "exception classes"),
        (lambda: hl.map_batch(echo), r"f\(inputs, targets\)"),
        (lambda: hl.around("step", open), "Choose from"),
        (hl.TrainerHook, "abstract"),
    ],
)
def test_a_bad_argument_fails_where_it_is_written(build, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        build()


def test_a_curried_function_is_a_transformer_although_it_has_a_bind_method():
    @toolz.curry
    def times(count, hook):
        return lambda value: [hook(value) for _ in range(count)]

    assert (hl.Hook(echo) | times(2))("a") == ["a", "a"]


def test_a_mock_is_a_plain_function_although_it_has_every_attribute():
    called = mock.Mock(return_value=None)
    hook = hl.Hook(called) | hl.call_every(2)
    list(hl.attach([hook]).epochs(4))
    assert (called.call_count, type(hook.base_hook_name)) == (2, str)


def test_a_function_outside_a_class_may_call_its_event_self():
    assert (hl.Hook(lambda self: self + 1) | hl.once())(1) == 2
    with pytest.raises(TypeError, match="one argument"):
        hl.Hook(lambda self, event: None)


def test_a_chain_takes_a_new_name_only_from_named():
    twins = hl.chain(repr, repr)
    assert (twins | hl.once()).base_hook_name == twins.base_hook_name
    assert (twins | hl.named("pair")).base_hook_name == "pair"


def test_a_pipe_is_flat_however_long_and_shows_what_it_wraps():
    hook = hl.Hook(echo)
    for _ in range(100):
        hook = hook | hl.priority(1)
    hook = hook | hl.call_every(2)
    assert repr(hook.wrapped.wrapped) == "echo" + " | priority(1)" * 99
    assert passing(pickle.loads(pickle.dumps(hook))) == [2, 4, 6, 8, 10, 12]
    assert (echo | hl.once()).wrapped.wrapped is echo


def test_a_pickled_transformer_names_nothing_private():
    data = pickle.dumps(hl.call_every(2, unit="step") | hl.when(echo) | hl.catch() | hl.named("n") | hl.once())
    assert b"hooklib:call_every" in data
    assert b"hooklib.core" not in data


def test_the_arguments_of_call_every_can_be_read_and_set():
    hook = hl.CallEvery(echo, 3, 1)
    assert (hook.interval, hook.start, hook.unit, hook.final) == (3, 1, None, True)
    hook.interval = 5
    assert (repr(hook), passing(hook)) == ("echo | call_every(5, start=1)", [1, 6, 11])


def test_a_chain_shows_its_members_pipes():
    assert repr(hl.chain(echo | hl.once(), hl.SAM(0.1))) == "chain(echo | once(), SAM(0.1))"


def test_a_users_transformer_may_route_a_hook_that_has_a_class_of_its_own():
    registry = hl.HookRegistry([hl.KeepBest(), hl.EarlyStopping() | (lambda hook: hook | hl.priority(-1))])
    assert repr(registry).index("EarlyStopping() |") < repr(registry).index("KeepBest()\n")


def test_a_hook_that_declares_its_metric_keeps_its_state_when_the_list_is_reordered():
    class Watching(Tally, hl.TrainerHook):
        def __init__(self, metric, count=0):
            self.declare_metric(metric)
            self.count = count

    state = hl.HookRegistry([Watching("a", 1), Watching("b", 2)]).state_dict()
    (registry := hl.HookRegistry([Watching("b"), Watching("a")])).load_state_dict(state)
    assert [hook.count for hook in registry] == [2, 1]
