"""Writing a tower store. docs/formats.md describes the layout."""

import json
import pickle
import shutil
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
import zarr

from fluxnets import progress, storage, timeaxis
from fluxnets.timeaxis import Step
from fluxnets.towers.record import Record
from fluxnets.towers.store import TowerStore
from fluxnets.variables import Flag, describe

_CHUNK_STEPS = 4 * 8760  # four years of hours
_UNITS = {"lat": "degrees_north", "lon": "degrees_east", "elevation": "m", "utc_offset": "h"}
_TEXTS = ("igbp", "utc_offset_source", "fold", "problem", "citation", "provenance", "fingerprint")


@dataclass(frozen=True)
class Entry:
    """A site that waits to be written, its arrays on disk: only the last site read settles the store's time axis."""

    facts: dict[str, Any]
    first: int
    stop: int
    variables: list[str]
    origin: Path | TowerStore

    def arrays(self, site: str) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each array's name, first interval and content."""
        if isinstance(self.origin, Path):
            with pa.input_stream(self.origin, compression="lz4") as file:
                yield from pickle.loads(file.read())
            self.origin.unlink()
        else:
            for name in self.variables:
                yield name, self.first, self.origin.read(site, name, self.first, self.stop)
                yield f"{name}_QC", self.first, self.origin.flags(site, name, self.first, self.stop)


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A folder for `stage`. The caller holds the lock on `out`, so anything found there is left from a killed run."""
    folder = out.resolve().with_name(f".{out.resolve().name}.staged")
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def stage(record: Record, facts: dict[str, Any], step: Step, path: Path) -> Entry:
    """Put a record aside at `path`, so that memory does not grow with the number of sites."""
    arrays = [
        (name + suffix, series.first, array)
        for name, series in record.series.items()
        for suffix, array in (("", series.values), ("_QC", series.flags))
    ]
    with pa.output_stream(path, compression="lz4") as file:
        pickle.dump(arrays, file)
    start, end = timeaxis.start_of(np.array([record.first, record.stop]), step)
    provenance = json.dumps(
        {
            name: series.provenance() | {"coverage": round(record.coverage(name), 4)}
            for name, series in record.series.items()
        }
    )
    facts = {**facts, "record_start": start, "record_end": end, "problem": record.problem, "provenance": provenance}
    first = min(record.first, *(series.first for series in record.series.values()))
    return Entry(facts, first, record.stop, list(record.series), path)


def stored_entries(store: TowerStore) -> dict[str, Entry]:
    """The sites of an existing store, to be carried over into the next."""
    entries = {}
    for site, row in store.sites.iterrows():
        facts = {str(field): value for field, value in row.items() if pd.notna(value) and value != ""}
        variables = list(json.loads(facts["provenance"]))
        entries[str(site)] = Entry(facts, store.first, store.record(str(site))[1], variables, store)
    return entries


def write(entries: dict[str, Entry], out: Path, step: Step, pool: Executor, *, simulated: bool) -> None:
    """Put a store of the given sites, in the order of their names, in the place of `out`."""
    sites = sorted(entries)
    first, stop = min(entry.first for entry in entries.values()), max(entry.stop for entry in entries.values())
    variables = sorted({name for entry in entries.values() for name in entry.variables})
    frame = _frame(
        {site: entries[site].facts for site in sites}, variables, timeaxis.start_of(np.arange(first, stop), step)
    )
    frame.attrs = {**storage.stamp("towers", simulated=simulated), "step": step, "Conventions": "CF-1.10"}
    with storage.atomic(out) as draft:
        frame.to_zarr(draft, zarr_format=storage.ZARR_FORMAT, consolidated=False)
        group = zarr.open_group(draft, mode="r+")
        sizes, chunks = {"site": len(sites), "time": stop - first}, {"site": 1, "time": _CHUNK_STEPS}
        arrays = {
            name: storage.create_array(group, name, sizes, chunks, attrs, dtype, empty)
            for variable in variables
            for name, dtype, empty, attrs in _layout(variable)
        }

        def write_site(row: int) -> None:
            for name, start, values in entries[sites[row]].arrays(sites[row]):
                _write_row(arrays[name], draft / name, row, start - first, values)

        for _ in progress.track(pool.map(write_site, range(len(sites))), "Writing sites", len(sites)):
            pass
        storage.consolidate(draft)


def _write_row(array: zarr.Array, folder: Path, row: int, start: int, values: np.ndarray) -> None:
    """Write a site's chunks that are not empty. Assigning to the array gives the same files, but zarr's one event
    loop would hold up all the threads."""
    length, empty = array.chunks[1], np.full(array.chunks[1], array.fill_value, array.dtype)
    for number in range(start // length, (start + len(values) - 1) // length + 1):
        offset = number * length - start
        part, chunk = values[max(offset, 0) : offset + length], empty.copy()
        chunk[max(-offset, 0) :][: len(part)] = part
        if not np.array_equal(chunk, empty, equal_nan=True):
            path = folder / array.metadata.encode_chunk_key((row, number))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(array.compressors[0].encode(chunk))  # type: ignore[arg-type]


def _layout(name: str) -> list[tuple[str, str, float, dict[str, Any]]]:
    """The name, type, fill value and attributes of a variable's two arrays."""
    variable = describe(name)
    attrs = {
        "long_name": variable.long_name,
        "cell_methods": "time: sum" if variable.kind == "total" else "time: mean",
        "ancillary_variables": f"{name}_QC",
    }
    flag_attrs = {
        "long_name": f"quality of {name}",
        "flag_values": [int(flag) for flag in Flag],
        "flag_meanings": " ".join(flag.name.lower() for flag in Flag),
    }
    units = {"units": variable.units} if variable.units else {}
    return [(name, "float32", np.nan, attrs | units), (f"{name}_QC", "uint8", int(Flag.MISSING), flag_attrs)]


def _frame(facts: dict[str, dict[str, Any]], variables: list[str], times: np.ndarray) -> xr.Dataset:
    """The axes and the per-site arrays."""
    frame = xr.Dataset(coords={"site": np.array(list(facts), object), "time": times})
    frame["time"].attrs["long_name"] = "start of the interval, in the site's local standard time"
    taken = {f"{name}{suffix}".upper() for name in variables for suffix in ("", "_QC")}
    rows = [{f"SITE_{k}" if k.upper() in taken else k: v for k, v in row.items()} for row in facts.values()]
    for field in dict.fromkeys([*_UNITS, *_TEXTS, *(field for row in rows for field in row)]):
        cells = [row.get(field) for row in rows]
        if field in _TEXTS or any(isinstance(cell, str) for cell in cells):
            values = np.array(["" if cell is None else str(cell) for cell in cells], object)
        else:
            values = np.array(cells, "datetime64[s]" if field in ("record_start", "record_end") else np.float64)
        frame[field] = ("site", values, {"units": _UNITS[field]} if field in _UNITS else {})
    return frame
