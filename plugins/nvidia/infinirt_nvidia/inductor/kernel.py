"""A generated kernel: its source, its launch, and its place in a graph."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import torch

from infinirt_nvidia.inductor.operations import CAST, STORED, Node, is_pointwise, stored_type, tensor_of

# A weight of up to this size, such as a bias or a norm's, is brought to L2 before the wait.
_PREFETCHED_BYTES = 64 << 10

library = torch.library.Library("infinirt", "FRAGMENT")
# The kernel comes as text, so that Inductor's cache holds all that a compiled graph needs.
_TAGS = [torch.Tag.needs_exact_strides]
library.define("launch(str kernel, Tensor[] operands) -> Tensor[]", tags=_TAGS)
# Inductor takes no operation that writes an argument and returns a list.
library.define("launch.cached(str kernel, Tensor[] operands, Tensor(a!)[] caches) -> Tensor", tags=_TAGS)
LAUNCHES = torch.ops.infinirt.launch.default, torch.ops.infinirt.launch.cached


class Target(NamedTuple):
    """What kernels need to know of a GPU."""

    architecture: int
    multiprocessors: int


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    type_name: str

    @staticmethod
    def of(tensor: Any) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."))

    @staticmethod
    def as_operand(node: Node) -> Layout:
        """What Inductor computes for a norm, such as a scaled embedding, it gives us unrounded."""
        layout, is_computed = Layout.of(tensor_of(node)), is_pointwise(node) and node.target is not CAST
        return (
            layout._replace(type_name="float32")
            if is_computed and stored_type(node) is torch.float32
            else layout
        )

    @property
    def dtype(self) -> Any:
        return getattr(torch, self.type_name)

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def empty(self, device: Any) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Kernel:
    """`kernels/<name>.cu`, with `macros` defined. It takes its operands, caches and results in that order."""

    name: str
    macros: Mapping[str, object]
    blocks: int
    threads: int
    shared_bytes: int
    operands: Sequence[Layout]
    caches: Sequence[Layout]
    results: Sequence[Layout]

    def __str__(self) -> str:
        return json.dumps(list(vars(self).values()))

    @staticmethod
    @cache
    def parse(text: str) -> Kernel:
        fields = json.loads(text)
        return Kernel(*fields[:-3], *([Layout(*each) for each in layouts] for layouts in fields[-3:]))

    def source(self) -> str:
        kinds = {"operand": self.operands, "cache": self.caches, "result": self.results}
        parameters = ", ".join(
            f"{'const ' * (kind == 'operand')}{STORED[layout.dtype]}* {kind}{number}"
            for kind, layouts in kinds.items()
            for number, layout in enumerate(layouts)
        )
        lines = [
            f"#define {name} {value}" for name, value in {**self.macros, "PARAMETERS": parameters}.items()
        ]
        for name in ("values.cu", f"{self.name}.cu"):
            lines += [f'#line 1 "{name}"', (Path(__file__).with_name("kernels") / name).read_text()]
        return "\n".join(lines)

    def empty_results(self, device: Any) -> list[Any]:
        return [each.empty(device) for each in self.results]

    def insert(self, before: Node, operands: Sequence[Node], caches: Sequence[Node] = ()) -> list[Node]:
        """Add its launch to a graph, and return the nodes of its results."""
        with before.graph.inserting_before(before):
            given = [
                as_type(before.graph, node, layout.dtype)
                for node, layout in zip(operands, self.operands, strict=True)
            ]
            arguments = (str(self), given, list(caches))[: 3 if caches else 2]
            launch = traced(before.graph, LAUNCHES[bool(caches)], *arguments)
            launch.meta["eager_input_vals"] = (
                torch.fx.map_arg(arguments, tensor_of),
                {},
            )  # Inductor keeps these strides.
            numbers = range(len(self.results))
            return [launch] if caches else [traced(before.graph, getitem, launch, each) for each in numbers]


def _trace_launch(kernel: str, operands: list[Any], caches: Sequence[Any] = ()) -> Any:
    results = Kernel.parse(kernel).empty_results(operands[0].device)
    return results[0] if caches else results


for _launch in LAUNCHES:
    torch.library.register_fake(_launch, _trace_launch, lib=library)


def traced(graph: Any, function: Any, *args: Any) -> Node:
    """Add a call to a graph, with the fake tensors that it gives."""
    node, values = graph.call_function(function, args), torch.fx.map_arg(args, tensor_of)
    example = tensor_of(node.all_input_nodes[0])
    with (example[0] if isinstance(example, list) else example).fake_mode:
        node.meta["val"] = function(*values)
    return node


def as_type(graph: Any, node: Node, dtype: Any) -> Node:
    return node if tensor_of(node).dtype == dtype else traced(graph, CAST, node, dtype)


def prefetches(operands: Sequence[Node], first: int = 0) -> str:
    sizes = [Layout.of(tensor).span * tensor.element_size() for tensor in map(tensor_of, operands)]
    return " ".join(
        f"prefetch(operand{number}, {size});"
        for number, (node, size) in enumerate(zip(operands, sizes, strict=True))
        if number >= first and node.op == "placeholder" and size <= _PREFETCHED_BYTES
    )
