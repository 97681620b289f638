"""A graph, its executables, and the block that captures it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from infinirt_core._api.lookup import device_of
from infinirt_core._graph.nodes import Node
from infinirt_core._graph.passes.plan import Plan
from infinirt_core._graph.record.capture import Capture
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.executable import Executable
from infinirt_core.plugin.errors import CaptureError, ClosedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core._api.device import Device
    from infinirt_core._api.stream import Stream
    from infinirt_core._debug.nans import NanReport
    from infinirt_core._graph.drawing import Drawing
    from infinirt_core._graph.profile import Profile
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.queue import queue_of


class GraphExec(Executable):
    """Replays a graph, which it outlives. It keeps alive all that the graph uses."""

    @property
    def device(self) -> Device:
        """The device that it runs on."""
        return device_of[self._context]

    @cython.annotation_typing(False)
    def launch(self, stream: Stream, /, **values: Any) -> None:
        """Queue a replay. On a capturing stream, it becomes part of that capture.

        `values` has a value for each `Param`, by name, and the replay keeps them alive. If one is missing or
        unknown, it raises `ArgumentTypeError`. If something that the graph uses was closed, it raises
        `ClosedError`, which names the node. Nothing runs in either case.
        """
        self._launch(stream, queue_of(stream), values)

    def explain(self) -> str:
        """Say what each pass did, and what kept it from doing more."""
        return "\n".join(self._explain())

    def close(self) -> None:
        """Let go of what the graph uses. Replays that are already queued still finish."""
        self._close()

    def __repr__(self) -> str:
        return f"<executable of {self._name}>"


class Graph:
    """Recorded work. It keeps alive the memory, kernels and functions that its nodes use."""

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._executable: GraphExec | None = None
        self._nodes: tuple[Node, ...] | None = None
        self._is_closed = False

    @property
    def device(self) -> Device:
        """The device that it was captured on."""
        return device_of[self._use().context]

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The recorded calls, in order."""
        recording: Recording = self._use()
        if self._nodes is None:
            self._nodes = tuple([Node(recording, index) for index in range(len(recording.works))])
        return self._nodes

    @cython.annotation_typing(False)
    def launch(self, stream: Stream, /, **values: Any) -> None:
        """As `GraphExec.launch`, with `values`. The first launch instantiates and optimises the graph."""
        self._prepared()._launch(stream, queue_of(stream), values)

    @cython.annotation_typing(False)
    def instantiate(self, optimize: bool = True) -> GraphExec:
        """Make an executable. With `optimize=False` it replays the nodes as they were captured."""
        return GraphExec(self._use(), optimize)

    def explain(self) -> str:
        """Say what each pass did for `launch`, and what kept it from doing more."""
        return self._prepared().explain()

    @cython.annotation_typing(False)
    def draw(self, optimized: bool = False) -> Drawing:
        """Return a drawing of the graph as captured, or if `optimized`, as the passes left it."""
        from infinirt_core._graph.drawing import Drawing

        plan = self._prepared()._plan if optimized else None
        if plan is None:
            plan = Plan(self._use())
            plan.link_as_captured()
        return Drawing(plan)

    @cython.annotation_typing(False)
    def profile(self, stream: Stream | None = None, /, *, runs: int = 5, **values: Any) -> Profile:
        """Launch it with each node timed, wait, and return the times and the critical path.

        It counts as one launch, with `values` as for `launch`. Where all that the graph writes can be put
        back, each time is the median of `runs` runs. It first waits for the device. With no stream, it uses
        that of the capture. It raises `UnsupportedError` if the device cannot time events, or cannot list
        another library's nodes.
        """
        from infinirt_core._debug.stepping import profile_call

        return profile_call(self._own_launch(stream, "profiling a graph", values), runs)

    @cython.annotation_typing(False)
    def find_nan(self, stream: Stream | None = None, /, **values: Any) -> NanReport:
        """Run the nodes one by one, stop after the first that writes a NaN, and return a report of it.

        Memory stays as that node left it, or if there is none, as a launch does. The stream and `values` are
        as for `profile`. It raises `UnsupportedError` if the device cannot list another library's nodes.
        """
        from infinirt_core._debug.stepping import find_nan_in_call

        return find_nan_in_call(self._own_launch(stream, "stepping through a graph", values))

    def verify(self, step: Callable[..., object], /, **values: Any) -> None:
        """Raise `CheckError` unless a replay does what `step` would do now. Memory is left as it was.

        `step` is called in a capture on the stream that the graph was captured on, and gets that stream if
        it takes an argument. `values` are as for `launch`. A graph that holds other libraries' work raises
        `UnsupportedError`.
        """
        from infinirt_core._api.verify import verify

        verify(self._use(), step, values)

    def close(self) -> None:
        """Let go of what the graph uses. Its executables, and replays that are queued, go on working."""
        self._recording = self._executable = self._nodes = None
        self._is_closed = True

    def _repr_svg_(self) -> str:
        return self.draw()._repr_svg_()

    def __repr__(self) -> str:
        if self._recording is None:
            return "<closed graph>" if self._is_closed else "<unfinished graph>"
        return f"<{self._recording.name}: {len(self._recording.works)} nodes>"

    def _use(self) -> Recording:
        if self._is_closed:
            raise ClosedError("the graph was closed")
        if self._recording is None:
            raise CaptureError("the graph's capture failed, or has not ended yet")
        return self._recording

    def _own_launch(self, stream: Any, action: str, values: dict[str, Any]) -> Callable[[], None]:
        recording: Recording = self._use()
        if stream is None:
            stream = recording.stream or self.device.default_stream
            try:
                queue_of(stream)
            except ClosedError:
                stream = self.device.default_stream
        queue_of(stream).admit_wait(action)
        return partial(self.launch, stream, **values)

    def _prepared(self) -> GraphExec:
        if self._executable is None:
            executable = GraphExec(self._use(), True)
            if self._executable is None:  # Another thread may have been sooner.
                self._executable = executable
        return self._executable


class CaptureBlock(Capture):
    """What `Stream.capture` returns: a context manager that gives the `Graph`. It is used once."""

    # Both ends are compiled, so that Ctrl-C cannot land between the `with` statement and them.

    if not cython.compiled:
        _graph: Graph | None

    def __enter__(self) -> Graph:
        return self.begin()

    def __exit__(self, kind: object, error: Any, traceback: object) -> None:
        if error is None:
            self.end()
            return
        first, self._graph = self._failure, None
        self._abort()
        if first is not None and first is not error and isinstance(error, Exception):
            raise first

    def begin(self) -> Graph:
        """Begin the capture without a `with` block, and return its graph, which is usable after `end`.

        It raises `CaptureError` if the stream is already capturing.
        """
        graph = Graph()
        self._begin()
        self._graph = graph
        return graph

    def end(self) -> Graph:
        """End the capture, and return its graph.

        It raises the capture's first error, or `CaptureError` for a stream that was forked and never joined.
        The capture is over even then.
        """
        graph, self._graph = self._graph, None
        recording = self._end()
        assert graph is not None
        graph._recording = recording
        return graph
