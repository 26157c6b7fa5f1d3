"""The declarations of private names, and that TensorFlow's and Keras's are all in _compat."""

import ast
import re
import types
from pathlib import Path

import pytest

import tfalloc_magic
from tfalloc_magic.system import notices
from tfalloc_magic.system.private_names import Attribute, Member, MissingName, optional

PACKAGE = Path(tfalloc_magic.__file__).parent
TENSORFLOW = PACKAGE / "isolation" / "frameworks" / "tensorflow"
CAP = PACKAGE / "shares" / "memory" / "tensorflow"
PRIVATE_MODULE = re.compile(
    r"\b(tensorflow\.(python|core|compiler|_api)|keras\.src)\b|^\.?src\.|^__internal__"
)
COMPAT = re.compile(r"/_compat|/native\.py")
PRIVATE_NAME = re.compile(r"_(?!_|tfalloc)[A-Za-z]\w*")
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields", "_make"}


def test_a_member_is_found_replaced_or_reported_missing(monkeypatch):
    monkeypatch.setattr(types, "_example", types.SimpleNamespace(size=1), raising=False)
    size = Member("types", "_example.size")
    size.set(2)
    assert (size(), Member("types")()) == (2, types)
    for gone in (Member("types", "_example.gone"), Member("types.gone", "size")):
        for use in (gone, lambda gone=gone: gone.set(1)):
            with pytest.raises(MissingName, match="gone"):
                use()


def test_an_attribute_is_not_created_by_setting_it():
    instance, size = types.SimpleNamespace(), Attribute("Thing", "_size")
    with pytest.raises(MissingName, match=r"Thing\._size is missing"):
        size.set(instance, 1)
    instance._size = 1
    size.set(instance, 2)
    assert size(instance) == 2


def test_an_attribute_that_is_set_late_is_checked_in_the_code_of_its_class():
    class Thing:
        def build(self):
            self._table = getattr(self, "_by_string", None)

    for name in ("_table", "_by_string"):
        Attribute("Thing", name).check_used_by(object, Thing)
    with pytest.raises(MissingName):
        Attribute("Thing", "_renamed").check_used_by(object, Thing)


def test_an_optional_block_is_reported_once_or_for_each_value(capsys):
    for _ in range(2):
        with optional("this example is lost"):
            Member("types", "gone")()
        with notices.collecting() as collected, optional("it is lost", notices.notify):
            Member("types", "gone")()
        assert len(collected) == 1
    assert capsys.readouterr().err.count("tfalloc: types.gone is missing") == 1


def private_names_in(path):
    """Yields the private modules that a file names, and in our TensorFlow code any private name."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            texts = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            is_ours = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls", "sys")
            texts = [] if is_ours or node.attr in NAMED_TUPLE_METHODS else [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts = [] if id(node) in docstrings else [node.value]
        else:
            continue
        for text in texts:
            is_private = {TENSORFLOW, CAP} & {*path.parents} and PRIVATE_NAME.fullmatch(text)
            if is_private or PRIVATE_MODULE.search(text):
                yield f"{path.relative_to(PACKAGE)}:{node.lineno}: {text}"


def test_the_private_names_of_tensorflow_and_keras_are_only_in_compat():
    found = {path: list(private_names_in(path)) for path in PACKAGE.rglob("*.py")}
    assert found[TENSORFLOW / "_compat" / "keras.py"], "the scan finds nothing"
    outside = [name for path in found if not COMPAT.search(str(path)) for name in found[path]]
    assert not outside, "\n".join(outside)
