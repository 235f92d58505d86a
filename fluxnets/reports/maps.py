"""Maps of gridded fields."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.figure import Figure


def draw_maps(fields: Mapping[str, xr.DataArray], label: str, title: str, path: Path) -> None:
    """Save `(lat, lon)` fields side by side, on one colour scale."""
    values = np.concatenate([field.values.ravel() for field in fields.values()])
    low, high = np.nanpercentile(values, [0.5, 99.5])
    figure = Figure(figsize=(4.6 * len(fields) + 1, 4.2), layout="compressed")
    axes = figure.subplots(1, len(fields), squeeze=False, sharey=True)[0]
    for axis, (name, field) in zip(axes, fields.items(), strict=True):
        mesh = axis.pcolormesh(field["lon"], field["lat"], field, vmin=low, vmax=high, cmap="YlGnBu")
        aspect = 1 / np.cos(np.radians(float(field["lat"].mean())))
        axis.set(title=name, xlabel="Longitude (°E)", aspect=aspect, facecolor="0.8")
        axis.locator_params(nbins=5)
    axes[0].set_ylabel("Latitude (°N)")
    figure.colorbar(mesh, ax=axes, label=label, extend="both")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
