"""The filled store, and a FLUXNET-style table for each site."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
import zarr

from fluxnets import storage, timeaxis
from fluxnets.studies.gapfill.filling import Result
from fluxnets.towers.store import TowerStore
from fluxnets.variables import describe


@contextmanager
def write_filled(
    store: TowerStore, fluxes: Sequence[str], method: str, out: Path
) -> Iterator[Callable[[Result], None]]:
    """A function that stores a site's result. `filled.zarr` and `csv/` appear in `out` once the block has succeeded."""
    with storage.atomic(out / "filled.zarr") as draft, storage.atomic(out / "csv") as tables:
        shutil.copytree(store.path, draft, copy_function=shutil.copyfile)
        for folder in (draft, *draft.rglob("*/")):
            folder.chmod(folder.stat().st_mode | 0o700)  # the towers may be read-only
        tables.mkdir()
        group = zarr.open_group(draft, mode="r+", use_consolidated=False)
        group.attrs["gap_filling"] = method
        arrays = dict(group.arrays())
        for flux in fluxes:
            sizes, chunks = (
                dict(zip(("site", "time"), shape, strict=True)) for shape in (arrays[flux].shape, arrays[flux].chunks)
            )
            for name, long_name, units in (
                (f"{flux}_SD", f"standard error of filled {flux}", describe(flux).units),
                (f"{flux}_FILLED", f"1 where {flux} was filled by fluxnets", "1"),
            ):
                arrays[name] = storage.create_array(
                    group, name, sizes, chunks, {"long_name": long_name, "units": units}
                )

        def write(result: Result) -> None:
            site = result.site
            where = (store.sites.index.get_loc(site.name), slice(*(bound - store.first for bound in site.span)))
            for flux, filled in result.fluxes.items():
                for suffix, values in zip(("", "_QC", "_SD", "_FILLED"), filled, strict=True):
                    arrays[flux + suffix][where] = values
            if result.fluxes:
                name = f"{'SIMULATED_' * store.simulated}{quote(site.name, safe='')}.csv"
                _table(result).to_csv(
                    tables / name, index=False, na_rep="-9999", float_format="%.6g", lineterminator="\n"
                )

        yield write
        storage.consolidate(draft)


def _table(result: Result) -> pd.DataFrame:
    site = result.site
    stamps = timeaxis.to_digits(timeaxis.edges(*site.span, site.store.step))
    columns = {"TIMESTAMP_START": stamps[:-1], "TIMESTAMP_END": stamps[1:]}
    for flux, filled in result.fluxes.items():
        flags = pd.Series(filled.flags, dtype="Int16").mask(np.isnan(filled.values))
        columns |= {f"{flux}_F": filled.values, f"{flux}_F_QC": flags, f"{flux}_F_SD": filled.sd}
    return pd.DataFrame(columns).assign(**({"SIMULATED": 1} if site.store.simulated else {}))
