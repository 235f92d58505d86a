"""Vegetation and water indices from a site's surface reflectances."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fluxnets import physics
from fluxnets.towers.record import Series
from fluxnets.variables import Flag

BANDS = ("RED", "NIR", "BLUE", "GREEN", "SWIR1", "SWIR2", "SWIR3")  # MODIS bands 1 to 7
_INDICES: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...], str]] = {
    "EVI": (physics.evi, ("RED", "NIR", "BLUE"), "2.5 (NIR - RED) / (NIR + 6 RED - 7.5 BLUE + 1)"),
    "NDVI": (physics.normalised_difference, ("NIR", "RED"), "(NIR - RED) / (NIR + RED)"),
    "NDWI": (physics.normalised_difference, ("NIR", "SWIR3"), "(NIR - SWIR3) / (NIR + SWIR3); MODIS band 7"),
    "LSWI": (physics.normalised_difference, ("NIR", "SWIR2"), "(NIR - SWIR2) / (NIR + SWIR2); MODIS band 6"),
}


def add_indices(series: dict[str, Series]) -> dict[str, Series]:
    """`series` with each index that it lacks and has the bands for. An index takes its worst band's flag."""
    added = {}
    for name, (compute, bands, formula) in _INDICES.items():
        if name in series or not set(bands) <= set(series) or len({series[band].step for band in bands}) > 1:
            continue
        parts = [series[band].between(series["NIR"].first, series["NIR"].stop) for band in bands]
        values = compute(*(part.values for part in parts)).astype(np.float32)
        if not (missing := np.isnan(values)).all():
            added[name] = replace(
                series["NIR"],
                values=values,
                flags=np.where(missing, Flag.MISSING, np.max([part.flags for part in parts], axis=0)).astype(np.uint8),
                good=np.where(missing, 0, np.min([part.good for part in parts], axis=0)).astype(np.float32),
                source=", ".join(part.source for part in parts),
                conversion=formula,
            )
    return series | added
