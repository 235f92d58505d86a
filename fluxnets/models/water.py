"""The water balance: a network sets the demand, and evaporation is what the stores and a bounded supply can meet.

docs/water.md gives the equations. Rates are in mm/h, amounts in mm, and series are tensors `(time, place)`.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from fluxnets.domain import physics
from fluxnets.domain.variables import ET_PER_LE, FROM_LATENT_HEAT, WATER_TERMS
from fluxnets.features.definitions import measured_or_reanalysis

Columns = Mapping[str, Tensor]
"""Features by name, in the stores' units."""

SOIL_CAPACITY = 600.0  # mm: a deep root zone, which carries a tropical forest through its dry season
SNOW_CAPACITY = 2000.0  # mm; any more flows off, as from a glacier
HALF_STRESS = 15.0  # mm in the stores at which half of the demand is met
ALL_SNOW, ALL_RAIN = -0.5, 1.5  # °C; in between, precipitation is a mixture
MELT = 3.0 / 24  # mm/h for each degree above freezing
MOST_FROM_RAIN = 1.2  # times the rain; up to this, a gauge's undercatch or the year before may explain a tower's ET
STORE_TERMS = ("soil_water", "snow_water", "surplus", "storage_change")
"""Those of `WATER_TERMS` that the stores account for."""

_MOST_DEMAND = 2.3  # times Makkink's potential evaporation: in the tropics, all the energy of the sunlight and more
_DARK_DEMAND = 0.02  # mm/h added to the potential, for the heat that the ground and the air give up
_DEEP_FROST = 30.0  # degrees below zero over which the greatest demand falls, since cold air holds little vapour
_LEAST_IN_FROST = 0.1
_FIRST_GUESS = -0.8  # the logit of a usual share, at which an untrained network starts
_GREENNESS = {"EVI": (0.12, 0.32), "NDVI": (0.2, 0.55), "FAPAR": (0.15, 0.5), "LAI": (0.3, 1.5)}
"""For each measure of greenness, the value of bare ground and that of a canopy which may have a full supply."""


class WaterBudget(NamedTuple):
    """What became of the water in one block of time.

    Attributes:
        evaporation: `(time, place)`, in mm/h.
        stores: Float64 `(2, place)`, the mm of soil water and of snow after the block.
        terms: `(time, place)` each, if they were asked for.
    """

    evaporation: Tensor
    stores: Tensor
    terms: Sequence[Tensor]


def evaporation_targets(targets: Sequence[str]) -> dict[int, float]:
    """The position of each of `targets` that is evaporation, with its value for 1 mm/h. ET comes before LE."""
    units = dict.fromkeys(FROM_LATENT_HEAT, 1.0) | dict.fromkeys(FROM_LATENT_HEAT.values(), 1 / ET_PER_LE)
    return {targets.index(name): unit for name, unit in units.items() if name in targets}


def as_share(logit: Tensor) -> Tensor:
    """A network's output as a share, from 0 to 1, of the greatest demand or of the greatest supply."""
    return (logit + _FIRST_GUESS).sigmoid()


def greatest_demand(columns: Columns) -> Tensor | None:
    """The most that could evaporate in the weather of `columns`, in mm/h; None without temperature and sunlight."""
    celsius, light = measured_or_reanalysis("TA", columns), measured_or_reanalysis("SW_IN", columns)
    if celsius is None or light is None:
        return None
    potential: Tensor = physics.makkink(columns[celsius], columns[light])  # type: ignore[arg-type,assignment]
    frost = (1 + columns[celsius] / _DEEP_FROST).clamp(_LEAST_IN_FROST, 1)
    return _MOST_DEMAND * (potential + _DARK_DEMAND) * frost


def draw_from_stores(
    demand: Tensor, rain: Tensor, celsius: Tensor, hours: float, stores: Tensor, with_terms: bool
) -> WaterBudget:
    """Step the stores through a block: precipitation falls, snow melts, both stores evaporate, and they overflow.

    Args:
        demand, rain: `(time, place)`, in mm/h.
        celsius: `(time, place)`, the air temperature.
        hours: The length of a step.
        stores: Float64 `(2, place)`, the mm of soil water and of snow before the block.
        with_terms: Whether the budget is to hold the `STORE_TERMS`.
    """
    soil, snow = stores.to(demand.device)
    fallen = rain.double() * hours
    snowfall = fallen * ((ALL_RAIN - celsius.double()) / (ALL_RAIN - ALL_SNOW)).clamp(0, 1)
    most_melt = MELT * hours * celsius.double().clamp(min=0)
    evaporation, terms = [], []
    for t, wanted in enumerate(demand.double() * hours):
        melt = torch.minimum(snow + snowfall[t], most_melt[t])
        liquid = soil + fallen[t] - snowfall[t] + melt
        frozen = snow + snowfall[t] - melt
        share = (wanted / (liquid + frozen + HALF_STRESS)).clamp(max=1)
        evaporation.append(share * (liquid + frozen) / hours)
        liquid, frozen, stored_before = liquid * (1 - share), frozen * (1 - share), soil + snow
        soil, snow = liquid.clamp(max=SOIL_CAPACITY), frozen.clamp(max=SNOW_CAPACITY)
        if with_terms:
            surplus = (liquid - soil) + (frozen - snow)
            terms.append(torch.stack([soil, snow, surplus / hours, (soil + snow - stored_before) / hours]))
    by_term = torch.stack(terms, dim=1).float().unbind() if with_terms else ()
    return WaterBudget(torch.stack(evaporation).float(), torch.stack([soil, snow]).detach(), by_term)


def meet_demand(
    demand: Tensor,
    supplied: Tensor,
    columns: Columns,
    hours: float,
    stores: Tensor | None,
    *,
    irrigated: bool = False,
    with_terms: bool = False,
    draw: Callable[..., WaterBudget] = draw_from_stores,
) -> WaterBudget:
    """Evaporate from the stores, and add the supply.

    Args:
        demand: `(time, place)`, the mm/h that would evaporate with water to spare.
        supplied: From 0 to 1, the share of the unmet demand that irrigation or groundwater would give green land.
        columns: The features, with temperature and rain. Without a measure of greenness there is no supply.
        hours: The length of a step.
        stores: As the last block left them. With None they start empty, so that no water evaporates which never fell.
        irrigated: Whether the land is known to have other water than rain, so that all of it counts as green.
        with_terms: Whether the budget is to hold the `WATER_TERMS`.
        draw: `draw_from_stores`, or a kernel that stands in for it.
    """
    rain, celsius = rain_and_temperature(columns)
    if stores is None:
        stores = torch.zeros(2, demand.shape[1], dtype=torch.float64, device=demand.device)
    drawn = draw(demand, rain, celsius, hours, stores, with_terms)
    supply = (demand - drawn.evaporation) * supplied * greenness(columns, irrigated)
    terms = []
    if with_terms:
        by_name = dict(zip(STORE_TERMS, drawn.terms, strict=True), precipitation=rain, supply=supply)
        terms = [by_name[name] for name in WATER_TERMS]
    return WaterBudget(drawn.evaporation + supply, drawn.stores, terms)


def meet_demands(
    demand: Tensor,
    supplied: Tensor | None,
    columns: Columns,
    hours: float,
    stores: Tensor,
    *,
    irrigated: bool = False,
    with_terms: bool = False,
    draw: Callable[..., WaterBudget] = draw_from_stores,
) -> WaterBudget:
    """`meet_demand` for all members of an ensemble. The budget's terms are their mean.

    Args:
        demand: `(member, time, place)`, as the budget's evaporation is.
        supplied: Likewise. None leaves out the supply and the terms, which do not change the stores.
        stores: Float64 `(2, member × place)`.
        columns, hours, irrigated, with_terms, draw: As for `meet_demand`.
    """
    draw = partial(draw_for_members, draw)
    if supplied is None:
        return draw(demand, *rain_and_temperature(columns), hours, stores, False)
    budget = meet_demand(
        demand, supplied, columns, hours, stores, irrigated=irrigated, with_terms=with_terms, draw=draw
    )
    return budget._replace(terms=[term.mean(dim=0) if term.ndim == demand.ndim else term for term in budget.terms])


def draw_for_members(
    draw: Callable[..., WaterBudget], demand: Tensor, rain: Tensor, celsius: Tensor, *arguments: Any
) -> WaterBudget:
    """As `draw`, for a `demand` `(member, time, place)`. To the stores, each member's places are further places."""
    series = (x.expand_as(demand) for x in (demand, rain, celsius))
    drawn = draw(*(rearrange(x, "member time place -> time (member place)") for x in series), *arguments)
    by_member = partial(rearrange, pattern="time (member place) -> member time place", member=len(demand))
    return WaterBudget(by_member(drawn.evaporation), drawn.stores, [by_member(term) for term in drawn.terms])


def rain_and_temperature(columns: Columns) -> tuple[Tensor, Tensor]:
    """The weather that moves the stores: precipitation in mm/h, never negative, and the air temperature in °C."""
    precipitation, temperature = measured_or_reanalysis("P", columns), measured_or_reanalysis("TA", columns)
    assert precipitation and temperature
    return columns[precipitation].clamp(min=0), columns[temperature]


def greenness_feature(names: Container[str]) -> str | None:
    """The first measure of greenness among the features' `names`, raw or smoothed. Without one there is no supply."""
    measures = (name for measure in _GREENNESS for name in (measure, f"{measure}_smooth"))
    return next((name for name in measures if name in names), None)


def greenness(columns: Columns, irrigated: bool) -> Tensor | float:
    """The share of the land that may have a supply: from 0 for bare ground to 1, and all that is `irrigated`."""
    name = greenness_feature(columns)
    if irrigated or name is None:
        return float(irrigated)
    bare, green = _GREENNESS[name.removesuffix("_smooth")]
    return ((columns[name] - bare) / (green - bare)).clamp(0, 1)
