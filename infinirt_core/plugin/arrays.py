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
    """A strided array. `strides` count elements, and `dtype` is NumPy's name for them, if it has one.

    `kind` stands for all else that a function could tell of it, such as its device.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    dtype: str
    kind: Hashable


@dataclass(frozen=True)
class Following:
    """How a library's objects are followed in a graphed call.

    Instances of `values` never change, and are equal if `==` says so. Arrays of the `weights` types are used
    in place, even as arguments. An array's `layout` attributes follow from its memory and its `guarded` ones,
    which run no Python code within the block that `unhooked` gives. `setters` has the native methods that set
    such an attribute, with its name. An array in an instance of `owners` gets no weak reference. Uses of the
    `reported` attributes go to `Run.watch_attributes`. Instances of `stateful` are never copied as arguments.

    `getters` has the native functions that read or write a setting, each with the one that tells it. Those in
    `impure` read or change other state that their arguments do not show. The Python functions in `unwatched`,
    each a module and a name, are its own machinery, whose caches change no result.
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
    """A device as the core has opened it. `device` is the public `Device`."""

    device: Any
    dlpack_type: int | None
    index: int
    has_host_access: bool

    def has_hook(self, name: str) -> bool:
        """Whether the device's plugin has a hook."""

    def call(self, hook: str, *arguments: object) -> Any:
        """Call one of that plugin's hooks."""

    def begin_capture(self, stream: int) -> None:
        """Begin the backend's own capture on a stream."""

    def discard_capture(self, stream: int) -> None:
        """End that capture, and drop its graph."""

    def wait_until_idle(self) -> None:
        """Wait for the work on every stream of the core's, and raise none of its failures."""

    def keep_until_idle(self, value: object) -> object:
        """Return a holder that keeps `value` alive until it is dropped and the device is idle."""

    def collect(self) -> None:
        """If the device is idle, let go of what dropped holders have kept."""

    def release_graphs(self) -> bool:
        """Drop the graphs of every function that is not frozen, and say whether there were any."""


class CaptureSite(Protocol):
    """One of the core's captures. `stream` is the handle of its first stream.

    `pool` is the `GraphPool` whose graphs may share their temporaries with it, or None.
    """

    backend: Backend
    stream: int
    pool: object
    is_graphed: bool
    is_relaxed: bool

    def refuse(self, reason: str) -> NoReturn:
        """Stop the library from doing what no replay would repeat."""


@dataclass(slots=True)
class OperationSpan:
    """One operation's native nodes: those after `before`, up to `last`, as `capture_tail` gives them.

    `ranges` has the address, size, mode and dtype of all the memory that it touches, unless `opaque` says why
    that is not known. `source` is a file and a line. If it is one kernel that waits by itself for the one
    before it, `early_reads` has the memory that it reads first.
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
    """A device plugin's kernels for `torch.compile(backend="infinirt")`.

    `operations` are the PyTorch operations that launch one. They use the current stream, and no memory but
    their tensors'.
    """

    operations: Collection[Any]

    def compiling(self, module: Any, options: Mapping[str, Any]) -> AbstractContextManager[Mapping[str, Any]]:
        """Give the block in which Inductor compiles a graph, and options to add. It may change the graph."""

    def early_reads(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """Give the tensors that one of `operations` reads before it waits, or None if it may not wait."""

    def waits_at_entry(self, ptx: str) -> bool:
        """Say whether one of Inductor's kernels waits before it touches memory, on every path."""


@dataclass
class LibraryWork:
    """A library's work in a finished capture.

    `workspaces` are touched by the kernels that get an address in them, though never by those whose names
    satisfy `is_own_kernel`. One that satisfies `is_elementwise` touches only the ranges that it is given.

    `blocks` has the size of each block that the graph holds, by its address, and `kept` must outlive the
    graph's work. `before_replay` gets the stream's handle. Graphs that `draw` from generators take turns,
    and so do those that have one of the objects in `shared`. It has added `breaks` eager segments. The core
    sets `is_whole` if those and the spans account for every node.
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
    """A library's part in one capture. It refuses the library's work that no replay would repeat."""

    def begin(self, site: CaptureSite) -> None:
        """Begin to watch the capturing thread."""

    def begin_native(self) -> int:
        """The library may now queue work. If it begins the backend's capture, give that stream, or else 0."""

    def end_native(self, has_succeeded: bool) -> LibraryWork | None:
        """The backend's capture is over. Describe the library's work in it."""

    def end(self) -> None:
        """Stop watching. It may be called again, or from another thread."""


class StreamTracer(Protocol):
    """Checks which streams extensions use in a plain call. It must be told the call's own beforehand."""

    def stand_in_for(self, stream: int) -> int:
        """Give the stream to make current for the call, in the place of the caller's."""

    def order(self) -> None:
        """Make those two wait for each other, as is needed before and after each operation."""


class Observer(Protocol):
    """What follows a run's Python code, and makes its guard. A function's first call shows it nothing."""

    def reference(self, value: object) -> Callable[[], Any] | None:
        """Have the guard need this very object, and give a weak reference. None if it is not known."""

    def guard(self, value: object, name: str) -> None:
        """Count an attribute of an object that the call has reached as read, with the containers in it."""

    def keys_read(self, table: dict[Any, Any]) -> Collection[object]:
        """Those that the call has read or written of a dict from before it."""


Condition: TypeAlias = Callable[[Sequence[Any]], str]
"""Given a call's arrays, it says what differs in state that only the library follows, or gives ""."""


@dataclass
class Run:
    """One run of a graphed function, which `call` makes. `inputs` are the arrays that it gets.

    `state` has the other arrays that it has reached, and grows while it runs. `path_of` says how it reached
    an object, and `refer_to` gives what acts as a weak reference to one of those arrays.
    `capture(stream, watchers)` gives the `with` block in which to capture it, which yields the `Graph`.

    Collectives are captured only in a run that `is_ahead` of any call, as `prepare`'s are on every rank. If
    `room` is not zero, the pool's graphs were dropped, and a capture starts a new one with so many bytes. The
    graph of one that `is_padded` also serves shorter calls. After `watch_natives(callback)`, that gets each
    extension's function that Python calls, with its arguments, or None with the parts of an array's subscript
    that are not arrays. A bare `object` stands for arguments that are not known. It may raise `Uncapturable`.

    The function gets `arguments`, which in a capture are other views of the inputs, and `arrays_in` lists the
    arrays of its result. After `watch_attributes(callback)`, that gets an array, the name of a reported
    attribute that is about to be used, and whether it is written. It returns true if the library follows that
    use. `graph_part(function, reuse_outputs)` makes a `Graphed` with this function's pool, which counts in
    its `stats`. A second warm-up has the first one's `earlier_answers`, and must give those for a capture to
    follow. In a capture, `has_other_callers` tells that another thread has lately called the function.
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
    """A call of a `function` that `rt.eager` has marked. `call(arrays)` makes it, with these or others.

    That returns a list of the result's arrays, and a value that stands for all else. `state` has what gives
    each array that is state, or lies in an argument, at a replay. `obstacle` says why none could make it.
    """

    function: object
    label: str
    arrays: list[Any]
    state: list[Callable[[], Any] | None]
    call: Callable[[Sequence[Any]], Any]
    obstacle: str


class Deferred:
    """Stands for a Python value in a capture. `Captured.finish_results` gives each replay's own."""


class Answer(NamedTuple):
    """What a graph break gave. `what` names it, and `text` shows its `value`, which may be a yes or a no."""

    what: str
    value: object
    text: str
    is_truth: bool

    def compared_with(self, earlier: Answer) -> str:
        """Say why a call whose break gives this one after another is not replayed."""
        return f"{self.what}, and gave {self.text}, and {earlier.text} before; {KEEP_ON_DEVICE}"


class Divergence(NamedTuple):
    """A replay has stopped at a graph break, for a `reason`. Its `cause` is that text without the values.

    With no `finish`, nothing is left of the replay. Otherwise its writes stand, and `finish(call)` makes the
    plain call, but for the work that is done.
    """

    cause: str
    reason: str
    finish: Callable[[Callable[[], Any]], Any] | None


@dataclass
class WarmUp:
    """What a plain call has shown. `obstacle` says why it cannot be captured, if it cannot.

    `written` has the address of each block of memory that it wrote. It `can_be_undone` if the library saw all
    its work. Its temporaries and results took about `nbytes`. `notes` are the library's own, for the capture,
    which expects the same `answers`, and is made only of a call that meets the `condition`. None follows one
    that `has_set_up` what later calls will find. A graph that `keeps_inputs` needs them after its replay.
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
    """A function's `graph`, and what its replays need. A library overrides the methods that it has a use for.

    `memory` has the mode of each block that existed before the capture. With `has_unseen_work`, the graph may
    also touch the inputs and any of the state. Its kernels may reach past the inputs in the `overrun` blocks.
    With `has_data_guards`, it serves only some values. One that `has_breaks` has steps outside its graph. One
    that `has_collectives` is replayed only once its function is frozen. One with a `condition` serves only
    the calls that meet it, and its replays call `before_launch`, `after_launch` and `finish_results`.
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
        """A replay has been queued on a `Stream`, and has written these arguments."""

    def before_launch(self, arrays: Sequence[Any]) -> None:
        """A call with these arrays is about to be replayed, and no other graph in its memory is."""

    def after_launch(self, arrays: Sequence[Any]) -> None:
        """All of that replay is queued, and the same still holds."""

    def finish_results(self, outputs: list[Any], arrays: Sequence[Any]) -> None:
        """Replace any of a replay's `outputs`: the arrays that `keep_results` got, then its other objects."""

    def data_guards_hold(self) -> bool:
        """Whether the values that the inputs hold now lead down the path that was captured."""
        return True

    def replay_with_breaks(self, launch: Callable[[], object]) -> Divergence | None:
        """Run the steps before the graph, and `launch` that. None if the replay has reached its end."""
        raise NotImplementedError

    def keep_results(self, arrays: Sequence[Any]) -> None:
        """These results are about to be dropped. Hold the memory of any that another allocator made."""

    def lend_state(self) -> Collection[object]:
        """Give the objects that hold the state's memory, and stop keeping them. The graph goes with any."""
        return ()

    def is_stale(self) -> bool:
        """Whether something that no guard follows has changed, as when a hidden array is dropped."""
        return False

    def survivors(self) -> Collection[int]:
        """The addresses of the inputs' and the capture's blocks on which the program still has an array."""
        return ()

    def evacuate(self) -> None:
        """After the graph's only replay, move the survivors out of the memory that it shares with others."""


class GraphDevice(Protocol):
    """A device on which a library's functions are captured. `device` is the core's `Device`."""

    device: Any

    def holds(self, array: Any) -> bool:
        """Whether an array lies on it."""

    def on_current_stream(self, queue_work: Callable[[Any], Any]) -> Any:
        """Return `queue_work(stream)`, for a `Stream` that is ordered with the library's current one."""

    def warm_up(self, run: Run, is_dry: bool) -> tuple[Any, WarmUp]:
        """Make a plain call, and return its result. A dry one undoes its writes to the state and its draws.

        Only a dry one raises `Uncapturable`, at the obstacle.
        """

    def capture(self, run: Run, warm_up: WarmUp) -> tuple[Any, Captured]:
        """Capture the call without running its work, and return its result. It may raise `Uncapturable`."""

    def call_eagerly(self, eager: EagerCall) -> Any:
        """In a warm-up, make the call. In a capture, leave it to each replay. Give what `eager.call` does."""

    def submodules(self, whole: Collection[object], reachable: Collection[object], graph: Any) -> Any:
        """Give a callable that takes a function and its arguments, and calls it with its modules graphed.

        `graph(function)` makes a `Graphed` for one. Those in `whole` have been tried already. It raises
        `Uncapturable` if none of the objects that are `reachable` from the function is a module.
        """

    def synchronize(self) -> None:
        """Wait for all the library's work on it."""

    def memory(self) -> tuple[int, int]:
        """The bytes that the library could allocate if there were no graphs, and the most it ever can."""
