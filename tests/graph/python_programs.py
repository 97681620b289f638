"""Random Python functions that read and change state, called graphed and plainly while that state changes.

Each program is source text, which runs twice over: once with `rt.graphed` and once without.

    python -m tests.graph.python_programs FIRST COUNT
"""

import contextvars
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import ModuleType

import infinirt_core as rt

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, functools, itertools, operator, os, sys, threading
import types, weakref
import numpy as np

class Plain:
    bias = 0
    def __init__(self, a, b): self.a, self.b = a, b
    def get(self, name, *, default=None): return getattr(self, name, default)
    def __getitem__(self, name): return self.__dict__[name]
    def __add__(self, number): return number + self.bias
    def __eq__(self, other): return True
    def __hash__(self): return 0

class Slotted:
    __slots__ = "a", "b", "__weakref__"
    def __init__(self, a, b): self.a, self.b = a, b

@dataclasses.dataclass
class Record:
    a: object
    b: object

class Stored:
    def __set_name__(self, owner, name): self.name = "_" + name
    def __get__(self, instance, owner): return self if instance is None else instance.__dict__[self.name]
    def __set__(self, instance, value): instance.__dict__[self.name] = value

class Described(Plain):
    a = Stored()
    b = property(lambda self: self._b, lambda self, value: setattr(self, "_b", value))
    def get(self, name, *, default=None): return super().get(name)

class Forwarding:
    def __init__(self, a, b): object.__setattr__(self, "table", {"a": a, "b": b})
    def __getattr__(self, name):
        if name == "table" or name not in self.table: raise AttributeError(name)
        return self.table[name]
    def __setattr__(self, name, value): self.table[name] = value

class Intercepting(Plain):
    def __getattribute__(self, name): return super().__getattribute__(name)
    def __setattr__(self, name, value): super().__setattr__(name, value)

class Row(list):
    def __getitem__(self, place): return super().__getitem__(place)

class Table(dict):
    pass

Pair = collections.namedtuple("Pair", "a b")

def cells(a, b):
    def access(name, *value):
        nonlocal a, b
        if value and name == "a": a, = value
        elif value: b, = value
        else: return a if name == "a" else b
    return access

def defaults(a, b):
    def get(name, a=a, *, b=b): return a if name == "a" else b
    return get

def set_default(function, name, value):
    if name == "a": function.__defaults__ = (value,)
    else: function.__kwdefaults__["b"] = value

def as_class(a, b): return type("Made", (type("Base", (), {"a": a}),), {"b": b})

def as_module(a, b):
    module = types.ModuleType("made")
    module.a, module.b = a, b
    return module

def matched(value, name):
    match value:
        case Record(a, b) | object(a=a, b=b) | {"a": a, "b": b} | [a, b]: return a if name == "a" else b

def yielded(value):
    yield value

def packed(*args, **kwargs): return sum(args, []) if args else kwargs

@contextlib.contextmanager
def changed(get, put, value):
    old = get()
    put(value)
    try: yield
    finally: put(old)

def helper(number, scale=1): return number * scale

def in_a_thread(function):
    found = []
    thread = threading.Thread(target=lambda: found.append(function()))
    thread.start(), thread.join()
    return found[0]

LEVEL, local, variable, lock = 1, threading.local(), contextvars.ContextVar("level", default=0), threading.Lock()
ticks, log, seen, tally = itertools.count(), collections.deque(maxlen=2), set(), collections.defaultdict(int)
numbers, raw, plain = np.arange(3), bytearray(3), Plain(0, 0)
cached = functools.lru_cache(2)(lambda key: Plain(LEVEL + key, 0))
watched, bound = weakref.ref(plain), functools.partial(helper, scale=2)
"""
ATTRIBUTE = (
    (
        "{0}.{name}",
        "getattr({0}, '{name}')",
        "operator.attrgetter('{name}')({0})",
        "getattr({0}, *['{name}', 0])",
    ),
    ("setattr({0}, '{name}', {value})",),
)
OF_OBJECTS = ("matched({0}, '{name}')", "list(map(lambda each: each.{name}, [{0}]))[0]")
OF_DICTS = (
    "vars({0})['{name}']",
    "{0}.__dict__.get('{name}')",
    "copy.copy({0}).{name}",
    "dict(vars({0}))['{name}']",
)
INDEXED = (
    *(
        "{0}[{place}]",
        "{0}[{place} - len({0})]",
        "list({0})[{place}]",
        "[*{0}][{place}]",
        "[each for each in {0}][{place}]",
    ),
    *(
        "next(itertools.islice({0}, {place}, None))",
        "operator.getitem({0}, {place})",
        "dict(enumerate({0}))[{place}]",
    ),
    *("list(itertools.chain.from_iterable(yielded({0})))[{place}]", "(lambda *args: args[{place}])(*{0})"),
    *("list(zip(*[{0}]))[{place}][0]", "list(reversed({0}))[-1 - {place}]", "copy.copy({0})[{place}]"),
)
OF_LISTS = (
    "{0}[:][{place}]",
    "({0} + [])[{place}]",
    "packed({0})[{place}]",
    "sum(map(lambda _: {0}, [0]), [])[{place}]",
)
KEYED = (
    *(
        "{0}['{name}']",
        "{0}.get('{name}')",
        "dict({0})['{name}']",
        "{{**{0}}}['{name}']",
        "packed(**{0})['{name}']",
    ),
    *(
        "list(map({0}.get, ['{name}']))[0]",
        "dict({0}.items())['{name}']",
        "list({0}.values())[{place}]",
        "{0}.copy()['{name}']",
    ),
    *(
        "operator.itemgetter('{name}')({0})",
        "types.MappingProxyType({0})['{name}']",
        "collections.ChainMap({0})['{name}']",
    ),
)
SET_INDEX, SET_KEY = (
    ("{0}.__setitem__({place}, {value})",),
    ("operator.setitem({0}, '{name}', {value})", "{0}.update({name}={value})"),
)
# For each way to hold two values: how it is made, how one is read, and how one is replaced.
HOLDERS = {
    "[{}, {}]": (INDEXED + OF_LISTS, SET_INDEX),
    "Row([{}, {}])": (INDEXED, SET_INDEX),
    "collections.deque([{}, {}])": (INDEXED, SET_INDEX),
    "({}, {})": ((*INDEXED, "matched({0}, '{name}')"), ()),
    "Pair({}, {})": ((*INDEXED, "{0}.{name}"), ()),
    **dict.fromkeys(("dict(a={}, b={})", "Table(a={}, b={})", "collections.OrderedDict(a={}, b={})"), (KEYED, SET_KEY)),
    "collections.defaultdict(int, a={}, b={})": (KEYED, SET_KEY),
    "Plain({}, {})": ((*ATTRIBUTE[0], *OF_OBJECTS, *OF_DICTS, "{0}['{name}']", "{0}.get('{name}')"), ATTRIBUTE[1]),
    **dict.fromkeys(("Record({}, {})", "types.SimpleNamespace(a={}, b={})", "Intercepting({}, {})"), (ATTRIBUTE[0] + OF_OBJECTS + OF_DICTS, ATTRIBUTE[1])),
    "Described({}, {})": ((*ATTRIBUTE[0], *OF_OBJECTS, "{0}.get('{name}')"), ATTRIBUTE[1]),
    "Slotted({}, {})": ((*ATTRIBUTE[0], *OF_OBJECTS, "copy.copy({0}).{name}"), ATTRIBUTE[1]),
    **dict.fromkeys(("Forwarding({}, {})", "as_module({}, {})"), (ATTRIBUTE[0] + OF_OBJECTS, ATTRIBUTE[1])),
    "as_class({}, {})": ((*ATTRIBUTE[0], "{0}().{name}"), ATTRIBUTE[1]),
    "cells({}, {})": (("{0}('{name}')", "functools.partial({0}, '{name}')()"), ("{0}('{name}', {value})",)),
    "defaults({}, {})": (("{0}('{name}')",), ("set_default({0}, '{name}', {value})",)),
}  # fmt: skip
# Each is a way to read a number, and ways to change it.
SOURCES = (
    ("LEVEL", "globals().update(LEVEL={0})"),
    ("globals()['LEVEL']", "LEVEL = {0}"),
    ("getattr(local, 'level', 0)", "local.level = {0}"),
    ("variable.get()", "variable.set({0})"),
    ("int(os.getenv(__name__, 0))", "os.environ[__name__] = '{0}'"),
    ("int(numbers.sum())", "numbers[1] = {0}", "numbers = np.arange({0} + 2)"),
    ("len(numbers[1:].tolist()) + numbers.shape[0]", "numbers = np.arange({0} + 2)"),
    ("raw[0]", "raw[0] = {0}"),
    ("cached(0).a", "cached(0).a = {0}", "cached.cache_clear(); LEVEL = {0}", "cached({0}), cached({0} + 5)"),
    ("watched().a", "plain.a = {0}"),
    ("(plain + 1)", "Plain.bias = {0}", "Plain.__add__ = lambda self, number: {0}", "plain.bias = {0}"),
    ("(1 if plain else 0)", "Plain.__bool__ = lambda self: {0} > 1", "plain.__class__ = Intercepting"),
    ("helper(2)", "helper.__defaults__ = ({0},)", "helper.__code__ = (lambda number, scale=1: {0}).__code__"),
    ("bound(1)", "bound.keywords['scale'] = {0}"),
    ("abs(-2)", "abs = lambda number: {0}"),
    ("len(seen) + (1 in seen)", "seen ^= {{{0}}}"),
    ("tally[0]", "tally[0] = {0}", "tally.clear()"),
    ("sum(log)", "log.append({0})"),
    ("imported()", "sys.modules[NAME].level = {0}", "sys.modules[NAME] = as_module(0, 0); sys.modules[NAME].level = {0}"),
    ("__import__('importlib').import_module(NAME).level", "sys.modules[NAME].level = {0}"),
)  # fmt: skip
EFFECTS = (
    "total += next(ticks)", "log.append(total % 5)", "seen.add(total % 3)", "tally[total % 2] += 1", "numbers[0] += 1",
    "LEVEL += 1", "LEVEL = 2", "local.level = total % 3", "variable.set(total % 3)", "Plain.bias = total % 2", "raw[0] = total % 3",
    "with lock: total += LEVEL", "total += in_a_thread(lambda: LEVEL)", "total += max(map(next, [ticks]))", "plain.a += 1",
    "token = variable.set(7); total += variable.get(); variable.reset(token)", "list(map(log.append, [1]))",
    "total += len([*zip(ticks, [0])])", "numbers[:2].fill(total % 4)",
)  # fmt: skip
ROOTS = ("first", "engine.part", "given", "fixed")
OTHER_THREAD = ThreadPoolExecutor(1)


@dataclass
class Tree:
    """A holder of two trees, or with no `holder`, a number."""

    holder: str = ""
    parts: list = field(default_factory=list)

    def source(self, rng, is_steady):
        if not self.holder:
            return str(1 if is_steady else rng.randrange(3))
        return self.holder.format(*(each.source(rng, is_steady) for each in self.parts))


def grow(rng, depth):
    if depth == 0:
        return Tree()
    return Tree(rng.choice(list(HOLDERS)), [grow(rng, rng.randrange(depth)) for _ in range(2)])


def walk(rng, root, tree, for_writing=False):
    """An expression for a number in a tree. For writing: a statement's template, and the tree that it replaces."""
    text, last = root, None
    while tree.holder and not (for_writing and last and rng.random() < 0.3):
        reads, writes = HOLDERS[tree.holder]
        place = rng.randrange(2)
        if tree.parts[place].holder.startswith(("cells", "defaults")):  # An instance would bind the function.
            reads = [each for each in reads if "}()." not in each]
        words = {"place": place, "name": "ab"[place]}
        if writes:
            store = rng.choice(writes).format(text, value="VALUE", **words)
            last = store, tree.parts[place], reads[0].format(text, **words)
        text, tree = rng.choice(reads).format(text, **words), tree.parts[place]
    return last if for_writing else text


def generate(seed):
    """A program's source, its options, and the statements to run before each of its calls."""
    rng, name = random.Random(seed), f"made_{seed}"
    shape = grow(rng, rng.randint(1, 3))
    trees = {root: shape if rng.randrange(2) else grow(rng, rng.randint(1, 3)) for root in ROOTS}
    used, sources = rng.sample(list(ROOTS), rng.randint(1, 3)), rng.sample(SOURCES, rng.randint(0, 3))

    def number():
        root = rng.choice(used)
        return rng.choice(sources)[0] if sources and rng.randrange(3) == 0 else walk(rng, root, trees[root])

    def statement():
        root, other = rng.choice(used), rng.choice(used)
        write = walk(rng, root, trees[root], True)
        kind = rng.choices(
            ("read", "branch", "alias", "loop", "undone", "write", "effect", "raise"),
            (8, 3, 1, 1, 2, 0.4, 0.6, 0.3),
        )[0]
        if kind == "branch":
            return f"total += {number()} if {number()} else 7 + {number()}"
        if kind == "alias":
            return f"total += {root} is {other}"
        if kind == "loop":
            return f"total += sum({number()} for _ in range({number()} % 3))"
        if kind in ("undone", "write") and write:
            store, value = write[0].replace("VALUE", "value"), write[1].source(rng, False)
            if kind == "write":
                return write[0].replace("VALUE", value)
            return f"with changed(lambda: {write[2]}, lambda value: {store}, {value}): total += {number()}"
        if kind == "effect":
            return rng.choice(EFFECTS)
        return f"total += 6 // {number()}" if kind == "raise" else f"total = total * 3 + {number()}"

    def change():
        root, other = rng.choice(used), rng.choice(list(ROOTS))
        kind = rng.choices(("part", "root", "alias", "source"), (4, 1, 1, 2))[0]
        if kind == "source" and sources:
            return rng.choice(rng.choice(sources)[1:]).format(rng.randrange(4))
        if kind == "alias" and trees[root] is trees[other]:
            return f"{root} = {other}"
        if kind == "part" and (write := walk(rng, root, trees[root], True)):
            return write[0].replace("VALUE", write[1].source(rng, rng.randrange(2)))
        return f"{root} = {trees[root].source(rng, rng.randrange(2))}"

    lines = [
        f"NAME = {name!r}; sys.modules[NAME] = as_module(0, 0); sys.modules[NAME].level = 0; engine = Plain(0, 0)",
        f"def imported():\n    from {name} import level\n    return level",
        *(f"{root} = {tree.source(rng, True)}" for root, tree in trees.items()),
        "def step(stream, given, fixed):\n    global LEVEL\n    total = 0",
        *(f"    {statement()}" for _ in range(rng.randint(1, 4))),
        "    stream.fill(out := stream.device.empty(1, 'uint8'), total % 251)\n    return out, total",
        "def state(): return [" + ", ".join(walk(rng, root, trees[root]) for root in used for _ in range(6)),
        "    , "
        + ", ".join(
            source[0] for source in SOURCES if "cached" not in source[0] and "tally" not in source[0]
        ),
        "    , dict(tally), repr(ticks), list(log)]",
    ]
    changes = [
        "; ".join(change() for _ in range(rng.choice((0, 0, 0, 1, 1, 2)))) for _ in range(rng.randint(4, 10))
    ]
    return "\n".join(lines), [(each, rng.random() < 0.1, rng.random() < 0.05) for each in changes]


COMPILED_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def history(source, changes, stream, is_graphed):
    """Each call's result or error, and the state after it."""
    scope = vars(ModuleType("program"))
    sys.modules["program"] = ModuleType("program")
    exec(COMPILED_PRELUDE, scope)
    exec(source, scope)
    step = rt.graphed(scope["step"], static=["fixed"]) if is_graphed else scope["step"]
    outcomes = []

    def call(is_prepared):
        arguments = stream, scope["given"], scope["fixed"]
        try:
            if is_graphed and is_prepared:
                step.prepare(*arguments)
        except rt.StateError:
            pass
        try:
            out, total = step(*arguments)
        except ZeroDivisionError:
            return "raised"
        return int(out.numpy()[0]), total

    try:
        for change, is_elsewhere, is_prepared in changes:
            exec(change, scope)
            # What `prepare` leaves in a cache may be older than a plain call's.
            is_prepared &= "cached" not in source.partition("def step")[2] and "variable.set" not in source
            outcomes.append(
                OTHER_THREAD.submit(contextvars.Context().run, call, is_prepared).result()
                if is_elsewhere
                else call(is_prepared)
            )
            outcomes.append(scope["state"]())
    finally:
        scope["os"].environ.pop("program", None)
        del sys.modules[scope["NAME"]], sys.modules["program"]
    return outcomes, step.stats() if is_graphed else None


def check(seed, stream, seen):
    source, changes = generate(seed)
    (expected, _), (found, stats) = (
        contextvars.Context().run(history, source, changes, stream, each) for each in (False, True)
    )
    program = f"seed {seed}\n{source}\n{changes}"
    assert found == expected, program
    assert not any("could not be followed" in reason for reason in stats.reasons), (
        f"{stats.reasons}\n{program}"
    )
    seen.update(
        programs=1, captures=stats.captures, hits=stats.replays - stats.captures, plain_calls=stats.eager
    )
    return stats


def run(first, count):
    stream, seen = rt.device("cpu").stream(), Counter()
    for seed in range(first, first + count):
        check(seed, stream, seen)
    return seen


if __name__ == "__main__":
    print(dict(run(*map(int, sys.argv[1:]))))
