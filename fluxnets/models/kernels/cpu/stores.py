"""Kernels for the soil and snow stores, forwards and backwards."""

from typing import Any

import numpy as np
import torch
from einops import rearrange
from numpy import ndarray
from torch import Tensor

from fluxnets.domain.variables import WATER_TERMS
from fluxnets.models import water
from fluxnets.models.kernels.cpu.matmul import as_array, kernel
from fluxnets.models.water import ALL_RAIN, ALL_SNOW, HALF_STRESS, MELT, SNOW_CAPACITY, SOIL_CAPACITY, WaterBudget
from fluxnets.runtime.jit import compiled

_SOIL_BEFORE, _SNOW_BEFORE, _SOIL, _SNOW, _SURPLUS, _CHANGE, _TAPE_ROWS = range(7)
"""The rows of a tape: the stores before evaporation, which the backward pass needs, and then `water.STORE_TERMS`."""
_SUMMED_TERMS = (*water.STORE_TERMS, "supply")  # those in which members differ


def _stores_kernel(function: Any) -> Any:
    """`kernel`, cached by the values of the constants too. numba does not watch the file that they come from."""
    function.__qualname__ += f"_{hash((ALL_RAIN, ALL_SNOW, HALF_STRESS, MELT, SNOW_CAPACITY, SOIL_CAPACITY)):x}"
    return kernel(function)


def draw_from_stores(
    demand: Tensor, rain: Tensor, celsius: Tensor, hours: float, stores: Tensor, with_terms: bool
) -> WaterBudget:
    """As `water.draw_from_stores`. Gradients flow to the demand alone."""
    stores = stores.clone()
    tape = torch.empty(_TAPE_ROWS if with_terms or demand.requires_grad else 0, *demand.shape)
    evaporation = _Evaporate.apply(demand, rain, celsius, float(hours), stores.numpy(), tape.numpy())
    terms = tape[_SOIL:].unbind() if with_terms else ()
    return WaterBudget(evaporation, stores, terms)


def meet_demands(
    demand: Tensor,
    supplied: Tensor | None,
    columns: water.Columns,
    hours: float,
    stores: Tensor,
    *,
    irrigated: bool = False,
    with_terms: bool = False,
    draw: Any = None,
) -> WaterBudget:
    """As `water.meet_demands` on a CPU, without gradients. It has no need of `draw`."""
    rain, celsius = water.rain_and_temperature(columns)
    stores, evaporation, series = stores.clone(), torch.empty(demand.shape), rain.shape
    soil, snow = rearrange(stores.numpy(), "store (member place) -> store member place", member=len(demand))
    tape = np.empty((_TAPE_ROWS if with_terms else 0, *series), np.float32)
    sums = np.zeros((len(_SUMMED_TERMS) if with_terms else 0, *series), np.float32)
    green = as_array(torch.as_tensor(water.greenness(columns, irrigated)).expand(series))
    demands, weather, evaporations = as_array(demand), (as_array(rain), as_array(celsius)), evaporation.numpy()
    for member, wanted in enumerate(demands):
        _forward(wanted, *weather, float(hours), soil[member], snow[member], evaporations[member], tape)
        if supplied is not None:
            _add_supply(wanted, as_array(supplied[member]), green, evaporations[member], tape, sums)
    means = dict(zip(_SUMMED_TERMS, torch.from_numpy(sums).div_(len(demand)), strict=False), precipitation=rain)
    return WaterBudget(evaporation, stores, [means[name] for name in WATER_TERMS] if with_terms else ())


@compiled  # with exact rounding, so that asking for the terms leaves the evaporation as it is
def _add_supply(
    demand: ndarray, supplied: ndarray, green: ndarray, evaporation: ndarray, tape: ndarray, sums: ndarray
) -> None:
    """Add one member's supply to its `evaporation`, and its `_SUMMED_TERMS` to any `sums`."""
    steps, places = demand.shape
    for t in range(steps):
        for term in range(len(sums) - 1):
            for i in range(np.uintp(places)):
                sums[term, t, i] += tape[_SOIL + term, t, i]
        for i in range(np.uintp(places)):
            supply = (demand[t, i] - evaporation[t, i]) * supplied[t, i] * green[t, i]
            evaporation[t, i] += supply
            if len(sums):
                sums[len(sums) - 1, t, i] += supply


class _Evaporate(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, demand: Tensor, rain: Tensor, celsius: Tensor, hours: float, stores: ndarray, tape: ndarray
    ) -> Tensor:
        evaporation = torch.empty(demand.shape)
        context.arguments = as_array(demand), hours, tape
        _forward(as_array(demand), as_array(rain), as_array(celsius), hours, *stores, evaporation.numpy(), tape)
        return evaporation

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return torch.from_numpy(_backward(as_array(grad_outputs[0]), *context.arguments)), None, None, None, None, None


@_stores_kernel
def _forward(
    demand: ndarray,
    rain: ndarray,
    celsius: ndarray,
    hours: float,
    soil: ndarray,
    snow: ndarray,
    evaporation: ndarray,
    tape: ndarray,
) -> None:
    """Move the stores `soil` and `snow` on, and fill in `evaporation` and any `tape`."""
    places = np.uintp(len(soil))
    liquid, frozen, kept = np.empty(places), np.empty(places), np.empty(places)
    for t in range(len(demand)):
        # Loops that write to few arrays, and have no branch, are the ones that vectorise.
        for i in range(places):
            fallen = rain[t, i] * hours
            snowfall = fallen * min(max((ALL_RAIN - celsius[t, i]) / (ALL_RAIN - ALL_SNOW), 0.0), 1.0)
            melt = min(snow[i] + snowfall, MELT * hours * max(celsius[t, i], 0.0))
            frozen[i], liquid[i] = snow[i] + snowfall - melt, soil[i] + (fallen - snowfall) + melt
        for i in range(places):
            stored = liquid[i] + frozen[i]
            share = min(demand[t, i] * hours / (stored + HALF_STRESS), 1.0)
            evaporation[t, i], kept[i] = share * stored / hours, 1 - share
        if len(tape):
            for i in range(places):
                tape[_SOIL_BEFORE, t, i], tape[_SNOW_BEFORE, t, i] = liquid[i], frozen[i]
            for i in range(places):
                soil_left, snow_left = liquid[i] * kept[i], frozen[i] * kept[i]
                soil_after, snow_after = min(soil_left, SOIL_CAPACITY), min(snow_left, SNOW_CAPACITY)
                tape[_SOIL, t, i], tape[_SNOW, t, i] = soil_after, snow_after
                tape[_SURPLUS, t, i] = (
                    max(soil_left - SOIL_CAPACITY, 0.0) + max(snow_left - SNOW_CAPACITY, 0.0)
                ) / hours
                tape[_CHANGE, t, i] = (soil_after + snow_after - (soil[i] + snow[i])) / hours
        for i in range(places):
            soil[i], snow[i] = min(liquid[i] * kept[i], SOIL_CAPACITY), min(frozen[i] * kept[i], SNOW_CAPACITY)


@_stores_kernel
def _backward(grad_evaporation: ndarray, demand: ndarray, hours: float, tape: ndarray) -> ndarray:
    """The gradient of the demand, by the chain rule through `_forward`."""
    steps, places = demand.shape
    grad_demand, grad_soil, grad_snow = np.empty_like(demand), np.zeros(places), np.zeros(places)
    for t in range(steps - 1, -1, -1):
        for i in range(np.uintp(places)):
            liquid, frozen = tape[_SOIL_BEFORE, t, i], tape[_SNOW_BEFORE, t, i]
            resistance = liquid + frozen + HALF_STRESS
            share = min(demand[t, i] * hours / resistance, 1.0)
            grad_liquid = grad_soil[i] if tape[_SOIL, t, i] < SOIL_CAPACITY else 0.0
            grad_frozen = grad_snow[i] if tape[_SNOW, t, i] < SNOW_CAPACITY else 0.0
            grad_amount = grad_evaporation[t, i] / hours
            grad_share = (
                (grad_amount - grad_liquid) * liquid + (grad_amount - grad_frozen) * frozen if share < 1 else 0.0
            )
            grad_demand[t, i] = grad_share * hours / resistance
            grad_water = (grad_amount - grad_share / resistance) * share
            grad_soil[i] = grad_liquid * (1 - share) + grad_water
            grad_snow[i] = grad_frozen * (1 - share) + grad_water if frozen > 0 else grad_soil[i]
    return grad_demand
