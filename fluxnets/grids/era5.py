"""ERA5 and ERA5-Land as the `met` group: the towers' variables, each over the interval that starts at its stamp."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fluxnets import physics
from fluxnets.errors import UserError
from fluxnets.grids import accumulation, units
from fluxnets.grids.fields import Field, Piece, common_grid
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import Blocks, Group, attributes, chunks_for

log = logging.getLogger(__name__)

# ERA5's name, and the store variable whose unit it is read in. Instants hold at their stamp; accumulations and
# mean rates cover the hour before it.
_INSTANTS = {"t2m": "TA", "d2m": "TA", "sp": "PA", "u10": "WS", "v10": "WS", "si10": "WS"}
_ACCUMULATIONS = {"ssrd": "SW_IN", "strd": "LW_IN", "tp": "P"}
_MEAN_RATES = {"avg_sdswrf": "SW_IN", "avg_sdlwrf": "LW_IN", "avg_tprate": "P"}
NAMES = _INSTANTS | _ACCUMULATIONS | _MEAN_RATES
# Other spellings of the same variables, so that a record may span them.
ALIASES = {
    **{"msdwswrf": "avg_sdswrf", "msdwlwrf": "avg_sdlwrf", "mtpr": "avg_tprate"},  # the old CDS
    **{"2t": "t2m", "2d": "d2m", "10u": "u10", "10v": "v10"},  # GRIB converted by CDO
}


def _relative_humidity(celsius: np.ndarray, dew_point: np.ndarray) -> np.ndarray:
    return 100 * (1 - physics.vpd_from_dew_point(celsius, dew_point) / physics.saturation_vapour_pressure(celsius))


def _not_negative(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0)  # packing leaves dark and dry hours slightly off zero


@dataclass(frozen=True)
class _Recipe:
    name: str
    inputs: tuple[str, ...]
    compute: Callable[..., np.ndarray] = np.asarray


# For each variable, the first recipe whose inputs are all given is used.
_RECIPES = (
    _Recipe("TA", ("t2m",)),
    _Recipe("VPD", ("t2m", "d2m"), physics.vpd_from_dew_point),
    _Recipe("RH", ("t2m", "d2m"), _relative_humidity),
    _Recipe("PA", ("sp",)),
    _Recipe("WS", ("u10", "v10"), np.hypot),
    _Recipe("WS", ("si10",)),
    *(_Recipe(name, (source,), _not_negative) for source, name in (_ACCUMULATIONS | _MEAN_RATES).items()),
)


@dataclass(frozen=True)
class _Hours:
    """Reads hourly blocks of the store's variables from ERA5's."""

    recipes: Sequence[_Recipe]
    fields: Mapping[str, Field]
    running: frozenset[str]

    def __call__(self, first: int, stop: int, grid: Grid) -> Blocks:
        @lru_cache(maxsize=2)  # temperature and dew point serve three recipes in a row
        def read(source: str) -> np.ndarray:
            field = self.fields[source]
            if source in _INSTANTS:
                return field.read(first, stop + 1, grid)
            if source in self.running:
                return accumulation.hourly_amounts(field.read(first, stop + 1, grid), first, field)
            return field.read(first + 1, stop + 1, grid)

        for recipe in self.recipes:
            with np.errstate(all="ignore"):  # values in a wrong unit are refused below
                values = recipe.compute(*map(read, recipe.inputs))
            values = units.screen(values, recipe.name, 1, str(self.fields[recipe.inputs[-1]]))
            yield recipe.name, (values[:-1] + values[1:]) / 2 if recipe.inputs[0] in _INSTANTS else values


def met_group(pieces: Mapping[str, Sequence[Piece]]) -> Group:
    """The hourly `met` group from the pieces of ERA5's variables: every hour between the first and last stamp."""
    recipes: dict[str, _Recipe] = {}
    for recipe in _RECIPES:
        if set(recipe.inputs) <= set(pieces):
            recipes.setdefault(recipe.name, recipe)
    used = [source for source in pieces if any(source in recipe.inputs for recipe in recipes.values())]
    for source in set(pieces) - set(used):
        if partners := {other for r in _RECIPES if source in r.inputs for other in r.inputs} - set(pieces):
            problem = f"{pieces[source][0]} is of no use without '{partners.pop()}'. Download that too."
            if not recipes:
                raise UserError(problem)
            log.warning("%s", problem)

    grid = common_grid([pieces[source][0] for source in used])
    fields = {source: _hourly_field(source, pieces[source]) for source in used}
    hours = range(min(f.indices[0] for f in fields.values()), max(f.indices[-1] for f in fields.values()))
    for source, field in fields.items():
        field.require(hours.start + (source not in _INSTANTS), hours.stop + 1)
    running = frozenset(s for s in fields if s in _ACCUMULATIONS and accumulation.is_running_total(fields[s]))
    if running:
        log.info("Daily running totals, as in ERA5-Land, become hourly amounts: %s", ", ".join(sorted(running)))

    arrays = {}
    for name, recipe in recipes.items():
        undone = ", running total undone" if running.intersection(recipe.inputs) else ""
        arrays[name] = attributes(name, ", ".join(recipe.inputs) + undone)
    chunks = chunks_for("1h", grid)
    return Group("met", grid, arrays, _Hours(list(recipes.values()), fields, running), chunks, chunks[0], "1h", hours)


def _hourly_field(source: str, pieces: Sequence[Piece]) -> Field:
    field = Field(pieces, NAMES[source], "1h")
    gap = np.median(np.diff(field.indices)) if len(field.indices) > 1 else 0
    if gap != 1:
        found = "monthly means" if gap >= 28 * 24 else f"a value every {gap:g} hours" if gap else "a single stamp"
        raise UserError(f"{field} holds {found}, not hourly data. Download the hourly product, with all 24 hours.")
    return field
