"""A map of IGBP classes as the `landcover` group, whose grid becomes that of the product."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fluxnets.errors import UserError
from fluxnets.grids.fields import Piece
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import Blocks, Group, cut_to
from fluxnets.variables import IGBP, UNCLASSIFIED

NAMES = ("igbp", "majority_land_cover_type_1", "lc_type1", "land_cover", "landcover")
_OTHER_WATER = 17  # in MCD12Q1 and in some repackaged maps


def landcover_group(pieces: Sequence[Piece], met: Grid) -> Group:
    """The cells of the one land-cover map in `pieces` whose centres lie inside the meteorology's grid."""
    piece = pieces[0]
    if len(pieces) > 1:
        raise UserError(f"There are several land-cover maps: {piece} and {pieces[1]}. Give only one.")
    if piece.times is not None and len(piece.times) > 1:
        raise UserError(f"{piece} holds {len(piece.times)} land-cover maps in time. Select one year.")
    attrs = {
        "long_name": "IGBP land-cover class",
        "flag_values": list(range(len(IGBP))),
        "flag_meanings": " ".join(IGBP),
        "source": piece.name,
    }
    grid = cut_to(Grid.of(piece.lat, piece.lon), met, Grid.inside, str(piece))
    return Group("landcover", grid, {"igbp": attrs}, partial(_read, piece), (1, 600, 600), depth=4, dtype="uint8")


def _read(piece: Piece, first: int, stop: int, grid: Grid) -> Blocks:
    codes = np.nan_to_num(piece.read(np.arange(first, stop), grid), nan=UNCLASSIFIED)
    known = np.isin(codes, [*range(len(IGBP)), _OTHER_WATER, UNCLASSIFIED])
    if not known.all():
        raise UserError(
            f"{piece} holds {codes[~known][0]:g}, which is not an IGBP class. "
            "Give MODIS land cover type 1 (0 to 17), regridded by majority or nearest neighbour if at all."
        )
    yield "igbp", np.where(codes == _OTHER_WATER, IGBP.index("WAT"), codes).astype(np.uint8)
