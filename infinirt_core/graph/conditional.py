"""A captured `run_if` or `run_while`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from infinirt_core.device.resource import Keep
from infinirt_core.device.work import READ, EagerOp, Work
from infinirt_core.graph.bindings import param_names
from infinirt_core.graph.passes import make_plan
from infinirt_core.plugin.ops import ConditionalOp

if TYPE_CHECKING:
    from infinirt_core.device.memory import Region
    from infinirt_core.device.stream import Stream
    from infinirt_core.graph.graph import Graph

_NATIVE_KINDS = {"kernel", "copy", "fill", "conditional"}


def conditional_work(flag: Region, body: Graph, loops: bool) -> Work:
    """A native node if the device has them and the body can be one's, and else an eager segment."""
    recording = body._use()
    names = param_names(recording)

    def again(stream: Stream, values: Mapping[str, Any]) -> None:
        run = stream.run_while if loops else stream.run_if
        run(flag, lambda on: body.launch(on, **{name: values[name] for name in names}))

    label = "while" if loops else "if"
    work = Work(EagerOp(), label, "it is a conditional", again=again, params=dict(enumerate(names)))
    work.touch(flag, READ)
    work.owners += recording.owners
    work.resources += recording.blocks
    is_plain = not (names or recording.hidden) and {node.kind for node in recording.nodes} <= _NATIVE_KINDS
    if is_plain and flag.device.capabilities["conditionals"].is_native:
        plan = make_plan(recording)
        work.op = ConditionalOp(flag._address, flag.nbytes, loops, plan.steps)
        work.resources.append(Keep(plan))
    return work
