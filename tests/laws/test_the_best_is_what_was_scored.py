"""Law 2. Weights that are handed back as the best earn that value again, through any loader."""

import pytest
from scored_jobs import rescore

from hooklib.run.scored import Scored


def is_right(seed):
    _, earned, now = rescore(seed)
    return now == pytest.approx(dict.fromkeys(now, earned), rel=1e-5)


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_the_best_weights_score_the_best_value(first_seed):
    assert [seed for seed in range(first_seed, first_seed + 20) if not is_right(seed)] == []


def test_the_new_score_notices_other_weights(monkeypatch):
    monkeypatch.setattr(Scored, "of", lambda self, name: "live")
    assert not all(map(is_right, range(20)))
