"""A forcing store's drivers at some cells, a stretch of time at a time."""

from collections.abc import Sequence

import numpy as np

from fluxnets.features import gaps
from fluxnets.features.kernels import Array
from fluxnets.features.prepare import Places, Series, span_needed
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids.interpolation import Bilinear
from fluxnets.grids.layer import Layer
from fluxnets.grids.store import ForcingStore
from fluxnets.upscaling.engine import Engine

Fields = dict[str, tuple[int, np.ndarray]]  # each driver's first interval, and its values (time, row, column)


class Source:
    """The drivers of several models at some cells, each read and interpolated once."""

    def __init__(self, forcing: ForcingStore, specs: Sequence[FeatureSpec], places: Places, engine: Engine) -> None:
        self.specs, self.engine = specs, engine
        self.layers: dict[str, tuple[Layer, Bilinear]] = {}
        for name in dict.fromkeys(name for spec in specs for name in spec.drivers):
            layer = forcing.layer(name)
            assert layer
            self.layers[name] = layer, forcing.bilinear(layer, places.lat, places.lon)

    def read(self, first: int, stop: int) -> Fields:
        """What the models' steps `first` to `stop - 1` need, on the nodes around the cells."""
        fields = {}
        for name, (layer, bilinear) in self.layers.items():
            if not layer.step:
                fields[name] = 0, layer.read(0, 1, bilinear.rows, bilinear.columns)
                continue
            spans = [span_needed(spec, name, layer.step, first, stop) for spec in self.specs if name in spec.drivers]
            low, high = min(span[0] for span in spans), max(span[1] for span in spans)
            field = layer.read(low, high, bilinear.rows, bilinear.columns)
            margin = gaps.short_gap(name, layer.step)
            if margin and not _has_gaps(field, low, margin, layer):
                low, field = low + margin, field[margin:-margin]
            fields[name] = low, field
        return fields

    def at_cells(self, fields: Fields) -> dict[str, Series | Array]:
        """The drivers as `prepare` takes them."""
        drivers = {}
        for name, (layer, bilinear) in self.layers.items():
            low, field = fields[name]
            values = self.engine.to_cells(bilinear, field)
            drivers[name] = Series(values, low, layer.step) if layer.step else values[0]
        return drivers


def _has_gaps(field: np.ndarray, first: int, margin: int, layer: Layer) -> bool:
    """Whether the `margin` steps at both ends of a field could help to bridge a gap between them.

    A satellite's margins are 120 days, and would be most of the work. Nodes that have no value at all are no gap.
    """
    low = max(margin, layer.first - first)
    high = min(len(field) - margin, layer.stop - first)
    if low >= high:
        return True
    incomplete = np.isnan(field[low:high]).any(axis=0)
    return not np.isnan(field[:, incomplete]).all()
