"""The state that a tile saves near the end of its period, and whether a longer product may go on from it.

It may only if one made at once would reach the very same state. So the state is saved with a checksum of each thing
that led to it, and these are taken again from the grown forcing. Nothing is assumed about how the forcing grew.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from fluxnets import __version__, timeaxis
from fluxnets.features.backends.cpu import ArrayBackend
from fluxnets.features.pipeline import add_stateful_features
from fluxnets.features.resampling import span_needed
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids.layer import Layer
from fluxnets.grids.sampling.sampler import ForcingSampler
from fluxnets.grids.store import ForcingStore
from fluxnets.runtime import storage
from fluxnets.timeaxis import HOURS
from fluxnets.upscaling.diagnostics import LongTermSums
from fluxnets.upscaling.drivers import instantaneous_blocks
from fluxnets.upscaling.extending.packing import PackedState, UnpackableState
from fluxnets.upscaling.grid import TileCells
from fluxnets.upscaling.layout import ProductLayout
from fluxnets.upscaling.streaming import EnsembleState, Members, longest_memory, spin_up_before

_VALUES_READ_AT_ONCE = 2**22
# What the log says if a checksum differs. Any other checksum is that of a driver's values.
_CHANGES = {
    "software": "the state was saved by another version of fluxnets or of the model, or on another kind of device",
    "land": "the forcing gives other land",
    "follows elevation": "the forcing has gained elevations, which the weather follows",
    "rain": "the forcing has gained rain, which ET is set against",
    "normals": "the model's climate normals are those of the whole forcing",
    "spin-up": "the spin-up was made from less than a year of forcing",
    "last features": "the grown forcing changes the inputs of the spin-up or of earlier days, as by ending a solar day",
}


class CannotGoOn(Exception):
    """A tile must be computed from its start. The message says why, as a clause for the log."""


class Checkpoint(NamedTuple):
    """How far a tile had come just before the model's step `first`, which begins a month.

    The `state` is None for a model with so short a memory that spinning it up again is cheaper than storing it.
    """

    first: int
    state: EnsembleState | None
    sums: LongTermSums


class TileCheckpoints:
    """Saves and loads the checkpoint of one product's ensemble on one tile.

    Args:
        forcing: Buffered for the tile's sweep.
        layout: The product's.
        members: Its ensemble.
        cells: The tile's land.
        backend: Where the ensemble's inputs lie.
        cold_start: Whether the product has no spin-up.

    Attributes:
        series: The drivers that vary with time.
        reach: How many steps before the forcing's end can change as it grows.
        due: The step before which to save: the last start of a month that is out of that reach.
    """

    def __init__(
        self,
        forcing: ForcingStore,
        layout: ProductLayout,
        members: Members,
        cells: TileCells,
        backend: ArrayBackend,
        *,
        cold_start: bool,
    ) -> None:
        self.forcing, self.layout, self.members, self.cells, self.backend = forcing, layout, members, cells, backend
        self.spec, self.places, self.memory = members[0].spec, cells.computed_places, longest_memory(members)
        self.first, self.stop = timeaxis.index_of(np.array([layout.start, layout.end]), self.spec.step).tolist()
        self.spin_up = spin_up_before(forcing, self.spec.step, self.first, 0 if cold_start else self.memory)
        layers = {name: forcing.layer(name) for name in self.spec.drivers}
        self.series = {name: layer for name, layer in layers.items() if layer and layer.step}
        self.reach = _reach(self.spec, self.series, self.stop)
        month = timeaxis.index_of(timeaxis.start_of(self.stop - self.reach, self.spec.step), "1MS")
        self.due = int(timeaxis.index_of(timeaxis.start_of(month, "1MS"), self.spec.step))
        # The first interval not yet read, and the CRC-32 so far: by a driver's name, or by the features' first step.
        self._checked: dict[str | int, tuple[int, int]] = {}
        self._kept: PackedState | None = None
        self._opened: tuple[PackedState, dict[str, Any]] | None = None

    def keep(self, first: int, state: EnsembleState, sums: LongTermSums) -> None:
        """Copy the ensemble's `state` and the diagnostics' `sums` before step `first`, if the checkpoint is `due`."""
        if first != self.due or first == self.first:
            return
        try:
            self._kept = PackedState.pack([tuple(state) if self._needs_state(first) else None, tuple(sums)])
        except UnpackableState:
            self._kept = None  # the product is sound without it, and its extension says what was in the way

    def save(self, path: Path) -> bool:
        """Write what was kept to `path`, once the forcing is no longer being read. Returns whether there was any."""
        if self._kept is None:
            return False
        try:
            self._kept.save(path, {"first": self.due, "checksums": self._checksums(self.due)})
        except UnpackableState:
            return False
        return True

    def open(self, path: Path | None) -> int:
        """Read the checkpoint at `path` and return its step, or raise `CannotGoOn` if the tile saved none."""
        if path is None:
            with _needing_a_packable_state():
                self._example(self.due)  # it raises if the state itself was in the way
            raise CannotGoOn("no state was saved, as in a product of only a few months")
        self._opened = PackedState.load(path)
        return int(self._opened[1]["first"])

    def load(self) -> Checkpoint:
        """The checkpoint that was opened, or `CannotGoOn` if this forcing would not lead to it."""
        assert self._opened
        (packed, header), self._opened = self._opened, None
        with _needing_a_packable_state():
            self._require_same(header["checksums"], header["first"])
            state, sums = packed.unpack(self._example(header["first"]).classes, self.members[0].device)
        self.due = max(self.due, header["first"])  # months differ in length, and so does the reach
        return Checkpoint(header["first"], EnsembleState(*state) if state else None, LongTermSums(*sums))

    def read_until(self, stop: int) -> None:
        """Take the drivers' checksums up to step `stop`, while the models' own reading has those chunks at hand."""
        first = self._opened[1]["first"] if self._opened else self.due
        low, high = self._played(first)
        if first > self.first and stop > low:
            for name, layer in self.series.items():
                self._checksum_of_driver(name, layer, low, min(stop, high))
            self._checksum_of_features(max(low, high - self.reach), min(stop, high))

    def _played(self, first: int) -> tuple[int, int]:
        """The earliest step that is played before step `first`, and the one after the latest."""
        played = [*self.spin_up, (self.first, first)]
        return min(low for low, _ in played), max(high for _, high in played)

    def _require_same(self, saved: Mapping[str, Any], first: int) -> None:
        for name, checksum in self._checksums(first).items():
            if saved.get(name) != checksum:
                raise CannotGoOn(_CHANGES.get(name, f"earlier values or fills of {name} have changed"))

    def _needs_state(self, first: int) -> bool:
        """Whether the ensemble remembers, at step `first`, more than a spin-up within the period would give it."""
        return self.memory is None or self.memory > min(first - self.first, timeaxis.steps_per_year(self.spec.step))

    def _example(self, first: int) -> PackedState:
        """Like the state before step `first`, but after one step of average weather: it has its classes and shapes."""
        if not self._needs_state(first):
            return PackedState()
        x = self.backend.asarray(np.tile(self.members[0].scaling.x_mean, (1, len(self.places.lat), 1)))
        features = add_stateful_features(self.spec, x)
        ensemble = self.members[0].ensemble(self.members)
        return PackedState.pack([features, ensemble.stream(x).state])

    def _checksums(self, first: int) -> dict[str, Any]:
        """Of all that the state before step `first` depends on, beside what the product is `made_from`."""
        low, high = self._played(first)
        example = self._example(first)
        shapes = sorted({values.shape for values in example.arrays.values()})
        device, cells = self.members[0].device.partition(":")[0], self.cells
        sampler = ForcingSampler(self.forcing, self.places.lat, self.places.lon)
        return {
            "software": storage.fingerprint(
                __version__, device, sorted(example.classes), shapes, dict(self.layout.intervals)
            ),
            "land": storage.fingerprint(*self.places, cells.land, cells.weights, cells.computed),
            "follows elevation": any(map(sampler.follows_elevation, self.series)),
            "rain": self.forcing.layer("P") is not None,
            "normals": self.forcing.fingerprint if self.spec.has_normals else None,
            "spin-up": storage.fingerprint(self.spin_up),
            **{name: self._checksum_of_driver(name, layer, low, high) for name, layer in self.series.items()},
            # Only these features also depend on later values of the drivers. They show the maps' values, too.
            "last features": self._checksum_of_features(max(low, high - self.reach), high),
        }

    def _checksum_of_driver(self, name: str, layer: Layer, first: int, stop: int) -> int:
        """Of a driver on its nodes, from what step `first` needs until step `stop`. It goes on from the last call."""
        assert layer.step
        low, checksum = self._checked.get(name) or (span_needed(self.spec, name, layer.step, first, stop)[0], 0)
        last_moment = timeaxis.start_of(stop, self.spec.step) - np.timedelta64(1, "s")
        high = int(timeaxis.index_of(last_moment, layer.step)) + 1
        nodes = self.forcing.bilinear(layer, self.places.lat, self.places.lon)
        length = max(1, _VALUES_READ_AT_ONCE // (len(nodes.rows) * len(nodes.columns)))
        for start in range(low, high, length):
            values = layer.read(start, min(start + length, high), nodes.rows, nodes.columns)
            checksum = isal_zlib.crc32(values.data, checksum)
        self._checked[name] = max(low, high), checksum
        return checksum

    def _checksum_of_features(self, first: int, stop: int) -> int:
        """Of the features from step `first` until step `stop`. It goes on from the last call with the same `first`."""
        low, checksum = self._checked.get(first, (first, 0))
        if low < stop:
            for _, x in instantaneous_blocks(self.forcing, self.spec, self.places, (low, stop)):
                checksum = isal_zlib.crc32(x.data, checksum)
            self._checked[first] = stop, checksum
        return checksum


@contextmanager
def _needing_a_packable_state() -> Iterator[None]:
    try:
        yield
    except UnpackableState as error:
        raise CannotGoOn(f"the model's state holds a {error}, which cannot be saved") from error


def _reach(spec: FeatureSpec, series: Mapping[str, Layer], near: int) -> int:
    """How many steps a feature `near` some step looks ahead in its drivers: for solar days, gaps and smoothing."""
    hours = [HOURS[spec.step]]
    for name, layer in series.items():
        assert layer.step
        low, high = span_needed(spec, name, layer.step, near, near)
        hours.append(((high - low) / 2 + 1) * HOURS[layer.step])  # the span lies evenly about the step
    return math.ceil(max(hours) / HOURS[spec.step])
