import pytest

from fluxnets.reports import page


@pytest.fixture
def undrawn(monkeypatch):
    """Figures are laid out and rendered only where a test is about them: that takes most of the time."""
    monkeypatch.setattr(page, "_png", lambda figure, simulated: b"")
