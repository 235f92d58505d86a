"""The width of a product's tiles, where the user gives none, and what its models need for each cell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fluxnets.features.pipeline import add_stateful_features
from fluxnets.grids.geometry import Grid
from fluxnets.grids.layer import Layer
from fluxnets.grids.store import ForcingStore
from fluxnets.upscaling.extending.packing import PackedState, UnpackableState
from fluxnets.upscaling.grid import ProductGrid, land_tiles, neighbourhoods
from fluxnets.upscaling.streaming import Members, longest_memory, spin_up_before

# In the forcing's cells. Wider tiles would have blocks of too few steps on a CPU, and unwieldy chunks in any product.
_WIDEST_ON_CPU, _WIDEST_ON_GPU = 100, 200
_NARROWEST = 8  # in a narrower tile, opening and writing would be most of the work
_UNEVENNESS = 1.1  # the most work for one core, as a multiple of the mean
_MOST_STATE_BYTES = 2**29  # of a tile on a CPU; a GPU's tile has four times the cells, and may have four times this
_MOST_STEPS_ON_CPU = 2.5e9  # member-cell-steps of a tile: an hour or two of a wide LSTM, which a killed job repeats
_CELLS_OF_ANY_MODEL = 1600  # so few fit in memory whatever their state
_PROBED_PLACES = 64  # some kernels pad a state to a multiple of 16 places
_STEPS_WORTH_A_PROCESS = 1e7  # member-cell-steps that take a network about as long as starting a process


@dataclass(frozen=True)
class Workload:
    """What the `ensembles` must do at each cell of `forcing`, from the first step of `period` to before its second."""

    forcing: ForcingStore
    ensembles: Sequence[Members]
    period: tuple[int, int]
    cold_start: bool

    @property
    def member_steps(self) -> int:
        """The steps of all members together, with the spin-up."""
        models = [members[0] for members in self.ensembles]
        memory = 0 if self.cold_start else longest_memory(models)
        spans = [*spin_up_before(self.forcing, models[0].spec.step, self.period[0], memory), self.period]
        return sum(stop - first for first, stop in spans) * sum(map(len, self.ensembles))

    @property
    def series(self) -> dict[str, Layer]:
        """The drivers that vary with time."""
        layers = {name: self.forcing.layer(name) for members in self.ensembles for name in members[0].spec.drivers}
        return {name: layer for name, layer in layers.items() if layer and layer.step}

    def worthwhile_processes(self, cells: int) -> int:
        """How many processes would each have more to do at these `cells` than it takes to start them; at least one."""
        if not all(members[0].reaches_workers(members[0].settings) for members in self.ensembles):
            return 1
        return max(1, int(cells * self.member_steps / _STEPS_WORTH_A_PROCESS))

    def state_bytes(self, cells: int) -> float:
        """The size of the features' and members' states at this many `cells`. For a few it is not worth finding out."""
        return cells * self._state_bytes_per_cell if cells > _CELLS_OF_ANY_MODEL else 0

    @cached_property
    def _state_bytes_per_cell(self) -> float:
        total, rng = 0, np.random.default_rng(0)
        for members in self.ensembles:
            mean = members[0].scaling.x_mean
            x = mean * rng.uniform(0.9, 1.1, (2, _PROBED_PLACES, len(mean)))  # equal arrays would be packed as one
            total += _bytes_of(add_stateful_features(members[0].spec, x.astype(np.float32)))
            total += len(members) * _bytes_of(members[0].stream(x.astype(np.float32), None)[1])
        return total / _PROBED_PLACES


def _bytes_of(state: object) -> int:
    """Those of the arrays in a `state`; none if it cannot be looked into."""
    try:
        return sum(values.nbytes for values in PackedState.pack(state).arrays.values())
    except UnpackableState:
        return 0


def default_width(land: np.ndarray, grid: ProductGrid, workload: Workload, cores: int, *, on_gpu: bool) -> int:
    """The width of the largest tiles that fit in memory and, on a CPU, keep all cores busy to the end.

    Args:
        land: `(lat, lon)`: the number of land cells of the forcing in each cell of the product.
        grid: The product's.
        workload: What is to be done at each land cell.
        cores: How many will share the product, on all machines together.
        on_gpu: Whether the models will run on GPUs.

    Returns:
        A number of the forcing's cells.
    """
    cells, widest = int(land.sum()), _WIDEST_ON_GPU if on_gpu else _WIDEST_ON_CPU
    cores = 1 if on_gpu else min(cores, workload.worthwhile_processes(cells))
    room = _MOST_STATE_BYTES * (widest / _WIDEST_ON_CPU) ** 2
    chunks = [layer.array.chunks[-1] for layer in workload.series.values() if is_on_cells(layer, grid)]
    for width in _widths(widest, min([*chunks, widest])):
        tiles = land_tiles(land, max(1, width // grid.factor))
        busiest = max(sum(tile.land_cells for tile in part) for part in neighbourhoods(tiles, cores))
        largest = tiles[0].land_cells
        ends_in_time = on_gpu or largest * workload.member_steps <= _MOST_STEPS_ON_CPU
        if busiest <= _UNEVENNESS * cells / cores and ends_in_time and workload.state_bytes(largest) <= room:
            return width
    return _NARROWEST


def is_on_cells(layer: Layer, grid: ProductGrid) -> bool:
    """Whether a `layer` has a node at each cell of the forcing, so that a tile needs none beyond its own."""
    return bool(np.isclose(Grid(layer.lat, layer.lon).spacing, grid.spacing, rtol=0.01))


def _widths(widest: int, chunk: int) -> Iterator[int]:
    """In falling order: the multiples of a storage `chunk`'s width, and then ever smaller parts of one."""
    yield from range(widest - widest % chunk, 0, -chunk)
    width = chunk
    while (width := int(0.9 * width)) > _NARROWEST:
        yield width
