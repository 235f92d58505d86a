"""A plain Lightning loop on whole two-year windows: `python -m benchmarks.baselines.lightning_loop SITES MODEL OUT`."""

import logging
import sys
import warnings
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.baselines import recipe
from benchmarks.baselines.networks import NETWORKS
from benchmarks.baselines.recipe import YEAR, Curve, Site


class Windows(Dataset):
    """Those that start at midnight and have a target in their second year."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        self.starts = [
            (number, start)
            for number, (_, y) in enumerate(sites)
            for seen in [np.append(0, np.cumsum(~np.isnan(y[:, 0])))]
            for start in range(0, len(y) - 2 * YEAR + 1, 24)
            if seen[start + 2 * YEAR] > seen[start + YEAR]
        ]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, item: int) -> Site:
        number, start = self.starts[item]
        x, y = self.sites[number]
        return x[start : start + 2 * YEAR], y[start + YEAR : start + 2 * YEAR]


class Loop(lightning.LightningModule):
    def __init__(self, network: torch.nn.Module, rate: float, curve: Curve) -> None:
        super().__init__()
        self.network, self.rate, self.curve = network, rate, curve

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        x, y = batch
        known = ~y.isnan()
        return torch.nn.functional.mse_loss(self.network(x)[:, YEAR:][known], y[known])

    def on_train_epoch_end(self) -> None:
        self.trainer.should_stop = self.curve.validate(self.network)


def fit(model: str, windows: Windows, valid: list[Site], rate: float, seed: int) -> Curve:
    sampler = RandomSampler(windows, replacement=True, num_samples=recipe.BATCH * recipe.VALIDATE_EVERY)
    curve = Curve(valid)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=-1, gradient_clip_val=1.0, barebones=True)
    trainer.fit(
        Loop(NETWORKS[model](valid[0][0].shape[1]), rate, curve), DataLoader(windows, recipe.BATCH, sampler=sampler)
    )
    return curve


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    file, name, out = sys.argv[1:]
    train, validation = (recipe.read_sites(Path(file), role) for role in ("train", "valid"))
    recipe.tune(partial(fit, name, Windows(train), validation), Path(out))
