"""What a job will cost, from a short timed sample."""

import time
from dataclasses import dataclass

import numpy as np

from fluxnets.features.prepare import Places
from fluxnets.runs.folder import Run
from fluxnets.runs.trust import Trust
from fluxnets.upscaling import streaming
from fluxnets.upscaling.climate import Climate
from fluxnets.upscaling.plan import Upscaling
from fluxnets.upscaling.tile_task import choose_engine

_SAMPLE_STEPS = 480
_WARM_UP_STEPS = 100  # enough for every kernel to be compiled or loaded
# Opening, writing and marking one group of one tile, roughly, on a local disk; nothing is written to find out.
_SECONDS_TO_WRITE_A_TILE = 0.08


@dataclass(frozen=True, repr=False)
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

    def __repr__(self) -> str:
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
    engine, forcing = choose_engine(ensembles, device), work.forcing.buffered()
    places = work.grid.cells(forcing, job.tiles[0]).computed_places
    stretches = work.stretches(ensembles, len(places.lat), engine)
    first = work.period[0]
    length = min(_SAMPLE_STEPS, max(stop - start for start, stop, _ in stretches))
    sample = streaming.Stretch(first, min(first + length, work.period[1]), -1)

    def pace(members: streaming.Ensemble, stretch: streaming.Stretch) -> float:
        started = time.perf_counter()
        blocks = streaming.stream(
            forcing, [members], places, [stretch], engine, stretch[:2], water_terms=work.water_terms
        )
        for block in blocks:
            engine.get(block.y[0, -1])
        return (time.perf_counter() - started) / (stretch.stop - first) / len(places.lat)

    spin_up, per_cell = sum(stop - start for start, stop, ahead in stretches if ahead >= 0), 0.0
    for members in ensembles:
        pace(members, sample._replace(stop=min(first + _WARM_UP_STEPS, sample.stop)))
        per_cell += pace(members, sample) * (work.period[1] - first)
        memory = streaming.longest_memory(members)
        if steps := spin_up if memory is None else min(memory, spin_up):
            per_cell += pace(members, sample._replace(ahead=0)) * steps
    per_cell += _seconds_for_climate(job, places) / len(places.lat)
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


def _seconds_for_climate(job: Upscaling, places: Places) -> float:
    """A tile reads the whole forcing for its climate, which counts where the period is a small part of that."""
    climate = Climate(job.work.forcing.buffered(), places, job.work.deliveries[0].step)
    started = time.perf_counter()
    for delivery in job.work.deliveries:
        climate.monthly(Trust.load(Run(delivery.run)).climate_features)
    return time.perf_counter() - started
