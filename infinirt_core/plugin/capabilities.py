"""What a device can do, and how the core works that out from a plugin's hooks and claims."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from infinirt_core.plugin.errors import ArgumentError, PluginError


class Level(str, Enum):
    """Who provides a capability: the backend, the core in its place, or nobody. They compare by rank."""

    UNSUPPORTED = "unsupported"
    EMULATED = "emulated"
    NATIVE = "native"

    def __str__(self) -> str:
        return self.value

    def __lt__(self, other: str) -> bool:
        return _rank(self) < _rank(other)

    def __le__(self, other: str) -> bool:
        return _rank(self) <= _rank(other)

    def __gt__(self, other: str) -> bool:
        return _rank(self) > _rank(other)

    def __ge__(self, other: str) -> bool:
        return _rank(self) >= _rank(other)

    def __bool__(self) -> bool:
        return self is not Level.UNSUPPORTED

    def reaches(self, lowest: Level) -> bool:
        """Say whether this level is `lowest` or a higher one."""
        return self >= lowest


def _rank(level: str) -> int:
    if (name := str(level).strip().lower()) not in list(Level):
        raise ArgumentError(f"unknown level {level!r}; use one of {', '.join(Level)}")
    return list(Level).index(Level(name))


@dataclass(frozen=True)
class Capability:
    """One ability of one device. It is true unless unsupported.

    `level` says who provides it, and `reason` how, or why not. `limits` has its bounds by name, and
    `verified` says whether the backend was tested on real hardware.
    """

    level: Level = Level.NATIVE
    reason: str = ""
    limits: Mapping[str, int] = field(default_factory=dict)
    verified: bool = False

    def __bool__(self) -> bool:
        return self.level is not Level.UNSUPPORTED

    @property
    def is_native(self) -> bool:
        """Say whether the backend itself provides it."""
        return self.level is Level.NATIVE


def unsupported(reason: str) -> Capability:
    """Return the claim that withdraws a capability, which the installed library or the device lacks."""
    return Capability(Level.UNSUPPORTED, reason)


@dataclass(frozen=True)
class Feature:
    """A capability's definition: any one of `hook_groups`, complete, makes it native if all `needs` are."""

    summary: str
    hook_groups: tuple[tuple[str, ...], ...] = ()
    emulation: str = ""
    needs: tuple[str, ...] = ()


_REPLAY = ("graph_instantiate", "graph_launch", "graph_destroy", "graph_exec_destroy")
_CAPTURE = ("capture_begin", "capture_end", *_REPLAY)
_BUILD = ("graph_build", *_REPLAY)
_KERNELS = ("kernel_lookup", "launch", "module_unload")
_COMPILE = ("module_compile", *_KERNELS)

FEATURES = {
    "pinned_memory": Feature("host memory that copies use asynchronously", (("host_alloc", "host_free"),)),
    "host_access": Feature("device memory is ordinary host memory"),
    "async_alloc": Feature(
        "stream-ordered allocation", emulation="served by the core's pool, which needs no driver call"
    ),
    "fill": Feature("asynchronous fill", (("fill",),), "the core copies a pattern over the range"),
    "timing": Feature("time between two events", (("event_elapsed",),)),
    "host_functions": Feature(
        "Python functions queued on a stream", (("host_call",),), "a thread of the core holds the stream back"
    ),
    "peer_copy": Feature("copies between devices", (("copy_peer",),), "they pass through the host"),
    "shared_memory": Feature(
        "memory that other processes open", (("shared_alloc", "shared_open", "shared_close"),)
    ),
    "ranges": Feature("labels in the vendor's profiler", (("range_push", "range_pop"),)),
    "kernels": Feature("loading and launching compiled kernels", (("module_load", *_KERNELS),)),
    "compile": Feature("compiling CUDA C", (_COMPILE,)),
    "compile_ascend_c": Feature("compiling Ascend C"),
    "compile_bang_c": Feature("compiling BANG C"),
    "compile_options": Feature("options, include folders and definitions", needs=("compile",)),
    "triton": Feature("Triton's kernels", (("ptx_architecture", "module_load", *_KERNELS),)),
    "module_variables": Feature("a module's variables as buffers", (("module_variable",),)),
    "struct_arguments": Feature("kernel parameters of more than 8 bytes"),
    "clusters": Feature("launches in clusters of blocks", (("launch_ex",),)),
    "cooperative_launch": Feature("launches whose blocks can wait for each other", (("launch_ex",),)),
    "graph": Feature(
        "graph capture and replay", (_CAPTURE, _BUILD), "the core issues the recorded calls again"
    ),
    "foreign_capture": Feature(
        "capture of other libraries' work on our streams", (_CAPTURE,), needs=("graph", "host_functions")
    ),
    "foreign_graphs": Feature(
        "optimising graphs that other libraries captured",
        (("graph_import", "graph_read", *_BUILD),),
        needs=("graph",),
    ),
    "graph_params": Feature(
        "kernel arguments that change between launches",
        (("graph_patches", *_BUILD),),
        "the core launches those kernels itself",
        ("graph",),
    ),
    "graph_grids": Feature(
        "grids that change between launches", (), "the core launches those kernels itself", ("graph_params",)
    ),
    "conditionals": Feature(
        "if and while on the device", (), "the launching thread waits for the flag, and tests it", ("graph",)
    ),
    "graph_events": Feature(
        "events that a replay records", (), "the core cuts the graph at each, and records it", ("graph",)
    ),
    "graph_branches": Feature("independent nodes run side by side", (_BUILD,), needs=("graph",)),
    "fused_copies": Feature(
        "independent copies and fills run as one kernel", (("batch_kernel", *_BUILD),), needs=("graph",)
    ),
    "merged_launches": Feature(
        "independent launches of a kernel run as one", (("kernel_variant", *_BUILD),), needs=("graph",)
    ),
    "early_launch": Feature(
        "a kernel starts while the one before it finishes", (("kernel_variant", *_BUILD),), needs=("graph",)
    ),
}


def language_of(capability: str) -> str | None:
    """Return the language that `compile` or `compile_<language>` stands for, or None for another name."""
    if capability == "compile":
        return "cuda"
    named = re.fullmatch(r"compile_([a-z][a-z0-9_]*)", capability)
    return named[1] if named and named[1] not in ("cuda", "options") else None


def is_plugins_own(name: str) -> bool:
    """Say whether a plugin may add this capability: a language, or a name such as `acme.tensor_cores`."""
    is_dotted = re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_]+)+", name)
    return name not in FEATURES and bool(is_dotted or language_of(name))


def negotiate(
    hooks: Collection[str], claims: Mapping[str, Capability], verified: bool, graph_doubt: str = ""
) -> dict[str, Capability]:
    """Settle each capability from the hooks that a device has and what its plugin says of them.

    `graph_doubt` is a reason not to use native graphs, should there be any.
    """
    own = {name: claim for name, claim in claims.items() if is_plugins_own(name)}
    if unknown := sorted(claims.keys() - FEATURES.keys() - own.keys()):
        raise PluginError(
            f"unknown capabilities {unknown}; the core's are {sorted(FEATURES)}, and a plugin's own are "
            "named like 'acme.tensor_cores' or 'compile_opencl_c'"
        )
    for name, claim in claims.items():
        if claim and language_of(name):
            _check_hooks(name, [hook for hook in _COMPILE if hook not in hooks])
    settled: dict[str, Capability] = {}
    for name, feature in FEATURES.items():
        capability = _settle(name, feature, hooks, claims.get(name))
        doubts = [graph_doubt] if name == "graph" and graph_doubt else []
        doubts += [f"it needs native {need}" for need in feature.needs if not settled[need].is_native]
        if capability.is_native and doubts:
            capability = _without_backend(feature, doubts[0])
        settled[name] = replace(capability, verified=verified)
    for name, claim in own.items():
        settled[name] = replace(claim, reason=claim.reason or "the plugin's own", verified=verified)
    return settled


def _settle(name: str, feature: Feature, hooks: Collection[str], claim: Capability | None) -> Capability:
    gaps = [[hook for hook in group if hook not in hooks] for group in feature.hook_groups]
    missing = min(gaps, key=len, default=[])
    if claim is None:
        if gaps and not missing:
            return Capability(reason=feature.summary)
        reason = f"the plugin has no {missing[0]} hook" if missing else "the plugin does not offer it"
    elif not claim:
        reason = claim.reason
    else:
        _check_hooks(name, missing)
        return replace(claim, reason=claim.reason or feature.summary)
    return _without_backend(feature, reason)


def _check_hooks(name: str, missing: list[str]) -> None:
    if missing:
        raise PluginError(f"capability {name!r} is claimed, but these hooks are missing: {missing}")


def _without_backend(feature: Feature, reason: str) -> Capability:
    if not feature.emulation:
        return Capability(Level.UNSUPPORTED, reason)
    return Capability(
        Level.EMULATED, f"{reason}; {feature.emulation}" if feature.hook_groups else feature.emulation
    )
