"""A fitted estimator on disk, with everything needed to use it elsewhere."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets import settings, storage
from fluxnets.features.spec import FeatureSpec
from fluxnets.models.estimator import Estimator, find
from fluxnets.models.scaling import Scaling

MANIFEST = "bundle.json"


@dataclass(frozen=True)
class Bundle:
    """An estimator, its model's name, and the `facts` of its fit: sites, validation loss, night share."""

    name: str
    estimator: Estimator
    simulated: bool
    facts: dict[str, Any]

    def save(self, folder: Path) -> None:
        estimator = self.estimator
        manifest = {
            **storage.stamp("bundle", simulated=self.simulated),
            "model": self.name,
            "settings": estimator.settings.model_dump(mode="json"),
            "features": asdict(estimator.spec),
            "targets": estimator.targets,
            "receptive_field": None if estimator.memory is None else estimator.memory + 1,
            "scaling": {name: values.tolist() for name, values in asdict(estimator.scaling).items()},
            "facts": self.facts,
        }
        with storage.atomic(folder) as draft:
            draft.mkdir()
            estimator.save(draft)
            storage.write_json(draft / MANIFEST, manifest)

    @classmethod
    def load(cls, folder: Path, device: str = "cpu") -> "Bundle":
        manifest = storage.read_json(folder / MANIFEST)
        storage.check_stamp(manifest, "bundle", folder)
        kind, features = find(manifest["model"]), manifest["features"]
        estimator = kind(
            settings.validate(kind.settings_class, manifest["settings"]),
            FeatureSpec(tuple(features["names"]), features["step"], features["resolutions"]),
            tuple(manifest["targets"]),
            Scaling(**{name: np.array(values, np.float32) for name, values in manifest["scaling"].items()}),
            device,
        )
        estimator.load(folder)
        return cls(manifest["model"], estimator, bool(manifest["simulated"]), manifest["facts"])
