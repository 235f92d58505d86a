"""Which features a model takes, and at what resolution it learnt their drivers."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fluxnets import timeaxis
from fluxnets.timeaxis import Step
from fluxnets.variables import PFTS, describe

PFT_FEATURES = tuple(f"PFT_{name}" for name in PFTS)
GROUPS = {
    "met": ("TA", "VPD", "SW_IN", "SW_IN_POT", "dSW_IN_POT"),
    "prec": ("P",),
    "rs": ("EVI", "NDWI", "LST"),
    "pft": PFT_FEATURES,
}
# These follow from time and place alone; a column of the same name is never used.
COMPUTED = ("SW_IN_POT", "dSW_IN_POT", "lat", "lon", *PFT_FEATURES)


def expand(names: Iterable[str]) -> tuple[str, ...]:
    """Group and single names as single names, each once."""
    return tuple(dict.fromkeys(single for name in names for single in GROUPS.get(name, (name,))))


@dataclass(frozen=True)
class FeatureSpec:
    """A model's inputs: their `names` in order, its time `step`, and the `resolutions` of its time-varying drivers."""

    names: tuple[str, ...]
    step: Step
    resolutions: dict[str, Step] = field(default_factory=dict)

    @property
    def drivers(self) -> tuple[str, ...]:
        """The features that a tower or forcing store must supply."""
        return tuple(name for name in self.names if name not in COMPUTED)

    @property
    def uses_pft(self) -> bool:
        return any(name in PFT_FEATURES for name in self.names)

    def too_coarse(self, name: str, step: Step) -> bool:
        """Whether a driver at `step` lacks detail that the model learnt from."""
        if describe(name).kind == "satellite" or timeaxis.is_subdaily(step):
            return False
        return timeaxis.HOURS[step] > timeaxis.HOURS[self.resolutions.get(name, "1MS")]
