"""Cells and scripts that several of the browser's tests use."""

from tests.support.kernels import WITHOUT_TENSORFLOW

LOAD = "%load_ext tfalloc_magic"
LOAD_WITHOUT_TENSORFLOW = f"%env PYTHONPATH={WITHOUT_TENSORFLOW['PYTHONPATH']}\n{LOAD}"
OVERFLOWING = """root => [...root.querySelectorAll('.tfa-line > *, p, button')]
    .filter(e => e.getBoundingClientRect().right > root.getBoundingClientRect().right + 0.5)
    .map(e => e.outerHTML)"""


def is_snapshot(request):
    return "/tfalloc/snapshot" in request.url
