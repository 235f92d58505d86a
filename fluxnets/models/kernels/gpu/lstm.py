"""The LSTMs of all members on a GPU: one launch takes a layer, with any head, through a whole block of time.

The matrix products take fp16 and sum in float32. The cell state and the head are float32. The gates come from
exponentials, since the bias of a card's own quick tanh would add up to some percent of a year's total.
"""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from fluxnets.models.neural.modules import LSTMState
from fluxnets.models.neural.stacked import StackedLinear, StackedLSTM, StackedLSTMCore

_TILE = 16  # tensor cores multiply no smaller matrices; each warp computes this many units
_WIDEST = 256  # units or inputs; one gate's weights for any more would fit no card's shared memory
_MOST_BETWEEN_LAYERS = 2**28  # values that one layer hands to the next at a time: half a gigabyte
_INPUT_GATE, _FORGET_GATE, _CANDIDATE, _OUTPUT_GATE = map(tl.constexpr, range(4))  # in torch's order
_LARGEST_INPUT = tl.constexpr(2.0**15)  # fp16 ends at twice this
_SIGMOID_FACTOR = -math.log2(math.e)
_TANH_FACTOR = tl.constexpr(2 * _SIGMOID_FACTOR)
"""With the argument times its factor as `z`, a sigmoid is 1 / (1 + 2^z), and a tanh is (1 - 2^z) / (1 + 2^z)."""
_SATURATED = tl.constexpr(30.0)  # from this `z` on, a tanh is -1 in float32


class PackedLayer(NamedTuple):
    """One layer's weights, times their gates' factors, and padded with zeros to powers of two."""

    from_input: Tensor  # fp16 (member, gate, unit, input)
    from_hidden: Tensor  # fp16 (member, gate, unit, unit)
    bias: Tensor  # (member, gate, unit)


_packed: WeakKeyDictionary[StackedLSTMCore, list[PackedLayer]] = WeakKeyDictionary()


def run_lstm(module: StackedLSTM, x: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
    """As `StackedLSTM.forward`, without gradients."""
    return run_lstm_core(module.core, x, state, module.head)


def run_lstm_core(
    core: StackedLSTMCore, x: Tensor, state: LSTMState | None = None, head: StackedLinear | None = None
) -> tuple[Tensor, LSTMState]:
    """As `StackedLSTMCore.forward`, without gradients. With a `head`, its outputs take the place of the units'."""
    if core not in _packed:
        _packed[core] = [_pack(core, layer) for layer in range(core.cores[0].num_layers)]
    layers, width = _packed[core], core.cores[0].hidden_size
    members, steps, places, _ = x.shape
    if state is None:
        state = LSTMState(*(x.new_zeros(members, len(layers), places, width) for _ in range(2)))
    else:
        state = LSTMState(*(part.clone(memory_format=torch.contiguous_format) for part in state))
    piece_steps = steps if len(layers) == 1 else max(1, _MOST_BETWEEN_LAYERS // (members * places * width))
    pieces = []
    for piece in x.split(piece_steps, dim=1):
        for number in range(len(layers)):
            piece = _run_layer(layers, number, piece, state, head if number + 1 == len(layers) else None)
        pieces.append(piece)
    return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0], state


def _pack(core: StackedLSTMCore, layer: int) -> PackedLayer:
    def by_gate(name: str) -> Tensor:
        """`(member, gate, unit, column)`."""
        weights = torch.stack([getattr(lstm, f"{name}_l{layer}").detach() for lstm in core.cores])
        weights = weights.view(len(weights), 4, core.cores[0].hidden_size, -1) * _SIGMOID_FACTOR
        weights[:, _CANDIDATE.value] *= 2  # it is a tanh
        more_units, more_columns = (_padded(size) - size for size in weights.shape[2:])
        return torch.nn.functional.pad(weights, (0, more_columns, 0, more_units))

    bias = (by_gate("bias_ih") + by_gate("bias_hh"))[..., 0].contiguous()
    return PackedLayer(by_gate("weight_ih").half(), by_gate("weight_hh").half(), bias)


def _padded(size: int) -> int:
    if size > _WIDEST:
        raise ValueError(f"it takes at most {_WIDEST} units or inputs, not {size}")
    return max(_TILE, triton.next_power_of_2(size))


def _run_layer(
    layers: list[PackedLayer], number: int, x: Tensor, state: LSTMState, head: StackedLinear | None
) -> Tensor:
    """The outputs `(member, time, place, output)` of the layer with this `number`. Its part of `state` moves on."""
    members, steps, places, inputs = x.shape
    width, (padded_width, padded_inputs) = state.cell.shape[-1], layers[number].from_input.shape[2:]
    outputs = width if head is None else head.bias.shape[1]
    y = x.new_empty(members, steps, places, outputs, dtype=torch.half if number + 1 < len(layers) else torch.float32)
    shape = _launch_shape(padded_width, padded_inputs, torch.cuda.get_device_properties(x.device))
    _layer[triton.cdiv(places, shape["PLACES"]), members](
        x.contiguous(),
        *layers[number],
        None if head is None else head.weight.contiguous(),
        None if head is None else head.bias.contiguous(),
        *state,
        y,
        steps,
        places,
        number,
        len(layers),
        inputs,
        width,
        outputs,
        PADDED_INPUTS=padded_inputs,
        PADDED_WIDTH=padded_width,
        **shape,
    )
    return y


def _launch_shape(width: int, inputs: int, card: Any) -> dict[str, int]:
    """The places in a program, its warps, and whether its weights stay in shared memory or are read at each step."""
    # As many places as the registers hold. Hopper has room for more, as it multiplies straight from shared memory.
    places = 64 if card.major == 9 and width == 128 else 32
    weight_bytes, working_bytes = 4 * width * (width + inputs) * 2, places * (width + inputs) * 4
    weights_stay = weight_bytes + working_bytes <= card.shared_memory_per_block_optin
    if not weights_stay:
        places //= 2  # the weights then pass through registers too
    return {"PLACES": places, "WEIGHTS_STAY": weights_stay, "num_warps": min(width // _TILE, 8), "num_stages": 1}


@triton.jit
def _read_gate(pointers: tl.tuple, gate: tl.constexpr) -> tl.tuple:
    """One gate's weights, from `pointers` to the first gate's."""
    from_input, from_hidden, bias = pointers
    return (
        tl.load(from_input + gate * from_input.numel),
        tl.load(from_hidden + gate * from_hidden.numel),
        tl.load(bias + gate * bias.numel),
    )


@triton.jit
def _read_gates(pointers: tl.tuple) -> tl.tuple:
    return _read_gate(pointers, 0), _read_gate(pointers, 1), _read_gate(pointers, 2), _read_gate(pointers, 3)


@triton.jit
def _gate(
    weights: tl.tuple, gate: tl.constexpr, x: tl.tensor, scale: tl.tensor, h: tl.tensor, AT_HAND: tl.constexpr
) -> tl.tensor:
    """A gate's `z` `(unit, place)`. The `weights` are those of all gates if they are at hand, and else pointers."""
    from_input, from_hidden, bias = weights[gate] if AT_HAND else _read_gate(weights, gate)
    return tl.dot(from_hidden, h, tl.dot(from_input, x) * scale + bias)


@triton.jit
def _sigmoid_times_tanh(sigmoid_z: tl.tensor, tanh_z: tl.tensor) -> tl.tensor:
    """The two share one division, since exponentials and divisions are what limits the kernel's speed."""
    power = tl.exp2(tl.minimum(tanh_z, _SATURATED))
    return (1 - power) / ((1 + power) * (1 + tl.exp2(sigmoid_z)))


@triton.jit(do_not_specialize=["steps", "places"])
def _layer(
    x: tl.tensor,
    from_input: tl.tensor,
    from_hidden: tl.tensor,
    bias: tl.tensor,
    head_weight: tl.tensor,
    head_bias: tl.tensor,
    hidden: tl.tensor,
    cell: tl.tensor,
    y: tl.tensor,
    steps: tl.int64,
    places: tl.int64,
    LAYER: tl.constexpr,
    LAYERS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    WEIGHTS_STAY: tl.constexpr,
) -> None:
    """Take some places of one member through all steps. Places are columns, so that each warp has its own units."""
    member = tl.program_id(1).to(tl.int64)
    place = tl.program_id(0).to(tl.int64) * PLACES + tl.arange(0, PLACES)[None, :]
    unit, feature = tl.arange(0, PADDED_WIDTH)[:, None], tl.arange(0, PADDED_INPUTS)[:, None]
    is_place = place < places
    is_unit = is_place & (unit < WIDTH)

    row = member * 4 * PADDED_WIDTH + unit
    from_input += row * PADDED_INPUTS + tl.arange(0, PADDED_INPUTS)
    from_hidden += row * PADDED_WIDTH + tl.arange(0, PADDED_WIDTH)
    pointers = from_input, from_hidden, bias + row
    weights = _read_gates(pointers) if WEIGHTS_STAY else pointers

    in_state = ((member * LAYERS + LAYER) * places + place) * WIDTH + unit
    h, c = tl.load(hidden + in_state, is_unit, 0.0).to(tl.float16), tl.load(cell + in_state, is_unit, 0.0)
    at = member * steps * places + place
    for _ in range(steps):
        now = tl.load(x + at * INPUTS + feature, is_place & (feature < INPUTS), 0.0).to(tl.float32)
        # A place's inputs are scaled down if fp16 cannot hold them, and their product is scaled up again.
        scale = tl.maximum(tl.max(tl.abs(now), axis=0, keep_dims=True) / _LARGEST_INPUT, 1.0)
        now = (now / scale).to(tl.float16)

        input_z = _gate(weights, _INPUT_GATE, now, scale, h, WEIGHTS_STAY)
        added = _sigmoid_times_tanh(input_z, _gate(weights, _CANDIDATE, now, scale, h, WEIGHTS_STAY))
        c = c / (1 + tl.exp2(_gate(weights, _FORGET_GATE, now, scale, h, WEIGHTS_STAY))) + added
        result = _sigmoid_times_tanh(_gate(weights, _OUTPUT_GATE, now, scale, h, WEIGHTS_STAY), c * _TANH_FACTOR)
        h = result.to(tl.float16)

        if head_weight is None:
            tl.store(y + at * WIDTH + unit, result, is_unit)
        else:
            for output in range(OUTPUTS):
                weight = tl.load(head_weight + (member * OUTPUTS + output) * WIDTH + unit, unit < WIDTH, 0.0)
                total = tl.sum(result * weight, axis=0, keep_dims=True) + tl.load(head_bias + member * OUTPUTS + output)
                tl.store(y + at * OUTPUTS + output, total, is_place)
        at += places
    tl.store(hidden + in_state, h, is_unit)
    tl.store(cell + in_state, c, is_unit)
