"""A run's ensemble over a forcing store, tile by tile, into a product."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fluxnets import tasks
from fluxnets.models.devices import choose_devices
from fluxnets.tasklist import TaskList
from fluxnets.upscaling import tiles
from fluxnets.upscaling.plan import Upscaling
from fluxnets.upscaling.tile_task import TileTask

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
    job = Upscaling.plan(
        run, forcing, out, groups=groups, tile=tile, cold_start=cold_start, device=device, workers=workers
    )
    devices = choose_devices(device, type(job.members[0].estimator))
    job.claim()
    owners = tiles.deal(job.tiles, shards)
    work = {
        number: TileTask(
            job.run.path,
            job.identity["run"],
            job.forcing,
            job.product,
            job.layout,
            job.tiles[number],
            devices,
            cold_start,
        )
        for number in job.pending()
        if owners[number] == index
    }
    if work:
        cells, (first, stop) = sum(task.tile.land_cells for task in work.values()), job.forcing.period(job.step)
        log.info("Upscaling %d land cells in %d tiles over %d steps", cells, len(work), stop - first)
        worthwhile = int(cells * (stop - first) * len(job.members) / _STEPS_WORTH_A_PROCESS)
        workers = workers or min(tasks.cpu_count() if devices == ["cpu"] else len(devices), worthwhile)
        TaskList(job.product.path).attempt_all(work, workers, "Upscaling tiles")
    if not job.finish():
        log.info("Shard %s is done; %s awaits the others", shard, out)
    return job.product.path
