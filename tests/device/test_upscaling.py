"""What a steady block of upscaling costs on the stand-in. tests/test_gpu.py checks the values of the same jobs."""

import pytest

from fluxnets.domain.variables import WATER_TERMS
from fluxnets.features.backends import transfers
from tests.device.jobs import JOBS, make_job
from tests.device.support import counts_by_block, fuse_stores
from tests.standin import on_standin
from tests.support import NETWORKS

CELLS, MEMBERS, TARGETS = 6, 3, 2


@pytest.mark.parametrize("name", JOBS)
@on_standin
def test_a_steady_block_waits_only_for_the_sums_of_a_month(name, trained, daily_towers, once, tmp_path, monkeypatch):
    run, forcing, options = make_job(name, trained, daily_towers, once)
    fuse_stores(monkeypatch)
    monkeypatch.setattr(transfers, "_MODEST_MEMORY", 2**22 if name in NETWORKS else 1)  # for blocks under a month
    blocks = counts_by_block(run, forcing, tmp_path / "product.zarr", **options)
    sums_and_counts = MEMBERS * TARGETS + 1 + (len(WATER_TERMS) + 1 if options["water_balance"] else 0)
    costs = {(counts.waits, counts.bytes_down) for counts in blocks}
    assert costs == {(0, 0), (1, 8 * CELLS * sums_and_counts)}, blocks
    assert {counts.uploads for counts in blocks} == {1}, blocks
