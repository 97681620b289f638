"""What the core is told of a kernel, from its PTX and, where there is one, its C++ signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from infinirt_core.backends.ptx.access import Analysis, Reach
from infinirt_core.backends.ptx.syntax import Function, Module, Variable
from infinirt_core.plugin.records import KernelInfo, ParamInfo


def analyse(module: Module, kernel: Function, params: Sequence[ParamInfo]) -> Analysis:
    """Analyse a kernel again, for the parameters that `describe` found."""
    pointers = [index for index, param in enumerate(params) if param.kinds[:1] == ("pointer",)]
    return Analysis(
        module, kernel, [index for index in pointers if params[index].reads or params[index].writes]
    )


def describe(module: Module, kernel: Function, signature: Sequence[ParamInfo] | None) -> KernelInfo:
    if signature is None or len(signature) != len(kernel.params):
        params, reach = _without_signature(module, kernel)
    else:
        params = [
            replace(info, size=param.size) for info, param in zip(signature, kernel.params, strict=True)
        ]
        reach = Analysis(
            module, kernel, [at for at, info in enumerate(params) if "pointer" in info.kinds]
        ).reach
    block, variables = kernel.dimensions("reqntid"), module.variables_of(kernel)
    return KernelInfo(
        0,
        tuple(_with_reach(index, info, reach) for index, info in enumerate(params)),
        min(prod(block or kernel.dimensions("maxntid") or [1024]), 1024),
        stateful=reach.is_stateful,
        changes_state=reach.changes_state,
        is_analysed=True,
        opaque=reach.opaque,
        block=block,
        cluster=kernel.dimensions("reqnctapercluster"),
        shared_bytes=sum(each.size for each in variables if each.space == "shared"),
        local_bytes=sum(each.size for each in variables if each.space == "local"),
    )


def _with_reach(index: int, info: ParamInfo, reach: Reach) -> ParamInfo:
    is_stray = index in reach.stray
    return replace(
        info,
        kinds=("integer", "pointer") if is_stray and info.kinds == ("integer",) else info.kinds,
        reads=index in reach.reads or is_stray,
        writes=index in reach.writes or is_stray,
        stores=index in reach.stores and info.kinds == ("pointer",),
        escapes=index in reach.escapes,
    )


def _without_signature(module: Module, kernel: Function) -> tuple[list[ParamInfo], Reach]:
    """PTX marks pointers in one of two ways. A word that is not marked may be one, or an integer."""
    params = [_guess(kernel, param) for param in kernel.params]
    if any(param.is_pointer for param in kernel.params):
        params = [
            ParamInfo(8, ("integer",)) if info.kinds == ("pointer", "integer") else info for info in params
        ]
    pointers = {index for index, info in enumerate(params) if info.kinds == ("pointer",)}
    reach = Analysis(module, kernel, pointers).reach
    if unmarked := {index for index in reach.stray if "pointer" in params[index].kinds}:
        reach = Analysis(module, kernel, pointers | unmarked).reach
    return params, reach


def _guess(kernel: Function, param: Variable) -> ParamInfo:
    statements = kernel.code.statements
    loads = [each for each in statements if each.opcode == "ld" and param.name in each.sources()]
    loaded = {name for each in loads for name in each.results()}
    users = [each for each in statements if not loaded.isdisjoint(each.sources()) and each.modifiers]
    if param.is_array:
        return ParamInfo(param.size, ())
    if param.is_pointer or any(each.name == "cvta.to.global.u64" for each in users):
        return ParamInfo(param.size, ("pointer",))
    if param.type[0] == "f":
        return ParamInfo(param.size, ("float",))
    is_untyped = param.type[0] == "b"
    if is_untyped and any(each.modifiers[-1][0] == "f" for each in (*loads, *users)):
        return ParamInfo(param.size, ("float", "integer"))
    if is_untyped and not any(each.modifiers[-1][0] in "su" for each in users):
        return ParamInfo(param.size)
    if param.size == 8:
        return ParamInfo(8, ("pointer", "integer"))
    return ParamInfo(param.size, ("integer", "float") if is_untyped else ("integer",))
