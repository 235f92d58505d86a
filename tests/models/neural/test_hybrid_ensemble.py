"""The hybrid's members as one computation, against each member's own modules at each place in turn."""

import numpy as np
import pytest
import torch

from fluxnets.domain.variables import WATER_TERMS
from fluxnets.features.spec import CLOCK
from fluxnets.models.neural.hybrid import ensemble as hybrid_ensemble
from fluxnets.models.neural.hybrid.inputs import by_name, pick_day_means
from fluxnets.upscaling.extending.packing import PackedState
from tests.models.hybrids import random_members, random_weather


def plain_prediction(model, x):
    """Targets and any water terms `(time, column)` at one place, from the modules and the methods that train."""
    steps, scaling = len(x), model.device_scaling
    days = columns = by_name(torch.from_numpy(x[:, None]), model.spec.names)
    if model.has_hours:
        per_day = model.hour_inputs.steps_per_day
        passed = int(model.hour_inputs.steps_into_day(columns[CLOCK][0]))
        rows = np.arange(-passed, steps + -(passed + steps) % per_day).clip(0, steps - 1).reshape(-1, per_day)
        hours = {name: values[rows] for name, values in columns.items()}
        days = {name: values[:, 0] for name, values in pick_day_means(hours, model.day_spec.names).items()}
    raw = model.network.days(model.day_inputs(days)[0])
    outputs = model.in_units(raw[..., : model.output_count].unbind(-1), days, scaling.y_mean, scaling.y_spread)
    if model.has_hours:
        by_day = model._spread_over_hours(model.network, outputs, raw[..., model.output_count :], hours)
        outputs = [values.flatten(0, 1)[passed : passed + steps] for values in by_day]
        columns |= pick_day_means(columns, columns.keys() & {"TA"})
    return model._to_targets(outputs, columns, model.spec.step, (), model.conserves_water)[0][:, 0].detach().numpy()


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize(
    ("step", "names", "targets", "places"),
    [
        ("1h", ["met", "prec", "EVI"], ("NEE", "LE", "ET"), 53),
        ("30min", ["met", "prec", "EVI"], ("ET",), 1),
        ("1h", ["VPD", "EVI"], ("LE", "H"), 5),
        ("1D", ["met", "prec", "EVI"], ("ET", "NEE"), 53),
        ("1MS", ["met", "prec"], ("ET",), 2),
    ],
)
def test_all_members_at_once_give_what_their_modules_do(step, names, targets, places, kernels, monkeypatch):
    monkeypatch.setenv("FLUXNETS_KERNELS", kernels)
    monkeypatch.setattr(hybrid_ensemble, "_CPU_BLOCK_PLACES", 50)
    members = random_members(step, names, targets)
    x, with_terms = random_weather(members[0], 110, places), members[0].conserves_water
    ensemble = members[0].ensemble(members)
    state, parts = ensemble.spin_up(x[:29]), []
    for block in np.split(x[29:], [1, 19, 67]):  # the blocks end within days, and at their ends
        packed = PackedState.pack(state)
        parts.append(ensemble.stream_unlimited(block, packed.unpack(packed.classes, "cpu"), water_terms=with_terms))
        state = parts[-1].state
    y = np.concatenate([part.y for part in parts], axis=1)
    for place in {*range(0, places, 13), places - 1}:
        expected = np.stack([plain_prediction(member, x[:, place])[29:] for member in members])
        np.testing.assert_allclose(y[:, :, place], expected[..., : len(targets)], rtol=1e-4, atol=2e-5)
        if with_terms:
            terms = np.concatenate([part.water[:, place] for part in parts])
            np.testing.assert_allclose(terms, expected[..., -len(WATER_TERMS) :].mean(axis=0), rtol=1e-4, atol=2e-5)


def test_a_state_can_be_used_again():
    members = random_members()
    x, ensemble = random_weather(members[0], 60, 3), members[0].ensemble(members)
    state = ensemble.spin_up(x[:30])
    np.testing.assert_array_equal(ensemble.stream(x[30:], state).y, ensemble.stream(x[30:], state).y)


def test_each_member_keeps_its_own_supply_if_only_some_are_irrigated():
    members = random_members(names=["met", "prec"])
    members[1].settings = members[1].settings.model_copy(update={"irrigated": True})
    x = random_weather(members[0], 30, 2)
    supplies = [member.stream_water(x)[0][..., 1 + list(WATER_TERMS).index("supply")].max() for member in members]
    assert supplies[0] == 0 and supplies[1] > 0
    np.testing.assert_allclose(members[0].ensemble(members).stream(x).y, [member.stream(x)[0] for member in members])


def test_a_spin_up_without_stores_runs_no_network(monkeypatch):
    members = random_members(names=["met"])
    ensemble = members[0].ensemble(members)
    monkeypatch.delattr(ensemble, "days")
    assert ensemble.spin_up(random_weather(members[0], 60, 2))[0].history is not None
