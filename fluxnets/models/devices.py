"""Where estimators compute, and how torch is set up there. Torch is imported only once it is needed."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from fluxnets.errors import UserError
from fluxnets.models.estimator import Estimator, name_of

log = logging.getLogger(__name__)
_BYTES_PER_FIT = 6 * 2**30  # generous, since whole two-year windows take gigabytes
_MOST_FITS_PER_GPU = 8


def choose_devices(wanted: str, kind: type[Estimator]) -> list[str]:
    """The devices to share work over.

    Args:
        wanted: `auto`, `cpu`, `cuda` for every GPU, or `cuda:N`.
        kind: The model's class. One that cannot use a GPU gets the CPU, whatever is wanted.

    Returns:
        `["cpu"]`, or names such as `cuda:0`.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", wanted):
        raise UserError(f"device: '{wanted}' is not a device. Choose auto, cpu, cuda or cuda:N.")
    if wanted.startswith("cuda") and not kind.uses_gpu:
        _warn_once_of_cpu_only(kind)
    if wanted == "cpu" or not kind.uses_gpu:
        return ["cpu"]
    gpus = _usable_gpus()
    if wanted == "auto" and not gpus and os.environ.get("SLURM_JOB_GPUS"):
        raise UserError(
            "Slurm gave this job a GPU, but torch can use none. Install torch for CUDA, or use the device cpu."
        )
    if wanted == "auto":
        return gpus or ["cpu"]
    if not gpus or wanted not in ("cuda", *gpus):
        raise UserError(f"device: {wanted} was asked for, but torch finds {len(gpus)} GPUs. Use the device cpu.")
    return gpus if wanted == "cuda" else [wanted]


def fits_at_once(gpus: list[str]) -> int:
    """How many fits these GPUs take together. A small network leaves a card mostly idle, so several share one."""
    from fluxnets.features.backends.transfers import memory_of

    room = [memory_of(gpu) // _BYTES_PER_FIT for gpu in gpus]
    return sum(min(max(1, fits), _MOST_FITS_PER_GPU) for fits in room)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Compute on `count` CPU threads, then leave the caller's number as it was."""
    import torch

    before = torch.get_num_threads()
    if count == before:  # setting it empties oneDNN's cache of compiled kernels
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def exact_arithmetic(device: str) -> Iterator[None]:
    """If `device` is a GPU, have cuDNN and matrix products compute in float32 rather than TF32, and repeatably."""
    import torch

    if device == "cpu":
        yield
        return
    backends: Any = torch.backends
    cudnn = backends.cudnn
    # The last is the CPU's. On a card, Lightning asks torch for the precision of all products, which it refuses to give
    # while that one is TF32.
    operations = (cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
    with backends.flags(fp32_precision="none"):  # or the general setting would become each one's own, and stay
        precisions = [operation.fp32_precision for operation in operations]
    was_deterministic = cudnn.deterministic
    for operation in operations:
        operation.fp32_precision = "ieee"
    cudnn.deterministic = True
    try:
        yield
    finally:
        cudnn.deterministic = was_deterministic
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision


def _usable_gpus() -> list[str]:
    """The cards that both the driver and this build of torch can use. No card is occupied to find out."""
    import torch

    if not torch.cuda.is_available():
        return []
    numbers, built_for = range(torch.cuda.device_count()), torch.cuda.get_arch_list()
    return [f"cuda:{number}" for number in numbers if _runs_on(built_for, torch.cuda.get_device_capability(number))]


def _runs_on(built_for: Sequence[str], card: tuple[int, int]) -> bool:
    """Machine code (`sm_80`) runs on later cards of its own major version, and PTX (`compute_80`) on any later card."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for))
    for code, major, minor in builds:
        if (int(major), int(minor)) <= card and (code == "compute" or int(major) == card[0]):
            return True
    return not builds  # AMD's builds are named otherwise, and are trusted


@cache
def _warn_once_of_cpu_only(kind: type[Estimator]) -> None:
    log.warning("%s cannot use a GPU, and runs on the CPU", name_of(kind))
