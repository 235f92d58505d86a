import numpy as np
from scipy.interpolate import RegularGridInterpolator

from fluxnets.grids.interpolation import Bilinear


def interpolate(field, source_lat, source_lon, lat, lon):
    to_cells = Bilinear(*(np.asarray(axis, float) for axis in (source_lat, source_lon, lat, lon)))
    return to_cells(np.asarray(field)[None][:, to_cells.rows][:, :, to_cells.columns])[0]


def test_it_matches_scipy():
    rng = np.random.default_rng(0)
    axes, field = (np.linspace(40, 42, 9), np.linspace(-3, 1, 17)), rng.random((9, 17))
    lat, lon = rng.uniform(40, 42, 200), rng.uniform(-3, 1, 200)
    expected = RegularGridInterpolator(axes, field)(np.column_stack([lat, lon]))
    np.testing.assert_allclose(interpolate(field, *axes, lat, lon), expected, atol=1e-3)


def test_a_global_source_is_joined_at_the_date_line():
    field = np.tile([10.0, 0, 0, 20], (2, 1))
    values = interpolate(field, [0, 1], [-180, -90, 0, 90], [0.5, 0.5, 0.5], [157.5, -157.5, 202.5])
    np.testing.assert_allclose(values, [12.5, 7.5, 7.5])


def test_sea_nodes_are_left_out_and_cells_outside_are_missing():
    field = [[1, np.nan, np.nan], [3, np.nan, np.nan]]
    values = interpolate(field, [0, 1], [0, 1, 2], [0.5, 0.5, 1.4, 1.6], [0.9, 1.5, 0, 0])
    np.testing.assert_allclose(values, [2, np.nan, 3, np.nan], rtol=1e-6)
