"""The settings of upscaling. `fluxnets --help` reads them, so this module imports nothing heavy."""

from dataclasses import dataclass

#: Where in a product the longer one is made that will replace it. `fluxnets status` looks there too.
LONGER_PRODUCT = ".fluxnets-longer/{attempt}/product"


@dataclass(frozen=True)
class UpscaleSettings:
    """The options of `fluxnets upscale`, which are also the keywords of `fluxnets.upscale`.

    In Python, `groups` and `hold` may be one text, and `period` may be a single year, month or day.
    """

    groups: tuple[str, ...] | None = None
    """Groups beside monthly, with commas between: daily, diurnal, hourly."""
    region: tuple[float, float, float, float] | None = None
    """South, north, west and east, in degrees."""
    period: tuple[str, str] | None = None
    """The first and last year, month or day, both included: 2001 2021-06."""
    resolution: float | None = None
    """Degrees: a coarser grid to average the land cells onto."""
    hold: tuple[str, ...] | None = None
    """Drivers whose first year is repeated throughout, with commas between."""
    water_balance: bool = False
    """Also write precipitation, supply, surplus and the stores, for a model that conserves water."""
    tile: int | None = None
    """The width of a tile in cells. By default it suits the job and the device; a product once begun keeps its own."""
    cold_start: bool = False
    """Skip the spin-up, which allows forcing shorter than a year but biases its start."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    workers: int | None = None
    """Processes. By default one per core, or one per GPU."""
