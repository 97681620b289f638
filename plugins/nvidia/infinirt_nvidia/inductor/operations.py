"""The ATen operations that our kernels can compute in passing, and which of a graph's nodes they should."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from operator import getitem
from typing import Any, TypeAlias

import torch

from infinirt_nvidia.inductor.indices import Index, broadcast, flattened, unflattened

Node: TypeAlias = Any
Place: TypeAlias = tuple[Node, tuple[Index, ...]]
"""An element of a node's tensor."""

aten, prims = torch.ops.aten, torch.ops.prims
HALVES = {torch.bfloat16: "BFloat16", torch.float16: "Float16"}
# How each type lies in memory, and what it is computed as.
STORED = HALVES | {torch.float32: "float", torch.int64: "long long", torch.int32: "int", torch.bool: "Bool"}
COMPUTED = STORED | dict.fromkeys(HALVES, "float") | {torch.bool: "bool"}
CAST = prims.convert_element_type.default

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS = {
    getattr(getattr(aten, name), overload): f"{{0}} {sign} {{1}}"
    for name, sign in _COMPARISONS.items()
    for overload in ("Tensor", "Scalar")
}
CHEAP = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), "{0} + {1}"),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), "{0} - {1}"),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), "{0} * {1}"),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), "divide({0}, {1})"),
    **dict.fromkeys((aten.maximum.default, aten.clamp_min.default), "maximum({0}, {1})"),
    **dict.fromkeys((aten.minimum.default, aten.clamp_max.default), "minimum({0}, {1})"),
    **COMPARISONS,
    aten.neg.default: "-{0}",
    aten.abs.default: "abs({0})",
    aten.relu.default: "maximum({0}, decltype({0} + 0)(0))",
    aten.reciprocal.default: "divide(1.0f, {0})",
    aten.rsqrt.default: "rsqrtf({0})",
    aten.sqrt.default: "sqrtf({0})",
    aten.where.self: "{0} ? {1} : {2}",
    CAST: "{0}",
}
# Every block computes a kernel's inputs again, so these are only for its results.
COSTLY = {
    aten.exp.default: "expf({0})",
    aten.expm1.default: "expm1f({0})",
    aten.log1p.default: "log1pf({0})",
    aten.erf.default: "erff({0})",
    aten.tanh.default: "tanhf({0})",
    aten.sigmoid.default: "divide(1.0f, 1.0f + expf(-{0}))",
}
POWERS = {2: "{0} * {0}", 3: "{0} * {0} * {0}", -0.5: "rsqrtf({0})"}
CONSTANTS = aten.full.default, aten.scalar_tensor.default, prims.iota.default
MEANS = aten.mean.dim, aten.var_mean.correction

_RESHAPES = (
    *(aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default),
)
_VIEWS = *_RESHAPES, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int
_SPLITS = aten.split_with_sizes.default, aten.split.Tensor
_MOST_NODES, _MOST_CONSTANT_NODES = 96, 24


def tensor_of(node: Node) -> Any:
    return node.meta["val"]


def is_plain(value: Any) -> bool:
    """Whether it is a traced tensor with elements, of a known shape and layout and a type in `STORED`."""
    if type(value).__name__ != "FakeTensor" or value.layout is not torch.strided or value.dtype not in STORED:
        return False
    return all(type(each) is int for each in (*value.shape, *value.stride())) and value.numel() > 0


def has_plain_tensors(node: Node) -> bool:
    """Whether all that it takes and gives is plain, and on one device."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    tensors = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    return all(map(is_plain, tensors)) and len({each.device for each in tensors}) == 1


def is_view(node: Node) -> bool:
    source = node.args[0] if node.target is getitem else node
    is_known = source.target in _SPLITS or node.target in _VIEWS
    return is_known and has_plain_tensors(source)


def is_pointwise(node: Node) -> bool:
    is_power = node.target is aten.pow.Tensor_Scalar and node.args[1] in POWERS
    is_known = is_power or node.target in CHEAP or node.target in COSTLY
    are_real = all(isinstance(each, torch.fx.Node | int | float | torch.dtype) for each in node.args)
    has_options = node.kwargs or len(node.args) > 2 + (node.target is aten.where.self)
    if not (is_known and are_real and not has_options and has_plain_tensors(node)):
        return False
    # PyTorch rounds a number to the type that it is compared with. Small integers are exact in each.
    is_rounded = node.target in COMPARISONS and tensor_of(node.args[0]).dtype in HALVES
    return not is_rounded or isinstance(node.args[1], torch.fx.Node) or node.args[1] in range(-256, 257)


def is_row_mean(node: Node) -> bool:
    """Whether it is the mean or the variance along the last axis, or a part of both."""
    source = node.args[0] if node.target is getitem else node
    if source.target not in MEANS or not has_plain_tensors(source) or "dtype" in source.kwargs:
        return False
    rank, axes = tensor_of(source.args[0]).ndim, source.args[1] if len(source.args) > 1 else None
    return rank > 0 and [each % rank for each in axes or ()] == [rank - 1]


def is_free(node: Node) -> bool:
    """Whether computing it again for each of its users costs nothing."""
    if is_view(node) or (node.target is CAST and has_plain_tensors(node)):
        return True
    # A mask is often a small formula of positions alone.
    sources = reached([node], lambda each: each.all_input_nodes, _MOST_CONSTANT_NODES)
    if len(sources) == _MOST_CONSTANT_NODES or not all(
        each.all_input_nodes or each.target in CONSTANTS for each in sources
    ):
        return False
    return all(
        has_plain_tensors(each)
        if each.target in CONSTANTS
        else is_view(each) or (is_pointwise(each) and each.target not in COSTLY)
        for each in sources
    )


def is_cheap(node: Node) -> bool:
    is_join = node.target is aten.cat.default and has_plain_tensors(node)
    return is_join or is_row_mean(node) or (is_pointwise(node) and node.target not in COSTLY)


def through_views(node: Node, index: tuple[Index, ...]) -> Place:
    """The element that one of a view's stands for."""
    while is_view(node):
        node, index = _viewed(node, index)
    return node, index


def _viewed(view: Node, index: tuple[Index, ...]) -> Place:
    operation = view.args[0] if view.target is getitem else view
    source, *arguments = operation.args
    shape = tensor_of(source).shape
    if operation.target in _RESHAPES:
        return source, unflattened(flattened(index, tensor_of(view).shape), shape)
    if operation.target is aten.expand.default:
        return source, broadcast(index, shape)
    if operation.target is aten.permute.default:
        axes = [each % len(shape) for each in arguments[0]]
        return source, tuple(index[axes.index(axis)] for axis in range(len(shape)))
    named = operation.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs
    axis = named["dim"] % len(shape)
    if operation.target is aten.select.int:
        return source, (*index[:axis], Index(named["index"] % shape[axis]), *index[axis:])
    if operation.target is aten.slice.Tensor:
        start, _, step = slice(named["start"], named["end"], named["step"]).indices(shape[axis])
    else:
        start, step = sum(each.shape[axis] for each in tensor_of(operation)[: view.args[1]]), 1
    return source, (*index[:axis], index[axis] * step + start, *index[axis + 1 :])


def region_before(consumers: Collection[Node], is_wanted: Callable[[Node], bool] = is_cheap) -> set[Node]:
    """The wanted nodes that lead to the consumers and to nothing else, and the free ones that those use."""
    candidates = reached(
        consumers,
        lambda node: [each for each in node.all_input_nodes if is_free(each) or is_wanted(each)],
        4 * _MOST_NODES,
    )
    private = candidates - set(consumers)
    while shared := {
        each for each in private if not all(user in private or user in consumers for user in each.users)
    }:
        private -= shared
    return reached(
        consumers, lambda node: [each for each in node.all_input_nodes if each in private or is_free(each)]
    ) - set(consumers)


def views_before(node: Node) -> set[Node]:
    """What a kernel computes of an input that it does not fuse: views, and casts of what is stored."""
    chain = [node]
    while _is_viewing(chain[-1]) or (chain[-1].target is CAST and is_free(chain[-1])):
        chain.append(chain[-1].args[0])
    is_stored = chain[-1].op == "placeholder" or chain[-1].target is getitem
    return set(chain[:-1] if is_stored else filter(is_view, chain))


def readers_of(node: Node) -> set[Node]:
    """The nodes that use it, or a view of it, and are no views themselves."""
    found = reached([node], lambda each: each.users if each is node or _is_viewing(each) else ())
    return {each for each in found if each is not node and not _is_viewing(each)}


def _is_viewing(node: Node) -> bool:
    return node.target in _SPLITS or is_view(node)


def stored_type(node: Node) -> Any:
    """Float32 for a value that its user widens, as a norm does. Inductor would not have rounded it."""
    is_widened = any(each.target is CAST and each.args[1] is torch.float32 for each in readers_of(node))
    return torch.float32 if is_widened and tensor_of(node).dtype in HALVES else tensor_of(node).dtype


def reached(
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], most: float = float("inf")
) -> set[Node]:
    """The starts and the nodes that they lead to, nearest first, until there are `most`."""
    queue = list(dict.fromkeys(starts))
    found = set(queue)
    for node in queue:
        for each in neighbours(node):
            if each not in found and len(found) < most:
                found.add(each)
                queue.append(each)
    return found


def users_of(node: Node) -> Iterable[Node]:
    return list(node.users)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase nodes that have been replaced, and what only they used. The graph need not be in order."""
    pending = dict.fromkeys(nodes)
    while pending:
        node = pending.popitem()[0]
        if not node.users and not node.is_impure():
            pending |= dict.fromkeys(node.all_input_nodes)
            node.graph.erase_node(node)
