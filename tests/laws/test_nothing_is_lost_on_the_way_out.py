"""Law 4. A run deletes only what it has replaced, and a failure to save reaches the user."""

import pytest
from breaking import KILLS, compare

from hooklib.run.saving.checkpoints import Checkpoints


@pytest.mark.parametrize("way", ["signal", "break", "full disk", *KILLS])
def test_what_was_trained_is_on_disk_or_the_user_is_told(way):
    comparisons = [compare(seed, [way], ["plain", "steps", "batches", "batches by steps"]) for seed in range(200, 215)]
    assert [
        (one.words, one.losses, one.differences) for one in comparisons if one.losses or one.verdict == "wrong"
    ] == []
    assert all(one.was_killed for one in comparisons) == (way == "kill")


def test_the_comparison_notices_a_save_that_is_left_out(monkeypatch):
    monkeypatch.setattr(Checkpoints, "save_last", lambda *_, **__: None)
    assert any(compare(seed, ["signal"], ["batches"]).losses for seed in range(10))
