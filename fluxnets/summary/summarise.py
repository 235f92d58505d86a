"""`fluxnets summarise`: totals, a report and NetCDF files for products and references."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import pandas as pd

from fluxnets import storage
from fluxnets.errors import UserError
from fluxnets.reports.page import Block, Section, write_page
from fluxnets.storage import Paths, as_paths
from fluxnets.summary import accounts, atlas, totals
from fluxnets.summary.digest import Digest, digest
from fluxnets.summary.export import export
from fluxnets.summary.inputs import open_sources
from fluxnets.summary.land import CommonLand, footprints_of, stated_share
from fluxnets.summary.references import read_land_fraction
from fluxnets.summary.sources import ProductSource

log = logging.getLogger(__name__)
# Each takes the digests of one target, and yields blocks. One that yields none is left out.
_SECTIONS: dict[str, Callable[[Sequence[Digest]], Iterable[Block]]] = {
    "inputs": accounts.inputs,
    "annual totals": accounts.annual,
    "months": accounts.monthly,
    "mean": atlas.means,
    "differences": atlas.differences,
    "zonal means": atlas.zonal_means,
    "correlation of anomalies": atlas.anomalies,
    "ensemble spread": atlas.spreads,
    "correlation of members": accounts.members,
    "how far to trust it": lambda digests: chain(accounts.doubts(digests), atlas.layers(digests)),
}


def summarise(
    products: Paths,
    out: str | Path,
    references: Paths = (),
    land_fraction: str | Path | None = None,
    *,
    netcdf: bool = True,
) -> pd.DataFrame:
    """Total, map and compare `products` and `references`, and return each one's mean annual total.

    Either may be a product, a folder of products, or monthly NetCDF or Zarr from elsewhere, as a file or a folder.
    `land_fraction` is a file with the share of each cell that is land; a coarse grid from elsewhere needs it for a
    total, unless it has its own or a product covers it. `out` gets `report.html` and its `report_files/`, `totals.csv`
    and `monthly_totals.csv` by member, and with `netcdf` each product as `netcdf/<name>/<name>.nc`.
    """
    sources = open_sources(as_paths(products), as_paths(references))
    given = read_land_fraction(storage.as_path(land_fraction)) if land_fraction else None
    folder = storage.as_path(out)
    storage.check_output_folder(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror}. Choose another with --out.") from error

    digests = {}
    for target, own in sources.items():
        footprints = footprints_of(own, given)
        land = CommonLand.of(footprints)
        digests[target] = [digest(footprint, land, list(atlas.LAYERS)) for footprint in footprints]
        del footprints, land  # at 0.05°, 100 MB for each source
    for caution in dict.fromkeys(text for own in digests.values() for text in accounts.cautions(own)):
        log.warning("%s", caution)
    annual = [pd.concat(map(totals.annual_totals, own), ignore_index=True) for own in digests.values()]
    monthly = [totals.monthly_totals(one) for own in digests.values() for one in own]
    with storage.lock(folder / "totals.csv"):
        storage.write_table(folder / "totals.csv", pd.concat(annual))
        storage.write_table(folder / "monthly_totals.csv", pd.concat(monthly))
        write_page(folder / "report.html", "Upscaled fluxes", _sections(digests))
        exported = {one.name: one for own in sources.values() for one in own if netcdf and one.role == "product"}
        for name, source in exported.items():
            if isinstance(source, ProductSource) and (share := stated_share(source, given)) is not None:
                export(source.product, name, share, folder / "netcdf" / name / f"{name}.nc")
    log.info("The report is %s", folder / "report.html")
    return pd.concat(map(totals.overview, annual), ignore_index=True)


def _sections(digests: Mapping[str, Sequence[Digest]]) -> Iterator[Section]:
    for target, own in digests.items():
        for title, blocks in _SECTIONS.items():
            yield Section(f"{target}: {title}", blocks(own), any(one.source.simulated for one in own))
