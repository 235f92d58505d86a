"""Sweeps: neighbouring tiles that go through time together in one process, a block each in turn.

A cell is interpolated from the nodes around it, so a tile on its own would decode its neighbours' chunks of the forcing
too. A sweep decodes each once for all its tiles. Which tiles share a sweep changes nothing in the product.
"""

import math
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fluxnets.features.backends.cpu import CPU
from fluxnets.features.resampling import longest_short_gap
from fluxnets.grids.geometry import Grid
from fluxnets.grids.layer import Layer
from fluxnets.runtime import progress
from fluxnets.runtime.tasks import Task, TaskList, cause_of
from fluxnets.runtime.workers import can_fork, cpu_count, device_of_worker, in_forks, in_processes, memory_limit
from fluxnets.timeaxis import HOURS
from fluxnets.upscaling.aggregation import PRODUCT_GROUPS
from fluxnets.upscaling.grid import Tile, neighbourhoods
from fluxnets.upscaling.sharing.background import BackgroundWork
from fluxnets.upscaling.sharing.tiling import Workload, is_on_cells
from fluxnets.upscaling.tile_work import TileWork, can_use_gpu

_WIDTH_IN_CHUNKS = 5  # on real coasts, sweeps this wide share a fifth of their chunks with others
_MOST_CELLS = 2**19
_MOST_TILES = 200  # each holds a lock, which is an open file
_SWEEPS_PER_CORE = 4  # so that a kill, or a time limit, costs a long job no more than a quarter of its work
_STEPS_WORTH_SAVING = 1e9  # member-cell-steps, which take minutes
_MOST_HALVINGS = 16  # which leave single tiles of any sweep
_SHARE_OF_MEMORY = 0.5  # the rest is for the libraries and the block being computed
_SHARE_OF_GPU_MEMORY = 0.25
_BOOKKEEPING_BYTES = 600  # of a cell: its place, its weights of interpolation and its climate
_MOST_READING_THREADS = 8


@dataclass(frozen=True)
class Sweep:
    """Some of the `tasks`, each a tile, by their numbers there."""

    tasks: TaskList
    listed: Mapping[int, Task]

    def attempt(self, work: TileWork, devices: list[str], threads: int) -> dict[int, str]:
        """Do the `work` on this worker's one of the `devices`, while some `threads` read.

        Returns:
            For each task, why it failed; no text if it did not. The others go on without one that fails.
        """
        work, device = replace(work, forcing=work.forcing.buffered()), device_of_worker(devices)
        work.forcing.absent_files.clear()
        tiles = {number: Tile(**self.listed[number].keys) for number in sorted(self.listed)}
        cells = sum(tile.land_cells for tile in tiles.values())
        causes: dict[int, str] = {}

        def turns_of(number: int) -> Generator[None, None, None]:
            try:
                with self.tasks.attempting(number, self.listed[number]) as is_to_do:
                    if is_to_do:
                        yield from work.compute(tiles[number], device, background, cells)
                causes[number] = ""
            except Exception as error:
                causes[number] = cause_of(error)

        self.tasks.wait_for_locks(tiles)
        with ExitStack() as stack:
            running = {number: stack.enter_context(closing(turns_of(number))) for number in tiles}
            background = stack.enter_context(BackgroundWork(threads))
            while len(causes) < len(running):
                for turns in running.values():
                    next(turns, None)
        return causes


def attempt_tiles(
    work: TileWork, workload: Workload, tasks: TaskList, pending: Mapping[int, Tile], devices: list[str]
) -> None:
    """Do the `work` on the `pending` tiles, by their numbers among the `tasks`; any failures raise one error."""
    most_workers = cpu_count() if devices == ["cpu"] else len(devices)
    cells = sum(tile.land_cells for tile in pending.values())
    workers = min(work.settings.workers or min(most_workers, workload.worthwhile_processes(cells)), len(pending))
    numbers, unread = {tile: number for number, tile in pending.items()}, TaskList(tasks.root)
    sweeps = [
        Sweep(unread, {numbers[tile]: tasks.tasks[numbers[tile]] for tile in tiles})
        for tiles in plan_sweeps(work, workload, list(pending.values()), workers, devices[0])
    ]
    threads = int(np.clip(cpu_count() // workers, 2, _MOST_READING_THREADS))
    attempt = partial(Sweep.attempt, work=work, devices=devices, threads=threads)
    # Our networks compute on one thread, and torch takes each new process seconds to import.
    are_networks = all(members[0].is_built_in and can_use_gpu(members) for members in workload.ensembles)
    forks = workers > 1 and devices == ["cpu"] and are_networks and can_fork()
    with in_forks(attempt, sweeps, workers) if forks else nullcontext(in_processes(attempt, sweeps, workers)) as done:
        causes = (item for of_sweep in done for item in of_sweep.items())
        tasks.raise_failures(dict(sorted(progress.track(causes, "Upscaling tiles", len(pending)))))


def plan_sweeps(
    work: TileWork, workload: Workload, tiles: Sequence[Tile], workers: int, device: str
) -> list[list[Tile]]:
    """The `tiles` in sweeps of about equal land, the same number for each of the `workers` on such a `device`.

    A sweep that outlasts Slurm's time limit saves nothing, so each requeueing of the job halves them.
    """
    cells, room = sum(tile.land_cells for tile in tiles), _SHARE_OF_MEMORY * memory_limit() / workers
    state = workload.state_bytes(cells) if len(tiles) > workers else 0
    states_on_host = 2 if device == "cpu" else 1  # near the end, each tile keeps a copy there for its checkpoint
    host_bytes = cells * _bytes_per_cell(work, workload) + states_on_host * state
    tiles_in_room = max(1, room // (host_bytes / len(tiles)))
    needed = [cells / _cells_worth_sweeping(work, workload, tiles[0].size), len(tiles) / tiles_in_room]
    if device == "cpu":
        needed.append(min(_SWEEPS_PER_CORE * workers, cells * workload.member_steps / _STEPS_WORTH_SAVING))
    else:
        from fluxnets.features.backends.transfers import memory_of  # torch takes seconds to import

        needed.append(state / (_SHARE_OF_GPU_MEMORY * memory_of(device)))
    halvings = min(int(os.environ.get("SLURM_RESTART_COUNT", 0)), _MOST_HALVINGS)
    parts = neighbourhoods(tiles, workers * math.ceil(max(needed) / workers) * 2**halvings)
    sweeps = [part[first : first + _MOST_TILES] for part in parts for first in range(0, len(part), _MOST_TILES)]
    return [piece for sweep in sweeps for piece in _cut_to_fit(work, workload, sweep, room)]


def _cut_to_fit(work: TileWork, workload: Workload, sweep: list[Tile], room: float) -> list[list[Tile]]:
    """A `sweep` in pieces whose chunks fit in `room` bytes. Scattered islands have little land, but many chunks."""
    if len(sweep) == 1 or _bytes_of_chunks(work, workload, sweep) <= room:
        return [sweep]
    return [piece for half in neighbourhoods(sweep, 2) for piece in _cut_to_fit(work, workload, half, room)]


def _bytes_of_chunks(work: TileWork, workload: Workload, tiles: Sequence[Tile]) -> float:
    """Roughly what a sweep of these `tiles` keeps of the decoded forcing, sea included."""
    values, block_hours = 0.0, work.block_length(CPU) * HOURS[work.products[0].step]
    for name, layer in workload.series.items():
        assert layer.step
        chunk_steps, _, chunk_width = layer.array.chunks
        steps = 2 * (block_hours / HOURS[layer.step] + 2 * longest_short_gap(name, layer.step) + chunk_steps)
        tile_width = tiles[0].size * work.grid.factor * math.sqrt(_nodes_per_cell(work, layer))
        square_width = max(tile_width, chunk_width)  # all three widths are in nodes
        tiles_across = square_width / tile_width
        squares = {(tile.row // tiles_across, tile.column // tiles_across) for tile in tiles}
        values += min(steps, layer.array.shape[0]) * len(squares) * square_width**2
    return 4 * values


def _cells_worth_sweeping(work: TileWork, workload: Workload, width: int) -> float:
    """Beyond so many cells a sweep saves little decoding. That is one, if tiles of this `width` share no chunks."""
    cells, values = [], []
    for layer in workload.series.values():
        assert layer.step
        chunk_cells = math.prod(layer.array.chunks[1:]) / _nodes_per_cell(work, layer)
        cells.append(0 if _has_whole_chunks(work, layer, width) else _WIDTH_IN_CHUNKS**2 * chunk_cells)
        values.append(_nodes_per_cell(work, layer) / HOURS[layer.step])
    return float(np.clip(np.average(cells, weights=values), 1, _MOST_CELLS)) if cells else 1


def _has_whole_chunks(work: TileWork, layer: Layer, width: int) -> bool:
    """Whether each tile of this `width` needs whole chunks of a `layer`, which no other tile needs."""
    if not is_on_cells(layer, work.grid) or work.grid.factor > 1:
        return False
    corner = work.forcing.bilinear(layer, work.grid.lat.forcing_centres[:1], work.grid.lon.forcing_centres[:1])
    nodes = np.concatenate([corner.rows, corner.columns])
    return len(nodes) == 2 and not np.any(np.gcd(nodes, width) % layer.array.chunks[1:])


def _bytes_per_cell(work: TileWork, workload: Workload) -> float:
    """Roughly what the host keeps for a cell between its turns, beside the state: forcing, and unwritten means."""
    values = 0.0
    for name, layer in workload.series.items():
        assert layer.step
        steps = min(2 * (layer.array.chunks[0] + longest_short_gap(name, layer.step)), layer.array.shape[0])
        values += 2 * steps * _nodes_per_cell(work, layer)  # half of a chunk may be sea
    for layout in (product.layout for product in work.products):
        for group in layout.groups:
            share_waiting = min(1, PRODUCT_GROUPS[group].chunk / len(range(*layout.periods(group))))
            values += share_waiting * layout.values_per_cell(group) / work.grid.factor**2
    return 4 * values + _BOOKKEEPING_BYTES


def _nodes_per_cell(work: TileWork, layer: Layer) -> float:
    spacing = Grid(layer.lat, layer.lon).spacing
    return (work.grid.spacing / spacing) ** 2 if spacing and work.grid.spacing else 1
