"""Gridded downloads into a forcing store."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets import progress, storage, tasks, timeaxis
from fluxnets.errors import UserError
from fluxnets.grids import writing
from fluxnets.grids.fields import scan
from fluxnets.grids.files import find_files
from fluxnets.grids.groups import Group
from fluxnets.grids.planning import plan_groups

log = logging.getLogger(__name__)


def build_forcing(
    paths: Sequence[str | Path] | str | Path, out: str | Path, *, step: str = "1h", workers: int = 1
) -> Path:
    """Turn ERA5, a land-cover map and covariates into a forcing store, and return its path.

    The same call skips a finished store and resumes an interrupted one. A store made from other inputs is
    replaced, and stays usable until the new one is complete.

    Args:
        paths: NetCDF files, or folders that hold them.
        out: The store to write.
        step: The meteorology's time step: 1h, 1D or 1MS.
        workers: The number of processes that write. Each needs up to about 1 GB.
    """
    step, out = timeaxis.as_step(step, ("1h", "1D", "1MS")), Path(out)
    successor = out.resolve().with_name(f".{out.resolve().name}.next")
    files = find_files(map(Path, [paths] if isinstance(paths, str | Path) else paths))
    # Sizes and times stand in for content, since global inputs are terabytes.
    fingerprint = storage.fingerprint(step, [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files])

    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with storage.lock(out):
        storage.recover(out)
        earlier = _attributes(out)
        if earlier.get("complete") and earlier["fingerprint"] == fingerprint:
            log.info("%s is up to date.", out)
            return out
        pieces = [piece for file in progress.track(files, "Scanning files", len(files)) for piece in scan(file)]
        groups = plan_groups(pieces, step)
        stamp = storage.stamp("forcing", simulated=any(piece.simulated for piece in pieces))
        attrs = {**stamp, "step": step, "fingerprint": fingerprint, "Conventions": "CF-1.8"}
        if earlier.get("complete"):
            log.info("%s was made from other files or with another step, and will be replaced.", out)
            _write(successor, groups, attrs, workers)
            with storage.atomic(out) as draft:
                successor.rename(draft)
        else:
            _write(out, groups, attrs, workers)
    log.info("Wrote %s%s", out, f" ({storage.SIMULATED_NOTICE})" if attrs["simulated"] else "")
    return out


def _attributes(path: Path) -> Mapping[str, Any]:
    """Those of the forcing store at `path`, or none where nothing is. Anything else there is refused."""
    storage.check_replaceable(path, "forcing")
    return {} if storage.is_vacant(path) else storage.open_store(path, "forcing").attrs.asdict()


def _write(path: Path, groups: Sequence[Group], attrs: Mapping[str, Any], workers: int) -> None:
    if _attributes(path).get("fingerprint") != attrs["fingerprint"]:
        writing.create(path, groups, attrs)
    everything = writing.list_tasks(path, groups)
    todo = [task for task in everything if not task.marker.exists()]
    if len(todo) < len(everything):
        log.info("Resuming: %d of %d blocks are written.", len(everything) - len(todo), len(everything))
    try:
        for _ in progress.track(tasks.in_processes(writing.Task.run, todo, workers), "Writing forcing", len(todo)):
            pass
    except UserError:
        if not all(task.marker.exists() for task in everything if task.is_first):  # nothing worth resuming
            shutil.rmtree(path)
        raise
    missing = writing.finish(path, everything)
    for group in groups:
        log.info("%s", group)
        size = len(group.intervals) * np.prod(group.grid.shape)
        if gaps := [f"{name} {missing[name]:,} ({missing[name] / size:.1%})" for name in group.arrays if missing[name]]:
            log.info("  missing values: %s", ", ".join(gaps))
