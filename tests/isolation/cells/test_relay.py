"""An isolated cell shows what an ordinary one would, and can ask for input."""

import os

import ipykernel
import pytest

from tests.support.kernels import (
    isolated,
)
from tests.support.needs import need

pytestmark = pytest.mark.core


def images(result):
    return [data for data in result.displays if "image/png" in data]


def test_python_and_native_lines_arrive_while_the_cell_runs(kernel, tmp_path):
    go = tmp_path / "go"
    cell = kernel.start(
        isolated(f"""
        import ctypes, os, time
        print("a"); os.write(2, b"b\\n"); ctypes.CDLL(None).puts(b"c"); print("dot", end="")
        while not os.path.exists({str(go)!r}): time.sleep(0.01)
        """)
    )
    kernel.read_until(cell, lambda r: r.stdout == "a\nc\ndot" and "b\n" in r.stderr)
    go.touch()
    assert kernel.finish(cell).reply["status"] == "ok"


def test_prints_and_displays_keep_their_order(kernel):
    result = kernel.isolated("for n in range(200):\n    print(n); display(f'd{n}')")
    seen = []
    for content in result.of("stream", "display_data"):
        if content.get("name") == "stdout":
            seen += content["text"].split()
        elif content.get("data", {}).get("text/plain", "").startswith("'d"):
            seen.append(content["data"]["text/plain"].strip("'"))
    assert seen == [text for n in range(200) for text in (str(n), f"d{n}")]


def test_a_flood_arrives_whole(kernel):
    result = kernel.isolated("for n in range(100_000): print(n, 'é€')")
    assert result.stdout == "".join(f"{n} é€\n" for n in range(100_000))


@pytest.mark.parametrize("setup", ["", "%matplotlib inline"])
@pytest.mark.parametrize("ending", ["plt.show()", "pass"])
def test_a_plot_is_exactly_one_image(kernel, setup, ending):
    result = kernel.isolated(
        f"{setup}\nimport matplotlib.pyplot as plt\nplt.plot([2, 1]); {ending}"
    )
    assert len(images(result)) == 1


def test_the_figure_format_follows_the_cell(kernel):
    kernel.ok("%config InlineBackend.figure_formats = ['svg']")
    try:
        result = kernel.isolated("import matplotlib.pyplot as plt\nplt.plot([2, 1]);")
        assert [data for data in result.displays if "image/svg+xml" in data]
    finally:
        kernel.ok("%config InlineBackend.figure_formats = ['png']")


def test_a_display_can_be_updated_and_cleared(kernel):
    result = kernel.isolated("""
        from IPython.display import clear_output
        handle = display("old", display_id=True); handle.update("new"); del handle
        clear_output(wait=True)
    """)
    assert {"text/plain": "'new'"} in result.displays
    assert result.of("clear_output") == [{"wait": True}]


def test_keras_and_tqdm_draw_their_bars(kernel):
    result = kernel.isolated("""
        import numpy as np, tensorflow as tf, tqdm
        for _ in tqdm.trange(3): pass
        def train():
            model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            model.fit(np.ones((64, 2)), np.ones(64))
        train()
    """)
    assert "3/3" in result.stderr
    assert "2/2" in result.stdout and "loss" in result.stdout


def test_widgets_are_relayed_and_known_to_the_kernel(kernel):
    result = kernel.isolated("from tqdm.auto import trange\nfor _ in trange(7): pass")
    opened = {c["comm_id"]: c["data"]["state"]["_model_name"] for c in result.of("comm_open")}
    (bar,) = (key for key, name in opened.items() if name == "FloatProgressModel")
    assert any("application/vnd.jupyter.widget-view+json" in data for data in result.displays)
    assert bar in kernel.reply_to(kernel.client.comm_info())["comms"]
    kernel.ok("import ipywidgets")
    state = kernel.eval(f"ipywidgets.Widget.get_manager_state()['state'][{bar!r}]")
    assert (state["model_name"], state["state"]["value"]) == ("FloatProgressModel", 7)


def test_an_output_widget_captures_by_the_id_of_the_cell(kernel):
    result = kernel.isolated("import ipywidgets\nwith ipywidgets.Output(): print('inside')")
    states = [content["data"].get("state") for content in result.of("comm_msg")]
    assert states == [{"msg_id": result.msg_id}, {"msg_id": ""}]
    kinds = [m["msg_type"] for m in result.messages if m["msg_type"] in ("comm_msg", "stream")]
    assert kinds[-3:] == ["comm_msg", "stream", "comm_msg"]


@pytest.mark.parametrize(("call", "hidden"), [("input", False), ("getpass.getpass", True)])
def test_input(kernel, call, hidden):
    cell = kernel.start(isolated(f"import getpass\nname = {call}('who? ')"), allow_stdin=True)
    question = kernel.client.get_stdin_msg(timeout=120)["content"]
    assert question == {"prompt": "who? ", "password": hidden}
    kernel.client.input("Zoë")
    kernel.finish(cell)
    assert kernel.eval("name") == "Zoë"


def test_an_interrupt_reaches_a_cell_that_waits_for_input(kernel):
    cell = kernel.start(isolated("before = 1\ninput()"), allow_stdin=True)
    kernel.client.get_stdin_msg(timeout=120)
    kernel.interrupt()
    assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt"
    assert kernel.eval("before") == 1


def test_the_debugger(kernel):
    # Under ipykernel 6.17, breakpoint() does nothing in an ordinary cell either.
    stop = "breakpoint()" if ipykernel.version_info >= (6, 29) else "import pdb; pdb.set_trace()"
    cell = kernel.start(isolated(f"x = 41\n{stop}\ny = x"), allow_stdin=True)
    for command in ("!x += 1", "continue"):
        kernel.client.get_stdin_msg(timeout=120)
        kernel.client.input(command)
    kernel.finish(cell)
    assert kernel.eval("y") == 42


def test_tail_bounds_the_cell_and_the_log(kernel, tmp_path):
    log = tmp_path / "my train.log"
    result = kernel.isolated("for n in range(50_000): print(n)", f'tail=5 logfile="{log}"')
    latest = [str(n) for n in range(49_995, 50_000)]
    assert result.stdout.splitlines() == ["[49,995 earlier lines dropped]", *latest]
    assert log.read_text().splitlines() == latest


def test_after_a_flood_each_line_again_survives_a_crash(kernel):
    need(os.path.exists("/proc/thread-self/io"), "a flood is noticed by Linux's count of writes")
    code = """
        import os, sys, time
        while sys.stdout.line_buffering: print("flood")
        while not sys.stdout.line_buffering: time.sleep(0.05)
        print("last words")
        os.kill(os.getpid(), 9)
    """
    assert kernel.fails(isolated(code, "tail=2")).stdout.endswith("flood\nlast words\n")


def test_a_log_holds_the_output_and_the_error(kernel, tmp_path):
    log = tmp_path / "train.log"
    result = kernel.fails(isolated("print('epoch 1')\n1 / 0", f"logfile={log}"))
    assert result.stdout == "epoch 1\n"
    assert log.read_text().startswith("epoch 1\n") and "ZeroDivisionError" in log.read_text()


def test_a_bar_from_an_earlier_cell_is_drawn_only_where_it_is_used(kernel):
    made = kernel.isolated("""
        import tqdm.auto
        text, widget = tqdm.tqdm(total=9, delay=60), tqdm.auto.tqdm(total=7, delay=60)
    """)
    assert "/9" not in made.text and "/7" not in made.text
    used = kernel.isolated("text.update(9); text.close(); widget.update(7); widget.close()")
    assert used.stderr.count("\n") == 1 and "9/9" in used.stderr
    assert sum("7/7" in shown["text/plain"] for shown in used.displays) == 1
    kernel.ok("own = tqdm.tqdm(range(5))")
    assert kernel.isolated("sum(own)").stderr.count("\n") == 1


def test_a_log_for_which_the_disk_has_no_room_costs_only_a_notice(bare_kernel, tmp_path):
    bare_kernel.ok("""
        import errno, os, sys
        def refuse(event, arguments):
            if event == "open" and str(arguments[0]).endswith("no-room.log"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sys.addaudithook(refuse)
    """)
    result = bare_kernel.isolated("print('ran')", f"logfile={tmp_path}/no-room.log")
    assert result.stdout == "ran\n" and "no-room.log cannot be written" in result.stderr
