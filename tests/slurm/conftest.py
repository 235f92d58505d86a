import pytest

from fluxnets.slurm import commands


@pytest.fixture
def no_slurm(monkeypatch):
    monkeypatch.setattr(commands, "is_installed", lambda _: False)
