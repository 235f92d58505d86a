"""Which drivers a model heeds at the towers: Morris's elementary effects, and permutation importance.

Both change a driver in the model's inputs, such that the features made from its past change with it. Both work for
models of single steps and of sequences alike. A *factor* is what is changed as one: a driver, or a set of classes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from einops import rearrange, repeat
from scipy.ndimage import uniform_filter1d

from fluxnets import timeaxis
from fluxnets.datasets.corpus import Corpus
from fluxnets.datasets.sites import SiteData
from fluxnets.errors import import_extra
from fluxnets.features.pipeline import FeatureState, add_stateful_features
from fluxnets.features.spec import DAY_SUFFIX, category, day_source, is_stateful
from fluxnets.models.estimator import Estimator

UNCHANGED = ""  # in the place of a factor, for the error with none permuted
_MONTH_HOURS = 30 * 24
_LEVELS = 8  # of Morris's grid
_RANGE = (1, 99)  # the percentiles between which a driver is moved
_ROWS_FOR_A_RANGE = 200_000
_TRAJECTORIES_AT_ONCE = 64  # of a model with a past, where each needs a year of inputs
_DONOR_MONTHS = 1000
_MOST_PERMUTED_STEPS = 2 * 8784  # two years of hours, at each site


class SpunUpState(NamedTuple):
    """The state of the stateful features, and that of the ensemble. By default, that at the start of a record."""

    features: FeatureState | None = None
    ensemble: Any = None


def has_past(estimator: Estimator) -> bool:
    """Whether earlier steps affect a prediction, through the model or through its features."""
    return estimator.memory != 0 or any(map(is_stateful, estimator.spec.names))


def factor_columns(estimator: Estimator) -> dict[str, list[int]]:
    """The input columns of each factor. A driver's own column comes first, and that of its daily mean second."""
    columns: dict[str, list[int]] = {}
    for column, name in enumerate(estimator.spec.names):
        is_clock = name == "SOLAR_HOUR" and estimator.memory != 0  # a sequence model may cut its days by it
        if not is_stateful(name) and not is_clock:
            columns.setdefault(category(name) or day_source(name) or name, []).append(column)
    return columns


def ensemble_response(members: Sequence[Estimator], x: np.ndarray, state: SpunUpState, steps: Any) -> np.ndarray:
    """Predict from changed inputs.

    Args:
        members: Estimators with the same features and targets.
        x: `(time, place, feature)`. Its stateful features are computed anew, in place.
        state: The state just before `x`.
        steps: The positions in time to return, as a slice or an array.

    Returns:
        The members' mean `(step, place, target)`, in the targets' units.
    """
    add_stateful_features(members[0].spec, x, state.features)
    if members[0].memory == 0:  # the other steps need no prediction
        x, steps = x[steps], slice(None)
    return members[0].ensemble(members).stream(x, state.ensemble).y[:, steps].mean(axis=0)


def elementary_effects(
    function: Callable[[np.ndarray], np.ndarray], names: Sequence[str], trajectories: int, seed: int
) -> pd.DataFrame:
    """Morris's (1991) screening of a function on the unit cube, by SALib.

    Args:
        function: Maps points `(trajectory, point, factor)` to `(trajectory, point, output)`.
        names: The factors.
        trajectories: How many to draw. Each changes one factor after another.
        seed: Seeds them.

    Returns:
        For each numbered `output` and each `feature`: the mean absolute effect `mu`, the effects' standard deviation
        `sigma`, and `beta`, which is √(mu² + sigma²) over its standard deviation among the factors.
    """
    problem = {"num_vars": len(names), "names": list(names), "bounds": [[0, 1]] * len(names)}
    points = import_extra("SALib.sample.morris").sample(problem, trajectories, num_levels=_LEVELS, seed=seed)
    outputs = function(rearrange(points, "(path point) factor -> path point factor", path=trajectories))
    tables = []
    for number, y in enumerate(rearrange(outputs.astype(float), "path point output -> output (path point)")):
        effects = import_extra("SALib.analyze.morris").analyze(problem, points, y, num_resamples=2, num_levels=_LEVELS)
        mu, sigma = np.asarray(effects["mu_star"]), np.asarray(effects["sigma"])
        size = np.hypot(mu, sigma)
        beta = size / (size.std(ddof=1) or np.nan) if len(size) > 1 else np.nan
        tables.append(pd.DataFrame({"output": number, "feature": names, "mu": mu, "sigma": sigma, "beta": beta}))
    return pd.concat(tables, ignore_index=True)


def morris_effects(members: Sequence[Estimator], sites: Corpus, trajectories: int, seed: int) -> pd.DataFrame:
    """The `elementary_effects` on each `target` of the `members`' mean, of moving each driver across its range.

    The ranges are those at `sites`. Each trajectory starts from a real step there, which gives the classes and the
    past. A driver's last 30 days are shifted with it, to the same place in the range of their means.
    """
    model, rng = members[0], np.random.default_rng(seed)
    names, needs_past = model.spec.names, has_past(model)
    drivers = {name: columns[0] for name, columns in factor_columns(model).items() if not category(names[columns[0]])}
    if not drivers:
        return pd.DataFrame()
    columns = list(drivers.values())
    day_means = {drivers[name]: names.index(name + DAY_SUFFIX) for name in drivers if name + DAY_SUFFIX in names}
    recent_steps = _steps_in_a_month(model.spec.step) if needs_past else 1
    step_range, month_range, extremes = _driver_ranges(sites, columns, recent_steps, rng)

    def move_drivers(recent: np.ndarray, point: np.ndarray) -> np.ndarray:
        """The `recent` inputs `(time, trajectory, feature)`, with the drivers at `point` `(trajectory, factor)`."""
        moved = recent.copy()
        anomalies = recent[..., columns] - recent[..., columns].mean(axis=0)
        moved[..., columns] = (anomalies + month_range[0] + point * (month_range[1] - month_range[0])).clip(*extremes)
        for driver, day_mean in day_means.items():  # it follows the driver's recent level
            moved[..., day_mean] += (moved[..., driver] - recent[..., driver]).mean(axis=0)
        moved[-1][:, columns] = step_range[0] + point * (step_range[1] - step_range[0])
        return moved

    def predict(points: np.ndarray) -> np.ndarray:
        batches, done = [], 0
        for x in _draw_starts(sites, trajectories, needs_past, rng):
            earlier, recent, state = x[:-recent_steps], x[-recent_steps:], SpunUpState()
            if needs_past:
                features = add_stateful_features(model.spec, earlier)
                state = SpunUpState(features, model.ensemble(members).spin_up(earlier))
            batch = rearrange(points[done : done + x.shape[1]], "path point factor -> point path factor")
            fluxes = [ensemble_response(members, move_drivers(recent, point), state, [-1]) for point in batch]
            batches.append(rearrange(fluxes, "point 1 path target -> path point target"))
            done += x.shape[1]
        return np.concatenate(batches)

    table = elementary_effects(predict, list(drivers), trajectories, seed)
    return table.assign(target=[model.targets[number] for number in table.pop("output")])


def _driver_ranges(sites: Corpus, columns: list[int], recent_steps: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Three ranges `(2, factor)`: of the steps with a target, of the means over `recent_steps`, and of all steps."""
    steps, means, extremes = [], [], []
    for site, rows in sites.sample(_ROWS_FOR_A_RANGE, rng):
        x = site.x[:, columns]
        steps.append(x[rows])
        means.append(uniform_filter1d(x, recent_steps, axis=0)[rows])
        extremes.append([x.min(axis=0), x.max(axis=0)])
    ranges = [np.percentile(np.concatenate(values), _RANGE, axis=0) for values in (steps, means)]
    return [*ranges, np.percentile(np.concatenate(extremes), (0, 100), axis=0)]


def _draw_starts(sites: Corpus, count: int, with_past: bool, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Batches `(time, trajectory, feature)` of inputs that end at random steps with a target, `count` in all."""
    sizes = np.array([len(site.counted) for site in sites])
    site_numbers = np.sort(rng.choice(len(sizes), count, p=sizes / sizes.sum()))
    batch_size = _TRAJECTORIES_AT_ONCE if with_past else count
    for start in range(0, count, batch_size):
        batch = []
        for number in site_numbers[start : start + batch_size]:
            site = sites[sites.sites[number]]
            last = rng.choice(site.counted)
            first = last - site.lead if with_past else last
            batch.append(site.x[first : last + 1])
        yield np.stack(batch, axis=1)


def draw_donor_months(corpus: Corpus, rng: np.random.Generator) -> np.ndarray:
    """Inputs `(month, time, feature)` to permute with: from all sites alike, each ending at a step with a target."""
    length, per_site = _steps_in_a_month(corpus.spec.step), math.ceil(_DONOR_MONTHS / len(corpus.sites))
    months = []
    for site in corpus:
        months += [site.x[last + 1 - length : last + 1].copy() for last in rng.choice(site.counted, per_site)]
    return np.array(months)


def permuted_errors(
    members: Sequence[Estimator], site: SiteData, donors: np.ndarray, rng: np.random.Generator
) -> list[tuple]:
    """The errors of the members' mean at a site, with each factor in turn taken from other times and sites.

    A model with a past gets other months end to end, so that what it sees still is weather; any other gets single
    steps that had a target.

    Args:
        members: One or more members of the run.
        site: Data that they never saw. Of a long record, the part with the most targets is used.
        donors: From `draw_donor_months`.
        rng: Chooses among them.

    Returns:
        Rows of the site, the target, the factor or `UNCHANGED`, the number of steps and their summed squared error.
    """
    member, rows = members[0], site.counted
    if not len(rows):
        return []
    targets_ahead = np.searchsorted(rows, rows + _MOST_PERMUTED_STEPS) - np.arange(len(rows))
    rows = rows[targets_ahead.argmax() :][: targets_ahead.max()]
    if has_past(member):
        real, steps = site.x[rows[0] - site.lead : rows[-1] + 1], rows - rows[0] + site.lead
        month_length = donors.shape[1]
        donated = np.concatenate(donors[rng.integers(len(donors), size=len(real) // month_length + 2)])
        donated = donated[rng.integers(month_length) :][: len(real)]
    else:
        real, steps = site.x[rows], np.arange(len(rows))
        donated = donors[rng.integers(len(donors), size=len(rows)), -1]
    factors = {UNCHANGED: [], **factor_columns(member)}
    x = repeat(real, "time feature -> time factor feature", factor=len(factors)).copy()
    for number, columns in enumerate(factors.values()):
        x[:, number, columns] = donated[:, columns]
    squares = np.square(ensemble_response(members, x, SpunUpState(), steps) - site.y[rows, None], dtype=np.float64)
    errors = []
    for number, target in enumerate(member.targets):
        count, totals = int(np.isfinite(site.y[rows, number]).sum()), np.nansum(squares[..., number], axis=0)
        errors += [(site.name, target, factor, count, total) for factor, total in zip(factors, totals, strict=True)]
    return errors


def _steps_in_a_month(step: str) -> int:
    return max(1, round(_MONTH_HOURS / timeaxis.HOURS[step]))
