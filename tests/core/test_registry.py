import attrs
import pytest
from kit import batches, event, recorder, trainer

import hooklib as hl


def noting(log, name):
    return hl.Hook(lambda event: log.append(name), name)


def test_events_go_by_trigger_and_other_objects_to_hooks_without_one():
    log = []
    registry = hl.HookRegistry([noting(log, "plain"), noting(log, "start") | hl.on(hl.EpochStarted)])
    for obj in (event(hl.EpochStarted), event(hl.EpochCompleted), event(hl.ModelReady), "anything"):
        assert registry.execute(obj) is None
    assert log == ["start", "plain", "plain"]


def test_execute_merges_directives_and_ignores_other_results():
    registry = hl.HookRegistry([hl.stop("a"), lambda: [hl.stop("b"), hl.save()], lambda: 42, lambda: "text"])
    assert registry.execute(event()) == hl.merge(hl.stop("a; b"), hl.save())


def test_later_hooks_see_a_changed_copy():
    hook, seen = recorder(hl.BatchPrepared, read=lambda event: event.inputs)
    registry = hl.HookRegistry([hl.map_batch(lambda x, y: (x + 1, y)), hl.map_batch(lambda x, y: (x * 10, y)), hook])
    registry.execute(event(hl.BatchPrepared, inputs=1))
    assert seen == [20]


def test_a_conflict_names_both_hooks():
    def setting(lr):
        return hl.TrainingDirective(parameter_group_updates={"all": {"lr": lr}})

    registry = hl.HookRegistry([setting(0.1) | hl.named("warm"), hl.stop(), setting(0.2) | hl.named("cold")])
    with pytest.raises(hl.DirectiveConflictError, match="warm and cold conflict.*'lr'"):
        registry.execute(event())


def test_priorities_order_nested_chains_and_ties_keep_list_order():
    log = []
    a, b, c, d = (noting(log, name) | hl.on(hl.EpochStarted, hl.EpochCompleted) for name in "abcd")
    registry = hl.HookRegistry([a | hl.priority({hl.EpochCompleted: 5}), hl.chain(b, hl.chain(c | hl.priority(-1))), d])
    registry.execute(event(hl.EpochStarted))
    registry.execute(event(hl.EpochCompleted))
    assert "".join(log) == "cabd" + "cbda"
    assert [line[16] for line in repr(registry).splitlines()] == log


@pytest.mark.parametrize(
    ("hooks", "problem"),
    [
        ([print | hl.runs_after("repr"), repr], "print must run after repr"),
        ([repr | hl.priority(1), print | hl.runs_after("repr")], "print must run after repr"),
        ([repr, print | hl.on(hl.EpochStarted) | hl.runs_after("repr")], "print must run after repr"),
        ([repr, print | hl.runs_after("reprs")], "Did you mean 'repr'"),
    ],
)
def test_a_declared_order_is_checked_when_the_run_starts(hooks, problem):
    with pytest.raises(ValueError, match=problem):
        hl.attach(hooks)


class Several:
    def __init__(self):
        self.log = []

    @hl.on(hl.ModelReady)
    def set_up(self, event):
        self.log.append("up")

    @hl.on(hl.EpochStarted)
    def start(self, event):
        self.log.append(f"s{event.epoch}")

    @hl.on(hl.EpochCompleted)
    def end(self):
        self.log.append("e")

    @hl.on(hl.RunCompleted)
    def clean_up(self, event):
        self.log.append("down")

    def state_dict(self):
        return {"log": self.log}

    def load_state_dict(self, state):
        self.log = state["log"]


class SeveralAsSubclass(Several, hl.TrainerHook):
    pass


@pytest.mark.parametrize("cls", [Several, SeveralAsSubclass])
def test_a_class_has_several_handlers_and_its_set_up_is_never_gated(cls):
    owner = cls()
    fitted = trainer(owner | hl.call_every(2))
    fitted.fit(batches(), max_epochs=3)
    assert owner.log == ["up", "s2", "e", "down"]
    assert fitted.hooks.state_dict()[cls.__name__] == {"wrapped": {"log": owner.log}}


def test_defining_a_registered_function_again_replaces_it():
    registry, log = hl.HookRegistry(), []
    fitted = trainer(hooks=registry)
    for version in (1, 2):

        @registry.on(hl.EpochStarted)
        def note(event, version=version):
            log.append(version)

    fitted.fit(batches(), max_epochs=1)
    assert (log, len(registry), fitted.hooks) == ([2], 1, registry)


def test_remove_by_hook_function_or_name():
    hook = print | hl.once()
    registry = hl.HookRegistry([hook, repr | hl.once(), hl.EarlyStopping()])
    for given in (hook, repr, "EarlyStopping"):
        assert given in registry
        registry.remove(given)
    assert registry.hooks == []
    with pytest.raises(ValueError, match="not registered"):
        registry.remove(hook)


def test_state_is_keyed_by_name_and_metric_so_the_list_can_be_reordered():
    first = hl.HookRegistry([hl.EarlyStopping("loss"), hl.EarlyStopping("f1"), hl.EarlyStopping("loss", min_delta=5)])
    for loss in (3, 2):
        first.execute(event(hl.MetricsReported, row={"loss": loss, "f1": loss / 10}))
    assert list(first.state_dict()) == ["EarlyStopping(loss)", "EarlyStopping(f1)", "EarlyStopping(loss)#2"]
    f1, loss, strict = hl.EarlyStopping("f1", patience=2), hl.EarlyStopping("loss"), hl.EarlyStopping("loss")
    hl.HookRegistry([f1 | hl.priority(1), hl.chain(loss), strict]).load_state_dict(first.state_dict())
    assert [(h.monitor.best_value, h.monitor.bad_checks) for h in (f1, loss, strict)] == [(0.3, 1), (2, 0), (2, 1)]


def test_state_without_its_hook_and_a_hook_without_its_state_are_named():
    state = hl.HookRegistry([hl.EarlyStopping("loss")]).state_dict()
    with pytest.warns(hl.HooklibWarning) as caught:
        hl.HookRegistry([hl.KeepBest("f1"), print]).load_state_dict(state)
    assert ["EarlyStopping(loss)" in str(caught[0].message), "KeepBest(f1)" in str(caught[1].message)] == [True, True]
    assert len(caught) == 2


def test_an_event_of_your_own():
    @attrs.frozen
    class Sampled(hl.TrainingEvent):
        text: str = ""

    hook, seen = recorder(Sampled, read=lambda event: event.text)
    with hl.attach([hook | hl.call_every(2)], emits=[Sampled]) as run:
        for text in "abcd":
            run.emit(Sampled, text=text)
    assert seen == ["b", "d"]


def test_views_escape_users_text():
    hook = print | hl.named("<script>") | hl.call_every(2)
    history = hl.replay([hl.stop("<script>") | hl.named("<script>")], {"<script>": [1.0]})
    for view in (hook, hl.chain(hook), hl.HookRegistry([hook]), history):
        assert "<script>" not in view._repr_html_()
        assert "&lt;script&gt;" in view._repr_html_()


def test_a_run_refuses_a_new_hook_only_while_it_lives():
    registry, on_batches = hl.HookRegistry(), print | hl.on(hl.BackwardCompleted)
    with hl.attach(registry) as run, pytest.raises(ValueError, match="BackwardCompleted"):
        registry.register(on_batches)
    registry.register(on_batches)
    assert registry.hooks == [on_batches] == run.hooks.hooks


@pytest.mark.parametrize("dropped", [False, True])
def test_the_state_follows_the_hooks_after_a_run_has_ended(dropped):
    registry = hl.HookRegistry([first := hl.EarlyStopping("a", mode="min")])
    with hl.attach(registry) as run:
        run.report(a=1.0)
    if dropped:
        del run
    registry.register(hl.EarlyStopping("b", mode="min"))
    assert list(registry.state_dict()) == ["EarlyStopping(a)", "EarlyStopping(b)"]
    registry.remove(first)
    assert list(registry.state_dict()) == ["EarlyStopping(b)"]


def test_a_hook_added_between_two_fits_is_checked_by_the_second():
    (fitted := trainer()).fit(batches(), max_epochs=1)
    fitted.hooks.register(needs_validation := print | hl.on(hl.ValidationCompleted))
    with pytest.raises(ValueError, match="ValidationCompleted"):
        fitted.fit(batches(), max_epochs=2)
    fitted.hooks.remove(needs_validation)
    fitted.hooks.register(hl.stop("added"))
    assert fitted.fit(batches(), max_epochs=9).stop_reason == "added"


def test_a_misspelt_entry_of_decides_is_refused():
    class Stopper(hl.TrainerHook):
        decides = ("stop",)

        def __call__(self, event):
            return hl.stop()

    with pytest.raises(ValueError, match="Stopper.decides.*stop_after_step"):
        hl.attach([Stopper()])


def test_a_method_is_removed_as_itself_and_leaves_its_siblings():
    class Log:
        def one(self, event): ...

        def two(self, event): ...

    log = Log()
    (registry := hl.HookRegistry([log.one, log.two])).remove(log.one)
    assert (log.one in registry, log.two in registry) == (False, True)
