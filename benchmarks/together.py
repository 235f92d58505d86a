"""An optimiser step of eight folds on one GPU, together against in turn, COUNTED on the tests' stand-in device."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from benchmarks.harness import Bench, Result
from tests.device.costs import cost_of_a_step
from tests.models.support import read_corpus
from tests.standin import on_standin

_FOLDS = 8
_TARGET = 4  # for the time on a card, which launches rule


def run(bench: Bench) -> Iterator[Result]:
    for model in ("hybrid", "lstm", "tcn", "fcn"):
        (alone, _), (together, waits) = _count(towers=bench.towers("wide"), model=model)
        detail = f"{_FOLDS * alone} against {together}, uploads among them; {waits} waits"
        yield Result(
            f"a step of {_FOLDS} {model} folds, launches in turn over together",
            _FOLDS * alone / together,
            _TARGET,
            detail,
        )


@on_standin
def _count(towers: Path, model: str) -> list[tuple[int, int]]:
    """The launches and the waits of one fold, and of all together, at the model's default settings."""
    corpus = read_corpus(towers, {"model": model, "features": ["met", "prec", "EVI"], "workers": 1})
    with pytest.MonkeyPatch.context() as monkeypatch, tempfile.TemporaryDirectory() as folder:
        return [cost_of_a_step(corpus, {"name": model}, folds, Path(folder), monkeypatch) for folds in (1, _FOLDS)]
