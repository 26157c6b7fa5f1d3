"""Each kind of definition means in another process what it meant where it was made."""

import sys
import textwrap

import pytest

pytestmark = pytest.mark.core

IMPORTS = """
import abc, collections, collections.abc, contextlib, copy, dataclasses, enum, functools
import inspect, itertools, numbers, operator, pickle, re, types, typing, weakref, asyncio
"""
# Each has a definition, and an expression whose value must be the same everywhere.
KINDS = {
    "weak proxies": (
        """
        class Node:
            def __call__(self): return id(self)
        node = Node()
        proxy, dead = weakref.proxy(node), weakref.proxy(set())
        """,
        "proxy() == id(node), type(proxy).__name__, type(dead).__name__",
    ),
    "subclasses that no code names": (
        """
        class Base: pass
        class First(Base): pass
        class Second(Base): pass
        """,
        "sorted(cls.__name__ for cls in Base.__subclasses__())",
    ),
    "virtual subclasses": (
        """
        class Source(abc.ABC): pass
        class Mine: pass
        Source.register(list); Source.register(Mine); collections.abc.Sequence.register(Mine)
        """,
        "isinstance([], Source), isinstance(Mine(), Source), issubclass(Mine, typing.Sequence)",
    ),
    "abstract members": (
        """
        class Base(abc.ABC):
            @property
            @abc.abstractmethod
            def size(self): ...
            @classmethod
            @abc.abstractmethod
            def make(cls): ...
        class Done(Base):
            size = 1
            def make(): ...
        """,
        "sorted(Base.__abstractmethods__), inspect.isabstract(Base), Done().size",
    ),
    "nested classes": (
        """
        class Outer:
            class Kind(enum.Enum):
                A = 1
            @dataclasses.dataclass
            class Options:
                n: int = 1
            Pair = collections.namedtuple("Pair", "a b")
        def factory(n):
            class Local(Outer):
                def get(self): return n, __class__.__name__
            return Local
        held = {"made": [factory(3)()], "kind": Outer.Kind.A}
        """,
        "held['made'][0].get(), held['kind'] is Outer.Kind.A, Outer.Options(), Outer.Pair(1, 2)",
    ),
    "enums": (
        """
        class Planet(enum.Enum):
            EARTH = (5.9, 6.3)
            def __init__(self, mass, radius): self.mass = mass
            @classmethod
            def _missing_(cls, value): return cls.EARTH
        class Colour(str, enum.Enum):
            RED = "red"; CRIMSON = "red"
        Mask = enum.IntFlag("Mask", "R W X")
        both = Mask.R | Mask.W
        """,
        "Planet(0).mass, Colour.CRIMSON is Colour('red'), Colour.RED.upper(), Mask.R in both",
    ),
    "enums with their own __new__": (
        """
        class Coded(bytes, enum.Enum):
            def __new__(cls, code, label):
                member = bytes.__new__(cls, [code])
                member._value_, member.label = code, label
                return member
            X = (3, "x")
        class Level(enum.IntEnum):
            def __new__(cls, value, text):
                member = int.__new__(cls, value * 10)
                member._value_, member.text = value, text
                return member
            LOW = 1, "low"
        """,
        "Coded(3).label, bytes(Coded.X), Level(1).text, Level.LOW + 0",
    ),
    "metaclasses and hooks": (
        """
        class Meta(type):
            registry = []
            def __init__(cls, *args, **options):
                super().__init__(*args); Meta.registry.append(cls.__name__)
            def __len__(cls): return 5
        class Root(metaclass=Meta):
            def __init_subclass__(cls, tag=None): cls.tag = tag
        class Leaf(Root, tag="t"): pass
        """,
        "len(Leaf), Leaf.tag, Meta.registry, type(Leaf) is Meta",
    ),
    "descriptors and slots": (
        """
        class Named:
            def __set_name__(self, owner, name): self.name = name
            def __get__(self, obj, owner): return self.name
        class Slotted:
            __slots__ = ("a", "__b", "__weakref__")
            field = Named()
            def __init__(self): self.a = self.__b = 1
            b = property(lambda self: self.__b, doc="the b")
            plus = functools.partialmethod(lambda self, n: self.a + n, 2)
        class One: __slots__ = "only"
        slotted = Slotted()
        """,
        "slotted.b, slotted.field, slotted.plus(), Slotted.b.__doc__, hasattr(One(), '__dict__')",
    ),
    "generics": (
        """
        T = typing.TypeVar("T", bound=int)
        P = typing.ParamSpec("P")
        class Box(typing.Generic[T]):
            item: T
        class Ints(Box[int]): pass
        Id = typing.NewType("Id", int)
        alias = typing.Optional[Box[Id]]
        """,
        "Box.__parameters__ == (T,), Ints.__orig_bases__, Box[int](). __class__, Id(3), alias, P",
    ),
    "protocols and typed containers": (
        """
        @typing.runtime_checkable
        class Sized(typing.Protocol):
            def __len__(self): ...
        class Row(typing.TypedDict, total=False):
            a: int
        class Wide(Row):
            b: str
        class Point(typing.NamedTuple):
            x: int
            y: int = 2
            def norm(self): return self.x + self.y
        """,
        "isinstance([], Sized), isinstance(1, Sized), sorted(Wide.__required_keys__), "
        "Wide(b=''), Point(1).norm(), Point._field_defaults, typing.get_type_hints(Wide)",
    ),
    "dataclasses": (
        """
        @dataclasses.dataclass(frozen=True, order=True, slots=True, kw_only=True)
        class Frozen:
            n: int = 1
            tags: tuple = dataclasses.field(default_factory=tuple, metadata={"m": 1})
            limit: typing.ClassVar[int] = 3
        Made = dataclasses.make_dataclass("Made", ["a"])
        """,
        "Frozen() < Frozen(n=2), dataclasses.replace(Frozen(), n=5), dataclasses.asdict(Made(1)), "
        "dict(dataclasses.fields(Frozen)[1].metadata)",
    ),
    "subclasses of built-in types": (
        """
        class Celsius(float): unit = "C"
        class Text(str): pass
        class Failure(KeyError):
            def __init__(self, a, b): super().__init__(a); self.b = b
        class Table(collections.defaultdict): pass
        parts = Celsius(2), Text("a"), Failure(1, 2), Table(list, a=[1])
        parts[1].note = 1
        """,
        "parts, parts[0].unit, parts[1].note, parts[2].b, parts[3].default_factory",
    ),
    "members with the names of a class's own attributes": (
        """
        class Proxy:
            __name__ = "other"
            __class__ = property(lambda self: int)
        """,
        "Proxy.__name__, Proxy().__name__, isinstance(Proxy(), int)",
    ),
    "closures": (
        """
        def pair():
            n = 0
            def even(k): return k == 0 or odd(k - 1)
            def odd(k): return k != 0 and even(k - 1)
            def unset(): return never
            return even, unset
            never = 1
        even, unset = pair()
        """,
        "even(4), unset.__code__.co_freevars",
    ),
    "signatures": (
        """
        def full(a: int, /, b: "str" = "b", *c, d: float = 1.0, **e) -> None:
            "Its text."
        full.mark = [1]
        @functools.wraps(full)
        def wrapped(*args): pass
        """,
        "str(inspect.signature(wrapped)), wrapped.__doc__, wrapped.mark is full.mark",
    ),
    "single dispatch": (
        """
        @functools.singledispatch
        def show(x): return "any"
        @show.register
        def _(x: int): return "int"
        class Shower:
            @functools.singledispatchmethod
            def show(self, x): return "any"
            @show.register
            def _(self, x: str): return "str"
        """,
        "show(1), show(''), Shower().show(''), Shower().show(1), len(show.registry)",
    ),
    "generators and coroutines": (
        """
        @contextlib.contextmanager
        def managed(): yield 1
        async def later(): return 2
        def count(): yield from range(2)
        """,
        "managed().__enter__(), asyncio.run(later()), list(count())",
    ),
    "methods as values": (
        """
        class Owner:
            @classmethod
            def name(cls): return cls.__name__
            def me(self): return self
            @functools.cached_property
            def cached(self): return 4
            @functools.lru_cache
            def kept(self): return 5
        owner = Owner()
        calls = [Owner.name, owner.me, "a".upper, dict.fromkeys, str.lower, (1).__add__]
        getters = operator.itemgetter(1), operator.attrgetter("real"), functools.partial(max, 3)
        """,
        "calls[0](), calls[1]() is owner, calls[2](), calls[3]('a'), calls[4]('B'), calls[5](1), "
        "getters[0]('ab'), getters[1](2), getters[2](1), owner.cached, owner.kept()",
    ),
    "singletons and odd types": (
        """
        odd = [type(None), ..., NotImplemented, types.FunctionType, int | None, list[int],
               types.MappingProxyType({1: 2}), re.compile("a", re.I)]
        """,
        "odd",
    ),
    "a module made at run time": (
        """
        made = types.ModuleType("made")
        exec("N = 1\\ndef get(): return N", vars(made))
        made.N = 2
        """,
        "made.get(), made.get.__globals__ is vars(made), made.__name__",
    ),
    "own pickling": (
        """
        class Own:
            def __reduce__(self): return Own, (), {"rebuilt": True}
        """,
        "pickle.loads(pickle.dumps(Own())).rebuilt, type(copy.deepcopy(Own())) is Own",
    ),
}
if sys.version_info >= (3, 12):
    KINDS["type parameters"] = (
        """
        class Stack[T]:
            def top(self) -> T: ...
        def first[T: int](items: list[T]) -> T: ...
        type Pairs[K] = list[tuple[K, K]]
        """,
        "Stack[int], Stack.__type_params__[0].__name__, first.__type_params__[0].__bound__, "
        "Pairs[int], Pairs.__value__.__origin__",
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_definition_means_the_same_everywhere(nb, kind):
    definition, expression = KINDS[kind]
    show = f"print(({expression}))"
    expected = nb.quiet(f"{IMPORTS}{textwrap.dedent(definition)}\n{show}")
    assert nb.quiet(show) == expected
    assert nb.run(show) == expected
