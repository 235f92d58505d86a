"""A stand-in for a GPU: a second torch device that computes on the CPU, refuses what CUDA refuses, and counts costs.

    @on_standin
    def test_something(trained, tmp_path):
        x = torch.ones(3, device=DEVICE)
        with counting() as counts:
            x.sum().item()
        assert counts.waits == 1, counts

To fluxnets it is the only GPU, so `device="cuda"` means it. It exists only in the thread that entered `running`.
"""

import functools
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch._functorch.autograd_function import custom_function_call
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fluxnets.models import devices

DEVICE = "standin:0"
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_ALLOCATING = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_MATRIX_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv)
_ANSWERING_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # `item`, `nonzero` and such
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MOST_LSTM_STEPS = 2**16 - 1  # in one call of cuDNN


@dataclass
class Counts:
    """What some work has cost. A wait is a point at which the host stands still until the device has caught up."""

    waits_at: Counter = field(default_factory=Counter)  # by the line of fluxnets, and the reason
    operations: Counter = field(default_factory=Counter, repr=False)  # the kernels launched, by name
    uploads: int = 0  # with or without a wait
    bytes_up: int = 0
    bytes_down: int = 0
    peak_bytes: int = 0  # of the device's memory

    @property
    def waits(self):
        return self.waits_at.total()

    @property
    def launches(self):
        return self.operations.total()


_open_counts: list[Counts] = []
_bytes_held: dict[int, int] = {}  # on the device, by storage
_pinned = weakref.WeakSet()  # storages of the host
_under_way: list[tuple[torch.Tensor, torch.Tensor]] = []  # the sources of uploads since the last wait, with copies


@contextmanager
def counting():
    """Gives the `Counts` of all that the device does inside the `with`."""
    _open_counts.append(Counts(peak_bytes=sum(_bytes_held.values())))
    try:
        yield _open_counts[-1]
    finally:
        _open_counts.pop()


def on_standin(test):
    """Run a test in the one child process that has the device, since torch can never forget a device again.

    Its fixtures are copied there, so `caplog`, `capsys` and `request` are of no use.
    """

    @functools.wraps(test)
    def in_child(**fixtures):
        return _child().submit(_run_test, test, fixtures).result()

    return in_child


@functools.cache
def _child():
    return ProcessPoolExecutor(1)


def _run_test(test, fixtures):
    with running(), pytest.MonkeyPatch.context() as monkeypatch:
        return test(**fixtures | ({"monkeypatch": monkeypatch} if "monkeypatch" in fixtures else {}))


@contextmanager
def running():
    """Inside the `with`, this process has the device."""
    if not hasattr(torch, "standin"):
        _setup_privateuseone_for_python_backend("standin")
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter cannot change its class in place
    with (
        mock.patch.object(devices, "_usable_gpus", lambda: [DEVICE]),
        torch.autograd.set_multithreading_enabled(False),
        _PythonCalls(),
        _Operations(),
    ):
        yield
        _finish_uploads()


class DeviceTensor(torch.Tensor):
    """A tensor on the device. Its values are those of the CPU tensor `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held, storage = held, held.untyped_storage()
        if id(storage) not in _bytes_held:
            _bytes_held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, _bytes_held.pop, id(storage))
            for counts in _open_counts:
                counts.peak_bytes = max(counts.peak_bytes, sum(_bytes_held.copy().values()))
        return tensor

    def __repr__(self):
        return f"{self.held} on {DEVICE}"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _perform(operation, args, kwargs or {})


class _Operations(TorchDispatchMode):
    """Also catches the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _perform(operation, args, kwargs or {})


def _perform(operation, args, kwargs):
    """Check and count one of torch's operations, and then do it on the CPU."""
    tensors = []
    _map_tensors(tensors.append, (args, kwargs))
    target = kwargs.get("device")
    if not (_is_the_device(target) or any(map(_is_on_device, tensors))):
        return operation(*args, **kwargs)
    if operation.has_kernel_for_dispatch_key(_COMPOSITE):  # inference mode hands these over in one piece
        with _Operations():
            return operation._op_dk(_COMPOSITE, *args, **kwargs)
    ends_on_device = target is None or _is_the_device(target)
    if operation is aten.copy_.default:
        ends_on_device = _is_on_device(args[0])
        _count_copy(args[1], ends_on_device, non_blocking=any(args[2:]) or kwargs.get("non_blocking"))
    elif operation is aten._to_copy.default:
        _count_copy(args[0], ends_on_device, non_blocking=kwargs.get("non_blocking"))
    else:
        _count_computation(operation, args, tensors)

    held_args, held_kwargs = _map_tensors(lambda each: getattr(each, "held", each), (args, kwargs))
    results = operation(*held_args, **held_kwargs | ({"device": torch.device("cpu")} if target else {}))
    if not ends_on_device:
        return results
    changed = {id(each.held): each for each in tensors if _is_on_device(each) and operation._schema.is_mutable}
    with torch.inference_mode(args[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()):
        return _map_tensors(lambda each: changed[id(each)] if id(each) in changed else DeviceTensor(each), results)


def _count_copy(source, to_device, non_blocking=False):
    """Only an upload from pinned memory, in one piece and `non_blocking`, goes without a wait."""
    if not isinstance(source, torch.Tensor) or _is_on_device(source) == to_device:
        count_launch("copy")
        return
    for counts in _open_counts:
        counts.uploads += to_device
        counts.bytes_up += source.nbytes if to_device else 0
        counts.bytes_down += 0 if to_device else source.nbytes
    if to_device and non_blocking and source.untyped_storage() in _pinned and source.is_contiguous():
        _under_way.append((source, source.clone()))
    else:
        _wait("upload" if to_device else "download")


def _count_computation(operation, args, tensors):
    kind = operation.overloadpacket
    on_host = [tensor for tensor in tensors if not _is_on_device(tensor)]
    if kind in _INDEXING and _is_on_device(args[0]):
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        is_masked_fill = has_mask and len(on_host) == 1 and on_host[0].ndim == 0
        if not is_masked_fill:
            for tensor in on_host:
                _count_copy(tensor, to_device=True)
            if has_mask:
                _wait("mask")
    elif any(tensor.ndim for tensor in on_host) or (operation._schema.is_mutable and on_host and on_host[0] is args[0]):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    elif kind in _MATRIX_PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{operation} is not implemented for {args[0].dtype}")
    elif _ANSWERING_THE_HOST & set(operation.tags):
        _wait(kind.__name__)
    if torch.Tag.nondeterministic_seeded in operation.tags:
        torch.rand(1)  # a card has a generator of its own, whose numbers are not the CPU's
    if not (operation.is_view or kind is aten._unsafe_view or kind in _ALLOCATING):
        count_launch(kind.__name__)


def count_launch(name):
    """Count one kernel, by its `name`."""
    for counts in _open_counts:
        counts.operations[name] += 1


def _wait(reason):
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith("fluxnets."):
        frame = frame.f_back
    for counts in _open_counts:
        counts.waits_at[f"{frame.f_globals.get('__name__')}:{frame.f_lineno} {reason}"] += 1
    _finish_uploads()


def _finish_uploads():
    """A card may read an upload's source at any time until the next wait."""
    while _under_way:
        source, as_it_was = _under_way.pop()
        if source.detach().numpy().tobytes() != as_it_was.detach().numpy().tobytes():
            raise RuntimeError("Pinned memory was overwritten while its upload may have been under way")


class _PythonCalls(TorchFunctionMode):
    """The calls that torch handles before they become operations."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is custom_function_call:  # under vmap; torch would hide the calls of its rule from this mode
            with self:
                return function.dispatch(torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode, *args, **kwargs)
        if function is torch.Tensor.pin_memory:
            return _pin(args[0].clone())
        if function is torch.Tensor.is_pinned:
            return args[0].untyped_storage() in _pinned
        if kwargs.get("pin_memory"):
            return _pin(function(*args, **kwargs | {"pin_memory": False}))
        if args and _is_on_device(args[0]):
            return _call_on_device(function, args, kwargs)
        if function in (torch.tensor, torch.as_tensor, torch.asarray) and _is_the_device(kwargs.get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return function(*args, **kwargs)


def _call_on_device(function, args, kwargs):
    tensor = args[0]
    if function in (torch.Tensor.numpy, torch.Tensor.__array__):
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")
    if function is torch.Tensor.tolist:
        return tensor.cpu().tolist()
    if function is torch.Tensor.new_tensor:
        return torch.tensor(args[1], **{"dtype": tensor.dtype} | kwargs).to(DEVICE)
    if function is torch.lstm:
        return _CudnnLstm.apply(args[3:], torch.is_grad_enabled(), tensor, *args[1], *args[2])
    if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):  # CUDA too makes these tensors on the host
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        key = tuple(torch.as_tensor(part) if isinstance(part, list | range | np.ndarray) else part for part in key)
        return function(
            tensor, key, *(torch.as_tensor(v, dtype=tensor.dtype) if np.isscalar(v) else v for v in args[2:])
        )
    return function(*args, **kwargs)


class _CudnnLstm(torch.autograd.Function):
    """An LSTM over a whole series, counted as one launch, with cuDNN's refusals."""

    @staticmethod
    def forward(context, options, needs_gradients, *tensors):
        x, hidden, cell = tensors[:3]
        if not all(map(_is_on_device, tensors)):
            raise RuntimeError("Input, hidden and parameter tensors are not at the same device")
        if not (hidden.is_contiguous() and cell.is_contiguous()):
            raise RuntimeError("rnn: hx is not contiguous")
        *_, context.is_training, _, batch_first = options
        if not 0 < x.shape[batch_first] <= _MOST_LSTM_STEPS:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")
        count_launch("lstm")
        with _disable_current_modes(), torch.set_grad_enabled(needs_gradients):
            context.inputs = inputs = [tensor.held.detach().requires_grad_(needs_gradients) for tensor in tensors]
            context.outputs = torch.lstm(inputs[0], inputs[1:3], inputs[3:], *options)
            return tuple(DeviceTensor(output.detach()) for output in context.outputs)

    @staticmethod
    def backward(context, *gradients):
        if not context.is_training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        count_launch("lstm_backward")
        with _disable_current_modes():
            of_inputs = torch.autograd.grad(context.outputs, context.inputs, [each.held for each in gradients])
            return None, None, *map(DeviceTensor, of_inputs)


def _map_tensors(function, value):
    """Like torch's `tree_map_only`, which would take most of the time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, part) for part in value])
    return {key: _map_tensors(function, part) for key, part in value.items()} if isinstance(value, dict) else value


def _pin(tensor):
    _pinned.add(tensor.untyped_storage())
    return tensor


def _is_the_device(device):
    return device is not None and torch.device(device).type == "standin"


def _is_on_device(value):
    return isinstance(value, DeviceTensor)
