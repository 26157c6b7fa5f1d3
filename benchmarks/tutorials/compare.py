"""Decides whether two runs of a cell showed the same, and if not, whether tfalloc said why."""

import base64
import difflib
import hashlib
import io
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOTICE = re.compile(r"^tfalloc: (.*)\n?", re.MULTILINE)
# These do not explain a difference in the cell that shows them.
_BESIDE_THE_POINT = re.compile("on the CPU|No GPU|did not come back|Resumed in", re.IGNORECASE)
# TensorFlow's sums differ in their last digits between ordinary runs, and so a curve's shading.
_SHADES = 4
_UNIT = r"(?:[nuµμm]?s|sec|seconds?|min)\b"
_KERNEL = r"runpy|ipykernel\w*|traitlets|tornado|asyncio|IPython|tfalloc_magic/(workers|ipython)"
_INCIDENTAL = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        # TensorFlow's native log, which every new process starts again.
        (r"^(?:[IWE]\d{4} [\d:.]+ +\d+ |\d{4}-\d\d-\d\d [\d:.]+: [IWE] ).*\n?", ""),
        (r"^=== Source Location Trace: ===\n(?:\S+:\d+(?:\n|$))*", ""),
        (r"^WARNING: All log messages before absl::InitializeLog.*\n?", ""),
        # A difference of two clock readings, printed with no unit.
        (r"(?i)\b((?:time|took|elapsed|execution)\b[^\n\d]{0,30})\d+\.\d{10,}", r"\1TIME"),
        # A progress bar that a callback's line cut short shows whichever step was last drawn.
        (r"^ *(\d+)/(?!\1 )\d+ [━\[].*\n?", ""),
        (r"0x[0-9a-f]{6,}|(?<![\d.])1[34]\d{13}\b", "ADDRESS"),
        (r"/tmp/[\w./-]*|\btmp\w{8}\b", "TEMPORARY"),
        # In a printed traceback: the kernel's own frames, and lines moved down by the magic's.
        (rf'^ *File "[^"]*\b(?:{_KERNEL})\b[^"]*", line \d+.*\n?', ""),
        (r'(TEMPORARY(?:", line |:))\d+', r"\1N"),
        (r"\bIn ?\[\d+\]", "In[]"),
        (r"(__inference_\w*?|__forward_\w*?)_\d+\b", r"\1_ADDRESS"),
        (r"\b\d{8}-\d{6}\b|\b\d\d?:\d\d(:\d\d(\.\d+)?)?\b", "TIME"),
        (rf" *\b\d+(?:\.\d+)?(?:e-\d+)? ?{_UNIT}(?:/\w+)?", " TIME"),
    )
]


@dataclass(frozen=True)
class Verdict:
    number: int
    diff: list[str]
    reason: str | None


def _as_shown(text):
    """A progress bar is redrawn as often as time allows: only its last state counts."""
    lines = _COLOUR.sub("", text).split("\n")
    return "\n".join(re.split("[\r\b]", line.rstrip("\r"))[-1].rstrip() for line in lines)


def _stream(outputs, name):
    return "".join(one["text"] for one in outputs if one.get("name") == name)


def _picture(content, seen):
    """Its number among the different pictures that have been `seen`."""
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(content))), int)
    for number, other in enumerate(seen):
        if other.shape == pixels.shape and np.abs(other - pixels).max() <= _SHADES:
            return number
    seen.append(pixels)
    return len(seen) - 1


def shown(outputs, pictures):
    """What a reader sees, as lines, without timings, addresses, temporary paths or our own."""
    parts = [_stream(outputs, "stdout")]
    for output in outputs:
        data = output.get("data", {})
        if output["output_type"] == "error":
            parts.append(f"{output['ename']}: {output['evalue']}")
        elif "tfalloc-line" not in data.get("text/html", ""):
            for kind, content in sorted(data.items()):
                if kind == "image/png":
                    parts.append(f"{kind} {_picture(content, pictures)}")
                elif kind.startswith("image/"):
                    parts.append(f"{kind} {hashlib.sha256(content.encode()).hexdigest()[:12]}")
                elif kind.startswith("text/"):
                    parts.append(content)
    parts.append(_NOTICE.sub("", _stream(outputs, "stderr")))
    text = "\n".join(map(_as_shown, parts))
    for pattern, replacement in _INCIDENTAL:
        text = pattern.sub(replacement, text)
    return [line for line in text.splitlines() if line]


def failed(run):
    return [number for number, outputs in enumerate(run, 1) if _errors(outputs)]


def _errors(outputs):
    return [output for output in outputs if output["output_type"] == "error"]


def _said(outputs):
    """Notices, and the errors with which a placeholder explains itself."""
    said = _NOTICE.findall(_COLOUR.sub("", _stream(outputs, "stderr")))
    said = [text for text in said if not _BESIDE_THE_POINT.search(text)]
    return said + [
        error["evalue"] for error in _errors(outputs) if "tf_isolated" in error["evalue"]
    ]


def cells(sources, ordinary, other):
    """An earlier cell's explanation counts for a later one that uses a name which it bound."""
    verdicts, explained = [], {}
    for number, (source, expected, got) in enumerate(zip(sources, ordinary, other, strict=True), 1):
        pictures = []
        sides = shown(expected, pictures), shown(got, pictures)
        diff = list(difflib.unified_diff(*sides, lineterm="", n=0))[2:]
        said = _said(got)
        earlier = [explained[name] for name in re.findall(r"\w+", source) if name in explained]
        reason = None
        if diff and said:
            reason = f"said why: {said[0]}"
        elif diff and earlier:
            reason = f"follows from cell {max(earlier)}, which said why"
        bound = re.findall(r"^\s*([][()*\w, ]+?) *=(?!=)", source, re.MULTILINE)
        for name in re.findall(r"\w+", " ".join(bound)):
            if reason:
                explained[name] = number
            else:
                explained.pop(name, None)
        verdicts.append(Verdict(number, diff, reason))
    return verdicts
