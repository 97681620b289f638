"""Fresh processes, fork, exit, and memory that two processes share.

`python -m tests.device.test_processes DEVICE COUNT` tries the exit that many times.
"""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_SOURCE
from tests.support import run_python, run_script

MESSY_EXIT = """
import sys, threading, time
import infinirt_core as rt
device = rt.device(sys.argv[1])
gated, busy, cycle = device.stream(), device.stream(), []
with busy.capture() as graph:
    busy.fill(device.alloc(1 << 16), 1)
    busy.call(len, cycle)
cycle += [cycle, graph, busy]
for _ in range(200):
    graph.launch(busy)
busy.call(time.sleep, 0.01)
gated.call(threading.Event().wait)
graph.launch(gated)
gated.call(print, "too late", sys.stderr)
sys.exit(7)
"""


ABANDONED = "infinirt: work that was queued on {}:0 was abandoned at exit: a host function waits for something that no thread is left to do\n"


def exits(name, count, at_once):
    with ThreadPoolExecutor(at_once) as threads:
        done = threads.map(lambda _: run_python("-c", MESSY_EXIT, name, timeout=60), range(count))
        return {(each.returncode, each.stdout, each.stderr) for each in done}


def test_exit_with_work_pending_is_clean(device):
    assert exits(device.type, 16 if device.type == "cpu" else 4, 8) == {
        (7, "", ABANDONED.format(device.type))
    }


def test_a_capture_needs_no_warm_up(device, tmp_path):
    script = f"""
    device = rt.device({device.type!r})
    stream = device.stream()
    with stream.capture("global") as graph:
        axpy = device.compile({AXPY_SOURCE!r}).kernel("axpy", rt.In, rt.InOut, "float32", "int32")
        y = device.zeros(2)
        stream.launch(axpy, 1, 2, device.asarray([1, 2], "float32"), y, 2.0, 2)
        stream.copy(y, y[::-1])
    graph.launch(stream)
    print(y.numpy())
    """
    assert run_script(script, env={"INFINIRT_CACHE_DIR": str(tmp_path)}) == "[4. 2.]"


def test_a_child_uses_a_device_after_the_parent_listed_plugins(device):
    script = f"""
    import os
    assert {device.type!r} in [plugin.name for plugin in rt.plugins() if plugin.status == "ready"]
    if os.fork() == 0:
        print(rt.device({device.type!r}).asarray([5]).numpy(), flush=True)
        os._exit(0)
    os.wait()
    """
    assert run_script(script) == "[5]"


def test_inherited_handles_raise_and_the_parent_is_unharmed(device):
    script = f"""
    import os, pytest, sys, warnings
    from infinirt_core.conformance.fixtures import gated
    warnings.simplefilter("ignore")
    device = rt.device({device.type!r})
    stream, x = device.stream(name="loader"), device.zeros(2, "uint8")
    with gated(stream):
        stream.fill(x, 3)
        if os.fork() == 0:
            for use in (stream.synchronize, x.numpy, device.stream, lambda: stream.fill(x, 1)):
                with pytest.raises(rt.DeviceLostError, match="forked"):
                    use()
            with pytest.raises(rt.DeviceLostError, match=f"a fill on .*'loader'.* process {{os.getppid()}}, "):
                stream.fill(x, 1)
            sys.exit(int(rt.device("cpu").asarray([4]).numpy()[0]))
        status = os.waitstatus_to_exitcode(os.wait()[1])
    print(status, x.numpy())
    """
    assert run_script(script) == "4 [3 3]"


def test_another_process_opens_a_shared_buffer(device, stream):
    buffer = device.alloc_shared(8)
    stream.fill(buffer, 1)
    stream.synchronize()
    script = """
    import pickle, sys
    shared = pickle.loads(bytes.fromhex(sys.argv[1]))
    device = rt.device(shared.backend)
    buffer = device.open_shared(shared)
    print(buffer.numpy())
    device.stream().fill(buffer, 2)
    device.synchronize()
    """
    assert run_script(script, pickle.dumps(buffer[2:5].share()).hex()) == "[1 1 1]"
    assert buffer.numpy().tolist() == [1, 1, 2, 2, 2, 1, 1, 1]
    with pytest.raises(rt.ArgumentError, match="alloc_shared"):
        device.alloc(8).share()


def test_a_shared_buffer_outlives_the_process_that_made_it(device, stream):
    script = f"""
import pickle, infinirt_core as rt
device = rt.device({device.type!r})
device.stream().fill(buffer := device.alloc_shared(4), 6)
device.synchronize()
print(pickle.dumps(buffer.share()).hex(), flush=True)
input()
buffer.close()
device.trim()"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as maker:
        shared = pickle.loads(bytes.fromhex(maker.stdout.readline()))
        buffer = device.open_shared(shared)
        maker.communicate("\n")
    assert buffer.numpy().tolist() == [6] * 4
    buffer.close()
    device.synchronize()
    with pytest.raises(rt.Error, match="shared buffer"):
        device.open_shared(shared)


if __name__ == "__main__":
    outcomes = exits(sys.argv[1], int(sys.argv[2]), 12)
    print(f"{sys.argv[2]} exits on {sys.argv[1]}: {outcomes}")
    sys.exit(outcomes != {(7, "", ABANDONED.format(sys.argv[1]))})
