"""Bundles within the site's limits, and chains that are submitted again. The tasks are a few lines of shell."""

import os
import re
import socket
import subprocess
import sysconfig
from pathlib import Path

import pytest

import fluxnets
from fluxnets.cli import main
from fluxnets.errors import UserError
from fluxnets.runtime.tasks import Task, TaskList
from fluxnets.slurm import bundles, chain, commands, resources
from fluxnets.slurm.arrays import Submitter
from fluxnets.slurm.bundles import Demand
from tests.support import wait_until

# A task waits while its file `hold-` is there, and fails if its file `fail-` is, or if it is last and lacks an input.
SCRIPT = """#!/usr/bin/env bash
#SBATCH --time=00:05:00
cd "$1" && name=${2#--stage=}$SLURM_ARRAY_TASK_ID
while [[ -e hold-$name ]]; do sleep 0.1; done
[[ ! -e fail-$name ]] && [[ $name != last0 || (-e first0 && -e first1) ]] && touch $name
"""


def task_list(root, **counts):
    tasks = [Task(stage, f"{stage}{n}", [f"{stage}{n}"]) for stage, count in counts.items() for n in range(count)]
    TaskList(root).write(tasks)
    return tasks


@pytest.fixture
def submit(tmp_path, monkeypatch):
    (tmp_path / "shell.sbatch").write_text(SCRIPT)
    monkeypatch.setattr(resources, "_SCRIPTS", tmp_path)
    return lambda root, tasks, **options: Submitter(**options).submit_tasks(root, tasks, "shell", [str(root)], list)


@pytest.fixture
def crowded_slurm(slurm, tmp_path, monkeypatch):
    """A controller of the test's own, which has room for 40 jobs, and whose node runs none."""
    shared, folder = Path(os.environ["SLURM_CONF"]), tmp_path / "cluster"
    folder.mkdir()
    text = shared.read_text().replace("MaxArraySize=4", "MaxArraySize=1001\nMaxJobCount=41")
    text = re.sub(r"^(StateSaveLocation|Slurmctld\w+File)=.*/", rf"\1={folder}/", text, flags=re.MULTILINE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        text = re.sub(r"SlurmctldPort=\d+", f"SlurmctldPort={free.getsockname()[1]}", text)
    node = socket.socket()
    node.bind(("127.0.0.1", 0))  # a port of our own on which nothing answers
    text = re.sub(r" Port=\d+", f" Port={node.getsockname()[1]}", text)
    (folder / "slurm.conf").write_text(re.sub(r".*(card|Gres).*\n", "", text))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with node, subprocess.Popen(["slurmctld", "-D"], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: not subprocess.run(["scontrol", "ping"], capture_output=True, check=False).returncode)
            yield
        finally:
            process.terminate()


def test_a_chain_is_bundled_into_the_room_that_other_jobs_leave(crowded_slurm, submit, tmp_path):
    commands.call(["sbatch", "--hold", "--array=0-9", "--wrap=true"])
    tasks = task_list(tmp_path / "paper", search=480, folds=1200, scoring=30)
    submit(tmp_path / "paper", tasks, sbatch=["--hold"])
    jobs = commands.submitted(tmp_path / "paper" / "slurm")
    assert len(commands.in_queue(jobs)) == 30
    assert [number for job in jobs for bundle in job.tasks.values() for number in bundle] == list(range(1710))

    with pytest.raises(UserError, match=r"at least 2 jobs.*room for 0"):
        submit(tmp_path / "other", task_list(tmp_path / "other", first=1, last=1))
    assert not commands.submitted(tmp_path / "other" / "slurm")


def test_a_tight_limit_on_gpu_jobs_leaves_the_others_their_room():
    demands = [Demand(720, 8, on_gpu=True), Demand(480, 1, on_gpu=False), Demand(30, 1, on_gpu=False)]
    assert bundles.bundle_sizes(demands, {True: 4, False: 300}) == [184, 2, 1]


def test_each_array_task_takes_its_own_bundle(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    words = ["upscale", "{}.zarr", "{}/9"]
    assert bundles.commands_of_array_task(words, None, 1, False) == [["upscale", "{}.zarr", "1/9"]]
    assert bundles.commands_of_array_task(["{}"], "0-3,5-8", 3, False) == [["3"], ["5"], ["6"]]
    assert bundles.commands_of_array_task(["{}"], "0-3,5-8", 3, True) == [["3,5-6"]]


def test_a_failed_task_does_not_stop_the_rest_of_its_bundle(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    task_list(tmp_path / "1", first=1)
    with pytest.raises(SystemExit, match="1 of the 2 tasks"):
        main(["array-task", "status", "--among=0-1", "--bundle=2", f"{tmp_path}/{{}}"])
    printed = capfd.readouterr()
    assert "0 has no list" in printed.err and "first: 1 to do" in printed.out


def test_submitting_again_mends_the_chain(slurm, submit, tmp_path):
    tasks, folder = task_list(tmp_path, first=2, last=1), tmp_path / "slurm"
    on_free_node = {"cpu_sbatch": ["--partition=gpu"]}
    (tmp_path / "fail-first0").touch()
    (tmp_path / "hold-first1").touch()
    try:
        submit(tmp_path, tasks, **on_free_node)
        old, last = commands.submitted(folder)
        wait_until(lambda: f"{old.id}_0" not in commands.in_queue([old]))
        (tmp_path / "fail-first0").rename(tmp_path / "hold-first0")
        (line,) = submit(tmp_path, tasks, **on_free_node)
        assert "--array=0 " in line and "--stage=first" in line
        assert submit(tmp_path, tasks, **on_free_node) == []
        (tmp_path / "hold-first1").unlink()
        wait_until(lambda: not commands.in_queue([old]))
        assert commands.in_queue([last])[f"{last.id}_0"].state == "PENDING"
    finally:
        for file in tmp_path.glob("hold-*"):
            file.unlink()
    wait_until(lambda: not commands.in_queue(commands.submitted(folder)))
    assert fluxnets.status(tmp_path).is_complete
    assert len(commands.submitted(folder)) == 3


def test_a_task_that_failed_in_a_running_bundle_is_shown_and_submitted_again(no_slurm, submit, tmp_path, monkeypatch):
    tasks = task_list(tmp_path, first=3, last=1)
    commands.note_submitted(tmp_path / "slurm", commands.SlurmJob("7", "first", {"0": [0, 1, 2]}))
    monkeypatch.setattr(commands, "in_queue", lambda jobs: {"7_0": commands.QueueEntry("RUNNING", "None")})
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    with pytest.raises(ZeroDivisionError):
        TaskList(tmp_path).attempt(0, lambda: 1 / 0)
    assert [task.state for task in fluxnets.status(tmp_path).tasks] == ["failed", "queued", "queued", "to do"]
    first, last = submit(tmp_path, tasks, dry_run=True)
    assert "--array=0 " in first
    assert "--dependency=afterany:7,afterok:JOB1 " in last


@pytest.mark.parametrize(("stage", "given_up"), [("folds", {0}), ("upscale", set())])
def test_a_killed_tile_is_still_to_come_while_a_later_one_runs(tmp_path, monkeypatch, stage, given_up):
    tasks, listed = task_list(tmp_path, **{stage: 2}), TaskList(tmp_path)
    job, queue = commands.SlurmJob("7", stage, {"0": [0, 1]}), {"7_0": commands.QueueEntry("RUNNING", "None")}
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    with pytest.raises(SystemExit), listed.attempting(0, tasks[0]):
        raise SystemExit
    with listed.attempting(1, tasks[1]):
        assert chain.failed_in_bundles(listed, job, queue) == given_up
