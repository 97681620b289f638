"""The shared CUDA-like layer, through libcudart and NVRTC, against the NVIDIA plugin on the same GPU.

Run it with `python -m tests.benchmarks.shared_layer`. It exits non-zero if a target is missed.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from cuda import pathfinder

import infinirt_core as rt
from tests.benchmarks.replay import GRAPHS, expert_replays, predecessors, time_replays
from tests.support import install_plugin

SHARE_OF_GAIN, MATCH = 0.8, 0.95


def replays(backend, name):
    """Each way to replay a workload, once it has given the bytes that the plain calls give."""
    device = rt.device(backend)
    (queue, (written,)), stream = GRAPHS[name][0](device), device.default_stream
    with stream.capture() as graph:
        queue(stream)
    optimised = graph.instantiate()
    ways = {
        backend: (partial(optimised.launch, stream), stream.synchronize),
        f"{backend} as captured": (
            partial(graph.instantiate(optimize=False).launch, stream),
            stream.synchronize,
        ),
    }
    if backend == "nvidia":
        ways |= expert_replays(device, stream, graph, list(predecessors(graph.nodes)))
    outcomes = set()
    for launch, wait in [(partial(queue, stream), stream.synchronize), *ways.values()]:
        stream.fill(written, 0)
        launch()
        wait()
        outcomes.add(written.numpy().tobytes())
    assert len(outcomes) == 1, f"{name} gave other bytes on {backend}"
    print(optimised.explain())
    return ways


def measure(name):
    times = time_replays(replays("cudart", name) | replays("nvidia", name), 9)
    print(f"{name}:", ", ".join(f"{way} {time:.1f}" for way, time in times.items()))
    return times


def main():
    copies, chains = measure("copies-small"), measure("chains-small")
    ours, theirs = (copies[f"{each} as captured"] / copies[each] for each in ("cudart", "nvidia"))
    ratio = chains["16 streams"] / chains["cudart"]
    print(f"copies-small: {ours:.2f}x as captured, which is {ours / theirs:.0%} of the NVIDIA plugin's gain")
    print(f"chains-small: {ratio:.2f}x the graph of 16 streams")
    return ours < SHARE_OF_GAIN * theirs or ratio < MATCH


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        install_plugin(Path(folder), "cudart", "from tests.vendors.cudart import plugin", attribute="plugin")
        sys.path.append(folder)
        os.environ["INFINIRT_CUDART_LIBRARY"] = pathfinder.load_nvidia_dynamic_lib("cudart").abs_path
        os.environ["INFINIRT_TRUST_GRAPHS"] = "cudart"
        sys.exit(main())
