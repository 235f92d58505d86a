"""Which towers a run has learnt from, so that scores there are not taken for a test."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

SAME_TOWER_KM = 1.0  # networks name one tower differently, and round its position
_KM_A_DEGREE = 111.2


def learnt_marks(sites: pd.DataFrame, training_sites: Sequence[Sequence] | None) -> pd.Series:
    """For each site "yes" if a training site has its name or place, else "no"; "unknown" without `training_sites`.

    `sites` has `lat` and `lon` in degrees and is indexed by name. Each training site is `[name, lat, lon]`.
    """
    if not training_sites:
        return pd.Series("unknown", sites.index)
    names = {str(name).lower() for name, _, _ in training_sites}
    lat, lon = np.array([position for _, *position in training_sites], float).T
    marks = []
    for name, site in sites.iterrows():
        north = lat - site["lat"]
        east = ((lon - site["lon"] + 180) % 360 - 180) * np.cos(np.radians(site["lat"]))
        is_near = (_KM_A_DEGREE * np.hypot(north, east) <= SAME_TOWER_KM).any()
        marks.append("yes" if is_near or str(name).lower() in names else "no")
    return pd.Series(marks, sites.index)
