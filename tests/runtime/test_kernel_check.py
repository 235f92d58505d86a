"""The first-use check, with the CPU in the place of a card and functions in the place of kernels."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from fluxnets.runtime import kernel_check
from fluxnets.runtime.kernel_check import CheckedKernel, verdicts

X = torch.linspace(1, 2, 10_000)


@pytest.fixture
def checked(monkeypatch, caplog):
    """From a kernel to its `CheckedKernel` for `torch.sqrt`, and a list of what ran. Time passes only in those two."""
    clock, calls = SimpleNamespace(now=0), []
    caplog.set_level(logging.INFO, kernel_check.log.name)
    monkeypatch.setattr(kernel_check, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    monkeypatch.setattr(kernel_check, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def timed(name, function, seconds):
        def run(x):
            clock.now += seconds
            calls.append(name)
            return function(x)

        return run

    def make(kernel, seconds=1, **options):
        monkeypatch.setitem(sys.modules, "made_up", SimpleNamespace(root=timed("kernel", kernel, seconds)))
        return CheckedKernel(timed("plain", torch.sqrt, 2), "made_up:root", **options), calls

    return make


def outcomes():
    return [verdict.outcome for verdict in verdicts()]


def last_is(value):
    return lambda x: torch.cat([x[:-1].sqrt(), torch.tensor([value])])


def test_a_kernel_that_agrees_and_is_faster_is_checked_once_and_then_runs_alone(checked, caplog):
    root, calls = checked(lambda x: x.sqrt() * (1 + 1e-6))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(root, [X] * 8))
    assert outcomes() == ["used"] and calls.count("plain") == 3 and calls.count("kernel") == 3 + 8
    assert not caplog.records


@pytest.mark.parametrize(
    ("kernel", "seconds", "outcome"),
    [
        (lambda x: x.sqrt() * 1.0001, 1, "wrong"),
        (last_is(1.415), 1, "wrong"),
        (last_is(torch.nan), 1, "wrong"),
        (lambda x: x.sqrt()[None], 1, "wrong"),
        (lambda x: x**0.5, 3, "slower"),
        (lambda x: x.view(7, 7), 1, "failed"),
    ],
)
def test_a_kernel_that_loses_leaves_the_work_to_stock_torch(checked, caplog, kernel, seconds, outcome):
    root, calls = checked(kernel, seconds)
    assert torch.equal(root(X), X.sqrt())
    calls.clear()
    root(X)
    assert calls == ["plain"] and outcomes() == [outcome]
    (line,) = caplog.messages
    assert "stock torch" in line and outcome in line and "\n" not in line


def test_a_kernel_that_cannot_be_imported_is_named_once(checked, caplog):
    root = CheckedKernel(torch.sqrt, "no_such_package:root", variant=len)
    assert torch.equal(root(X), X.sqrt()) and torch.equal(root(X[1:]), X[1:].sqrt())
    (line,) = caplog.messages
    assert outcomes() == ["failed", "failed"] and "No module named 'no_such_package'" in line


def test_a_kernel_that_fails_later_is_given_up(checked):
    root, _ = checked(lambda x: x.sqrt().view(len(X)))
    root(X)
    assert outcomes() == ["used"]
    assert torch.equal(root(X[1:]), X[1:].sqrt()) and outcomes() == ["failed"]


def test_a_much_larger_call_is_checked_again(checked):
    root, _ = checked(lambda x: x.sqrt() + (len(x) > 100))
    root(X[:5])
    assert outcomes() == ["used"]
    assert torch.equal(root(X), X.sqrt()) and outcomes() == ["wrong"]


@pytest.mark.parametrize(
    ("kernel", "outcome"), [(torch.sqrt, "used"), (lambda x: x + (x.sqrt() - x).detach(), "wrong")]
)
def test_gradients_are_checked_and_the_callers_are_left_alone(checked, kernel, outcome):
    root, _ = checked(kernel)
    x, random_state = X.clone().requires_grad_(), torch.get_rng_state()
    with torch.inference_mode():
        root(x)
    y = root(x * 4)
    assert outcomes() == ["used", outcome] and x.grad is None and torch.equal(torch.get_rng_state(), random_state)
    y.sum().backward()
    torch.testing.assert_close(x.grad, X.rsqrt())


def test_nothing_is_checked_with_kernels_off_or_away_from_a_card(checked, monkeypatch):
    root, calls = checked(torch.sqrt)
    with monkeypatch.context() as patch:
        patch.setattr(kernel_check, "KERNEL_DEVICES", ("cuda",))
        root(X)
    monkeypatch.setenv("FLUXNETS_KERNELS", "off")
    root(X)
    assert calls == ["plain", "plain"] and not verdicts()
