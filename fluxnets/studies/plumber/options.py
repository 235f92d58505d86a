"""The settings of `fluxnets benchmark`."""

from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from fluxnets.settings import Names, Settings

FLUXES = ("LE", "H", "NEE")


class BenchmarkSettings(Settings):
    models: Names | None = None
    """The benchmarks to run; by default all."""
    corrected: bool = False
    """Learn and score LE and H as corrected for the energy balance."""
    wind: NonNegativeFloat = 0
    """Score only steps with more wind than this, in m/s. PLUMBER2 also tried 2."""
    folds: int | None = Field(default=8, ge=3)
    """The groups of sites held out from the forest and the LSTM. With null, one site and three, as in PLUMBER2."""
    names: dict[str, str] = Field(default_factory=dict)
    """The land models' variable for LE, H or NEE. A leading minus turns its sign."""
    train: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For a benchmark's name, any settings of `train` to change."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    workers: PositiveInt | None = None
    """Fits run at once."""

    @property
    def variables(self) -> dict[str, str]:
        """The store's variable for each flux."""
        return {flux: f"{flux}_CORR" if self.corrected and flux != "NEE" else flux for flux in FLUXES}
