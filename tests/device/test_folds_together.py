"""Folds on one card: what training them together saves, and that each is still a task of its own."""

import numpy as np
import pandas as pd
import pytest

import fluxnets
from fluxnets.datasets.batches import StepBatches
from fluxnets.errors import UserError
from fluxnets.models.neural import fitting
from tests.device.costs import cost_of_a_step
from tests.device.support import teach_lightning
from tests.models.support import read_corpus
from tests.standin import on_standin
from tests.support import quick


@pytest.mark.parametrize(("name", "gain"), [("hybrid", 6), ("tcn", 4), ("fcn", 4), ("lstm", 3.5)])
@on_standin
def test_eight_folds_share_their_launches_and_a_step_never_waits(
    name, gain, world, daily_towers, tmp_path, monkeypatch
):
    given = quick(name, dropout=0, **({"piece_steps": 120} if name == "lstm" else {}))  # a step without a spin-up
    corpus = read_corpus(world.towers if name == "hybrid" else daily_towers, given)
    alone, waits_alone = cost_of_a_step(corpus, given["model"], 1, tmp_path, monkeypatch)
    together, waits_together = cost_of_a_step(corpus, given["model"], 8, tmp_path, monkeypatch)
    assert waits_alone == waits_together == 0
    assert 8 * alone >= gain * together, (alone, together)


@on_standin
def test_the_tasks_of_a_card_train_together_and_fail_on_their_own(daily_towers, tmp_path, monkeypatch):
    settings = {**quick("fcn", max_steps=4, validate_every=2), "towers": daily_towers, "split": {"folds": 4}}
    on_card = {"run": tmp_path / "card", "device": "cuda", "workers": 3}
    sizes, seeds, train, batch = [], [], fitting.train_until_one_ends, StepBatches.__getitem__

    def watched(fits):
        sizes.append(len(fits))
        seeds.extend(fit.fit.seed for fit in fits)
        assert [task.state for task in fluxnets.status(on_card["run"]).tasks].count("running") == len(fits)
        train(fits)

    teach_lightning(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "train_until_one_ends", watched)
        patch.setattr(
            StepBatches,
            "__getitem__",
            lambda self, step: 1 / 0 if (self.seed, step) == (seeds[1], 2) else batch(self, step),
        )
        with pytest.raises(UserError, match=r"Task 1 \(fcn, fold 1\) failed: ZeroDivisionError"):
            fluxnets.train(settings, **on_card, task=range(4))
    assert sizes == [3, 3, 1]  # the fourth took the place of the one that failed
    assert [task.state for task in fluxnets.status(on_card["run"]).tasks] == ["done", "failed", "done", "done", "to do"]

    in_turn = on_card | {"run": tmp_path / "in-turn", "workers": 1}
    runs = fluxnets.train(settings, **on_card, stage="folds"), fluxnets.train(settings, **in_turn, task=[1, 3])
    for log in ("1.csv", "3.csv"):
        np.testing.assert_allclose(*(pd.read_csv(run / "logs" / log) for run in runs), rtol=1e-4)
