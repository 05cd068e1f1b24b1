"""`check_resume` on a hand-written loop that forgets one thing at a time."""

import functools
import gc
import itertools
import os
import random
import tempfile

import pytest
import torch
from kit import batches, mlp
from torch import nn
from torch.nn.functional import cross_entropy

import hooklib as hl

DATA = batches(12)
CAUSES = {
    None: None,
    "to seed": "nondeterministic",
    "to load": "not resumed",
    "model": "weights",
    "order": "data",
    "streams": "random",
    "teacher": "gradients",
    "schedulers": "rate",
    "optimizers": "optimizer",
    "budget": "length",
}


class ByKeyword(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *, inputs):
        return self.net(nn.functional.dropout(inputs, 0.1))


def train(folder, forgets=None, kind="plain"):
    """It saves after each turn of its optimizers, and makes 12 such turns."""
    seed = int.from_bytes(os.urandom(4)) if forgets == "to seed" else torch.initial_seed()
    model = mlp(dropout=0.2, seed=0 if kind == "seeded" and forgets != "to seed" else seed)
    call = torch.compile(model, backend="eager") if kind == "compiled" else model
    parts = [model[0], model[4]] if kind == "two optimizers" else [model]
    optimizers = [torch.optim.Adam(part.parameters(), 0.01) for part in parts]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5) for optimizer in optimizers]
    scaler = torch.amp.GradScaler("cpu", enabled=kind == "scaler")
    own = {"order": 0, "teacher": torch.zeros(3), "budget": 12}
    objects = {"model": [model], "optimizers": optimizers, "schedulers": schedulers, "scaler": [scaler]}

    if (folder / "last.pt").exists() and forgets != "to load":
        saved = torch.load(folder / "last.pt")
        if forgets == "optimizers":
            saved["optimizers"] = [state | {"state": {}} for state in saved["optimizers"]]
        for name, group in objects.items():
            for part, state in zip(group, saved[name], strict=True):
                if name != forgets or name == "optimizers":
                    part.load_state_dict(state)
        own |= {name: saved[name] for name in own if name != forgets}
        if forgets != "streams":
            torch.set_rng_state(saved["streams"])

    def backward():
        for _ in range(2 if kind == "accumulation" else 1):
            inputs, targets = DATA[own["order"] * 5 % 12]
            own["order"] += 1
            outputs = ByKeyword(model)(inputs=inputs) if kind == "keywords" else call(inputs)
            scaler.scale(cross_entropy(outputs - own["teacher"], targets)).backward()
        own["teacher"] = (own["teacher"] + outputs.detach().mean(0)) / 2

    while own["budget"]:
        model.zero_grad()
        if kind == "closure":
            optimizers[0].step(backward)
        else:
            backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
        own["budget"] -= 1
        states = {name: [part.state_dict() for part in group] for name, group in objects.items()}
        torch.save(states | own | {"streams": torch.get_rng_state()}, folder / "last.pt")


@pytest.mark.parametrize("forgets", CAUSES)
@pytest.mark.parametrize(
    "kind", ["plain", "seeded", "keywords", "accumulation", "scaler", "two optimizers", "compiled", "closure"]
)
def test_a_loop_is_told_what_it_forgets(kind, forgets):
    result = hl.check_resume(functools.partial(train, forgets=forgets, kind=kind))
    assert (result.cause, result.exact, bool(result)) == (CAUSES[forgets], not forgets, not forgets)
    assert len(repr(result)) <= 230


@pytest.mark.parametrize(("forgets", "update"), [("model", 4), ("order", 4), ("schedulers", 5), ("budget", 13)])
def test_it_names_the_first_update_that_differs(forgets, update):
    result = hl.check_resume(functools.partial(train, forgets=forgets))
    assert result.update == update
    assert f"differs at update {update}:" in str(result)
    assert f"differs at update {update}:" in result._repr_html_()


def simple(folder, steps=8, every=1, load=("first", "second"), optimizer=torch.optim.SGD, around=lambda step: step()):
    models = {"first": nn.Linear(4, 3), "second": nn.Linear(4, 3)}
    optimizers = [optimizer(model.parameters(), 0.1) for model in models.values()]
    saved = torch.load(folder / "last.pt") if (folder / "last.pt").exists() else {"done": 0}
    for name in load if saved["done"] else ():
        models[name].load_state_dict(saved[name])
    for step in range(saved["done"], steps):
        for one in optimizers:
            one.zero_grad()
            cross_entropy(sum(model(DATA[step][0]) for model in models.values()), DATA[step][1]).backward()
            around(one.step)
        if (step + 1) % every == 0:
            torch.save(
                {name: model.state_dict() for name, model in models.items()} | {"done": step + 1}, folder / "last.pt"
            )


def test_the_weights_of_a_second_optimizer_count_too():
    assert hl.check_resume(functools.partial(simple, load=["first"])).cause == "weights"


def test_a_break_before_the_first_save_and_streams_that_nothing_draws_on_are_no_fault():
    result = hl.check_resume(functools.partial(simple, every=4))
    assert str(result).startswith("Exact. Resumed after update 8 of 16,")


def test_a_step_inside_a_step_is_one_update():
    class Subclass(torch.optim.SGD):
        def step(self):
            return super().step()

    torch.optim.SGD(mlp().parameters())
    assert " of 16," in str(hl.check_resume(functools.partial(simple, optimizer=Subclass)))


def test_noise_inside_the_step_is_random():
    class Noisy(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data += random.random()

    assert hl.check_resume(functools.partial(simple, optimizer=Noisy)).cause == "random"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_two_last_places_that_cancel_are_seen(dtype):
    calls = itertools.count()

    def job(folder):
        weights = nn.Parameter(torch.tensor([1.25, 1.5], dtype=dtype))
        if next(calls):
            weights.data = weights.data.nextafter(torch.tensor([2, 0], dtype=dtype))
        for _ in range(4):
            torch.optim.SGD([weights]).step()

    assert hl.check_resume(job).cause == "nondeterministic"


def swallow(step):
    try:  # noqa: SIM105
        step()
    except Exception:
        pass


def give_up(folder):
    swallow(lambda: simple(folder))


def fails_to_load(folder):
    simple(folder, load=["third"])


def global_state():
    modules = torch.nn.modules.module
    optimizers = torch.optim.Optimizer.profile_hook_step.__globals__
    hooks = [
        dict(value) for name, value in (vars(modules) | optimizers).items() if name.startswith("_global_") and value
    ]
    return hooks, torch.get_rng_state().tolist(), random.getstate(), os.listdir(tempfile.gettempdir())


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (simple, None, ""),
        (lambda folder: None, ValueError, "saw no update"),
        (functools.partial(simple, steps=1), ValueError, "2 updates, too few for breaks=3"),
        (functools.partial(simple, around=swallow), ValueError, "swallowed"),
        (give_up, ValueError, "swallowed"),
        (lambda folder: 1 / 0, ZeroDivisionError, "raised this in its first unbroken run"),
        (fails_to_load, KeyError, "raised this in the restart after a break at update 5"),
        ("train", TypeError, "must be a function"),
    ],
)
def test_mistakes_get_a_message_and_nothing_is_left_behind(job, error, message, tmp_path, monkeypatch):
    simple(tmp_path)  # so that torch has made its own temporary folders
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    before = global_state()
    if error:
        with pytest.raises(error, match=message):
            hl.check_resume(job)
    else:
        assert hl.check_resume(job)
    assert global_state() == before


def test_it_keeps_no_weights():
    def job(folder):
        weights = nn.Parameter(torch.zeros(100_000))
        optimizer = torch.optim.SGD([weights])
        for _ in range(20):
            weights.grad = torch.ones_like(weights)
            optimizer.step()
        alive.append(sum(type(thing) is torch.Tensor and thing.numel() >= 100_000 for thing in gc.get_objects()))

    alive = []
    assert hl.check_resume(job, breaks=1).cause == "not resumed"
    assert max(alive) - min(alive) <= 1


def test_pytest_shows_the_whole_explanation(pytester):
    pytester.makepyfile(
        f"""
        import functools, runpy
        import hooklib as hl

        def test_it():
            train = functools.partial(runpy.run_path({__file__!r})["train"], forgets="order")
            assert hl.check_resume(train)
        """
    )
    explanation = repr(hl.check_resume(functools.partial(train, forgets="order")))
    assert f"assert {explanation}" in pytester.runpytest_inprocess("-p", "no:xdist").stdout.str()
