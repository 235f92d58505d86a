"""Where a new run, product or store of predictions may not be put."""

from collections.abc import Iterable
from pathlib import Path

from fluxnets.errors import UserError
from fluxnets.runs.files import MANIFEST

# What a run keeps in its folder, or will keep once it is finished.
_NAMES_IN_A_RUN = {
    *("members", "trials", "logs", "tested", "checkpoints", "tasks", "slurm", "daily", ".fluxnets"),
    *("predictions.zarr", "observations.zarr", MANIFEST, "config.yaml", "trust.json"),
    *("sites.csv", "folds.csv", "trials.csv", "scores.csv", "top_scores.csv", "coverage.csv"),
}


def check_place(out: Path, stores: Iterable[Path]) -> None:
    """Refuse an output inside one of the `stores` that it is made from, or among the own files of any run."""
    place = out.resolve()
    for store in stores:
        if place.is_relative_to(store.resolve()):
            raise UserError(f"{out} is or lies inside the input {store}. Choose an output outside it.")
    for part in (place, *place.parents):
        if part.name in _NAMES_IN_A_RUN and (part.parent / MANIFEST).exists():
            raise UserError(f"{out} belongs to a run's cross-validation, in {part.parent}. Choose another output.")
