"""Stores of targets at towers, predicted or observed: `(site, time)`, with or without a leading `member`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xarray as xr
import zarr

from fluxnets import storage, timeaxis
from fluxnets.towers.store import TowerStore
from fluxnets.variables import describe

_CHUNK_STEPS = 2**15
_SITE_FACTS = ("lat", "lon", "elevation", "igbp", "utc_offset", "citation")


class SeriesWriter:
    """Fills a store one site at a time. It has the tower store's time axis, in local standard time."""

    def __init__(self, arrays: list[zarr.Array], sites: Sequence[str], first: int) -> None:
        self.arrays, self.sites, self.first = arrays, list(sites), first

    def write(self, site: str, first: int, values: np.ndarray, member: int | None = None) -> None:
        """Store `values` `(time, target)`, which start at the interval numbered `first`."""
        where = (self.sites.index(site), slice(first - self.first, first - self.first + len(values)))
        for array, column in zip(self.arrays, values.T, strict=True):
            array[where if member is None else (member, *where)] = column


@contextmanager
def write_series(
    path: Path, store: TowerStore, sites: Sequence[str], targets: Sequence[str], *, simulated: bool, members: int = 0
) -> Iterator[SeriesWriter]:
    """A writer of a store that appears at `path` only once the block has succeeded."""
    frame = xr.Dataset(
        coords={
            **({"member": np.arange(members)} if members else {}),
            "site": np.array(sites, dtype=object),
            "time": ("time", timeaxis.edges(store.first, store.stop - 1, store.step), {"long_name": "local start"}),
            **{name: ("site", store.sites.loc[list(sites), name].to_numpy()) for name in _SITE_FACTS},
        },
        attrs={**storage.stamp("predictions", simulated=simulated), "step": store.step},
    )
    sizes = {dim: frame.sizes[dim] for dim in ("member", "site", "time") if dim in frame.sizes}
    with storage.atomic(path) as draft:
        frame.to_zarr(draft, zarr_format=storage.ZARR_FORMAT, consolidated=False)
        group, arrays = zarr.open_group(draft, mode="r+"), []
        for name in targets:
            attrs = {"long_name": describe(name).long_name, "units": describe(name).units}
            arrays.append(
                storage.create_array(group, name, sizes, {"member": 1, "site": 1, "time": _CHUNK_STEPS}, attrs)
            )
        yield SeriesWriter(arrays, sites, store.first)
        storage.consolidate(draft)
