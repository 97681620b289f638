"""For a user's mypy, in an environment that has only our wheels: nothing public may be `Any`."""

import numpy as np
from typing_extensions import assert_type

import infinirt_core as rt
from infinirt_core import runtime

device = assert_type(rt.device(), rt.Device)
stream = assert_type(device.stream(), rt.Stream)
tensor = assert_type(device.asarray(np.ones(4)), rt.TensorView)
kernel = assert_type(device.compile("").kernel("k", rt.In, "int32"), rt.Kernel)
assert_type(device.alloc(8)[:4], rt.Buffer)
assert_type(tensor[0].T.shape, tuple[int, ...])
assert_type(tensor.ptr, int)
assert_type(tensor.nbytes, int)
assert_type(tensor.is_contiguous, bool)
assert_type(rt.from_dlpack(tensor), rt.TensorView)
assert_type(stream.record().elapsed_time(device.event()), float)
with stream.capture() as graph:
    stream.launch(kernel, 1, 1, tensor, 1)
    stream.launch(tensor, 1, 1)  # type: ignore[arg-type]
assert_type(graph.instantiate(), rt.GraphExec)
assert_type(graph.nodes, tuple[rt.Node, ...])
assert_type(runtime.malloc(8), rt.Buffer)
assert_type(runtime.stream_end_capture(stream), rt.Graph)
assert_type(rt.graphed(print).stats(), rt.GraphedStats)
assert_type(rt.plugins()[0].reason, str)
