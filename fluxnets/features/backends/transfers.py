"""Arrays on their way to and from a torch device, with as few waits as can be; and how much the device holds."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_ALIGNMENT = 16  # bytes: every type can be read from such an address, and a card reads fastest from it
_CONSTANTS_KEPT = 256  # those of several tiles and models
_MODEST_MEMORY = 8 * 2**30  # bytes, assumed of a device that does not tell


def upload(arrays: Sequence[np.ndarray], device: str | torch.device) -> list[Tensor]:
    """Contiguous copies of `arrays` on `device`, each with its own type and shape, sent in one transfer.

    The host goes on at once, and may change the arrays. They travel in a pinned buffer, which torch hands out again
    only when the transfer is over.
    """
    starts = [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
    buffer = torch.empty(starts.pop(), dtype=torch.uint8, pin_memory=can_pin(device))
    for array, start in zip(arrays, starts, strict=True):
        np.ndarray(array.shape, array.dtype, buffer.numpy(), start)[...] = array
    sent = buffer.to(device, non_blocking=True)
    return [
        sent[start:][: array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=True)
    ]


def on_device(arrays: Sequence[Any], device: str | torch.device) -> Sequence[Tensor]:
    """`arrays` themselves if they are tensors, else their `upload`. A state begins on the host, and then stays."""
    return arrays if isinstance(arrays[0], Tensor) else upload(arrays, device)


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Copies of `tensors`, which are of one type. The host waits for the device once, unless all are empty."""
    joined = torch.cat([tensor.flatten() for tensor in tensors])
    joined = joined.cpu() if len(joined) else torch.empty(0, dtype=joined.dtype)
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


def constant(values: ArrayLike, device: str | torch.device) -> Tensor:
    """`values` on `device`, with their own type. Equal ones are uploaded only once, so never change the result."""
    array = np.asarray(values)
    return _constant(array.tobytes(), array.dtype, array.shape, torch.device(device))


@lru_cache(maxsize=_CONSTANTS_KEPT)
def _constant(content: bytes, dtype: np.dtype, shape: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # so that training can use it too
        return upload([np.frombuffer(content, dtype).reshape(shape)], device)[0]


def memory_of(device: str | torch.device) -> int:
    """The bytes that `device` holds. No card is occupied to find out."""
    if torch.device(device).type != "cuda":
        return _MODEST_MEMORY
    return int(torch.cuda.get_device_properties(device).total_memory)


@cache
def can_pin(device: str | torch.device) -> bool:
    """Whether the host can lock memory for `device` to read by itself."""
    if torch.device(device).type == "cpu":
        return False
    torch.zeros(1, device=device)  # pinning occupies the first card, unless another is already in use
    try:
        torch.empty(1, pin_memory=True)
    except RuntimeError:
        return False
    return True
