"""Sorting the variables found in files into the groups of a forcing store."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from fluxnets import reanalysis
from fluxnets.errors import UserError, listing
from fluxnets.grids import coarsening, covariates, era5, landcover, modis
from fluxnets.grids.extent import Extent
from fluxnets.grids.groups import Group
from fluxnets.grids.pieces import Piece
from fluxnets.variables import VARIABLES

log = logging.getLogger(__name__)
_Named = dict[str, list[Piece]]
_METEOROLOGY = ("TA", "VPD", "RH", "PA", "WS", "SW_IN", "LW_IN", "P")


def plan_groups(pieces: Sequence[Piece], step: str, extent: Extent) -> list[Group]:
    """Meteorology at `step`, then land cover and covariates, checked to fit together."""
    granules = modis.newest([piece for piece in pieces if piece.product])
    fields, maps, daily, others = _sort([*granules, *(piece for piece in pieces if not piece.product)])
    if fields:
        met = era5.met_group(fields, extent)
    elif plain := {name: others.pop(name) for name in _METEOROLOGY if name in others}:
        met = covariates.met_group(plain, extent)
    else:
        files = listing(dict.fromkeys(piece.file for piece in pieces), 3) or "the files given"
        found = listing(dict.fromkeys(piece.name for piece in pieces)) or "no gridded variable"
        raise UserError(f"There is no meteorology in {files} (found: {found}). Add ERA5's t2m, d2m, ssrd or tp.")
    if met.step not in (step, "1h"):
        given = next(iter(plain.values()))[0]
        raise UserError(f"{given} has steps of {met.step}, not {step}. Give meteorology that is hourly or at the step.")

    groups = [met if met.step == step else coarsening.coarsen(met, step)]
    if maps:
        groups.append(landcover.landcover_group(maps, met.grid, extent))
    region = groups[-1].grid
    if fractions := others.pop("land_fraction", None):
        groups.append(landcover.fraction_group(fractions, region))
    groups += modis.modis_groups(daily, groups[0], region)
    origins: dict[str, str] = {}
    given_by = [(name, "ERA5" if group is groups[0] else group.name) for group in groups for name in group.arrays]
    for name, origin in (*given_by, *((name, str(named[0])) for name, named in others.items())):
        if origins.setdefault(name, origin) != origin:
            raise UserError(f"{name} comes both from {origins[name]} and from {origin}. Leave one of them out.")
    return groups + [covariates.covariate_group(name, others[name], groups[0], region) for name in sorted(others)]


def _sort(pieces: Sequence[Piece]) -> tuple[_Named, list[Piece], list[Piece], _Named]:
    """ERA5's variables by their ERA5 name, land-cover maps, daily MODIS layers, and the rest by their stored name."""
    fields: _Named = defaultdict(list)
    maps, daily, rest = [], [], []
    for piece in pieces:
        if (name := reanalysis.ALIASES.get(piece.name, piece.name)) in reanalysis.NAMES:
            fields[name].append(piece)
        elif piece.name.lower() in landcover.NAMES:
            maps.append(piece)
        elif piece.product:
            daily.append(piece)
        else:
            rest.append(piece)

    # The other layers of a download follow its conventions and not the store's, so they do not pass as covariates.
    downloads = {piece.file for named in (maps, *fields.values()) for piece in named}
    others: _Named = defaultdict(list)
    unused = []
    for piece in rest:
        if piece.name.lower() in landcover.FRACTION_NAMES:
            others["land_fraction"].append(piece)
        elif piece.name not in VARIABLES and (piece.from_grib or piece.file in downloads or piece.name == "met"):
            unused.append(piece.name)
        else:
            others[piece.name.upper() if piece.name.upper() in VARIABLES else piece.name].append(piece)
    if unused:
        log.info("Not used: %s", listing(dict.fromkeys(unused), 20))
    return fields, maps, daily, others
