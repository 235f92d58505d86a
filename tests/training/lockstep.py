"""Fits of several folds, trained together or in turn."""

from fluxnets.datasets.scaling import Scaling
from fluxnets.models.estimator import Fit, find_estimator, model_settings
from fluxnets.models.neural import fitting


def begin_fold(corpus, model, fold, folder, device="cpu", validates=True):
    """A fit with sites, a scaling and a seed of its own."""
    sites = corpus.sites[fold:] + corpus.sites[:fold]
    train, valid = corpus.subset(sites[:3]), corpus.subset(sites[3:4] if validates else [])
    arguments = model_settings(model), train.spec, train.targets, Scaling.from_corpus(train), device
    (folder / str(fold)).mkdir(parents=True, exist_ok=True)
    fit = Fit(100 * fold, folder / str(fold), lambda *_: None)
    return find_estimator(model["name"])(*arguments).begin_fit(train, valid, fit)


def train_together(fits):
    while unended := [fit for fit in fits if not fit.has_ended]:
        fitting.train_until_one_ends(unended)
    return fits
