"""An upscaling job, checked and cut into tiles before anything is written."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets import storage, timeaxis
from fluxnets.errors import UserError, suggest
from fluxnets.grids.store import ForcingStore
from fluxnets.models.bundle import Bundle
from fluxnets.runs.folder import Run
from fluxnets.upscaling import checks, tiles
from fluxnets.upscaling.aggregation import OUTPUTS
from fluxnets.upscaling.product import Layout, Product
from fluxnets.upscaling.tiles import Tile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upscaling:
    run: Run
    members: list[Bundle]
    forcing: ForcingStore
    product: Product
    layout: Layout
    tiles: list[Tile]
    identity: dict[str, Any]  # what the product's values depend on
    arguments: list[str]  # of the command that does this job

    @classmethod
    def plan(
        cls,
        run: str | Path,
        forcing: str | Path,
        out: str | Path,
        *,
        groups: Sequence[str] = (),
        tile: int = 40,
        cold_start: bool = False,
        device: str = "auto",
        workers: int | None = None,
    ) -> "Upscaling":
        """The arguments are those of `upscale`."""
        groups = _chosen_groups(groups)
        if tile < 1 or (workers is not None and workers < 1):
            raise UserError("The tile's width and the number of workers must be at least 1.")
        source, store, product = Run.finished(run), ForcingStore(forcing), Product(Path(out))
        members = source.members()
        estimator = members[0].estimator
        checks.check(members, store, groups, cold_start=cold_start)
        every_tile = tiles.land_tiles(store.land()[0], tile)
        if not every_tile:
            raise UserError(f"{forcing} holds no land: its land cover is all water or ice. Check its region.")
        if not store.has_land_cover:
            log.warning("%s has no land cover, so every cell of its meteorology is taken for land", forcing)
        start, end = timeaxis.start_of(np.array(store.period(estimator.spec.step)), estimator.spec.step)
        layout = Layout(groups, estimator.targets, len(members), start, end, store.lat, store.lon, tile)
        files = sorted(
            path for fold in range(len(members)) for path in source.member(fold).rglob("*") if path.is_file()
        )
        identity = {
            "run": storage.fingerprint(*(storage.fingerprint(path.read_bytes()) for path in files)),
            "forcing": store.fingerprint,
            "groups": list(groups),
            "tile": tile,
            "cold_start": cold_start,
        }
        product.check(identity)
        options = {"forcing": store.path.absolute(), "out": product.path.absolute(), "groups": ",".join(groups)}
        options |= {"tile": tile, "device": device, "workers": workers}
        arguments = [f"--{key}={value}" for key, value in options.items() if value is not None]
        arguments = [str(source.path.absolute()), *arguments, *["--cold-start"] * cold_start]
        return cls(source, members, store, product, layout, every_tile, identity, arguments)

    @property
    def step(self) -> timeaxis.Step:
        return self.members[0].estimator.spec.step

    def claim(self) -> None:
        self.product.claim(
            self.layout, self.tiles, self.identity, simulated=self.run.simulated or self.forcing.simulated
        )

    def pending(self) -> list[int]:
        return [number for number, tile in enumerate(self.tiles) if not self.product.marker(tile).exists()]

    def finish(self) -> bool:
        """Complete the product if every tile is done, and say whether it is complete."""
        if not self.product.finish(self.layout, self.tiles):
            return False
        path = self.product.path
        if missing := storage.open_store(path, "product").attrs["missing_cell_steps"]:
            log.warning("%s is complete; %d cell-steps had no drivers and are left out (see `coverage`)", path, missing)
        else:
            log.info("%s is complete", path)
        return True


def _chosen_groups(groups: Sequence[str]) -> tuple[str, ...]:
    asked = [name.strip() for text in ([groups] if isinstance(groups, str) else groups) for name in text.split(",")]
    for name in asked:
        if name not in OUTPUTS:
            raise UserError(f"A product has no group '{name}'. {suggest(name, OUTPUTS)}")
    return tuple(name for name in OUTPUTS if name == "monthly" or name in asked)
