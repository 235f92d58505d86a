"""Gridded downloads into a forcing store."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fluxnets import progress, storage, tasks, timeaxis
from fluxnets.errors import UserError
from fluxnets.grids import writing
from fluxnets.grids.extent import Extent
from fluxnets.grids.files import find_files
from fluxnets.grids.groups import Group
from fluxnets.grids.planning import plan_groups
from fluxnets.grids.scanning import scan

log = logging.getLogger(__name__)
_VALUES_PER_WORKER = 100_000_000  # some seconds of work, which is what starting a process costs
_MOST_WORKERS = 8  # by default, since each may need 2 GB


def build_forcing(
    paths: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    step: str = "1h",
    region: Sequence[float] | None = None,
    period: Sequence[str | int] | int | None = None,
    shard: str = "0/1",
    workers: int | None = None,
) -> Path:
    """Turn ERA5, MODIS, a land-cover map and other covariates into a forcing store, and return its path.

    The same call skips a finished store and resumes an interrupted one. A store made from other inputs is
    replaced, and stays usable until the new one is complete.

    Args:
        paths: NetCDF, GRIB, HDF4 or zip files, Zarr stores, or folders that hold them.
        out: The store to write.
        step: The meteorology's time step: 1h, 1D or 1MS.
        region: South, north, west and east in degrees. West may exceed east, across the date line.
        period: The first and last year, month or day in UTC, both included, such as `("2001", "2021-06")`; or one.
        shard: "I/N" does the I-th of N parts, from 0. The last to finish completes the store.
        workers: The number of processes, each needing up to 2 GB. By default one for small inputs, else
            one per core up to 8.
    """
    step, out = timeaxis.as_step(step, ("1h", "1D", "1MS")), storage.as_path(out)
    extent, (index, count) = Extent.of(region, period), tasks.parse_shard(shard)
    files = find_files(storage.as_paths(paths))
    fingerprint = storage.fingerprint(step, extent.box, extent.moments, [file.identity() for file in files])
    cache = storage.beside(out.resolve(), "work") / fingerprint

    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    if _is_finished(out, fingerprint):
        return out
    try:
        pieces = scan(files, cache, len(files) * index // count)
        groups = plan_groups(pieces, step, extent)
        stamp = storage.stamp("forcing", simulated=any(piece.simulated for piece in pieces))
        attrs = {**stamp, "step": step, "fingerprint": fingerprint, "Conventions": "CF-1.8"}
        _write(out, groups, attrs, (index, count), workers)
    except (UserError, OSError):
        if _is_finished(out, fingerprint):  # by other shards, which then cleared the cache from under this one
            return out
        if count == 1:
            shutil.rmtree(cache, ignore_errors=True)
        raise
    return out


def _attributes(path: Path) -> Mapping[str, Any]:
    """Those of the forcing store at `path`, or none where nothing is. Anything else there is refused."""
    storage.recover(path)
    storage.check_replaceable(path, "forcing")
    return {} if storage.is_vacant(path) else storage.open_store(path, "forcing").attrs.asdict()


def _is_finished(out: Path, fingerprint: str) -> bool:
    with storage.lock(out):
        attrs = _attributes(out)
        if finished := bool(attrs.get("complete") and attrs["fingerprint"] == fingerprint):
            log.info("%s is up to date.", out)
            shutil.rmtree(storage.beside(out.resolve(), "work") / fingerprint, ignore_errors=True)
        return finished


def _write(
    out: Path, groups: Sequence[Group], attrs: Mapping[str, Any], shard: tuple[int, int], workers: int | None
) -> None:
    index, count = shard
    with storage.lock(out):
        draft = _begin(out, groups, attrs)
        windows, fillings = writing.list_tasks(draft, groups)
    try:
        _run(windows[index::count], "Writing forcing", workers)
    except UserError:
        with storage.lock(out):
            begun = all(not task.is_due for task in windows if task.part.start == 0)
            if count == 1 and not begun and all(task.is_due for task in windows if task.part.start):  # little to resume
                shutil.rmtree(draft.path)
        raise
    if due := sum(task.is_due for task in windows):
        log.info("Shard %d/%d is done. %s awaits %d of %d windows from others.", index, count, out, due, len(windows))
        return
    # Every shard that gets here sees to all the filling, its own share first, so that none has to wait for a peer.
    _run([*fillings[index::count], *(t for i, t in enumerate(fillings) if i % count != index)], "Filling gaps", workers)
    with storage.lock(out):
        _complete(out, draft, groups, [*windows, *fillings])


def _begin(out: Path, groups: Sequence[Group], attrs: Mapping[str, Any]) -> writing.Draft:
    """The store to write into: the one that an earlier attempt or another shard began, or else a new one."""
    earlier = _attributes(out)
    replaces = earlier.get("complete") and earlier["fingerprint"] != attrs["fingerprint"]
    draft = writing.Draft(
        storage.beside(out.resolve(), "next") if replaces else out,
        attrs["fingerprint"],
        storage.beside(out.resolve(), "work"),
    )
    if replaces:
        log.info("%s was made from other files or options, and stays until its replacement is complete.", out)
    if _attributes(draft.path).get("fingerprint") != draft.fingerprint:
        for held in draft.locks.glob("*.lock"):
            try:
                with FileLock(held, timeout=0):
                    pass
            except Timeout as error:
                raise UserError(
                    f"{out} is being written from other files or options. Wait for that command, or stop it."
                ) from error
        writing.create(draft, groups, attrs)
    return draft


def _run(share: Sequence[writing.Task], what: str, workers: int | None) -> None:
    todo = [task for task in share if task.is_due]
    if len(todo) < len(share):
        log.info("%s: %d of %d parts are already done.", what, len(share) - len(todo), len(share))
    if workers is None:
        values = sum(task.effort for task in todo)
        workers = min(tasks.cpu_count(), _MOST_WORKERS, int(values // _VALUES_PER_WORKER))
    for _ in progress.track(tasks.in_processes(writing.Task.run, todo, workers), what, len(todo)):
        pass


def _complete(out: Path, draft: writing.Draft, groups: Sequence[Group], done: Sequence[writing.Task]) -> None:
    if draft.notes.exists():
        counts = writing.finish(draft, done)
        for group in groups:
            log.info("%s", group)
            for what, suffix in (("missing values", ""), ("filled from the seasonal cycle", writing.FILLED_SUFFIX)):
                numbers = {name: counts[name + suffix] for name in group.arrays if counts[name + suffix]}
                if numbers:
                    shares = (f"{name} {number:,} ({number / group.size:.1%})" for name, number in numbers.items())
                    log.info("  %s: %s", what, ", ".join(shares))
    if draft.path != out and _attributes(draft.path).get("fingerprint") == draft.fingerprint:
        with storage.atomic(out) as place:
            draft.path.rename(place)
    if (attrs := _attributes(out)).get("fingerprint") != draft.fingerprint:
        raise UserError(f"{out} was removed or begun anew by another command meanwhile. Run one command at a time.")
    shutil.rmtree(draft.locks, ignore_errors=True)
    log.info("Wrote %s%s", out, f" ({storage.SIMULATED_NOTICE})" if attrs["simulated"] else "")
