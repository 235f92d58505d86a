"""Sorting the variables found in files into the groups of a forcing store."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from fluxnets.errors import UserError, listing
from fluxnets.grids import coarsening, covariates, era5, landcover
from fluxnets.grids.fields import Piece
from fluxnets.grids.groups import Group
from fluxnets.variables import VARIABLES

log = logging.getLogger(__name__)
_Named = dict[str, list[Piece]]
_METEOROLOGY = ("TA", "VPD", "RH", "PA", "WS", "SW_IN", "LW_IN", "P")


def plan_groups(pieces: Sequence[Piece], step: str) -> list[Group]:
    """Meteorology at `step`, then land cover and covariates, checked to fit together."""
    reanalysis, maps, others = _sort(pieces)
    if reanalysis:
        met = era5.met_group(reanalysis)
    elif plain := {name: others.pop(name) for name in _METEOROLOGY if name in others}:
        met = covariates.met_group(plain)
    else:
        files = listing(dict.fromkeys(piece.path for piece in pieces), 3) or "the files given"
        found = listing(dict.fromkeys(piece.name for piece in pieces)) or "no gridded variable"
        raise UserError(f"There is no meteorology in {files} (found: {found}). Add ERA5's t2m, d2m, ssrd or tp.")
    if met.step not in (step, "1h"):
        given = next(iter(plain.values()))[0]
        raise UserError(f"{given} has steps of {met.step}, not {step}. Give meteorology that is hourly or at the step.")

    groups = [met if met.step == step else coarsening.coarsen(met, step)]
    if maps:
        groups.append(landcover.landcover_group(maps, met.grid))
    region = groups[-1].grid
    for name, named in sorted(others.items()):
        if name in met.arrays:
            raise UserError(f"{name} comes both from ERA5 and from {named[0]}. Leave one of them out.")
        groups.append(covariates.covariate_group(name, named, groups[0], region))
    return groups


def _sort(pieces: Sequence[Piece]) -> tuple[_Named, list[Piece], _Named]:
    """ERA5's variables by their ERA5 name, land-cover maps, and other variables by their name in the store."""
    reanalysis: _Named = defaultdict(list)
    maps, rest = [], []
    for piece in pieces:
        if (name := era5.ALIASES.get(piece.name, piece.name)) in era5.NAMES:
            reanalysis[name].append(piece)
        elif piece.name.lower() in landcover.NAMES:
            maps.append(piece)
        else:
            rest.append(piece)

    # The other layers of a download follow its conventions and not the store's, so they do not pass as covariates.
    downloads = {piece.path for named in (maps, *reanalysis.values()) for piece in named}
    others: _Named = defaultdict(list)
    unused = []
    for piece in rest:
        if piece.name not in VARIABLES and (piece.from_grib or piece.path in downloads or piece.name == "met"):
            unused.append(piece.name)
        else:
            others[piece.name.upper() if piece.name.upper() in VARIABLES else piece.name].append(piece)
    if unused:
        log.info("Not used: %s", listing(dict.fromkeys(unused), 20))
    return reanalysis, maps, others
