"""The README's figure."""

import io
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image

_JOINED = 3  # cells along each side of a pixel


def draw_map(annual: xr.DataArray, path: Path) -> None:
    """`annual` is ET `(lat, lon)` in mm."""
    shown = annual.coarsen(lat=_JOINED, lon=_JOINED, boundary="trim").mean()
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    axis = figure.subplots()
    mesh = axis.pcolorfast(
        (float(annual["lon"][0]), float(annual["lon"][-1])),
        (float(annual["lat"][0]), float(annual["lat"][-1])),
        np.ma.masked_invalid(shown.values),
        cmap="YlGnBu",
        vmin=0,
        vmax=1400,
    )
    axis.set(aspect="equal", xticks=[], yticks=[], facecolor="0.9")
    axis.set_title("Evapotranspiration at 0.05°: a climatology, from real monthly weather with generated days")
    figure.colorbar(mesh, label="mm a year", location="bottom", shrink=0.4, aspect=40, pad=0.02, extend="max")
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=170)
    Image.open(drawn).convert("RGB").quantize(96, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
