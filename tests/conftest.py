import os
from pathlib import Path

import pytest

os.environ["WANDB_MODE"] = "offline"


@pytest.fixture(scope="session")
def shared():
    """The folder of real data. Tests that ask for it are skipped where it is absent."""
    path = Path(os.environ.get("FLUXNETS_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (path / "towers").is_dir():
        pytest.skip("real data not found: set FLUXNETS_TEST_DATA")
    return path
