"""A `--setup` file that replaces the downloads of TensorFlow's tutorials with small made-up data.

The data has the shape of the real thing and is the same in every run. It needs Pillow and pandas.
"""

import re
from pathlib import Path

import numpy as np

_HERE = '__import__("offline")'
_REWRITES = [
    (r"[\w.]*\bget_file\(", f"{_HERE}.get_file("),
    (r"[\w.]*mnist\.load_data\(", f"{_HERE}.digits("),
    (r"([\w.]*applications\.[A-Z]\w+)\(", rf"{_HERE}.pretrained(\1, "),
    (r"\b(initial_epochs|fine_tune_epochs) = 10\b", r"\1 = 2"),
]


def rewrite(source):
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)
    return source


def digits():
    random = np.random.default_rng(0)
    labels = random.integers(10, size=1280, dtype="u1")
    images = random.integers(128, size=(1280, 28, 28), dtype="u1")
    images[np.arange(1280), 2 * labels + 4] += 127
    return (images[:1024], labels[:1024]), (images[1024:], labels[1024:])


def pretrained(application, **options):
    """Random weights, with batch statistics that fit them. Otherwise every feature is zero, and
    rounding alone decides each prediction."""
    model = application(**{**options, "weights": None})
    momenta = {layer: layer.momentum for layer in model.layers if hasattr(layer, "momentum")}
    for layer in momenta:
        layer.momentum = 0.0
    shape = [size or 96 for size in model.input_shape[1:]]
    model(np.random.default_rng(0).uniform(-1, 1, (8, *shape)).astype("f"), training=True)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    return model


def get_file(fname, origin, **_):
    """Writes into the working folder, and returns what Keras would."""
    path = Path("downloads", fname).resolve()
    path.parent.mkdir(exist_ok=True)
    makers = {
        "flower_photos": _flowers,
        "cats_and_dogs": _pets,
        "fsns": _records,
        "titanic": _passengers,
        "creditcard": _payments,
        ".txt": _verse,
    }
    make = next((make for word, make in makers.items() if word in origin), None)
    if make is None:
        raise FileNotFoundError(f"There is no stand-in for {origin}. Add one to {__file__}.")
    make(path, np.random.default_rng(0))
    return str(path)


def _photos(folder, kinds, each, random):
    from PIL import Image

    for kind in kinds:
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            pixels = random.integers(256, size=(6, 8, 3), dtype="u1")
            Image.fromarray(pixels).resize((64, 48)).save(folder / kind / f"{number}.jpg")


def _flowers(path, random):
    _photos(path, ["daisy", "dandelion", "roses", "sunflowers", "tulips"], 8, random)


def _pets(path, random):
    for split, each in (("train", 32), ("validation", 80)):
        _photos(path.parent / "cats_and_dogs_filtered" / split, ["cats", "dogs"], each, random)


def _records(path, random):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for number in range(12):
            example = tf.train.Example()
            image = tf.io.encode_png(random.integers(256, size=(15, 60, 3), dtype="u1"))
            example.features.feature["image/encoded"].bytes_list.value.append(image.numpy())
            example.features.feature["image/text"].bytes_list.value.append(b"Sign %d" % number)
            writer.write(example.SerializeToString())


def _passengers(path, random):
    import pandas as pd

    columns = {
        "survived": [0, 1],
        "sex": ["male", "female"],
        "age": [4.0, 22.0, 38.5],
        "n_siblings_spouses": [0, 1, 3],
        "parch": [0, 2],
        "fare": [7.25, 53.1],
        "class": ["First", "Third"],
        "deck": ["C", "unknown"],
        "embark_town": ["North", "South"],
        "alone": ["n", "y"],
    }
    table = {name: random.choice(values, 627) for name, values in columns.items()}
    pd.DataFrame(table).to_csv(path, index=False)


def _payments(path, random):
    import pandas as pd

    table = pd.DataFrame(random.normal(size=(4096, 30)).round(3)).add_prefix("V")
    table["Class"] = (random.random(4096) < 0.05).astype(int)
    table.to_csv(path.with_suffix(".csv"), index=False)


def _verse(path, random):
    path.write_text("".join(f"Line {number} of {path.stem}\n" for number in range(40)))
