"""torch_npu, over the stand-in AscendCL: real tensors on `npu:0`, whose operations are host functions.

It keeps torch_npu's rules. Operations wait in a task queue, here until something empties it. DLPack orders nothing.
External streams have no events and cannot be captured. A pool lasts only while a graph uses it. An exit
handler destroys its streams.
"""

import atexit
import contextlib
import ctypes
import itertools
import os
import threading
import weakref
from collections import Counter, defaultdict
from functools import partial
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_acl = ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/libascendcl.so")
_acl.aclInit(None)
_aten, _EXTERNAL, _RELAXED = torch.ops.aten, 1 << 30, 2
_tasks, _callbacks, _local = [], [], threading.local()
_free_blocks, _segments, _pool_users = defaultdict(list), [], Counter()
_numbers, _lock = itertools.count(1), threading.RLock()
# By address. A test puts a storage here to give it a private format.
formats = {}


def _call(name, *args):
    _acl.aclrtSetDevice(0)
    if status := getattr(_acl, name)(
        *(ctypes.c_void_p(each) if type(each) is int else each for each in args)
    ):
        raise RuntimeError(f"{name} failed with {status}")


def _made(name, *args):
    _call(name, ctypes.byref(handle := ctypes.c_void_p()), *args)
    return handle.value


def _flush():
    with _lock:
        while _tasks:
            _call("aclrtLaunchHostFunc", *_tasks.pop(0), None)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.stream_id, self._handle = _DEVICE, next(_numbers), _made("aclrtCreateStream")

    @property
    def npu_stream(self):
        _flush()
        return self._handle

    def synchronize(self):
        _call("aclrtSynchronizeStream", self.npu_stream)


class Event:
    def record(self, stream=None):
        raise NotImplementedError

    def wait(self, stream=None):
        raise NotImplementedError


class ExternalStream(Stream):
    def __init__(self, handle, device=None):
        self.device, self.stream_id, self._handle = _DEVICE, _EXTERNAL | next(_numbers), handle


def current_stream(device=None):
    return getattr(_local, "stream", _default_stream)


@contextlib.contextmanager
def stream(chosen):
    previous, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = previous


def synchronize(device=None):
    _flush()
    _call("aclrtSynchronizeDevice")


def _is_capturing():
    _call("aclmdlRICaptureGetInfo", current_stream()._handle, ctypes.byref(status := ctypes.c_int()), None)
    return bool(status.value)


class NPUGraph:
    def capture_begin(self, pool, capture_error_mode):
        self._stream = current_stream()
        assert self._stream is not _default_stream and not self._stream.stream_id & _EXTERNAL
        assert _pool_users.get(pool) != 0, "the pool was released"
        _call("aclmdlRICaptureBegin", self._stream.npu_stream, _RELAXED)
        _pool_users[pool] += 1
        weakref.finalize(self, _pool_users.subtract, [pool])
        self._stream.pool = pool

    def capture_end(self):
        del self._stream.pool
        _call("aclmdlRICaptureEnd", self._stream.npu_stream, ctypes.byref(model := ctypes.c_void_p()))
        self._model = model.value

    def replay(self):
        _call("aclmdlRIExecuteAsync", self._model, current_stream().npu_stream)


def get_npu_format(tensor):
    return formats.get(tensor.untyped_storage().data_ptr(), 2)


def _storage(nbytes):
    """A freed block goes to the next allocation of its size, stream and pool."""
    pool = getattr(current_stream(), "pool", (0, 0))
    blocks = _free_blocks[nbytes, current_stream()._handle if pool == (0, 0) else pool]
    with _lock:
        if not blocks:
            blocks.append(_made("aclrtMalloc", nbytes or 1, 0))
            _segments.append({"address": blocks[0], "total_size": nbytes or 1, "segment_pool_id": pool})
        storage = torch._C._construct_storage_from_data_pointer(blocks.pop(), _DEVICE, nbytes)
    weakref.finalize(storage, blocks.append, storage.data_ptr())
    return storage


def _on_cpu(op, *args, **kwargs):
    """The CPU's kernel, for an operation that only lays a tensor out."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def _empty_strided(shape, strides, dtype=None, **_):
    model = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    blank = torch._C._acc.create_empty_tensor((0,), model.dtype)
    storage = _storage(model.untyped_storage().nbytes())
    return _on_cpu(_aten.set_.source_Storage_storage_offset, blank, storage, 0, shape, strides)


def _empty(shape, dtype=None, memory_format=None, **_):
    return _empty_strided(
        shape, torch.empty(shape, device="meta", memory_format=memory_format).stride(), dtype
    )


def _unowned(value):
    """A host tensor over a device tensor's bytes. Like a kernel's argument, it does not keep them alive."""
    if not torch.is_tensor(value) or value.is_cpu:
        return value
    storage = value.untyped_storage()
    bare = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    with torch.inference_mode(False):
        return torch.empty(0, dtype=value.dtype).set_(
            bare, value.storage_offset(), value.shape, value.stride()
        )


def _queue(run):
    _callbacks.append(
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: (torch.inference_mode()(run)(), None)[1])
    )
    _tasks.append((current_stream()._handle, _callbacks[-1]))


def _operate(op, *args, **kwargs):
    bare_args, bare_kwargs = tree_map(_unowned, (args, kwargs))
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags} and not _is_capturing():
        current_stream().synchronize()
        return tree_map_only(torch.Tensor, lambda each: each.to(_DEVICE), op(*bare_args, **bare_kwargs))
    if written := [each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]:
        _queue(partial(op, *bare_args, **bare_kwargs))
        targets = tuple(kwargs[each.name] if each.name in kwargs else args[0] for each in written)
        return targets[0] if len(targets) == 1 else targets
    sample_args, sample_kwargs = tree_map_only(torch.Tensor, torch.ones_like, (bare_args, bare_kwargs))
    like = op(*sample_args, **sample_kwargs)
    result = tree_map_only(
        torch.Tensor, lambda each: _empty_strided(each.shape, each.stride(), each.dtype), like
    )
    targets = tree_leaves(tree_map(_unowned, result))
    _queue(lambda: list(map(torch.Tensor.copy_, targets, tree_leaves(op(*bare_args, **bare_kwargs)))))
    return result


def _arange(*args, out):
    values = torch.arange(*args, dtype=out.dtype)
    _queue(partial(_unowned(out.set_(_storage(values.nbytes), 0, values.shape, (1,))).copy_, values))
    return out


def _copy(source, target, non_blocking=False):
    _queue(partial(_unowned(target).copy_, _unowned(source)))
    if source.is_cpu or target.is_cpu:
        current_stream().synchronize()
    return target


def _record_stream(tensor, chosen):
    if chosen.stream_id & _EXTERNAL:
        raise RuntimeError("External NPU stream is not supported in record_stream")


@atexit.register
def _shut_down():
    synchronize()
    _call("aclrtDestroyStream", _default_stream._handle)


npu = ModuleType("torch_npu.npu")
vars(npu).update(
    {each.__name__: each for each in (Stream, ExternalStream, NPUGraph, current_stream, stream, synchronize)},
    Event=Event,
    default_stream=lambda device=None: _default_stream,
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    get_device_capability=lambda device=None: (0, 0),
    device_count=lambda: 1,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: None,
    set_rng_state=lambda state, device=None: None,
    get_allocator_backend=lambda: "native",
    graph_pool_handle=lambda: (0, next(_numbers)),
    is_current_stream_capturing=_is_capturing,
    memory_snapshot=lambda: _segments,
    matmul=SimpleNamespace(allow_hf32=False, cube_math_type=None),
    conv=SimpleNamespace(allow_hf32=True),
)
_C = SimpleNamespace(
    _npu_getCurrentRawStream=lambda index: current_stream().npu_stream,
    _npu_isCurrentStreamCapturing=_is_capturing,
)
_setup_privateuseone_for_python_backend("npu", npu)
_DEVICE = torch.device("npu:0")
_default_stream = Stream()
torch.Tensor.record_stream = _record_stream
_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_operate, "PrivateUse1")
for _op in (
    _aten.as_strided.default,
    _aten.view.default,
    _aten._reshape_alias.default,
    _aten.set_.source_Storage_storage_offset,
):
    _kernels.impl(_op, partial(_on_cpu, _op), "PrivateUse1")
_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
_kernels.impl("arange.start_out", _arange, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
