"""Checks of what the example notebooks show, whichever program ran them."""

import re


def text_and_images(outputs):
    """Returns what a notebook printed and how many images it drew, if it ran without a fault."""
    assert not [output for output in outputs if output["output_type"] == "error"]
    text = "".join("".join(output.get("text", "")) for output in outputs)  # It may be in lines.
    assert not re.search("did not come back|Warning|WARNING", text), text
    return text, sum("image/png" in output.get("data", {}) for output in outputs)


def check_the_tour(outputs):
    """On a GPU one cell must run out of memory, and on the CPU none may fail."""
    errors = [output["ename"] for output in outputs if output["output_type"] == "error"]
    text, images = text_and_images([one for one in outputs if one["output_type"] != "error"])
    if "There is no GPU here" in text:
        assert not errors
        assert "nothing to suspend" in text
    else:
        assert errors == ["ResourceExhaustedError"]
        for words in ("MiB  coarse", "raise the share:", "): 4 GiB of", "has left the GPU"):
            assert words in text
    in_kernel, in_worker = map(float, re.findall(r"Accuracy.*: (.*)", text))
    assert in_kernel > 0.9 and abs(in_kernel - in_worker) < 0.01
    assert "Its process still exists: False" in text
    assert images == 1
