"""What an optimiser step costs on the stand-in."""

from tests.device.support import fuse_stores, teach_lightning
from tests.standin import DEVICE, counting
from tests.training.lockstep import begin_fold, train_together


def cost_of_a_step(corpus, model, folds, folder, monkeypatch):
    """The launches, uploads among them, and the waits of one optimiser step of so many folds together.

    They are what a third step adds to two. The water stores count as the one kernel that a card has for them.
    """
    teach_lightning(monkeypatch)
    fuse_stores(monkeypatch)
    costs = []
    for steps in (2, 3):
        settings = model | {"max_steps": steps}
        fits = [begin_fold(corpus, settings, fold, folder, DEVICE, validates=False) for fold in range(folds)]
        with counting() as counts:
            train_together(fits)
        for fit in fits:
            fit.finish()
        costs.append(counts)
    short, long = costs
    print(long.operations - short.operations, long.waits_at - short.waits_at)
    return long.launches + long.uploads - short.launches - short.uploads, long.waits - short.waits
