"""Reading dated tables that use FLUXNET's names, units and flags."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import UserError, listing
from fluxnets.timeaxis import Step
from fluxnets.towers import columns, resample, stamps
from fluxnets.towers.record import Reading, Series
from fluxnets.towers.tables import Rows, Table
from fluxnets.variables import CARBON_PER_CO2, FROM_LATENT_HEAT, REANALYSIS_SUFFIX, Flag, describe

_CLASSES = (0, 1, 2, 3)


def read(table: Table) -> Reading:
    """A table of one site."""
    rows, times, step = _load(table)
    return _reading(rows, times, step)


def split(table: Table, site_column: str) -> dict[str, Callable[[], Reading]]:
    """For each site of a long table, a function that reads its rows. The table is held in memory meanwhile."""
    rows, times, step = _load(table, site_column)
    names = rows.text(site_column)
    if (names == "").any():
        raise rows.fault(site_column, (names == "").argmax(), "is empty. Name the site in every row.")
    groups = names.groupby(names).indices
    return {str(site): partial(_reading, rows.take(own), times[own], step) for site, own in groups.items()}


def _load(table: Table, *others: str) -> tuple[Rows, np.ndarray, Step | None]:
    chosen = [column for found in columns.choose(table.headings).values() for column in found]
    keys = [*others, *columns.STAMPS, *(key for column in chosen for key in (column.values, column.flags))]
    rows = table.read([key for key in dict.fromkeys(keys) if key in table.headings])
    if not len(rows):
        raise UserError(f"{table.path.name} has a header but no rows. Download or save it again.")
    times = stamps.parse(rows, stamps.stamp_column(rows))
    return rows, times, stamps.step_of_dates(rows, times)


def _reading(rows: Rows, times: np.ndarray, dated: Step | None) -> Reading:
    step, index, notes = stamps.intervals(rows, times, dated)
    reading = Reading(rows.table.path.name, step, int(index[0]), int(index[-1]) + 1, notes=notes)
    wordy = []
    for name, candidates in columns.choose(rows.table.headings).items():
        try:
            found = [series for column in candidates if (series := _series(rows, name, column, step, index))]
        except UserError:
            if name in columns.PREFERENCE:
                raise
            wordy.append(name)
            continue
        if found:
            reading.series[name] = found[0] if name in columns.CARBON else reduce(Series.filled_from, found)
    if wordy:
        notes.append(f"left out, as not all numbers: {listing(wordy)}")
    amounts = any(describe(name).kind in ("flux", "total") for name in reading.series)
    if amounts and step == "1D" and len(index) > 1 and (days := np.diff(index).min()) > 1:
        raise UserError(f"{reading.file} has rows {days} or more days apart. Give its daily or monthly edition.")
    return reading


def _series(rows: Rows, name: str, column: columns.Column, step: Step, index: np.ndarray) -> Series | None:
    values = rows.numbers(column.values)
    if np.isnan(values).all():
        return None
    factor, conversion = _to_store_unit(name, step, index)
    if column.flags:
        flags, good = _flags(rows.numbers(column.flags), name, column.flags, step)
    else:
        flags = np.full(len(values), Flag.REANALYSIS if name.endswith(REANALYSIS_SUFFIX) else Flag.GOOD)
        good = flags == Flag.GOOD
    present = ~np.isnan(values)
    first, length = int(index[0]), int(index[-1] - index[0]) + 1

    def placed(array: np.ndarray, empty: float, dtype: type) -> np.ndarray:
        out: np.ndarray = np.full(length, empty, dtype)
        out[index - first] = np.where(present, array, empty)
        return out

    arrays = (
        placed(values * factor, np.nan, np.float32),
        placed(flags, Flag.MISSING, np.uint8),
        placed(good, 0, np.float32),
    )
    return Series(step, first, *arrays, step, column.values, column.flags or "", conversion)


def _to_store_unit(name: str, step: Step, index: np.ndarray) -> tuple[float | np.ndarray, str]:
    """Tables of days and longer give amounts per day."""
    if not timeaxis.is_subdaily(step):
        if name in columns.CARBON:
            return 1 / (24 * CARBON_PER_CO2), "from gC m-2 d-1"
        if name in FROM_LATENT_HEAT:
            return 1 / 24, "from mm d-1"
        if describe(name).kind == "total":
            days = (timeaxis.start_of(index + 1, step) - timeaxis.start_of(index, step)) / np.timedelta64(1, "D")
            return days, "from mm d-1"
    return 1.0, ""


def _flags(given: np.ndarray, name: str, column: str, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """A flag column on the store's scale, and the good share of each interval."""
    is_class = np.isin(given, _CLASSES)
    # From days up FLUXNET gives the good fraction; a column of whole numbers that reach 2 or 3 cannot be that.
    if timeaxis.is_subdaily(step) or ((given > 1).any() and (is_class | np.isnan(given)).all()):
        flags = np.where(is_class, given, Flag.UNKNOWN)
        if column.endswith("_F_QC") and describe(name).kind in ("weather", "total") and name in columns.PREFERENCE:
            flags[flags == 2] = Flag.REANALYSIS  # ONEFlux's consolidated drivers: 2 is downscaled reanalysis
        return flags, flags <= Flag.GOOD
    is_fraction = (given >= 0) & (given <= 1) & ~(given > 1.5).any()
    return np.where(is_fraction, resample.flag_of_share(given), Flag.UNKNOWN), np.where(is_fraction, given, 0)
