import shlex
import shutil
import subprocess

import pandas as pd
import pytest
import xarray as xr

import fluxnets
from fluxnets.cli import main
from fluxnets.errors import UserError
from fluxnets.runtime.tasks import Task, TaskList
from fluxnets.slurm import cluster, commands
from fluxnets.slurm.arrays import Submitter
from fluxnets.slurm.submit import submit_forcing
from tests.grids.samples import assert_same_stores, era5, save
from tests.support import SEARCH, quick, read, results, wait_until

AWKWARD = "it's a $(touch owned) ${run}: 100%a; #1"


def test_a_dry_run_chains_the_stages_within_the_array_limit(no_slurm, world, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_DEFAULT_ARRAY_SIZE", 7)
    options = {"sbatch": ["--account=lab --comment='a b'"], "at_once": 2, "dry_run": True}
    lines = fluxnets.submit_train(quick("xgboost"), SEARCH, towers=world.towers, run=tmp_path / AWKWARD, **options)
    search, folds, scoring = map(shlex.split, lines)
    assert {"--array=0-2%2", "--account=lab", "--comment=a b", "--time=12:00:00"} <= set(search)
    assert search[-4:] == [str(tmp_path / AWKWARD / "slurm" / "config.yaml"), "device=cpu", "--among=0-8", "--bundle=3"]
    assert {"--array=0-2%2", "--time=8:00:00", "--bundle=2"} <= set(folds)
    assert not any(word.startswith("--dependency") for word in search)
    assert "--dependency=afterok:JOB1" in folds
    assert "--dependency=afterok:JOB1:JOB2" in scoring
    assert not any(tmp_path.iterdir())


def test_only_unfinished_tasks_are_submitted(no_slurm, searched, tmp_path, capsys):
    run = shutil.copytree(searched, tmp_path / "run")
    assert fluxnets.submit_train(run / "config.yaml", run=run, dry_run=True) == []
    for fold in ("0", "2"):
        shutil.rmtree(run / "members" / fold)
    main(["submit", "train", str(run / "config.yaml"), f"run={run}", "--dry-run", "--sbatch", "--time=5"])
    folds, scoring = capsys.readouterr().out.splitlines()
    assert "--array=0,2 " in folds
    assert "--time=5 --dependency=afterok:JOB1 " in scoring


def test_without_slurm_submit_says_so_and_writes_nothing(no_slurm, world, tmp_path):
    with pytest.raises(UserError, match="sbatch was not found"):
        fluxnets.submit_train(quick("linear"), towers=world.towers, run=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_chained_arrays_equal_the_local_run(slurm, searched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(searched, tmp_path / AWKWARD)
    tasks = TaskList(run).tasks
    for number in (0, 8, 14):  # two to bundle, and one whose place is beyond the highest index that an array has here
        for output in (run / name for name in tasks[number].outputs):
            shutil.rmtree(output) if output.is_dir() else output.unlink()
    arguments = ["submit", "train", str(searched / "config.yaml"), f"run={AWKWARD}", "--bundle=2"]
    main(arguments)
    main([*arguments, "--wait"])  # everything is queued, so this only waits
    assert [job.stage for job in commands.submitted(run / "slurm")] == ["search", "folds", "scoring"]
    assert results(run) == results(searched)
    assert [path.name for path in tmp_path.iterdir()] == [AWKWARD]
    assert len(list((run / "slurm").glob("*.log"))) == 3


def test_the_warning_requeues_one_task_which_resumes_from_its_checkpoint(slurm, world, tmp_path):
    slow = quick("fcn", max_steps=1500, validate_every=100, patience=100) | {"towers": world.towers}
    run = tmp_path / "run"
    fluxnets.train(slow, run=run, task=2)
    fluxnets.submit_train(slow, run=run)
    job = commands.submitted(run / "slurm")[0]
    wait_until(lambda: any(run.glob("checkpoints/0-0-*/checkpoint.ckpt")))
    assert fluxnets.status(run).tasks[0].state == "running"
    subprocess.run(["scancel", "--batch", "--signal=USR1", f"{job.id}_0"], check=True)
    assert fluxnets.submit_train(slow, run=run, wait=True) == []

    shown = [commands.call(["scontrol", "show", "job", f"{job.id}_{index}"]) for index in "01"]
    assert ["Restarts=1" in text for text in shown] == [True, False]
    assert ["Resuming" in job.log(run / "slurm", index).read_text() for index in "01"] == [True, False]
    assert list(pd.read_csv(run / "logs" / "0.csv")["step"]) == list(range(100, 1501, 100))
    local = fluxnets.train(slow, run=tmp_path / "local", task=0)
    assert len({(each / "members" / "0" / "weights.safetensors").read_bytes() for each in (run, local)}) == 1


def test_a_cancelled_job_is_reported_and_submitted_again(slurm, world, tmp_path):
    endless = quick("fcn", max_steps=10**6, patience=10**6) | {"towers": world.towers, "run": tmp_path}
    fluxnets.submit_train(endless, at_once=1)
    job = commands.submitted(tmp_path / "slurm")[0]
    try:
        wait_until((tmp_path / "logs" / "0.csv").exists)
        assert [task.state for task in fluxnets.status(tmp_path).tasks] == ["running", *["queued"] * 3]
    finally:
        subprocess.run(["scancel", job.id], check=True)
    wait_until(lambda: not commands.in_queue(commands.submitted(tmp_path / "slurm")))
    first = fluxnets.status(tmp_path).tasks[0]
    assert first.state == "failed"
    assert "CANCELLED" in first.why
    assert "--array=0-2 " in fluxnets.submit_train(endless, dry_run=True)[0]


def test_an_array_of_shards_equals_the_unsharded_product(slurm, world, trained, tmp_path):
    out, run = tmp_path / f"{AWKWARD}.zarr", trained("xgboost")
    options = ["--forcing", str(world.forcing), "--out", str(out), "--tile", "4", "--groups", "daily"]
    main(["upscale", str(run), *options, "--shard", "0/2"])
    assert not fluxnets.status(out).is_complete
    main(["submit", "upscale", str(run), *options, "--shards", "3", "--bundle", "2", "--wait"])
    whole = fluxnets.upscale(run, world.forcing, tmp_path / "whole.zarr", groups=["daily"], workers=1)
    for group in ("monthly", "daily"):
        xr.testing.assert_equal(read(out, group), read(whole, group))


def test_any_task_list_is_submitted_stage_after_stage_and_has_a_status(no_slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_DEFAULT_ARRAY_SIZE", 2)
    tasks = [*(Task("sites", name, [name]) for name in "abc"), Task("report", "the page", ["page"])]
    TaskList(tmp_path).write(tasks)
    (tmp_path / "a").touch()
    lines = Submitter(dry_run=True).submit_tasks(tmp_path, tasks, "gapfill", ["--out=x"], claim=pytest.fail)
    sites, report = map(shlex.split, lines)
    assert (sites[2], sites[-4:]) == ("--array=0", ["--out=x", "--stage=sites", "--among=1-2", "--bundle=2"])
    assert "--dependency=afterok:JOB1" in report
    assert report[-3].endswith("gapfill.sbatch")
    assert "sites: 1 done, 2 to do" in str(fluxnets.status(tmp_path))


def test_only_shards_with_unfinished_windows_are_submitted(no_slurm, tmp_path):
    inputs, out = save(tmp_path / "in", era5(1100, names=["t2m"])), tmp_path / "out"
    assert "--array=0-2 " in submit_forcing(inputs, out, shards=5, dry_run=True)[0]
    assert list(tmp_path.iterdir()) == [inputs]
    fluxnets.build_forcing(inputs, out, shard="1/3")
    assert "--array=0,2 " in submit_forcing(inputs, out, shards=5, dry_run=True)[0]


def test_an_array_of_shards_equals_the_unsharded_forcing_and_reports_a_refusal(slurm, tmp_path):
    data = era5(1100, names=["t2m"])
    inputs, out = save(tmp_path / "in", data), tmp_path / f"{AWKWARD}.zarr"
    options = {"region": (50, 50.25, -10, 10.25), "period": ("2020-01-02", "2020-02-10")}
    flags = ["--out", str(out), "--region", *map(str, options["region"]), "--period", *options["period"]]
    main(["submit", "forcing", str(inputs), *flags, "--shards", "2"])
    assert {task.state for task in fluxnets.status(out).tasks} <= {"queued", "running"}
    assert submit_forcing(inputs, out, shards=2, wait=True, **options) == []
    whole = fluxnets.build_forcing(inputs, tmp_path / "whole", **options)

    with pytest.raises(UserError, match="TA differs from the stored one"):
        submit_forcing(save(tmp_path / "other", data + 1), out, wait=True, **options)
    shutil.rmtree(out / "slurm")
    assert_same_stores(out, whole)
