"""What an optimiser step costs on the stand-in."""

from fluxnets.models.neural.fitting import TrainingModule
from tests.device.support import fuse_stores, teach_lightning
from tests.standin import DEVICE, counting
from tests.training.lockstep import begin_fold, train_together


def cost_of_a_step(corpus, model, folds, folder, monkeypatch):
    """The launches, uploads among them, and the waits of one optimiser step of so many folds together.

    It is the second step, since the first sets AdamW up. The two launches of the water stores' kernel are left out.
    """
    so_far = []

    def note(*_):
        so_far.append((counts.launches + counts.uploads, counts.waits))

    teach_lightning(monkeypatch)
    fuse_stores(monkeypatch)
    monkeypatch.setattr(TrainingModule, "on_train_batch_end", note)
    settings = model | {"max_steps": 2}
    fits = [begin_fold(corpus, settings, fold, folder, DEVICE, validates=False) for fold in range(folds)]
    with counting() as counts:
        train_together(fits)
    for fit in fits:
        fit.finish()
    return tuple(after - before for before, after in zip(*so_far, strict=True))
