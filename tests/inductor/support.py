"""Compiles with the backend's kernels on a GPU, or with the same rewrites and CUDA C on the CPU."""

import os
from collections import Counter
from copy import deepcopy
from functools import cache

import torch
from infinirt_nvidia.inductor import attention, launching, rewriting
from infinirt_nvidia.inductor.kernel import LAUNCHES, Kernel, Layout, Target, library
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.utils._pytree import tree_leaves, tree_map_only

import infinirt_core as rt
from tests.pytorch.support import have_same_bits

# Few multiprocessors give small layers several tiles and passes. Clusters do not run on the CPU.
SMALL_GPU = Target(80, 4)
IS_SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ


@cache
def cpu_kernel(text):
    kernel = Kernel.parse(text)
    return rt.device("cpu").compile(kernel.source()).kernel(kernel.name)


def queue_on_cpu(text, tensors):
    """Checking mode finds accesses out of bounds, and races in shared memory."""
    kernel, stream = Kernel.parse(text), rt.device("cpu").default_stream
    spans = [each.detach().as_strided([Layout.of(each).span], [1]) for each in tensors]
    given = [each.view(torch.uint8) if each.dtype is torch.bool else each for each in spans]
    with rt.checking():
        stream.launch(cpu_kernel(text), kernel.blocks, kernel.threads, *given, shared=kernel.shared_bytes)
        stream.synchronize()


for each in LAUNCHES:
    library.impl(each, lambda *args: launching.launch(*args, queue=queue_on_cpu), "CPU")


class Compiler:
    """It takes our kernel wherever there is one, with the `tiling`-th choice. `left` counts PyTorch's operations.

    The rewritten graph runs as it is on the CPU, and where PyTorch has no cache of blocks to capture with.
    """

    def __init__(self, place, monkeypatch=None):
        self.place, self.tiling, self.kernels, self.left = place, 2, [], Counter()
        self._is_whole = place == "cuda" and not IS_SANITIZED
        if self._is_whole:
            monkeypatch.setattr("infinirt_nvidia.inductor.timing.fastest", self._choose)
            monkeypatch.setattr("infinirt_nvidia.inductor.extension.rewrite", self._rewrite)

    def __call__(self, function, **options):
        torch.compiler.reset()
        return torch.compile(
            function, backend="infinirt" if self._is_whole else self._without_inductor, **options
        )

    @property
    def names(self):
        return [each.name for each in self.kernels]

    def _choose(self, device, ways):
        """Of the ways that fuse the most."""
        return min(self.tiling, sum(each.small_kernels == ways[0].small_kernels for each in ways[:-1]) - 1)

    def _without_inductor(self, module, inputs):
        gpu = launching.gpu_at(0) if self.place == "cuda" else None
        target = Target(gpu.architecture, gpu.multiprocessors) if gpu else SMALL_GPU

        def rewritten(module, inputs):
            self._rewrite(module.graph, target, self._choose)
            module.recompile()
            return module

        attention.claim_attention(module.graph, target, self._choose)
        module.recompile()
        options = {"decompositions": select_decomp_table(), "keep_inference_input_mutations": True}
        return aot_autograd(fw_compiler=rewritten, **options)(module, inputs)

    def _rewrite(self, graph, target, choose):
        rewriting.rewrite(graph, target, choose)
        graph.lint()
        for node in graph.nodes:
            if node.target in LAUNCHES:
                self.kernels.append(Kernel.parse(node.args[0]))
            elif isinstance(node.target, torch._ops.OpOverload):
                self.left[node.target.overloadpacket.__name__] += 1


def moved(tree, place):
    return tree_map_only(torch.Tensor, lambda each: each.to(place), tree) if IS_SANITIZED else tree


def check(compiler, function, *arguments, calls=3):
    """Ours must be as near to float32 as the plain call is, in results and in writes, and the same each time."""

    def outcome(call, given):
        return call(*given), [each for each in given if torch.is_tensor(each)]

    def reference(given):
        """CUDA 13.0's racecheck faults on cuBLAS's own kernels, so under the sanitizer this runs on the CPU."""
        return moved(outcome(function, moved(given, "cpu")), compiler.place)

    exact, plain = reference(widened(arguments)), reference(deepcopy(arguments))
    compiled = compiler(function)
    first, *others = (outcome(compiled, deepcopy(arguments)) for _ in range(calls))
    for found, theirs, truth in zip(*map(tree_leaves, (first, plain, exact)), strict=True):
        assert (found.shape, found.dtype) == (theirs.shape, theirs.dtype)
        slack = torch.finfo(found.dtype).eps / 8 if found.is_floating_point() else 0
        assert error_of(found, truth) <= 1.25 * error_of(theirs, truth) + slack
    assert all(have_same_bits(each, first) for each in others)


def widened(value):
    """A copy in float32 of some arguments, with their modules and caches."""
    copy = deepcopy(value)
    pending, seen = [copy], set()
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if torch.is_tensor(each):
            each.data = each.data.float() if each.is_floating_point() else each.data
        elif isinstance(each, list | tuple | dict):
            pending += each.values() if isinstance(each, dict) else each
        elif not isinstance(each, type):
            pending += getattr(each, "__dict__", {}).values()
    return copy


def error_of(found, exact):
    """The largest relative error among some results."""
    pairs = zip(*(filter(torch.is_tensor, tree_leaves(each)) for each in (found, exact)), strict=True)
    errors = [
        (ours.double() - theirs.double()).norm() / theirs.double().norm().clamp(min=1e-30)
        for ours, theirs in pairs
    ]
    return torch.stack(errors).max().item()
