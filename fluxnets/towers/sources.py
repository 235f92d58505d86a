"""Finding the files, telling what each is, and which sites it is about."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from fluxnets.errors import UserError
from fluxnets.towers import columns, fluxnet, tables
from fluxnets.towers.record import Reading
from fluxnets.towers.sites import SiteTables
from fluxnets.variables import describe

_CONVERT = "Convert it to a CSV or Parquet table with FLUXNET's column names and units."
# Files that are not read: a pattern for the name, columns that give the format away, the verdict, and why.
_NOT_READ = (
    (r"\.(zip|gz|tar|7z)$", (), "refused", "is an archive. Unpack it."),
    (r"\.xlsx?$", (), "refused", "is a workbook. Save it as CSV."),
    (r"\.(nc4?|cdf)$", (), "refused", f"is NetCDF. {_CONVERT}"),
    (r"_BASE_H[HR]_", (), "refused", f"is an AmeriFlux BASE file. {_CONVERT}"),
    (r"eddypro_", ("FILENAME_HF",), "refused", f"is EddyPro output. {_CONVERT}"),
    (r"_AUX(METEO|NEE)_|VARINFO", (), "skipped", "describes the processing, and holds no time series."),
    (r"_(WW|YY)_\d{4}", (), "skipped", "holds weeks or years. The finer files of its download are read instead."),
    (r"_BIF_", ("DATAVALUE",), "skipped", "holds BADM metadata. Give a site table with one row per site."),
)
_SITE_CODE = re.compile(r"(?<![A-Za-z0-9-])[A-Z]{2}-[A-Za-z0-9]{3}(?![A-Za-z0-9])")


@dataclass(frozen=True)
class File:
    path: Path

    @cached_property
    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Source:
    """One file's part in one site. Every format ends here, as a function that yields a `Reading`."""

    file: File
    read: Callable[[], Reading]
    has_flux: bool


@dataclass
class Survey:
    """What the inputs hold."""

    site_tables: SiteTables = field(default_factory=SiteTables)
    sources: dict[str, list[Source]] = field(default_factory=lambda: defaultdict(list))
    #: The files that are not read, each with its status and the reason.
    passed_over: list[tuple[Path, str, str]] = field(default_factory=list)


def survey(paths: Sequence[Path]) -> Survey:
    """Sort the files, and those under the folders, into site tables, each site's sources, and the rest."""
    found, dated = Survey(), []
    for path in _files(paths):
        try:
            table = _open(path, found, named=path in paths)
            if table and columns.first_of(columns.STAMPS, table.headings):
                dated.append(table)
            elif table:
                found.site_tables.add(table, _site_table_column(table))
        except UserError as error:
            found.passed_over.append((path, "refused", str(error)))
    names = dict(found.site_tables.names)
    for table in dated:
        file = File(table.path)
        has_flux = any(describe(name).kind == "flux" for name in columns.choose(table.headings))
        try:
            for site, read in _readers(table, found.site_tables.names).items():
                found.sources[names.setdefault(site.upper(), site)].append(Source(file, read, has_flux))
        except UserError as error:
            found.passed_over.append((table.path, "refused", str(error)))
    return found


def _files(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        for file in sorted(_walk(path)) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _walk(folder: Path) -> Iterator[Path]:
    """Every file under a folder, but for hidden ones and the insides of Zarr stores."""
    for parent, folders, files in os.walk(folder):
        if {".zgroup", "zarr.json"}.isdisjoint(files):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            yield from (Path(parent, name) for name in files if not name.startswith((".", "~$")))
        else:
            folders.clear()


def _open(path: Path, found: Survey, *, named: bool) -> tables.Table | None:
    """The file's table; None, with an entry in `found.passed_over`, if it is not to be read."""
    is_table = path.suffix.lower() in tables.PARQUET + tables.TEXT
    verdict = next((row[2:] for row in _NOT_READ if re.search(row[0], path.name, re.IGNORECASE)), None)
    table = tables.open_table(path) if is_table and not verdict else None
    if table:
        verdict = next((row[2:] for row in _NOT_READ if columns.first_of(row[1], table.headings)), None)
    elif not verdict and is_table:
        reason = (
            "has no header with TIMESTAMP_START, TIMESTAMP, DATE or SITE_ID. Name those columns, and save it as UTF-8."
        )
        verdict = "refused" if named or path.suffix.lower() != ".txt" else "skipped", reason
    elif not verdict:
        verdict = "refused" if named else "skipped", "is not a CSV or Parquet table."
    if verdict:
        found.passed_over.append((path, verdict[0], f"{path.name} {verdict[1]}"))
    return None if verdict else table


def _site_table_column(table: tables.Table) -> str:
    if any(describe(key).kind == "flux" or key.endswith("_F") for key in table.headings):
        raise UserError(f"{table.path.name} has tower data but no time column. Name that TIMESTAMP_START or DATE.")
    return next(key for key in columns.SITE if key in table.headings)


def _readers(table: tables.Table, known: dict[str, str]) -> dict[str, Callable[[], Reading]]:
    if column := columns.first_of(columns.SITE, table.headings):
        sites = set(table.read([column]).text(column).unique()) - {""}
        if len(sites) != 1:
            return fluxnet.split(table, column)
        return {sites.pop(): partial(fluxnet.read, table)}
    return {_site_in_name(table.path, known): partial(fluxnet.read, table)}


def _site_in_name(path: Path, known: dict[str, str]) -> str:
    """The longest listed site that the file's name holds as a word; else a FLUXNET site code; else the whole name."""
    stem = path.stem.upper()
    held = [site for site in known if site in stem and re.search(rf"(?<![^\W_]){re.escape(site)}(?![^\W_])", stem)]
    if held:
        return known[max(held, key=len)]
    code = _SITE_CODE.search(path.stem)
    return code[0] if code else path.stem
