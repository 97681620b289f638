"""Reads what one declaration declares, with tree-sitter's grammar of CUDA."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

OPERATOR = b"operator"

_LANGUAGE = Language(tree_sitter_cuda.language())
_WRAPPERS = ("template_declaration", "linkage_specification", "friend_declaration")
_CLASSES = ("struct_specifier", "class_specifier", "union_specifier")
_INDIRECTIONS = ("pointer_declarator", "pointer_type_declarator", "reference_declarator")
_TEMPLATE_IDS = ("template_type", "template_function", "template_method")


class Kind(Enum):
    FUNCTION = auto()
    VARIABLE = auto()
    CLASS = auto()
    ALIAS = auto()
    # A macro's invocation, a using-directive, an assertion, or what the grammar does not take.
    OPAQUE = auto()


class Syntax(NamedTuple):
    """The parts of one declaration.

    `owner` is the scope before a qualified name, and `body` the span of a function's or a class's body.
    A function's body starts with its initialisers, and a class's with its bases.
    """

    kind: Kind = Kind.OPAQUE
    names: frozenset[bytes] = frozenset()
    owner: bytes = b""
    is_specialization: bool = False
    body: tuple[int, int] | None = None


def parse(code: bytes, class_names: frozenset[bytes] | None) -> Syntax:
    """Parse one declaration that has no directives or attributes. A member comes with its class's names."""
    is_member = class_names is not None
    before, after = (b"struct _ {", b"};") if is_member else (b"", b"")
    node = Parser(_LANGUAGE).parse(before + code + after).root_node
    if node.has_error:
        return Syntax()
    if is_member:
        node = node.named_children[0].named_children[-1]
    if node.named_child_count != 1:
        return Syntax()
    node = node.named_children[0]
    while node.type in _WRAPPERS:
        node = node.named_children[-1]
    syntax = _read(node, class_names or frozenset())
    if syntax.body is None:
        return syntax
    return syntax._replace(body=(syntax.body[0] - len(before), syntax.body[1] - len(before)))


def _read(node: Node, class_names: frozenset[bytes]) -> Syntax:
    declarators = [_declared(each) for each in node.children_by_field_name("declarator")]
    names = frozenset(name for each in declarators for name in each.names)
    specifier = node.child_by_field_name("type") or node
    # Of the functions with no type, all but constructors, destructors and conversions are macros.
    is_macro = (
        declarators
        and specifier is node
        and not declarators[0].owner
        and not names & {*class_names, OPERATOR}
    )
    if is_macro or len({each.kind for each in declarators}) > 1:
        return Syntax()
    if node.type == "function_definition":
        if declarators[0].kind is not Kind.FUNCTION:
            return Syntax()
        parts = [
            each for each in node.children if each.type in ("field_initializer_list", "compound_statement")
        ]
        return declarators[0]._replace(body=(parts[0].start_byte, node.end_byte) if parts else None)
    if node.type in ("alias_declaration", "namespace_alias_definition", "concept_definition"):
        return Syntax(Kind.ALIAS, _declared(node.child_by_field_name("name")).names)
    if node.type == "using_declaration" and all(each.type != "namespace" for each in node.children):
        return Syntax(Kind.FUNCTION, _declared(node.named_children[-1]).names)
    if node.type == "enum_specifier" or specifier.type in (*_CLASSES, "enum_specifier"):
        type_ = _read_type(node if node.type == "enum_specifier" else specifier)
        if not declarators:
            return type_
        if type_.body or len(type_.names) > 1:
            return type_._replace(
                kind=Kind.ALIAS if node.type == "type_definition" else Kind.VARIABLE,
                names=type_.names | names,
            )
    if node.type == "type_definition":
        return Syntax(Kind.ALIAS, names)
    if node.type in ("declaration", "field_declaration", "template_instantiation") and names:
        return declarators[0]._replace(names=names)
    return Syntax()


def _read_type(specifier: Node) -> Syntax:
    name, body = specifier.child_by_field_name("name"), specifier.child_by_field_name("body")
    named = _declared(name)
    if specifier.type == "enum_specifier":
        enumerators = [each.child_by_field_name("name") for each in (body.named_children if body else ())]
        return Syntax(Kind.ALIAS, named.names.union(*(_declared(each).names for each in enumerators)))
    span = body and (name.end_byte if name else body.start_byte, body.end_byte)
    return named._replace(kind=Kind.CLASS if name else Kind.VARIABLE, body=span)


def _declared(node: Node | None) -> Syntax:
    """The name that a declarator leads to."""
    syntax = Syntax(Kind.VARIABLE)
    while node is not None:
        if node.type in ("operator_name", "operator_cast"):
            return syntax._replace(kind=Kind.FUNCTION, names=frozenset([OPERATOR]))
        if not node.named_child_count:
            return syntax._replace(names=frozenset([node.text or b""]))
        if node.type in ("function_declarator", *_INDIRECTIONS):
            syntax = syntax._replace(kind=Kind.FUNCTION if node.type.startswith("f") else Kind.VARIABLE)
        elif node.type == "qualified_identifier":
            syntax = syntax._replace(owner=b"".join(_declared(node.child_by_field_name("scope")).names))
        elif node.type in _TEMPLATE_IDS:
            syntax = syntax._replace(is_specialization=True)
        node = (
            node.child_by_field_name("declarator")
            or node.child_by_field_name("name")
            or node.named_children[-1]
        )
    return syntax
