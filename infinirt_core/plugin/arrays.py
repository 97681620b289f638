"""The records and protocols that an array library's plugin and the core exchange."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

# The bits of a mode, which says how memory is used.
READ, WRITE = 1, 2

COLLECTIVE = "it has a collective, which all ranks must capture together; call `prepare` and `freeze` on each"
# In a reason, it says that the next try will leave that operation out of the graph.
REFUSED = "refuses capture"
KEEP_ON_DEVICE = "compute with it on the device, or move that step out of the function"

Memory: TypeAlias = tuple[int, int]
"""An address and a size in bytes."""


class ArrayInfo(NamedTuple):
    """A strided array. `strides` count elements, and `dtype` is NumPy's name for the element type, if any.

    `kind` identifies everything else that a function could observe of the array, such as its device.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    dtype: str
    kind: Hashable


@dataclass(frozen=True)
class Following:
    """The rules by which guards treat a library's objects.

    - `values`: immutable types, which guards compare with `==`.
    - `weights`: array types that are used in place, even as arguments, and never copied to a static input.
    - `layout`: array attributes that depend only on the array's memory and its `guarded` attributes.
    - `guarded`: array attributes that guards read. Inside the block that `unhooked()` returns, reading one
      runs no Python code.
    - `setters`: the native methods that set a guarded attribute, each with that attribute's name.
    - `owners`: types whose instances hold arrays that must not be weakly referenced.
    - `getters`: the native functions that read or write a setting, each with the function that reads it.
    - `impure`: the native functions that read or change any other state beyond their arguments.
    - `unwatched`: the module and name of each internal Python function whose caches change no result.
    - `reported`: array attributes whose uses go to `Run.watch_attributes`.
    - `stateful`: types whose instances are never copied as arguments.
    """

    values: tuple[type, ...] = ()
    weights: tuple[type, ...] = ()
    layout: Collection[str] = ()
    guarded: Collection[str] = ()
    setters: Mapping[object, str] = field(default_factory=dict)
    owners: tuple[type, ...] = ()
    getters: Mapping[object, Callable[[], object]] = field(default_factory=dict)
    impure: Collection[object] = ()
    unhooked: Callable[[], AbstractContextManager[object]] = nullcontext
    unwatched: Collection[tuple[str, str]] = ()
    reported: Collection[str] = ()
    stateful: tuple[type, ...] = ()


class Backend(Protocol):
    """The core's side of an open device. `device` is the public `Device`."""

    device: Any
    dlpack_type: int | None
    index: int
    has_host_access: bool

    def has_hook(self, name: str) -> bool:
        """Say whether the device's plugin has a hook."""

    def call(self, hook: str, *arguments: object) -> Any:
        """Call a hook of the device's plugin."""

    def begin_capture(self, stream: int) -> None:
        """Begin the backend's own capture on a stream."""

    def discard_capture(self, stream: int) -> None:
        """End the backend's capture on a stream, and drop its graph."""

    def wait_until_idle(self) -> None:
        """Wait for the work on all the core's streams, without raising its errors."""

    def keep_until_idle(self, value: object) -> object:
        """Return a holder that keeps `value` alive until it is dropped and the device is idle."""

    def collect(self) -> None:
        """Release the values of dropped holders, if the device is idle."""

    def release_graphs(self) -> bool:
        """Drop the graphs of every function that is not frozen, and say whether there were any."""


class CaptureSite(Protocol):
    """A capture that the core has begun. `stream` is the handle of its first stream.

    `pool` is the `GraphPool` whose graphs may share their temporaries with this one, or None.
    """

    backend: Backend
    stream: int
    pool: object
    is_graphed: bool
    is_relaxed: bool

    def refuse(self, reason: str) -> NoReturn:
        """Raise, to stop the library from doing something that a replay would not repeat."""


@dataclass(slots=True)
class OperationSpan:
    """The native nodes of one operation: those after `before`, up to `last`, as `capture_tail` gives them.

    - `source`: the file and line of the call.
    - `ranges`: the address, size, mode and dtype of each range of memory that the operation touches.
    - `opaque`: the reason why those ranges are not known, or "".
    - `early_reads`: for one kernel that waits by itself for its predecessor, the memory that it reads first.
    """

    before: int
    last: int
    label: str
    source: tuple[str, int]
    ranges: list[tuple[int, int, int, object]]
    opaque: str
    may_use_workspace: bool
    early_reads: Sequence[Memory] | None = None


class CompilerExtension(Protocol):
    """A backend's kernels for `torch.compile(backend="infinirt")`.

    `operations` are the PyTorch operations that launch those kernels. Each uses the current stream, and
    touches only its own tensors.
    """

    operations: Collection[Any]

    def compiling(self, module: Any, options: Mapping[str, Any]) -> AbstractContextManager[Mapping[str, Any]]:
        """Return the block in which Inductor compiles the graph `module`, which this may rewrite.

        The block yields the options to add to `options`.
        """

    def early_reads(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """List the tensors that one of `operations` reads before it waits, or None if it might not wait."""

    def waits_at_entry(self, ptx: str) -> bool:
        """Say whether one of Inductor's kernels waits before it touches memory, on every path."""


@dataclass
class LibraryWork:
    """A library's work in a finished capture.

    - `spans`: the library's operations.
    - `workspaces`: scratch memory. A kernel touches one if it is given an address in it.
    - `is_own_kernel(name)`: true for a kernel that never touches a workspace.
    - `is_elementwise(name)`: true for a kernel that touches only the ranges that it is given.
    - `blocks`: the size of each block of memory that the graph holds, by its address.
    - `kept`: an object that must outlive the graph's work.
    - `before_replay`: a function to call with the stream's handle before each replay.
    - `draws`: the graph draws random numbers. No two such graphs replay at the same time.
    - `shared`: objects that the graph needs to itself. No two graphs that share one replay at the same time.
    - `breaks`: the number of eager segments that the library has added.
    - `is_whole`: set by the core if those segments and the spans account for every node.
    """

    spans: Sequence[OperationSpan] = ()
    workspaces: Sequence[Memory] = ()
    is_own_kernel: Callable[[str], bool] = lambda name: False
    is_elementwise: Callable[[str], bool] = lambda name: False
    blocks: dict[int, int] = field(default_factory=dict)
    kept: object = None
    before_replay: Callable[[int], None] | None = None
    draws: bool = False
    shared: Collection[object] = ()
    breaks: int = 0
    is_whole: bool = False


class Watcher(Protocol):
    """A library's part in one capture. It refuses the library's work that a replay would not repeat."""

    def begin(self, site: CaptureSite) -> None:
        """Begin to watch the capturing thread."""

    def begin_native(self) -> int:
        """Prepare to queue work. Return the stream if the library has begun the backend's capture, or 0."""

    def end_native(self, has_succeeded: bool) -> LibraryWork | None:
        """Describe the library's work in the backend's capture, which has just ended."""

    def end(self) -> None:
        """Stop watching. This may be called twice, or from another thread."""


class StreamTracer(Protocol):
    """Checks that extensions queue their work on the call's stream during a warm-up."""

    def stand_in_for(self, stream: int) -> int:
        """Return the stream to make current in place of the caller's `stream`. Call this before the run."""

    def order(self) -> None:
        """Make those two streams wait for each other. Call this before and after each operation."""


class Observer(Protocol):
    """Watches a run's Python code, and builds its guards. It sees nothing of a function's first call."""

    def reference(self, value: object) -> Callable[[], Any] | None:
        """Guard on an object's identity. Return a weak reference, or None if the call has not reached it."""

    def guard(self, value: object, name: str) -> None:
        """Guard on an attribute of an object that the call has reached, and on the containers in it."""

    def keys_read(self, table: dict[Any, Any]) -> Collection[object]:
        """List the keys that the call has read or written, of a dict that existed before the call."""


Condition: TypeAlias = Callable[[Sequence[Any]], str]
"""Given a call's arrays, it says what differs in state that only the library follows, or gives ""."""


@dataclass
class Run:
    """One warm-up or capture of a graphed function. `call()` runs the function.

    - `inputs`: the arrays among the arguments.
    - `arguments`: the arrays that the function gets, which in a capture are other views of the inputs.
    - `state`: the other arrays that the call has reached. The list grows while the call runs.
    - `path_of(value)`: says how the call reached an object.
    - `refer_to(array)`: returns the equivalent of a weak reference to an array of the state.
    - `arrays_in(result)`: lists the arrays in the function's result.
    - `capture(stream, watchers)`: returns the `with` block to capture the call in, which yields the `Graph`.
    - `is_ahead`: the run comes before any real call, as in `prepare`. Only then may collectives be captured,
      since every rank captures together.
    - `is_padded`: the graph is a bucket's, and also serves shorter calls.
    - `room`: if not zero, the pool's graphs were dropped, and the capture starts a new pool of this many
      bytes.
    - `watch_natives(callback)`: reports each extension function that Python calls, with its arguments. For an
      array's subscript it reports None, with the parts that are not arrays. A bare `object` stands for
      unknown arguments. The callback may raise `Uncapturable`.
    - `watch_attributes(callback)`: reports an array, the name of a `reported` attribute that is about to be
      used, and whether that is a write. The callback returns true if the library handles that use.
    - `graph_part(function, reuse_outputs)`: makes a `Graphed` that shares this function's pool and `stats`.
    - `earlier_answers`: in a second warm-up, the first one's `answers`. A capture follows only if they recur.
    - `has_other_callers`: in a capture, another thread has recently called the function.
    """

    call: Callable[[], Any]
    inputs: Sequence[Any]
    state: Sequence[Any]
    path_of: Callable[[object], str]
    refer_to: Callable[[Any], Callable[[], Any]]
    pool: object
    capture: Callable[[Any, Sequence[Watcher]], AbstractContextManager[Any]]
    is_ahead: bool = False
    room: int = 0
    tracer: StreamTracer | None = None
    is_padded: bool = False
    watch_natives: Callable[[Callable[[Any, list[Any]], None]], None] = lambda callback: None
    arguments: Sequence[Any] = ()
    arrays_in: Callable[[object], list[Any]] = lambda result: []
    watch_attributes: Callable[[Callable[[Any, str, bool], bool]], None] = lambda callback: None
    observer: Observer = None  # type: ignore[assignment]
    graph_part: Any = None
    earlier_answers: Sequence[Answer] = ()
    has_other_callers: bool = False


@dataclass
class EagerCall:
    """A call of a `function` that is marked with `rt.eager`.

    - `call(arrays)`: makes the call, with `arrays` or with others in their place. It returns a list of the
      result's arrays, and a value that stands for the rest of the result.
    - `state`: for each array that is state or lies in an argument, a function that returns it at a replay.
    - `obstacle`: the reason why a replay could not make this call, or "".
    """

    function: object
    label: str
    arrays: list[Any]
    state: list[Callable[[], Any] | None]
    call: Callable[[Sequence[Any]], Any]
    obstacle: str


class Deferred:
    """A placeholder for a Python value in a capture. `Captured.finish_results` fills it in at each replay."""


class Answer(NamedTuple):
    """The `value` that a call read at a graph break.

    `what` names the break, and `text` shows the value. `is_truth` says that the value is a yes or a no.
    """

    what: str
    value: object
    text: str
    is_truth: bool

    def compared_with(self, earlier: Answer) -> str:
        """Explain that the call is not replayed, because this value differs from the `earlier` one."""
        return f"{self.what}, and gave {self.text}, and {earlier.text} before; {KEEP_ON_DEVICE}"


class Divergence(NamedTuple):
    """A replay that stopped at a graph break. `reason` says why, and `cause` is that text without the values.

    If `finish` is None, the replay left no effects. Otherwise its writes stand, and `finish(call)` runs the
    call eagerly, skipping the work that is already done.
    """

    cause: str
    reason: str
    finish: Callable[[Callable[[], Any]], Any] | None


@dataclass
class WarmUp:
    """What the library learned from running a call eagerly.

    - `obstacle`: the reason why the call cannot be captured, or "".
    - `written`: the address of each block of memory that the call wrote.
    - `draws`: the call drew random numbers.
    - `can_be_undone`: the library saw all of the call's work.
    - `notes`: anything that the library wants to have again at the capture.
    - `nbytes`: the approximate size of the call's temporaries and results.
    - `answers`: the values read at graph breaks, which the capture expects again.
    - `condition`: a `Condition` that a call must meet to be captured.
    - `has_set_up`: the call created state for later calls, so another warm-up comes before the capture.
    - `keeps_inputs`: the graph's static inputs are still needed after its replay.
    """

    obstacle: str = ""
    written: Collection[int] = ()
    draws: bool = False
    has_half_precision: bool = False
    can_be_undone: bool = False
    notes: Any = None
    nbytes: int = 0
    answers: Sequence[Answer] = ()
    condition: Condition | None = None
    has_set_up: bool = False
    keeps_inputs: bool = False


class Captured:
    """A function's `graph`, and what its replays need. A library overrides only the methods that it needs.

    - `memory`: the mode in which the graph uses each block that existed before the capture.
    - `has_unseen_work`: the graph may also touch the inputs and any of the state.
    - `overrun`: the addresses of the blocks in which kernels may reach past the input.
    - `has_data_guards`: the graph is valid only for the values that `data_guards_hold` accepts.
    - `has_breaks`: some steps run outside the graph, in `replay_with_breaks`.
    - `has_collectives`: the graph is replayed only once its function is frozen.
    - `condition`: a `Condition` that a call must meet to be replayed. Replays of a graph that has one also
      call `before_launch`, `after_launch` and `finish_results`.
    """

    memory: dict[Memory, int]
    has_unseen_work: bool
    overrun: Collection[int] = ()
    has_data_guards = has_breaks = has_collectives = False
    # The work that no watcher has reported.
    work: LibraryWork | None = None
    condition: Condition | None = None

    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def replayed(self, stream: Any, written: Sequence[Any]) -> None:
        """Note that a replay is queued on `stream`, a `Stream`, and writes the arguments in `written`."""

    def before_launch(self, arrays: Sequence[Any]) -> None:
        """Prepare to replay a call with these arrays. No other graph in the same memory starts meanwhile."""

    def after_launch(self, arrays: Sequence[Any]) -> None:
        """Finish that replay, all of which is now queued. The other graphs are still held back."""

    def finish_results(self, outputs: list[Any], arrays: Sequence[Any]) -> None:
        """Replace any of a replay's `outputs`: the arrays that `keep_results` got, then its other objects."""

    def data_guards_hold(self) -> bool:
        """Say whether the inputs' current values lead down the path that was captured."""
        return True

    def replay_with_breaks(self, launch: Callable[[], object]) -> Divergence | None:
        """Run the steps before the graph, then call `launch`. Return None if the replay ran to its end."""
        raise NotImplementedError

    def keep_results(self, arrays: Sequence[Any]) -> None:
        """Hold the memory of any results that another allocator made. The core is about to drop them."""

    def lend_state(self) -> Collection[object]:
        """Hand over the objects that own the state's memory. The graph is dropped when one of them is."""
        return ()

    def is_stale(self) -> bool:
        """Say whether something that no guard covers has changed, as when a hidden array is freed."""
        return False

    def survivors(self) -> Collection[int]:
        """List the addresses of the inputs' and the capture's blocks that the program still has arrays on."""
        return ()

    def evacuate(self) -> None:
        """Move the survivors out of the memory that graphs share, after this graph's only replay."""


class GraphDevice(Protocol):
    """A device on which a library's functions are captured. `device` is the core's `Device`."""

    device: Any

    def holds(self, array: Any) -> bool:
        """Say whether an array is on this device."""

    def on_current_stream(self, queue_work: Callable[[Any], Any]) -> Any:
        """Return `queue_work(stream)`, for a `Stream` that is ordered with the library's current one."""

    def warm_up(self, run: Run, is_dry: bool) -> tuple[Any, WarmUp]:
        """Run the call eagerly, and return its result with what was learned.

        A dry run undoes its writes to the state and its random draws. Only a dry run raises `Uncapturable`,
        when it meets an obstacle.
        """

    def capture(self, run: Run, warm_up: WarmUp) -> tuple[Any, Captured]:
        """Capture the call without running its work, and return its result. It may raise `Uncapturable`."""

    def call_eagerly(self, eager: EagerCall) -> Any:
        """Run an `rt.eager` call in a warm-up, or defer it to each replay. Return what `eager.call` does."""

    def submodules(self, whole: Collection[object], reachable: Collection[object], graph: Any) -> Any:
        """Return a callable that takes a function and its arguments, and calls it with its modules graphed.

        `graph(module)` makes a `Graphed` for one. The modules in `whole` have been tried already. Raise
        `Uncapturable` if none of the objects that are `reachable` from the function is a module.
        """

    def synchronize(self) -> None:
        """Wait for all the library's work on this device."""

    def memory(self) -> tuple[int, int]:
        """Return the bytes that the library could allocate if there were no graphs, and its upper limit."""
