"""Under isolate=all no statement runs twice, whatever else the kernel is asked meanwhile."""

import os

import ipykernel
import pytest

from tests.support.kernels import Result

needs_subshells = pytest.mark.skipif(ipykernel.version_info < (7,), reason="needs ipykernel 7")


@pytest.fixture
def kernel(kernel, tmp_path):
    """A kernel whose `mark(name)` notes where it ran, and whose `pause()` waits for `resume`."""
    os.mkfifo(tmp_path / "gate")
    kernel.ok(f"""
        import os
        def mark(name):
            with open({str(tmp_path / "marks")!r}, "a") as file:
                print(name, "kernel" if os.getpid() == {kernel.pid} else "worker", file=file)
        def pause():
            print("paused", flush=True)
            with open({str(tmp_path / "gate")!r}) as gate: gate.read()
    """)
    kernel.marks = lambda: (tmp_path / "marks").read_text().splitlines()
    kernel.resume = lambda: (tmp_path / "gate").write_text("")
    return kernel


@pytest.fixture
def ask_subshell(kernel):
    """Returns a function that sends a request to a subshell, as a frontend's console does."""
    client = kernel.client
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell = client.get_control_msg(timeout=60)["content"]["subshell_id"]

    def ask(code, kind="execute_request", **content):
        message = client.session.msg(kind, {"code": code, "silent": False, **content})
        message["header"]["subshell_id"] = subshell
        client.shell_channel.send(message)
        return Result(message["msg_id"])

    yield ask
    client.control_channel.send(
        client.session.msg("delete_subshell_request", {"subshell_id": subshell})
    )
    client.get_control_msg(timeout=60)


def start_paused(kernel, code):
    return kernel.read_until(kernel.start(code), lambda cell: "paused" in cell.stdout)


def statuses(kernel, count):
    """Returns the statuses of the next replies, which may come in any order."""
    return [kernel.client.get_shell_msg(timeout=60)["content"]["status"] for _ in range(count)]


@needs_subshells
@pytest.mark.parametrize("first_line", ["", "%tfalloc isolate=off\n%tfalloc isolate=all"])
def test_requests_from_a_subshell_while_a_cell_runs(kernel, ask_subshell, first_line):
    kernel.ok("%tfalloc isolate=all")
    cell = start_paused(kernel, f"{first_line}\nmark('a')\npause()\nmark('b')\nmark('c')")
    assert kernel.finish(ask_subshell("%tfalloc")).reply["status"] == "ok"
    assert kernel.finish(ask_subshell("mark('s'); mark('t')", silent=True)).reply["status"] == "ok"
    assert (
        "mark"
        in kernel.finish(ask_subshell("mar", "complete_request", cursor_pos=3)).reply["matches"]
    )
    kernel.resume()
    assert kernel.finish(cell).reply["status"] == "ok"
    assert kernel.marks() == ["a worker", "s kernel", "t kernel", "b worker", "c worker"]


@needs_subshells
def test_a_cell_from_a_subshell_waits_its_turn(kernel, ask_subshell):
    start_paused(kernel, "%tfalloc isolate=all\npause()\nmark('a')\nmark('b')")
    kernel.read_until(ask_subshell("mark('s')\nmark('t')"), lambda cell: "waits" in cell.text)
    kernel.resume()
    assert statuses(kernel, 2) == ["ok", "ok"]
    assert kernel.marks() == ["a worker", "b worker", "s worker", "t worker"]


@needs_subshells
def test_a_subshell_turns_isolation_off_and_on_under_a_running_cell(kernel, ask_subshell):
    start_paused(kernel, "%tfalloc isolate=all\npause()\nmark('a')\nx = 'b'")
    kernel.read_until(ask_subshell("%tfalloc isolate=off\nmark(x)"), lambda cell: cell.stdout)
    kernel.resume()
    assert statuses(kernel, 2) == ["ok", "ok"]
    cell = start_paused(kernel, "pause()\nmark('c')")
    kernel.finish(ask_subshell("%tfalloc isolate=all\nmark('s')"))
    kernel.resume()
    kernel.finish(cell)
    assert kernel.marks() == ["a worker", "b kernel", "s worker", "c kernel"]


@pytest.mark.core
def test_cells_that_run_cells(kernel):
    kernel.ok(r"""
        get_ipython().run_cell("mark('a')\n%tfalloc isolate=all\nmark('b')")
        %tfalloc isolate=off
        mark('c')
        if True:
            %tfalloc isolate=all
            get_ipython().run_cell("mark('d')", silent=True)
            get_ipython().run_cell("mark('e')\nmark('f')")
        get_ipython().run_cell("mark('g')\nmark('h')")
        mark('i')
    """)
    in_kernel = "acd"
    assert kernel.marks() == [
        f"{n} {'kernel' if n in in_kernel else 'worker'}" for n in "abcdefghi"
    ]


@pytest.mark.core
def test_a_cell_is_cut_exactly_after_the_statement_that_says_isolate_all(kernel):
    result = kernel.fails("""
        mark('é'); get_ipython().run_line_magic('tfalloc', 'isolate=all'); mark('b')
        @mark
        class Named(metaclass=lambda *_: 'c'): pass
        1 / 0
    """)
    assert kernel.marks() == ["é kernel", "b worker", "c worker"]
    assert "> 4 1 / 0" in result.error
    kernel.ok("%tfalloc isolate=off")
    assert not kernel.eval("{'run_code', 'run_ast_nodes'} & set(vars(get_ipython())) or 0")
