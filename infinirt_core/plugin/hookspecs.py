"""The plugin interface. It only grows: new hooks and arguments raise the minor version.

`device` is what `open_device` returned. Streams, events, kernels, graphs and addresses are ints.
An implementation names only the arguments that it uses, and raises an `Error` on failure.
Hooks are called from any thread.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import pluggy

from infinirt_core.plugin.capabilities import Capability
from infinirt_core.plugin.errors import Error
from infinirt_core.plugin.ops import Dim3, GraphPass, KernelOp, Step, Wait
from infinirt_core.plugin.records import (
    DeviceInfo,
    KernelInfo,
    KernelVariant,
    LoadedModule,
    MemcpyKind,
    NativeCalls,
    NodePatch,
    ParamInfo,
    Tracing,
)

PROJECT = "infinirt"
INTERFACE_VERSION = (1, 4)

hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)(firstresult=True)


class RequiredHooks:
    """Every plugin has these, in Python or through `native_calls`."""

    @hookspec
    def probe(self) -> Sequence[DeviceInfo]:
        """List the devices, or raise `LibraryNotFoundError` or `DeviceNotFoundError` with the reason."""

    @hookspec
    def open_device(self, index: int) -> object:
        """Make a device ready, and return what the other hooks should get as `device`."""

    @hookspec
    def mem_alloc(self, device: object, nbytes: int) -> int:
        """Allocate at least one byte of device memory, or raise `OutOfMemoryError`.

        The address is a multiple of `ALIGNMENT`, which is 16. The core adds offsets to it.
        """

    @hookspec
    def mem_free(self, device: object, address: int) -> None:
        """Free device memory that no queued work uses."""

    @hookspec
    def host_alloc(self, device: object, nbytes: int) -> int:
        """Allocate host memory that a queued copy reads or writes only when it runs (pinned memory).

        It is aligned like device memory.
        """

    @hookspec
    def host_free(self, device: object, address: int) -> None:
        """Free pinned memory that no queued work uses."""

    @hookspec
    def mem_info(self, device: object) -> tuple[int, int]:
        """Return the free and total bytes."""

    @hookspec
    def copy(self, device: object, dst: int, src: int, nbytes: int, kind: MemcpyKind, stream: int) -> None:
        """Queue a copy between ranges that do not overlap. With ordinary host memory it may block."""

    @hookspec
    def stream_create(self, device: object, high_priority: bool) -> int:
        """Create a stream that is ordered with no other. The priority is a hint."""

    @hookspec
    def stream_destroy(self, device: object, stream: int) -> None:
        """Destroy an idle stream."""

    @hookspec
    def stream_query(self, device: object, stream: int) -> bool:
        """Say whether all queued work is done. Raise if some of it failed."""

    @hookspec
    def stream_wait_event(self, device: object, stream: int, event: int) -> None:
        """Hold later work on the stream until the event's latest record is reached."""

    @hookspec
    def event_create(self, device: object, timing: bool) -> int:
        """Create an event."""

    @hookspec
    def event_destroy(self, device: object, event: int) -> None:
        """Destroy an event that no queued work uses."""

    @hookspec
    def event_record(self, device: object, event: int, stream: int) -> None:
        """Mark the end of the work queued so far, in place of the event's earlier record."""

    @hookspec
    def event_query(self, device: object, event: int) -> bool:
        """Say whether the latest record is reached. Raise if work before it failed."""


class RuntimeHooks:
    """Optional abilities of a device."""

    @hookspec
    def capabilities(self, device: object) -> Mapping[str, Capability]:
        """Add limits to the capabilities that the hooks imply, or withdraw one that this library lacks.

        A name with a dot, such as `acme.tensor_cores`, adds a capability of the plugin's own, and
        `compile_<language>` adds a language.
        """

    @hookspec
    def native_calls(self, device: object) -> NativeCalls:
        """Return C functions for the most frequent hooks. The core prefers them to the Python hooks."""

    @hookspec
    def describe_error(self, device: object, status: int, call: str) -> Error:
        """Turn the status of a failed native call into an error."""

    @hookspec
    def device_synchronize(self, device: object) -> None:
        """Wait for all work on the device, other libraries' too."""

    @hookspec
    def fill(self, device: object, dst: int, byte: int, nbytes: int, stream: int) -> None:
        """Queue a fill of device memory."""

    @hookspec
    def event_wait(self, device: object, event: int, seconds: float) -> bool:
        """As `event_query`, but block for up to `seconds`. Without it the core polls."""

    @hookspec
    def event_elapsed(self, device: object, start: int, end: int) -> float:
        """Return the milliseconds between two completed timing events."""

    @hookspec
    def host_call(self, device: object, function: int, argument: int, stream: int) -> None:
        """Queue the C function `void function(void* argument)`. Later work waits for it."""


class SharingHooks:
    """Optional: other devices, processes and libraries."""

    @hookspec
    def copy_peer(self, device: object, dst: int, peer: int, src: int, nbytes: int, stream: int) -> None:
        """Queue a copy from the memory of this backend's device with the index `peer`."""

    @hookspec
    def shared_alloc(self, device: object, nbytes: int) -> tuple[int, bytes]:
        """Allocate device memory. Return its address, and a token by which other processes open it."""

    @hookspec
    def shared_open(self, device: object, token: bytes, nbytes: int) -> int:
        """Map another process's memory, which must then stay valid whatever that process does."""

    @hookspec
    def shared_close(self, device: object, address: int) -> None:
        """Undo `shared_alloc` or `shared_open`."""

    @hookspec
    def extension(self, device: object, name: str) -> object:
        """Return what the backend offers under a name, or None. `"inductor"` is a `CompilerExtension`."""

    @hookspec
    def can_reach(self, device: object, address: int) -> bool:
        """Say whether the device's kernels can use another library's address."""

    @hookspec
    def is_own_stream(self, device: object, stream: int) -> bool:
        """Say whether another library's stream is of this device."""

    @hookspec
    def capture_guard(self, device: object) -> AbstractContextManager[object]:
        """Return a block for a capture. It yields what owns other libraries' allocations, for the graph."""

    @hookspec
    def capture_loan(self, device: object, stream: int) -> Callable[[], bool]:
        """Return a function that says when the graph that another library is capturing on `stream` is gone.

        That includes the graph's executables and their launches. The functions for one capture must compare
        equal, and those for different captures unequal.
        """

    @hookspec
    def trace_calls(self, device: object, callback: int) -> AbstractContextManager[Tracing]:
        """Have the driver report its calls to a C function, so that extensions' streams can be checked.

        The block raises `UnsupportedError` if it cannot, as it must while another such block is open.
        """

    @hookspec
    def range_push(self, device: object, label: str) -> None:
        """Begin a named range for the vendor's profiler, on this thread."""

    @hookspec
    def range_pop(self, device: object) -> None:
        """End this thread's latest range."""


class KernelHooks:
    """Optional: modules and kernels."""

    @hookspec
    def module_compile(
        self,
        device: object,
        source: str,
        filename: str,
        may_load: bool,
        options: Sequence[str],
        language: str,
    ) -> LoadedModule:
        """Compile and load source code. Messages in a `CompileError` refer to `filename`.

        `may_load` is false while a host function is pending. A driver that loads code only on an idle device
        must then put that off, since the function may be waiting for the calling thread.

        `language` is `"cuda"`, or one that the plugin has claimed as `compile_<language>`. `options` are
        flags, `-I` and `-D` among them. With CUDA C, only a plugin that claims `compile_options` gets any.
        """

    @hookspec
    def module_load(self, device: object, image: bytes, may_load: bool) -> LoadedModule:
        """Load a compiled image. `may_load` is as for `module_compile`."""

    @hookspec
    def module_unload(self, device: object, module: object) -> None:
        """Unload a module and its variants. No queued work uses them."""

    @hookspec
    def kernel_lookup(
        self, device: object, module: object, name: str, may_load: bool, declared: Sequence[ParamInfo]
    ) -> KernelInfo:
        """Find a kernel, or raise `ArgumentError` or the library's `DeviceError`.

        Without `may_load` its handle may be zero. The core then asks again before the kernel first runs.

        `declared` has the size and kind of each argument that `launch` and `graph_build` will get with the
        handle. It is empty if the user declared none: they are then the `params` that this returns.
        """

    @hookspec
    def module_variable(self, device: object, module: object, name: str) -> tuple[int, int]:
        """Return the address and the size of a module's variable, or raise `ArgumentError`."""

    @hookspec
    def ptx_architecture(self, device: object) -> int:
        """Give the architecture, such as 90, that Triton should compile for. `module_load` gets its PTX."""

    @hookspec
    def kernel_specialize(
        self, device: object, kernel: int, block: Dim3, cooperative: bool, checked: bool
    ) -> int:
        """Return the handle that launches a kernel with these settings. It lives as long as the module.

        A `checked` kernel takes one more slot: the address of pinned memory with a count, and that many rows
        of four slots. Each row allows one range of memory: its start, its end, whether it may be written, and
        its parameter. A count of -1 allows all memory. An access outside them fails with `CheckError`.
        """

    @hookspec
    def launch_ex(self, device: object, op: KernelOp, params: int, stream: int) -> None:
        """As `launch`, for a launch that has a cluster or is cooperative."""

    @hookspec
    def launch(
        self, device: object, kernel: int, grid: Dim3, block: Dim3, shared: int, params: int, stream: int
    ) -> None:
        """Queue a kernel. `params` is the address of CUDA's `void**`, valid during the call.

        `kernel_lookup` was told the size and kind of what each of those points to.
        """

    @hookspec
    def preload(self, device: object) -> None:
        """Load the plugin's own kernels before the first host function, since loading would wait for that."""

    @hookspec
    def strided_kernel(self, device: object) -> int:
        """Return a kernel that copies or fills strided elements, on any one-dimensional grid.

        Its slots: dst, src (0 to fill), the fill byte, item size, element count, rank, then the shape,
        dst's byte strides and src's, `MAX_RANK` slots each.
        """

    @hookspec
    def element_fill_kernel(self, device: object) -> int:
        """Return a kernel that fills as `strided_kernel`'s does, with a number in place of a byte.

        Its third slot holds that element's bytes, repeated to fill the slot. Without it the core uploads the
        element and copies it.
        """

    @hookspec
    def gather_kernel(self, device: object) -> int:
        """Return a kernel that does a few copies: block (x, y), of 256 threads, copies chunk x of row y.

        Its slots: the bytes in a chunk, then dst, src and size for each of `GATHER_ROWS` rows.
        """


class GraphHooks:
    """Optional: graphs, made by native capture, from steps, or both."""

    @hookspec
    def capture_begin(self, device: object, stream: int) -> None:
        """Begin a native capture, in relaxed mode: the core enforces the stricter ones."""

    @hookspec
    def capture_tail(self, device: object, stream: int) -> int:
        """Return the native node that the last call on a capturing stream made."""

    @hookspec
    def capture_tails(self, device: object, stream: int) -> Sequence[int]:
        """Return all the native nodes that the next call on a capturing stream would follow."""

    @hookspec
    def capture_end(self, device: object, stream: int) -> int:
        """Return the captured graph. The capture must be over even if this raises."""

    @hookspec
    def graph_build(self, device: object, steps: Sequence[Step], origin: int) -> int:
        """Make a graph of steps. Their `ForeignOp`s are nodes of the graph `origin`, which stays as it is.

        Raise `UnsupportedError` to decline these steps. The core then replays them in another way.
        """

    @hookspec
    def graph_read(self, device: object, graph: int) -> Mapping[int, Step]:
        """Describe each native node, in dependency order, or raise `UnsupportedError`."""

    @hookspec
    def node_arguments(self, device: object, node: int) -> bytes | None:
        """Return a native kernel node's arguments, each padded to whole slots, or None if unknown."""

    @hookspec
    def graph_import(self, device: object, foreign: object) -> int:
        """Return a copy of another library's graph. Raise `UnsupportedError` if it would replay wrongly.

        `foreign` is that library's object, or a `NativeGraph`.
        """

    @hookspec
    def graph_mute(self, device: object, graph: int, executable: int) -> None:
        """Make an executable of another library's graph do nothing, or raise `UnsupportedError`."""

    @hookspec
    def graph_instantiate(self, device: object, graph: int) -> int:
        """Make an executable, which outlives its graph, or raise `ResourceLimitError` if too many exist."""

    @hookspec
    def graph_patches(self, device: object, graph: int, executable: int) -> Sequence[NodePatch]:
        """Return a patch for each patchable step of a built graph, in order. The core keeps the graph."""

    @hookspec
    def graph_launch(self, device: object, executable: int, stream: int) -> None:
        """Queue a replay. Replays of one executable run one after another, even on two streams.

        Where the library does not promise that, turn `NativeCalls.orders_replays` off.
        """

    @hookspec
    def graph_destroy(self, device: object, graph: int) -> None:
        """Destroy a graph."""

    @hookspec
    def graph_exec_destroy(self, device: object, executable: int) -> None:
        """Destroy an executable that is not queued."""


class OptimizerHooks:
    """Optional: what the passes need from a backend."""

    @hookspec
    def batch_kernel(self, device: object) -> int:
        """Return a kernel whose block i, of 256 threads, does row i of a table in device memory.

        Its one parameter is the table. A row is four slots: dst, src (0 to fill), size, fill byte.
        """

    @hookspec
    def kernel_variant(
        self, device: object, kernel: int, merged: bool, wait: Wait, rows: int, signals: bool
    ) -> KernelVariant:
        """Rebuild a kernel with the same results, or raise `UnsupportedError` with the reason.

        A `merged` variant takes one table of argument slots, and runs row `blockIdx.z` of it. Where it can,
        layer z runs `rows` rows in turn, from row z * `rows`. A variant that waits must not end before the
        kernel that it follows. With `signals` it lets the next kernel start early; otherwise that starts when
        its last block ends.
        """

    @hookspec
    def graph_passes(self, device: object) -> Sequence[GraphPass]:
        """Give passes to run after the core's have fused and merged steps."""


HOOK_GROUPS = (RequiredHooks, RuntimeHooks, SharingHooks, KernelHooks, GraphHooks, OptimizerHooks)
