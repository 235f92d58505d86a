"""What a job will cost, from a short timed sample."""

import time
from dataclasses import dataclass

import numpy as np

from fluxnets.upscaling import streaming
from fluxnets.upscaling.plan import Upscaling
from fluxnets.upscaling.tile_task import choose_engine

_SAMPLE_STEPS = 240
# Opening, writing and marking one group of one tile, as measured on a local disk; nothing is written to find out.
_SECONDS_TO_WRITE_A_TILE = 0.02


@dataclass(frozen=True)
class Estimate:
    """For the tiles that are not done. `bytes` is before compression, and `seconds` for one core or one GPU."""

    tiles: int
    cells: int
    hours: float
    spin_up_steps: int
    members: int
    bytes: int
    seconds: float
    device: str

    def __str__(self) -> str:
        amount, unit = (self.seconds / 3600, "hours") if self.seconds > 5400 else (self.seconds / 60, "minutes")
        return (
            f"{self.cells:,} land cells in {self.tiles:,} tiles × {self.hours:,.0f} hours × {self.members} members, "
            f"after {self.spin_up_steps:,} steps of spin-up\n"
            f"Size: {self.bytes / 1e9:,.3f} GB before compression\n"
            f"Time: about {amount:,.1f} {'core' if self.device == 'cpu' else 'GPU'}-{unit}, "
            "estimated from a short sample on this machine"
        )


def estimate(job: Upscaling, numbers: list[int]) -> Estimate:
    """The cost of the tiles with these numbers. Nothing is written."""
    work, device = job.work, job.devices()[0]
    ensembles = [delivery.members(device) for delivery in work.deliveries]
    engine, cells = choose_engine(ensembles, device), work.grid.cells(work.forcing, job.tiles[0])
    stretches = work.stretches(ensembles, len(cells.places.lat), engine)
    first = work.period[0]
    sample = streaming.Stretch(first, min(first + _SAMPLE_STEPS, work.period[1]), -1)
    spin_up, per_cell = sum(stop - start for start, stop, ahead in stretches if ahead >= 0), 0.0
    for members in ensembles:
        for stretch in (sample._replace(stop=first + 1), sample):  # the first compiles and loads
            started = time.perf_counter()
            for block in streaming.stream(work.forcing, [members], cells.places, [stretch], engine, stretch[:2]):
                engine.get(block.y[0, -1])
        pace = (time.perf_counter() - started) / (sample.stop - first) / len(cells.places.lat)
        memory = streaming.longest_memory(members)
        per_cell += pace * (work.period[1] - first + (spin_up if memory is None else min(memory, spin_up)))
    count = sum(job.tiles[number].land_cells for number in numbers)
    layouts = [delivery.layout for delivery in work.deliveries]
    values = [layout.values_per_cell(group) for layout in layouts for group in layout.groups]
    return Estimate(
        tiles=len(numbers),
        cells=count,
        hours=float((layouts[0].end - layouts[0].start) / np.timedelta64(1, "h")),
        spin_up_steps=spin_up,
        members=sum(map(len, ensembles)),
        bytes=int(4 * sum(values) * count / work.grid.factor**2),
        seconds=count * per_cell + len(numbers) * len(values) * _SECONDS_TO_WRITE_A_TILE,
        device=device,
    )
