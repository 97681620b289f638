"""Makes the API reference from docstrings, and says what they leave out. Run it for the list of those gaps.

It reads the sources, since compiled classes keep no annotations.
"""

import ast
import enum
import importlib.util
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import infinirt_core as rt
from tests.docs.pages import table
from tests.support import ROOT

# Classes that users make themselves. The others come from calls.
CONSTRUCTED = {"GraphPool", "Graphed", "Param", "eager"}
# A call that returns one of these says how long it lives, or what it keeps alive.
OWNERS = {"Buffer", "Event", "Graph", "GraphExec", "Kernel", "Module", "Stream", "TensorView"}
PLAIN_TYPES = {"cython.bint": "bool", "npt.NDArray[Any]": "numpy.ndarray", "np.dtype[Any]": "numpy.dtype"}
SAYS_RESULT = re.compile(
    r"^(As|An?|The|Every|Say|Create|Allocate|Count|Draw|Find|Make|Open|View)\b|\b[Rr]eturn"
)
SAYS_LIFETIME = re.compile(r"\b(alive|lives?|outlives|[Vv]iew|loaded|closed?)\b")


@dataclass
class Entry:
    """One public function, method, property or class."""

    name: str
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    path: Path
    doc: str

    @property
    def is_call(self):
        decorators = "".join(map(ast.unparse, self.node.decorator_list))
        return not isinstance(self.node, ast.ClassDef) and "property" not in decorators

    @property
    def result(self):
        spelled = ast.unparse(self.node.returns) if getattr(self.node, "returns", None) else "None"
        for internal, public in PLAIN_TYPES.items():
            spelled = spelled.replace(internal, public)
        return spelled

    @property
    def parameters(self):
        found = (each.arg for each in ast.walk(self.node.args) if isinstance(each, ast.arg))
        return [name for name in found if name not in ("self", "stream")]  # The page explains `stream` once.

    def signature(self):
        if not self.is_call:
            return self.name if self.result == "None" else f"{self.name}: {self.result}"
        bare = ast.parse(f"def f({ast.unparse(self.node.args)}): pass").body[0].args
        for each in ast.walk(bare):
            if isinstance(each, ast.arg):
                each.annotation = None
        listed = re.sub(r"^self(, /)?(, )?", "", ast.unparse(bare)).replace("MappingProxyType({})", "{}")
        is_block = self.result.startswith(("Iterator", "AbstractContextManager"))
        result = "" if self.result in ("None", "Any") or is_block else f" -> {self.result}"
        return f"{'with ' * is_block}{self.name}({listed}){result}".replace("'", '"')


@cache
def source_of(module):
    origin = Path(importlib.util.find_spec(module).origin)
    path = origin.with_name(origin.name.partition(".")[0] + ".py")
    return path, ast.parse(path.read_text())


def definitions(body):
    """By name. A property's getter stands for it, and an overloaded function's last definition."""
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    found = [node for node in body if isinstance(node, kinds)]
    return {
        node.name: node for node in found if "setter" not in "".join(map(ast.unparse, node.decorator_list))
    }


def entry_of(value, name):
    path, tree = source_of(value.__module__)
    node = definitions(tree.body)[value.__name__]
    return Entry(name, node, path, ast.get_docstring(node) or "")


def members(kind):
    """The entries of a class: itself, then its public methods and properties, the inherited ones among them."""
    whole = entry_of(kind, kind.__name__)
    found = {}
    for base in [kind] if kind is rt.CaptureBlock else kind.__mro__:  # Its base is the core's recorder.
        if base.__module__.startswith(rt.__name__):
            owner = entry_of(base, base.__name__)
            for name, node in definitions(owner.node.body).items():
                member = Entry(f"{whole.name}.{name}", node, owner.path, ast.get_docstring(node) or "")
                found.setdefault(name, member)
    if whole.name in CONSTRUCTED:
        whole.node = found["__init__"].node
    return [whole, *(member for name, member in sorted(found.items()) if not name.startswith("_"))]


def is_error(value):
    return isinstance(value, type) and issubclass(value, BaseException)


def public(module):
    """What a module exports that has a docstring of its own."""
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if callable(value)}


def functions(module):
    found = public(module).items()
    return [entry_of(value, name) for name, value in found if not isinstance(value, type)]


def classes():
    found = {**public(rt), **public(rt.runtime)}.values()
    return sorted((each for each in found if isinstance(each, type)), key=lambda kind: kind.__name__)


def entries():
    return [*functions(rt), *functions(rt.runtime), *(each for kind in classes() for each in members(kind))]


def text_with_references(entry, known):
    """Its docstring, and those that it defers to with "As `other`"."""
    owner = entry.name.rpartition(".")[0]
    names = re.findall(r"\b(?:[Aa]s|as for) `([\w.]+)|`([\w.]+)` describes", entry.doc)
    others = (known.get(f"{owner}.{a or b}") or known.get(a or b) for a, b in names)
    rest = {name: each for name, each in known.items() if each is not entry}
    return " ".join([entry.doc, *(text_with_references(each, rest) for each in others if each)])


def gaps(entry, known):
    """What its docstring leaves out. `known` has every entry, by name."""
    if not entry.doc:
        return ["a docstring"]
    if not entry.is_call:
        return []
    text = text_with_references(entry, known)
    raised = [each.exc for each in ast.walk(entry.node) if isinstance(each, ast.Raise) and each.exc]
    errors = {name for each in raised for name in re.findall(r"^(\w+Error)\(", ast.unparse(each))}
    missing = [
        f"`{name}`"
        for name in [*entry.parameters, *sorted(errors)]
        if not re.search(rf"\b{name.replace('_', '[_ ]')}(s|es)?\b", text, re.I)
    ]
    if (
        entry.result != "None"
        and not entry.result.startswith("Iterator")
        and not SAYS_RESULT.search(entry.doc)
    ):
        missing.append("its result")
    if entry.result in OWNERS and not SAYS_LIFETIME.search(f"{text} {known[entry.result].doc}"):
        missing.append("its result's lifetime")
    return missing


def all_gaps(found):
    known = {entry.name: entry for entry in found}
    return [
        f"{entry.path.relative_to(ROOT)}: {entry.name} lacks {', '.join(missing)}"
        for entry in found
        if (missing := gaps(entry, known))
    ]


def paragraphs(doc):
    return [" ".join(each.split()) for each in doc.split("\n\n")]


def item(entry):
    first, *rest = paragraphs(entry.doc)
    return "\n\n  ".join([f"- **`{entry.signature()}`**  \n  {first}", *rest])


def class_section(kind):
    whole, *rest = members(kind)
    parts = [f"### {whole.name}", *[f"**`{whole.signature()}`**"] * whole.is_call, *paragraphs(whole.doc)]
    if issubclass(kind, enum.Enum):
        parts.append(f"Members: {', '.join(f'`{name}`' for name in kind.__members__)}.")
    elif fields := getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", None):
        parts.append(f"Fields: {', '.join(f'`{name}`' for name in fields if not name.startswith('_'))}.")
    return "\n\n".join([*parts, *map(item, rest)])


def error_row(kind):
    bases = ", ".join(f"`{base.__name__}`" for base in kind.__bases__)
    return [f"`{kind.__name__}`", bases, " ".join(kind.__doc__.split())]


def api_reference():
    return "\n\n".join(
        [
            "## Functions",
            *map(item, functions(rt)),
            "## Classes",
            *(class_section(kind) for kind in classes() if not is_error(kind)),
            "## Flat functions",
            "These are in `infinirt_core.runtime`.",
            *paragraphs(rt.runtime.__doc__)[1:],
            *map(item, functions(rt.runtime)),
            "## Errors",
            table(["Error", "Is also", "Means"], [error_row(kind) for kind in classes() if is_error(kind)]),
        ]
    )


if __name__ == "__main__":
    sys.exit("\n".join(sorted(all_gaps(entries()))) or None)
