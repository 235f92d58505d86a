"""A run's ensemble over a forcing store, tile by tile, into a product."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from fluxnets import progress, storage, tasks, timeaxis
from fluxnets.errors import UserError, suggest
from fluxnets.features.prepare import Places
from fluxnets.grids.store import ForcingStore
from fluxnets.models.devices import choose_devices
from fluxnets.models.estimator import Estimator
from fluxnets.runs.folder import Run
from fluxnets.upscaling import checks, tiles
from fluxnets.upscaling.aggregation import OUTPUTS, Aggregator
from fluxnets.upscaling.product import Layout, Product, TileWriter
from fluxnets.upscaling.streaming import stream
from fluxnets.upscaling.tiles import Tile
from fluxnets.variables import BORROWED_PFTS, IGBP

log = logging.getLogger(__name__)
_STEPS_WORTH_A_PROCESS = 3e7  # member-cell-steps that take about as long as starting one


def upscale(
    run: str | Path,
    forcing: str | Path,
    out: str | Path,
    *,
    groups: Sequence[str] = (),
    shard: str = "0/1",
    tile: int = 40,
    cold_start: bool = False,
    device: str = "auto",
    workers: int | None = None,
) -> Path:
    """Predict every land cell of `forcing` with each member of `run`, and write period means to `out`.

    The product always has the group `monthly`; `groups` may add `daily`, `diurnal` and `hourly`. Work is done in square
    tiles, `tile` cells wide; `shard` 'I/N' takes the I-th of N even shares of them, and whichever shard finishes last
    completes the product. `cold_start` skips the spin-up. Calling again resumes or skips.
    """
    index, shards = tasks.parse_shard(shard)
    groups = _chosen_groups(groups)
    if tile < 1 or (workers is not None and workers < 1):
        raise UserError("The tile's width and the number of workers must be at least 1.")
    source, store, product = Run.finished(run), ForcingStore(forcing), Product(Path(out))
    members = source.members()
    estimator = members[0].estimator
    devices = choose_devices(device, type(estimator))
    checks.check(members, store, groups, cold_start=cold_start)
    every_tile = tiles.land_tiles(store.land()[0], tile)
    if not every_tile:
        raise UserError(f"{forcing} holds no land: its land cover is all water or ice. Check its region.")
    if not store.has_land_cover:
        log.warning("%s has no land cover, so every cell of its meteorology is taken for land", forcing)

    first, stop = store.period(estimator.spec.step)
    start, end = timeaxis.start_of(np.array([first, stop]), estimator.spec.step)
    layout = Layout(groups, estimator.targets, len(members), start, end, store.lat, store.lon, tile)
    files = sorted(path for fold in range(len(members)) for path in source.member(fold).rglob("*") if path.is_file())
    identity = {
        "run": storage.fingerprint(*(storage.fingerprint(path.read_bytes()) for path in files)),
        "forcing": store.fingerprint,
        "groups": list(groups),
        "tile": tile,
        "cold_start": cold_start,
    }
    product.claim(layout, identity, simulated=source.simulated or store.simulated)

    own = [each for each, owner in zip(every_tile, tiles.deal(every_tile, shards), strict=True) if owner == index]
    pending = [] if product.is_complete else [each for each in own if not product.marker(each).exists()]
    work = [
        TileTask(source.path, str(identity["run"]), store, product, layout, each, devices[n % len(devices)], cold_start)
        for n, each in enumerate(pending)
    ]
    cells = sum(each.land_cells for each in pending)
    if pending:
        log.info("Upscaling %d land cells in %d tiles over %d steps", cells, len(pending), stop - first)
    if workers is None:
        worthwhile = int(cells * (stop - first) * len(members) / _STEPS_WORTH_A_PROCESS)
        workers = min(tasks.cpu_count() if devices == ["cpu"] else len(devices), worthwhile)
    for _ in progress.track(tasks.in_processes(operator.call, work, workers), "Upscaling tiles", len(work)):
        pass
    if not product.finish(layout, every_tile):
        log.info("Shard %s is done; %s awaits the others", shard, out)
    elif missing := storage.open_store(product.path, "product").attrs["missing_cell_steps"]:
        log.warning("%s is complete; %d cell-steps had no drivers and are left out (see `coverage`)", out, missing)
    else:
        log.info("%s is complete", out)
    return product.path


@dataclass(frozen=True)
class TileTask:
    run: Path
    run_fingerprint: str
    forcing: ForcingStore
    product: Product
    layout: Layout
    tile: Tile
    device: str
    cold_start: bool

    def __call__(self) -> None:
        """Compute and write the tile, unless another process has."""
        marker = self.product.marker(self.tile)
        with storage.lock(marker):
            if not marker.exists() and not self.product.is_complete:
                storage.write_json(marker, {"missing_steps": self._compute()})

    def _compute(self) -> int:
        members = _ensemble(self.run, self.run_fingerprint, self.device)
        spec, (rows, columns) = members[0].spec, self.tile.where
        land, codes = self.forcing.land(rows, columns)
        row, column = np.nonzero(land)
        places = Places(self.forcing.lat[rows][row], self.forcing.lon[columns][column], codes[land])
        writers = {name: TileWriter(self.product, self.layout, name, self.tile, land) for name in self.layout.groups}
        aggregators = {name: Aggregator(OUTPUTS[name], spec.step) for name in writers}
        borrows = np.isin(codes, [IGBP.index(name) for name in BORROWED_PFTS]) & spec.uses_pft
        writers["monthly"].flag_extrapolated(np.where(land, borrows, np.nan))
        stop, missing = self.forcing.period(spec.step)[1], 0
        for first, y, valid in stream(self.forcing, members, places, cold_start=self.cold_start):
            missing += valid.size - int(valid.sum())
            for name, writer in writers.items():
                writer.add(aggregators[name].add(y, valid, first, is_last=first + len(valid) == stop))
        return missing


@lru_cache(maxsize=4)
def _ensemble(run: Path, fingerprint: str, device: str) -> list[Estimator]:
    """Loaded once in each worker; the fingerprint keeps a retrained run from being served stale."""
    return [bundle.estimator for bundle in Run(run).members(device)]


def _chosen_groups(groups: Sequence[str]) -> tuple[str, ...]:
    asked = [name.strip() for text in ([groups] if isinstance(groups, str) else groups) for name in text.split(",")]
    for name in asked:
        if name not in OUTPUTS:
            raise UserError(f"A product has no group '{name}'. {suggest(name, OUTPUTS)}")
    return tuple(name for name in OUTPUTS if name == "monthly" or name in asked)
