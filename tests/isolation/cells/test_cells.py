"""An isolated cell can do what an ordinary one can: history, magics, help and await."""

import re

import pytest

pytestmark = pytest.mark.core


def test_the_last_expression_is_the_result_and_fills_the_history(kernel):
    result = kernel.isolated("x = [1, 2]\nx")
    count = result.reply["execution_count"]
    assert result.value == "[1, 2]"
    assert result.of("execute_result")[0]["execution_count"] == count
    assert kernel.eval(f"(_ is x, Out[{count}] is x, _{count} is x)") == (True, True, True)
    assert kernel.isolated("_ + [3]").value == "[1, 2, 3]"
    assert kernel.isolated("x;").value is None


def test_magics_and_shell_commands(kernel):
    kernel.ok("word = 'there'")
    result = kernel.isolated("!echo hi {word}\n%time n = len(word)\nlines = !echo one")
    assert "hi there" in result.stdout and "Wall time" in result.stdout
    assert kernel.eval("(n, list(lines))") == (5, ["one"])
    assert "Wall time" in kernel.isolated("%%time\nm = n + 1").stdout
    assert kernel.eval("m") == 6


def test_the_notebooks_own_magic(kernel):
    kernel.ok("""
        from IPython.core.magic import register_line_magic
        @register_line_magic
        def shout(line): print(line.upper())
    """)
    assert kernel.isolated("%shout hey").stdout == "HEY\n"


def test_an_extension_is_loaded_only_for_its_magics(kernel, tmp_path):
    (tmp_path / "greeter.py").write_text(
        "def greet(line): print('hello', line)\n"
        "def load_ipython_extension(shell): shell.register_magic_function(greet)"
    )
    kernel.ok(f"import sys; sys.path.append({str(tmp_path)!r})\n%load_ext greeter")
    assert kernel.isolated("%greet you").stdout == "hello you\n"
    assert kernel.isolated("'greeter' in sys.modules").value == "False"


def test_help_goes_to_the_pager(kernel):
    (payload,) = kernel.isolated("len?").reply["payload"]
    assert "Return the number of items" in payload["data"]["text/plain"]


def test_top_level_await(kernel):
    assert kernel.isolated("import asyncio\nx = await asyncio.sleep(0, 5)\nx + 1").value == "6"
    assert kernel.eval("x") == 5


def test_capture_around_an_isolated_cell(kernel):
    assert kernel.ok("%%capture got\n%%tf_isolated\nprint('in')\n7").stdout == ""
    assert kernel.eval("got.stdout") == "in\n"
    assert kernel.eval("got.outputs[0].data") == {"text/plain": "7"}


def test_the_cell_ends_with_one_quiet_line(kernel):
    (line,) = kernel.isolated("print(1)").displays
    pattern = r"CPU · [\d.]+ s · peak \d+ MiB of host memory · released"
    assert re.fullmatch(pattern, line["text/plain"])
