"""The feature group `memory`: moving averages of the drivers and water deficits, carried from block to block."""

import numba
import numpy as np

from fluxnets.features.spec import DEFICITS, FeatureSpec, averaged, deficit_drivers
from fluxnets.timeaxis import HOURS
from fluxnets.variables import ET_PER_LE

State = tuple[np.ndarray, np.ndarray, np.ndarray]


def remember(spec: FeatureSpec, x: np.ndarray, state: State | None = None) -> State:
    """Fill in the memory columns of `x` `(time, place, feature)`, which has no gaps, and return the next state."""
    column, hours = spec.names.index, HOURS[spec.step]
    means = [(column(found[0]), column(name), found[1]) for name in spec.names if (found := averaged(name))]
    stores = [(column(name), size) for name, size in DEFICITS.items() if name in spec.names]
    sizes = np.array([size for _, size in stores], np.float64)
    places = x.shape[1]
    fresh = (np.zeros((places, len(means))), np.zeros(len(means)), np.tile(sizes / 2, (places, 1)))
    mean, weight, deficit = (part.copy() for part in state) if state else fresh
    if means:
        sources, columns, half_lives = (np.array(part) for part in zip(*means, strict=True))
        _average(x, sources, columns, 1 - 0.5 ** (hours / half_lives), mean, weight)
    if stores:
        drivers = np.array([column(name) for name in deficit_drivers(spec.names)])
        _drain(x, drivers, np.array([number for number, _ in stores]), sizes, float(hours), deficit)
    return mean, weight, deficit


@numba.njit(cache=True, nogil=True)
def _average(
    x: np.ndarray, sources: np.ndarray, columns: np.ndarray, rates: np.ndarray, mean: np.ndarray, weight: np.ndarray
) -> None:
    """Each is the weighted mean of the steps seen so far, so no made-up starting value lingers in it."""
    for t in range(len(x)):
        weight += rates * (1 - weight)
        shares = rates / weight
        for i in range(x.shape[1]):
            row, own = x[t, i], mean[i]
            for k in range(len(rates)):
                own[k] += shares[k] * (row[sources[k]] - own[k])
                row[columns[k]] = own[k]


@numba.njit(cache=True, nogil=True)
def _drain(
    x: np.ndarray, drivers: np.ndarray, columns: np.ndarray, sizes: np.ndarray, hours: float, deficit: np.ndarray
) -> None:
    """The mm missing from a bucket that rain fills, and that evaporates at Makkink's rate times its fullness."""
    for t in range(len(x)):
        for i in range(x.shape[1]):
            celsius, light, rain = x[t, i, drivers[0]], x[t, i, drivers[1]], x[t, i, drivers[2]]
            share = min(max(0.4 + 0.0145 * celsius, 0.05), 0.95)  # Δ / (Δ + γ), nearly linear in temperature
            demand = 0.65 * share * max(light, 0) * ET_PER_LE * hours
            for k in range(len(sizes)):
                lost = (sizes[k] - deficit[i, k]) * min(demand / sizes[k], 1)
                deficit[i, k] = max(deficit[i, k] + lost - max(rain, 0) * hours, 0)
                x[t, i, columns[k]] = deficit[i, k]
