"""Arrays on their way to a torch device, without making the host wait for it; and how much the device can hold."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes: every type can be read from such an address, and a card reads fastest from it
_MODEST_MEMORY = 8 * 2**30  # bytes, assumed of a device that does not tell


def upload(arrays: Sequence[np.ndarray], device: str | torch.device) -> list[Tensor]:
    """Contiguous copies of `arrays` on `device`, each with its own type and shape, sent in one transfer.

    The host goes on at once, and may change the arrays. They travel in a pinned buffer, which torch hands out again
    only when the transfer is over.
    """
    starts = [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
    buffer = torch.empty(starts.pop(), dtype=torch.uint8, pin_memory=_can_pin(torch.device(device)))
    for array, start in zip(arrays, starts, strict=True):
        np.ndarray(array.shape, array.dtype, buffer.numpy(), start)[...] = array
    sent = buffer.to(device, non_blocking=True)
    return [
        sent[start:][: array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=True)
    ]


def memory_of(device: str | torch.device) -> int:
    """The bytes that `device` holds. No card is occupied to find out."""
    if torch.device(device).type != "cuda":
        return _MODEST_MEMORY
    return int(torch.cuda.get_device_properties(device).total_memory)


@cache
def _can_pin(device: torch.device) -> bool:
    """Whether the host can lock memory for `device` to read by itself."""
    if device.type == "cpu":
        return False
    torch.zeros(1, device=device)  # pinning occupies the first card, unless another is already in use
    try:
        torch.empty(1, pin_memory=True)
    except RuntimeError:
        return False
    return True
