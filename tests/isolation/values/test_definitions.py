"""The notebook's functions and classes."""

import pytest

from tests.isolation.notebook import Failed
from tfalloc_magic.isolation.values import definitions
from tfalloc_magic.isolation.values.records import NotTransferable

pytestmark = pytest.mark.core


def test_functions_read_and_write_the_live_namespace(nb):
    nb.run("""
        rate, count = 1, 0
        def inner(): return rate
        def outer():
            global count
            count += 1
            return [inner() for _ in 'a']
        before = outer
    """)
    assert nb.quiet("rate = 5; print(outer()); made = lambda: rate; same = outer") == "[5]\n"
    nb.run("rate = 7")
    assert nb.eval("(made(), count, outer is before, same is outer)") == (7, 1, True, True)


def test_an_instance_brings_the_variables_that_its_methods_read(nb):
    nb.run("""
        scale = 2
        class Base:
            @property
            def size(self): return scale
        class C(Base):
            @classmethod
            def make(cls): return cls()
            @staticmethod
            def one(): return 1
            def f(self): return super().size + self.one()
        things = {'c': C()}; method = C.f
    """)
    assert nb.quiet("o = things['c'].make(); print(o.f())") == "3\n"
    nb.run("scale = 3")
    assert nb.eval("(type(o) is C, o.f(), C.f is method)") == (True, 4, True)


def test_changes_to_classes_functions_and_closures_come_back(nb):
    nb.run("""
        class C: made = 0; old = 1
        def counter():
            n = 0
            def up():
                nonlocal n
                n += 1
            return up, lambda: n
        up, read = counter()
        def memo(key, seen={}): return seen.setdefault(key, len(seen))
        o = C()
    """)
    nb.quiet("C.made += 1; C.f = lambda self: 2; del C.old; up(); memo('a'); memo.tag = 3")
    assert nb.eval("(o.made, o.f(), hasattr(o, 'old'), read(), memo('b'), memo.tag)") == (
        (1, 2, False, 1, 1, 3)
    )


@pytest.mark.parametrize("in_worker", [False, True])
def test_a_class_that_is_renamed_or_given_other_bases(nb, in_worker):
    nb.quiet("""
        class A: kind = 'a'
        class B: kind = 'b'
        class C(A): pass
        c = C()
    """)
    (nb.quiet if in_worker else nb.run)("C.__bases__ = (B,); C.__name__ = C.__qualname__ = 'D'")
    read = "print(c.kind, isinstance(c, A), type(c).__name__, C.__qualname__)"
    assert nb.quiet(read) == nb.run(read) == "b False D D\n"


def test_defaults_that_are_set_on_a_generated_constructor(nb):
    nb.quiet("""
        import collections, dataclasses
        Point = collections.namedtuple('Point', 'x y'); Point.__new__.__defaults__ = (0, 0)
        @dataclasses.dataclass
        class Run:
            epochs: int = 1
            losses: list = dataclasses.field(default_factory=list)
    """)
    nb.quiet("Run.__init__.__defaults__ = (7, Run.__init__.__defaults__[1])")
    read = "print(Point(), Run())"
    assert nb.quiet(read) == nb.run(read) == "Point(x=0, y=0) Run(epochs=7, losses=[])\n"


def test_a_parser_still_knows_its_librarys_constants(nb):
    nb.quiet("""
        import argparse
        class Loud(argparse.Action): pass
        parser = argparse.ArgumentParser()
        parser.add_argument('--rate', type=float, default=0.1)
        parser.add_argument('--loud', action=Loud, default=argparse.SUPPRESS)
    """)
    read = "print(vars(parser.parse_args([])))"
    assert nb.quiet(read) == nb.run(read) == "{'rate': 0.1}\n"


KINDS = """
import abc, collections, dataclasses, enum, functools, typing
T = typing.TypeVar('T')
@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    tags: tuple = dataclasses.field(default_factory=tuple)
@dataclasses.dataclass(slots=True)
class Run:
    count: typing.ClassVar[int] = 0
    seed: dataclasses.InitVar[int]
    size: int = dataclasses.field(init=False, default=2)
    name: str = dataclasses.field(kw_only=True, default='n')
    def __post_init__(self, seed): self.size *= seed
    def __repr__(self): return f'{self.name}{self.size}'
class Colour(enum.Enum):
    RED = 1
    BLUE = 2
    AZURE = 2
    def shout(self): return self.name + '!'
class Bits(enum.IntFlag):
    A = 1
    B = 2
Pair = collections.namedtuple('Pair', 'a b')
class Typed(typing.NamedTuple):
    a: int = 1
class Slotted:
    __slots__ = ('a', '__b')
    def __init__(self): self.__b = 2
    def b(self): return self.__b
class Shape(abc.ABC, typing.Generic[T]):
    kinds = []
    def __init_subclass__(cls, sides): Shape.kinds.append((cls, sides))
    @abc.abstractmethod
    def area(self): ...
class Square(Shape, sides=4):
    @functools.cached_property
    def area(self): return 1
class Meta(type):
    def __call__(cls): return 'called'
class Odd(metaclass=Meta): pass
class Options(dict):
    def __init__(self, **values):
        super().__init__(values); self.__dict__ = self
class Oops(ValueError):
    def __init__(self, a, b): super().__init__(f'{a}{b}'); self.a = a
class Text(str): pass
@functools.lru_cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@functools.singledispatch
def kind(value): return 'any'
kind.register(int, lambda value: 'int')
values = [Point(1), Colour.BLUE, Bits.A | Bits.B, Pair([1], 2), Typed(), Slotted(), Square(),
          Options(a=1), Oops(1, 2), functools.partial(fib, 9), Text('t'), typing.List[Point]]
"""
CHECK = """
point, colour, bits, pair, typed, slotted, square, options, oops, partial, text, hint = values
assert point == dataclasses.replace(Point(2), x=1) < Point(2)
assert dataclasses.asdict(point) == {'x': 1, 'tags': ()}
assert dataclasses.fields(Point)[0].default is dataclasses.MISSING
assert colour is Colour.AZURE is Colour(2) and colour.shout() == 'BLUE!' and len(Colour) == 2
assert f'{Run(3, name="m")} {point} {pair}' == 'm6 Point(x=1, tags=()) Pair(a=[1], b=2)'
try: point.other = 1
except dataclasses.FrozenInstanceError: pass
else: raise AssertionError
assert bits == 3 and Bits.A in bits
assert pair._replace(b=3) == Pair([1], 3) and typed.a == 1 and type(typed) is Typed
assert slotted.b() == 2 and not hasattr(slotted, 'a') and not hasattr(slotted, '__dict__')
assert Shape.kinds == [(Square, 4)] and square.area == 1 and Shape.__abstractmethods__ == {'area'}
assert Odd() == 'called' and options.a == 1 and vars(options) is options
assert (str(oops), oops.a) == ('12', 1) and partial() == 34 and type(text) is Text
assert (kind(1), kind('')) == ('int', 'any') and hint == typing.List[Point]
"""


@pytest.mark.parametrize("defined_in_kernel", [True, False])
def test_every_kind_of_class_works_on_the_other_side(nb, defined_in_kernel):
    (nb.run if defined_in_kernel else nb.quiet)(KINDS)
    for cell in (nb.quiet, nb.run, nb.quiet):
        cell(CHECK)


def test_source_goes_with_the_code(nb):
    nb.quiet("def fail():\n    raise ValueError('mine')  # A comment.")
    for cell in (nb.run, nb.isolated):
        with pytest.raises(Failed, match="A comment"):
            cell("fail()")


def test_code_from_another_python_is_compiled_from_its_source(tmp_path):
    (path := tmp_path / "cell.py").write_text("f, g = lambda x: x + 1, lambda x: x + 2\n")
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    make, (_, _, *rest), *_ = definitions.reduce_code(scope["g"].__code__)
    assert type(scope["g"])(make(b"other", b"", *rest), {})(1) == 3


def test_code_from_another_python_without_source_is_refused_by_name():
    scope = {}
    exec("def lost(): pass", scope)
    make, (_, _, *rest), *_ = definitions.reduce_code(scope["lost"].__code__)
    with pytest.raises(NotTransferable, match="lost was compiled by another version of Python"):
        make(b"other", b"", *rest)


@pytest.mark.parametrize("send", ["inputs", "namespace"])
def test_a_value_is_built_after_the_variables_that_its_code_reads(nb, send):
    nb.run("""
        class Cache:
            def __getstate__(self): return 1
            def __setstate__(self, state): self.table = middle()
        def middle(): return [SIZE, *extra[0]]
        a, SIZE, extra, z = [Cache()], 3, [[4]], Cache()
    """)
    source = "print(a[0].table, z.table, SIZE, extra, middle())"
    assert nb.quiet(source, send=send) == "[3, 4] [3, 4] 3 [[4]] [3, 4]\n"
