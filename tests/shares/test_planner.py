import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfalloc_magic.errors import NoSuchCardError, ShareError, TfallocError
from tfalloc_magic.gpus.model import Card, Process, Snapshot
from tfalloc_magic.gpus.registry import Reservation
from tfalloc_magic.gpus.room import Asker
from tfalloc_magic.gpus.turns import Request
from tfalloc_magic.settings import parse
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.planner import Machine, make_plan
from tfalloc_magic.system.units import MIB

ME = 1


def card(index, total=16384, held=None, other=0, mig=None, **fields):
    processes = tuple(Process(pid, mib * MIB) for pid, mib in (held or {}).items())
    used = (sum((held or {}).values()) + other) * MIB
    uuid = f"GPU-a{index}" if mig is None else f"MIG-b{index}{mig}"
    return Card(index, uuid, "X", total * MIB, used, total * MIB - used, processes, mig, **fields)


def promise(pid, mib, index=0, used=0, **fields):
    return Reservation(pid, f"GPU-a{index}", mib * MIB, used=used * MIB, **fields)


def plan(line, *cards, asker=None, **fields):
    return make_plan(parse(line), Machine(Snapshot(cards), asker=asker or Asker(ME), **fields))


def room(the_card, *reservations, **asker):
    found = plan("frac=1", the_card, reservations=reservations, asker=Asker(ME, **asker))
    return found.share // MIB


def test_one_line_says_which_gpu_how_much_and_tensorflows_name():
    found = plan("gpu=1 frac=0.5", card(0, 6144), card(1, 24576))
    assert found.describe() == "GPU 1 (X): 12 GiB of 24 GiB (50%), as /GPU:0 in TensorFlow."
    assert found.mask == "GPU-a1"
    assert Plan.from_json(found.to_json()) == found
    assert "12 GiB" in found.advice_for("ResourceExhaustedError")


def test_numbers_count_among_the_gpus_that_were_given():
    cards = [card(index, other=1000 if index in (4, 6) else 0) for index in range(8)]
    masks = [plan(f"gpu={gpu}", *cards, mask="4,6").mask for gpu in (1, 0, "auto", "auto:2", "all")]
    assert masks == ["GPU-a6", "GPU-a4", "GPU-a4", "GPU-a4,GPU-a6", None]
    for gpu in (2, 4, "GPU-a0", "auto:3"):
        with pytest.raises(NoSuchCardError, match=r"CUDA_VISIBLE_DEVICES=4,6 gives gpu=0 \(GPU 4"):
            plan(f"gpu={gpu}", *cards, mask="4,6")


@pytest.mark.parametrize(
    ("mask", "labels"),
    [("", []), ("-1", []), ("1,7,0", ["GPU 1"]), ("0,0", []), ("GPU-a1, 0", ["GPU 1", "GPU 0"])],
)
def test_a_mask_is_read_as_cuda_reads_it(mask, labels):
    assert [g.label for g in plan("frac=0.5", card(0), card(1), mask=mask).grants] == labels


def test_mig_slices():
    cards = card(0), card(1, 10240, mig=0), card(1, 20480, mig=1)
    assert plan("frac=0.5", *cards, mask="MIG-b10").share == 5120 * MIB
    assert [plan(f"gpu={gpu}", *cards).mask for gpu in ("1:0", "MIG-b11", "auto", "all")] == [
        *("MIG-b10", "MIG-b11", "MIG-b11", "GPU-a0")
    ]
    with pytest.raises(NoSuchCardError, match=r"split into MIG slices.*gpu=1:1"):
        plan("gpu=1", *cards)
    with pytest.raises(TfallocError, match="only alone"):
        plan("gpu=0,1:0", *cards)


def test_with_no_gpu_only_a_named_one_is_an_error():
    for line in ("", "frac=0.5", "gpu=auto:2 mem=8GB"):
        assert plan(line).describe() == "Running on the CPU. This machine has no GPU."
    with pytest.raises(NoSuchCardError, match="gpu=none"):
        plan("gpu=0")


def test_a_lost_gpu_is_passed_over():
    cards = Card(0, "", "?", error="lost"), card(1)
    assert plan("", *cards).mask == plan("gpu=auto", *cards).mask == "GPU-a1"
    with pytest.raises(NoSuchCardError, match="lost"):
        plan("gpu=0", *cards)


def test_a_gpu_of_unknown_size_takes_mem_but_not_frac():
    assert plan("mem=8GB", Card(0, "GPU-a", "GB10")).share == 8192 * MIB
    with pytest.raises(ShareError, match="mem="):
        plan("frac=0.5", Card(0, "GPU-a", "GB10"))


def test_a_refusal_gives_a_share_that_does_fit():
    busy = {"reservations": [promise(8, 4000)]}
    with pytest.raises(ShareError) as refusal:
        plan("frac=0.5", card(0, held={7: 6000}), **busy)
    assert "mem=6384MiB or frac=0.38" in str(refusal.value)
    assert "pid 7 holds 5.9 GiB; pid 8 has reserved 3.9 GiB" in str(refusal.value)
    assert plan("mem=6384MiB", card(0, held={7: 6000}), **busy).share == 6384 * MIB
    with pytest.raises(ShareError):
        plan("mem=6385MiB", card(0, held={7: 6000}), **busy)


def test_two_halves_fit_beside_the_drivers_overhead():
    second = plan("frac=0.5", card(0, held={9: 4}, other=3), reservations=[promise(7, 8192)])
    assert second.share == (8192 - 7) * MIB


def test_auto_counts_use_and_promises_but_not_both_for_one_process():
    cards = card(0, held={7: 5000}), card(1, held={8: 1000}), card(2, 4096)
    reserved = [promise(7, 6000, used=5000), promise(8, 7000, 1, used=1000)]
    assert plan("gpu=auto mem=8GB", *cards, reservations=reserved).mask == "GPU-a0"
    with pytest.raises(ShareError, match=r"each of 2 GPUs.*mem=9384MiB"):
        plan("gpu=auto:2 mem=10000MiB", *cards, reservations=reserved)


def test_a_kernel_and_its_worker_are_not_counted_twice():
    kernel, worker = promise(7, 8000, used=3000), promise(8, 8000, owner=7, used=3000)
    assert room(card(0, held={8: 3000}), kernel, worker) == 16384 - 8000
    kernel, worker = promise(7, 8000, used=500), promise(8, 8000, owner=7)
    assert room(card(0, held={7: 500}), kernel, worker) == 16384 - 8500
    assert room(card(0), promise(ME, 8000)) == 16384
    mine = promise(8, 8000, owner=ME, used=3000)
    assert room(card(0, held={8: 3000}), mine) == 16384 - 8000
    assert room(card(0, held={8: 3000}), mine, ignores_workers=True) == 16384


def test_another_containers_use_is_not_counted_twice_however_the_driver_lists_it():
    reserved = promise(7, 8000, used=5000, container=1)
    assert room(card(0, held={900: 2000, 901: 5000}), reserved) == 16384 - 10000
    assert room(card(0, other=7000), reserved) == 16384 - 10000


def test_the_same_pid_in_another_container_is_another_process():
    assert room(card(0), promise(ME, 8000, container=1)) == 16384 - 8000
    assert room(card(0), promise(7, 4000), promise(8, 4000, owner=7, container=1)) == 16384 - 8000


def test_only_earlier_waiters_go_first():
    waiter = promise(7, 8000, state="waiting", ticket=5)
    requests = [Request(promise(ME, 0, state="waiting", ticket=ticket)) for ticket in (4, 6)]
    plans = [plan("frac=1", card(0), reservations=[waiter], request=own) for own in requests]
    assert [found.share // MIB for found in plans] == [16384, 8384]


def test_a_full_gpu_does_not_stop_code_that_asks_for_no_share():
    assert "GPU 0 is full: pid 7" in plan("", card(0, held={7: 16000})).note
    with pytest.raises(ShareError, match="No share fits"):
        plan("gpu=auto", card(0, held={7: 16000}))


@pytest.mark.parametrize(
    ("line", "machine", "advice"),
    [
        ("frac=2", {}, "200% is more than the whole GPU.*unified=on"),
        ("mem=20GB", {}, "unified=on"),
        ("frac=0.01", {}, "headroom"),
        ("frac=2 unified=on", {"host_free": 1024 * MIB}, "mem=17408MiB"),
        ("frac=2 unified=on", {"can_page": False}, "WSL"),
    ],
)
def test_shares_that_cannot_work(line, machine, advice):
    with pytest.raises(ShareError, match=advice):
        plan(line, card(0), **machine)


def test_unified_memory_needs_a_gpu_that_pages():
    grant = plan("frac=2 unified=on", card(0, held={7: 1000})).grants[0]
    assert (grant.share, grant.reserve) == (32768 * MIB, 15384 * MIB)
    with pytest.raises(ShareError, match=r"6\.0"):
        plan("frac=2 unified=on", card(0, compute_capability=(5, 2)))


LOAD = st.tuples(st.integers(1000, 200_000), st.floats(0, 0.7), st.floats(0, 0.5))
SHARES = st.floats(0.001, 1).map("frac={}".format) | st.integers(1, 50_000).map("mem={}M".format)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    st.lists(LOAD, min_size=1, max_size=4),
    st.none() | st.lists(st.integers(0, 3), unique=True),
    st.sampled_from(["all", "auto", "auto:2", "0", "1", "1,0", "GPU-a2"]),
    SHARES,
    st.integers(0, 1500),
)
def test_a_plan_never_exceeds_the_share_or_leaves_the_given_gpus(loads, mask, gpu, share, headroom):
    cards = [
        card(i, total, {10 + i: int(total * used)}) for i, (total, used, _) in enumerate(loads)
    ]
    reserved = [promise(20 + i, int(load[0] * load[2]), i) for i, load in enumerate(loads)]
    line = f"gpu={gpu} {share} headroom={headroom}M"
    text = None if mask is None else ",".join(map(str, mask))
    try:
        found = plan(line, *cards, mask=text, reservations=reserved)
    except TfallocError:
        return
    asked = parse(line)
    for grant in found.grants:
        index = int(grant.uuid[-1])
        assert mask is None or index in mask
        assert grant.share <= (asked.mem or asked.frac * grant.total)
        assert grant.share + reserved[index].size <= cards[index].free
        limit = found.limit_mib(grant)
        assert limit > 0 and limit % 2 == 0 and (limit + headroom) * MIB <= grant.share
    assert found.mask == (",".join(grant.uuid for grant in found.grants) or None)
