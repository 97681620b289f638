"""A kernel with declared parameters: checks and packs a launch's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import MAX_PARAMS, Launch, Slots
from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.float import FLT_MAX
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy

from infinirt_core._engine.context import Context
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.lifetimes import Owner
from infinirt_core._engine.param import Param, outside_a_capture, params_in
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import ByteAccess, KernelWork
from infinirt_core._kernels.declarations import Access, check_declaration, integer_range, pack_scalar
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    ClosedError,
    DeviceError,
    DeviceLostError,
    DeviceMismatchError,
)

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._kernels.launch import Kind, Slot

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.checks import as_int, wrong_type
    from infinirt_core._engine.work import NO_PARAM, WRITE, kernel_work, symbolic_access
    from infinirt_core._memory.region import address_of

PARAM_LIMIT = MAX_PARAMS
_Param = cython.declare(object, Param)


@cython.no_gc
@cython.cclass
class Launcher:
    """The base of the public `Kernel`, which is why its own names start with `_`."""

    def __init__(
        self,
        allocators: tuple[Allocator, Allocator],
        module: Owner,
        loaded: object,
        name: str,
        params: tuple[Access | DataType, ...],
    ) -> None:
        self._allocators = allocators
        self._context: Context = allocators[0].context
        self._driver: Driver = self._context.driver
        self._module = module
        self._loaded = loaded
        self._variants: dict[object, Any] = {}
        self.name = name
        self.params = params
        self._labels = tuple([f"argument {place} ({kind}) of {name}" for place, kind in enumerate(params)])
        self._slots = cython.cast(cython.pointer[Slot], zeroed(len(params), cython.sizeof(Slot)))
        for index, param in enumerate(params):
            _classify(param, self._slots + cython.cast(cython.size_t, index))
        self._look_up(self._context.can_load_code(0))

    def __dealloc__(self) -> None:
        free(self._slots)

    def __repr__(self) -> str:
        return f"Kernel({self.name}({', '.join(map(str, self.params))}), {self._driver.name})"

    def _look_up(self, may_load: bool) -> None:
        try:
            info = self._driver.call("kernel_lookup", self._loaded, self.name, may_load)
        except DeviceLostError:
            raise
        except DeviceError as error:
            message = f"{self._module} has no kernel {self.name!r}: {error}"
            raise ArgumentError(message, code=error.code, text=error.text) from error
        if info.params is not None:
            check_declaration(self.name, self.params, info.params)
        variables = self._module if info.stateful else None
        self._module_access = symbolic_access(
            self._module, variables, WRITE if info.stateful else 0, NO_PARAM
        )
        self._max_threads: int = info.max_threads
        self._max_shared: int = info.max_shared
        self._handle: int = info.handle

    def _load(self) -> int:
        """Return its handle. If the code is not on the device yet, that waits until the device is idle."""
        if not self._handle:
            self._look_up(True)
        return self._handle

    def _enqueue(
        self, queue: Queue, grid: object, block: object, args: tuple[Any, ...], shared: object
    ) -> cython.int:
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        index: cython.uint
        if queue.driver is not self._driver:
            raise DeviceMismatchError(f"{self!r} cannot be launched on {queue.driver.name}")
        module = self._module.use()
        _read_dims(grid, "grid", launch.grid, 0x7FFFFFFF, 65535, 65535)
        _read_dims(block, "block", launch.block, 1024, 1024, 64)
        threads: cython.uint = launch.block[0] * launch.block[1] * launch.block[2]
        if threads > self._max_threads:
            raise ArgumentError(f"a block of {threads} threads is over {self.name}'s {self._max_threads}")
        launch.shared = as_int(shared, "shared", 0, self._max_shared)
        if len(args) != len(self.params):
            raise ArgumentTypeError(f"{self!r} takes {len(self.params)} arguments, got {len(args)}")
        launch.kernel, launch.count = self._handle, len(args)
        launch.slots = slots
        if queue.is_diverted() or not self._handle:
            return self._submit(queue, cython.address(launch), args)
        queue.begin_call(module)
        try:
            for index in range(launch.count):
                value = args[index]
                if self._pack(index, value, launch.slots + index):
                    break
                if self._slots[index].kind <= Kind.ANYWHERE:
                    queue.hold(cython.cast(Region, value)._allocation.resource)
            else:
                return self._driver.launch(cython.address(launch), queue.handle)
        finally:
            queue.end_call()
        return self._submit(queue, cython.address(launch), args)

    def _pack(self, index: cython.Py_ssize_t, value: Any, bits: cython.p_ulonglong) -> cython.int:
        """Fill the slot of a scalar or of a plain region. Return 1 for anything else."""
        slot: cython.pointer[Slot] = self._slots + index
        bits[0] = 0
        if slot.kind <= Kind.ANYWHERE:
            if not isinstance(value, Region):
                return 1
            region: Region = cython.cast(Region, value)
            region._admit(self._driver, slot.kind & Kind.WRITES)
            bits[0] = address_of(region)
            if region._allocation.needs_care:
                return slot.kind != Kind.READS or region._allocation.is_provisional
        elif slot.kind == Kind.INTEGER and type(value) is int:
            bits[0] = as_int(value, self._labels[index], slot.lowest, slot.highest)
        elif slot.kind == Kind.FLOAT32 and type(value) is float and _fits_float32(value):
            cython.cast(cython.p_float, bits)[0] = value
        elif slot.kind == Kind.FLOAT64 and type(value) is float:
            cython.cast(cython.p_double, bits)[0] = value
        elif type(value) is _Param:
            return 1
        else:
            bits[0] = pack_scalar(value, self.params[index], self._labels[index])
        return 0

    def _describe(
        self, index: cython.Py_ssize_t, value: Any, queue: Queue, bits: cython.p_ulonglong
    ) -> ByteAccess | None:
        """Fill an argument's slot, and return its access if it has one. A raw address has no mode."""
        kind: cython.int = self._slots[index].kind
        mode: cython.int = 0 if kind == Kind.ANYWHERE else kind
        if self._pack(index, value, bits) and not isinstance(value, Region):
            if type(value) is _Param:
                if queue.recorder is None:
                    raise outside_a_capture(value)
                return symbolic_access(None, value.name, mode, index) if kind < Kind.ANYWHERE else None
            if value is None or type(value) is int:
                bits[0] = pack_scalar(value or 0, DataType.UINT64, self._labels[index])
                return self._raw_access(index, value)
            value = self._foreign(index, value, queue)
            self._pack(index, value, bits)
        if kind > Kind.ANYWHERE:
            return None
        region: Region = cython.cast(Region, value)
        if kind == Kind.ANYWHERE:
            region._allocation.escape()
        return region._access(mode, index)

    def _submit(self, queue: Queue, launch: cython.pointer[Launch], args: tuple[Any, ...]) -> cython.int:
        """For a launch that is captured or observed, or whose arguments need more than packing."""
        index: cython.Py_ssize_t
        accesses, opaque = [], ""
        has_params: cython.bint = False
        for index in range(len(args)):
            value = args[index]
            access: ByteAccess | None = self._describe(index, value, queue, launch.slots + index)
            has_params = has_params or type(value) is _Param
            if access is not None:
                accesses.append(access)
            kind: cython.int = self._slots[index].kind
            if (
                kind <= Kind.ANYWHERE
                and value is not None
                and (access is None or not access.mode)
                and not opaque
            ):
                opaque = f"argument {index} is {'a raw address' if type(value) is int else 'declared Ptr'}"
        accesses.append(self._module_access)
        work: KernelWork = kernel_work(self, self.name, launch, tuple(accesses))
        work.opaque = opaque
        if has_params:
            work.params = params_in(args)
        return queue.submit(work)

    def _submit_with(self, queue: Queue, recorded: KernelWork, values: Mapping[str, Any]) -> None:
        """Queue a recorded launch, with values or other `Param`s in place of its own."""
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        index: cython.Py_ssize_t
        launch = recorded.launch
        launch.slots = slots
        memcpy(slots, cython.cast(cython.p_char, recorded.arguments), len(recorded.arguments))
        given = {place: values[name] for place, name in recorded.params}
        accesses, opaque = [each for each in recorded.accesses if each.param not in given], recorded.opaque
        for index, value in given.items():
            if (access := self._describe(index, value, queue, launch.slots + index)) is not None:
                accesses.append(access)
                opaque = opaque or ("" if access.mode else f"argument {index} is a raw address")
        work: KernelWork = kernel_work(self, self.name, cython.address(launch), tuple(accesses))
        work.opaque, work.file, work.line = opaque, recorded.file, recorded.line
        work.params = tuple([(place, value.name) for place, value in given.items() if type(value) is _Param])
        queue.submit(work)

    def _foreign(self, index: int, value: object, queue: Queue) -> Any:
        from infinirt_core._interop.operands import device_array

        region = device_array(self._context, value, queue)
        if region is None:
            expected = "a Buffer, a TensorView or a device array (see `Device.asarray`)"
            wrong_type(value, self._labels[index], expected)
        return region

    def _raw_access(self, index: int, address: Any) -> ByteAccess | None:
        """What keeps the memory at a raw address alive, if it is ours."""
        label = self._labels[index]
        for allocator in self._allocators if address else ():
            if (allocation := allocator.allocation_at(address)) is not None:
                return symbolic_access(allocation, None, 0, NO_PARAM)
        if address and any([allocator.holds(address) for allocator in self._allocators]):
            raise ClosedError(f"{label} is {address:#x}, in memory that was closed or dropped")
        if self._slots[index].kind == Kind.ANYWHERE:
            return None
        if address is None:
            wrong_type(address, label, "a Buffer or a TensorView")
        raise ArgumentTypeError(
            f"{label} must be a Buffer or a TensorView; {address} is an int outside infinirt's "
            "memory on this device, which only a Ptr parameter takes"
        )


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
