import pytest

from tfalloc_magic.system.logs import Tail

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("stream", "text", "dropped"),
    [
        (b"a\nb\nc\n", "b\nc\n", 1),
        (b"a\nb\nc", "b\nc", 1),
        (b"a\r\nb\r\n", "a\nb\n", 0),
        (b"a\n" + b"".join(b"\r%d%%" % n for n in range(2000)) + b"\n", "a\n1999%\n", 0),
        (b"1/2\b\b\b\r2/2 done\n", "2/2 done\n", 0),
        ("wait é\b|\b/".encode(), "wait /", 0),
        (b"outer\n" + b"\rinner\x1b[A\n" * 50 + b"\rlast", "outer\nlast", 0),
    ],
    ids=["lines", "unfinished", "crlf", "tqdm", "keras", "spinner", "nested"],
)
def test_tail_keeps_what_a_terminal_would_show(stream, text, dropped):
    for size in (1, 7, len(stream)):
        tail = Tail(2)
        for at in range(0, len(stream), size):
            tail.write(stream[at : at + size])
        assert (tail.text(), tail.dropped) == (text, dropped)
