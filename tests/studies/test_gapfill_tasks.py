"""Gap-filling as a task list: kills, status, what is reused, and Slurm."""

import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest

import fluxnets
from fluxnets.cli import main
from fluxnets.errors import UserError
from fluxnets.runtime.tasks import TaskList
from fluxnets.studies.gapfill import gapfill, learned
from tests.harm import cut, flip
from tests.support import editable_copy

pytestmark = pytest.mark.usefixtures("undrawn")
SITES = ["SIM-01", "SIM-02"]
LEARNED, MDS = ["fluxes=LE", "workers=1"], ["fluxes=LE", "workers=1", "method=mds"]
KILLED_AT_THE_SECOND_SITE = """
import signal, sys
from fluxnets.studies.gapfill import gapfill

fill = gapfill.fill_site
gapfill.fill_site = lambda site, trees: fill(site, trees) if site.name == "SIM-01" else signal.raise_signal(9)
gapfill.gapfill(*sys.argv[1:])
"""


@pytest.fixture
def study(world, once, undrawn):
    """A folder with two towers by the day, and in `whole` their LE as one undisturbed call fills it."""

    def make(folder):
        files = [world.files.towers / f"{site}.parquet" for site in SITES]
        pd.read_csv(world.files.towers / "sites.csv")[:2].to_csv(folder / "sites.csv", index=False)
        fluxnets.ingest([*files, folder / "sites.csv"], folder / "towers.zarr", step="1D", workers=1)
        fluxnets.gapfill(folder / "towers.zarr", folder / "whole", *LEARNED)
        return folder

    return once("gapfill-tasks", make)


@pytest.fixture
def redone(study, monkeypatch):
    """The sites that are filled from now on, in order, and `trees` when those of all sites are grown."""
    names, fill, grow = [], gapfill.fill_site, gapfill._save_pooled_trees
    monkeypatch.setattr(gapfill, "fill_site", lambda site, trees: names.append(site.name) or fill(site, trees))
    monkeypatch.setattr(gapfill, "_save_pooled_trees", lambda *arguments: names.append("trees") or grow(*arguments))
    return names


def results(out):
    files = [path for pattern in ("*.csv", "csv/*", "filled.zarr/LE*/*/*") for path in out.glob(pattern)]
    assert len(files) > 8
    return {path.relative_to(out): path.read_bytes() for path in files}


def states(out):
    return [task.state for task in fluxnets.status(out).tasks]


def test_a_kill_shows_in_status_and_only_the_unfinished_site_is_done_again(study, redone, tmp_path):
    command = [sys.executable, "-c", KILLED_AT_THE_SECOND_SITE, study / "towers.zarr", tmp_path, *LEARNED]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert states(tmp_path) == ["done", "done", "failed", "to do"]
    assert "Task 2 (SIM-02) failed: killed" in str(fluxnets.status(tmp_path))
    assert not (tmp_path / "filled.zarr").exists()
    fluxnets.gapfill(study / "towers.zarr", tmp_path, *LEARNED)
    assert redone == ["SIM-02"]
    assert fluxnets.status(tmp_path).is_complete
    assert results(tmp_path) == results(study / "whole")


def test_results_are_reused_only_for_the_same_settings_and_data(study, redone, tmp_path):
    towers, out = tmp_path / "towers.zarr", tmp_path / "out"
    store = editable_copy(study / "towers.zarr", towers)
    fluxnets.gapfill(towers, out, *MDS)
    first = results(out)
    fluxnets.gapfill(towers, out, *MDS)
    assert redone == SITES
    assert gapfill.GapfillPlan(towers, out, [*MDS, "workers=2"]).tasks == TaskList(out).tasks
    fluxnets.gapfill(towers, out, *MDS, seed=1)
    assert redone == 2 * SITES
    second = results(out)
    store["LE"][0] = store["LE"][0] + 1
    fluxnets.gapfill(towers, out, *MDS, seed=1)
    assert redone == 3 * SITES
    assert first != second != results(out)
    assert len(list(out.rglob("site-0.npz"))) == 1


def test_a_new_ingest_is_other_data(world, study, redone, tmp_path):
    towers = shutil.copytree(study / "towers.zarr", tmp_path / "towers.zarr")
    fluxnets.gapfill(towers, tmp_path, *MDS)
    table = pd.read_parquet(world.files.towers / "SIM-01.parquet")
    table.assign(LE_F_MDS=table["LE_F_MDS"] * 1.01).to_parquet(tmp_path / "SIM-01.parquet")
    fluxnets.ingest(
        [tmp_path / "SIM-01.parquet", study / "sites.csv"], towers, step="1D", replace=["SIM-01"], workers=1
    )
    fluxnets.gapfill(towers, tmp_path, *MDS)
    assert redone == 2 * SITES


def test_a_damaged_result_is_made_again(study, redone, tmp_path):
    out = shutil.copytree(study / "whole", tmp_path / "out")
    cut(next(out.rglob("trees.npz")))
    flip(next(out.rglob("site-1.npz")))
    fluxnets.gapfill(study / "towers.zarr", out, *LEARNED)
    assert redone == ["trees", "SIM-02"]
    assert results(out) == results(study / "whole")


def test_a_failure_with_new_settings_leaves_the_earlier_outputs(study, tmp_path, monkeypatch):
    out = shutil.copytree(study / "whole", tmp_path / "out")
    monkeypatch.setattr(learned, "grow_trees", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fluxnets.gapfill(study / "towers.zarr", out, *LEARNED, seed=1)
    assert states(out) == ["failed", "to do", "to do", "to do"]
    assert results(out) == results(study / "whole")


def test_other_settings_do_not_take_a_folder_that_is_being_filled(study, tmp_path):
    plan = gapfill.GapfillPlan(study / "towers.zarr", tmp_path, MDS)
    plan.claim()
    with pytest.raises(UserError, match="being filled with other settings"):
        TaskList(tmp_path).attempt(0, lambda: fluxnets.gapfill(study / "towers.zarr", tmp_path, *MDS, seed=1))
    assert TaskList(tmp_path).tasks == plan.tasks


@pytest.mark.parametrize("name", ["tasks/list.json", "tasks/1.json", "slurm/jobs.json"])
def test_someone_elses_task_files_are_refused(study, tmp_path, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("[]")
    with pytest.raises(UserError, match=f"{name} was not written by"):
        fluxnets.gapfill(study / "towers.zarr", tmp_path, *MDS)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["[]"]


def test_a_users_files_stay_beside_the_task_list(study, tmp_path):
    out = shutil.copytree(study / "whole", tmp_path / "out")
    (out / "tasks/mine.json").write_text("mine")
    fluxnets.gapfill(study / "towers.zarr", out, *MDS)
    assert (out / "tasks/mine.json").read_text() == "mine"


def test_a_single_task_needs_its_place_and_the_stages_before_it(study, tmp_path):
    command = ["gapfill", "--towers", str(study / "towers.zarr"), "--out", str(tmp_path), *MDS]
    with pytest.raises(SystemExit, match="'sites' has 2 tasks"):
        main([*command, "--task=2"])
    main([*command, "--task=1"])
    assert states(tmp_path) == ["to do", "done", "to do"]
    with pytest.raises(SystemExit, match="before 'outputs' are not finished"):
        main([*command, "--stage=outputs", "--task=0"])


def test_slurm_gives_the_local_result(slurm, study, tmp_path, capsys):
    out = tmp_path / "out"
    command = ["submit", "gapfill", "--towers", str(study / "towers.zarr"), "--out", str(out), "--sbatch=--mem=1G"]
    main([*command, *LEARNED, "--dry-run"])
    stages = [line.rpartition("--stage=")[2].split()[0] for line in capsys.readouterr().out.splitlines()]
    assert stages == ["trees", "sites", "outputs"]
    assert not out.exists()
    main([*command, *LEARNED])
    assert states(out)[-1] == "queued"
    with pytest.raises(SystemExit, match="being filled with other settings"):
        main([*command, *MDS])
    assert gapfill.submit_gapfill(study / "towers.zarr", out, *LEARNED, wait=True) == []
    assert fluxnets.status(out).is_complete
    assert results(out) == results(study / "whole")
