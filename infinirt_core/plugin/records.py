"""The values that hooks return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

# The handle of other libraries' default stream, since zero means no stream.
LEGACY_STREAM = 1


class MemcpyKind(IntEnum):
    """The direction of a copy, numbered as in CUDA."""

    HOST_TO_HOST = 0
    HOST_TO_DEVICE = 1
    DEVICE_TO_HOST = 2
    DEVICE_TO_DEVICE = 3


@dataclass(frozen=True)
class DeviceInfo:
    """A device that `probe` found. `verified` says that the plugin has run on such hardware.

    `software` names the library and driver exactly: when it changes, an earlier `infinirt check` lapses.
    `assumptions` are the facts about the library that the plugin relies on and could not confirm.
    A device `shares_memory` if what it allocates lowers the free memory of the backend's other devices.

    Only a device that `is_accelerator` is chosen by default before the core's CPU. Left as None, it counts as
    one if the plugin has kernel hooks.
    """

    name: str
    verified: bool = False
    dlpack_type: int | None = None
    software: str = ""
    assumptions: tuple[str, ...] = ()
    shares_memory: bool = False
    is_accelerator: bool | None = None


@dataclass(frozen=True)
class Activation:
    """C functions `int get(T*)` and `int set(T)` for the calling thread's current device or context.

    The core makes `token` current around every hook, then restores what it found. With
    `stays`, a thread that had none (zero) keeps ours. With `on_failure`, a native call that takes a stream is
    first tried as the thread is, since the library goes by the stream or else refuses.

    `exchange_capture_mode` is `int exchange(int* mode)`, shaped like CUDA's. The core relaxes the thread's
    mode around its queries and allocations, which would otherwise spoil a capture in another library's
    thread.
    """

    get: int
    set: int
    token: int
    stays: bool = False
    on_failure: bool = False
    exchange_capture_mode: int = 0


@dataclass(frozen=True)
class NativeCalls:
    """Addresses of C functions that stand in for the hooks of the same names. Zero means none.

    Each returns an int status: 0, `not_ready` from a query, or a failure for `describe_error`.

        launch(kernel, gx, gy, gz, bx, by, bz, shared, stream, void** params, NULL)
        launch_ex(CUlaunchConfig*, kernel, void** params, NULL)
        copy[kind](dst, src, nbytes, stream), or (dst, src, nbytes, kind, stream) with copy_takes_kind
        fill(dst, byte, nbytes, stream)
        event_record(event, stream)
        event_query(event)
        event_wait(event, uint64 nanoseconds)
        stream_wait_event(stream, event, 0)
        stream_query(stream)
        graph_launch(executable, stream)
        host_call(stream, void (*function)(void*), argument)
        is_capturing(stream, int* status), which tells of other libraries' captures and has no hook
        capture_begin(stream, 2), where 2 is the relaxed mode
        capture_end(stream, graph*)
        graph_instantiate(executable*, graph, 0, 0, 0)
        graph_destroy(graph)
        graph_exec_destroy(executable)
        device_synchronize()
        mem_info(size_t* free, size_t* total)
        event_elapsed(float* milliseconds, start, end)

    With `never_blocks`, only `event_wait` can take long, so the others keep the GIL. With `free_waits`,
    `mem_free` returns only when all work on the device, other libraries' too, is done.

    Without `orders_replays`, the core makes the replays of one executable take turns. Without
    `queries_in_capture`, it asks about no event of a stream that is capturing, however old the record.
    `default_stream` is the handle of the stream that DLPack's `stream=None` means. With None, such an
    export waits for our work.
    """

    not_ready: int = 600
    activation: Activation | None = None
    never_blocks: bool = False
    launch: int = 0
    copy: tuple[int, int, int, int] | None = None
    copy_takes_kind: bool = False
    fill: int = 0
    event_record: int = 0
    event_query: int = 0
    event_wait: int = 0
    stream_wait_event: int = 0
    stream_query: int = 0
    graph_launch: int = 0
    host_call: int = 0
    is_capturing: int = 0
    capture_begin: int = 0
    capture_end: int = 0
    graph_instantiate: int = 0
    graph_destroy: int = 0
    graph_exec_destroy: int = 0
    free_waits: bool = False
    launch_ex: int = 0
    orders_replays: bool = True
    queries_in_capture: bool = True
    default_stream: int | None = 1
    device_synchronize: int = 0
    mem_info: int = 0
    event_elapsed: int = 0


@dataclass(frozen=True)
class LoadedModule:
    """A loaded module. `handle` is the plugin's own, and `image` is what `module_load` takes to reload it.

    `log` has the compiler's warnings. `headers` is a digest that changes with the user's included headers.
    """

    handle: object
    image: bytes
    log: str = ""
    headers: bytes = b""


@dataclass(frozen=True)
class ParamInfo:
    """A compiled kernel's parameter. `kinds` lists what it may be, the likeliest first.

    `name` and `type` are as in the source. `dtype` names the element type of the value or of its pointee, if
    it has one, and `lanes` counts a vector's elements. `alignment` is the pointee's.

    The other fields count only if the kernel `is_analysed`. `reads` and `writes` say what the code may do
    through a pointer. `stores` says that some instruction can write only through this pointer, and `escapes`
    that the pointer itself is stored.
    """

    size: int
    kinds: tuple[Literal["pointer", "integer", "float"], ...] = ("pointer", "integer", "float")
    name: str = ""
    type: str = ""
    dtype: str = ""
    lanes: int = 1
    alignment: int = 1
    reads: bool = True
    writes: bool = True
    stores: bool = False
    escapes: bool = False


@dataclass(frozen=True)
class KernelInfo:
    """A compiled kernel. `params` is None if the backend cannot tell.

    - `stateful`: the kernel may touch its module's global variables, or print.
    - `changes_state`: it may do more than read those variables.
    - `is_analysed`: it touches only those variables and what `params` say, unless `opaque` gives a reason.
    - `block`, `cluster`: the shapes that its code requires, if any.
    - `specializes`: it is launched through the handles that `kernel_specialize` returns.
    - `max_block`, `max_grid`: the longest block and grid along each axis. The defaults are CUDA's.
    - `registers`, `shared_bytes`, `local_bytes`: as in `KernelResources`.
    """

    handle: int
    params: tuple[ParamInfo, ...] | None = None
    max_threads: int = 1024
    max_shared: int = 48 * 1024
    stateful: bool = True
    changes_state: bool = True
    is_analysed: bool = False
    opaque: str = ""
    block: tuple[int, int, int] | None = None
    cluster: tuple[int, int, int] | None = None
    specializes: bool = False
    max_block: tuple[int, int, int] = (1024, 1024, 64)
    max_grid: tuple[int, int, int] = (0x7FFFFFFF, 65535, 65535)
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None


@dataclass(frozen=True)
class KernelVariant:
    """A rebuilt kernel. `early_params` are the parameters that it reads through before it waits.

    `rows` is how many rows of its table each layer of a merged variant runs.
    """

    handle: int
    max_threads: int
    early_params: frozenset[int] = frozenset()
    rows: int = 1


@dataclass(frozen=True)
class NodePatch:
    """How to change a kernel's arguments in an executable, for later launches only.

    The core writes the slots at the address `slots`, then calls the C function `int function(*arguments)`
    if there is one. `keep` is whatever owns that memory.

    For `graph_grids`, `grid` is the address of the node's three 32-bit lengths. In place of writing a zero
    there, the core calls `int enable(*arguments[:2], 0)`, and later undoes that with a 1.
    """

    slots: int
    function: int = 0
    arguments: tuple[int, int, int] = (0, 0, 0)
    keep: object = None
    grid: int = 0
    enable: int = 0


class CallRole(IntEnum):
    """What a call of the driver does: a launch of a kernel, other work, or an event's record or wait."""

    LAUNCH = 1
    WORK = 2
    RECORD = 3
    WAIT = 4


class TracedCall(NamedTuple):
    """A call of the driver. `stream` says which 8-byte word of its parameters is the stream.

    That is -1 for a call that no capture can hold. If it `is_indirect`, the words are those that the first
    parameter points to. A record or a wait has its stream and its event in the first two words.
    """

    name: str
    role: CallRole
    stream: int = -1
    is_indirect: bool = False


@dataclass(frozen=True)
class Tracing:
    """An active trace, in which the driver reports `calls` by number to a C function shaped like CUPTI's.

    `blocking_stream()` creates a stream that synchronises with the legacy stream in both directions.
    `is_collective(name)` says whether a kernel needs other ranks.
    """

    calls: Mapping[int, TracedCall]
    blocking_stream: Callable[[], int]
    is_collective: Callable[[str], bool]
