"""What a run knows of its own limits: its prediction intervals, and the climates that it has seen."""

from dataclasses import asdict, dataclass

import numpy as np

from fluxnets import storage
from fluxnets.evaluation import applicability
from fluxnets.evaluation.intervals import LEVEL, Interval
from fluxnets.features.spec import FeatureSpec, category
from fluxnets.runs.folder import Run
from fluxnets.variables import describe

_TRACE_OF_RAIN = 0.01  # mm/h, 7 mm a month


@dataclass(frozen=True)
class Trust:
    """`intervals` by scale ('step', 'monthly') and target; the towers' aligned `climates` `(site, month, feature)` in
    the model's `features`; and the `groups` within which towers were never tested against each other.

    `classes` are the towers' IGBP codes, in the order of `climates`.
    """

    intervals: dict[str, dict[str, Interval]]
    features: list[str]
    climates: np.ndarray
    groups: np.ndarray
    classes: list[str] | None = None

    @classmethod
    def load(cls, run: Run) -> "Trust":
        kept = storage.read_json(run.trust)
        intervals = {s: {t: Interval(**one) for t, one in each.items()} for s, each in kept["intervals"].items()}
        return cls(intervals, kept["features"], np.array(kept["climates"]), np.array(kept["groups"]), kept.get("classes"))

    def save(self, run: Run) -> None:
        arrays = {"climates": self.climates.tolist(), "groups": self.groups.tolist()}
        storage.write_json(run.trust, {"level": LEVEL, **asdict(self), **arrays})

    def dissimilarity(self, spec: FeatureSpec, climates: np.ndarray, lat: np.ndarray) -> np.ndarray:
        """Of places with these monthly means `(place, month, feature)` of all features. Over 1 is outside."""
        places = applicability.aligned(climates[:, :, [spec.names.index(name) for name in self.features]], lat)
        # To an ecosystem, 100 and 300 mm of rain differ more than 1,100 and 1,300 do.
        is_rain = np.array([describe(name).kind == "total" for name in self.features], bool)
        measured = np.array([not category(name) for name in self.features], bool)
        both = (np.where(is_rain, np.log(np.abs(a) + _TRACE_OF_RAIN), a) for a in (self.climates, places))
        return applicability.dissimilarity(next(both), self.groups, next(both), measured)
