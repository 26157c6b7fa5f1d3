"""How settings become the arguments of srun."""

import pytest

from tests.support import scripts
from tfalloc_magic import TfallocError
from tfalloc_magic.isolation.slurm.request import request_for, workers_at_once
from tfalloc_magic.settings import parse


@pytest.fixture
def ask(tmp_path):
    (tmp_path / "srun").touch(0o755)
    return lambda line, **variables: request_for(parse(line), {"PATH": str(tmp_path), **variables})


@pytest.mark.parametrize(
    ("line", "asked", "on_node"),
    [
        ("", ["--gpus=1"], "gpu=all"),
        ("gpu=auto:2 frac=0.5", ["--gpus=2"], "gpu=all frac=0.5"),
        ("gpu=3", ["--gpus=1"], "gpu=all"),
        ("gpu=0,1", ["--gpus=2"], "gpu=all"),
        ("gpu=none", [], "gpu=none"),
        ("gpu=1 srun=--gres=gpu:a100:2", [], "gpu=1"),
        ("srun='-G 2'", [], ""),
        ("srun=--gres=shard:1", [], ""),
        ("srun='--gres tmp:1G,mps:50'", [], ""),
        ("srun=--tres-per-task=gres/gpu:1", [], ""),
        ("srun=--gres=gpumem:10G", ["--gpus=1"], "gpu=all"),
    ],
)
def test_the_gpu_setting_becomes_the_request(ask, line, asked, on_node):
    request = ask(line, CUDA_VISIBLE_DEVICES="5")
    assert [word for word in request.arguments if word.startswith("--gpus")] == asked
    assert request.on_node == parse(on_node)
    assert "CUDA_VISIBLE_DEVICES" not in request.environment


@pytest.mark.parametrize(
    ("line", "gpus", "is_step"),
    [
        ("", "1", True),
        ("srun='-p hub'", "1", True),
        ("srun='-p other'", "1", False),
        ("", "0", False),
        ("gpu=none", "0", True),
    ],
)
def test_an_allocation_is_used_if_it_can_serve(ask, line, gpus, is_step):
    inside = {"SLURM_JOB_ID": "7", "SLURM_JOB_PARTITION": "hub", "SLURM_GPUS_ON_NODE": gpus}
    request = ask(line, SLURM_CONF="conf", **inside)
    assert request.is_step == is_step == ("SLURM_JOB_ID" in request.environment)
    assert request.environment["SLURM_CONF"] == "conf"


BATCH = {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "4", "SLURM_CPUS_ON_NODE": "16"}
STEP = {**BATCH, "SLURM_STEP_ID": "0", "SLURM_CPU_BIND": "mask_cpu:0x1", "SLURM_MEM_PER_NODE": "9"}


@pytest.mark.parametrize(
    ("line", "inside", "asked", "picked", "at_once"),
    [
        ("", STEP, "--overlap --cpu-bind=none --mem=0", 1, 4),
        ("gpu=auto:2", BATCH, "--overlap --cpu-bind=none --mem=0", 2, 2),
        ("srun='--gres=gpu:2 --mem 1G'", STEP, "--overlap --cpu-bind=none --mem 1G", 2, 2),
        ("gpu=none", STEP, "--overlap --cpu-bind=none --gres=none --mem=0", 0, 16),
        ("srun='-c 4'", BATCH, "--gpus=1 --exact --mem=0 -c 4", 0, 4),
        ("srun=--gres=gpu:a100:1", BATCH, "--exact --mem=0 --gres=gpu:a100:1", 0, 4),
        ("srun='-A other'", STEP, "--gpus=1 -A other", 0, 8),
    ],
)
def test_what_a_worker_gets_of_an_allocation(ask, line, inside, asked, picked, at_once):
    request = ask(line, SLURM_ACCOUNT="lab", **inside)
    assert (" ".join(request.arguments[3:-2]), request.gpus_to_pick) == (asked, picked)
    assert request.environment.keys() - {"SLURM_JOB_ID"} == {"PATH", "SLURM_ACCOUNT"}
    assert workers_at_once(parse(line), inside) == at_once


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("srun=--pty", "Leave it out"),
        ("srun='--output=log'", "Leave it out"),
        ("srun='-n 4'", "only be 1"),
        ("srun='--time=3 bash'", "for a command"),
        ("srun=gpu", "for a command"),
        ("gpu=GPU-9e3779b9", "Slurm chooses"),
    ],
)
def test_refusals(ask, line, words):
    with pytest.raises(TfallocError, match=words):
        ask(line)


def test_no_srun(tmp_path):
    with pytest.raises(TfallocError, match="needs srun"):
        request_for(parse(""), {"PATH": str(tmp_path)})


def test_the_agent_on_a_node_starts_without_numpy():
    source = "import sys, tfalloc_magic.isolation.slurm.node; print('numpy' in sys.modules)"
    assert scripts.complete(["-c", source], {}).stdout == "False\n"
