"""Features that describe a place's climate, such as `TA_normal` and `TA_range`, from its mean annual cycle."""

import numpy as np

from fluxnets.features.spec import FeatureSpec, normal


def of_months(spec: FeatureSpec, months: np.ndarray) -> dict[int, np.ndarray]:
    """The values `(place,)` of each such column, from the features' means `(month, place, feature)`, NaN if unseen."""
    seen, values = np.ma.masked_invalid(months), {}
    for column, name in enumerate(spec.names):
        if found := normal(name):
            cycle = seen[..., spec.names.index(found[0])]
            summary = cycle.mean(axis=0) if found[1] == "normal" else cycle.max(axis=0) - cycle.min(axis=0)
            values[column] = summary.filled(0).astype(np.float32)
    return values
