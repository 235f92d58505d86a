"""The settings of `fluxnets gapfill`."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fluxnets.settings import Names, Settings


class GapfillSettings(Settings):
    method: Literal["learned", "mds"] = "learned"
    """Boosted trees from all sites and the site's own record, or marginal distribution sampling."""
    fluxes: Names = Field(("NEE", "LE", "H"), min_length=1)
    """What to fill."""
    keep_flag: int = Field(1, ge=0, le=1)
    """Values with at most this flag are kept. With 0, the network's own good fills are replaced too."""
    ustar: Literal["night", "all", "off"] = "night"
    """When NEE below the friction velocity threshold is rejected."""
    features: Names = ()
    """Further variables or site-table columns for the learned method."""
    seed: NonNegativeInt = 0
    """Seeds the bootstrap, the artificial gaps and the trees."""
    workers: PositiveInt | None = None
    """Sites filled at once. By default one per core."""
