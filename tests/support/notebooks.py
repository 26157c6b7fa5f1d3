"""Checks of what the example notebooks show, whichever program ran them."""

import re


def text_and_images(outputs):
    """Returns what a notebook printed and how many images it drew, if it ran without a fault."""
    assert not [output for output in outputs if output["output_type"] == "error"]
    text = "".join("".join(output.get("text", "")) for output in outputs)  # It may be in lines.
    assert not re.search("did not come back|Warning|WARNING", text), text
    return text, sum("image/png" in output.get("data", {}) for output in outputs)


def check_the_tour(outputs):
    text, images = text_and_images(outputs)
    assert float(re.search(r"Validation accuracy: (.*)", text)[1]) > 0.9
    assert "TensorFlow loaded in this kernel: False" in text
    assert "nothing to suspend" in text
    assert images == 1
