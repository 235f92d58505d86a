"""Where a product should be doubted: climates that no tower has, and more evaporation than rain."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fluxnets import timeaxis
from fluxnets.features.kernels import Array
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids.interpolation import Bilinear
from fluxnets.grids.store import FILLED_SUFFIX, ForcingStore
from fluxnets.runs.trust import Trust
from fluxnets.upscaling.engine import Engine
from fluxnets.upscaling.grid import Cells
from fluxnets.upscaling.layout import Layout
from fluxnets.variables import BORROWED_PFTS, IGBP, WHOLE_YEAR_SHARE

_YEAR = np.timedelta64(31_557_600, "s")
_HOURS_FOR_A_CLIMATE = 24  # of a calendar month; less would mistake a time of day for one


def water_years(forcing: ForcingStore, targets: Sequence[str], start: np.datetime64, end: np.datetime64) -> int:
    """The whole years from `start` over which ET can be set against rain."""
    rain = forcing.layer("P")
    return int((end - start) / _YEAR + 1 - WHOLE_YEAR_SHARE) if "ET" in targets and rain and rain.step else 0


class Diagnostics:
    """Gathers each cell's monthly climate and long-term fluxes as the blocks of one tile pass."""

    def __init__(self, spec: FeatureSpec, layout: Layout, cells: Cells, engine: Engine) -> None:
        self.spec, self.layout, self.cells, self.engine = spec, layout, cells, engine
        month = layout.start.astype("datetime64[M]")
        self.end_of_years = min(month + np.timedelta64(layout.water_years, "Y") + (layout.start - month), layout.end)
        self.sums: list[Array] = [0] * 4
        self.steps = 0

    def add(self, x: Array, y: Array, valid: Array, first: int) -> None:
        stamps = timeaxis.edges(first, first + len(valid) - 1, self.spec.step)
        climate = self.engine.add_up(x[None], valid, timeaxis.index_of(stamps, "1MS") % 12, 12)
        fluxes = self.engine.add_up(y.mean(0)[None], valid, (stamps >= self.end_of_years).astype(np.int64), 2)
        self.sums = [held + new for held, new in zip(self.sums, (*climate, *fluxes), strict=True)]
        self.steps += len(valid)

    def finish(self, trust: Trust, forcing: ForcingStore) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """The tile's maps, on the product's cells, and its sums for `summarise_tiles`."""
        features, months, fluxes, counts = map(self.engine.get, self.sums)
        places, area, pool = self.cells.places, self.cells.area, self.cells.pool
        enough = np.where(months * timeaxis.HOURS[self.spec.step] >= _HOURS_FOR_A_CLIMATE, months, np.nan)
        index = trust.dissimilarity(self.spec, (features[:, 0] / enough[..., None]).swapaxes(0, 1), places.lat)
        borrows = np.isin(places.igbp, [IGBP.index(name) for name in BORROWED_PFTS]) & self.spec.uses_pft
        inside = (index <= 1) & ~borrows
        filled = [forcing.static(name + FILLED_SUFFIX, places.lat, places.lon, 0) for name in self.spec.drivers]
        maps = {"extrapolated": borrows, "dissimilarity": index, "applicable": inside}
        maps["drivers_filled"] = np.max([np.zeros(len(area)), *filled], axis=0)
        totals = {
            "missing_steps": self.steps * len(area) - counts.sum(),
            "area": area.sum(),
            "area outside": area[~inside].sum(),
        }
        for target, amounts in zip(self.layout.targets, np.abs(fluxes[:, 0].sum(axis=0).T) * area, strict=True):
            totals |= {f"flux {target}": amounts.sum(), f"flux outside {target}": amounts[~inside].sum()}
        if self.layout.water_years:
            expected = np.ptp(timeaxis.index_of(np.array([self.layout.start, self.end_of_years]), self.spec.step))
            steps = np.where(counts[0] >= WHOLE_YEAR_SHARE * expected, counts[0], np.nan)
            rain = self._mean_rain(forcing)
            evaporation = 24 * fluxes[0, 0, :, self.layout.targets.index("ET")] / steps
            excess = evaporation - rain
            maps |= {"P_mean": rain, "ET_excess": excess}
            known, over = ~np.isnan(excess), excess > 0
            totals |= {"balanced area": area[known].sum(), "excess area": area[over].sum()}
            totals |= {"balanced ET": (evaporation * area)[known].sum(), "excess ET": (excess * area)[over].sum()}
        fields = {name: pool(values.astype(float), axis=0) for name, values in maps.items()}
        return {**fields, "land_fraction": self.cells.land_fraction}, {
            key: float(value) for key, value in totals.items()
        }

    def _mean_rain(self, forcing: ForcingStore) -> np.ndarray:
        """In mm/day. Interpolation is linear, so the nodes are averaged through time first."""
        layer, places = forcing.layer("P"), self.cells.places
        assert layer and layer.step
        bilinear = Bilinear(layer.lat, layer.lon, places.lat, places.lon)
        first, stop = (int(n) for n in timeaxis.index_of(np.array([self.layout.start, self.end_of_years]), layer.step))
        amount, days = np.zeros((2, len(bilinear.rows), len(bilinear.columns)))
        for start in range(first, stop, 960):
            field = layer.read(start, min(start + 960, stop), bilinear.rows, bilinear.columns)
            lengths = np.diff(timeaxis.to_hours(timeaxis.edges(start, start + len(field), layer.step))) / 24
            amount += np.nansum(field, axis=0, dtype=float)
            days += (~np.isnan(field) * lengths[:, None, None]).sum(axis=0)
        whole = days >= WHOLE_YEAR_SHARE * (self.end_of_years - self.layout.start) / np.timedelta64(1, "D")
        return bilinear((amount / np.where(whole, days, np.nan))[None])[0]


def summarise_tiles(tiles: Iterable[Mapping[str, float]]) -> dict[str, Any]:
    """A product's closing attributes, from the sums of its tiles."""
    sums: Any = Counter()
    for tile in tiles:
        sums.update(tile)
    targets = [key.removeprefix("flux outside ") for key in sums if key.startswith("flux outside ")]
    attrs = {
        "missing_cell_steps": int(sums["missing_steps"]),
        "area_outside_applicability": sums["area outside"] / sums["area"],
        "total_outside_applicability": {t: sums[f"flux outside {t}"] / (sums[f"flux {t}"] or 1) for t in targets},
    }
    if sums["balanced ET"]:
        attrs["area_with_ET_above_rain"] = sums["excess area"] / sums["balanced area"]
        attrs["ET_above_rain"] = sums["excess ET"] / sums["balanced ET"]
    return attrs


def describe_totals(attrs: Mapping[str, Any]) -> list[str]:
    shares = ", ".join(f"{share:.0%} of the {target}" for target, share in attrs["total_outside_applicability"].items())
    lines = [f"Outside the area of applicability: {attrs['area_outside_applicability']:.0%} of the land, {shares}"]
    if "ET_above_rain" in attrs:
        lines.append(
            f"ET exceeds rain on {attrs['area_with_ET_above_rain']:.0%} of the land, "
            f"by {attrs['ET_above_rain']:.1%} of all ET"
        )
    return lines
