"""Where estimators compute."""

import re

from fluxnets.errors import UserError
from fluxnets.models.estimator import Estimator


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
