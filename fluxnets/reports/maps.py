"""Maps of gridded fields."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from fluxnets.reports.drawing import WIDTH, new_figure, short

Scale = Literal["amount", "difference", "spread", "correlation"]
_COLOURS = {"amount": "YlGnBu", "difference": "BrBG", "spread": "YlOrRd", "correlation": "RdYlBu"}


class Map(NamedTuple):
    """`values` and their `weights` are `(lat, lon)`, between the ascending edges `lat` and `lon`."""

    title: str
    lat: np.ndarray
    lon: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of_centres(cls, title: str, lat: np.ndarray, lon: np.ndarray, values: np.ndarray, weights: np.ndarray) -> "Map":
        """On a regular grid of square cells."""
        half = next((axis[1] - axis[0] for axis in (lat, lon) if len(axis) > 1), 0.05) / 2
        return cls(title, np.append(lat - half, lat[-1] + half), np.append(lon - half, lon[-1] + half), values, weights)

    def known(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that exist, and their weights."""
        chosen = np.isfinite(self.values) & (self.weights > 0)
        return self.values[chosen], self.weights[chosen].astype(np.float64)

    def quantile(self, share: float) -> float:
        values, weights = self.known()
        return float(np.quantile(values, share, weights=weights, method="inverted_cdf")) if len(values) else np.nan

    def mean(self) -> float:
        values, weights = self.known()
        return float(np.average(values, weights=weights)) if len(values) else np.nan


def map_figure(maps: Sequence[Map], label: str, scale: Scale = "amount") -> Figure:
    """Maps on one colour scale, each with the histogram of its weighted values beside it."""
    maps = [one for one in maps if np.isfinite(one.values).any()] or maps
    (*_, west, east), shape = (extent := _extent(maps)), _shape(*extent)
    columns = min(len(maps), 2 if shape < 0.7 or len(maps) == 4 else 3)
    rows = -(-len(maps) // columns)
    width = WIDTH if columns > 1 or shape < 0.5 else 0.6 * WIDTH
    figure = new_figure(rows * (0.72 * width / columns * shape + 0.65) + 0.6, width)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for spare in axes[len(maps) :]:
        spare.remove()
    norm, colours = _norm(maps, scale), matplotlib.colormaps[_COLOURS[scale]]
    for axis, one in zip(axes, maps, strict=False):
        # A global grid may be numbered from another meridian than the first map's.
        for turn in (turn for turn in (-360, 0, 360) if one.lon[0] + turn < east and one.lon[-1] + turn > west):
            mesh = axis.pcolormesh(one.lon + turn, one.lat, one.values, norm=norm, cmap=colours)
        title = f"{short(one.title, 130 // columns)}\nmean {one.mean():.3g}, median {one.quantile(0.5):.3g}"
        axis.set_title(title)
        place_axis(axis, maps)
        _histogram(axis.inset_axes((1.015, 0, 0.11, 1)), one, norm, colours)
    extend = "neither" if scale == "correlation" else "max" if scale == "spread" else "both"
    shrink = 0.45 * WIDTH / width
    figure.colorbar(mesh, ax=axes[: len(maps)], label=label, location="bottom", shrink=shrink, aspect=40, extend=extend)
    return figure


def place_axis(axis: Axes, maps: Sequence[Map]) -> None:
    """Give an axis the extent and shape of the maps, and degrees for its ticks."""
    south, north, west, east = extent = _extent(maps)
    axis.set(xlim=(west, east), ylim=(south, north), facecolor="0.82", box_aspect=_shape(*extent))
    axis.locator_params(nbins=4)
    axis.xaxis.set_major_formatter(FuncFormatter(lambda lon, _: _degrees((lon + 180) % 360 - 180, "WE")))
    axis.yaxis.set_major_formatter(FuncFormatter(lambda lat, _: _degrees(lat, "SN")))


def _shape(south: float, north: float, west: float, east: float) -> float:
    stretch = 1 / max(np.cos(np.radians((south + north) / 2)), 0.2) if east - west < 180 else 1
    return float(np.clip((north - south) * stretch / (east - west), 0.25, 1.4))


def _extent(maps: Sequence[Map]) -> tuple[float, float, float, float]:
    """The box around the values of the map with the smallest cells."""
    finest = min(maps, key=lambda one: np.median(np.diff(one.lon)))
    known = np.isfinite(finest.values) | ~np.isfinite(finest.values).any()
    rows, columns = (np.flatnonzero(known.any(axis=axis)) for axis in (1, 0))
    return finest.lat[rows[0]], finest.lat[rows[-1] + 1], finest.lon[columns[0]], finest.lon[columns[-1] + 1]


def _norm(maps: Sequence[Map], scale: Scale) -> Normalize:
    if scale == "correlation":
        return Normalize(-1, 1)
    low, high = min(one.quantile(0.01) for one in maps), max(one.quantile(0.99) for one in maps)
    low, high = np.nan_to_num([low, high])
    if scale == "difference":
        reach = max(abs(low), abs(high)) or 1
        return Normalize(-reach, reach)
    low = 0 if scale == "spread" else low
    return Normalize(low, high if high > low else low + 1)


def _histogram(axis: Axes, one: Map, norm: Normalize, colours: matplotlib.colors.Colormap) -> None:
    values, weights = one.known()
    areas, edges = np.histogram(np.asarray(norm(values)).clip(0, 1), 24, (0, 1), weights=weights)
    middles = (edges[1:] + edges[:-1]) / 2
    axis.barh(middles, areas, 1 / 24, color=colours(middles), edgecolor="0.5", linewidth=0.3)
    axis.axhline(float(np.clip(norm(one.quantile(0.5)), 0, 1)), color="black", linestyle="--", linewidth=0.9)
    axis.set(ylim=(0, 1))
    axis.set_axis_off()


def _degrees(value: float, letters: str) -> str:
    value = round(value, 6)
    return f"{abs(value):g}°{letters[int(value > 0)] if abs(value) not in (0, 180) else ''}"
