"""From files that keep each field together to chunks that keep each tile's history together, in bounded memory."""

import shutil
from collections import Counter
from collections.abc import Mapping
from itertools import product
from pathlib import Path

import numpy as np
import zarr

from fluxnets import storage
from fluxnets.grids import groups
from fluxnets.grids.groups import Group, cuts


def copy_window(group: Group, steps: slice, targets: Mapping[str, zarr.Array], scratch: Path) -> Counter[str]:
    """Write one chunk's length of `group`, over its whole grid. Returns each array's number of missing values.

    Where the window does not fit in memory it takes two passes. The first reads a few whole fields at a time and
    files them under `scratch` in bands; the second joins each band through time. No field is read once per band.
    """
    intervals, (height, width) = group.intervals[steps], group.grid.shape
    depth, band = group.block(len(intervals), group.grid)
    _, rows, columns = group.chunks
    columns *= max(1, groups.BLOCK_VALUES // (len(intervals) * rows * columns))
    staged = {}
    if depth < len(intervals):
        root = zarr.create_group(scratch, zarr_format=storage.ZARR_FORMAT, overwrite=True)
        sizes = {"time": len(intervals), "lat": height, "lon": width}
        chunks = {"time": depth, "lat": rows, "lon": columns}
        staged = {name: storage.create_array(root, name, sizes, chunks, {}) for name in targets}

    missing: Counter[str] = Counter()
    for slab, strip in product(cuts(len(intervals), depth), cuts(height, band)):
        for name, values in group.read(intervals[slab].start, intervals[slab].stop, group.grid[strip, :]):
            missing[name] += int(np.count_nonzero(np.isnan(values)))
            if staged:
                staged[name][slab, strip] = values
            elif group.step:
                targets[name][steps, strip] = values
            else:
                targets[name].with_config({"write_empty_chunks": True})[strip] = values[0]
    for name, strip, part in product(staged, cuts(height, rows), cuts(width, columns)):
        targets[name][steps, strip, part] = staged[name][:, strip, part]
    if staged:
        shutil.rmtree(scratch)
    return missing
