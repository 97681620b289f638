"""Writes a region of an ATen graph as statements of CUDA C, in the terms of `kernels/values.cu`.

As in Inductor's own kernels, floats are computed in float32, and a cast from one float to another is dropped.
"""

from __future__ import annotations

import struct
from collections.abc import Container
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch

from infinirt_nvidia.inductor import operations
from infinirt_nvidia.inductor.indices import Index, broadcast, offset_of
from infinirt_nvidia.inductor.operations import CAST, COMPUTED, Node, Place, aten, prims, tensor_of

ELEMENT = Index.variable("(i % 8)", 8)
_MOST_STATEMENTS = 200


def column_of(width: int, pack: str = "pack(i)") -> Index:
    """The column of a thread that holds packs of eight."""
    return Index.variable(pack, width // 8) * 8 + ELEMENT


def literal(number: Any, kind: str) -> str:
    if kind != "float":
        return f"({kind})({int(number) if kind != 'bool' else int(bool(number))}LL)"
    # Packing as a C float rounds, and gives infinity for what is too large.
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', number))[0]:#x})"


@dataclass
class Operands:
    """What a kernel's expressions share: the nodes that it reads, and their counts of values and row sums."""

    nodes: list[Node] = field(default_factory=list)
    values: int = 0
    sums: int = 0

    def name_of(self, node: Node) -> str:
        if node not in self.nodes:
            self.nodes.append(node)
        return f"operand{self.nodes.index(node)}"


class Expression:
    """Computes the nodes of `region`, and loads any other. All `loads` come before the `steps`.

    A mean is computed only if threads share out rows of its `width`, and `guard` says who loads at all.
    """

    def __init__(
        self, operands: Operands, region: Container[Node], width: int = 0, guard: str = "true"
    ) -> None:
        self._operands, self._region, self._width, self._guard = operands, region, width, guard
        self._known: dict[object, str] = {}
        self.loads: list[str] = []
        self.steps: list[str] = []

    def code(self, result: str, with_loads: bool = True) -> str:
        """The statements, which leave one of their values in `result`."""
        return " ".join([*self.loads * with_loads, *self.steps, f"const auto& result = {result};"])

    def value(self, node: Node, index: tuple[Index, ...]) -> str:
        """The name of a thread's elements of a tensor."""
        place = operations.through_views(node, index)
        if place not in self._known:
            is_computed = place[0] in self._region and len(self.steps) < _MOST_STATEMENTS
            self._known[place] = (is_computed and self._compute(*place)) or self._load(place)
        return self._known[place]

    def define(self, kind: str, formula: str) -> str:
        if formula not in self._known:
            name = self._known[formula] = self._new_name()
            self.steps.append(f"VALUE({kind}, {name}, ({formula}))")
        return self._known[formula]

    def _new_name(self) -> str:
        self._operands.values += 1
        return f"value{self._operands.values}"

    def _load(self, place: Place) -> str:
        node, index = place
        tensor, name, operand = tensor_of(node), self._new_name(), self._operands.name_of(node)
        offset = offset_of(index, tensor.stride())
        if tensor.dtype.is_floating_point and offset.runs_along(ELEMENT, 8):
            self.loads.append(f"LOAD({name}, {operand}, {offset})")
        else:
            self.loads.append(f"GATHER({name}, {operand}, {offset}, {self._guard})")
        return name

    def _compute(self, node: Node, index: tuple[Index, ...]) -> str:
        """The empty name leaves the node to Inductor."""
        if operations.is_row_mean(node):
            return self._mean(node, index)
        kind = COMPUTED[tensor_of(node).dtype]
        if node.target is aten.cat.default:
            return self._joined(node, index, kind)
        if node.target in (aten.full.default, aten.scalar_tensor.default):
            return self.define(kind, literal(node.args[-1], kind))
        if node.target is prims.iota.default:
            return self.define(
                kind, f"{node.kwargs['start']}LL + {node.kwargs['step']}LL * (long long){index[0]}"
            )
        if node.target is CAST and COMPUTED[tensor_of(node.args[0]).dtype] == kind:
            return self.value(node.args[0], index)
        if node.target is aten.pow.Tensor_Scalar:
            formula, arguments = operations.POWERS[node.args[1]], node.args[:1]
        else:
            formula = operations.CHEAP.get(node.target) or operations.COSTLY[node.target]
            arguments = node.args[:1] if node.target is CAST else node.args
        common = _compared_as(arguments) if node.target in operations.COMPARISONS else kind
        return self.define(kind, formula.format(*[self.term(each, index, common) for each in arguments]))

    def term(self, argument: Any, index: tuple[Index, ...], kind: str) -> str:
        """A number, or a tensor that is broadcast to `index`, as one element of a type."""
        if not isinstance(argument, torch.fx.Node):
            return literal(argument, kind)
        return f"({kind})({self.value(argument, broadcast(index, tensor_of(argument).shape))}[i])"

    def _joined(self, node: Node, index: tuple[Index, ...], kind: str) -> str:
        """Every part is computed, at an element that it has, so that no load depends on a branch."""
        axis, formula, start = node.args[1] if len(node.args) > 1 else 0, "", 0
        for part in node.args[0]:
            size, inner = tensor_of(part).shape[axis], list(index)
            inner[axis] = divmod(index[axis] + -start % size, size)[1]
            value = f"({kind})({self.value(part, tuple(inner))}[i])"
            formula = f"{index[axis]} >= {start} ? {value} : ({formula})" if formula else value
            start += size
        return self.define(kind, formula)

    def _mean(self, node: Node, index: tuple[Index, ...]) -> str:
        operation = node.args[0] if node.target is getitem else node
        *outer, width = tensor_of(source := operation.args[0]).shape
        row = index[: len(outer)]
        if width != self._width or any(each.mentions("pack(i)") or each.mentions("(i % 8)") for each in row):
            return ""
        terms = self.value(source, (*row, column_of(width)))
        mean = self._sum(terms, width)
        if node is operation or node.args[1] == 1:
            return mean
        deviation = self.define("float", f"{terms}[i] - {mean}[i]")
        correction = operation.kwargs.get("correction")
        return self._sum(
            self.define("float", f"{deviation}[i] * {deviation}[i]"),
            max(width - (1 if correction is None else correction), 0),
        )

    def _sum(self, terms: str, divisor: float) -> str:
        if (key := ("sum", terms)) not in self._known:
            self._known[key] = self._new_name()
            self.steps.append(f"ROW_SUM({self._known[key]}, {terms}, {self._operands.sums})")
            self._operands.sums += 1
        return self.define("float", f"divide({self._known[key]}[i], {literal(divisor, 'float')})")


def _compared_as(arguments: Any) -> str:
    values = [tensor_of(each) if isinstance(each, torch.fx.Node) else each for each in arguments]
    return COMPUTED[torch.result_type(*values)]
