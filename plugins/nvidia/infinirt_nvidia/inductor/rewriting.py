"""The passes that put our kernels in a graph."""

from __future__ import annotations

from collections import defaultdict
from operator import getitem
from typing import Any

from infinirt_nvidia.inductor import operations, private
from infinirt_nvidia.inductor.attention import fuse_attention
from infinirt_nvidia.inductor.kernel import LAUNCHES, Target, traced
from infinirt_nvidia.inductor.linear import fuse_linear_layers
from infinirt_nvidia.inductor.operations import Node, aten, tensor_of
from infinirt_nvidia.inductor.timing import Choose


def rewrite(graph: Any, target: Target, choose: Choose) -> None:
    """Change a functional ATen graph, whose attention `claim_attention` has seen."""
    fuse_linear_layers(graph, target, choose)
    fuse_attention(graph, target)
    _merge_counters(graph)
    _store_operands_once(graph)
    private.stable_topological_sort(graph)


def _store_operands_once(graph: Any) -> None:
    """Inductor would compute a pointwise operand, such as a mask, again for each launch that reads it."""
    for node in list(graph.nodes):
        launches = [each for each in node.users if each.target in LAUNCHES]
        if len(launches) > 1 and node.op != "placeholder" and node.target not in (getitem, *LAUNCHES):
            with graph.inserting_after(node):
                stored = traced(graph, private.materialise, node, tensor_of(node).stride())
            for launch in launches:
                launch.replace_input_with(node, stored)


def _merge_counters(graph: Any) -> None:
    """Merge the updates of a static cache's length counters, which would take a kernel for each layer.

    Inductor may put its own readers of a counter after the merged update, so those counters are left.
    """
    alike: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, total = node.args[:2]
        is_step = total.target is aten.add.Tensor and total.args[0] is counter and type(total.args[1]) is int
        if (
            is_step
            and not (total.kwargs or node.users)
            and len(total.users) == 1
            and operations.has_plain_tensors(total)
        ):
            tensor = tensor_of(counter)
            is_ours = all(each in (node, total) or each.target in LAUNCHES for each in counter.users)
            if (
                is_ours
                and counter.op == "placeholder"
                and tensor.numel() == 1
                and tensor.dtype == tensor_of(total).dtype
            ):
                alike[total.args[1], tensor.dtype, tensor.device].append(node)
    for (step, *_), nodes in alike.items():
        if len(nodes) > 1:
            with graph.inserting_before(graph.output_node()):
                traced(graph, private.add_to_each, [each.args[0] for each in nodes], step)
            for node in nodes:
                total = node.args[1]
                graph.erase_node(node)
                graph.erase_node(total)
