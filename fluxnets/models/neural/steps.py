"""What fitting and adapting a network share: repeatable arithmetic, and what passes in and out of an optimiser step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from fluxnets.models.devices import exact_arithmetic, torch_threads

Parts = Sequence[Tensor | None]
"""The arrays of one optimiser step, as tensors."""
_LONGEST_GRADIENT = 1.0  # its norm over all weights of a network; a longer one is shortened
_NOT_ZERO = 1e-6  # added to a norm before dividing by it


@contextmanager
def repeatable(seed: int, threads: int, device: str) -> Iterator[None]:
    """Fix what would make two fits on `device` differ, then put back the caller's random state and threads."""
    with torch.random.fork_rng(gpu_numbers(device)), torch_threads(threads), exact_arithmetic(device):
        torch.manual_seed(seed)
        yield


def as_tensors(batch: tuple) -> Parts:
    """The arrays of one optimiser step as tensors on the host. A part that is None stays so."""
    return [None if part is None else torch.as_tensor(part) for part in batch]


def clip_gradients(weights_of_fits: Sequence[Sequence[Tensor]]) -> None:
    """As `nn.utils.clip_grad_norm_` for each fit's weights, with the norms taken at once. The networks are alike."""
    gradients = [[weight.grad for weight in weights if weight.grad is not None] for weights in weights_of_fits]
    norms = torch.stack(torch._foreach_norm(list(chain(*gradients))))
    totals = torch.linalg.vector_norm(rearrange(norms, "(fit weight) -> fit weight", fit=len(gradients)), dim=1)
    factors = (_LONGEST_GRADIENT / (totals + _NOT_ZERO)).clamp(max=1)
    for of_fit, factor in zip(gradients, factors, strict=True):
        torch._foreach_mul_(of_fit, factor)


def detached_tensors(state: Any) -> tuple[Tensor, ...]:
    """The tensors of a state, in order, however its tuples are nested."""
    if isinstance(state, Tensor):
        return (state.detach(),)
    return tuple(tensor for part in state or () for tensor in detached_tensors(part))


def gpu_numbers(device: str) -> list[int]:
    """The number of the card that `device` names; none for the CPU."""
    return [torch.device(device).index or 0] if device.startswith("cuda") else []
