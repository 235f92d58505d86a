"""Fitting what a command's files give to what a store holds already, or refusing it with the cause."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import UserError, listing
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import Blocks, Group, Overlap, chunks_for, common, period_text
from fluxnets.grids.store import FILLED_SUFFIX, OBSERVED_SUFFIX
from fluxnets.grids.stored import Stored, StoredArray

log = logging.getLogger(__name__)


def refusal(stored: Stored, cause: str, fix: str = "") -> UserError:
    """The error for files that do not fit a store."""
    otherwise = "choose another --out, or give --replace to drop all that the store holds."
    advice = f"{fix} Otherwise {otherwise}" if fix else f"To use these files, {otherwise}"
    return UserError(f"{stored.path} cannot be extended: {cause}. {advice}")


def fit(given: Sequence[Group], stored: Stored, unseen_from: np.datetime64 | None) -> list[Group]:
    """Every group of the store as it will be: the `given` ones joined to what is stored, and then the others.

    Files that the store was not made from begin at `unseen_from`. From then on, values that are both given and stored
    will be compared.
    """
    groups = [_join(group, stored, unseen_from) for group in given]
    covered = {name for group in groups for name in group.arrays}
    untouched = [_untouched(name, stored) for name in _variables(stored) if name not in covered]
    if met := next((group for group in groups if group.name == "met" and group.adds_times), None):
        end = timeaxis.start_of(met.intervals.stop, str(met.step))
        for group in untouched:
            if group.step and timeaxis.start_of(group.intervals.stop, group.step) < end:
                log.warning("%s ends before the meteorology, at %s. Give its later files too.", group, end)
    return groups + untouched


def meteorology_with(given: Group | None, stored: Stored) -> Group:
    """The grid and period that the store's meteorology will have once the `given` one has joined it."""
    met = _untouched(stored.met_names[0], stored)
    if given is None:
        return met
    _require_same_layout(given, stored.met, stored)
    return replace(met, intervals=range(met.intervals.start, max(met.intervals.stop, given.intervals.stop)))


def _variables(stored: Stored) -> list[str]:
    """The store's arrays, without those that tell how another was filled."""
    companions = {name + suffix for name in stored.arrays for suffix in (FILLED_SUFFIX, OBSERVED_SUFFIX)}
    return sorted(stored.arrays.keys() - companions)


def _untouched(name: str, stored: Stored) -> Group:
    """A stored variable that the files do not give. It can only be checked."""
    array = stored.arrays[name]
    steps, height, width = array.chunks if array.step else (1, *array.chunks)
    overlap = Overlap(given=range(0), kept={name: len(array.intervals)}, compared=range(0))
    return Group(
        array.folder,
        array.grid,
        {name: array.attrs},
        _read_nothing,
        (steps, height, width),
        array.step,
        array.intervals,
        gappy=name + OBSERVED_SUFFIX in stored.arrays,
        overlap=overlap,
    )


def _join(group: Group, stored: Stored, unseen_from: np.datetime64 | None) -> Group:
    known = [name for name in group.arrays if name in stored.arrays]
    if not known and group.name != "met":
        return group
    old = stored.arrays[known[0]] if known else stored.met
    _require_same_layout(group, old, stored)
    for name in known:
        _require_same_variable(name, group, stored)

    given = group.intervals
    whole = range(old.intervals.start, max(old.intervals.stop, given.stop))
    if given.start < whole.start:
        cause = f"the files have {listing(group.arrays)} {period_text(given, group.step)}"
        raise refusal(stored, f"{cause}, and times before the store's first cannot be added", "Set --period.")
    kept = len(old.intervals)
    if group.name == "met":
        _require_unbroken_meteorology(group, whole, stored)
        kept -= _completes_last_month(group, stored)
    overlap = Overlap(given, dict.fromkeys(known, kept), _compared(group, stored, unseen_from))
    return replace(
        group,
        grid=old.grid,
        arrays={name: stored.arrays[name].attrs if name in known else attrs for name, attrs in group.arrays.items()},
        read=group.read if given == whole else partial(_read_padded, group),
        intervals=whole,
        overlap=overlap,
    )


def _require_same_layout(group: Group, old: StoredArray, stored: Stored) -> None:
    names = listing(group.arrays)
    if group.step != old.step:
        cause = f"it has {old.folder} with {_step_text(old.step)}, but {names} would have {_step_text(group.step)}"
        raise refusal(stored, cause, f"Give --step {old.step}." if group.name == "met" else "")
    if not group.grid.matches(old.grid):
        cause = f"it has {old.folder} on a grid of {old.grid}, but {names} would be on another ({group.grid})"
        box = "".join(f" {edge:g}" for edge in stored.history.region or ())
        raise refusal(stored, cause, f"Give files on its grid, and the --region{box} with which it was built, if any.")
    if old.step:
        sizes = (len(old.intervals), *old.grid.shape)
        if old.chunks != tuple(map(min, chunks_for(old.step, old.grid), sizes)):
            raise refusal(stored, f"its {old.folder} has been rechunked")


def _step_text(step: str | None) -> str:
    return f"steps of {step}" if step else "no time axis"


def _require_same_variable(name: str, group: Group, stored: Stored) -> None:
    old, attrs = stored.arrays[name], group.arrays[name]
    was_filled = name + FILLED_SUFFIX in stored.arrays
    other_satellite = group.gappy and attrs["source"] != old.attrs.get("source")
    if old.folder != group.folder(name) or was_filled != group.gappy or other_satellite:
        raise refusal(stored, f"its {name} is from {old.attrs.get('source')}, and the files' from {attrs['source']}")
    if attrs.get("units") != old.attrs.get("units"):
        raise refusal(stored, f"its {name} is in '{old.attrs.get('units')}', and the files' in '{attrs.get('units')}'")


def _require_unbroken_meteorology(group: Group, whole: range, stored: Stored) -> None:
    """Every variable must cover the same period, without a gap."""
    given, old = group.intervals, stored.met.intervals
    gap = period_text(range(old.stop, given.start), group.step) if given.start > old.stop else ""
    if group.hours and stored.hours and group.hours.start > stored.hours.stop:
        gap = period_text(range(stored.hours.stop, group.hours.start), "1h")
    if gap:
        fix = "Add the files for that time, with the stamps at both its ends."
        raise refusal(stored, f"the files would leave a gap in the meteorology {gap}", fix)
    if (lacking := _lacking(group, stored)) and given.stop > old.stop:
        raise refusal(stored, f"the files lack {listing(lacking)} for the later times", "Add those, or set --period.")
    if (further := [name for name in group.arrays if name not in stored.arrays]) and given != whole:
        cause = f"the files have {listing(further)} only {period_text(given, group.step)}"
        raise refusal(stored, cause, f"Give a further variable for the whole period, {period_text(whole, group.step)}.")


def _lacking(group: Group, stored: Stored) -> list[str]:
    return [name for name in stored.met_names if name not in group.arrays]


def _completes_last_month(group: Group, stored: Stored) -> bool:
    """Whether the files have more hours of the store's last month, which may have been made from 99% of them."""
    old = stored.met.intervals
    if group.step != "1MS" or not group.hours or old[-1] not in group.intervals or _lacking(group, stored):
        return False
    if not stored.hours:
        return group.intervals.stop > old.stop
    return stored.hours.stop < min(group.hours.stop, _first_hour(old.stop, "1MS"))


def _compared(group: Group, stored: Stored, unseen_from: np.datetime64 | None) -> range:
    """The given intervals that must equal the stored ones."""
    if unseen_from is None:
        return range(0)
    if not group.step:
        return group.intervals
    first, stop = group.intervals.start, group.intervals.stop
    if hours := group.hours:  # a month that lacks a few hours is like the stored one only if that lacks the same
        old = stored.hours or range(0)
        first += hours.start > _first_hour(first, group.step) and hours.start != old.start
        stop -= hours.stop < _first_hour(stop, group.step) and hours.stop != old.stop
    # A stamp also bears on the interval before its own.
    return range(max(first, int(timeaxis.index_of(unseen_from, group.step)) - 1), stop)


def _first_hour(interval: int, step: str) -> int:
    return int(timeaxis.index_of(timeaxis.start_of(interval, step), "1h"))


def _read_padded(group: Group, first: int, stop: int, grid: Grid) -> Blocks:
    """As `group.read`, with NaN outside its intervals."""
    inside = common(range(first, stop), group.intervals)
    if not inside:
        for name in group.arrays:
            yield name, np.full((stop - first, *grid.shape), np.nan, np.float32)
        return
    padding = ((inside.start - first, stop - inside.stop), (0, 0), (0, 0))
    for name, values in group.read(inside.start, inside.stop, grid):
        yield name, np.pad(values, padding, constant_values=np.nan)


def _read_nothing(first: int, stop: int, grid: Grid) -> Blocks:
    return iter(())
