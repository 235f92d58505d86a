"""Fits that train together end as they would alone, whatever happens to the others."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fluxnets.errors import Diverged, UserError
from fluxnets.models.neural.network_fit import CHECKPOINT
from fluxnets.runtime.tasks import parse_task_numbers
from tests.models.support import read_corpus
from tests.support import quick
from tests.training.lockstep import begin_fold, train_together

LIGHTNINGS_CHECKPOINT = Path(__file__).parents[1] / "released" / "lstm.ckpt"
SHORT = {"max_steps": 6, "validate_every": 2, "learning_rate": 0.003}
# The first three share each pass, though they stop at different steps. The last is wider, and only shares the process.
TRIALS = [
    {},
    {"max_steps": 3, "dropout": 0.3, "learning_rate": 0.001, "weight_decay": 1, "average_steps": 1},
    {"validate_every": 3, "dropout": 0},
    {"width": 10, "max_steps": 2},
]


def assert_same_fit(actual, expected):
    actual.finish()
    expected.finish()
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-4)
    torch.testing.assert_close(actual.average.state_dict(), expected.average.state_dict(), atol=2e-5, rtol=0)


class FailingAt:
    def __init__(self, batches, step, error):
        self.batches, self.step, self.error = batches, step, error

    def __getitem__(self, step):
        if step == self.step:
            raise self.error
        return self.batches[step]


@pytest.mark.filterwarnings("error:There is a performance drop")  # an operation that vmap does for one fit at a time
@pytest.mark.parametrize(
    ("name", "settings"),
    [("hybrid", {}), ("lstm", {"piece_steps": 183}), ("tcn", {}), ("fcn", {"water_balance": True})],
    ids=str,
)
def test_together_is_as_alone(name, settings, world, daily_towers, tmp_path):
    given = quick(name, **SHORT, **settings)
    corpus = read_corpus(world.towers if name == "hybrid" else daily_towers, given)

    def begin(folder):
        return [begin_fold(corpus, given["model"] | trial, fold, folder) for fold, trial in enumerate(TRIALS)]

    together = train_together(begin(tmp_path / "together"))
    assert [fit.step for fit in together] == [6, 3, 6, 2]
    for fit, alone in zip(together, begin(tmp_path / "alone"), strict=True):
        assert_same_fit(fit, *train_together([alone]))


def test_a_fit_that_fails_or_diverges_spares_the_others_and_each_resumes_where_it_was(daily_towers, tmp_path):
    given = quick("lstm", **SHORT | {"piece_steps": 120, "patience": 2})
    corpus, model = read_corpus(daily_towers, given), given["model"]
    failing, diverging, killed = (begin_fold(corpus, model, fold, tmp_path) for fold in range(3))
    failing.batches = FailingAt(failing.batches, 3, OSError("unreadable"))
    diverging.weights[0].data.fill_(math.nan)
    killed.batches = FailingAt(killed.batches, 5, SystemExit())
    with pytest.raises(SystemExit):
        train_together([failing, diverging, killed])
    with pytest.raises(OSError, match="unreadable"):
        failing.finish()

    resumed = [begin_fold(corpus, model, fold, tmp_path) for fold in range(4)]
    assert [fit.step for fit in resumed] == [2, 4, 4, 0]
    train_together(resumed)
    with pytest.raises(Diverged):
        resumed[1].finish()
    for fold in (0, 2, 3):
        assert_same_fit(resumed[fold], *train_together([begin_fold(corpus, model, fold, tmp_path / "alone")]))


def test_a_checkpoint_that_lightning_wrote_resumes(daily_towers, tmp_path):
    """Released runs hold such checkpoints. This one is of the same model, after four of its six steps."""
    given = quick("lstm", **SHORT | {"piece_steps": 120})
    (tmp_path / "0").mkdir()
    written = torch.load(shutil.copy(LIGHTNINGS_CHECKPOINT, tmp_path / "0" / CHECKPOINT))
    fit = begin_fold(read_corpus(daily_towers, given), given["model"], 0, tmp_path)
    torch.testing.assert_close(fit.network.state_dict(prefix="network."), written["state_dict"])
    torch.testing.assert_close(fit.carried, written["carried"])
    train_together([fit])
    fit.finish()
    assert fit.history[:-1] == written["history"]
    assert [moments["step"] for moments in fit.moments] == [6] * len(fit.weights)


def test_several_tasks_are_named_by_spans():
    assert parse_task_numbers("3") == [3]
    assert parse_task_numbers("0,3,5-7") == [0, 3, 5, 6, 7]
    for text in ("7-5", "-1", "", "0-", "all"):
        with pytest.raises(UserError, match="names no tasks"):
            parse_task_numbers(text)
