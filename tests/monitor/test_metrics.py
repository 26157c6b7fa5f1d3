"""The series of a snapshot, read back with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families

from tests.gpusim.driver import holder
from tests.support.scripts import command
from tfalloc_magic.gpus.model import Card, Process, Snapshot
from tfalloc_magic.monitor.metrics import Metrics


def series(text):
    return {
        (s.name.removeprefix("tfalloc_"), s.labels["gpu"], s.labels.get("user")): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
        if s.value
    }


def test_figures_add_up_by_gpu_and_user():
    odd = 'b"o\\b\n\udcff'
    card = Card(
        1,
        "MIG-1",
        "A100",
        total=1000,
        used=400,
        mig_index=2,
        processes=(
            Process(1, 100, "ann", notebook="secret.ipynb", share=300, idle_since=1),
            Process(2, 200, "ann", share=150),
            Process(3, 50),
            Process(4, None, odd),
        ),
        reserved=(Process(5, 0, odd, share=70),),
        waiting=(Process(6, 0, "ann", share=500), Process(7, 0, "ann", share=9, suspended=True)),
        suspended=(Process(8, 0, "ann", share=30, suspended=True),),
    )
    text = Metrics(Snapshot((card, Card(2, "", "", error="lost")))).text().decode()
    assert "secret" not in text
    assert series(text) == {
        ("gpu_total_bytes", "1:2", None): 1000,
        ("gpu_used_bytes", "1:2", None): 400,
        ("gpu_unattributed_bytes", "1:2", None): 50,
        ("memory_held_bytes", "1:2", "ann"): 300,
        ("memory_held_bytes", "1:2", ""): 50,
        ("memory_reserved_bytes", "1:2", "ann"): 200,
        ("memory_reserved_bytes", "1:2", 'b"o\\b ?'): 70,
        ("memory_idle_bytes", "1:2", "ann"): 300,
        ("memory_suspended_bytes", "1:2", "ann"): 39,
        ("requests_waiting", "1:2", "ann"): 2,
    }


def test_a_share_that_is_lent_to_a_worker_or_program_counts_once():
    kernel = Process(1, 100, "ann", kernel=1, share=800, idle_since=1)
    borrower = Process(2, 200, "ann", kernel=1, share=700)
    card = Card(0, "GPU-0", "A100", total=1000, used=300, processes=(kernel, borrower))
    found = series(Metrics(Snapshot((card,))).text().decode())
    figures = [found[f"memory_{kind}_bytes", "0", "ann"] for kind in ("held", "reserved", "idle")]
    assert figures == [300, 500, 100]


def test_the_command_prints_them(new_machine):
    machine = new_machine()
    with holder(machine, 1000, 1) as process:
        found = series(command("status", "--prometheus", env=machine.env).stdout)
        held = [(key[1], size) for key, size in found.items() if key[0] == "memory_held_bytes"]
        assert held == [("1", machine.usage(1)[process.pid] << 20)]
