"""Where estimators compute."""

import logging
import re
from collections.abc import Sequence
from functools import cache

from fluxnets.errors import UserError
from fluxnets.models.estimator import Estimator, name_of

log = logging.getLogger(__name__)
_BYTES_A_FIT = 6 * 2**30  # generous, since whole two-year windows take gigabytes


def choose_devices(wanted: str, kind: type[Estimator]) -> list[str]:
    """The devices to share work over, for `wanted` 'auto', 'cpu', 'cuda' (every GPU) or 'cuda:N'."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", wanted):
        raise UserError(f"device: '{wanted}' is not a device. Choose auto, cpu, cuda or cuda:N.")
    if wanted.startswith("cuda") and not kind.uses_gpu:
        _say_cpu_only(kind)
    if wanted == "cpu" or not kind.uses_gpu:
        return ["cpu"]
    present = _usable_gpus()
    if wanted == "auto":
        return present or ["cpu"]
    if not present or wanted not in ("cuda", *present):
        raise UserError(f"device: {wanted} was asked for, but torch finds {len(present)} GPUs. Use the device cpu.")
    return present if wanted == "cuda" else [wanted]


def _usable_gpus() -> list[str]:
    """The cards that both the driver and this build of torch can use. No card is occupied to find out."""
    import torch

    if not torch.cuda.is_available():
        return []
    numbers, built_for = range(torch.cuda.device_count()), torch.cuda.get_arch_list()
    return [f"cuda:{number}" for number in numbers if _runs_on(built_for, torch.cuda.get_device_capability(number))]


def _runs_on(built_for: Sequence[str], card: tuple[int, int]) -> bool:
    """Machine code (`sm_80`) runs on later cards of its own major version, and PTX (`compute_80`) on any later card."""
    matches = (re.match(r"(sm|compute)_(\d+)(\d)", name) for name in built_for)
    builds = [(found[1], (int(found[2]), int(found[3]))) for found in matches if found]
    if not builds:  # as for AMD's cards, which are named otherwise
        return True
    return any(version <= card and (kind == "compute" or version[0] == card[0]) for kind, version in builds)


@cache
def _say_cpu_only(kind: type[Estimator]) -> None:
    log.warning("%s cannot use a GPU, and runs on the CPU", name_of(kind))


def fits_at_once(gpus: list[str]) -> int:
    """One of these small networks leaves a card mostly idle, so several share it as far as its memory goes."""
    import torch

    return sum(min(max(1, torch.cuda.get_device_properties(gpu).total_memory // _BYTES_A_FIT), 8) for gpu in gpus)
