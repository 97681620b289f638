"""Every private name of PyTorch's that the plugin uses, and the releases that it has been tested with.

Importing it never fails. A name that is missing becomes a function that raises, and `OBSTACLE` says so.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from operator import attrgetter, index, methodcaller
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType
from typing import Any

import torch

from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.patching import replacing

OLDEST, NEWEST = (2, 11), (2, 14)
TRUST_VARIABLE = "INFINIRT_TRUST_TORCH"
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_missing: list[str] = []


def _find(path: str, fallback: Any = None, since: tuple[int, int] = OLDEST) -> Any:
    """What lies at a path under `torch`. A colon follows a module that may need importing."""
    try:
        return resolve_name(f"torch.{path}" if ":" in path else f"torch:{path}")
    except (AttributeError, ImportError):
        is_expected = RELEASE < since > OLDEST or ("_cuda" in path and not torch.backends.cuda.is_built())
        if not is_expected:
            _missing.append(f"torch.{path.replace(':', '.')}")

    def absent(*args: object, **kwargs: object) -> None:
        raise UnsupportedError(f"PyTorch {torch.__version__} has no torch.{path}")

    return fallback or absent


def _attribute(sample: str, name: str) -> Callable[[Any], Any]:
    _find(f"{sample}.{name}")
    return attrgetter(name)


# What the watch of any capture needs.

TorchDispatchMode = _find("utils._python_dispatch:TorchDispatchMode", object)
push_mode = _find("_C._push_on_torch_dispatch_stack")
pop_mode = _find("_C._pop_torch_dispatch_stack")
mode_count = _find("_C._len_torch_dispatch_stack")
mode_at = _find("_C._get_dispatch_stack_at")
without_modes = _find("_C._DisableTorchDispatch", nullcontext)
callers_dispatch_state = _find("_C._RestorePythonTLSSnapshot")
excluding_key = _find("_C._SetExcludeDispatchKeyGuard")
AUTOCAST_KEYS = {
    "cpu": _find("_C.DispatchKey.AutocastCPU"),
    "cuda": _find("_C.DispatchKey.AutocastCUDA"),
    "npu": _find("_C.DispatchKey.AutocastPrivateUse1"),
}
LAZY_VIEW_KEYS = _find("_C.DispatchKey.Conjugate"), _find("_C.DispatchKey.Negative")
OpOverload = _find("_ops.OpOverload")
signature_of = _attribute("ops.aten.add.Tensor", "_schema")
native_call_of = _attribute("ops.aten.add.Tensor", "_op")
is_composite = _find("_ops.OpOverload._can_decompose")
has_kernel = _find("_C._dispatch_has_kernel")
has_storage = _find("_C._has_storage")
is_alias_of = _find("_C._is_alias_of")
storage_at = _find("_C._construct_storage_from_data_pointer")
storage_use_count = _find("_C._storage_Use_Count")
identity_of = _attribute("_C.StorageBase", "_cdata")
MODULE_CALL = _find("nn.Module._call_impl").__code__
raw_stream = _find("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
SVD, EIGH = _find("ops.aten._linalg_svd.default"), _find("ops.aten._linalg_eigh.default")
EIGENVALUES = _find("ops.aten._linalg_eigvals.default")
_native_stack = _find("_C._get_cpp_backtrace")
is_capturing = _find("_C._cuda_isCurrentStreamCapturing")
begin_pool = _find("_C._cuda_beginAllocateCurrentThreadToPool")
end_pool = _find("_C._cuda_endAllocateToPool")
release_pool = _find("_C._cuda_releasePool")

CAN_WATCH = not _missing

# The allocator's log.

allocation_tag = _find("_C._cuda_getMemoryMetadata")
set_allocation_tag = _find("_C._cuda_setMemoryMetadata")
is_history_on = _find("_C._cuda_isHistoryEnabled")
record_history = _find("cuda.memory._record_memory_history")
allocator_snapshot = _find("cuda.memory._snapshot")
pinned_stats = _find("_C._cuda_hostMemoryStats")
on_out_of_memory = _find("_C._cuda_attach_out_of_memory_observer")

# What a graphed call reads and sets.

current_cuda_index = _find("_C._cuda_getDevice")
make_subclass = _find("Tensor._make_subclass")
version_of = _attribute("Tensor", "_version")
lifts_on_host = _find("_C._only_lift_cpu_tensors")
set_lifts_on_host = _find("_C._set_only_lift_cpu_tensors")
without_function_modes = _find("_C.DisableTorchFunction", nullcontext)
function_mode_count = _find("_C._len_torch_function_stack")
function_modes = _find("overrides._get_current_function_mode_stack")
DeviceContext = _find("utils._device:DeviceContext")
is_jit_tracing = _find("_C._is_tracing")
is_fx_tracing = _find("fx._symbolic_trace:is_fx_symbolic_tracing", bool)
module_call_of = _attribute("nn.Module", "_call_impl")
# A module that has this attribute calls it, and leaves it out of its copies and pickles.
CALL_OVERRIDE = "_compiled_call_impl"
_find(f"nn.Module.{CALL_OVERRIDE}")
replicate = methodcaller("_replicate_for_data_parallel")
script_members = _find("_C._jit_debug_module_iterators")
_innermost_transform = _find("_C._functorch.peek_interpreter_stack")
_find("autograd.forward_ad._current_level")
# Other threads' calls of these functions of `NATIVES` must wait while a capture lasts.
NATIVES = torch._C
DEVICE_WAITS = [
    name for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice") if hasattr(NATIVES, name)
]

# Autograd's.

RUN_BACKWARD = "_engine_run_backward"
run_backward = _find(f"autograd.{RUN_BACKWARD}")
CAPTURE_CHECK = "_accelerator_graph_capture_health_check"
_find(f"optim.Optimizer.{CAPTURE_CHECK}")
AccumulateGrad = _find("_C._functions.AccumulateGrad")
next_node_number = _find("autograd._get_sequence_nr")
number_of = methodcaller("_sequence_nr")
current_pass = _find("_C._current_graph_task_id")
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph")
saved_tensors_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
swap_tensors = _find("_C._swap_tensor_impl")
owner_count = _find("Tensor._use_count")
copy_each = _find("_foreach_copy_")
free_in_place = _find("_C._free_And_Remove_DeleterFn") if torch.backends.cuda.is_built() else id

PLAN_CLEARERS = "_cufft_clear_plan_cache", "_cufft_set_plan_cache_max_size"
for _name in PLAN_CLEARERS:
    _find(_name)


def npu_raw_stream(index: int) -> int:
    return int(sys.modules["torch_npu"]._C._npu_getCurrentRawStream(index))


def is_npu_capturing() -> bool:
    return bool(sys.modules["torch_npu"]._C._npu_isCurrentStreamCapturing())


def is_inside_operation(name: str) -> bool:
    """Whether the operation that is being dispatched is a part of one of ATen's. It takes milliseconds."""
    return f"at::_ops::{name}::call" in _native_stack(0, 64)


def is_under_transform() -> bool:
    return _innermost_transform() is not None or torch.autograd.forward_ad._current_level >= 0


def _enumerated(getter: Callable[[], Any]) -> Callable[[], int]:
    """pybind11 is slow to compare the members of an enumeration."""
    return lambda: index(getter())


def _once_started(getter: Callable[[], Any]) -> Callable[[], Any]:
    """It asks the driver, which a program on the CPU may lack."""
    return lambda: torch.cuda.is_initialized() and getter()


_precision, _attention_order = _find("_C._get_fp32_precision_getter"), _find("_C._get_sdp_priority_order")
# What tells each setting that chooses a kernel. One that this release lacks gives zero.
KERNEL_SETTINGS: tuple[Callable[[], object], ...] = (
    *[partial(_precision, "cuda", operation) for operation in ("matmul", "conv", "rnn")],
    lambda: tuple(_attention_order()),
    _enumerated(_find("_C._get_blas_preferred_backend")),
    _enumerated(_find("_C._get_linalg_preferred_backend")),
    _find("_C._get_default_device"),
    _find("_C._get_deterministic_algorithms"),
    _find("_C._get_deterministic_fill_uninitialized_memory"),
    _find("_C._get_cublas_allow_bf16_reduced_precision_reduction"),
    _find("_C._get_cublas_allow_fp16_reduced_precision_reduction"),
    _find("_C._get_cublas_allow_fp16_accumulation"),
    _find("_C._get_sm_carveout_experimental"),
    _find("_C._get_cudnn_enabled"),
    _find("_C._get_cudnn_benchmark"),
    _find("_C._get_cudnn_deterministic"),
    _find("_C._get_cudnn_sdp_enabled"),
    _find("_C._get_flash_sdp_enabled"),
    _find("_C._get_fa3_sdp_enabled"),
    _find("_C._get_math_sdp_enabled"),
    _find("_C._get_mem_efficient_sdp_enabled"),
    _find("_C._get_overrideable_sdp_enabled"),
    _find("_C._get_math_sdp_allow_fp16_bf16_reduction"),
    _find("_C._cuda_get_cudnn_benchmark_limit", int),
    _find("_C._cuda_tunableop_is_enabled", int),
    *[
        _once_started(getattr(NATIVES, name)) if name.startswith("_cuda") else getattr(NATIVES, name)
        for name in (
            "_get_cudnn_depthwise_kernel",
            "_get_cublaslt_prefer_grouped_gemm",
            "_cuda_getCublasWorkspaceSize",
            "_cuda_getCublasLtWorkspaceSize",
        )
        if hasattr(NATIVES, name)  # Later releases add them.
    ],
)
ROCM_SETTINGS = _find("_C._get_rocm_fa_preferred_backend"), _find("_C._get_miopen_immediate")
# The other settings, which a guard follows if a call reads them: what tells each, and what sets it.
_OTHER_SETTINGS = (
    "get_num_threads set_num_threads",
    "get_num_interop_threads set_num_interop_threads",
    "is_anomaly_enabled set_anomaly_enabled",
    "is_anomaly_check_nan_enabled",
    "is_autocast_cache_enabled set_autocast_cache_enabled",
    "_get_deterministic_algorithms_warn_only _set_deterministic_algorithms",
    "_get_graph_executor_optimize _set_graph_executor_optimize",
    "_get_mkldnn_deterministic _set_mkldnn_deterministic",
    "_get_mkldnn_enabled _set_mkldnn_enabled",
    "_get_nnpack_enabled _set_nnpack_enabled",
    "_get_qengine _set_qengine",
    "_get_warnAlways _set_warnAlways",
)
SETTING_GETTERS = {
    each: row[0] for row in [[_find(f"_C.{name}") for name in names.split()] for names in _OTHER_SETTINGS]
    for each in row
}  # fmt: skip
# Native functions that read or change what no guard follows: memory, pools, and the progress of streams.
_IMPURE = (
    "_accelerator_synchronizeDevice _accelerator_emptyCache "
    "_cuda_synchronize _cuda_memoryStats _cuda_memorySnapshot _cuda_emptyCache _cuda_clearCublasWorkspaces "
    "_cuda_beginAllocateCurrentThreadToPool Stream.query Stream.synchronize Stream.record_event "
    "Stream.wait_event Event.record Event.wait Event.query Event.synchronize Event.elapsed_time"
)
IMPURE = [_find(f"_C.{path}") for path in _IMPURE.split()]
if torch.backends.cuda.is_built():
    _CUDA_IMPURE = (
        "_CudaStreamBase.query _CudaStreamBase.synchronize _CudaEventBase.query _CudaEventBase.synchronize "
        "_CudaEventBase.elapsed_time _CUDAGraph.replay"
    )
    IMPURE += [_find(f"_C.{path}") for path in _CUDA_IMPURE.split()]
# Python functions whose caches change no result. If one is renamed, calls are followed into it.
MACHINERY = (
    ("torch._library.simple_registry", "find_torch_dispatch_rule"),
    ("torch.fx._lazy_graph_module", "real_recompile"),
    ("torch._ops", "__getattr__"),
    ("torch._dynamo.metrics_context", "finish"),
    ("torch._functorch._aot_autograd.runtime_wrappers", "_FirstInvocationContext.__call__"),
    ("torch._inductor.runtime.autotune_cache", "end_compile"),
    ("torch._dynamo.mutation_guard", "install_generation_tagging_init"),
    ("torch._dynamo.mutation_guard", "tag"),
    # From 2.13, a compiled frame on a GPU passes the current stream to its graph through a table.
    ("torch._dynamo.graph_bytecode_inputs", "store_user_object_weakrefs"),
    ("torch._dynamo.graph_bytecode_inputs", "get_external_object_by_index"),
    # Under `vmap`, it makes a class for each subscript.
    ("torch._dynamo._trace_wrapped_higher_order_op", "__torch_function__"),
)

# The compiler. Its Python modules take seconds to import, so their names are looked up only once it has run.

INDUCTOR_LAUNCHER = "torch._inductor.runtime.triton_heuristics"
InductorBackend = _find("_TorchCompileInductorWrapper")
DictGuardManager = _find("_C._dynamo.guards.DictGuardManager")
_cache_entries = _find("_C._dynamo.eval_frame._debug_get_cache_entry_list")
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")


class QuietMode(TorchDispatchMode):  # type: ignore[misc, valid-type]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the class imports the compiler.


def hide_from_compiler(code: CodeType) -> None:
    """Keep `torch.compile` from tracing a function of ours, and all that it calls."""
    if not _missing:
        _set_strategy(code, _Strategy(_SKIP, _SKIP))


def trace_instead(function: Any, substitute: Callable[..., Any]) -> None:
    function._torchdynamo_inline = substitute


def break_graph_at(function: Any) -> None:
    """Have Dynamo end its graph at a call of a function of ours, and run that untraced."""
    function._torchdynamo_disable = True
    hide_from_compiler(function.__code__)


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def keeps_address(compiled_input: object) -> bool:
    return hasattr(compiled_input, "_dynamo_static_input_type")


def without_buffer_reuse() -> AbstractContextManager[object]:
    if "torch._inductor.compile_fx" not in sys.modules:  # The program has not called `torch.compile`.
        return nullcontext()
    import_module(INDUCTOR_LAUNCHER)
    return _with_compilers_settings()


@contextmanager
def _with_compilers_settings() -> Iterator[None]:
    with import_module("torch._inductor.config").patch(allow_buffer_reuse=False), without_donated_buffers():
        yield


def without_donated_buffers() -> AbstractContextManager[object]:
    """A backward pass that is compiled in the block leaves its saved tensors as they are."""
    # With the setting `donated_buffer` off, PyTorch would refuse `retain_graph` once that is on again.
    compiler = import_module("torch._functorch._aot_autograd.graph_compile")
    return replacing(compiler, "collect_bw_donated_buffer_idxs", lambda original: lambda *arguments: [])


def ptx_of(generated: Any, index: int) -> str:
    """The PTX that a kernel of Inductor's has settled on, if Triton's cache still has it."""
    if len(generated.launchers) != 1:
        return ""
    folder = Path(sys.modules[INDUCTOR_LAUNCHER].triton_cache_dir(index), generated.launchers[0].cache_hash)
    return "".join(each.read_text() for each in folder.glob("*.ptx"))


def overwrites_saved_tensors(node: Any) -> bool:
    return bool(getattr(getattr(node._forward_cls, "metadata", None), "bw_donated_idxs", None))


def compilers_entrance() -> CodeType | None:
    """The code that begins each compilation, or None if Dynamo is not loaded."""
    converter = sys.modules.get("torch._dynamo.convert_frame")
    return None if converter is None else converter.CatchErrorsWrapper.__call__.__code__


def origin_of(generated: CodeType) -> tuple[CodeType, Any] | None:
    """The code that Dynamo's has replaced, and the manager of its guards. None for any other code."""
    if (original := sys.modules["torch._dynamo.utils"].orig_code_map.get(generated)) is None:
        return None
    return original, next(each.guard_manager for each in _cache_entries(original) if each.code is generated)


def _obstacle() -> str:
    if RELEASE < OLDEST:
        return "it needs PyTorch {}.{} or newer".format(*OLDEST)
    if _missing:
        return f"PyTorch {torch.__version__} has no {_missing[0]}"
    if RELEASE > NEWEST and os.environ.get(TRUST_VARIABLE, "").strip() in ("", "0"):
        return f"PyTorch {torch.__version__} is newer than any that was tested; {TRUST_VARIABLE}=1 tries it"
    return ""


# Why no graphed call of PyTorch's is replayed, if none is.
OBSTACLE = _obstacle()
# From 2.13 a generator has a state for each capture, so that captures leave other threads' draws alone.
# The allocator then knows only of the captures that PyTorch itself begins.
TRACKS_CAPTURES = RELEASE >= (2, 13)
# From 2.14 a generator joins a capture at its first draw there.
REGISTERS_GENERATORS = RELEASE >= (2, 14)
