"""How settings become the arguments of srun."""

import pytest

from tfalloc_magic import TfallocError
from tfalloc_magic.settings import parse
from tfalloc_magic.workers.launchers.slurm.request import request_for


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
