from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fluxnets.errors import UserError
from fluxnets.models import devices
from fluxnets.models.devices import exact_arithmetic
from fluxnets.models.estimator import find_estimator


@pytest.fixture
def cards(monkeypatch):
    """Four cards, of which this build of torch has code for the middle two."""
    capabilities = [(6, 1), (8, 6), (9, 0), (12, 0)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a"])


def test_only_cards_that_torch_has_code_for_are_chosen(cards, monkeypatch):
    assert devices.choose_devices("auto", find_estimator("hybrid")) == ["cuda:1", "cuda:2"]
    with pytest.raises(UserError, match="cuda:0 was asked for"):
        devices.choose_devices("cuda:0", find_estimator("hybrid"))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "compute_90"])
    assert devices.choose_devices("cuda", find_estimator("hybrid")) == ["cuda:1", "cuda:2", "cuda:3"]


def test_a_device_is_chosen_by_name(cards):
    hybrid = find_estimator("hybrid")
    assert devices.choose_devices("cpu", hybrid) == ["cpu"]
    assert devices.choose_devices("cuda:2", hybrid) == ["cuda:2"]
    with pytest.raises(UserError, match="'gpu' is not a device"):
        devices.choose_devices("gpu", hybrid)


def test_each_card_takes_a_fit_for_every_6_gib_but_from_one_to_eight(monkeypatch):
    gib = {"cuda:0": 4, "cuda:1": 23, "cuda:2": 80}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(total_memory=gib[gpu] * 2**30))
    assert [devices.fits_at_once([gpu]) for gpu in gib] == [1, 3, 8]
    assert devices.fits_at_once(list(gib)) == 12


def test_cards_behind_too_old_a_driver_leave_the_cpu(cards, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_devices("auto", find_estimator("hybrid")) == ["cpu"]
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(UserError, match="Slurm gave this job a GPU"):
        devices.choose_devices("auto", find_estimator("hybrid"))


def test_a_model_that_cannot_use_the_gpu_says_so(caplog):
    devices._warn_once_of_cpu_only.cache_clear()
    assert devices.choose_devices("auto", find_estimator("xgboost")) == ["cpu"] and not caplog.text
    assert devices.choose_devices("cuda", find_estimator("xgboost")) == ["cpu"]
    assert "xgboost cannot use a GPU" in caplog.text


def test_a_gpu_computes_in_float32_and_the_callers_choice_comes_back(request):
    operations = (torch.backends.cudnn.rnn, torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    for operation in operations:
        request.addfinalizer(partial(setattr, operation, "fp32_precision", operation.fp32_precision))
        operation.fp32_precision = "tf32"
    with exact_arithmetic("cuda:0"):
        assert {operation.fp32_precision for operation in operations} == {"ieee"}
    assert {operation.fp32_precision for operation in operations} == {"tf32"}


def test_a_general_choice_of_tf32_neither_stops_lightning_nor_outlasts_itself(request):
    for operation in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        request.addfinalizer(partial(setattr, operation, "fp32_precision", operation.fp32_precision))
    with torch.backends.flags(fp32_precision="tf32"), exact_arithmetic("cuda:0"):
        assert torch.get_float32_matmul_precision() == "highest"  # Lightning asks this as it sets up a card
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.mkldnn.matmul.fp32_precision == "none"
