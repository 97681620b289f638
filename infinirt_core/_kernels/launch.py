"""A kernel with known parameters: checks and packs a launch's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.buffer import Py_buffer, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cython.cimports.infinirt_core._engine.abi import MAX_PARAMS, MAX_WIDE_BYTES, Launch, Slots, begin_launch
from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.float import FLT_MAX
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy, memset

from infinirt_core._engine.context import Context
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.lifetimes import Owner
from infinirt_core._engine.param import Param, outside_a_capture, params_in
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import ByteAccess, KernelWork
from infinirt_core._kernels.declarations import Access, Declared, Parameter, as_info, settle, tensor_types
from infinirt_core._kernels.values import PLAIN_NUMBERS, integer_range, pack_value
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    ClosedError,
    DeviceError,
    DeviceLostError,
    DeviceMismatchError,
    ResourceLimitError,
)
from infinirt_core.plugin.records import LEGACY_STREAM, KernelInfo

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._kernels.launch import Kind, Slot

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.checks import as_int, as_lengths, wrong_type
    from infinirt_core._engine.work import GRID_X, NO_PARAM, READ, WRITE, kernel_work, symbolic_access
    from infinirt_core._interop.foreign import device_array
    from infinirt_core._interop.plain import hold_plain_array
    from infinirt_core._memory.region import address_of

_Param = cython.declare(object, Param)
_PLAIN_NUMBERS = cython.declare(dict, PLAIN_NUMBERS)
# `_fit` packs a block's three lengths into one word.
_LONGEST_BLOCK = (1 << 20) - 1
_LOWEST_ADDRESS = cython.declare(cython.size_t, 1 << 20)


@cython.final
@cython.cclass
class Strided:
    """What `strided` returns."""

    def __init__(self, view: object) -> None:
        self.view = view

    def __repr__(self) -> str:
        return f"strided({self.view!r})"


def strided(view: object) -> Any:
    """Return `view` marked as one that need not be contiguous, for a kernel that is told its strides.

    The result is an argument for a launch, or a `Param`'s value, and keeps `view` alive. The kernel gets the
    address of the first element. A `Param` itself raises `ArgumentTypeError`.
    """
    if type(view) is _Param:
        raise ArgumentTypeError(f"pass {view} as it is, and give the graph `strided(view)` as its value")
    if type(view) is Strided:
        return view
    marked: Strided = Strided.__new__(Strided)  # Its constructor would be half the cost.
    marked.view = view
    return marked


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
        declared: tuple[Declared, ...],
    ) -> None:
        self._allocators = allocators
        self._context: Context = allocators[0].context
        self._driver: Driver = self._context.driver
        self._module = module
        self._loaded = loaded
        self._variants: dict[object, Any] = {}
        self._handles: dict[int, int] = {}
        self._fitted_shape = self._fitted_handle = 0
        self._fitting_structs: dict[int, object] = {}
        self.name = name
        _limit(len(declared), MAX_PARAMS, "parameters")
        self.params = declared
        info = self._look_up(self._context.can_load_code(0))
        self._parameters = parameters = settle(name, declared, info)
        self.params = tuple([each.declared for each in parameters])
        self._labels = tuple([each.label for each in parameters])
        _limit(len(parameters), MAX_PARAMS, "parameters")
        self._wide = bytes([place for place, each in enumerate(parameters) if each.start != place])
        wide_slots = sum([parameters[place].slot_count for place in self._wide])
        _limit(8 * wide_slots, MAX_WIDE_BYTES, "bytes of structs")
        if wide_slots:
            self._context.need("struct_arguments")
        self._slot_count = len(parameters) + wide_slots
        self._slots = cython.cast(cython.pointer[Slot], zeroed(len(parameters), cython.sizeof(Slot)))
        for index, parameter in enumerate(parameters):
            _classify(parameter, self._slots + cython.cast(cython.size_t, index))
        self._opaque = info.opaque or _integer_as_address(parameters, info)
        self._hides_addresses = bool(self._opaque) and any([each.may_hold_address for each in parameters])

    def __dealloc__(self) -> None:
        free(self._slots)

    def __repr__(self) -> str:
        params = ", ".join([each.describe() for each in self._parameters])
        return f"Kernel({self.name}({params}), max_threads={self.max_threads}, {self._driver.name})"

    def _look_up(self, may_load: bool) -> KernelInfo:
        declared = tuple([as_info(each) for each in self.params])
        try:
            info: KernelInfo = self._driver.call("kernel_lookup", self._loaded, self.name, may_load, declared)
        except DeviceLostError:
            raise
        except DeviceError as error:
            message = f"{self._module} has no kernel {self.name!r}: {error}"
            raise ArgumentError(message, code=error.code, text=error.text) from error
        variables = self._module if info.stateful else None
        mode = (WRITE if info.changes_state else READ) if info.stateful else 0
        self._module_access = symbolic_access(self._module, variables, mode, NO_PARAM)
        self.max_threads: int = info.max_threads
        self._max_shared: int = info.max_shared
        self._max_block = [min(length, _LONGEST_BLOCK) for length in info.max_block]
        self._max_grid = [min(length, 0xFFFFFFFF) for length in info.max_grid]
        self._block, self._cluster, self._specializes = info.block, info.cluster, info.specializes
        self._is_particular = info.specializes or info.block is not None
        self._handle: int = info.handle
        return info

    def _load(self) -> int:
        """Return its handle. If the code is not on the device yet, that waits until the device is idle."""
        if not self._handle:
            self._look_up(True)
        return self._handle

    def _enqueue(
        self,
        queue: Queue,
        grid: object,
        block: object,
        args: tuple[Any, ...],
        shared: object,
        cluster: object,
        cooperative: object,
    ) -> cython.int:
        """Check, pack and queue a launch. Return 1 if the grid is empty, so that nothing was queued."""
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        index: cython.Py_ssize_t
        if queue.driver is not self._driver:
            raise DeviceMismatchError(f"{self!r} cannot be launched on {queue.driver.name}")
        module = self._module.use()
        begin_launch(cython.address(launch), self._handle, slots)
        if cluster is not None:
            self._context.need("clusters")
            _read_dims(cluster, "cluster", launch.cluster, 16, 16, 16)
        if cooperative:
            self._context.need("cooperative_launch")
            launch.cooperative = True
        grid_params: tuple[Any, ...] = self._read_grid(grid, cython.address(launch))
        _read_dims(block, "block", launch.block, self._max_block[0], self._max_block[1], self._max_block[2])
        threads: cython.size_t = launch.block[0]
        threads = threads * launch.block[1] * launch.block[2]
        if threads > self.max_threads:
            raise ArgumentError(f"a block of {threads} threads is over {self.name}'s {self.max_threads}")
        launch.shared = as_int(shared, "shared", 0, self._max_shared)
        if len(args) != len(self.params):
            raise ArgumentTypeError(f"{self!r} takes {len(self.params)} arguments, got {len(args)}")
        if self._is_particular:
            self._fit(cython.address(launch))
        launch.count = self._slot_count
        if launch.count != len(args):
            launch.wide, launch.wide_count = self._wide, len(self._wide)
            for index in self._wide:
                slots[index] = self._slots[index].start
        is_unusual: cython.bint = self._hides_addresses or _is_empty(cython.address(launch))
        if is_unusual or grid_params or queue.is_diverted() or not self._handle:
            return self._submit(queue, cython.address(launch), args, grid_params)
        queue.begin_call(module)
        try:
            for index in range(len(args)):
                value = args[index]
                bits: cython.p_ulonglong = launch.slots + self._slots[index].start
                if self._slots[index].kind > Kind.ANYWHERE or value is None:
                    if self._pack(index, value, bits):
                        break
                    continue
                region: Region | None = _region_of(value)
                if region is None:
                    if type(value) is _Param or type(value) is int:
                        break
                    if self._pack_plain(index, value, queue, bits):
                        continue
                    value = self._foreign(index, value, queue)
                    args = (*args[:index], value, *args[index + 1 :])
                    region = cython.cast(Region, _region_of(value))
                needs_care: cython.int = self._pack_region(index, region, region is not value, bits)
                if needs_care and not _is_at_home(region, queue):
                    break
                queue.hold(region._allocation.resource)
            else:
                return self._driver.launch(cython.address(launch), queue.handle)
        finally:
            queue.end_call()
        return self._submit(queue, cython.address(launch), args, grid_params)

    def _read_grid(self, grid: Any, launch: cython.pointer[Launch]) -> tuple[Any, ...]:
        """Read the grid, and return each `Param`'s position and name. Those get the least valid length."""
        axis: cython.int
        launch.grid[1] = launch.grid[2] = 1
        if type(grid) is int and not launch.cluster[0] and self._cluster is None:
            launch.grid[0] = as_int(grid, "grid", 0, self._max_grid[0])
            return ()
        lengths = _up_to_three(grid, "grid")
        params: tuple[Any, ...] = ()
        for axis in range(3):
            length: Any = lengths[axis] if axis < len(lengths) else 1
            if type(length) is _Param:
                params += ((GRID_X - axis, length.name),)
                length = launch.cluster[axis] or (1 if self._cluster is None else self._cluster[axis])
            launch.grid[axis] = self._read_length(launch, axis, length)
        return params

    def _read_length(self, launch: cython.pointer[Launch], axis: cython.int, value: object) -> cython.uint:
        length: cython.uint = as_int(value, "grid", 0, self._max_grid[axis])
        cluster: cython.uint = launch.cluster[axis]
        if self._cluster is not None:
            if cluster and cluster != self._cluster[axis]:
                raise ArgumentError(f"{self.name} was compiled for clusters of {self._cluster}")
            cluster = self._cluster[axis]
        if cluster and length % cluster:
            raise ArgumentError(f"the grid's length {length} is no multiple of the cluster's {cluster}")
        return length

    def _grid_length(self, work: KernelWork, axis: cython.int, value: object) -> cython.uint:
        """A `Param`'s value, as a length of a recorded launch's grid."""
        return self._read_length(cython.address(work.launch), axis, value)

    def _fit(self, launch: cython.pointer[Launch]) -> cython.int:
        """Check the block against the code's, and give the launch the handle for its shape."""
        shape: cython.size_t = launch.cooperative
        shape = ((shape << 20 | launch.block[2]) << 20 | launch.block[1]) << 20 | launch.block[0]
        if shape != self._fitted_shape:
            block = launch.block[0], launch.block[1], launch.block[2]
            if self._block is not None and block != self._block:
                raise ArgumentError(f"{self.name} was compiled for blocks of {self._block}, not {block}")
            if self._specializes and shape not in self._handles:
                arguments = self._handle, block, launch.cooperative, False
                self._handles[shape] = self._driver.call("kernel_specialize", *arguments)
            self._fitted_handle, self._fitted_shape = self._handles.get(shape, 0), shape
        launch.kernel = self._fitted_handle or self._handle
        return 0

    def _pack(self, index: cython.Py_ssize_t, value: Any, bits: cython.p_ulonglong) -> cython.int:
        """Fill the slots of a value, a null pointer or a plain region. Return 1 for anything else."""
        slot: cython.pointer[Slot] = self._slots + index
        bits[0] = 0
        if slot.kind <= Kind.ANYWHERE:
            region: Region | None = _region_of(value)
            if region is None:
                return value is not None
            return self._pack_region(index, region, region is not value, bits)
        if slot.kind == Kind.INTEGER and type(value) is int:
            bits[0] = as_int(value, self._labels[index], slot.lowest, slot.highest)
        elif slot.kind == Kind.UNSIGNED64 and type(value) is int and value >= 0 and not value >> 64:
            bits[0] = value
        elif slot.kind == Kind.FLOAT32 and type(value) is float and _fits_float32(value):
            cython.cast(cython.p_float, bits)[0] = value
        elif slot.kind == Kind.FLOAT64 and type(value) is float:
            cython.cast(cython.p_double, bits)[0] = value
        elif type(value) is _Param:
            memset(bits, 0, 8 * cython.cast(cython.size_t, self._parameters[index].slot_count))
            return 1
        else:
            self._pack_other(index, value, bits)
        return 0

    def _pack_region(
        self, index: cython.Py_ssize_t, region: Region, may_be_strided: cython.bint, bits: cython.p_ulonglong
    ) -> cython.int:
        """Check a region and fill its slot. Return 1 if its memory needs care before or after the launch."""
        slot: cython.pointer[Slot] = self._slots + index
        region._admit(self._driver, slot.kind & Kind.WRITES)
        bits[0] = address_of(region)
        dtype: cython.p_void = cython.cast(cython.p_void, region._dtype)
        is_other_type: cython.bint = slot.pointee != cython.NULL and slot.pointee != dtype
        if is_other_type or bits[0] & slot.misalignment or not region.is_contiguous:
            self._check_region(index, region, may_be_strided)
        if region._allocation.needs_care:
            return slot.kind != Kind.READS or region._allocation.is_provisional
        return 0

    def _pack_plain(
        self, index: cython.Py_ssize_t, value: Any, queue: Queue, bits: cython.p_ulonglong
    ) -> cython.bint:
        """Take another library's array with no import, and say whether it could be."""
        slot: cython.pointer[Slot] = self._slots + index
        pointee = None if slot.pointee == cython.NULL else cython.cast(object, slot.pointee)
        array = cython.cast(Strided, value).view if type(value) is Strided else value
        bits[0] = hold_plain_array(self._context, queue, array, pointee, array is not value)
        return bits[0] != 0 and not bits[0] & slot.misalignment

    def _pack_other(self, index: cython.Py_ssize_t, value: Any, bits: cython.p_ulonglong) -> cython.int:
        """Pack a less common value, with short cuts for the types that `pack_value` has passed before."""
        kind: Kind = self._slots[index].kind
        view = cython.declare(Py_buffer)
        if type(value) is int and kind in (Kind.FLOAT32, Kind.FLOAT64) and value.bit_length() < 64:
            return self._pack(index, float(value), bits)
        if type(value) is bool and kind == Kind.INTEGER:
            bits[0] = value is True
            return 0
        if (plain := _PLAIN_NUMBERS.get(type(value))) is not None:
            return self._pack(index, plain(value), bits)
        known: Any = self._fitting_structs.get(index) if kind == Kind.OTHER_VALUE else None
        if known is not None and type(value) is known.type and value.dtype is known:
            PyObject_GetBuffer(value, cython.address(view), PyBUF_SIMPLE)
            _store_from(bits, view.buf, view.len)
            PyBuffer_Release(cython.address(view))
            return 0
        _store(bits, pack_value(value, self._parameters[index]))
        if type(value).__name__ == "void":
            self._fitting_structs[index] = value.dtype
        return 0

    def _check_region(
        self, index: cython.Py_ssize_t, region: Region, may_be_strided: cython.bint
    ) -> cython.int:
        slot: cython.pointer[Slot] = self._slots + index
        dtype, label = region._dtype, self._labels[index]
        if slot.pointee != cython.NULL and dtype is not None:
            pointee = cython.cast(object, slot.pointee)
            if dtype not in tensor_types(pointee):
                raise ArgumentTypeError(
                    f"{label} points to {pointee}, and the tensor holds {dtype}; make it as {pointee}, as in "
                    f'`dev.asarray(data, "{pointee}")`, or pass `tensor.view("{pointee}")` for the same bytes'
                )
        if not (region.is_contiguous or may_be_strided):
            raise ArgumentError(
                f"{label} is not contiguous, and a kernel gets only its address; copy it into a new tensor, "
                "or pass `rt.strided(view)` if the kernel is told its strides"
            )
        if address_of(region) & slot.misalignment and region.nbytes:
            raise ArgumentError(
                f"{label} must be aligned to {slot.misalignment + 1} bytes, and starts at "
                f"{address_of(region):#x}; copy it into a new tensor"
            )
        return 0

    def _describe(
        self, index: cython.Py_ssize_t, value: Any, queue: Queue, bits: cython.p_ulonglong
    ) -> ByteAccess | None:
        """Fill an argument's slots, and return its access if it has one. A raw address has no mode."""
        kind: cython.int = self._slots[index].kind
        mode: cython.int = 0 if kind == Kind.ANYWHERE else kind
        if self._pack(index, value, bits) and _region_of(value) is None:
            if type(value) is _Param:
                if queue.recorder is None:
                    raise outside_a_capture(value)
                return symbolic_access(None, value.name, mode, index) if kind < Kind.ANYWHERE else None
            if type(value) is int:
                _store(bits, pack_value(value, self._parameters[index]))
                return self._raw_access(index, value)
            value = self._foreign(index, value, queue)
            self._pack(index, value, bits)
        if kind > Kind.ANYWHERE or value is None:
            return None
        region: Region = cython.cast(Region, _region_of(value))
        if kind == Kind.ANYWHERE:
            region._allocation.escape()
        access: ByteAccess = region._access(mode, index)
        if self._slots[index].is_unused:
            access.below = access.above = 0
        return access

    def _reach(self, access: ByteAccess) -> ByteAccess:
        """All that the kernel may touch through an argument."""
        if access.is_whole or access.symbol is not None or access.param == NO_PARAM:
            return access
        allocation: Allocation = cython.cast(Allocation, access.owner)
        if not self._slots[access.param].reaches_allocation or access.below > access.offset:
            return access  # An imported view that reaches below its first element is all that was lent.
        reach: ByteAccess = symbolic_access(allocation, None, access.mode, NO_PARAM)
        reach.above, reach.is_reach = max(allocation.nbytes, access.offset + access.above), True
        return reach

    def _gather(
        self,
        index: cython.Py_ssize_t,
        value: Any,
        queue: Queue,
        launch: cython.pointer[Launch],
        accesses: list[Any],
    ) -> str:
        """Pack an argument, and add its accesses. Return why it makes the launch opaque, if it does."""
        bits: cython.p_ulonglong = launch.slots + self._slots[index].start
        access: ByteAccess | None = self._describe(index, value, queue, bits)
        word: cython.Py_ssize_t
        if access is not None:
            accesses.append(access)
            access.may_overrun = self._slots[index].reaches_allocation or not access.mode
            reach: ByteAccess = self._reach(access)
            if reach is not access:
                accesses.append(reach)
        if self._slots[index].kind > Kind.ANYWHERE:
            for word in range(self._parameters[index].slot_count if self._hides_addresses else 0):
                if bits[word] >= _LOWEST_ADDRESS and (access := self._keeping(bits[word])) is not None:
                    accesses.append(access)
        elif value is not None and not self._slots[index].is_unused and (access is None or not access.mode):
            return f"argument {index} is {'a raw address' if type(value) is int else 'declared Ptr'}"
        return ""

    def _submit(
        self,
        queue: Queue,
        launch: cython.pointer[Launch],
        args: tuple[Any, ...],
        grid_params: tuple[Any, ...],
    ) -> cython.int:
        """Queue a launch as a `Work`: it is captured or observed, or its arguments need more than packing."""
        index: cython.Py_ssize_t
        accesses: list[Any] = []
        opaque: str = "it is cooperative" if launch.cooperative else self._opaque
        has_params: cython.bint = False
        if grid_params and queue.recorder is None:
            raise outside_a_capture(Param(grid_params[0][1]))
        for index in range(len(args)):
            reason: str = self._gather(index, args[index], queue, launch, accesses)
            opaque, has_params = opaque or reason, has_params or type(args[index]) is _Param
        if _is_empty(launch):
            return 1
        accesses.append(self._module_access)
        work: KernelWork = kernel_work(self, self.name, launch, tuple(accesses))
        work.opaque = opaque
        work.params = grid_params + params_in(args) if has_params else grid_params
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
            if index > GRID_X:
                reason = self._gather(index, value, queue, cython.address(launch), accesses)
                opaque = opaque or reason
            elif type(value) is not _Param:
                launch.grid[GRID_X - index] = self._grid_length(recorded, GRID_X - index, value)
        work: KernelWork = kernel_work(self, self.name, cython.address(launch), tuple(accesses))
        work.opaque, work.file, work.line = opaque, recorded.file, recorded.line
        work.params = tuple([(place, value.name) for place, value in given.items() if type(value) is _Param])
        if not _is_empty(cython.address(launch)):
            queue.submit(work)

    def _foreign(self, index: cython.Py_ssize_t, value: Any, queue: Queue) -> Any:
        array = value.view if type(value) is Strided else value
        region = device_array(self._context, array, queue)
        if region is None:
            expected = "a Buffer, a TensorView or a device array (see `Device.asarray`)"
            wrong_type(array, self._labels[index], expected)
        return region if array is value else Strided(region)

    def _keeping(self, address: int) -> ByteAccess | None:
        """What keeps the memory at a raw address alive, if it is ours."""
        for allocator in self._allocators:
            if (allocation := allocator.allocation_at(address)) is not None:
                return symbolic_access(allocation, None, 0, NO_PARAM)
        return None

    def _raw_access(self, index: int, address: Any) -> ByteAccess | None:
        label = self._labels[index]
        if address > 0 and (access := self._keeping(address)) is not None:
            return access
        if address > 0 and any([allocator.holds(address) for allocator in self._allocators]):
            raise ClosedError(f"{label} is {address:#x}, in memory that was closed or dropped")
        if self._parameters[index].may_be_integer:
            return None
        raise ArgumentTypeError(
            f"{label} must be a Buffer or a TensorView; {address} is an int outside infinirt's "
            "memory on this device, which only a Ptr parameter takes"
        )


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise ResourceLimitError(f"a kernel takes at most {most} {what}, not {count}")


def _integer_as_address(parameters: tuple[Parameter, ...], kernel: KernelInfo) -> str:
    for place, each in enumerate(parameters if kernel.is_analysed else ()):
        if not isinstance(each.declared, Access) and (each.info.reads or each.info.writes):
            return f"it makes an address of argument {place}, which is no pointer"
    return ""


@cython.cfunc
def _classify(parameter: Parameter, slot: cython.pointer[Slot]) -> cython.int:
    declared = parameter.declared
    slot.start, slot.kind = parameter.start, Kind.OTHER_VALUE
    if isinstance(declared, Access):
        slot.kind, slot.misalignment = declared.value, parameter.info.alignment - 1
        slot.is_unused = parameter.is_unused
        slot.reaches_allocation = parameter.is_inferred and slot.kind != Kind.ANYWHERE and not slot.is_unused
        if (pointee := parameter.pointee) is not None:
            slot.pointee = cython.cast(cython.p_void, pointee)
    elif declared is DataType.FLOAT32:
        slot.kind = Kind.FLOAT32
    elif declared is DataType.FLOAT64:
        slot.kind = Kind.FLOAT64
    elif isinstance(declared, DataType) and ("int" in declared or declared is DataType.BOOL):
        lowest, highest = integer_range(parameter)
        if highest.bit_length() < 64:
            slot.kind, slot.lowest, slot.highest = Kind.INTEGER, lowest, highest
        else:
            slot.kind = Kind.UNSIGNED64
    return 0


@cython.cfunc
@cython.inline
def _region_of(value: Any) -> Region | None:
    if type(value) is Strided:
        value = cython.cast(Strided, value).view
    return cython.cast(Region, value) if isinstance(value, Region) else None


@cython.cfunc
def _is_at_home(region: Region, queue: Queue) -> cython.bint:
    """Whether a region was imported from this very stream, so that a write to it needs no ordering."""
    home: cython.size_t = region._allocation.home_stream
    is_default: cython.bint = queue.handle == 0 and region._allocation.context.is_cuda
    return home != 0 and home == (LEGACY_STREAM if is_default else queue.handle)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_empty(launch: cython.pointer[Launch]) -> cython.bint:
    return not (launch.grid[0] and launch.grid[1] and launch.grid[2])


@cython.cfunc
def _store(bits: cython.p_ulonglong, data: bytes) -> cython.int:
    _store_from(bits, cython.cast(cython.p_char, data), len(data))
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _store_from(
    bits: cython.p_ulonglong, data: cython.p_const_void, nbytes: cython.Py_ssize_t
) -> cython.void:
    bits[max(nbytes - 1, 0) // 8] = 0
    memcpy(bits, data, nbytes)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _fits_float32(value: cython.double) -> cython.bint:
    fits: cython.bint = -FLT_MAX <= value <= FLT_MAX
    return fits


@cython.cfunc
def _up_to_three(value: Any, what: str) -> Any:
    lengths = as_lengths(value)
    if not 1 <= len(lengths) <= 3:
        raise ArgumentError(f"{what} takes one to three lengths, got {value}")
    return lengths


@cython.cfunc
def _read_dims(
    value: Any, what: str, dims: cython.p_uint, x: cython.uint, y: cython.uint, z: cython.uint
) -> cython.int:
    """Read an int, or one to three of them, each from 1 up to its limit."""
    dims[1] = dims[2] = 1
    if type(value) is int:
        dims[0] = as_int(value, what, 1, x)
        return 0
    lengths = _up_to_three(value, what)
    count: cython.Py_ssize_t = len(lengths)
    dims[0] = as_int(lengths[0], what, 1, x)
    if count > 1:
        dims[1] = as_int(lengths[1], what, 1, y)
    if count > 2:
        dims[2] = as_int(lengths[2], what, 1, z)
    return 0
