"""Hybrid models with random weights, and weather for them, so that tests of how they compute need no training."""

import numpy as np
import torch

from fluxnets.datasets.scaling import Scaling
from fluxnets.features.spec import CLOCK, DAY_SUFFIX, FeatureSpec, expand
from fluxnets.models.neural.hybrid.estimator import Hybrid
from fluxnets.models.neural.hybrid.training import HybridSettings
from fluxnets.timeaxis import HOURS

_RANGES = {"TA": (-8, 25), "VPD": (0, 20), "SW_IN": (0, 600), "SW_IN_POT": (300, 900), "P": (-0.1, 1), "EVI": (0, 0.5)}


def random_weather(model, steps, places):
    """The clock runs on, from another hour at each place. Even the days' means change from step to step."""
    rng = np.random.default_rng(0)
    low, high = np.transpose([_RANGES.get(name.removesuffix(DAY_SUFFIX), (-1, 1)) for name in model.spec.names])
    x = rng.uniform(low, high, (steps, places, len(low))).astype(np.float32)
    if model.has_hours:
        hours = np.arange(steps)[:, None] * HOURS[model.spec.step] + 7.1 * np.arange(places) + 0.7
        x[..., model.spec.names.index(CLOCK)] = hours % 24
    return x


def random_members(step="1h", names=("met", "prec", "EVI"), targets=("ET",), count=2, device="cpu", **settings):
    """Each has weights, a standardisation and a scaling of its own."""
    torch.manual_seed(0)
    spec = FeatureSpec(expand(names), step, dict.fromkeys(("TA", "VPD", "SW_IN"), step)).with_days
    settings, members = HybridSettings(**{"width": 10, "hourly_width": 6, **settings}), []
    for _ in range(count):
        sizes = (len(spec.names), len(spec.names), len(targets), len(targets))
        member = Hybrid(settings, spec, targets, Scaling(*(torch.rand(size).numpy() + 0.5 for size in sizes)), device)
        network = member.build()
        for part in network.values():
            part.standardise.mean.normal_()
            part.standardise.gain.uniform_(0.001, 0.01)
            torch.nn.init.normal_(part.head.weight, std=0.5)
        member.network = network.to(device).eval()
        members.append(member)
    return members
