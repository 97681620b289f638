"""Replaces `scaled_dot_product_attention` by launches of `kernels/attention.cu`.

Tracing would turn it into one of four libraries' forms, so it first becomes an operation of our own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from infinirt_nvidia.inductor import operations
from infinirt_nvidia.inductor.expressions import Expression, Operands, column_of, literal
from infinirt_nvidia.inductor.indices import Index, broadcast, offset_of
from infinirt_nvidia.inductor.kernel import Kernel, Layout, Target, library, prefetches
from infinirt_nvidia.inductor.operations import HALVES, Node, aten, tensor_of, through_views
from infinirt_nvidia.inductor.timing import Choose, Way

scaled_dot_product_attention = torch.nn.functional.scaled_dot_product_attention
_THREADS, _STEP_KEYS = 128, 64
_MOST_WIDTH, _MOST_SPLITS = 256, 8
# So few tokens take their keys at the speed of memory, from a cache of any length.
_FEW_TOKENS = 8
_SHORT = 512
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"

library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float scale, "
    "int[] strides) -> Tensor"
)
ATTENTION = torch.ops.infinirt.attention.default


def _attend(
    query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: float, strides: list[int]
) -> Any:
    result = scaled_dot_product_attention(
        query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=True
    )
    return query.new_empty_strided(query.shape, strides).copy_(result)


library.impl(ATTENTION, _attend, "CompositeExplicitAutograd")
torch.library.register_fake(
    ATTENTION, lambda query, *rest: query.new_empty_strided(query.shape, rest[-1]), lib=library
)


def claim_attention(graph: Any, target: Target, choose: Choose) -> None:
    """Replace the attention calls in Dynamo's graph by our operation, where our kernel is faster."""
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        nodes = [given.get(name) for name in _PARAMETERS[:4]]
        tensors = [each and each.meta.get("example_value") for each in nodes]
        result, is_causal, scale = (
            node.meta.get("example_value"),
            given.get("is_causal", False),
            given.get("scale"),
        )
        are_numbers = (
            type(is_causal) is bool
            and isinstance(scale, int | float | None)
            and given.get("dropout_p", 0) == 0
        )
        if not (are_numbers and _fits(result, *tensors)):
            continue
        rest = is_causal, float(result.shape[3] ** -0.5 if scale is None else scale), list(result.stride())
        if (result.shape[2] <= _FEW_TOKENS and target.architecture >= 90) or _is_faster(
            tensors, rest, target, choose
        ):
            node.target, node.args, node.kwargs = ATTENTION, (*nodes, *rest), {}


def _fits(result: Any, query: Any, key: Any, value: Any, mask: Any) -> bool:
    tensors = [result, query, key, value]
    if not all(
        operations.is_plain(each) and each.device == result.device
        for each in tensors + [mask] * (mask is not None)
    ):
        return False
    if result.dtype not in HALVES or any(each.ndim != 4 or each.dtype != result.dtype for each in tensors):
        return False
    batch, heads, tokens, width = query.shape
    is_regular = query.shape == result.shape and key.shape == value.shape and key.shape[::3] == (batch, width)
    is_small = tokens <= _FEW_TOKENS or max(tokens, key.shape[2]) <= _SHORT
    return bool(
        is_regular and is_small and not heads % key.shape[1] and not width % 8 and width <= _MOST_WIDTH
    )


def _is_faster(tensors: Sequence[Any], rest: tuple[Any, ...], target: Target, choose: Choose) -> bool:
    graph = torch.fx.Graph()
    nodes = [None if each is None else graph.placeholder("tensor") for each in tensors]
    for node, tensor in zip(nodes, tensors, strict=True):
        if node is not None:
            node.meta["val"] = tensor
    kernel, operands, _ = _generate(graph.call_function(ATTENTION, (*nodes, *rest)), target)

    def library_way(given: Sequence[Any]) -> Any:
        own = [each and given[operands.index(each)] for each in nodes]
        is_grouped = tensors[1].shape[1] != tensors[0].shape[1]
        return scaled_dot_product_attention(*own, 0.0, rest[0], scale=rest[1], enable_gqa=is_grouped)

    return choose(tensors[0].device, [Way(kernel), Way(kernel, library=library_way)]) == 0


def fuse_attention(graph: Any, target: Target) -> None:
    for node in graph.find_nodes(op="call_function", target=ATTENTION):
        kernel, operands, updates = _generate(node, target)
        node.replace_all_uses_with(*kernel.insert(node, operands, [each.cache for each in updates]))
        for each in updates:
            graph.erase_node(each.write_back)
        operations.erase_unused([node])


class _Update(NamedTuple):
    """`cache[:, :, positions] = new`, which `write_back` makes last at the end of the graph."""

    node: Node
    cache: Node
    positions: Node
    new: Node
    write_back: Node


def _update_behind(
    attention: Node, given: Node, index: tuple[Index, ...], wanted: tuple[Index, ...]
) -> _Update | None:
    """The update of a static cache that nothing but this attention reads."""
    node, found = through_views(given, index)
    if node.target is not aten.index_put.default or any(node.args[3:]) or found != wanted:
        return None
    cache, indices, new = node.args[:3]
    if cache.op != "placeholder" or len(indices) != 3 or indices[:2] != [None, None] or len(cache.users) != 2:
        return None
    if not operations.has_plain_tensors(node):
        return None
    write_back = next(each for each in cache.users if each is not node)
    is_private = operations.readers_of(node) == {attention, write_back}
    is_written = (
        write_back.target is aten.copy_.default and write_back.args == (cache, node) and not write_back.users
    )
    positions, whole = tensor_of(indices[2]), tensor_of(cache)
    are_few = positions.ndim == 1 and positions.dtype is torch.int64 and len(positions) <= _FEW_TOKENS
    is_whole = tuple(each.most + 1 for each in wanted) == whole.shape
    is_aligned = whole.stride(3) == 1 and not any(each % 8 for each in whole.stride()[:3])
    is_plain = are_few and is_whole and is_aligned and whole.dtype == tensor_of(attention).dtype
    return (
        _Update(node, cache, indices[2], new, write_back) if is_private and is_written and is_plain else None
    )


def _group_size(node: Node) -> int:
    """How many neighbouring query heads read the same keys and values."""
    query, key, value = node.args[:3]
    heads, shape = tensor_of(query).shape[1], tensor_of(key).shape

    def is_shared(size: int) -> bool:
        head = Index.variable("head", heads // size) * size + Index.variable("member", size)
        index = [Index.variable(f"axis{axis}", extent) for axis, extent in enumerate(shape)]
        index[1] = divmod(head, heads // shape[1])[0]
        return not any(
            each.mentions("member")
            for given in (key, value)
            for each in through_views(given, tuple(index))[1]
        )

    return int(next(size for size in range(heads, 0, -1) if not heads % size and is_shared(size)))


def _generate(node: Node, target: Target) -> tuple[Kernel, list[Node], list[_Update]]:
    query, key, value, mask, is_causal, scale, strides = node.args
    (batches, all_heads, tokens, width), length = tensor_of(query).shape, tensor_of(key).shape[2]
    group, operands = _group_size(node), Operands()
    heads, queries = all_heads // group, group * tokens
    batch, head, place = (
        Index.variable("batch", batches),
        Index.variable("head", heads),
        Index.variable("key(i)", length),
    )
    member, token = divmod(Index.variable("query(i)", queries), tokens)
    of_query, column = (batch, head * group + member, token), column_of(width)
    of_key = batch, divmod(head * group, all_heads // tensor_of(key).shape[1])[0], place, column

    found = [_update_behind(node, each, of_key, (batch, head, place, column)) for each in (key, value)]
    updates = [each for each in found if each is not None]
    if len({each.node for each in updates}) != 2 or len({each.positions for each in updates}) != 1:
        updates = []
    region = operations.region_before([node, *(each.node for each in updates)])

    def code(given: Node, index: tuple[Index, ...], computed: set[Node]) -> str:
        expression = Expression(operands, computed, width)
        return expression.code(expression.value(given, broadcast(index, tensor_of(given).shape)))

    macros: dict[str, object] = {"QUERY": code(query, (*of_query, column), region), "NEW": 0}
    names = zip((key, value), ("KEY", "VALUE_OF_KEY"), ("KEY", "VALUE"), strict=True)
    for number, (given, name, kind) in enumerate(names):
        if not updates:
            macros[name] = code(given, of_key, operations.views_before(given))
            continue
        update, count = updates[number], len(tensor_of(updates[0].positions))
        layout = tensor_of(update.cache).stride()
        macros[name] = f"LOAD(result, cache{number}, {offset_of((batch, head, place, column), layout)})"
        macros[f"NEW_{kind}"] = code(
            update.new, (batch, head, Index.variable("token", count), column), region
        )
        stored = batch, head, Index.variable("position", length), Index.variable("pack", width // 8) * 8
        macros |= {f"CACHED_{kind}": f"cache{number}[{offset_of(stored, layout)}]", "NEW": count}
    if updates:
        positions = Expression(operands, region)
        result = positions.value(updates[0].positions, (Index.variable("i", count),))
        macros |= {"POSITION_LOADS": " ".join(positions.loads), "POSITION": positions.code(result, False)}

    hiding = Expression(operands, region)
    bias = "0.0f" if mask is None else hiding.term(mask, (*of_query, place), "float")
    if mask is not None and tensor_of(mask).dtype is torch.bool:
        bias = f"{bias} ? 0.0f : HIDDEN"
    result = hiding.define("float", f"{place} > {token} ? HIDDEN : {bias}" if is_causal else bias)
    macros |= {"MASK_LOADS": " ".join(hiding.loads), "MASK": hiding.code(result, False)}

    block_queries = min(queries, 8 if width <= 128 else 4)
    blocks, steps = batches * heads * -(-queries // block_queries), -(-length // _STEP_KEYS)
    # Beside the linear layers, a multiprocessor has room for one block. A long cache is worth more.
    room = target.multiprocessors * (1 if blocks * steps <= 8 * target.multiprocessors else 3)
    splits = max(min(steps, room // blocks, _MOST_SPLITS if target.architecture >= 90 else 1), 1)
    is_stored = all(through_views(each, of_key)[0].op == "placeholder" for each in (key, value))
    layout = Layout(tuple(tensor_of(query).shape), strides, Layout.of(tensor_of(query)).type_name)
    macros |= {
        "HALF": HALVES[layout.dtype], "HEADS": heads, "QUERIES": queries, "BLOCK_QUERIES": block_queries,
        "WIDTH": width, "LENGTH": length, "SPLITS": splits, "SCALE": literal(scale, "float"),
        "LOADS_EARLY": int(bool(updates) or is_stored), "PREFETCHES": prefetches(operands.nodes),
        "RESULT": f"result0[{offset_of((*of_query, Index.variable('column', width)), strides)}]",
        "RESIDENT_BLOCKS": 4 if width <= 64 else 3 if width <= 128 else 2,
    }  # fmt: skip
    layouts = [
        list(map(Layout.as_operand, nodes)) for nodes in (operands.nodes, [each.cache for each in updates])
    ]
    return (
        Kernel("attention", macros, blocks * splits, _THREADS, 0, layouts[0], layouts[1], [layout]),
        operands.nodes,
        updates,
    )
