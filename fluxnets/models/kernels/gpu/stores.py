"""The soil and snow stores on a GPU, forwards and backwards. As in `water.draw_from_stores`, amounts are float64."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fluxnets.models import water

_PLACES = tl.constexpr(32)  # in one program: a warp, with a place for each thread
_ALL_RAIN, _ALL_SNOW, _MELT = tl.constexpr(water.ALL_RAIN), tl.constexpr(water.ALL_SNOW), tl.constexpr(water.MELT)
_SOIL_CAPACITY, _SNOW_CAPACITY = tl.constexpr(water.SOIL_CAPACITY), tl.constexpr(water.SNOW_CAPACITY)
_HALF_STRESS = tl.constexpr(water.HALF_STRESS)


def draw_from_stores(
    demand: Tensor, rain: Tensor, celsius: Tensor, hours: float, stores: Tensor, with_terms: bool
) -> water.WaterBudget:
    """As `water.draw_from_stores`. Gradients flow from the evaporation to the demand alone."""
    demand, rain, celsius = (series.contiguous() for series in torch.broadcast_tensors(demand, rain, celsius))
    stores = stores.to(demand.device, copy=True, memory_format=torch.contiguous_format)
    terms = demand.new_empty(len(water.STORE_TERMS), *demand.shape) if with_terms else None
    evaporation = _DrawOnGPU.apply(demand, rain, celsius, float(hours), stores, terms)
    return water.WaterBudget(evaporation, stores, () if terms is None else terms.unbind())


class _DrawOnGPU(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, demand: Tensor, rain: Tensor, celsius: Tensor, hours: float, stores: Tensor, terms: Tensor | None
    ) -> Tensor:
        steps, places = demand.shape
        evaporation = torch.empty_like(demand)
        tape = stores.new_empty(2, steps, places) if context.needs_input_grad[0] else None
        context.save_for_backward(demand, tape)
        context.hours, context.grid = hours, (triton.cdiv(places, _PLACES.value),)
        _forward[context.grid](
            demand, rain, celsius, stores, evaporation, terms, tape, steps, places, hours, num_warps=1
        )
        return evaporation

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        demand, tape = context.saved_tensors
        grad_demand = torch.empty_like(demand)
        _backward[context.grid](
            grad_outputs[0].contiguous(), demand, tape, grad_demand, *demand.shape, context.hours, num_warps=1
        )
        return grad_demand, None, None, None, None, None


@triton.jit
def _least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The minimum, or NaN if `a` is, as from `torch.clamp`."""
    return tl.where(a > b, b, a)


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float64)


@triton.jit(do_not_specialize=["steps", "places"])
def _forward(
    demand: tl.tensor,
    rain: tl.tensor,
    celsius: tl.tensor,
    stores: tl.tensor,
    evaporation: tl.tensor,
    terms: tl.tensor,
    tape: tl.tensor,
    steps: tl.int64,
    places: tl.int64,
    hours: tl.constexpr,
) -> None:
    """Move the `stores` on. Fill in `evaporation`, any `terms`, and any `tape` of the stores before they evaporate."""
    place = tl.program_id(0).to(tl.int64) * _PLACES + tl.arange(0, _PLACES)
    inside, series = place < places, steps.to(tl.int64) * places
    soil, snow = _read(stores + place, inside), _read(stores + places + place, inside)
    at = place
    for _ in tl.range(steps, num_stages=4):
        fallen, warmth = _read(rain + at, inside) * hours, _read(celsius + at, inside)
        snow_share = (warmth - _ALL_RAIN) * (1 / (_ALL_SNOW - _ALL_RAIN))
        snowfall = fallen * tl.where(snow_share < 0, 0.0, _least(snow_share, 1.0))
        snowpack = snow + snowfall
        melt = _least(snowpack, tl.maximum(warmth, 0.0) * (_MELT * hours))
        liquid, frozen = soil + fallen - snowfall + melt, snowpack - melt
        share = _least(_read(demand + at, inside) * hours / (liquid + frozen + _HALF_STRESS), 1.0)
        tl.store(evaporation + at, share * (liquid + frozen) * (1 / hours), inside)
        if tape is not None:
            tl.store(tape + at, liquid, inside)
            tl.store(tape + series + at, frozen, inside)
        liquid, frozen, stored_before = liquid * (1 - share), frozen * (1 - share), soil + snow
        soil, snow = _least(liquid, _SOIL_CAPACITY), _least(frozen, _SNOW_CAPACITY)
        if terms is not None:
            tl.store(terms + at, soil, inside)
            tl.store(terms + series + at, snow, inside)
            tl.store(terms + 2 * series + at, ((liquid - soil) + (frozen - snow)) * (1 / hours), inside)
            tl.store(terms + 3 * series + at, (soil + snow - stored_before) * (1 / hours), inside)
        at += places
    tl.store(stores + place, soil, inside)
    tl.store(stores + places + place, snow, inside)


@triton.jit(do_not_specialize=["steps", "places"])
def _backward(
    grad_evaporation: tl.tensor,
    demand: tl.tensor,
    tape: tl.tensor,
    grad_demand: tl.tensor,
    steps: tl.int64,
    places: tl.int64,
    hours: tl.constexpr,
) -> None:
    """Fill in `grad_demand`, by the chain rule through `_forward`."""
    place = tl.program_id(0).to(tl.int64) * _PLACES + tl.arange(0, _PLACES)
    inside, series = place < places, steps.to(tl.int64) * places
    grad_soil, grad_snow = tl.zeros([_PLACES], tl.float64), tl.zeros([_PLACES], tl.float64)
    at = series + place
    for _ in tl.range(steps, num_stages=4):
        at -= places
        liquid, frozen = _read(tape + at, inside), _read(tape + series + at, inside)
        conductance = 1 / (liquid + frozen + _HALF_STRESS)
        share = _least(_read(demand + at, inside) * hours * conductance, 1.0)
        grad_liquid = tl.where(liquid * (1 - share) <= _SOIL_CAPACITY, grad_soil, 0.0)
        grad_frozen = tl.where(frozen * (1 - share) <= _SNOW_CAPACITY, grad_snow, 0.0)
        grad_amount = _read(grad_evaporation + at, inside) * (1 / hours)
        grad_share = (grad_amount - grad_liquid) * liquid + (grad_amount - grad_frozen) * frozen
        grad_share = tl.where(share < 1, grad_share, 0.0)
        tl.store(grad_demand + at, grad_share * hours * conductance, inside)
        grad_water = (grad_amount - grad_share * conductance) * share
        grad_soil = grad_liquid * (1 - share) + grad_water
        grad_snow = tl.where(frozen > 0, grad_frozen * (1 - share) + grad_water, grad_soil)
