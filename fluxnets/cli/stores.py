"""The commands that make stores, `ingest` and `forcing`, and `status`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import fluxnets
from fluxnets.cli.shared import DEFAULT_SLURM, Period, Region, SlurmOptions, app, show, submit


@app.command(sort_key=1)
def ingest(
    paths: list[Path] | None = None,
    /,
    *,
    out: Path,
    step: str | None = None,
    column_map: Annotated[list[Path] | None, Parameter(name="--map")] = None,
    replace: list[str] | None = None,
    workers: int | None = None,
) -> None:
    """Read tower files, or a forcing store at places, into a store. The exit status is 1 if anything was refused.

    Parameters
    ----------
    paths
        Files or folders: downloads as they came, site tables, covariates, and a forcing store. With none, the store is
        only repaired.
    out
        The tower store to write or add to.
    step
        30min, 1h, 1D, 8D, 16D or 1MS. By default the store's; for a new one 1h, or the forcing's if no other data is
        given.
    column_map
        A YAML file that gives the columns and units of tables in no known format.
    replace
        A site whose stored data is dropped, and made from these files alone. It may be repeated.
    workers
        Sites read at once. By default one per core.
    """
    table = fluxnets.ingest(paths or [], out, step=step, column_map=column_map, replace=replace, workers=workers)
    show(table.drop(columns="not_read"))  # the notes name the first of those columns
    if (table["status"] == "refused").any():
        sys.exit(1)


@Parameter(name="*")
@dataclass(frozen=True)
class ForcingFlags:
    out: Path
    """The forcing store to write."""
    step: str | None = None
    """1h, 1D or 1MS. By default the store's, or else 1D for daily files and 1h for finer ones."""
    region: Region = None
    period: Period = None
    workers: int | None = None
    """Processes, of up to 2 GB each. By default one per core, at most 8."""
    replace: bool = False
    """Drop what the store holds, and build it from these files alone."""


@app.command(sort_key=5)
def forcing(paths: list[str], /, *, options: ForcingFlags, shard: str = "0/1") -> None:
    """Read weather, land cover and gridded covariates into a forcing store, or extend, check or repair one.

    Parameters
    ----------
    paths
        Files, folders, or URLs of Zarr stores.
    shard
        I/N: do the I-th of N shares of the work, counted from 0.
    """
    fluxnets.build_forcing(paths, shard=shard, **asdict(options))


@submit.command(name="forcing")
def submit_forcing(
    paths: list[str], /, *, options: ForcingFlags, shards: int | None = None, slurm: SlurmOptions = DEFAULT_SLURM
) -> None:
    """Submit a forcing store's unfinished windows as one array of shards.

    Parameters
    ----------
    paths
        Files, folders, or URLs of Zarr stores.
    shards
        Among how many shards the windows are shared. By default a shard has about ten.
    """
    lines = fluxnets.submit_forcing(paths, shards=shards, **asdict(options), **asdict(slurm))
    if slurm.dry_run:
        print(*lines, sep="\n")


@app.command(sort_key=10)
def status(path: Path, /) -> None:
    """Show which tasks are done, running or failed, and why.

    Parameters
    ----------
    path
        A run folder, a product, a forcing store or the output of `gapfill`.
    """
    print(fluxnets.status(path))
