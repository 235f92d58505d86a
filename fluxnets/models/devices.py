"""Where estimators compute."""

import re

from fluxnets.errors import UserError
from fluxnets.models.estimator import Estimator

_BYTES_A_FIT = 6 * 2**30  # generous, since whole two-year windows take gigabytes


def choose_devices(wanted: str, kind: type[Estimator]) -> list[str]:
    """The devices to share work over, for `wanted` 'auto', 'cpu', 'cuda' (every GPU) or 'cuda:N'."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", wanted):
        raise UserError(f"device: '{wanted}' is not a device. Choose auto, cpu, cuda or cuda:N.")
    if wanted == "cpu" or not kind.uses_gpu:
        return ["cpu"]
    import torch

    present = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if wanted == "auto":
        return present or ["cpu"]
    if not present or wanted not in ("cuda", *present):
        raise UserError(f"device: {wanted} was asked for, but torch finds {len(present)} GPUs. Use the device cpu.")
    return present if wanted == "cuda" else [wanted]


def fits_at_once(gpus: list[str]) -> int:
    """One of these small networks leaves a card mostly idle, so several share it as far as its memory goes."""
    import torch

    return sum(min(max(1, torch.cuda.get_device_properties(gpu).total_memory // _BYTES_A_FIT), 8) for gpu in gpus)
