"""Three ways to test a Triton kernel: under the interpreter, on a card if there is one, and compiled for any card."""

import functools
import importlib.util
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from joblib.externals.loky import ProcessPoolExecutor

CARDS = {
    "A100": SimpleNamespace(major=8, minor=0, shared_memory_per_block_optin=163 * 1024),
    "A40": SimpleNamespace(major=8, minor=6, shared_memory_per_block_optin=99 * 1024),
    "H100": SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=227 * 1024),
}
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def interpreted_and_on_a_card(test):
    """Run a test with the `device` cpu, where Triton interprets its kernels as for an H100, and with cuda.

    Triton chooses its interpreter on being imported, so that needs a process of its own.
    """

    @needs_triton
    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_card)], ids=["interpreted", "card"])
    @functools.wraps(test)
    def either(**arguments):
        if arguments["device"] == "cpu":
            return _interpreter().submit(_interpret, test, arguments).result()
        return test(**arguments)

    return either


@functools.cache
def _interpreter():
    return ProcessPoolExecutor(1, env={"TRITON_INTERPRET": "1"})


def _interpret(test, arguments):
    with pytest.MonkeyPatch.context() as monkeypatch, np.errstate(all="ignore"):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: CARDS["H100"])
        test(**arguments | ({"monkeypatch": monkeypatch} if "monkeypatch" in arguments else {}))


def compile_for(card, work, folder):
    """Call `work`, but only compile what it launches, as for the `card` of that name. Nothing is computed.

    Returns:
        For each different kernel, its `ptx`, its `shared` bytes, and the bytes of registers `spilled` by a thread.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 10 * CARDS[card].major + CARDS[card].minor, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: card, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    kernels, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: CARDS[card])
        work()

    def describe(kernel):
        (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"])
        spilled = int(re.search(rb"STACK:(\d+)", usage)[1])
        return SimpleNamespace(ptx=kernel.asm["ptx"], shared=kernel.metadata.shared, spilled=spilled)

    return list(map(describe, kernels.values()))
