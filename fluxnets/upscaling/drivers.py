"""The forcing at a tile's cells: the drivers a block of time at a time, and their climate."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from einops import rearrange

from fluxnets import timeaxis
from fluxnets.domain.variables import WHOLE_YEAR_SHARE
from fluxnets.features.backends.cpu import CPU, ArrayBackend, BackendArray
from fluxnets.features.instantaneous import Drivers, instantaneous_features
from fluxnets.features.resampling import DriverSeries, Places, longest_short_gap, span_needed
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids.interpolation import Bilinear
from fluxnets.grids.layer import Layer
from fluxnets.grids.sampling.sampler import ForcingSampler
from fluxnets.grids.store import ForcingStore
from fluxnets.runs.trust import HOURS_FOR_A_MONTH
from fluxnets.runtime.jit import compiled
from fluxnets.timeaxis import HOURS, Step
from fluxnets.upscaling.layout import ProductLayout

_BLOCK_STEPS = (24, 2**10)  # the fewest and the most


class NodeSeries(NamedTuple):
    """A driver on the nodes of its own grid that surround the cells; or at the cells, if it follows their elevation."""

    values: np.ndarray  # (time, row, column), or (time, cell)
    first: int  # the number of the first interval
    has_gaps: bool = False  # whether a node that some cell uses has only a part of its values


class DriverReader:
    """Reads the drivers of the models `specs` from `forcing`, each once, and interpolates them to `places`."""

    def __init__(
        self, forcing: ForcingStore, specs: Sequence[FeatureSpec], places: Places, backend: ArrayBackend = CPU
    ) -> None:
        self.specs, self.backend = specs, backend
        self.sampler = ForcingSampler(forcing, places.lat, places.lon)
        self.layers: dict[str, tuple[Layer, Bilinear]] = {}
        for name in dict.fromkeys(name for spec in specs for name in spec.drivers):
            layer = forcing.layer(name)
            assert layer
            self.layers[name] = layer, forcing.bilinear(layer, places.lat, places.lon)

    def read(self, first: int, stop: int) -> dict[str, NodeSeries]:
        """What the models' steps `first` to `stop - 1` need of each driver."""
        return {name: self.read_driver(name, first, stop) for name in self.layers}

    def read_driver(self, name: str, first: int, stop: int) -> NodeSeries:
        """What those steps need of the driver `name`. Several threads may call it at once.

        The steps on both sides that serve only to bridge gaps are left out, unless there is a gap for them to bridge.
        A satellite has 120 days of them, which would be most of the work. Nodes without any value are no gap.
        """
        layer, bilinear = self.layers[name]
        if not layer.step:
            return NodeSeries(layer.read(0, 1, bilinear.rows, bilinear.columns), 0)
        spans = [span_needed(spec, name, layer.step, first, stop) for spec in self.specs if name in spec.drivers]
        low, high = min(low for low, _ in spans), max(high for _, high in spans)
        margin = longest_short_gap(name, layer.step)
        is_at_cells = self.sampler.follows_elevation(name)

        def read(low: int, high: int) -> np.ndarray:
            if is_at_cells:
                return self.sampler.read(name, low, high)
            return layer.read(low, high, bilinear.rows, bilinear.columns)

        first, stop = low + margin, high - margin
        values = read(first, stop)
        stored = values[max(0, layer.first - first) : max(0, layer.stop - first)]
        lacks_some = np.isnan(stored.sum(axis=0)) & (True if is_at_cells else bilinear.is_used)
        if lacks_some.any() or not len(stored):
            with_margins = read(low, high)
            if not (len(stored) and np.isnan(with_margins[:, lacks_some]).all()):
                return NodeSeries(with_margins, low, has_gaps=True)
        return NodeSeries(values, first, has_gaps=len(stored) < len(values))

    def interpolate(self, nodes: dict[str, NodeSeries]) -> Drivers:
        """The drivers at the places, from the `nodes` that `read` gave."""
        fields = self.backend.upload([series.values for series in nodes.values()])
        drivers = {}
        for (name, series), values in zip(nodes.items(), fields, strict=True):
            layer, bilinear = self.layers[name]
            if not self.sampler.follows_elevation(name):
                values = self.backend.interpolate_to_cells(bilinear, values)
            drivers[name] = DriverSeries(values, series.first, layer.step, series.has_gaps) if layer.step else values[0]
        return drivers


def block_length(forcing: ForcingStore, step: Step, cells: int, backend: ArrayBackend) -> int:
    """How many of a model's steps of length `step` to compute at once, at this number of `cells`."""
    forcing_steps_per_step = max(1, HOURS[step] / HOURS[forcing.met.step or step])
    cell_steps = backend.cell_steps_per_block
    if backend is CPU and timeaxis.is_subdaily(forcing.met.step or step):
        cell_steps *= 2  # hours are interpolated with two more days at each end, for the solar days, so blocks are long
    return max(1, int(np.clip(cell_steps // cells, *_BLOCK_STEPS) / forcing_steps_per_step))


def instantaneous_blocks(
    forcing: ForcingStore, spec: FeatureSpec, places: Places, period: tuple[int, int], backend: ArrayBackend = CPU
) -> Iterator[tuple[np.ndarray, BackendArray]]:
    """The instantaneous features of `spec` at `places`, from the first step of `period` until before its second.

    Yields:
        For each block, the bounds of its steps `(time + 1,)` and its features `(time, place, feature)`, with gaps.
    """
    reader = DriverReader(forcing, [spec], places, backend)
    length = block_length(forcing, spec.step, len(places.lat), backend)
    for first in range(*period, length):
        stop = min(first + length, period[1])
        drivers = reader.interpolate(reader.read(first, stop))
        x = instantaneous_features(spec, drivers, places, first, stop, backend)
        yield timeaxis.edges(first, stop, spec.step), x


class _MonthlySums:
    """The sums of the one feature of `spec` at `places`, by month of the year, over the steps of `period`.

    Interpolation is linear, so the sums are taken on the nodes of the feature's `layer`, which are far fewer than the
    places. Only a feature that follows elevation is summed at the places.
    """

    def __init__(
        self, forcing: ForcingStore, places: Places, layer: Layer, spec: FeatureSpec, period: tuple[int, int]
    ) -> None:
        self.spec, (self._next, self._stop) = spec, period
        self.to_places: Callable[[np.ndarray], np.ndarray]
        self._is_used: np.ndarray
        if any(map(ForcingSampler(forcing, places.lat, places.lon).follows_elevation, spec.drivers)):
            self._nodes, self._is_used, self.to_places = places, np.ones(len(places.lat), bool), np.asarray
        else:
            self.to_places = bilinear = forcing.bilinear(layer, places.lat, places.lon)
            rows, columns = np.nonzero(bilinear.is_used)
            lat, lon = layer.lat[bilinear.rows[rows]], layer.lon[bilinear.columns[columns]]
            self._nodes, self._is_used = Places(lat, lon, np.zeros(len(lat), np.uint8)), bilinear.is_used
        self._reader = DriverReader(forcing, [spec], self._nodes)
        self._length = block_length(forcing, spec.step, len(self._nodes.lat), CPU)
        # In float32 the sums would depend on the size of the tile.
        self._amounts, self._hours = np.zeros((2, 12, len(self._nodes.lat)))

    def read_until(self, stop: int) -> None:
        """Add the steps before the one numbered `stop` that are not yet in the sums."""
        stop = min(stop, self._stop)
        for first in range(self._next, stop, self._length):
            self._next = min(first + self._length, stop)
            drivers = self._reader.interpolate(self._reader.read(first, self._next))
            values = instantaneous_features(self.spec, drivers, self._nodes, first, self._next)[..., 0]
            edges = timeaxis.edges(first, self._next, self.spec.step)
            months, hours = timeaxis.index_of(edges[:-1], "1MS") % 12, np.diff(timeaxis.to_hours(edges))
            _add_by_month(values, months, hours, self._amounts, self._hours)

    def totals(self) -> np.ndarray:
        """The feature times its hours, and those hours: `(2, month, ...)`, with the axes that `to_places` takes."""
        self.read_until(self._stop)
        totals = np.zeros((2, 12, *self._is_used.shape))
        totals[:, :, self._is_used] = self._amounts, self._hours
        return totals


@compiled
def _add_by_month(
    values: np.ndarray, months: np.ndarray, hours: np.ndarray, amounts: np.ndarray, known_hours: np.ndarray
) -> None:
    """Add `values` `(time, node)`, whose steps have these `months` and `hours`, to two sums `(month, node)`."""
    for t in range(len(values)):
        for node in range(values.shape[1]):
            if not np.isnan(values[t, node]):
                amounts[months[t], node] += hours[t] * values[t, node]
                known_hours[months[t], node] += hours[t]


class CellClimate:
    """The climate of `places` over the whole of `forcing`, whatever part is upscaled, as models of `step` see it.

    What it is told to expect is gathered by `read_until`, while the models' own reading has those chunks at hand.
    Anything else takes a reading of its own when it is asked for.
    """

    def __init__(self, forcing: ForcingStore, places: Places, step: Step) -> None:
        self.forcing, self.places, self.step = forcing, places, step
        self._sums: dict[tuple[str, Step, int, int], _MonthlySums] = {}

    def expect(self, features: Sequence[str], layout: ProductLayout) -> None:
        """Prepare for the `monthly_means` of `features`, and for the means of rain and PET that a `layout` has."""
        for feature in filter(self._varying_layer, features):
            self._sums_of_record(feature)
        if layout.water_years:
            self._sums_of("P", layout.start, layout.end_of_years(layout.water_years), "1h")
        if layout.pet_years:
            self._sums_of("PET", layout.start, layout.end_of_years(layout.pet_years), "1D")

    def read_until(self, stop: int) -> None:
        """Gather what is expected, up to the models' step numbered `stop`."""
        moment = timeaxis.start_of(stop, self.step)
        for sums in self._sums.values():
            sums.read_until(int(timeaxis.index_of(moment, sums.spec.step)))

    def monthly_means(self, features: Sequence[str]) -> np.ndarray:
        """Means `(place, month, feature)` of `features`, from January; NaN for a month with under a week of data."""
        means = np.empty((len(self.places.lat), 12, len(features)), np.float32)
        for column, feature in enumerate(features):
            means[:, :, column] = rearrange(self._annual_cycle(feature), "month place -> place month")
        return means

    def mean_per_day(self, feature: str, start: np.datetime64, end: np.datetime64, step: Step) -> np.ndarray:
        """The mean `(place,)` in mm/day of `P` or `PET`, made at `step` or coarser; NaN unless the period is whole."""
        sums = self._sums_of(feature, start, end, step)
        amounts, hours = sums.totals().sum(axis=1)
        is_whole = hours >= WHOLE_YEAR_SHARE * (end - start) / np.timedelta64(1, "h")
        return 24 * sums.to_places((amounts / np.where(is_whole, hours, np.nan))[None])[0]

    def _annual_cycle(self, feature: str) -> np.ndarray:
        """`(month, place)`."""
        if not self._varying_layer(feature):  # a constant, or the sun, which is the same each year
            spec = FeatureSpec((feature,), "1MS")
            reader = DriverReader(self.forcing, [spec], self.places)
            return instantaneous_features(spec, reader.interpolate(reader.read(0, 12)), self.places, 0, 12)[..., 0]
        sums = self._sums_of_record(feature)
        amounts, hours = sums.totals()
        return sums.to_places(amounts / np.where(hours >= HOURS_FOR_A_MONTH, hours, np.nan))

    def _varying_layer(self, feature: str) -> Layer | None:
        """The first of a feature's drivers that varies with time."""
        layers = map(self.forcing.layer, FeatureSpec((feature,), "1MS").drivers)
        return next((layer for layer in layers if layer and layer.step), None)

    def _sums_of_record(self, feature: str) -> _MonthlySums:
        met = self.forcing.met
        assert met.step
        start, end = timeaxis.start_of(np.array([met.first, met.stop]), met.step)
        return self._sums_of(feature, start, end, self.step)

    def _sums_of(self, feature: str, start: np.datetime64, end: np.datetime64, finest: Step) -> _MonthlySums:
        layer = self._varying_layer(feature)
        assert layer and layer.step
        step = max(finest, layer.step, key=HOURS.__getitem__)
        first, stop = timeaxis.index_of(np.array([start, end]), step).tolist()
        if (key := (feature, step, first, stop)) not in self._sums:
            spec = FeatureSpec((feature,), step)
            self._sums[key] = _MonthlySums(self.forcing, self.places, layer, spec, (first, stop))
        return self._sums[key]
