import pickle

import pytest
from kit import event

import hooklib as hl


@hl.call_every(2)
def log(step, loss, *, tag=""):
    """Says it."""
    return step, loss, tag


class Logger:
    @hl.once()
    def log(self, step, loss):
        return self, step, loss


def test_it_gets_its_own_arguments_and_gives_none_when_shut():
    log.reset()
    assert [log(step, loss=0.5, tag="a") for step in (1, 2, 3)] == [None, (2, 0.5, "a"), None]
    assert pickle.loads(pickle.dumps(log))(4, 0.1) == (4, 0.1, "")
    assert (log.__name__, log.__doc__, repr(log)) == ("log", "Says it.", "log | call_every(2)")


def test_a_method_counts_for_each_instance():
    first, second = Logger(), Logger()
    assert [first.log(1, 2), first.log(3, 4), second.log(5, loss=6)] == [(first, 1, 2), None, (second, 5, 6)]


def test_further_stages_see_the_call():
    fail = hl.call_every(1)(lambda a, b: a / b) | hl.catch(ZeroDivisionError)
    with pytest.warns(hl.HooklibWarning, match="ZeroDivisionError"):
        assert (fail(4, 2), fail(1, 0)) == (2, None)


@pytest.mark.parametrize("register", [hl.attach, hl.HookRegistry, hl.chain])
def test_it_is_an_error_only_as_a_hook(register):
    with pytest.raises(TypeError, match="log cannot be a Hook"):
        register([log | hl.after(epoch=1)])


def test_what_can_be_a_hook_is_called_as_one_with_an_event_or_nothing():
    every = hl.call_every(1)
    optional = every(lambda size=3, scale=1: size * scale)
    assert [optional(event()), optional(), optional(5), optional(5, scale=2)] == [3, 3, 5, 10]
    assert every(lambda: "tick")("anything") == "tick"
    assert [every(lambda step, loss=0: (step, loss))(*args) for args in [(), (1,), (1, 2)]] == [
        (None, 0),
        (1, 0),
        (1, 2),
    ]
