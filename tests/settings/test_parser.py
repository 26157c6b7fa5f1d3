import contextlib
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import KEYS, Settings, from_arguments, from_keywords, parse
from tfalloc_magic.settings.parser import MAX_LINE

NAMES = {"n": 1, "gpus": [0, 1], "folder": Path("/my runs"), "share": 0.25}

SPELLINGS = {
    "gpu=1": [
        *(
            "GPU=1",
            "gpu = 1",
            "gpu= 1",
            "gpu =1",
            "--gpu 1",
            "--gpu=1",
            "-gpu 1",
            "gpu 1",
            "gpu: 1",
        ),
        *("gpu='1'", "gpu=[1]", "gpu=(1,)", "gpu=1,", "gpu=1;", "(gpu=1)", "gpus=1", "gpu=01"),
        *("gpu={n}", "gpu=$n", "gpu=${n}", "gpu={ n * 1 }", "gpu={gpus[-1]}", "gpu=1 gpu=1"),
        *("gpu=1  # the quiet one, Bob's", "gpu=1#x", "gpu=/GPU:1", "gpu=cuda:1", "gpu=1\r\n"),
        *("\ufeffgpu=1", "gpu\u00a0=\u00a01", "gpu=1\u200b", "\u2014gpu 1", "gpu=\u201c1\u201d"),
        "\uff47\uff50\uff55\uff1d\uff11",
    ],
    "gpu=0,1": ["gpu=[0, 1]", "gpu=0, 1", "gpu=0 1", "gpu={gpus}", "gpu=0-1", "gpu=['0', '1']"],
    "gpu=none": ["gpu=cpu", "gpu=None", "gpu=-1", "gpu = -1", "gpu=[]", "--gpu \u22121"],
    "gpu=auto:2": ["gpu=AUTO:2", "gpu=auto: 2", "gpu=auto 2"],
    "gpu=GPU-9e37ab": ["gpu=gpu-9E37AB"],
    "frac=0.5": [
        *("frac=0,5", "frac=.5", "frac=50%", "frac=50 %", "frac=50\u202f%", "frac=1/2"),
        *("percentage=0.5", "frac=5e-1", "frac=\u00bd", "frac=0,500", "frac={share * 2}"),
    ],
    "mem=8GiB": [
        *('mem="8 gb"', "mem=8 GB", "mem=8g", "mem=8Gi", "mem=8192MiB", "mem=8\u00a0Go"),
        *("mem=8589934592", "mem=\u201e8 GB\u201c", "mem={n * 8}GB", "memory=8 gigabytes"),
    ],
    "mem=1536MiB": ["mem=1,5GB", "mem=1.5 GiB", "mem=1_536M"],
    "gpu=1 frac=0.5": [
        *("gpu=1, frac=0,5", "gpu=1,frac=0.5", "gpu=1; frac=0.5", "gpu=1 \\\n frac=0.5"),
        *("gpu=1 # a GPU\nfrac=0.5", "--gpu 1 --frac 0.5", "gpu 1 frac 0.5", "gpu=1\tfrac=.5"),
    ],
    "quota=24GiB": ["quota=24GB", "quota=24 gb", "quota=24576M"],
    "quota=50%": ["quota=50 %", "quota=0.5", "quota=1/2", "quota=50 percent"],
    "quota=off": ["quota=OFF", "quota=None"],
    "logfile=off": ["logfile=none", "logfile=False", "--logfile off", "logfile={None}"],
    "logfile=./off": ["logfile=./off"],
    "in=[off] out=off": ["in=[off] out=off"],
    "frac=0.5 mem=off": ["mem=off frac=0.5"],
    "growth=on": ["growth=True", "growth", "--growth", "growth=1", "growth on", "growth yes"],
    "growth=off": ["growth=False", "--no-growth", "growth off"],
    "timeout=90m": ["timeout=1h30m", "timeout=1h 30 min", "timeout=1,5h", "timeout=01:30:00"],
    "timeout=2s": ["timeout=2", "timeout=2 seconds", "timeout=2000ms"],
    "in=a,b keep=on": ["in=a, b keep", "keep in=[a, b]", "in=a in=b keep", "inputs='a b' --keep"],
    "in=x,path tail=5": ["in=x, path tail=5", "in=x, path, tail 5"],
    "logfile='a,'": ["logfile='a,'"],
    "keep=on on=slurm": ["keep on=slurm", "keep on slurm"],
    "out=none": ["out=None", "out=[]"],
    "tail=1000": ["tail=1,000", "tail=1_000", "tail=1k", "tail=1\u00a0000"],
    "loglevel=off": ["log-level=OFF", "log_level=3"],
    "nproc=max": ["nproc=MAX"],
    "logfile='/my runs/001.log' tail=5": [
        "logfile={folder}/{n:03d}.log tail=5",
        "logfile=\u2018/my runs/001.log\u2019, tail=5",
        "logfile=/my\\ runs/001.log,tail=5",
    ],
    "logfile='a#1{x}$.log'": ["logfile=a#1{{x}}$$.log # comment"],
    "srun='--partition=gpu --time=30'": [
        'srun="--partition=gpu --time=30"',
        "srun=\u201c\u2014partition=gpu --time=30\u201d",
    ],
    "": ["", "  ", "# nothing"],
}


@pytest.mark.parametrize("meant", SPELLINGS)
def test_reads_what_people_type(meant):
    assert {typed: parse(typed, NAMES).words() for typed in SPELLINGS[meant]} == dict.fromkeys(
        SPELLINGS[meant], meant
    )


def test_values_have_the_documented_types():
    found = parse("gpu=auto:2 mem=8GB wait=5m in=x out=none srun='-J \"a b\"' keep")
    assert (found.gpu.count, found.mem, found.wait, found.keep) == (2, 8 << 30, 300, True)
    assert (found.inputs, found.outputs, found.srun) == (("x",), (), ("-J", "a b"))


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("frac=50", "frac=50% or frac=0.5"),
        ("frac=8GB", "mem=8GB"),
        ("frac=4096", "mem=4096MiB"),
        ("frac=0", "gpu=none"),
        ("frac=-0.5", "above 0"),
        ("frac=nan", "such as 0.5"),
        ("mem=8", "mem=8GB"),
        ("mem=4096", "mem=4096MiB"),
        ("mem=0.5", "frac=0.5"),
        ("mem=50%", "frac=50%"),
        ("mem=1,024MB", "1024MB or 1.024MB"),
        ("mem=8 GB 4", "write a size"),
        ("headroom=512", "headroom=512MiB"),
        ("timeout=1:30", "1h30m or 1m30s"),
        ("timeout=0", "timeout=never"),
        ("suspend=2 minuts", "did you mean suspend=2m?"),
        ("wait=1.5huors", "did you mean wait=1.5h?"),
        ("mem=8 gigabyts", "such as mem=8GB"),
        ("tail=5 tail=off", "twice"),
        ("in=x in=off", "twice"),
        ("farc=0.5", "Did you mean frac?"),
        ("gup=1", "Did you mean gpu?"),
        ("memory_limit=1GB", "Did you mean mem?"),
        ("allow_growth=True", "Did you mean growth?"),
        ("memory_growth=True", "Did you mean mem or growth?"),
        ("device=0", "The settings are gpu, frac"),
        ("auto", "Did you mean gpu=auto?"),
        ("1", "gpu=1"),
        ("gpu=atuo", "gpu=auto"),
        ("gpu=0,0", "twice"),
        ("gpu=0.5", "GPU's number"),
        ("gpu=0 gpu=1", "twice"),
        ("gpu= frac=0.5", "gpu needs a value"),
        ("gpu={m}", "NameError"),
        ("gpu=[0, 1", "not closed"),
        ("logfile='a", "not closed"),
        ("loglevel=eror", "loglevel=error"),
        ("frac=0.5 mem=8GB", "Keep one"),
        ("in=a.b", "not a variable's name"),
        ("in=a b", "commas"),
        ("logfile=my run.log", "in quotes"),
        ("threads=0", "1 or more"),
        ("srun=--partition=gpu --time=30", "in quotes"),
        ("gpu=1" + " " * MAX_LINE, "at most 10,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses_with_advice(line, advice):
    with pytest.raises(SettingsError) as refusal:
        parse(line, NAMES)
    assert advice in str(refusal.value)


def test_a_variable_is_a_value_and_never_more_settings():
    assert parse("logfile={name}", {"name": "a' gpu=1 {b}"}) == Settings(logfile="a' gpu=1 {b}")


def test_keywords_take_python_values():
    keywords = {
        "gpu": np.array([0, 1]),
        "percentage": np.float32(0.5),
        "growth": False,
        "wait": timedelta(minutes=5),
        "in_": ["x"],
        "logfile": Path("a b.log"),
        "srun": ["-J", "a b"],
        "mem": None,
    }
    line = "gpu=0,1 frac=.5 growth=off wait=5m in=x logfile='a b.log' srun='-J \"a b\"'"
    assert from_keywords(keywords) == parse(line)
    for wrong in ({"mem": 8}, {"gpu": True}, {"farc": None}, {"logfile": True}):
        with pytest.raises(SettingsError):
            from_keywords(wrong)


def test_a_command_line_keeps_the_shells_words():
    found = from_arguments(["mem=8 GB", "logfile=bob's run.log", "--path", "/a b", "gpu=[0,", "1]"])
    assert found == parse("mem=8GB logfile=\"bob's run.log\" path='/a b' gpu=0,1")


def test_the_nearer_setting_wins():
    defaults = parse("gpu=auto frac=0.25 threads=4")
    assert parse("mem=2GB threads=2").over(defaults) == parse("gpu=auto mem=2GB threads=2")
    assert parse("mem=off").over(defaults).words() == "gpu=auto mem=off threads=4"
    assert parse("frac=1").over(parse("mem=off tail=off")).words() == "frac=1 tail=off"


MEANINGS = {
    "off": "gpu=none growth=off unified=off wait=0s loglevel=off isolate=off idle=forever "
    "suspend=off keep=off",
    "none": "gpu=none wait=0s loglevel=off isolate=off idle=forever suspend=off in=none out=none",
}


@pytest.mark.parametrize("word", MEANINGS)
def test_off_and_none_take_every_setting_back_unless_they_have_a_meaning(word):
    values = {name: key.offers[0] if key.offers else "x" for name, key in KEYS.items()}
    defaults = from_keywords(values | {"keep": True, "mem": None})
    for off in (
        parse(" ".join(f"{name}={word}" for name in KEYS)),
        from_keywords(dict.fromkeys(KEYS, word)),
        from_arguments(f"{name}={word}" for name in KEYS),
    ):
        assert parse(off.words()).over(defaults).settled().words() == MEANINGS[word]


def test_a_path_object_is_a_file_whatever_its_name():
    assert from_keywords({"logfile": Path("off")}).logfile == "./off"
    assert from_keywords({"logfile": False}).words() == "logfile=off"


def test_only_names_what_does_not_belong():
    with pytest.raises(SettingsError, match=r"here does not take keep\. It takes gpu"):
        parse("gpu=1 keep").only({"gpu"}, "here")


PIECES = [*KEYS, *"= ,;'\"[](){}$#\\-:%.0129e/\n\0", "GB", "auto", "none", "on", "m", "n", "\u201c"]
VALUES = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=5).map("".join)
LINES = st.one_of(
    st.text(),
    st.lists(st.sampled_from(PIECES)).map("".join),
    st.lists(st.tuples(st.sampled_from(list(KEYS)), VALUES).map("=".join), max_size=2).map(
        " ".join
    ),
)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(LINES, st.sampled_from([None, NAMES]))
def test_any_line_is_refused_or_read_in_a_way_that_can_be_written_back(line, namespace):
    found = None
    with contextlib.suppress(SettingsError):
        found = parse(line, namespace)
    if found:
        again = parse(found.words())
        assert (again, again.taken_back) == (found, found.taken_back)
