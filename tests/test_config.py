import json

import pytest

import hooklib as hl


def test_hooks_from_json():
    items = json.loads("""[
        {"type": "EarlyStopping", "patience": 3, "priority": 1, "pipe": [{"type": "call_every", "interval": 2}]},
        {"type": "Prune", "thresholds": {"2": 0.5}, "filter_fn": {"type": "trailing_mean", "window": 2}},
        {"type": "save", "tag": "best", "pipe": [{"type": "when", "condition": {"type": "improved", "mode": "min"}}]},
        {"type": "saving_hook", "priority": {"EpochStarted": -1},
         "pipe": [{"type": "on", "event_types": "EpochStarted"}]},
        {"type": "chain", "hooks": [{"type": "freeze", "patterns": ["a.*", "b"]}],
         "pipe": [{"type": "catch", "exception_types": ["OSError"]}]}
    ]""")
    hooks = hl.from_config([*items, ready := hl.KeepBest()])
    assert list(map(repr, hooks[:-1])) == [
        "EarlyStopping(patience=3) | call_every(2) | priority(1)",
        "Prune(thresholds={2: 0.5}, filter_fn=trailing_mean(2))",
        "save('best') | when(improved(mode='min'))",
        "saving_hook | on(EpochStarted) | priority({EpochStarted: -1})",
        "chain(freeze('a.*', 'b')) | catch(OSError)",
    ]
    assert hooks[-1] is ready
    assert items[0]["type"] == "EarlyStopping"
    assert hl.replay(hooks[:1], {"val_loss": [1] * 9}).decisions[0].epoch == 8


def nested(depth, width=1):
    item = {"type": "stop"}
    for _ in range(depth):
        item = {"type": "chain", "hooks": [item] * width}
    return item


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        ({"type": "EarlyStoping"}, r"items\[1\]: there is no type 'EarlyStoping'. Did you mean 'EarlyStopping'"),
        ({"type": "os.system"}, "no type"),
        ({"type": "EMA", "decai": 1}, r"items\[1\]: EMA has no argument 'decai'. Did you mean 'decay'"),
        ({"type": "plateau", "mod": 1}, "Did you mean 'mode'"),
        ({"type": "EMA", "decay": "0.9"}, r"items\[1\]: EMA's decay must be a number"),
        ({"type": "stop", "pipe": [{"type": "call_every"}]}, r"items\[1\].pipe\[0\]: .*interval"),
        ({"type": "stop", "pipe": ["once"]}, "needs a 'type'"),
        ({"type": "stop", "priority": {"EpochDone": 1}}, "Did you mean 'Epoch"),
        ({"type": "once"}, "is a transformer"),
        ({"patience": 3}, "needs a 'type'"),
        (nested(5000), "nested more than 32"),
        (nested(14, width=9), "over 10000 values"),
    ],
)
def test_a_bad_item_is_named(item, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        hl.from_config([{"type": "stop"}, item])


@pytest.mark.parametrize("name", ["EMA", "set_lr", "plateau", "saving_hook"])
def test_a_users_type_wins_over_a_built_in(name, monkeypatch):
    monkeypatch.setattr("hooklib.config._registered", {})
    hl.register_type(name, lambda: hl.stop("mine"))
    assert repr(hl.from_config([{"type": name}])) == "[stop('mine')]"


def test_directives_merge_into_one_hook():
    both = [{"type": "stop"}, {"type": "scale_lr", "factor": 0.5}]
    (decision,) = hl.replay([{"type": "merge", "directives": both}], {"val_loss": [1, 1]}).decisions
    assert decision.directive == hl.merge(hl.stop(), hl.scale_lr(0.5))


def test_a_number_that_pyyaml_leaves_as_text_is_a_number_and_a_name_stays_text():
    plateau, best = hl.from_config(
        [{"type": "ReduceLROnPlateau", "min_lr": "1e-6"}, {"type": "SaveBest", "tag": "1e3"}]
    )
    assert (plateau.min_lr, best.tag) == (1e-6, "1e3")
