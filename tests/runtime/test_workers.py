import os
import time

import pytest

from fluxnets.errors import UserError
from fluxnets.runtime.workers import cpu_count, device_of_worker, in_processes, memory_limit


def test_one_worker_stays_in_this_process():
    assert list(in_processes(lambda _: os.getpid(), [1, 2], 1)) == [os.getpid()] * 2
    assert list(in_processes(str, [], 4)) == []


def test_results_come_in_order_from_other_processes(tmp_path):
    def work(number):
        while number == 0 and not (tmp_path / "2").exists():  # so the first finishes last
            time.sleep(0.01)
        (tmp_path / str(number)).touch()
        return number, os.getpid()

    numbers, processes = zip(*in_processes(work, [0, 1, 2], 2), strict=True)
    assert numbers == (0, 1, 2)
    assert os.getpid() not in processes


def test_workers_differ_in_their_device_and_are_kept_between_calls(tmp_path):
    def work(file):
        file.touch()
        while len(list(file.parent.iterdir())) < 2:  # so each worker takes one item
            time.sleep(0.01)
        return os.getpid(), device_of_worker(["cuda:0", "cuda:1"])

    calls = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        calls.append(dict(in_processes(work, [folder / "a", folder / "b"], 2)))
    assert sorted(calls[0].values()) == ["cuda:0", "cuda:1"]
    assert calls[0] == calls[1]
    assert device_of_worker(["cuda:0", "cuda:1"]) == "cuda:0"


def test_a_users_mistake_comes_back_as_it_was_raised():
    def work(fold):
        raise UserError("no sites")

    with pytest.raises(UserError, match=r"^no sites$"):
        list(in_processes(work, [0, 1], 2))


def test_slurm_limits_the_cores(monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert cpu_count() == 1
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "100000")
    assert cpu_count() <= os.cpu_count()


def test_workers_follow_the_working_folder(tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        assert list(in_processes(os.path.abspath, ["a", "b"], 2)) == [str(folder / "a"), str(folder / "b")]


@pytest.mark.parametrize(("unit", "megabytes"), [("NODE", 100), ("CPU", 100), ("GPU", 200)])
def test_slurm_limits_the_memory_in_each_of_its_ways(monkeypatch, unit, megabytes):
    allotment = {f"SLURM_MEM_PER_{unit}": "100", "SLURM_CPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "2"}
    monkeypatch.setattr(os, "environ", allotment)
    assert memory_limit() == megabytes * 2**20
