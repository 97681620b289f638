"""The passes that put our kernels in a graph."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from infinirt_nvidia.inductor import operations, private
from infinirt_nvidia.inductor.attention import fuse_attention
from infinirt_nvidia.inductor.kernel import Target, traced
from infinirt_nvidia.inductor.linear import Choose, fuse_linear_layers
from infinirt_nvidia.inductor.operations import Node, aten, tensor_of


def rewrite(graph: Any, target: Target, choose: Choose) -> None:
    """Change a functional ATen graph, whose attention `claim_attention` has seen."""
    fuse_linear_layers(graph, target, choose)
    fuse_attention(graph, target)
    _merge_counters(graph)
    private.stable_topological_sort(graph)


def _merge_counters(graph: Any) -> None:
    """Each layer of a static cache counts its own length, which would take a kernel."""
    alike: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, total = node.args[:2]
        is_step = total.target is aten.add.Tensor and total.args[0] is counter and type(total.args[1]) is int
        if is_step and not (total.kwargs or node.users) and len(total.users) == 1 and operations.has_plain_tensors(total):
            tensor = tensor_of(counter)
            if counter.op == "placeholder" and tensor.numel() == 1 and tensor.dtype == tensor_of(total).dtype:
                alike[total.args[1], tensor.dtype, tensor.device].append(node)
    for (step, *_), nodes in alike.items():
        if len(nodes) > 1:
            with graph.inserting_before(graph.output_node()):
                traced(graph, private.add_to_each, [each.args[0] for each in nodes], step)
            for node in nodes:
                total = node.args[1]
                graph.erase_node(node)
                graph.erase_node(total)
