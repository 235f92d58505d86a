import numpy as np
import pandas as pd
import pytest
import torch

import fluxnets
from fluxnets.models.bundle import Bundle
from tests.support import NETWORKS, quick, read

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.parametrize("name", NETWORKS),
]


def test_training_and_upscaling_on_a_gpu_agree_with_the_cpu(name, world, tmp_path):
    settings = {**quick(name, dropout=0), "towers": world.towers}
    runs = {device: fluxnets.train(settings, run=tmp_path / device, device=device) for device in ("cpu", "cuda")}
    losses = {device: pd.read_csv(run / "logs" / "0.csv")["valid_loss"] for device, run in runs.items()}
    np.testing.assert_allclose(losses["cuda"], losses["cpu"], rtol=0.02)
    maps = {
        device: read(
            fluxnets.upscale(runs["cuda"], world.forcing, tmp_path / f"{device}.zarr", device=device), "monthly"
        )
        for device in runs
    }
    np.testing.assert_allclose(maps["cuda"]["ET_members"], maps["cpu"]["ET_members"], atol=1e-3)


def test_a_gpu_streams_beyond_65535_steps(name, trained):
    cpu, gpu = (Bundle.load(trained(name) / "members" / "0", device).estimator for device in ("cpu", "cuda:0"))
    x = cpu.scaling.x_mean * np.random.default_rng(0).uniform(0, 2, (70_000, 2, len(cpu.spec.names))).astype("f")
    np.testing.assert_allclose(gpu.stream(x)[0], cpu.stream(x)[0], atol=1e-3)
