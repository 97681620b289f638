# cython: annotation_typing=False, binding=True
"""What an operation's schema and tags say that it does."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.storages import Tensor, tensors_in
from infinirt_core.plugin.arrays import CompilerExtension
from infinirt_core.plugin.callbacks import call_back, call_extension

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_METADATA = {"_unsafe_view", "is_pinned", "record_stream", "is_same_size", "is_contiguous", "_reshape_alias"}
_METADATA_NAMESPACES = {"prim", "profiler"}
# These use a library's handle that has memory of its own, or reach past the tensors that they are given.
_HIDDEN_STATE = re.compile("linalg|fft|rnn|lstm|gru|sparse|ctc|cholesky|solve|geqrf|ormqr")
_STATELESS = re.compile(r"norm$|^_thnn_fused_")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor", "symm_mem")
# The operations in these namespaces are PyTorch's own, and keep to the current stream.
_OWN_NAMESPACES = ("aten", "prims", "inductor", "higher_order", *_COLLECTIVE_NAMESPACES)
# Beside pointwise operations and copies, the commonest ones that have no use for cuBLAS's workspace.
_WITHOUT_BLAS = {"fill_", "zero_", "zeros", "ones", "full", "arange", "cat", "sum", "mean", "rand", "randn"}
# The other operations that most models use. None of them uploads from pinned memory.
_COMMON = re.compile(
    r"^(b|add|baddb)?mm$|^(linear|matmul|embedding)$|conv|softmax|attention|(layer|batch|group|rms)_norm"
)
_SOLVER = re.compile(
    r"_?linalg_(?!(vector_)?norm|cross|vecdot|matmul|diagonal|multi_dot)|"
    r"(_?cholesky|_?lu_|triangular_solve|svd|qr|geqrf|or[gm]qr|p?inverse|(s?log)?det$|nuclear_norm)"
)
# These come only within an operation that has a rule of autocast, and their own parts have rules too.
_PARTS_OF_RULED = {"_euclidean_dist", "_cdist_forward", "_trilinear"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "_cudnn_rnn"}
_FUSED_STEPS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
# The last argument of these says which gradients to compute, and the input's has kernels of its own.
_MASKED_DERIVATIVES = {"convolution_backward", "native_layer_norm_backward", "_fused_rms_norm_backward"}
_UPLOADS = {"_to_copy", "to", "type_as", "copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
# Normalisations and rrelu write these in training, and their schemas do not all say so.
_WRITTEN_IN_TRAINING = {"running_mean", "running_var", "noise"}
# An operation that is tagged as random draws nothing if one of these is false or zero.
_RANDOM_SWITCHES = {"dropout_p", "dropout", "train", "training"}

# The `CompilerExtension` of each device that the compile backend has used, if it has one.
extensions: dict[Any, CompilerExtension] = {}


class Schema:
    """The facts about one operation. `opaque` says why it may touch more than its tensors and allocations."""

    def __init__(self, op: Any) -> None:
        is_overload = isinstance(op, compat.OpOverload)
        full_name = compat.signature_of(op).name if is_overload else f"higher_order::{op.name()}"
        namespace, _, name = full_name.partition("::")
        tags = set(op.tags) if is_overload else set()
        arguments = compat.signature_of(op).arguments if is_overload else []
        # An overload's own `__call__` is a Python function.
        self.op, self.call = op, compat.native_call_of(op) if type(op) is compat.OpOverload else op
        self.is_aten = namespace == "aten"
        self.is_kernel = any(op in each.operations for each in list(extensions.values()))
        self._is_overload = is_overload
        # The solvers' libraries wait for the device and use streams of their own, as an extension may.
        is_solver = self.is_aten and bool(_SOLVER.match(name))
        self.is_extensions = is_solver or not (namespace in _OWN_NAMESPACES or self.is_kernel)
        # A custom operation's body is the program's code.
        caller = call_extension if self.is_extensions else call_back
        self._call = self.call if self.is_kernel or (self.is_aten and not is_solver) else partial(caller, op)
        # A dispatch mode ignores the lazy conjugates and negations that an operation's parts make.
        for key in compat.LAZY_VIEW_KEYS if is_overload else ():
            self._call = partial(_with_key, key, self._call)
        self.is_collective = namespace.removesuffix("_autograd") in _COLLECTIVE_NAMESPACES
        self.label = f"{namespace}.{name}"
        self.name = name if self.is_aten else self.label
        self._places = {each.name: (place, each.default_value) for place, each in enumerate(arguments)}
        self._written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
        self._written_in_training = _WRITTEN_IN_TRAINING & self._places.keys()
        self.only_writes = any(each.is_out for each in arguments)
        # In inference mode, an operation such as `reshape` arrives whole, and gives a view or a copy.
        self.may_be_view = self.is_aten and op.is_view
        self.is_lift = self.name == "lift_fresh"
        self.is_composite = self.is_aten and compat.is_composite(op)
        is_view = self.may_be_view and not (self.is_lift or self.is_composite)
        is_metadata = self.name in _METADATA or self.name.startswith("sym_")
        self.changes_layout = torch.Tag.inplace_view in tags
        is_reshaping = self.changes_layout and not name.startswith("resize")
        self.touches_nothing = is_view or is_metadata or is_reshaping or namespace in _METADATA_NAMESPACES
        self.is_allocation = self.name in _ALLOCATIONS or self.is_lift
        self.is_pointwise = torch.Tag.pointwise in tags
        self.is_fused_step = self.name in _FUSED_STEPS
        self.is_listwise = self.is_fused_step or (self.name.startswith("_foreach_") and name != "_foreach_mm")
        self.has_parts = self.is_listwise or self.name in _MASKED_DERIVATIVES
        self.may_upload = self.name in _UPLOADS
        is_simple = self.is_pointwise or self.is_listwise or self.may_upload or self.name in _WITHOUT_BLAS
        self.may_call_blas = not (is_simple or self.is_kernel)
        is_common = self.is_aten and (self.may_be_view or _COMMON.search(name))
        self.may_pin = self.may_call_blas and not is_common
        self.uses_fft_plan = self.name.startswith(("_fft_", "fft_", "stft", "istft"))
        self.is_recurrent = self.name in _RECURRENT
        self.reaches_whole_storage = self.name.startswith(("as_strided", "resize"))
        self.reads_back = torch.Tag.data_dependent_output in tags or self.name == "is_nonzero"
        self._may_size_by_data = torch.Tag.dynamic_output_shape in tags
        self._may_draw = torch.Tag.nondeterministic_seeded in tags
        # The lines at which a capture of the operation has failed.
        self.refused_at: set[object] = set()
        self.opaque = ""
        if not (self.is_aten or self.is_kernel):
            self.opaque = "it is not one of ATen's operations, so its schema may not tell all"
        elif _HIDDEN_STATE.search(name) and not _STATELESS.search(name):
            self.opaque = "its library keeps state of its own"

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], absent: Any = None) -> Any:
        if name not in self._places:
            return absent
        place, default = self._places[name]
        return args[place] if place < len(args) else kwargs.get(name, default)

    def call_for(self, tensors: list[Tensor]) -> Any:
        """Return a callable that runs the operation as a plain call would: a mode turns autocast off."""
        kind = tensors[0].device.type if tensors and self.name not in _PARTS_OF_RULED else ""
        if (key := compat.AUTOCAST_KEYS.get(kind)) is None:
            return self._call
        with compat.callers_dispatch_state():
            was_on = torch.is_autocast_enabled(kind)
        # An operation's own rule has been applied already, and turns autocast off for its parts.
        if not (was_on and self._is_overload) or self.op.has_kernel_for_dispatch_key(key):
            return self._call
        return partial(_with_key, key, self._call)

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the tensors that a call with these arguments writes."""
        names = self._written
        if self._written_in_training and self.argument("training", args, kwargs, True):
            names = [*names, *self._written_in_training]
        return tensors_in([self.argument(name, args, kwargs) for name in names]) if names else []

    def draws(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a call with these arguments draws random numbers."""
        return self._may_draw and all(self.argument(name, args, kwargs, True) for name in _RANDOM_SWITCHES)

    def sizes_by_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the shape of a call's result depends on values, for which the host must wait."""
        if not self._may_size_by_data:
            return False
        if self.name == "index":
            return any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(args[1]))
        is_sized = self.argument("output_size", args, kwargs) is not None
        return not is_sized and self.argument("num_classes", args, kwargs, -1) < 0


def _with_key(key: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    with compat.excluding_key(key, False):
        return call(*args, **kwargs)


# By the operation's id, since its hash is a Python function.
_schemas: dict[int, Schema] = {}


def schema_of(op: Any) -> Schema:
    return _schemas.get(id(op)) or _schemas.setdefault(id(op), Schema(op))
