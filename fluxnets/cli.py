"""The command line: arguments in, one function called, errors shown."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

import fluxnets
from fluxnets import imports, tasks
from fluxnets.errors import UserError

if TYPE_CHECKING:
    import pandas

Region = Annotated[tuple[float, float, float, float] | None, Parameter(help="South, north, west and east, in degrees.")]
Period = Annotated[
    tuple[str, str] | None, Parameter(help="The first and last year, month or day, both included: 2001 2021-06.")
]
_WIDEST_COLUMN = 40
app = App(
    name="fluxnets",
    help="Learn land–atmosphere fluxes from eddy-covariance towers and upscale them to the globe.",
    version=fluxnets.__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)


@app.command(sort_key=0)
def demo(folder: Path = Path("demo"), /) -> None:
    """Run the whole job on a small simulated world, and leave a score table and a map.

    Parameters
    ----------
    folder
        Where to write.
    """
    _show(fluxnets.run_demo(folder))


@app.command(sort_key=1)
def ingest(
    paths: list[Path] | None = None,
    /,
    *,
    out: Path,
    step: str = "1h",
    column_map: Annotated[list[Path] | None, Parameter(name="--map")] = None,
    replace: list[str] | None = None,
    workers: int | None = None,
) -> None:
    """Read tower files into a store. The exit status is 1 if any file or site was refused.

    Parameters
    ----------
    paths
        Files or folders: downloads as they came, site metadata and covariates. With none, the store is only repaired.
    out
        The tower store to write or add to.
    step
        30min, 1h, 1D, 8D, 16D or 1MS.
    column_map
        A YAML file that gives the columns and units of tables in no known format.
    replace
        A site whose stored data is dropped, and made from these files alone. It may be repeated.
    workers
        Sites read at once. By default one per core.
    """
    table = fluxnets.ingest(paths or [], out, step=step, column_map=column_map, replace=replace, workers=workers)
    _show(table)
    if (table["status"] == "refused").any():
        sys.exit(1)


@app.command(sort_key=2)
def train(
    *settings: str, task: int | None = None, stage: str | None = None, offset: Annotated[int, Parameter(show=False)] = 0
) -> None:
    """Cross-validate a model, which gives an ensemble, out-of-fold predictions and scores.

    For example: `fluxnets train towers=towers.zarr run=RUN 'features=[met,prec,EVI]' 'targets=[ET]'`

    Parameters
    ----------
    settings
        YAML files, then key=value overrides.
    task
        Do only this task, counted from 0 within the stage, or else over all. A plain run's first tasks are its folds.
    stage
        Do only this stage: search, folds or scoring.
    offset
        Added to the task, for arrays beyond the cluster's size limit.
    """
    fluxnets.train(*settings, task=None if task is None else task + offset, stage=stage)


@app.command(sort_key=3)
def evaluate(
    runs: list[Path], /, *, out: Path | None = None, day_share: float | None = None, towers: Path | None = None
) -> None:
    """Score runs at six scales, and write report.html with its figures and tables.

    Parameters
    ----------
    runs
        Finished run folders, sweeps, or stores that predict wrote.
    towers
        The tower store whose fluxes predict's output is scored against. By default the one that it was made for.
    out
        The folder for the report. By default RUN/evaluation, or ./evaluation for several runs.
    day_share
        The share of a day's steps that must be valid. By default each run's own.
    """
    _show(fluxnets.evaluate(runs, out, day_share=day_share, towers=towers))


@app.command(sort_key=4)
def predict(run: Path, /, *, towers: Path, out: Path, device: str = "auto") -> None:
    """Predict other towers with every member of a run.

    Parameters
    ----------
    run
        A finished run folder.
    towers
        The tower store to predict.
    out
        The store to write.
    device
        auto, cpu, cuda or cuda:N.
    """
    fluxnets.predict(run, towers, out, device=device)


@app.command(sort_key=5)
def forcing(
    paths: list[Path],
    /,
    *,
    out: Path,
    step: str = "1h",
    region: Region = None,
    period: Period = None,
    shard: str = "0/1",
    workers: int | None = None,
    replace: bool = False,
) -> None:
    """Read ERA5, land cover and gridded covariates into a forcing store, or extend, check or repair one.

    Parameters
    ----------
    paths
        Files or folders.
    out
        The forcing store to write.
    step
        1h, 1D or 1MS.
    shard
        I/N: do the I-th of N shares of the work, counted from 0.
    workers
        Processes, of up to 2 GB each. By default one per core, at most 8.
    replace
        Drop what the store holds, and build it from these files alone.
    """
    fluxnets.build_forcing(
        paths, out, step=step, region=region, period=period, shard=shard, workers=workers, replace=replace
    )


@Parameter(name="*")
@dataclass(frozen=True)
class UpscaleOptions:
    forcing: Path
    """The forcing store."""
    out: Path
    """The product to write; for several runs, a folder that will hold a product for each."""
    groups: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """Groups beside monthly, with commas between: daily, diurnal, hourly."""
    region: Region = None
    period: Period = None
    resolution: float | None = None
    """Degrees: a coarser grid to average the land cells onto."""
    hold: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """Drivers whose first year is repeated throughout, with commas between."""
    water_balance: bool = False
    """Also write precipitation, supply, surplus and the stores, for a model that conserves water."""
    tile: int = 40
    """The width of a tile in cells."""
    cold_start: bool = False
    """Skip the spin-up, which allows forcing shorter than a year but biases its start."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    workers: int | None = None
    """Processes. By default one per core, or one per GPU."""


@Parameter(name="*", group="Slurm")
@dataclass(frozen=True)
class SlurmOptions:
    sbatch: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, show_default=False)] = ()
    """Options for sbatch, in quotes: --sbatch='--account=lab --time=2:00:00'."""
    at_once: int | None = None
    """The most tasks of an array that may run at the same time."""
    wait: bool = False
    """Return once the jobs have ended, with an exit status of 1 if any task failed."""
    dry_run: bool = False
    """Print the sbatch commands; submit and write nothing."""


_DEFAULT_SLURM = SlurmOptions()


@app.command(sort_key=6)
def upscale(runs: list[Path], /, *, options: UpscaleOptions, shard: str = "0/1", dry_run: bool = False) -> None:
    """Map a run's ensemble over a forcing store.

    Parameters
    ----------
    runs
        Finished run folders. Several share one pass over the forcing.
    shard
        I/N: compute the I-th of N shares of the tiles, counted from 0.
    dry_run
        Estimate cells, hours, bytes and time from a short sample; write nothing.
    """
    if dry_run:
        print(fluxnets.estimate_upscaling(runs, shard=shard, **asdict(options)))
    else:
        fluxnets.upscale(runs, shard=shard, **asdict(options))


@app.command(sort_key=7)
def summarise(
    products: list[Path],
    /,
    *,
    out: Path,
    reference: list[Path] | None = None,
    regions: Path | None = None,
    layer: str | None = None,
    towers: Path | None = None,
    land_fraction: Path | None = None,
    skip_netcdf: bool = False,
) -> None:
    """Total, map, compare and score products in report.html, and export them as NetCDF.

    Parameters
    ----------
    products
        Products, folders of them, or monthly NetCDF from elsewhere.
    out
        The folder for the report, the totals and the NetCDF files.
    reference
        A file or folder of monthly values to compare with, such as GLEAM, or a product. May be repeated.
    regions
        Polygons to give series for, as GeoJSON, GeoPackage or shapefile. Those with ET_WB are scored against it.
    layer
        The layer of that file, if it has several.
    towers
        A tower store to score the monthly means at.
    land_fraction
        A NetCDF file with the share of each cell that is land.
    skip_netcdf
        Export nothing.
    """
    totals = fluxnets.summarise(
        products,
        out,
        references=reference or (),
        land_fraction=land_fraction,
        netcdf=not skip_netcdf,
        regions=regions,
        layer=layer,
        towers=towers,
    )
    _show(totals)


@Parameter(name="*")
@dataclass(frozen=True)
class BenchmarkOptions:
    towers: Path
    """The tower store, best at the towers' own step."""
    out: Path
    """The folder for the runs, the metrics and the report."""
    models: str | None = None
    """Only these benchmarks, with commas between."""
    corrected: bool = False
    """Learn and score LE and H as corrected for the energy balance."""
    wind: float | None = None
    """Score only steps with more wind than this, in m/s."""
    names: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """A land model's own variable, as LE=NAME. May be repeated."""
    config: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """A YAML file or key=value setting, such as folds=null or train.lstm.model.width=128. May be repeated."""

    def sources(self) -> list[Any]:
        given = {key: value for key in ("models", "corrected", "wind") if (value := getattr(self, key))}
        return [*self.config, *(f"names.{name}" for name in self.names), given]


@app.command(sort_key=8)
def benchmark(*outputs: Path, options: BenchmarkOptions) -> None:
    """Set land models against empirical and physical benchmarks, as PLUMBER2 does.

    Parameters
    ----------
    outputs
        Land-model NetCDF: a folder for each model, or files. Without any, the benchmarks are ranked alone.
    """
    _show(fluxnets.benchmark(options.towers, options.out, outputs, *options.sources()))


@app.command(sort_key=8)
def gapfill(*settings: str, towers: Path, out: Path) -> None:
    """Fill the gaps in NEE, LE and H, sum them by year, and score the filling on artificial gaps.

    Parameters
    ----------
    settings
        YAML files, then key=value overrides, such as method=mds.
    towers
        The tower store.
    out
        The folder for filled.zarr, the tables and the report.
    """
    _show(fluxnets.gapfill(towers, out, *settings))


@app.command(sort_key=8)
def explain(
    run: Path,
    /,
    *,
    out: Path,
    towers: list[Path] | None = None,
    trajectories: int | None = None,
    seed: int = 0,
    forcing: Path | None = None,
    region: Region = None,
    period: Period = None,
    resolution: float | None = None,
    workers: int | None = None,
) -> None:
    """Rank a run's drivers by Morris sensitivity and permutation importance, and attribute its trends to them.

    Parameters
    ----------
    run
        A finished run folder.
    out
        The folder for the tables and the report.
    towers
        The run's tower store, if it has moved. Repeat it for each of several.
    trajectories
        For each group of sites. By default 2000, or 64 for a model with memory.
    seed
        Seeds the trajectories and the permutations.
    forcing
        A forcing store of five years or more, to upscale once with each driver held at its first year.
    resolution
        Degrees: a coarser grid for those products.
    workers
        Processes. By default one per core.
    """
    grid = {"forcing": forcing, "region": region, "period": period, "resolution": resolution}
    table = fluxnets.explain(run, out, towers=towers, trajectories=trajectories, seed=seed, workers=workers, **grid)
    _show(table[table["group"] == "all"])


submit = app.command(App(name="submit", help="Run train, upscale or benchmark as Slurm job arrays.", sort_key=9))


@submit.command(name="train")
def submit_train(*settings: str, slurm: SlurmOptions = _DEFAULT_SLURM) -> None:
    """Submit a run's unfinished tasks: search, folds and scoring, each waiting for the one before.

    Parameters
    ----------
    settings
        As for train: YAML files, then key=value overrides.
    """
    lines = fluxnets.submit_train(*settings, **asdict(slurm))
    if slurm.dry_run:
        print(*lines, sep="\n")


@submit.command(name="upscale")
def submit_upscale(
    runs: list[Path], /, *, options: UpscaleOptions, shards: int | None = None, slurm: SlurmOptions = _DEFAULT_SLURM
) -> None:
    """Submit a product's unfinished tiles as one array of shards.

    Parameters
    ----------
    runs
        Finished run folders. Several share one pass over the forcing.
    shards
        The size of the array. By default a shard has about ten tiles.
    """
    lines = fluxnets.submit_upscale(runs, shards=shards, **asdict(options), **asdict(slurm))
    if slurm.dry_run:
        print(*lines, sep="\n")


@submit.command(name="benchmark")
def submit_benchmark(*outputs: Path, options: BenchmarkOptions, slurm: SlurmOptions = _DEFAULT_SLURM) -> None:
    """Submit each benchmark's unfinished tasks, and a job that scores and reports after them.

    Parameters
    ----------
    outputs
        Land-model NetCDF: a folder for each model, or files.
    """
    lines = fluxnets.submit_benchmark(options.towers, options.out, outputs, *options.sources(), **asdict(slurm))
    if slurm.dry_run:
        print(*lines, sep="\n")


@app.command(sort_key=10)
def status(path: Path, /) -> None:
    """Show which tasks are done, running or failed, and why.

    Parameters
    ----------
    path
        A run folder or a product.
    """
    print(fluxnets.status(path))


def main(arguments: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fluxnets").setLevel(logging.INFO)
    tasks.keep_freed_memory()
    try:
        imports.check_working_folder()
        app(arguments)
    except BrokenPipeError:  # the output went to a reader that had seen enough, such as `head`
        sys.stdout = None
        sys.exit(141)  # as for SIGPIPE
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")


def _show(table: "pandas.DataFrame") -> None:
    """Print a table with its text aligned left, and never cut short."""
    rows = [list(table.columns), *table.map(_text).to_numpy()]
    # A long remark runs on, rather than widening its column for every row.
    widths = [max(len(text) for text in column if len(text) <= _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip())


def _text(value: Any) -> str:
    """Three decimals, or three figures where those would say too little, as of a region's carbon in PgC."""
    return format(value, ".3g" if 1e-9 < abs(value) < 0.1 else ".3f") if isinstance(value, float) else str(value)
