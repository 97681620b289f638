"""Finds the products of a few rows with a weight, and the work round them that one launch can do too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from infinirt_nvidia.inductor import operations
from infinirt_nvidia.inductor.expressions import Expression, Operands, column_of
from infinirt_nvidia.inductor.indices import Index, offset_of, unflattened
from infinirt_nvidia.inductor.operations import CAST, HALVES, Node, Place, aten, reached, tensor_of, users_of

MOST_ROWS = 256
_MOST_ENDING_NODES = 48
_MOST_MATRICES = 2


class Matrix(NamedTuple):
    """A weight, at `start` in a graph's input. Its columns, or if transposed its rows, lie `pitch` apart."""

    node: Node
    start: int
    pitch: int
    is_transposed: bool


class Product(NamedTuple):
    """`input` is a matrix, and `source` the element behind it for the variables `row(i)` and `pack(i)`."""

    node: Node
    input: Node
    source: Place
    matrix: Matrix

    @property
    def kind(self) -> object:
        """Products of one kind can share a launch."""
        return self.source, tensor_of(self.input).shape, self.matrix.pitch, self.matrix.is_transposed


def product_at(node: Node) -> Product | None:
    if (
        node.target not in (aten.mm.default, aten.addmm.default)
        or node.kwargs
        or not operations.has_plain_tensors(node)
    ):
        return None
    given, weight = node.args[-2:]
    (rows, depth), width = tensor_of(given).shape, tensor_of(node).shape[1]
    if tensor_of(node).dtype not in HALVES or rows > MOST_ROWS or depth % 8 or width < 8:
        return None
    along, across = Index.variable("depth", depth), Index.variable("column", width)
    base, index = operations.through_views(weight, (along, across))
    if base.op != "placeholder":
        return None
    offset = offset_of(index, tensor_of(base).stride())
    pitch = max((factor for _, factor in offset.terms), default=1)
    is_transposed = offset == along * pitch + across + offset.constant and not width % 8
    if (
        pitch % 8
        or offset.constant % 8
        or not (is_transposed or offset == across * pitch + along + offset.constant)
    ):
        return None
    source = operations.through_views(given, (Index.variable("row(i)", rows), column_of(depth)))
    return Product(node, given, source, Matrix(base, offset.constant, pitch, is_transposed))


class _Misplaced(Exception):
    """An ending needs products that another thread has."""


class Ending(Expression):
    """Computes `root` from products in the same row, each at the same column or a fixed way off."""

    def __init__(self, operands: Operands, part: Part, number: int) -> None:
        super().__init__(operands, part.region, guard=f"part.number == {number}")
        self._products = part.products
        self.matrices: list[Matrix] = []
        self._row, self._column = Index.variable("row(i)", part.rows), Index.variable("column(i)", part.width)
        self.result = self.value(
            part.root, unflattened(self._row * part.width + self._column, tensor_of(part.root).shape)
        )

    def _compute(self, node: Node, index: tuple[Index, ...]) -> str:
        if node not in self._products:
            return super()._compute(node, index)
        whole, shift = self._products[node].matrix, index[1].constant
        if index != (self._row, self._column + shift) or shift % 8:
            raise _Misplaced
        self.matrices.append(
            whole._replace(start=whole.start + shift * (1 if whole.is_transposed else whole.pitch))
        )
        bias = f" + {self.term(node.args[0], index, 'float')}" if node.target is aten.addmm.default else ""
        return self.define("float", f"products[{len(self.matrices) - 1}][i]{bias}")


@dataclass
class Part:
    """One result of a launch: `root`, which `region` computes from its `products`, as `rows` of `width`."""

    root: Node
    region: set[Node]
    products: Mapping[Node, Product]
    rows: int
    width: int
    # What its ending reads.
    matrices: Sequence[Matrix] = ()
    operands: Sequence[Node] = ()


def parts_of(group: Sequence[Product]) -> list[Part]:
    """Extend each product by as many later operations as it can fuse. No part reads another's result."""
    products, parts = {each.node: each for each in group}, list[Part]()
    later = reached(products, users_of)
    for node in products:
        taken = {each for part in parts for each in part.products}
        candidates = [] if node in taken else _candidates(node, products, later)
        largest_first = sorted(candidates, key=lambda part: -len(part.region))
        parts += islice(
            (each for each in largest_first if taken.isdisjoint(each.products) and _can_end(each)), 1
        )
    return parts


def _follows_in_place(node: Node) -> bool:
    return operations.is_view(node) or operations.is_pointwise(node)


def _candidates(start: Node, products: Mapping[Node, Product], later: set[Node]) -> Iterator[Part]:
    rows, following = tensor_of(start).shape[0], lambda node: filter(_follows_in_place, node.users)
    for root in sorted(reached([start], following, _MOST_ENDING_NODES), key=lambda node: node.name):
        result = tensor_of(root)
        is_rounded = root.target is CAST and result.dtype in HALVES
        if (
            (operations.is_free(root) and not is_rounded)
            or not result.dtype.is_floating_point
            or not result.is_contiguous()
            or result.numel() % rows
        ):
            continue
        region = reached(
            [root], lambda node: [each for each in node.all_input_nodes if each in later], _MOST_ENDING_NODES
        )
        is_closed = all(each in region for node in region for each in node.all_input_nodes if each in later)
        is_private = all(user in region for node in region - {root} for user in node.users)
        if is_closed and is_private and all(each in products or _follows_in_place(each) for each in region):
            own = {node: products[node] for node in region if node in products}
            yield Part(
                root,
                region | operations.region_before(region, lambda node: False),
                own,
                rows,
                result.numel() // rows,
            )


def _can_end(part: Part) -> bool:
    try:
        part.matrices = Ending(operands := Operands(), part, 0).matrices
    except _Misplaced:
        return False
    part.operands = operands.nodes
    is_transposed = any(each.matrix.is_transposed for each in part.products.values())
    is_whole = part.region.isdisjoint(operands.nodes) and not (is_transposed and part.width % 8)
    return is_whole and 0 < len(part.matrices) <= _MOST_MATRICES
