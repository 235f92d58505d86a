"""Whole jobs on a GPU against the CPU. Where there is no card the stand-in plays it, so these tests run everywhere."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import fluxnets
from fluxnets.grids.store import ForcingStore
from fluxnets.models.bundle import Bundle
from fluxnets.models.neural.estimators import FCN
from fluxnets.runtime import storage
from fluxnets.upscaling.diagnostics import TileDiagnostics
from tests.device.jobs import JOBS, SHORT_FIT, make_job, write_gappy_days
from tests.device.support import fuse_stores, teach_lightning
from tests.standin import on_standin
from tests.support import NETWORKS, quick, read, upscale

HAS_CARD = torch.cuda.is_available()
on_gpu = (lambda test: test) if HAS_CARD else on_standin
WITH_LSTM = ("lstm", "multiscale", "balanced-lstm", "blend-of-networks")  # on a card, its kernel multiplies in fp16
SITES = [f"SIM-0{number}" for number in range(1, 5)]  # reading the towers is most of a short fit
FITS = {
    **{name: quick(name, dropout=0, **SHORT_FIT) for name in NETWORKS},
    "hybrid-on-days": quick("hybrid", dropout=0, **SHORT_FIT),
    "balanced-lstm": quick("lstm", dropout=0, water_balance=True, **SHORT_FIT),
    "blend-of-networks": quick(
        "blend", parts=[quick(name, dropout=0, **SHORT_FIT)["model"] for name in ("lstm", "fcn")]
    ),
}


def equip_standin(monkeypatch):
    if not HAS_CARD:
        teach_lightning(monkeypatch)
        fuse_stores(monkeypatch)


def assert_products_agree(actual, expected, tolerance):
    for name, values in read(expected, "monthly").data_vars.items():
        np.testing.assert_allclose(read(actual, "monthly")[name], values, rtol=1e-5, atol=tolerance, err_msg=name)


def fit_first_fold(settings, towers, run, device):
    return fluxnets.train(settings, towers=towers, run=run, device=device, task=0, sites={"include": SITES})


def fit_with_a_break(settings, towers, run):
    """As `fit_first_fold` on the GPU, but stopped at its first checkpoint and begun again."""

    @contextmanager
    def stopping_after_a_checkpoint(path):
        with atomic(path) as draft:
            yield draft
        if path.suffix == ".ckpt":
            raise InterruptedError

    atomic = storage.atomic
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(storage, "atomic", stopping_after_a_checkpoint)
        fit_first_fold(settings, towers, run, "cuda")
    assert list(run.rglob("checkpoint.ckpt"))
    return fit_first_fold(settings, towers, run, "cuda")


@pytest.mark.parametrize("name", FITS)
@on_gpu
def test_a_fit_that_is_stopped_and_resumed_agrees_with_the_cpu(name, world, daily_towers, tmp_path, monkeypatch):
    equip_standin(monkeypatch)
    towers = world.towers if name in ("multiscale", "hybrid") else daily_towers
    runs = (
        fit_with_a_break(FITS[name], towers, tmp_path / "gpu"),
        fit_first_fold(FITS[name], towers, tmp_path / "cpu", "cpu"),
    )
    gpu, cpu = (pd.read_csv(run / "logs" / "0.csv")[["train_loss", "valid_loss"]] for run in runs)
    np.testing.assert_allclose(gpu, cpu, rtol=0.02 if HAS_CARD else 1e-3)


@pytest.mark.parametrize("name", ["lstm", "hybrid"])
@on_gpu
def test_a_fit_with_dropout_resumes_to_the_same_weights(name, daily_towers, tmp_path, monkeypatch):
    equip_standin(monkeypatch)
    settings = quick(name, **SHORT_FIT)
    resumed = fit_with_a_break(settings, daily_towers, tmp_path / "resumed")
    whole = fit_first_fold(settings, daily_towers, tmp_path / "whole", "cuda")
    assert len({(run / "members" / "0" / "weights.safetensors").read_bytes() for run in (resumed, whole)}) == 1


@on_gpu
def test_training_is_in_float32_though_the_user_has_chosen_tf32(daily_towers, tmp_path, monkeypatch):
    from torch import backends  # not the global `torch`: its backends could not be copied to the stand-in's process

    def loss(*arguments):
        precisions.add((backends.cuda.matmul.fp32_precision, backends.cudnn.rnn.fp32_precision))
        return stock_loss(*arguments)

    equip_standin(monkeypatch)
    precisions, stock_loss = set(), FCN.loss
    monkeypatch.setattr(FCN, "loss", loss)
    with backends.flags(fp32_precision="tf32"):
        fit_first_fold(FITS["fcn"], daily_towers, tmp_path / "run", "cuda")
    assert precisions == {("ieee", "ieee")}


@pytest.mark.parametrize("name", JOBS)
@on_gpu
def test_a_product_agrees_with_the_cpu(name, trained, daily_towers, once, tmp_path, monkeypatch):
    equip_standin(monkeypatch)
    run, forcing, options = make_job(name, trained, daily_towers, once)
    cpu, gpu = (upscale(run, forcing, tmp_path / f"{each}.zarr", device=each, **options) for each in ("cpu", "cuda"))
    assert_products_agree(gpu, cpu, 1e-2 if HAS_CARD and name in WITH_LSTM else 1e-3)


@on_gpu
def test_a_product_goes_on_from_the_state_that_the_gpu_saved(trained, tmp_path, monkeypatch):
    equip_standin(monkeypatch)
    monkeypatch.setattr(ForcingStore, "grew_from", lambda *_: True)  # these are written whole, so have no history
    shorter, longer = (write_gappy_days(tmp_path / f"{days}.zarr", days) for days in (600, 760))
    product = upscale(trained("hybrid"), shorter, tmp_path / "gpu.zarr", device="cuda")
    with mock.patch.object(
        TileDiagnostics, "go_on_from", autospec=True, side_effect=TileDiagnostics.go_on_from
    ) as went_on:
        upscale(trained("hybrid"), longer, product, device="cuda")
    assert went_on.called
    assert_products_agree(product, upscale(trained("hybrid"), longer, tmp_path / "cpu.zarr"), 1e-3)


@pytest.mark.skipif(not HAS_CARD, reason="no GPU")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_gpu_streams_beyond_65535_steps(name, trained):
    cpu, gpu = (Bundle.load(trained(name) / "members" / "0", device).estimator for device in ("cpu", "cuda:0"))
    x = cpu.scaling.x_mean * np.random.default_rng(0).uniform(0, 2, (70_000, 2, len(cpu.spec.names))).astype("f")
    np.testing.assert_allclose(gpu.stream(x)[0], cpu.stream(x)[0], atol=1e-3)
