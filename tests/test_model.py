"""Drives the whole API, misuse included, against a NumPy model: the right bytes, or a typed error."""

import gc

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import infinirt_core as rt

BUMP = """extern "C" __global__ void bump(unsigned char* x, long long stride, int n, unsigned char by) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i * stride] += by;
}"""
picks, slices = (
    st.integers(0, 1),
    st.builds(slice, *[st.none() | st.integers(-9, 40)] * 2, st.sampled_from([1, 1, 2, -1])),
)


class Cell:
    """A view, what it should hold, and (shared by all views of the allocation) whether that is closed."""

    def __init__(self, view, model, state):
        self.view, self.model, self.state = view, model, state


class Machine(RuleBasedStateMachine):
    cells, graphs = Bundle("cells"), Bundle("graphs")

    def __init__(self, device, bump):
        super().__init__()
        self.device, self.bump = device, bump
        self.streams, self.turn = [device.stream(), device.stream()], 0
        self.capture = self.recorded = None

    def stream(self, pick):
        """Going from one stream to the other through an event gives the calls one order."""
        if self.capture is None and pick != self.turn:
            self.streams[pick].wait(self.streams[self.turn].record())
            self.turn = pick
        return self.streams[self.turn]

    def attempt(self, call, effect, cells, is_valid=True):
        """Make a call, which must raise if it is invalid, and else do or record its effect on the model."""
        if not is_valid or any(cell.state["closed"] for cell in cells):
            with pytest.raises(rt.Error):
                call()
            return
        call()
        if self.capture is None:
            effect()
        else:
            self.recorded.append((effect, [cell.state for cell in cells if cell.model.size]))

    @initialize(target=cells)
    def first(self):
        return self.allocate(32, False)

    @precondition(lambda self: self.capture is None)
    @rule(target=cells, size=st.integers(0, 40), pinned=st.booleans())
    def allocate(self, size, pinned):
        model = np.arange(size, dtype="uint8")
        view = self.device.alloc_host(size).view("uint8") if pinned else self.device.asarray(model)
        self.streams[self.turn].copy(view, model)
        return Cell(view, model, {"closed": False})

    @rule(target=cells, cell=cells, key=slices)
    def view(self, cell, key):
        return cell if cell.state["closed"] else Cell(cell.view[key], cell.model[key], cell.state)

    @rule(cell=cells, byte=st.integers(-1, 256), pick=picks)
    def fill(self, cell, byte, pick):
        self.attempt(
            lambda: self.stream(pick).fill(cell.view, byte),
            lambda: cell.model.fill(byte),
            [cell],
            0 <= byte < 256,
        )

    @rule(dst=cells, src=cells, pick=picks, fit=st.booleans())
    def copy(self, dst, src, pick, fit):
        if fit:
            dst, src = (self.view(cell, slice(min(dst.model.size, src.model.size))) for cell in (dst, src))
        call = lambda: self.stream(pick).copy(dst.view, src.view)
        self.attempt(
            call, lambda: np.copyto(dst.model, src.model.copy()), [dst, src], dst.model.size == src.model.size
        )

    @rule(cell=cells, pick=picks)
    def upload(self, cell, pick):
        data = np.arange(cell.model.size, dtype="uint8")[::-1]
        self.attempt(
            lambda: self.stream(pick).copy(cell.view, data), lambda: np.copyto(cell.model, data), [cell]
        )

    @rule(cell=cells, by=st.integers(0, 300), block=st.sampled_from([0, 4, 4, 2000]), pick=picks)
    def launch(self, cell, by, block, pick):
        if cell.model.size:
            call = lambda: self.stream(pick).launch(
                self.bump, 1, block, rt.strided(cell.view), cell.view.strides[0], len(cell.view), by
            )
            self.attempt(
                call, lambda: np.add(cell.model, np.uint8(by), cell.model), [cell], by < 256 and block == 4
            )

    @precondition(lambda self: self.capture is None)
    @rule(cell=cells)
    def read(self, cell):
        self.attempt(
            lambda: np.testing.assert_array_equal(cell.view.numpy(), cell.model), lambda: None, [cell]
        )

    @rule(cell=cells, rarely=st.integers(0, 3))
    def close(self, cell, rarely):
        if not rarely:
            cell.view.close()
            cell.state["closed"] = True

    @precondition(lambda self: self.capture is None)
    @rule(pooled=st.booleans())
    def begin_capture(self, pooled):
        self.capture, self.recorded = (
            self.streams[self.turn].capture(pool=rt.GraphPool() if pooled else None),
            [],
        )
        self.capture.begin()

    @precondition(lambda self: self.capture is not None)
    @rule(target=graphs)
    def end_capture(self):
        capture, self.capture = self.capture, None
        return capture.end(), self.recorded

    @precondition(lambda self: self.capture is not None)
    @rule(wait=st.sampled_from(["synchronize", "query"]))
    def spoil_capture(self, wait):
        capture, self.capture = self.capture, None
        for misuse in (getattr(self.streams[self.turn], wait), capture.end):
            with pytest.raises(rt.CaptureError):
                misuse()

    @rule(entry=graphs, pick=picks)
    def replay(self, entry, pick):
        graph, recorded = entry
        if any(state["closed"] for _, states in recorded for state in states):
            with pytest.raises(rt.ClosedError):
                graph.launch(self.stream(pick))
            return
        graph.launch(self.stream(pick))
        if self.capture is not None:
            self.recorded += recorded
        for effect, _ in recorded if self.capture is None else ():
            effect()

    @precondition(lambda self: self.capture is None)
    @rule(chore=st.sampled_from(["trim", "synchronize", "memory_stats"]))
    def housekeeping(self, chore):
        gc.collect(0)
        getattr(self.device, chore)()

    def teardown(self):
        if self.capture is not None:
            self.capture.end()
        self.device.synchronize()


def test_the_api_agrees_with_a_numpy_model(device):
    bump = device.compile(BUMP).kernel("bump", rt.InOut, "int64", "int32", "uint8")
    options = settings(
        derandomize=True,
        deadline=None,
        max_examples=120,
        stateful_step_count=60,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(device, bump), settings=options)
