"""What a steady block of the recommended model costs a GPU, COUNTED on the tests' stand-in device."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from benchmarks import world
from benchmarks.harness import Bench, Result
from tests.device.support import counts_by_block, fuse_stores
from tests.standin import Counts, on_standin

_ONE_TILE = {"region": (30, 60, 0, 40), "tile": 40, "cold_start": True}
_RELEASED = "the release counted 147 waits, 148 MB up and 144 MB down for multiscale on 1,600 cells"


def run(bench: Bench) -> Iterator[Result]:
    blocks = _count(forcing=world.forcing(bench, "1h", coarsen=4), out=bench.fresh("standin.zarr"))
    steady = sorted(blocks, key=lambda counts: counts.waits)[len(blocks) // 2]  # one block also saves the tile's state
    moved = f"uploads: {steady.uploads}, of {steady.bytes_up / 1e6:.2g} MB; {steady.launches} launches"
    yield Result("a steady block on the stand-in, waits", steady.waits, 2, f"{moved}; {_RELEASED}", "", is_limit=True)
    yield Result("a steady block on the stand-in, downloaded", steady.bytes_down / 1e6, None, "monthly sums", " MB")


@on_standin
def _count(forcing: Path, out: Path) -> list[Counts]:
    with pytest.MonkeyPatch.context() as monkeypatch:
        fuse_stores(monkeypatch)
        return counts_by_block("pretrained:et-evi", forcing, out, **_ONE_TILE)
