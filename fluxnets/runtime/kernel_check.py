"""The check that guards every GPU kernel: on first use on a card, it must agree with stock torch and be faster.

Both are run on a real call. A kernel that loses, or cannot be compiled or launched, leaves the work to stock torch.
"""

import logging
import os
import pkgutil
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fluxnets.errors import UserError

log = logging.getLogger(__name__)
KERNEL_DEVICES = ("cuda",)
_GROWTH = 4  # a call this many times larger than the one checked is checked again, since a small one proves little
_TIMINGS = 2  # the quicker counts, in case other work held the card up
_WORST_OVER_TYPICAL = 10  # how much further than the tolerance one value in millions may stray


class KernelVerdict(NamedTuple):
    """What one check found.

    Attributes:
        kernel, device: Their names.
        size: The number of values in the call's first tensor.
        outcome: `used`, or why not: `slower`, `wrong` or `failed`.
        finding: The difference and the two times, or the error, in words.
    """

    kernel: str
    device: str
    size: int
    outcome: str
    finding: str


_verdicts: dict[Hashable, KernelVerdict] = {}
_checking = threading.Lock()  # one check at a time, so that none slows another


def verdicts() -> list[KernelVerdict]:
    """What this process has decided so far: the latest verdict for each kernel, card and variant."""
    return list(_verdicts.copy().values())


def kernels_are_on() -> bool:
    """False if the environment has `FLUXNETS_KERNELS=off`."""
    switch = os.environ.get("FLUXNETS_KERNELS") or "on"
    if switch not in ("on", "off"):
        raise UserError(f"The environment variable FLUXNETS_KERNELS is '{switch}'. Set it to on or off.")
    return switch == "on"


class CheckedKernel:
    """Called like `plain`. On a card where the kernel has won its check, the kernel does the work.

    Args:
        plain: Stock torch. It changes no argument, draws no random numbers, and returns tensors, perhaps in tuples.
            Its first tensor tells the call's device and size. The gradients of its first result are checked too.
        kernel: `module:function`, with the same arguments. It is imported on first use, so Triton may be missing.
        tolerance: How far each result may differ, as a share of its root mean square.
        variant: From the arguments, whatever makes the kernel run other code, such as a module's width. Each variant
            is checked anew, and so is each value of an argument that is a plain number.
        sample: From the arguments, smaller ones for the check, where `plain` would take too long over all.
        fallback: Does the work of a kernel that has lost, if `plain` is too slow for that.
    """

    def __init__(
        self,
        plain: Callable,
        kernel: str,
        *,
        tolerance: float = 1e-5,
        variant: Callable[..., Hashable] | None = None,
        sample: Callable[..., Sequence[Any]] | None = None,
        fallback: Callable | None = None,
    ) -> None:
        self.plain, self.kernel, self.tolerance, self.variant = plain, kernel, tolerance, variant
        self.sample, self.fallback = sample, fallback or plain

    def __call__(self, *arguments: Any) -> Any:
        series = _tensors(arguments)[0]
        if series.device.type not in KERNEL_DEVICES or not series.numel() or not kernels_are_on():
            return self.plain(*arguments)
        with_gradients = torch.is_grad_enabled() and any(map(_requires_gradient, arguments))
        options = tuple(value for value in arguments if isinstance(value, bool | int | float))
        key = self.kernel, series.device, with_gradients, options, self.variant and self.variant(*arguments)
        with torch.cuda.device_of(series):  # Triton launches on the current card, wherever the tensors are
            if _is_due(key, series):
                if series.is_cuda and torch.cuda.is_current_stream_capturing():  # a check waits, and a graph cannot
                    return self.plain(*arguments)
                with _checking:
                    if _is_due(key, series):
                        sample = self.sample(*arguments) if self.sample else arguments
                        self._record(key, series, *self._check(sample, series.device))
            if _verdicts[key].outcome == "used":
                try:
                    return pkgutil.resolve_name(self.kernel)(*arguments)
                except Exception as error:  # Triton compiles anew for some sizes
                    self._record(key, series, "failed", _describe(error))
        return self.fallback(*arguments)

    def _check(self, arguments: Sequence[Any], device: torch.device) -> tuple[str, str]:
        """The outcome and the finding. The first run of each is not timed, since it compiles and allocates."""
        try:
            kernel = pkgutil.resolve_name(self.kernel)
            results = _results(kernel, arguments)
        except Exception as error:
            return "failed", _describe(error)
        difference = _difference(results, _results(self.plain, arguments))
        finding = f"it differs by {difference:.1e}, where {self.tolerance:.0e} is allowed"
        if not difference <= self.tolerance:
            return "wrong", finding
        del results
        seconds, plain_seconds = (_seconds(function, arguments, device) for function in (kernel, self.plain))
        finding += f", and takes {1e3 * seconds:.3g} ms against {1e3 * plain_seconds:.3g} ms"
        return "used" if seconds < plain_seconds else "slower", finding

    def _record(self, key: Hashable, series: Tensor, outcome: str, finding: str) -> None:
        """Keep a verdict, and say once why a kernel is not used on a card."""
        verdict = KernelVerdict(self.kernel, str(series.device), series.numel(), outcome, finding)
        alike = (old for old in verdicts() if (old.kernel, old.device) == (verdict.kernel, verdict.device))
        if outcome != "used" and all(old.outcome != outcome for old in alike):
            message = "On %s, stock torch takes the place of the kernel %s (%s: %s)"
            level = logging.INFO if outcome == "slower" else logging.WARNING
            log.log(level, message, verdict.device, self.kernel.partition(":")[2], outcome, finding)
        _verdicts[key] = verdict


def _is_due(key: Hashable, series: Tensor) -> bool:
    """Whether a call is to be checked. A kernel that was wrong or failed gets no second chance."""
    verdict = _verdicts.get(key)
    return verdict is None or (verdict.outcome in ("used", "slower") and series.numel() > _GROWTH * verdict.size)


def _results(function: Callable, arguments: Sequence[Any]) -> list[Tensor]:
    """The tensors that `function` returns, and any gradients. The caller's own graph is left alone."""
    arguments = [value.detach().requires_grad_() if _requires_gradient(value) else value for value in arguments]
    results = _tensors(function(*arguments))
    inputs = list(filter(_requires_gradient, arguments))
    if inputs and results[0].requires_grad:
        # Uneven weights show a gradient that went to the wrong step or place.
        weights = torch.arange(results[0].numel(), device=results[0].device).cos().view_as(results[0])
        results += torch.autograd.grad(results[0], inputs, weights)
    return [result.detach() for result in results]


def _difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative difference of any result. It is NaN if the two have their gaps in other places."""
    if [(part.shape, part.dtype) for part in results] != [(part.shape, part.dtype) for part in expected]:
        return torch.inf
    differences = []
    for result, truth in zip(results, expected, strict=True):
        is_same = (result == truth) | (result.isnan() & truth.isnan())
        if not is_same.all():
            error, size = torch.where(is_same, 0, result - truth).abs(), truth.nan_to_num(0, 0, 0).abs()
            differences += [error.norm() / size.norm(), error.max() / size.max() / _WORST_OVER_TYPICAL]
    return torch.tensor([0.0, *map(float, differences)]).max().item()


def _seconds(function: Callable, arguments: Sequence[Any], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    timings = []
    for _ in range(_TIMINGS):
        start = now()
        _results(function, arguments)
        timings.append(now() - start)
    return min(timings)


def _tensors(values: Any) -> list[Tensor]:
    """All tensors in nested tuples and lists."""
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _requires_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _describe(error: Exception) -> str:
    """An error in one line. Triton's messages quote the source first, and give the cause last."""
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"
