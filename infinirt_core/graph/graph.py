"""A captured graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core.graph.drawing import Drawing
from infinirt_core.graph.executable import GraphExec
from infinirt_core.graph.nodes import Node, Recording
from infinirt_core.graph.plan import as_captured
from infinirt_core.plugin.errors import CaptureError, ClosedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device.device import Device
    from infinirt_core.device.stream import Stream
else:
    import cython


class Graph:
    """Recorded work. It keeps alive the memory, kernels and functions that its nodes use."""

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._executable: GraphExec | None = None
        self._is_closed = False

    @property
    def device(self) -> Device:
        return self._use().driver.device

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The recorded calls, in order."""
        return tuple(self._use().nodes)

    @cython.annotation_typing(False)
    def launch(self, stream: Stream, /, **values: Any) -> None:
        """Queue a replay, with a value for each `Param`. The first instantiates and optimises the graph."""
        self._prepared()._launch(stream, values)

    @cython.annotation_typing(False)
    def instantiate(self, optimize: bool = True) -> GraphExec:
        """Make an executable. With `optimize=False` it replays the nodes as they were captured."""
        return GraphExec(self._use(), optimize)

    def explain(self) -> str:
        """Say what each pass did for `launch`, and what kept it from doing more."""
        return self._prepared().explain()

    @cython.annotation_typing(False)
    def draw(self, optimized: bool = False) -> Drawing:
        """Draw the graph as captured, or as the passes left it."""
        nodes = self._use().nodes
        plan = self._prepared()._plan if optimized else None
        return Drawing(nodes, as_captured(nodes) if plan is None else plan.steps)

    def verify(self, step: Callable[..., object], /, **values: Any) -> None:
        """Raise `CheckError` unless a replay does what `step` would do now. Memory is left as it was.

        `step` is called in a capture on the stream that the graph was captured on, and gets that stream if
        it takes an argument.
        """
        from infinirt_core.graph.verify import verify

        verify(self, step, values)

    def close(self) -> None:
        """Let go of what the graph uses. Its executables, and replays that are queued, go on working."""
        self._recording = self._executable = None
        self._is_closed = True

    def _repr_svg_(self) -> str:
        return self.draw()._repr_svg_()

    def __repr__(self) -> str:
        if self._recording is None:
            return "<closed graph>" if self._is_closed else "<unfinished graph>"
        return f"<{self._recording.name}: {len(self._recording.nodes)} nodes>"

    def _finish(self, recording: Recording) -> None:
        self._recording = recording
        recording.driver.device._graphs.add(recording)

    def _use(self) -> Recording:
        if self._is_closed:
            raise ClosedError("the graph was closed")
        if self._recording is None:
            raise CaptureError("the graph's capture failed, or has not ended yet")
        return self._recording

    def _prepared(self) -> GraphExec:
        if self._executable is None:
            self._executable = GraphExec(self._use(), True)
        return self._executable
