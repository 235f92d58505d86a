from functools import partial

import pytest
import torch

from fluxnets.errors import UserError
from fluxnets.models import devices
from fluxnets.models.estimator import find
from fluxnets.models.network import exact_arithmetic


@pytest.fixture
def cards(monkeypatch):
    """Four cards, of which this build of torch has code for the middle two."""
    capabilities = [(6, 1), (8, 6), (9, 0), (12, 0)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a"])


def test_only_cards_that_torch_has_code_for_are_chosen(cards, monkeypatch):
    assert devices.choose_devices("auto", find("hybrid")) == ["cuda:1", "cuda:2"]
    with pytest.raises(UserError, match="cuda:0 was asked for"):
        devices.choose_devices("cuda:0", find("hybrid"))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "compute_90"])
    assert devices.choose_devices("cuda", find("hybrid")) == ["cuda:1", "cuda:2", "cuda:3"]


def test_cards_behind_too_old_a_driver_leave_the_cpu(cards, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_devices("auto", find("hybrid")) == ["cpu"]


def test_a_model_that_cannot_use_the_gpu_says_so(caplog):
    devices._say_cpu_only.cache_clear()
    assert devices.choose_devices("auto", find("xgboost")) == ["cpu"] and not caplog.text
    assert devices.choose_devices("cuda", find("xgboost")) == ["cpu"]
    assert "xgboost cannot use a GPU" in caplog.text


def test_a_gpu_computes_in_float32_and_the_callers_choice_comes_back(request):
    operations = (torch.backends.cudnn.rnn, torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    for operation in operations:
        request.addfinalizer(partial(setattr, operation, "fp32_precision", operation.fp32_precision))
        operation.fp32_precision = "tf32"
    with exact_arithmetic("cuda:0"):
        assert {operation.fp32_precision for operation in operations} == {"ieee"}
    assert {operation.fp32_precision for operation in operations} == {"tf32"}
