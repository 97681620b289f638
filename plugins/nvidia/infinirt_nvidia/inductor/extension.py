"""What the plugin gives `torch.compile(backend="infinirt")`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import torch

from infinirt_core.plugin.cache import digest_of_files
from infinirt_core.plugin.patching import replacing
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.early_reads import params_before_wait
from infinirt_nvidia.inductor import launching, private, timing
from infinirt_nvidia.inductor.attention import claim_attention
from infinirt_nvidia.inductor.kernel import LAUNCHES, Target
from infinirt_nvidia.inductor.operations import HALVES, is_plain
from infinirt_nvidia.inductor.products import MOST_ROWS
from infinirt_nvidia.inductor.rewriting import rewrite

_PASS, _TUNING, _PADDING = "post_grad_custom_post_pass", "coordinate_descent_tuning", "shape_padding"
_PRODUCTS = "linear", "addmm", "mm", "matmul"
_ENTRY = re.compile(r"^( *)def Placeholder\.KERNEL_NAME\(.*\):\n", re.MULTILINE)
# Signalling the next kernel costs each block some time, so a large grid lets it start as its last block ends.
_WAIT = r"""\g<0>\1    if tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2) <= 1000:
\1        tl.extra.cuda.gdc_launch_dependents()
\1    tl.extra.cuda.gdc_wait()
"""


class Extension:
    """A `CompilerExtension`."""

    operations = LAUNCHES

    def __init__(self, gpu: Gpu) -> None:
        self._index = gpu.index
        self._target = Target(gpu.architecture, gpu.multiprocessors)

    @contextmanager
    def compiling(self, module: Any, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        def setting(name: str) -> Any:
            return options.get(name, getattr(private.config, name))

        values = [node.meta.get("example_value") for node in module.graph.nodes]
        tensors = [each for each in values if torch.is_tensor(each)]
        is_local = all(each.device.type == "cpu" or each.device.index == self._index for each in tensors)
        if (
            not is_local
            or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
            or setting("cpp_wrapper")
        ):
            yield {}
            return
        fuses = any(each.dtype in HALVES for each in tensors) and not setting("emulate_precision_casts")
        if fuses:
            claim_attention(module.graph, self._target, timing.fastest)
            module.recompile()
        ours = _Pass(self._index, self._target, fuses, setting(_PASS), setting(_TUNING))
        with replacing(private.TritonScheduling, "define_kernel", _with_wait):
            # Padding would hide a weight behind a copy of it.
            pads = setting(_PADDING) and not (fuses and _has_few_rows(module.graph))
            yield {_PASS: ours, _TUNING: ours.tunes and not fuses, _PADDING: pads}

    def early_reads(self, arguments: Sequence[Any]) -> list[Any] | None:
        text, *lists = arguments
        given, found = (
            [each for tensors in lists for each in tensors],
            params_before_wait(launching.loaded(self._index, text).ptx),
        )
        return (
            None if found is None or max(found, default=0) >= len(given) else [given[each] for each in found]
        )

    def waits_at_entry(self, ptx: str) -> bool:
        return params_before_wait(ptx) == frozenset()


class _Pass(private.CustomGraphPass):  # type: ignore[misc]
    """The Inductor pass that fuses our kernels, and then turns on coordinate descent tuning.

    If that tuning were on earlier, tracing would decompose a product of one row.
    """

    def __init__(self, index: int, target: Target, fuses: bool, theirs: Any, tunes: bool) -> None:
        self._index, self.target, self._fuses, self._theirs, self.tunes = index, target, fuses, theirs, tunes

    def __call__(self, graph: Any) -> None:
        if self._theirs is not None:
            self._theirs(graph)
        if self._fuses:
            rewrite(graph, self.target, timing.fastest)
            launching.compile_all(
                self._index, [each.args[0] for each in graph.nodes if each.target in LAUNCHES]
            )
        setattr(private.config, _TUNING, self.tunes)

    def uuid(self) -> object:
        """Inductor's cache has it in its key. None turns that off."""
        theirs = "" if self._theirs is None else getattr(self._theirs, "uuid", lambda: None)()
        return None if theirs is None else repr((_own_digest(), self.target, self._fuses, self.tunes, theirs))


def _has_few_rows(graph: Any) -> bool:
    """Whether every product in Dynamo's graph is of a size that our kernel may take."""
    calls = [node for node in graph.nodes if getattr(node.target, "__name__", node.target) in _PRODUCTS]
    results = [node.meta.get("example_value") for node in calls]
    return all(is_plain(each) and prod(each.shape[:-1]) <= MOST_ROWS for each in results)


@cache
def _own_digest() -> str:
    folder = Path(__file__).parent
    return digest_of_files([*folder.glob("*.py"), *folder.glob("kernels/*.cu")])


def _with_wait(define_kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's kernels wait for the one before them at their entry, in the graphs that have our pass."""

    def define(scheduling: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        ours = getattr(private.config, _PASS)
        waits = isinstance(ours, _Pass) and ours.target.architecture >= 90
        return define_kernel(scheduling, _ENTRY.sub(_WAIT, source) if waits else source, *args, **kwargs)

    return define
