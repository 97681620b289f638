"""A kernel with declared parameters: checks and packs a launch's arguments."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.infinirt_core.device.abi import MAX_PARAMS, Launch, Slots
from cython.cimports.infinirt_core.device.driver import pack
from cython.cimports.libc.float import FLT_MAX

from infinirt_core.device.driver import Driver
from infinirt_core.device.dtype import DataType
from infinirt_core.device.graph_param import Param, filled_in
from infinirt_core.device.memory import Region
from infinirt_core.device.params import Access, integer_range, pack_scalar
from infinirt_core.device.queue import Queue
from infinirt_core.device.resource import Owner
from infinirt_core.device.work import WRITE, Touch, Work
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, DeviceMismatchError
from infinirt_core.plugin.records import KernelInfo

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.device.kernel import Kind, Slot

    from infinirt_core import cython_types as cython
    from infinirt_core.device.checks import as_int, wrong_type
    from infinirt_core.device.device import Device
else:
    import cython

PARAM_LIMIT = MAX_PARAMS


class Kernel:
    """What `Stream.launch` runs. It keeps its module loaded."""

    def __init__(
        self,
        driver: Driver,
        module: Owner,
        name: str,
        info: KernelInfo,
        params: tuple[Access | DataType, ...],
    ) -> None:
        self._driver = driver
        self._module = module
        self._info = info
        self._handle = info.handle
        self._max_threads = info.max_threads
        self._max_shared = info.max_shared
        self.name = name
        self.params = params
        self._labels = tuple([f"argument {place} ({kind}) of {name}" for place, kind in enumerate(params)])
        self._slots = cython.cast(cython.pointer[Slot], PyMem_Calloc(len(params) + 1, cython.sizeof(Slot)))
        for index, param in enumerate(params):
            _classify(param, self._slots + cython.cast(cython.size_t, index))

    def __dealloc__(self) -> None:
        PyMem_Free(self._slots)

    @property
    def device(self) -> Device:
        return self._driver.device

    def __repr__(self) -> str:
        return f"Kernel({self.name}({', '.join(map(str, self.params))}), {self._driver.name})"

    def _enqueue(
        self, queue: Queue, grid: object, block: object, args: tuple[Any, ...], shared: object
    ) -> cython.int:
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        index: cython.uint
        if queue.driver is not self._driver:
            raise DeviceMismatchError(f"{self!r} cannot be launched on {queue.driver.name}")
        module = self._module.use()
        self._set_geometry(cython.address(launch), grid, block, shared)
        if len(args) != len(self.params):
            raise ArgumentTypeError(f"{self!r} takes {len(self.params)} arguments, got {len(args)}")
        launch.kernel, launch.count = self._handle, len(args)
        launch.slots = slots
        if queue.is_diverted():
            return self._enqueue_slowly(queue, cython.address(launch), args)
        queue.submitting(module)
        try:
            for index in range(launch.count):
                value = args[index]
                if self._pack(index, value, launch.slots + index):
                    return self._enqueue_slowly(queue, cython.address(launch), args)
                if isinstance(value, Region):
                    queue.hold(cython.cast(Region, value)._memory.resource)
            return self._driver.launch(cython.address(launch), queue.handle)
        finally:
            queue.submitted()

    def _enqueue_slowly(
        self, queue: Queue, launch: cython.pointer[Launch], args: tuple[Any, ...]
    ) -> cython.int:
        """For a launch that is captured or observed, or that takes other libraries' arrays."""
        index: cython.Py_ssize_t
        arguments = list(args)
        for index in range(len(args)):
            if not self._pack(index, args[index], launch.slots + index):
                continue
            if not isinstance(args[index], Param):
                arguments[index] = self._foreign(index, args[index], queue)
                self._pack(index, arguments[index], launch.slots + index)
            elif queue.recorder is None:
                raise args[index].outside_a_capture()
        queue.submit(self._describe(launch, tuple(arguments)))
        return 0

    def _foreign(self, index: int, value: object, queue: Queue) -> Region:
        from infinirt_core.device.foreign_arrays import as_region

        region = as_region(value, queue)
        if region is None:
            wrong_type(
                value, self._labels[index], "a Buffer, a TensorView or a device array (see `Device.asarray`)"
            )
        return cython.cast(Region, region)

    def _set_geometry(
        self, launch: cython.pointer[Launch], grid: object, block: object, shared: object
    ) -> cython.int:
        _read_dims(grid, "grid", launch.grid, 0x7FFFFFFF, 65535, 65535)
        _read_dims(block, "block", launch.block, 1024, 1024, 64)
        threads: cython.uint = launch.block[0] * launch.block[1] * launch.block[2]
        if threads > self._max_threads:
            raise ArgumentError(f"a block of {threads} threads is over {self.name}'s {self._max_threads}")
        launch.shared = as_int(shared, "shared", 0, self._max_shared)
        return 0

    def _pack(self, index: cython.Py_ssize_t, value: Any, bits: cython.p_ulonglong) -> cython.int:
        """Fill an argument's slot. Return 1 for a `Param`, or for what may be another library's array."""
        slot: cython.pointer[Slot] = self._slots + index
        bits[0] = 0
        if slot.kind <= Kind.ANYWHERE:
            if isinstance(value, Region):
                cython.cast(Region, value)._admit(self._driver, slot.kind & Kind.WRITES)
                bits[0] = cython.cast(Region, value)._address
            elif value is None or type(value) is int:
                bits[0] = self._raw_address(index, value)
            else:
                return 1
        elif slot.kind == Kind.INTEGER and type(value) is int:
            bits[0] = as_int(value, self._labels[index], slot.lowest, slot.highest)
        elif slot.kind == Kind.FLOAT32 and type(value) is float and _fits_float32(value):
            cython.cast(cython.p_float, bits)[0] = value
        elif slot.kind == Kind.FLOAT64 and type(value) is float:
            cython.cast(cython.p_double, bits)[0] = value
        elif isinstance(value, Param):
            return 1
        else:
            bits[0] = pack_scalar(value, self.params[index], self._labels[index])
        return 0

    def _raw_address(self, index: cython.Py_ssize_t, value: object) -> cython.size_t:
        label = self._labels[index]
        if self._slots[index].kind == Kind.ANYWHERE:
            return pack_scalar(value or 0, DataType.UINT64, label)
        if value is None:
            wrong_type(value, label, "a Buffer or a TensorView")
        address: cython.size_t = pack_scalar(value, DataType.UINT64, label)
        if not self._driver.device._owns(address):
            raise ArgumentTypeError(
                f"{label} must be a Buffer or a TensorView; {value} is an int outside infinirt's memory "
                "on this device, which only a Ptr parameter takes"
            )
        return address

    def _describe(self, launch: cython.pointer[Launch], args: tuple[Any, ...]) -> Work:
        index: cython.Py_ssize_t
        work = Work(pack(launch), self.name, "", self, [], [], []).keep(self._module)
        for index, value in enumerate(args):
            is_anywhere: cython.bint = self._slots[index].kind == Kind.ANYWHERE
            if self._slots[index].kind > Kind.ANYWHERE or value is None:
                continue
            if isinstance(value, Param) and not is_anywhere:
                work.touches.append(
                    Touch(value.placeholder, value.placeholder + 1, self._slots[index].kind, index)
                )
            elif isinstance(value, Param):
                work.opaque = work.opaque or f"argument {index} is declared Ptr"
            elif not isinstance(value, Region):
                work.opaque = work.opaque or f"argument {index} is a raw address"
            elif is_anywhere:
                value._memory.is_pinned_down = True
                work.keep(value._memory).opaque = work.opaque or f"argument {index} is declared Ptr"
            else:
                work.touch(value, self._slots[index].kind, index)
        if self._info.stateful:
            # A module's variables count as one byte, at an address that no memory has.
            work.touches.append(Touch(-id(self._module), 1 - id(self._module), WRITE))
        if params := {index: value.name for index, value in enumerate(args) if isinstance(value, Param)}:
            work.params, work.again = params, partial(_launch_again, self, work.op, args)
        return work


def _launch_again(kernel: Kernel, op: Any, args: tuple[Any, ...], stream: Any, values: Any) -> None:
    stream.launch(kernel, op.grid, op.block, *filled_in(args, values), shared=op.shared)


@cython.cfunc
def _classify(param: Access | DataType, slot: cython.pointer[Slot]) -> cython.int:
    if isinstance(param, Access):
        slot.kind = param.value
    elif param is DataType.FLOAT32:
        slot.kind = Kind.FLOAT32
    elif param is DataType.FLOAT64:
        slot.kind = Kind.FLOAT64
    elif "int" in param and param is not DataType.UINT64:
        slot.kind = Kind.INTEGER
        slot.lowest, slot.highest = integer_range(param)
    else:
        slot.kind = Kind.OTHER_SCALAR
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _fits_float32(value: cython.double) -> cython.bint:
    fits: cython.bint = -FLT_MAX <= value <= FLT_MAX
    return fits


@cython.cfunc
def _read_dims(
    value: Any, what: str, dims: cython.p_uint, x: cython.uint, y: cython.uint, z: cython.uint
) -> cython.int:
    """Read an int, or one to three of them, each from 1 up to its limit."""
    dims[1] = dims[2] = 1
    if not isinstance(value, (tuple, list)):
        dims[0] = as_int(value, what, 1, x)
        return 0
    count: cython.Py_ssize_t = len(value)
    if not 1 <= count <= 3:
        raise ArgumentError(f"{what} takes one to three lengths, got {value}")
    dims[0] = as_int(value[0], what, 1, x)
    if count > 1:
        dims[1] = as_int(value[1], what, 1, y)
    if count > 2:
        dims[2] = as_int(value[2], what, 1, z)
    return 0
