"""What each job asks for. The tests' Slurm has the default partition `tests` without a GPU, and `gpu` with one."""

import re
import shlex
import subprocess

import pytest

import fluxnets
from fluxnets.errors import UserError
from fluxnets.models.estimator import find_estimator
from fluxnets.slurm import cluster, commands, resources
from fluxnets.slurm.resources import Resources, script_file
from tests.support import quick

CARD = {"--gres=gpu:1", "--partition=gpu", "--cpus-per-task=2", "--mem=14400M"}
CORE = {"--cpus-per-task=1", "--mem=8G"}


def asked_for(words):
    return {word for word in words if re.match("--(gres|gpus|partition|cpus|mem|qos)", word)}


def on_cluster(monkeypatch, *nodes):
    monkeypatch.setattr(cluster, "_ask", lambda command: "\n".join(nodes) if command[0] == "sinfo" else "")


def test_only_the_fits_of_a_network_get_a_card_and_several_share_it(slurm, daily_towers, tmp_path):
    sweep = {"sweep": {"models": ["xgboost", "fcn"], "features": [["TA"]]}, "targets": ["ET"], "device": "cuda"}
    lines = fluxnets.submit_train(sweep, towers=daily_towers, run=tmp_path, sbatch=["--hold"])
    jobs = commands.submitted(tmp_path / "slurm")
    shown = [commands.call(["scontrol", "show", "job", job.id]) for job in jobs]
    commands.call(["scancel", *(job.id for job in jobs)])

    trees, networks, scoring = map(shlex.split, lines)
    assert [asked_for(words) for words in (trees, networks, scoring)] == [CORE, CARD, CORE]
    assert ["gres:gpu" in text.replace("/", ":") for text in shown] == [False, True, False]
    assert networks[-4:] == ["device=cuda", "--among=8-15", "--bundle=8", "--together"]
    assert "device=cpu" in trees and "device=cpu" in scoring
    assert f"--dependency=afterok:{jobs[0].id}:{jobs[1].id}" in scoring


@pytest.mark.parametrize(
    ("model", "device", "expected"), [("fcn", "cuda", "--gres=gpu:1"), ("xgboost", "cpu", "--mem=4G")]
)
def test_shards_get_a_card_if_their_model_can_use_one(slurm, world, trained, tmp_path, model, device, expected):
    (line,) = fluxnets.submit_upscale(trained(model), world.forcing, tmp_path / "p.zarr", device="cuda", dry_run=True)
    assert expected in line and f"--device {device}" in line
    assert ("--gres" in line) == (device == "cuda")
    assert ("--workers 1" in line) == (device == "cpu") and "--tile" in line


def test_a_partition_without_a_gpu_is_refused_before_anything_is_written(slurm, daily_towers, tmp_path):
    with pytest.raises(UserError, match=r"the partition tests has none.*one of: gpu"):
        fluxnets.submit_train(quick("fcn"), towers=daily_towers, run=tmp_path, device="cuda", sbatch=["-p tests"])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (["a*|(null)|8|9000|infinite"], "this cluster has none"),
        (["a*|tmp:9|8|9000|infinite", "b|gpu|8|9000|1:00", "c|gpu:2|8|9000|1:00"], "default partition has none.*b, c"),
    ],
)
def test_a_card_is_refused_where_there_is_none_or_no_clear_choice(monkeypatch, nodes, message):
    on_cluster(monkeypatch, *nodes)
    with pytest.raises(UserError, match=message):
        Resources([], [], []).device_for("cuda", find_estimator("lstm"))


@pytest.mark.parametrize(
    ("sbatch", "is_built", "device"),
    [("", True, "cpu"), ("-p gpu", True, "cuda"), ("-p gpu", False, "cpu"), ("--gpus=1", False, "cuda")],
)
def test_auto_takes_a_card_only_where_the_user_has_pointed_to_one(slurm, monkeypatch, sbatch, is_built, device):
    monkeypatch.setattr(resources, "_is_torch_built_for_gpus", lambda: is_built)
    assert Resources([sbatch], [], []).device_for("auto", find_estimator("lstm")) == device
    assert Resources([sbatch], [], []).device_for("cpu", find_estimator("lstm")) == "cpu"


@pytest.mark.parametrize(
    ("given", "with_card", "without"),
    [
        ("--mem-per-c 1G", "--gres=gpu:1 --cpus-per-task=2 --mem-per-cpu=1G", "--cpus-per-task=1 --mem-per-cpu=1G"),
        (
            "--mem-per-gpu=3G --mem 1G -c2",
            "--gres=gpu:1 --cpus-per-task=2 --mem-per-gpu=3G",
            "--cpus-per-task=2 --mem=1G",
        ),
        ("-G fake:1 --cpus-per-g=1 --part gpu", "--gpus=fake:1 --cpus-per-gpu=1 --mem=14400M", " ".join(sorted(CORE))),
        (
            "--gpus-per-task=1 -ptests,gpu",
            "--gpus-per-task=1 --cpus-per-task=2 --mem=14400M",
            " ".join([*sorted(CORE), "--partition=tests"]),
        ),
        (
            "SBATCH_MEM_PER_CPU=1G SBATCH_GRES=gpu:fake:1 SBATCH_PARTITION=gpu",
            "--gres=gpu:fake:1 --cpus-per-task=2 --mem-per-cpu=1G",
            "--cpus-per-task=1 --mem-per-cpu=1G",
        ),
        (
            "SBATCH_MEM_PER_GPU=3G SBATCH_CPUS_PER_GPU=1 --mem=1G",
            "--gres=gpu:1 --cpus-per-gpu=1 --mem=1G",
            "--cpus-per-task=1 --mem=1G",
        ),
    ],
)
def test_slurm_accepts_any_form_of_memory_and_cores(slurm, monkeypatch, given, with_card, without):
    for variable in re.findall(r"(SBATCH_\w+)=(\S+)", given):
        monkeypatch.setenv(*variable)
    chosen = Resources([re.sub(r"SBATCH_\S+", "", given)], [], [])
    for on_gpu, expected in ((True, f"{with_card} --partition=gpu"), (False, without)):
        request = chosen.request("folds", on_gpu=on_gpu)
        assert asked_for(request) == set(expected.split())
        commands.call(["sbatch", "--test-only", *request, str(script_file("folds"))])


@pytest.mark.parametrize("script", sorted(resources._SCRIPTS.glob("*.sbatch")), ids=lambda path: path.stem)
def test_a_script_takes_them_by_hand_too(slurm, script):
    for options in ("--mem-per-cpu=1G", "-p gpu --gres=gpu:1 --mem-per-gpu=1G --cpus-per-gpu=2"):
        subprocess.run(["sbatch", "--test-only", *options.split(), script], check=True)


def test_each_kind_of_job_has_its_own_options_and_shares_other_resources(monkeypatch):
    on_cluster(monkeypatch, "all*|gpu:a100:3(S:0,1),gpu:1,disk:9|24|500000|1-00:00:00")
    chosen = Resources(["--gres=disk:5,gpu:2"], ["--qos=cards"], ["--qos=cores"])
    with_card = {"--gres=disk:5,gpu:2", "--qos=cards", "--cpus-per-task=12", "--mem=65536M"}
    assert asked_for(chosen.request("folds", on_gpu=True)) == with_card
    assert asked_for(chosen.request("folds", on_gpu=False)) == {"--gres=disk:5", "--qos=cores", *CORE}


def test_the_time_grows_with_the_bundle_as_far_as_the_site_allows(slurm, monkeypatch):
    def limits(*sbatch, on_gpu=False):
        request = Resources(sbatch, [], []).request("folds", on_gpu=on_gpu, rounds=5)
        return [word for word in request if word.startswith("--time")]

    assert limits() == ["--time=20:00:00"]
    assert limits(on_gpu=True) == ["--time=10:00:00"]  # the partition's MaxTime
    assert limits("-t 30") == ["--time=30"]
    monkeypatch.setattr(cluster, "accounting_time_limits", lambda: [30, 390, 2880])
    assert limits() == ["--time=6:30:00"]


@pytest.mark.parametrize("option", ["--dep=afterok:1", "-a0-3", "--arr 1", "--mem", "-c --hold", "'"])
def test_options_that_cannot_be_passed_on_are_refused(option):
    with pytest.raises(UserError, match="sbatch option"):
        Resources([option], [], [])
